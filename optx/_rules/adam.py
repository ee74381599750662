"""Adam and AdamW, and the functions for their two moments.

This is the model for writing a rule. The other rules that keep such moments, including Muon's
fallback and SOAP, call `first_moment` and `second_moment` from here.
"""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import bias_correction, decayed, divide_with_eps, sqrt
from optx._arrays.slots import Slots
from optx._config.arguments import (
    Decay,
    Flag,
    LearningRate,
    Mask,
    MomentDtype,
    NonNegative,
    Rate,
    SignedDecay,
    StateDtype,
)
from optx._core.checker import Effect
from optx._core.rule.hooks import Hyper, InitialSlots
from optx._core.rule.rule import Rule


def first_moment(
    g: Array, slots: Slots, b1: Array | float, t: Array, nesterov: bool = False
) -> Array:
    """Updates `slots.mu`, and returns it corrected for its start at zero."""
    slots.update_moment("mu", g, b1)
    if nesterov:
        ahead, now = b1 / bias_correction(b1, t + 1), (1 - b1) / bias_correction(b1, t)
        return slots.mu * ahead + g * now
    return slots.mu * (1 / bias_correction(b1, t))


def second_moment(g: Array, slots: Slots, b2: Array | float, t: Array) -> Array:
    """Updates `slots.nu`, and returns it (or AMSGrad's maximum) corrected for its start at zero."""
    nu = slots.update_moment("nu", g, b2, squared=True)
    if "nu_max" in slots:
        # Unlike `maximum`, this is sure to keep a NaN.
        slots.nu_max = jnp.where((nu > slots.nu_max) | jnp.isnan(nu), nu, slots.nu_max)
        return slots.nu_max * (1 / bias_correction(b2, t))
    return slots.nu * (1 / bias_correction(b2, t))


def adam_direction(g: Array, slots: Slots, h: Hyper, nesterov: bool = False) -> Array:
    """Updates both moments, and returns Adam's step before the learning rate and its sign."""
    m, v = first_moment(g, slots, h.b1, h.t, nesterov), second_moment(g, slots, h.b2, h.t)
    return divide_with_eps(m, sqrt(v + h.eps_root) + h.eps, h.eps)


def adam_slots(p: Array, h: Hyper) -> InitialSlots:
    """Moving averages of the gradient and of its square, for Adam and its relatives."""
    moments = {"mu": (0.0, getattr(h, "mu_dtype", None)), "nu": 0.0}
    return moments | ({"nu_max": 0.0} if getattr(h, "amsgrad", False) else {})


class adamw(Rule):
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019, arXiv:1711.05101).

        m = b1*m + (1-b1)*g
        v = b2*v + (1-b2)*g*g
        p = p*(1 - lr*weight_decay) - lr * (m/(1-b1^t)) / (sqrt(v/(1-b2^t) + eps_root) + eps)

    Args:
        learning_rate: A number or a schedule, as are `b1`, `b2` and `weight_decay`.
        b1: The decay of `m`.
        b2: The decay of `v`.
        eps: Added outside the square root.
        eps_root: Added inside it.
        mu_dtype: Like `state_dtype`, for `m` alone.
        weight_decay: The share of `p` removed in a step, per unit of learning rate.
        mask: Which leaves to decay: a tree of booleans, or a function that returns one.
        nesterov: Whether to use NAdam's look-ahead in place of `m`.
        amsgrad: Whether to divide by the largest `v` so far, taken before the correction.
        maximize: Whether to climb the gradient.
        state_dtype: `"bfloat16"` or `"int8"` stores the moments in less than float32.
        cautious_decay: Whether to decay only the elements whose update already points towards
            zero (Chen et al. 2025, arXiv:2510.12402).

    Examples:
        >>> tx, params = optx.adamw(0.1, weight_decay=0.5), jnp.ones(2)
        >>> print(tx.step(jnp.array([3.0, -0.2]), params, tx.init(params))[0])
        [0.85 1.05]
    """

    learning_rate: LearningRate
    b1: SignedDecay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    mu_dtype: MomentDtype = None
    weight_decay: Rate = 1e-4
    mask: Mask = None
    _: KW_ONLY
    nesterov: Flag = False
    amsgrad: Flag = False
    maximize: Flag = False
    state_dtype: StateDtype = None
    cautious_decay: Flag = False

    squares = ("nu", "nu_max")
    slots = staticmethod(adam_slots)

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        direction = adam_direction(-g if h.maximize else g, slots, h, h.nesterov)
        return -h.learning_rate * decayed(direction, p, h.weight_decay, h.mask, h.cautious_decay)


class adam(Rule):
    """Adam (Kingma and Ba 2015, arXiv:1412.6980): `adamw` with no weight decay.

        m = b1*m + (1-b1)*g
        v = b2*v + (1-b2)*g*g
        p -= lr * (m/(1-b1^t)) / (sqrt(v/(1-b2^t) + eps_root) + eps)

    The arguments are those of `adamw`.

    Examples:
        >>> tx, params = optx.adam(0.25), jnp.ones(2)
        >>> print(tx.step(jnp.array([3.0, -0.2]), params, tx.init(params))[0])
        [0.75 1.25]
    """

    learning_rate: LearningRate
    b1: SignedDecay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    mu_dtype: MomentDtype = None
    _: KW_ONLY
    nesterov: Flag = False
    amsgrad: Flag = False
    maximize: Flag = False
    state_dtype: StateDtype = None

    squares = ("nu", "nu_max")
    slots = staticmethod(adam_slots)

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        return -h.learning_rate * adam_direction(-g if h.maximize else g, slots, h, h.nesterov)


class scale_by_adam(Rule):
    """Adam's direction alone, with no learning rate. The arguments are those of `adamw`.

    It points uphill, so `step` refuses a chain in which no later link negates it.

    Examples:
        >>> tx, grads = optx.scale_by_adam(), jnp.array([3.0, -0.2])
        >>> print(tx.update(grads, tx.init(grads))[0].round(4))
        [ 1. -1.]
    """

    b1: SignedDecay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    mu_dtype: MomentDtype = None
    _: KW_ONLY
    nesterov: Flag = False
    state_dtype: StateDtype = None

    slots = staticmethod(adam_slots)
    _effect = Effect.POINTS

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        return adam_direction(g, slots, h, h.nesterov)
