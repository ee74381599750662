"""AdaDelta."""

from dataclasses import KW_ONLY

from jax import Array

from optx._arrays.arithmetic import decayed, sqrt, square
from optx._arrays.slots import Slots
from optx._config.arguments import Fraction, LearningRate, Mask, NonNegative, Rate, StateDtype
from optx._core.rule.hooks import InitialSlots
from optx._core.rule.hyper import Hyper
from optx._rules.base import Rule
from optx._rules.quotients import divide_with_eps


class adadelta(Rule):
    """Sizes each step by past steps over past gradients (Zeiler 2012, arXiv:1212.5701).

        g += weight_decay*p
        v = rho*v + (1-rho)*g*g
        u = g * sqrt(w + eps) / sqrt(v + eps)
        w = rho*w + (1-rho)*u*u
        p -= lr*u

    Args:
        learning_rate: A number or a schedule; the paper's is 1. As in Optax, the default of `None`
            hands `u` on with its sign unflipped, for a later link to scale.
        rho: The decay of both averages.
        eps: Added inside both roots. It sets the size of the first steps.
        weight_decay: Added to the gradient, before the scaling.
        weight_decay_mask: Which leaves to decay.
        state_dtype: `"bfloat16"` or `"int8"` stores the averages in less than float32.

    Examples:
        >>> tx, params = optx.adadelta(1.0, rho=0.75, eps=1e-4), jnp.ones(2)
        >>> print(tx.step(jnp.array([3.0, -2.0]), params, tx.init(params))[0])
        [0.98 1.02]
    """

    learning_rate: LearningRate = None
    rho: Fraction = 0.9
    eps: NonNegative = 1e-6
    weight_decay: Rate = 0.0
    weight_decay_mask: Mask = None
    _: KW_ONLY
    state_dtype: StateDtype = None

    squares = ("nu", "nu_update")

    _rereads_gradient = True

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        return {"nu": 0.0, "nu_update": 0.0}

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        g = decayed(g, p, h.weight_decay, h.weight_decay_mask)
        v = slots.update_moment("nu", square(g), h.rho)
        u = g * divide_with_eps(sqrt(slots.nu_update + h.eps), sqrt(v + h.eps), h.eps)
        slots.update_moment("nu_update", square(u), h.rho)
        return -h.learning_rate * u
