"""Gradient descent, the forms of momentum, and Lion, which steps by the sign of a momentum.

`sgd` sums gradients and then applies the learning rate, whereas `momentum` applies the rate first.
Both use `with_momentum`, as do LARS and RMSProp.
"""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import decayed, update_moment
from optx._arrays.slots import Slots
from optx._config.arguments import (
    Decay,
    Flag,
    LearningRate,
    Mask,
    MomentDtype,
    Momentum,
    Rate,
    StateDtype,
)
from optx._core.rule.hooks import Hyper, InitialSlots
from optx._core.rule.rule import Rule


def with_momentum(x: Array, slots: Slots, name: str, decay: Array | float, nesterov: bool) -> Array:
    """Adds `x` to the decaying sum in slot `name`, and returns the step to take."""
    total = slots.update_moment(name, x, decay, weight=1)
    return decay * total + x if nesterov else total


class sgd(Rule):
    """Gradient descent, with momentum in the form that Optax and torch use.

        b = momentum*b + g
        p -= lr*b                         with nesterov: p -= lr*(momentum*b + g)

    See Sutskever et al. 2013, "On the importance of initialization and momentum in deep learning".

    Args:
        learning_rate: A number or a schedule.
        momentum: The decay of `b`. With `None` there is no per-parameter state.
        nesterov: Whether to look one momentum step ahead.
        accumulator_dtype: Optax's name for `state_dtype`.
        state_dtype: `"bfloat16"` or `"int8"` stores `b` in less than float32.

    Examples:
        >>> tx, params = optx.sgd(0.25, momentum=0.9), jnp.ones(2)
        >>> tx.step(jnp.array([1.0, -2.0]), params, tx.init(params))[0]
        Array([0.75, 1.5 ], dtype=float32)
    """

    learning_rate: LearningRate
    momentum: Momentum | None = None
    nesterov: Flag = False
    accumulator_dtype: MomentDtype = None
    _: KW_ONLY
    state_dtype: StateDtype = None

    _is_linear = True

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        return {} if h.momentum is None else {"trace": (0.0, h.accumulator_dtype)}

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        if h.momentum is not None:
            g = with_momentum(g, slots, "trace", h.momentum, h.nesterov)
        return -h.learning_rate * g


class momentum(Rule):
    """Classical momentum (Polyak 1964), with the learning rate inside the velocity.

        v = decay*v - lr*g
        p += v                            with nesterov: p += decay*v - lr*g

    It equals `sgd` with momentum only while the rate is constant.

    Args:
        learning_rate: A number or a schedule.
        decay: The share of the velocity that is kept from step to step.
        nesterov: Whether to look one momentum step ahead.
        state_dtype: `"bfloat16"` or `"int8"` stores `v` in less than float32.

    Examples:
        >>> tx, params = optx.momentum(0.25), jnp.ones(2)
        >>> tx.step(jnp.array([1.0, -2.0]), params, tx.init(params))[0]
        Array([0.75, 1.5 ], dtype=float32)
    """

    learning_rate: Rate
    decay: Momentum = 0.9
    nesterov: Flag = False
    _: KW_ONLY
    state_dtype: StateDtype = None

    _is_linear = True

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        return {"velocity": 0.0}

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        return with_momentum(-h.learning_rate * g, slots, "velocity", h.decay, h.nesterov)


class trace(Rule):
    """The momentum of `sgd` alone: `b = decay*b + g`, handed on with no learning rate.

    Examples:
        >>> tx, grads = optx.trace(0.5), jnp.array([2.0, -4.0])
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> print(tx.update(grads, state)[0])
        [ 3. -6.]
    """

    decay: Momentum
    nesterov: Flag = False
    accumulator_dtype: MomentDtype = None
    _: KW_ONLY
    state_dtype: StateDtype = None

    _is_linear = True

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        return {"trace": (0.0, h.accumulator_dtype)}

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        return with_momentum(g, slots, "trace", h.decay, h.nesterov)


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
            # This is `b2 * lead`, which has the same sign. It uses only the new moment, so the
            # old one need not be kept.
            lead = h.b1 * slots.mu + (h.b2 - h.b1) * g
        direction = decayed(jnp.sign(lead), p, h.weight_decay, h.mask, h.cautious_decay)
        return -h.learning_rate * direction
