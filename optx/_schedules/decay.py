"""Schedules with a single phase."""

import math

import jax.numpy as jnp
from jax import Array

from optx._config.arguments import Flag, NonNegative, Positive, Real, Scalar
from optx._schedules.base import (
    BaseSchedule,
    Step,
    as_float,
    as_length,
    cosine,
    line,
    progress,
    reached,
    since,
)


class constant_schedule(BaseSchedule):
    """Always `value`.

    Examples:
        >>> print(optx.constant_schedule(0.5)(jnp.arange(3)))
        [0.5 0.5 0.5]
    """

    value: Real

    def _at(self, step: Step) -> Array:
        return jnp.full(step.shape, as_float(self.value))


class linear_schedule(BaseSchedule):
    """A straight line from `init_value` to `end_value`, starting at step `transition_begin`.

    With no `transition_steps`, it jumps there.

    Examples:
        >>> print(optx.linear_schedule(1.0, 0.0, 4)(jnp.arange(6)))
        [1.   0.75 0.5  0.25 0.   0.  ]
    """

    init_value: Real
    end_value: Real
    transition_steps: NonNegative
    transition_begin: NonNegative = 0

    def _at(self, step: Step) -> Array:
        done = progress(step, self.transition_begin, self.transition_steps)
        return line(self.init_value, self.end_value, done)


class polynomial_schedule(BaseSchedule):
    """Like `linear_schedule`, with the share of the way still to go raised to `power`.

    Examples:
        >>> print(optx.polynomial_schedule(16.0, 0.0, 2, 4)(jnp.arange(6)))
        [16.  9.  4.  1.  0.  0.]
    """

    init_value: Real
    end_value: Real
    power: NonNegative
    transition_steps: NonNegative
    transition_begin: NonNegative = 0

    def _at(self, step: Step) -> Array:
        done = progress(step, self.transition_begin, self.transition_steps)
        return line(self.end_value, self.init_value, (1 - done) ** self.power)


class exponential_decay(BaseSchedule):
    """`init_value`, multiplied by `decay_rate` every `transition_steps` after `transition_begin`.

    `staircase` does so in jumps, and `end_value` is where it stops. With a `transition_steps` or
    `decay_rate` of 0, it stays at `init_value`.

    Examples:
        >>> print(optx.exponential_decay(1.0, 2, 0.5, staircase=True)(jnp.arange(6)))
        [1.   1.   0.5  0.5  0.25 0.25]
    """

    init_value: Real
    transition_steps: NonNegative
    decay_rate: NonNegative
    transition_begin: NonNegative = 0
    staircase: Flag = False
    end_value: Real | None = None

    def _at(self, step: Step) -> Array:
        elapsed = since(step, self.transition_begin)
        period = as_length(self.transition_steps, elapsed)
        decays = jnp.logical_and(period > 0, self.decay_rate > 0)
        period += period == 0
        if self.staircase:
            # XLA divides by multiplying with a rounded reciprocal, which would misplace a jump.
            periods = as_float(elapsed // period * reached(elapsed, period))
        else:
            periods = as_float(elapsed) / as_float(period)
        first = as_float(self.init_value)
        # Without the second condition, growth from 0 would end in 0 * inf.
        factor = _power(self.decay_rate, periods)
        value = first * jnp.where(decays & ((first != 0) | jnp.isfinite(factor)), factor, 1)
        if self.end_value is None:
            return value
        last = as_float(self.end_value)
        past_the_end = jnp.where(self.decay_rate < 1, value < last, value > last)
        return jnp.where(decays & past_the_end, last, value)


def _power(base: Scalar, exponent: Array) -> Array:
    if isinstance(base, float) and abs(base - 1) < 0.01:
        # Rounded to float32, such a base would lose most of its distance from 1.
        return jnp.exp(exponent * math.log(base))
    return as_float(base + (base == 0)) ** exponent


class cosine_decay_schedule(BaseSchedule):
    """Half a cosine, raised to `exponent`, from `init_value` down to `alpha * init_value`.

    Examples:
        >>> print(optx.cosine_decay_schedule(1.0, 3)(jnp.arange(5)))
        [1.   0.75 0.25 0.   0.  ]
    """

    init_value: Real
    decay_steps: Positive
    alpha: Real = 0.0
    exponent: NonNegative = 1.0

    def _at(self, step: Step) -> Array:
        done = progress(step, 0, self.decay_steps)
        return as_float(self.init_value) * cosine(1, self.alpha, done, self.exponent)
