"""Schedules with a single phase: a constant, a ramp or a decay.

Most are meant for learning rates. `power_decay`, at the end, is for the `decay` of `ema`, and
`post_hoc_ema` shares its formula.
"""

import math
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._arrays.dtypes import standard_promotion
from optx._config.arguments import Flag, NonNegative, Positive, Real, Scalar, Within
from optx._schedules.base import (
    BaseSchedule,
    Length,
    Step,
    as_float,
    as_length,
    as_step,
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

    With no `transition_steps` there is no annealing, and no warm-up: a falling line stays at
    `init_value`, and a rising one jumps to `end_value`. With a negative number, both stay.

    Examples:
        >>> print(optx.linear_schedule(1.0, 0.0, 4)(jnp.arange(6)))
        [1.   0.75 0.5  0.25 0.   0.  ]
    """

    init_value: Real
    end_value: Real
    transition_steps: Length
    transition_begin: Real = 0

    def _at(self, step: Step) -> Array:
        return line(self.init_value, self.end_value, _share_done(self, step))


class polynomial_schedule(BaseSchedule):
    """Like `linear_schedule`, with the share of the way still to go raised to `power`.

    Examples:
        >>> print(optx.polynomial_schedule(16.0, 0.0, 2, 4)(jnp.arange(6)))
        [16.  9.  4.  1.  0.  0.]
    """

    init_value: Real
    end_value: Real
    power: NonNegative
    transition_steps: Length
    transition_begin: Real = 0

    def _at(self, step: Step) -> Array:
        return line(self.end_value, self.init_value, (1 - _share_done(self, step)) ** self.power)


def _share_done(ramp: linear_schedule | polynomial_schedule, step: Step) -> Array:
    """Returns how much of the ramp lies behind `step`, from 0 to 1.

    A ramp of no steps stays at its larger end. The other end is usually 0, which would stop
    training. A negative length means a constant, as in Optax.
    """
    done = progress(step, ramp.transition_begin, ramp.transition_steps)
    rises = abs(ramp.end_value) > abs(ramp.init_value)
    runs = (ramp.transition_steps > 0) | (ramp.transition_steps == 0) & rises
    return done if runs is True else jnp.where(runs, done, 0)


class exponential_decay(BaseSchedule):
    """`init_value`, multiplied by `decay_rate` every `transition_steps` after `transition_begin`.

    `staircase` does so in jumps, and `end_value` is where it stops. With a `transition_steps` or
    `decay_rate` of 0, it stays at `init_value`.

    Examples:
        >>> print(optx.exponential_decay(1.0, 2, 0.5, staircase=True)(jnp.arange(6)))
        [1.   1.   0.5  0.5  0.25 0.25]
    """

    init_value: Real
    transition_steps: Length
    decay_rate: NonNegative
    transition_begin: Real = 0
    staircase: Flag = False
    end_value: Real | None = None

    def _at(self, step: Step) -> Array:
        elapsed = since(step, self.transition_begin)
        period = as_length(self.transition_steps, elapsed)
        decays = jnp.logical_and(period > 0, self.decay_rate > 0)
        period += period == 0  # avoids dividing by 0, and keeps the dtype and the array library
        if self.staircase:
            # `floor(elapsed / period)` could jump a step late. In JAX 0.10.2, XLA multiplies by a
            # rounded reciprocal, so that 41 / 41 comes out just below 1.
            periods = as_float(elapsed // period * reached(elapsed, period))
        else:
            periods = as_float(elapsed) / as_float(period)
        first = as_float(self.init_value)
        factor = _power(self.decay_rate, periods)
        # A schedule that grows from 0 must stay 0 when the factor overflows, but 0 * inf is NaN.
        value = first * jnp.where(decays & ((first != 0) | jnp.isfinite(factor)), factor, 1)
        if self.end_value is None:
            return value
        last = as_float(self.end_value)
        past_the_end = jnp.where(self.decay_rate < 1, value < last, value > last)
        return jnp.where(decays & past_the_end, last, value)


def _power(base: Scalar, exponent: Array) -> Array:
    """`base ** exponent`. A base of 0, whose result the caller discards, is treated as 1."""
    if isinstance(base, float) and abs(base - 1) < 0.01:
        # Rounding such a base to float32 would lose digits of its distance from 1, so take its
        # logarithm first, in float64.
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


# No exponent gives weights whose relative width is more than 0.3003.
check_sigma_rel = Within("(0, 0.3]")


def power_exponent(sigma_rel: Scalar) -> Scalar:
    """The `gamma` for which weights that grow as `t**gamma` have the width `sigma_rel`.

    With `x = gamma + 2` and `s = sigma_rel**-2`, the width's equation is the cubic
    `x**3 + x**2 - s*x + s = 0`. This is its largest root, by Viete's formula. A Python number
    gives a result in float64.
    """
    xp = jnp if isinstance(sigma_rel, Array) else np
    s = sigma_rel**-2
    radius = xp.sqrt(3 * s + 1) / 3
    angle = xp.arccos(-(1 + 18 * s) / 27 / radius**3)
    return 2 * radius * xp.cos(angle / 3) - 1 / 3 - 2


class power_decay(BaseSchedule):
    """A `decay` for `ema` that makes the average's length grow with the run.

        decay = (1 - 1/t)^(gamma+1)       sigma_rel^2 = (gamma+1) / ((gamma+2)^2 * (gamma+3))

    Step `t` gets a weight that grows as `t^gamma`, and the initial parameters get none. See Karras
    et al. 2024, arXiv:2312.02696.

    Args:
        sigma_rel: The standard deviation of those weights, as a share of the run so far: 0.05 to
            0.15 is usual, and 0.289 gives the plain mean.

    Examples:
        >>> print(optx.power_decay(0.1)(jnp.array([0, 9, 99, 999])))
        [0.    0.433 0.923 0.992]
    """

    sigma_rel: Annotated[Scalar, check_sigma_rel]

    def _at(self, step: Step) -> Array:
        return jnp.where(step == 0, 0, jnp.exp(self._log_decay(step)))

    def _complement(self, count: Scalar) -> Array:
        """`1 - decay`, which `ema` uses as the weight of the newest parameters.

        Late in a run the decay is so close to 1 that subtracting it in float32 would leave few
        correct digits, so this computes the difference directly.
        """
        with standard_promotion():
            step = as_step(count)
            return jnp.where(step == 0, 1, -jnp.expm1(self._log_decay(step)))

    def _log_decay(self, step: Step) -> Array:
        """The logarithm of the decay.

        Step 0 is treated as step 1. The callers discard that value, but an infinity there would put
        NaN into their derivatives.
        """
        log_ratio = -jnp.log1p(1 / as_float(step + (step == 0)))
        return as_float(power_exponent(self.sigma_rel) + 1) * log_ratio
