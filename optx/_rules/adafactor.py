"""Adafactor, which saves memory by keeping only the row and column means of Adam's second moment.

Its slots therefore depend on a leaf's shape. A large matrix has `nu_row` and `nu_column`, and any
other leaf has a full `nu`.
"""

import functools
from dataclasses import KW_ONLY
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import decayed, divide_with_eps, norm, rms, sqrt, square
from optx._arrays.sharding import full_like
from optx._arrays.slots import Slots
from optx._config.arguments import (
    Decay,
    Flag,
    Mask,
    MomentDtype,
    NonNegative,
    Positive,
    Rate,
    Size,
    StateDtype,
    Whole,
)
from optx._core.checker import Effect
from optx._core.rule.hooks import Hyper, InitialSlots
from optx._core.rule.kernels import param_norm, trained_size
from optx._core.rule.rule import Rule


def _factored_axes(shape: tuple[int, ...], h: Hyper) -> list[int]:
    """The two longest axes, with the longer one last. It is empty if the leaf is not factored."""
    axes = sorted(range(len(shape)), key=shape.__getitem__)[-2:]
    worth_it = h.factored and len(axes) == 2 and shape[axes[0]] >= h.min_dim_size_to_factor
    return axes if worth_it else []


class adafactor(Rule):
    """Keeps row and column means in place of Adam's `v` (Shazeer and Stern 2018, arXiv:1804.04235).

        b = 1 - (t - decay_offset)^-decay_rate
        r, c = moving averages, with decay b, of the row and column means of g*g + eps
        u = g / sqrt(r*c / mean(r))
        u = lr * max(rms(p), 1e-3) * u / max(1, rms(u)/clipping_threshold)
        p -= u + weight_decay_rate*p

    Args:
        learning_rate: A number or a schedule; `None` means 1.
        min_dim_size_to_factor: A leaf is factored if it has two axes at least this long.
        decay_rate: The exponent in `b`.
        decay_offset: The step from which `b` starts to grow.
        multiply_by_parameter_scale: Whether the step is relative to `rms(p)`.
        clipping_threshold: The largest root mean square of `u`; `None` for no limit.
        momentum: If given, the decay of a moving average of the steps.
        dtype_momentum: Like `state_dtype`, for that average alone.
        weight_decay_rate: The share of `p` removed in a step, whatever the learning rate.
        eps: Added to the squared gradient.
        factored: `False` keeps a full `v` for every leaf.
        weight_decay_mask: Which leaves to decay.
        state_dtype: `"bfloat16"` or `"int8"` stores full-size moments in less than float32.

    Examples:
        >>> state = optx.adafactor(0.01).init(jnp.ones((128, 512)))
        >>> {name: slot.shape for name, slot in state["adafactor"].slots.items()}
        {'nu_column': (1, 512), 'nu_row': (128, 1)}
    """

    learning_rate: Rate | None = None
    min_dim_size_to_factor: Size = 128
    decay_rate: NonNegative = 0.8
    decay_offset: Annotated[int, Whole(-(2**31))] = 0
    multiply_by_parameter_scale: Flag = True
    clipping_threshold: Positive | None = 1.0
    momentum: Decay | None = None
    dtype_momentum: MomentDtype = None
    weight_decay_rate: Rate | None = None
    eps: NonNegative = 1e-30
    factored: Flag = True
    weight_decay_mask: Mask = None
    _: KW_ONLY
    state_dtype: StateDtype = None

    squares = ("nu", "nu_row", "nu_column")
    has_temporaries = True
    _rereads_gradient = True

    @functools.cached_property
    def _effect(self) -> Effect:  # type: ignore[override]
        return Effect.RATE if self._has_rate else Effect.CHOOSES  # with no rate it descends too

    @property
    def _reads_params(self) -> bool:  # type: ignore[override]
        return self.multiply_by_parameter_scale

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        means: dict[str, Any] = {
            name: full_like(p.real, 0).sum(axis, keepdims=True)
            for name, axis in zip(("nu_column", "nu_row"), _factored_axes(p.shape, h))
        }
        return (means or {"nu": 0.0}) | (
            {} if h.momentum is None else {"mu": (0.0, h.dtype_momentum)}
        )

    @staticmethod
    def prepare(h: Hyper) -> None:
        h.b = 1 - jnp.maximum(h.t - h.decay_offset, 1) ** -h.decay_rate

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        if axes := _factored_axes(g.shape, h):
            for name, axis in zip(("nu_column", "nu_row"), axes):
                slots.update_moment(name, square(g).mean(axis, keepdims=True) + h.eps, h.b)
            by_row = divide_with_eps(
                sqrt(slots.nu_row.mean(axes[0], keepdims=True)), sqrt(slots.nu_row), h.eps
            )
            u = g * by_row * divide_with_eps(1, sqrt(slots.nu_column), h.eps)
        else:
            u = divide_with_eps(g, sqrt(slots.update_moment("nu", square(g) + h.eps, h.b)), h.eps)
        size: Any = 1 if h.learning_rate is None else h.learning_rate
        if h.clipping_threshold is not None:
            size /= jnp.maximum(1, rms(norm(u), trained_size(g, h)) / h.clipping_threshold)
        if h.multiply_by_parameter_scale:
            size *= jnp.maximum(rms(param_norm(h), trained_size(g, h)), 1e-3)
        step = size * u if h.momentum is None else slots.update_moment("mu", size * u, h.momentum)
        return -decayed(step, p, h.weight_decay_rate, h.weight_decay_mask)
