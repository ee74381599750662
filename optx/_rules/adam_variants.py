"""Adam's relatives: NAdam, AdaMax, AdaBelief, AdEMAMix and RAdam.

Each changes one part of Adam, and takes the rest from the functions in `adam.py`.
"""

from dataclasses import KW_ONLY
from typing import Annotated

import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import (
    bias_correction,
    decayed,
    divide_with_eps,
    log_of,
    safe_divide,
    sqrt,
    square,
    update_moment,
)
from optx._arrays.slots import Slots
from optx._config.arguments import (
    Decay,
    Flag,
    Fraction,
    LearningRate,
    Mask,
    MomentDtype,
    NonNegative,
    Rate,
    Scalar,
    StateDtype,
    Within,
)
from optx._core.rule.hooks import Hyper, InitialSlots
from optx._core.rule.rule import Rule
from optx._rules.adam import adam, adam_slots, adamw, first_moment, second_moment


class nadam(adam):
    """Adam with Nesterov momentum (Dozat 2016): `adam` with `nesterov=True`.

    As in Optax, `b1` is constant. torch's `NAdam` raises it during the run.

    Examples:
        >>> tx, params = optx.nadam(0.19), jnp.ones(2)
        >>> print(tx.step(jnp.array([3.0, -0.2]), params, tx.init(params))[0])
        [0.72 1.28]
    """

    _: KW_ONLY
    nesterov: Flag = True


class nadamw(adamw):
    """`nadam` with decoupled weight decay: `adamw` with `nesterov=True`.

    Examples:
        >>> tx, params = optx.nadamw(0.19, weight_decay=1.0), jnp.ones(2)
        >>> print(tx.step(jnp.array([3.0, -0.2]), params, tx.init(params))[0])
        [0.53 1.09]
    """

    _: KW_ONLY
    nesterov: Flag = True


class adamax(Rule):
    """Adam with a decaying maximum for its second moment (Kingma and Ba 2015, arXiv:1412.6980).

        m = b1*m + (1-b1)*g
        v = max(b2*v, |g| + eps)
        p -= lr * (m/(1-b1^t)) / v

    The arguments are those of `adamw`.

    Examples:
        >>> tx, params = optx.adamax(0.25), jnp.ones(2)
        >>> print(tx.step(jnp.array([3.0, -0.2]), params, tx.init(params))[0])
        [0.75 1.25]
    """

    learning_rate: LearningRate
    b1: Decay = 0.9
    b2: Fraction = 0.999
    eps: NonNegative = 1e-8
    _: KW_ONLY
    state_dtype: StateDtype = None

    slots = staticmethod(adam_slots)

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        slots.nu = v = jnp.maximum(h.b2 * slots.nu, jnp.abs(g) + h.eps)
        return divide_with_eps(-h.learning_rate * first_moment(g, slots, h.b1, h.t), v, h.eps)


class adabelief(Rule):
    """Adam that divides by the gradient's spread about `m` (Zhuang et al. 2020, arXiv:2010.07468).

        m = b1*m + (1-b1)*g
        v = b2*v + (1-b2)*(g - m)^2 + eps_root
        p = p*(1 - lr*weight_decay) - lr * (m/(1-b1^t)) / (sqrt(v/(1-b2^t)) + eps)

    Args:
        eps_root: Added to `v` at every step.
        weight_decay_mask: Which leaves to decay. The other arguments are those of `adamw`.

    Examples:
        >>> tx, params = optx.adabelief(0.09), jnp.ones(2)
        >>> print(tx.step(jnp.array([3.0, -0.2]), params, tx.init(params))[0])
        [0.9 1.1]
    """

    learning_rate: LearningRate
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-16
    eps_root: NonNegative = 1e-16
    weight_decay: Rate | None = None
    weight_decay_mask: Mask = None
    _: KW_ONLY
    nesterov: Flag = False
    state_dtype: StateDtype = None

    slots = staticmethod(adam_slots)

    _rereads_gradient = True

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        m = first_moment(g, slots, h.b1, h.t, h.nesterov)
        slots.nu = update_moment(slots.nu, square(g - slots.mu), h.b2) + h.eps_root
        direction = divide_with_eps(
            m, sqrt(slots.nu * (1 / bias_correction(h.b2, h.t))) + h.eps, h.eps
        )
        return -h.learning_rate * decayed(direction, p, h.weight_decay, h.weight_decay_mask)


class ademamix(Rule):
    """AdamW with a second, far slower momentum (Pagliardini et al. 2024, arXiv:2409.03137).

        m, v as in adam, corrected for their start at zero
        s = b3*s + (1-b3)*g
        p = p*(1 - lr*weight_decay) - lr * (m + alpha*s) / (sqrt(v + eps_root) + eps)

    Args:
        b3: The decay of `s`. The paper warms it up from `b1`, which a schedule can do.
        alpha: The weight of `s`; a number, or a schedule that warms it up from 0.
        mu_dtype: Like `state_dtype`, for `m` and `s` alone. The other arguments are those of
            `adamw`.

    Examples:
        >>> tx, params = optx.ademamix(0.1, b3=0.9, alpha=10.0), jnp.ones(2)
        >>> print(tx.step(jnp.array([3.0, -0.2]), params, tx.init(params))[0])
        [0.8 1.2]
    """

    learning_rate: LearningRate
    b1: Decay = 0.9
    b2: Decay = 0.999
    b3: Decay = 0.9999
    alpha: Rate = 5.0
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    mu_dtype: MomentDtype = None
    weight_decay: Rate = 0.0
    mask: Mask = None
    _: KW_ONLY
    state_dtype: StateDtype = None

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        return {**adam_slots(p, h), "mu_slow": (0.0, h.mu_dtype)}

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        m = first_moment(g, slots, h.b1, h.t) + h.alpha * slots.update_moment("mu_slow", g, h.b3)
        direction = divide_with_eps(
            m, sqrt(second_moment(g, slots, h.b2, h.t) + h.eps_root) + h.eps, h.eps
        )
        return -h.learning_rate * decayed(direction, p, h.weight_decay, h.mask)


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
        # Early on, the formula for `rho` subtracts two large numbers. It is also `t` less a small
        # number, which has a series.
        half = -0.5 * log_of(h.b2)
        is_early = h.t * half < 0.1
        short = h.t * _langevin(jnp.where(is_early, h.t * half, 0)) - _langevin(half)
        late = n - 2 * h.t * jnp.exp(h.t * log_of(h.b2)) / bias_correction(h.b2, h.t)
        rho = jnp.where(is_early, h.t - short, late)
        h.adaptive = jnp.where(is_early, h.t - h.threshold >= short, late >= h.threshold)
        r_squared = safe_divide((rho - 4) * (rho - 2) * n, (n - 4) * (n - 2) * rho, 0)
        h.r = sqrt(jnp.where(h.adaptive, r_squared, 1))

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        m, v = first_moment(g, slots, h.b1, h.t, h.nesterov), second_moment(g, slots, h.b2, h.t)
        size = jnp.where(h.adaptive, sqrt(v + h.eps_root) + h.eps, 1)
        return divide_with_eps((-h.learning_rate * h.r) * m, size, h.eps)


def _langevin(x: Array | float) -> Array | float:
    """`coth(x) - 1/x`, for `x` up to 0.1."""
    return x * (1 / 3 - x**2 * (1 / 45 - x**2 * (2 / 945 - x**2 * (1 / 4725 - x**2 * 2 / 93555))))
