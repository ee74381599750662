"""Schedules with several phases: steps, cycles, warm-ups, and other schedules joined end to end.

The step is usually traced, so each schedule computes all of its phases, and picks the current one
with `jnp.where`.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from optx._config.arguments import (
    Check,
    Flag,
    NonNegative,
    OneOf,
    Positive,
    Real,
    Scalar,
    Schedule,
    Within,
    check_schedule,
    is_unchecked,
)
from optx._schedules.base import (
    BaseSchedule,
    Length,
    Step,
    as_float,
    check_length,
    cosine,
    line,
    progress,
    reached,
    since,
)
from optx._schedules.decay import exponential_decay

_check_non_negative = Within("[0, inf)")


def _tuple_of(check: Check) -> Check:
    """Makes the check for a list argument, which runs `check` on each item and returns a tuple."""

    def check_each(label: str, values: object) -> tuple[object, ...]:
        if isinstance(values, Mapping | str) or not isinstance(values, Iterable):
            raise TypeError(f"{label} must be a list, got {values!r}.")
        return tuple(check(f"{label}[{i}]", value) for i, value in enumerate(values))

    return check_each


def _check_scales(label: str, value: object) -> dict[Scalar, Scalar]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{label} must be a dict from step to factor, got {value!r}.")
    return {
        _check_non_negative(f"{label}: a step", step): _check_non_negative(f"{label}[{step}]", x)
        for step, x in value.items()
    }


Scales = Annotated[Mapping[int, float], _check_scales]
Phase = Annotated[Scalar, lambda label, x: check_length(label, _check_non_negative(label, x))]
Share = Annotated[Scalar, Within("[0, 1]")]


def _ramp_through(
    step: Step, ramp: Callable[..., Array], points: Sequence[tuple[Scalar, Scalar]]
) -> Array:
    """Ramps from each `(step, value)` point to the next, and stays at the last."""
    value = jnp.full(step.shape, as_float(points[0][1]))
    for (start, first), (end, last) in itertools.pairwise(points):
        ramped = ramp(first, last, progress(step, start, end - start))
        value = jnp.where(reached(step, start), ramped, value)
    return value


class piecewise_constant_schedule(BaseSchedule):
    """`init_value`, multiplied by each factor in `boundaries_and_scales` from its step on.

    Examples:
        >>> print(optx.piecewise_constant_schedule(1.0, {2: 0.5, 3: 0.5})(jnp.arange(5)))
        [1.   1.   0.5  0.25 0.25]
    """

    init_value: Real
    boundaries_and_scales: Scales | None = None

    def _at(self, step: Step) -> Array:
        value = jnp.full(step.shape, as_float(self.init_value))
        for boundary, factor in sorted((self.boundaries_and_scales or {}).items()):
            value = jnp.where(reached(step, boundary), value * as_float(factor), value)
        return value


class piecewise_interpolate_schedule(BaseSchedule):
    """Like `piecewise_constant_schedule`, but it ramps to each new value in place of a jump.

    `interpolate_type` is the ramp's shape: `"linear"` or `"cosine"`.

    Examples:
        >>> schedule = optx.piecewise_interpolate_schedule("linear", 1.0, {2: 3.0, 3: 0.5})
        >>> print(schedule(jnp.arange(5)))
        [1.  2.  3.  1.5 1.5]
    """

    interpolate_type: Annotated[str, OneOf(("linear", "cosine"))]
    init_value: Real
    boundaries_and_scales: Scales | None = None

    def _at(self, step: Step) -> Array:
        points = [(0, self.init_value)]
        for boundary, factor in sorted((self.boundaries_and_scales or {}).items()):
            points.append((boundary, points[-1][1] * factor))
        return _ramp_through(step, line if self.interpolate_type == "linear" else cosine, points)


class cosine_onecycle_schedule(BaseSchedule):
    """Half a cosine up to `peak_value` over the first `pct_start` of the steps, and one down.

    It starts at `peak_value / div_factor`, and ends `final_div_factor` times lower than that.
    See Smith and Topin 2017, arXiv:1708.07120.

    Examples:
        >>> print(optx.cosine_onecycle_schedule(4, 1.0, pct_start=0.5)(jnp.arange(5)))
        [0.04 0.52 1.   0.5  0.  ]
    """

    transition_steps: Positive
    peak_value: Real
    pct_start: Share = 0.3
    div_factor: Positive = 25.0
    final_div_factor: Positive = 1e4

    def _at(self, step: Step) -> Array:
        first, length = self.peak_value / self.div_factor, self.transition_steps
        points = [
            (0, first),
            (self.pct_start * length // 1, self.peak_value),
            (length // 1, first / self.final_div_factor),
        ]
        return _ramp_through(step, cosine, points)


class linear_onecycle_schedule(BaseSchedule):
    """Three lines: up to `peak_value`, back down to the first value, and on to the last.

    It starts at `peak_value / div_factor`, and ends `final_div_factor` times lower than that. The
    first two lines end after the shares `pct_start` and `pct_final` of the steps. See Smith and
    Topin 2017, arXiv:1708.07120.

    Examples:
        >>> print(optx.linear_onecycle_schedule(4, 1.0, 0.25, 0.75)(jnp.arange(5)))
        [0.04 1.   0.52 0.04 0.  ]
    """

    transition_steps: Positive
    peak_value: Real
    pct_start: Share = 0.3
    pct_final: Share = 0.85
    div_factor: Positive = 25.0
    final_div_factor: Positive = 1e4

    def _validate(self) -> None:
        second_phase = self.pct_final - self.pct_start
        if not is_unchecked(second_phase) and second_phase < 0:
            raise ValueError(
                f"linear_onecycle_schedule: pct_final counts from step 0, so it must be at least "
                f"pct_start={self.pct_start}, got {self.pct_final}."
            )

    def _at(self, step: Step) -> Array:
        first, length = self.peak_value / self.div_factor, self.transition_steps
        points = [
            (0, first),
            (self.pct_start * length // 1, self.peak_value),
            (self.pct_final * length // 1, first),
            (length, first / self.final_div_factor),
        ]
        return _ramp_through(step, line, points)


class join_schedules(BaseSchedule):
    """Runs `schedules` in turn, changing at `boundaries`. Each counts its own steps from 0.

    Examples:
        >>> parts = [optx.constant_schedule(1.0), optx.linear_schedule(1.0, 0.0, 2)]
        >>> print(optx.join_schedules(parts, [2])(jnp.arange(5)))
        [1.  1.  1.  0.5 0. ]
    """

    schedules: Annotated[Sequence[Schedule], _tuple_of(check_schedule)]
    boundaries: Annotated[Sequence[float], _tuple_of(_check_non_negative)]

    def _validate(self) -> None:
        if not 0 < len(self.schedules) <= len(self.boundaries) + 1:
            raise ValueError(
                f"join_schedules: {len(self.schedules)} schedules need one boundary between each "
                f"two, got boundaries={self.boundaries}."
            )
        concrete = [float(step) for step in self.boundaries if not is_unchecked(step)]
        if concrete != sorted(concrete):
            raise ValueError(
                f"join_schedules: boundaries count from step 0, so they must rise, got {concrete}."
            )

    def _at(self, step: Step) -> Array:
        value = as_float(self.schedules[0](step))
        for boundary, schedule in zip(self.boundaries, self.schedules[1:]):
            later = as_float(schedule(since(step, boundary)))
            value = jnp.where(reached(step, boundary), later, value)
        return value


# Schedules that begin with a warm-up: a straight line up to a peak


class warmup_constant_schedule(BaseSchedule):
    """A line up to `peak_value`, where it stays.

    Examples:
        >>> print(optx.warmup_constant_schedule(0.0, 1.0, 2)(jnp.arange(4)))
        [0.  0.5 1.  1. ]
    """

    init_value: Real
    peak_value: Real
    warmup_steps: Phase

    def _at(self, step: Step) -> Array:
        return line(self.init_value, self.peak_value, progress(step, 0, self.warmup_steps))


class warmup_cosine_decay_schedule(BaseSchedule):
    """A line up to `peak_value`, then half a cosine to `end_value`.

    `decay_steps` is the whole length, warm-up included.

    Examples:
        >>> print(optx.warmup_cosine_decay_schedule(0.0, 1.0, 2, 4)(jnp.arange(5)))
        [0.  0.5 1.  0.5 0. ]
    """

    init_value: Real
    peak_value: Real
    warmup_steps: Phase
    decay_steps: Positive
    end_value: Real = 0.0
    exponent: NonNegative = 1.0

    def _validate(self) -> None:
        cosine_steps = self.decay_steps - self.warmup_steps
        if not is_unchecked(cosine_steps) and cosine_steps <= 0:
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
    warmup_steps: Phase
    transition_steps: Length
    decay_rate: NonNegative
    transition_begin: Real = 0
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
    warmup_steps: Phase
    stable_steps: Phase
    decay_steps: Phase
    end_value: Real = 0.0

    def _at(self, step: Step) -> Array:
        rising = line(self.init_value, self.peak_value, progress(step, 0, self.warmup_steps))
        plateau_end = self.warmup_steps + self.stable_steps
        done = progress(step, plateau_end, self.decay_steps)
        falling = line(self.peak_value, self.end_value, done)
        return jnp.where(reached(step, plateau_end), falling, rising)


def _check_cycle(label: str, keywords: Any) -> dict[str | None, object]:
    """Checks one cycle's keywords by building its schedule, and returns the checked arguments."""
    return dict(warmup_cosine_decay_schedule(**keywords)._arguments())


class sgdr_schedule(BaseSchedule):
    """Warm restarts (Loshchilov and Hutter 2017, arXiv:1608.03983).

    Runs one `warmup_cosine_decay_schedule` for each dict of keywords, in turn.

    Examples:
        >>> cycle = {"init_value": 0.0, "peak_value": 1.0, "warmup_steps": 0, "decay_steps": 2}
        >>> print(optx.sgdr_schedule([cycle, cycle])(jnp.arange(5)))
        [1.  0.5 1.  0.5 0. ]
    """

    cosine_kwargs: Annotated[Iterable[Mapping[str, Any]], _tuple_of(_check_cycle)]

    def _validate(self) -> None:
        if not self.cosine_kwargs:
            raise ValueError("sgdr_schedule: cosine_kwargs must hold at least one cycle, got none.")

    def _at(self, step: Step) -> Array:
        cycles = [warmup_cosine_decay_schedule(**keywords) for keywords in self.cosine_kwargs]
        ends = list(itertools.accumulate(cycle.decay_steps for cycle in cycles))
        return join_schedules(cycles, ends)._at(step)
