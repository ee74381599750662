"""Schedules that begin with a straight line up to a peak."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from optx._config.arguments import Flag, NonNegative, Positive, Real, is_traced
from optx._schedules.base import (
    BaseSchedule,
    Step,
    cosine,
    line,
    progress,
    reached,
    since,
    tuple_of,
)
from optx._schedules.decay import exponential_decay, linear_schedule
from optx._schedules.piecewise import join_schedules


class warmup_constant_schedule(BaseSchedule):
    """A line up to `peak_value`, where it stays.

    Examples:
        >>> print(optx.warmup_constant_schedule(0.0, 1.0, 2)(jnp.arange(4)))
        [0.  0.5 1.  1. ]
    """

    init_value: Real
    peak_value: Real
    warmup_steps: NonNegative

    def _at(self, step: Step) -> Array:
        return linear_schedule(self.init_value, self.peak_value, self.warmup_steps)._at(step)


class warmup_cosine_decay_schedule(BaseSchedule):
    """A line up to `peak_value`, then half a cosine to `end_value`.

    `decay_steps` is the whole length, warm-up included.

    Examples:
        >>> print(optx.warmup_cosine_decay_schedule(0.0, 1.0, 2, 4)(jnp.arange(5)))
        [0.  0.5 1.  0.5 0. ]
    """

    init_value: Real
    peak_value: Real
    warmup_steps: NonNegative
    decay_steps: Positive
    end_value: Real = 0.0
    exponent: NonNegative = 1.0

    def _validate(self) -> None:
        cosine_steps = self.decay_steps - self.warmup_steps
        if not is_traced(cosine_steps) and cosine_steps <= 0:
            raise ValueError(
                f"warmup_cosine_decay_schedule: decay_steps is the whole length, so it must exceed "
                f"warmup_steps={self.warmup_steps}, got {self.decay_steps}."
            )

    def _at(self, step: Step) -> Array:
        rising = line(self.init_value, self.peak_value, progress(step, 0, self.warmup_steps))
        done = progress(step, self.warmup_steps, self.decay_steps - self.warmup_steps)
        falling = cosine(self.peak_value, self.end_value, done, self.exponent)
        return jnp.where(reached(step, self.warmup_steps), falling, rising)


class warmup_exponential_decay_schedule(BaseSchedule):
    """A line up to `peak_value`, then an `exponential_decay` that counts its steps from there.

    Examples:
        >>> print(optx.warmup_exponential_decay_schedule(0.0, 1.0, 2, 1, 0.5)(jnp.arange(5)))
        [0.   0.5  1.   0.5  0.25]
    """

    init_value: Real
    peak_value: Real
    warmup_steps: NonNegative
    transition_steps: NonNegative
    decay_rate: NonNegative
    transition_begin: NonNegative = 0
    staircase: Flag = False
    end_value: Real | None = None

    def _at(self, step: Step) -> Array:
        rising = line(self.init_value, self.peak_value, progress(step, 0, self.warmup_steps))
        falling = exponential_decay(
            self.peak_value,
            self.transition_steps,
            self.decay_rate,
            self.transition_begin,
            self.staircase,
            self.end_value,
        )._at(since(step, self.warmup_steps))
        return jnp.where(reached(step, self.warmup_steps), falling, rising)


class warmup_stable_decay_schedule(BaseSchedule):
    """A line up to `peak_value`, a plateau, and a line to `end_value`.

    Each of the three step counts is the length of its own phase.

    Examples:
        >>> print(optx.warmup_stable_decay_schedule(0.0, 1.0, 2, 1, 2)(jnp.arange(6)))
        [0.  0.5 1.  1.  0.5 0. ]
    """

    init_value: Real
    peak_value: Real
    warmup_steps: NonNegative
    stable_steps: NonNegative
    decay_steps: NonNegative
    end_value: Real = 0.0

    def _at(self, step: Step) -> Array:
        rising = line(self.init_value, self.peak_value, progress(step, 0, self.warmup_steps))
        plateau_end = self.warmup_steps + self.stable_steps
        done = progress(step, plateau_end, self.decay_steps)
        falling = line(self.peak_value, self.end_value, done)
        return jnp.where(reached(step, plateau_end), falling, rising)


def _check_cycle(label: str, keywords: Any) -> dict[str | None, object]:
    return dict(warmup_cosine_decay_schedule(**keywords)._arguments())


class sgdr_schedule(BaseSchedule):
    """Warm restarts (Loshchilov and Hutter 2017, arXiv:1608.03983).

    Runs one `warmup_cosine_decay_schedule` for each dict of keywords, in turn.

    Examples:
        >>> cycle = {"init_value": 0.0, "peak_value": 1.0, "warmup_steps": 0, "decay_steps": 2}
        >>> print(optx.sgdr_schedule([cycle, cycle])(jnp.arange(5)))
        [1.  0.5 1.  0.5 0. ]
    """

    cosine_kwargs: Annotated[Iterable[Mapping[str, Any]], tuple_of(_check_cycle)]

    def _validate(self) -> None:
        if not self.cosine_kwargs:
            raise ValueError("sgdr_schedule: cosine_kwargs must hold at least one cycle, got none.")

    def _at(self, step: Step) -> Array:
        cycles = [warmup_cosine_decay_schedule(**keywords) for keywords in self.cosine_kwargs]
        ends = list(itertools.accumulate(cycle.decay_steps for cycle in cycles))
        return join_schedules(cycles, ends)._at(step)
