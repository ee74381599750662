"""Rules that spare the user a choice: the schedule, or the learning rate itself.

Each keeps a copy of the weights in a slot, and a few scalars from step to step.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import (
    bias_correction,
    clamp,
    decayed,
    divide_with_eps,
    safe_divide,
    sqrt,
    square,
)
from optx._arrays.rounding import round_to
from optx._arrays.sharding import cast_like
from optx._arrays.slots import Slots
from optx._config.arguments import (
    Decay,
    Flag,
    Mask,
    NonNegative,
    Positive,
    Rate,
    Scalar,
    StateDtype,
    Steps,
    Within,
)
from optx._core.rule.hooks import Hyper, InitialSlots
from optx._core.rule.rule import Rule
from optx._rules.adam import second_moment


class schedule_free_adamw(Rule):
    """AdamW with averaging in place of a decay schedule (Defazio et al. 2024, arXiv:2405.15682).

        z -= lr * (g / (sqrt(v/(1-b2^t)) + eps) + weight_decay*p)       v as in adamw
        x += c*(z - x)      c is this step's share of the sum of max(lr so far)^weight_lr_power
        p = b1*x + (1-b1)*z

    Train with `p`, and evaluate `x`, which `eval_params` returns.

    Args:
        learning_rate: A number, usually larger than AdamW's, or a schedule.
        warmup_steps: If given, the rate rises from 0 over this many steps.
        b1: Where between `z` and `x` the gradient is taken.
        b2: The decay of `v`.
        eps: Added outside the square root.
        weight_decay: As in `adamw`.
        weight_lr_power: How strongly the average discounts the warm-up.
        state_dtype: `"bfloat16"` or `"int8"` stores `v` so, and `z` in bfloat16.

    Examples:
        >>> tx, params = optx.schedule_free_adamw(0.25), jnp.ones(2)
        >>> params, state = tx.step(jnp.array([3.0, -0.2]), params, tx.init(params))
        >>> print(optx.eval_params(state, params))
        [0.75 1.25]
    """

    learning_rate: Rate = 0.0025
    warmup_steps: Steps | None = None
    b1: Annotated[Scalar, Within("(0, 1]")] = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    weight_decay: Rate = 0.0
    weight_lr_power: NonNegative = 2.0
    state_dtype: StateDtype = None

    initial_scalars: ClassVar = {"peak_rate": 0.0, "weight_sum": 0.0, "interpolation": 1.0}
    tracks_params = True
    has_temporaries = True
    _needs_whole_leaves = False
    _weights_slot = "z"
    _reads_params = True
    _reads_schedules_once = False

    def hyperparameters(self) -> dict[str, Any]:
        def rate(step: Array) -> Any:
            peak = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
            if self.warmup_steps is None:
                return peak
            return peak * jnp.minimum(safe_divide(step.astype(float), self.warmup_steps, 1), 1)

        return super().hyperparameters() | {
            "learning_rate": rate,
            "scheduled_rate": rate,  # differs from `learning_rate` if that is pinned
            "next_rate": lambda step: rate(step + 1),
            "z_dtype": "bfloat16" if self.state_dtype == "int8" else self.state_dtype,
        }

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        return {"nu": 0.0, "z": (p, h.z_dtype)}

    @staticmethod
    def prepare(h: Hyper) -> None:
        # Optax weights a step by the rate of the one after it.
        next_rate = jnp.where(h.learning_rate == h.scheduled_rate, h.next_rate, h.learning_rate)
        h.peak_rate = jnp.where(next_rate > h.peak_rate, next_rate, h.peak_rate)  # never a NaN
        weight = jnp.where(h.peak_rate > 0, h.peak_rate, 1) ** h.weight_lr_power * (h.peak_rate > 0)
        h.weight_sum += weight
        # The relative change in `b1` since the last step, which is nearly always 0.
        h.change = safe_divide(cast_like(h.b1, h.interpolation), h.interpolation, 1) - 1
        h.change = jnp.where((h.t == 1) | (abs(h.change) < 1e-6), 0, h.change)
        h.c, h.interpolation = safe_divide(weight, h.weight_sum, 0), h.b1

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        direction = divide_with_eps(g, sqrt(second_moment(g, slots, h.b2, h.t)) + h.eps, h.eps)
        z_step = -h.learning_rate * decayed(direction, p, h.weight_decay)
        slots.z += z_step
        gap = slots.z - p
        if h.z_dtype == "bfloat16" and not jnp.iscomplexobj(p):
            # Rounding `z` must not move `p`. So ignore a gap that is only rounding, and limit any
            # other to the distance that the steps so far could have covered.
            reach = (
                2 * h.t * jnp.maximum(h.peak_rate, h.learning_rate) * (1 + h.weight_decay * abs(p))
            )
            gap = jnp.where(slots.z == round_to(p, h.z_dtype), z_step, clamp(gap, reach))
        # The change in p that follows from the changes in x and z.
        shift = jnp.where(h.change == 0, 0, h.change * (z_step - gap))
        return h.c * gap + (1 - h.c) * ((1 - h.b1) * z_step + shift)

    @staticmethod
    def eval_weights(p: Array, slots: Slots, h: Hyper) -> Array:
        """`x`, which is not stored since the parameters are `b1*x + (1-b1)*z`."""
        x, dtype = (
            slots.z + (p - slots.z) / jnp.where(h.interpolation == 0, 1, h.interpolation),
            slots._stored["z"].dtype,
        )
        return jnp.where(round_to(p, dtype) == slots.z, p, x) if dtype.itemsize < 4 else x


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
    _reads_params = True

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
    """Prodigy's `d` from the last step, its `step`, and the weight of the gradient in `s`."""
    d = jnp.maximum(h.estim_lr, h.estim_lr0)
    step = h.learning_rate * d * sqrt(bias_correction(h.b2, h.t)) / bias_correction(h.b1, h.t)
    return d, step, (d if h.safeguard_warmup else step) * (d / h.estim_lr0)
