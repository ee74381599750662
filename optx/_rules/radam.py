"""Rectified Adam."""

from dataclasses import KW_ONLY
from typing import Annotated

import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import bias_correction, log_of, safe_divide, sqrt
from optx._arrays.slots import Slots
from optx._config.arguments import (
    Decay,
    Flag,
    LearningRate,
    NonNegative,
    Scalar,
    StateDtype,
    Within,
)
from optx._core.rule.hyper import Hyper
from optx._rules.adam import adam_slots, first_moment, second_moment
from optx._rules.base import Rule
from optx._rules.quotients import divide_with_eps


class radam(Rule):
    """Adam with a warm-up derived from the variance of `v` (Liu et al. 2020, arXiv:1908.03265).

        m, v as in adam, corrected for their start at zero
        n = 2/(1-b2) - 1;  rho = n - 2*t*b2^t/(1-b2^t)
        r = sqrt((rho-4)*(rho-2)*n / ((n-4)*(n-2)*rho))
        p -= lr * r*m/(sqrt(v + eps_root) + eps)        or lr*m while rho < threshold

    Args:
        threshold: The number of effective samples, `rho`, from which `v` is trusted. The other
            arguments are those of `adamw`.

    Examples:
        >>> tx, params = optx.radam(0.25), jnp.ones(2)
        >>> print(tx.step(jnp.array([1.0, -2.0]), params, tx.init(params))[0])
        [0.75 1.5 ]
    """

    learning_rate: LearningRate
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    threshold: Annotated[Scalar, Within("[4, inf]")] = 5.0
    _: KW_ONLY
    nesterov: Flag = False
    state_dtype: StateDtype = None

    slots = staticmethod(adam_slots)

    @staticmethod
    def prepare(h: Hyper) -> None:
        n = 2 / (1 - h.b2) - 1
        rho = n - 2 * h.t * jnp.exp(h.t * log_of(h.b2)) / bias_correction(h.b2, h.t)
        h.adaptive = rho >= h.threshold
        r_squared = safe_divide((rho - 4) * (rho - 2) * n, (n - 4) * (n - 2) * rho, 0)
        h.r = sqrt(jnp.where(h.adaptive, r_squared, 1))

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        m, v = first_moment(g, slots, h.b1, h.t, h.nesterov), second_moment(g, slots, h.b2, h.t)
        size = jnp.where(h.adaptive, sqrt(v + h.eps_root) + h.eps, 1)
        return divide_with_eps((-h.learning_rate * h.r) * m, size, h.eps)
