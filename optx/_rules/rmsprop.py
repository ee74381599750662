"""Rules that divide by a running size of the gradient: RMSProp, AdaGrad and Adadelta.

All three keep that size, squared, in the slot `nu`, except that centered RMSProp keeps a mean and a
variance. RMSProp takes its optional momentum from `sgd.py`.
"""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.arithmetic import (
    bias_correction,
    decayed,
    divide_with_eps,
    is_floor,
    sqrt,
    square,
)
from optx._arrays.slots import Slots
from optx._config.arguments import (
    Decay,
    Flag,
    Fraction,
    LearningRate,
    Mask,
    Momentum,
    NonNegative,
    Rate,
    StateDtype,
)
from optx._core.rule.hooks import Hyper, InitialSlots
from optx._core.rule.rule import Rule
from optx._rules.sgd import with_momentum


class rmsprop(Rule):
    """Divides by a moving root mean square (Tieleman and Hinton 2012; Graves, arXiv:1308.0850).

        v = decay*v + (1-decay)*g*g       centered: less the square of g's moving mean
        p -= lr * g / sqrt(v + eps)       or by sqrt(v) + eps

    Args:
        learning_rate: A number or a schedule.
        decay: The decay of the moving averages.
        eps: Keeps the denominator from zero.
        initial_scale: The first value of `v`.
        eps_in_sqrt: Whether `eps` is inside the root. torch has it outside.
        centered: Whether to divide by the standard deviation.
        momentum: The decay of a velocity that sums the steps, learning rate included.
        nesterov: Whether that velocity looks one step ahead.
        bias_correction: Whether to divide the averages by `1 - decay^t`.
        state_dtype: `"bfloat16"` or `"int8"` stores the moments in less than float32.

    Examples:
        >>> tx, params = optx.rmsprop(0.25, decay=0.75), jnp.ones(2)
        >>> print(tx.step(jnp.array([3.0, -0.2]), params, tx.init(params))[0])
        [0.5 1.5]
    """

    learning_rate: LearningRate
    decay: Decay = 0.9
    eps: NonNegative = 1e-8
    initial_scale: NonNegative = 0.0
    eps_in_sqrt: Flag = True
    centered: Flag = False
    momentum: Momentum | None = None
    nesterov: Flag = False
    bias_correction: Flag = False
    _: KW_ONLY
    state_dtype: StateDtype = None

    squares = ("nu", "variance")

    _rereads_gradient = True

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        moments = (
            {"mu": 0.0, "variance": h.initial_scale} if h.centered else {"nu": h.initial_scale}
        )
        return moments | ({} if h.momentum is None else {"velocity": 0.0})

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        boost = 1 / bias_correction(h.decay, h.t) if h.bias_correction else 1
        if h.centered:
            # Keep the variance itself. Computing it as `E[g*g] - E[g]**2` would lose digits.
            slots.update_moment("variance", h.decay * square(g - slots.mu), h.decay)
            slots.update_moment("mu", g, h.decay)
            v = jnp.maximum(boost * (slots.variance - (boost - 1) * square(slots.mu)), 0)
        else:
            v = boost * slots.update_moment("nu", square(g), h.decay)
        if h.eps_in_sqrt and is_floor(h.eps):
            direction = g * lax.rsqrt(v + h.eps)
        else:
            direction = divide_with_eps(
                g, sqrt(v + h.eps) if h.eps_in_sqrt else sqrt(v) + h.eps, h.eps
            )
        step = -h.learning_rate * direction
        if h.momentum is None:
            return step
        return with_momentum(step, slots, "velocity", h.momentum, h.nesterov)


class adagrad(Rule):
    """Divides by the root of all squared gradients so far (Duchi et al. 2011, JMLR 12).

        v += g*g
        p -= lr * g / sqrt(v + eps)

    Args:
        learning_rate: A number or a schedule.
        initial_accumulator_value: The first value of `v`.
        eps: Added inside the root. torch has it outside.
        state_dtype: `"bfloat16"` or `"int8"` stores `v` in less than float32.

    Examples:
        >>> tx, params = optx.adagrad(0.25, initial_accumulator_value=0.0), jnp.ones(2)
        >>> print(tx.step(jnp.array([3.0, -0.2]), params, tx.init(params))[0])
        [0.75 1.25]
    """

    learning_rate: LearningRate
    initial_accumulator_value: NonNegative = 0.1
    eps: NonNegative = 1e-7
    _: KW_ONLY
    state_dtype: StateDtype = None

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        return {"nu": h.initial_accumulator_value}

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        slots.nu += square(g)
        return -h.learning_rate * g * lax.rsqrt(jnp.where(slots.nu == 0, 1, slots.nu + h.eps))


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
