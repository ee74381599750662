"""Lion."""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import decayed, update_moment
from optx._arrays.slots import Slots
from optx._config.arguments import Decay, Flag, LearningRate, Mask, MomentDtype, Rate, StateDtype
from optx._core.rule.hooks import InitialSlots
from optx._core.rule.hyper import Hyper
from optx._rules.base import Rule


class lion(Rule):
    """Steps by the sign of a momentum (Chen et al. 2023, arXiv:2302.06675).

        p = p*(1 - lr*weight_decay) - lr * sign(b1*m + (1-b1)*g)
        m = b2*m + (1-b2)*g

    Every element moves by the whole rate, so it wants one several times smaller than AdamW's.

    Args:
        b1: The weight of `m` in the step.
        b2: The decay of `m`. The other arguments are those of `adamw`.

    Examples:
        >>> tx, params = optx.lion(0.25, weight_decay=0.0), jnp.ones(2)
        >>> tx.step(jnp.array([3.0, -0.2]), params, tx.init(params))[0]
        Array([0.75, 1.25], dtype=float32)
    """

    learning_rate: LearningRate
    b1: Decay = 0.9
    b2: Decay = 0.99
    mu_dtype: MomentDtype = None
    weight_decay: Rate = 1e-3
    mask: Mask = None
    _: KW_ONLY
    state_dtype: StateDtype = None
    cautious_decay: Flag = False

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        return {"mu": (0.0, h.mu_dtype)}

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        lead = update_moment(slots.mu, g, h.b1)
        slots.update_moment("mu", g, h.b2)
        if isinstance(h.b2, float) and h.b2 >= 0.5:
            # The same times b2, from the new moment, so that the old one need not be kept.
            lead = h.b1 * slots.mu + (h.b2 - h.b1) * g
        direction = decayed(jnp.sign(lead), p, h.weight_decay, h.mask, h.cautious_decay)
        return -h.learning_rate * direction
