"""LAMB and LARS, which make the size of each leaf's step proportional to that leaf's norm.

They take their directions from `adam.py` and `sgd.py`, and multiply them by a *trust ratio*: the
norm of the parameter over the norm of the direction.
"""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import decayed, is_zero, norm, safe_divide
from optx._arrays.norm import norm_of
from optx._arrays.slots import Slots
from optx._config.arguments import (
    Decay,
    Flag,
    LearningRate,
    Mask,
    Momentum,
    NonNegative,
    Rate,
    StateDtype,
)
from optx._core.rule.hooks import Hyper, InitialSlots
from optx._core.rule.kernels import param_norm
from optx._core.rule.rule import Rule
from optx._rules.adam import adam_direction, adam_slots
from optx._rules.sgd import with_momentum


def _trust(p_norm: Array, u: Array) -> Array:
    """The trust ratio `|p| / |u|`, or 1 if either norm is 0."""
    return jnp.where(p_norm == 0, 1, safe_divide(p_norm, norm(u), 1))


class lamb(Rule):
    """AdamW's direction, scaled to each leaf's norm (You et al. 2020, arXiv:1904.00962).

        u = adam's direction + weight_decay*p
        p -= lr * u * |p|/|u|             the ratio is 1 where either norm is 0

    The arguments are those of `adamw`.

    Examples:
        >>> tx, params = optx.lamb(0.25), jnp.full(2, 4.0)
        >>> print(tx.step(jnp.array([3.0, -2.0]), params, tx.init(params))[0])
        [3. 5.]
    """

    learning_rate: LearningRate
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-6
    eps_root: NonNegative = 0.0
    weight_decay: Rate = 0.0
    mask: Mask = None
    _: KW_ONLY
    state_dtype: StateDtype = None

    has_temporaries = True
    _reads_params = True
    slots = staticmethod(adam_slots)

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        u = decayed(adam_direction(g, slots, h), p, h.weight_decay, h.mask)
        return (-h.learning_rate * _trust(param_norm(h), u)) * u


class lars(Rule):
    """Momentum, scaled to each leaf's norm (You et al. 2017, arXiv:1708.03888).

        u = g + weight_decay*p
        v = momentum*v - lr * u * trust_coefficient*|p|/(|u| + eps)
        p += v

    Args:
        learning_rate: A number or a schedule.
        weight_decay: Added to the gradient, before the scaling.
        weight_decay_mask: Which leaves to decay.
        trust_coefficient: The step's norm as a share of the leaf's, per unit of learning rate.
        eps: Added to the norm of `u`.
        trust_ratio_mask: Which leaves to scale. The others, and any with a zero norm, are not.
        momentum: The decay of `v`.
        nesterov: Whether to look one momentum step ahead.
        state_dtype: `"bfloat16"` or `"int8"` stores `v` in less than float32.

    Examples:
        >>> tx, params = optx.lars(1.0, trust_coefficient=0.5), jnp.array([0.0, 4.0])
        >>> tx.step(jnp.array([8.0, 0.0]), params, tx.init(params))[0]
        Array([-2.,  4.], dtype=float32)
    """

    learning_rate: LearningRate
    weight_decay: Rate = 0.0
    weight_decay_mask: Mask = True
    trust_coefficient: NonNegative = 0.001
    eps: NonNegative = 0.0
    trust_ratio_mask: Mask = True
    momentum: Momentum = 0.9
    nesterov: Flag = False
    _: KW_ONLY
    state_dtype: StateDtype = None

    _needs_whole_leaves = True

    @property
    def _reads_params(self) -> bool:  # type: ignore[override]
        return self.trust_ratio_mask is not False

    @property
    def has_temporaries(self) -> bool:  # type: ignore[override]
        return not is_zero(self.weight_decay)

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        return {"velocity": 0.0}

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        u, trust = decayed(g, p, h.weight_decay, h.weight_decay_mask), jnp.ones((), p.real.dtype)
        if h.trust_ratio_mask:
            # `u` may be too large or too small to square, so this is the norm of `u * rescale`.
            p_norm, (u_norm, rescale) = param_norm(h), norm_of([u])
            is_scaled = (p_norm != 0) & (u_norm != 0)
            ratio = safe_divide(h.trust_coefficient * p_norm, u_norm + h.eps * rescale, 1)
            u, trust = u * jnp.where(is_scaled, rescale, 1), jnp.where(is_scaled, ratio, 1)
        step = (-h.learning_rate * trust) * u
        return with_momentum(step, slots, "velocity", h.momentum, h.nesterov)
