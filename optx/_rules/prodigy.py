"""Prodigy."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import bias_correction, decayed, safe_divide, sqrt, square
from optx._arrays.slots import Slots
from optx._config.arguments import (
    Flag,
    Mask,
    NonNegative,
    Positive,
    Rate,
    Scalar,
    StateDtype,
    Within,
)
from optx._core.copies import FIRST_STEP
from optx._core.rule.hooks import InitialSlots
from optx._core.rule.hyper import Hyper
from optx._rules.base import Rule
from optx._rules.quotients import divide_with_eps


def _check_betas(label: str, value: Any) -> tuple[Scalar, ...]:
    if not hasattr(value, "__len__") or len(value) != 2:
        raise TypeError(f"{label} must be two decays, such as (0.9, 0.999), got {value!r}.")
    return tuple(Within("[0, 1)")(label, beta) for beta in value)


class prodigy(Rule):
    """Adam that finds its own step size `d` (Mishchenko and Defazio 2023, arXiv:2306.06101).

        m, v as in adam, of d*g
        step = lr * d * sqrt(1-b2^t) / (1-b1^t)
        r = b3*r + step * d/d0 * sum(g*(p0 - p))          over all leaves; p0 is the first p
        s = b3*s + step * d/d0 * g
        d = max(d, estim_lr_coef * r / sum(|s|))
        p -= step * (m / (sqrt(v) + d*eps) + weight_decay*p)

    Args:
        learning_rate: A factor on `d`: leave it at 1, or pass a schedule that peaks there.
        betas: `b1` and `b2`.
        beta3: `b3`; by default the root of `b2`.
        eps: Added outside the square root, in units of `d`.
        estim_lr0: `d0`, the first `d`.
        estim_lr_coef: Scales the estimate of `d`.
        weight_decay: As in `adamw`.
        safeguard_warmup: Whether `s` takes `d` in place of `step`, which keeps a warm-up from
            inflating the estimate.
        weight_decay_mask: Which leaves to decay.
        state_dtype: `"bfloat16"` or `"int8"` stores `m`, `v` and `s` in less than float32.

    Examples:
        >>> tx, params = optx.prodigy(), jnp.zeros(2)
        >>> state = tx.init(params)
        >>> for _ in range(300):
        ...     params, state = tx.step(params - 5, params, state)
        >>> print(params)
        [5. 5.]
    """

    learning_rate: Rate = 1.0
    betas: Annotated[Sequence[float], _check_betas] = (0.9, 0.999)
    beta3: Annotated[Scalar, Within("[0, 1]")] | None = None
    eps: NonNegative = 1e-8
    estim_lr0: Positive = 1e-6
    estim_lr_coef: Positive = 1.0
    weight_decay: Rate = 0.0
    safeguard_warmup: Flag = False
    weight_decay_mask: Mask = None
    _: KW_ONLY
    state_dtype: StateDtype = None

    initial_scalars: ClassVar = {"estim_lr": 0.0, "numerator": 0.0}
    _weights_slot = "start"
    _extensions = (FIRST_STEP,)

    def hyperparameters(self) -> dict[str, Any]:
        values = super().hyperparameters()
        b1, b2 = values.pop("betas")
        return values | {"b1": b1, "b2": b2, "b3": b2**0.5 if self.beta3 is None else self.beta3}

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        return {"mu": 0.0, "nu": 0.0, "grad_sum": 0.0, "start": p}

    @staticmethod
    def sum_over_leaves(g: Array, p: Array, slots: Slots, h: Hyper) -> dict[str, Array]:
        *_, weight = _step_sizes(h)
        return {
            "progress": jnp.sum((g.conj() * (slots.start - p)).real),
            "denominator": jnp.sum(jnp.abs(h.b3 * slots.grad_sum + weight * g)),
        }

    @staticmethod
    def prepare(h: Hyper) -> None:
        h.d, h.step, h.weight = _step_sizes(h)
        h.numerator = h.b3 * h.numerator + h.step * (h.d / h.estim_lr0) * h.progress
        estimate = safe_divide(h.estim_lr_coef * h.numerator, h.denominator, 0)
        h.estim_lr = jnp.maximum(h.d, estimate)

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        slots.update_moment("grad_sum", g, h.b3, h.weight)
        m = slots.update_moment("mu", h.d * g, h.b1)
        v = slots.update_moment("nu", square(h.d * g), h.b2)
        direction = divide_with_eps(m, sqrt(v) + h.estim_lr * h.eps, h.eps)
        return -h.step * decayed(direction, p, h.weight_decay, h.weight_decay_mask)


def _step_sizes(h: Hyper) -> tuple[Array, Array, Array]:
    """`d` as the last step left it, `step`, and the gradient's weight in `s`."""
    d = jnp.maximum(h.estim_lr, h.estim_lr0)
    step = h.learning_rate * d * sqrt(bias_correction(h.b2, h.t)) / bias_correction(h.b1, h.t)
    return d, step, (d if h.safeguard_warmup else step) * (d / h.estim_lr0)
