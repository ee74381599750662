"""A rule's arguments at one step."""

import types
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array

# The names of the arrays, and the other attributes.
_Static: TypeAlias = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]


class Hyper(types.SimpleNamespace):
    """The type of the `h` that a `Rule`'s methods get: its arguments, as attributes.

    Each schedule is at its current value, and `h.t` counts steps from 1. Each mask is this leaf's
    `True` or `False`; `mask` and `weight_decay_mask` may also be arrays that broadcast to it.

    Examples:
        >>> class descent(optx.Rule):
        ...     learning_rate: float
        ...
        ...     @staticmethod
        ...     def apply(g: jax.Array, p: jax.Array, slots: optx.Slots, h: optx.Hyper):
        ...         return -h.learning_rate / h.t * g
    """

    # As a pytree, its arrays are the leaves. JAX may put other things in their place for a while.
    __slots__ = ("_leaves",)

    def __init__(self, /, **values: object) -> None:
        super().__init__(**values)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"h has no {name!r}. An argument needs an annotation: {name}: float.")


def _flatten(h: Hyper) -> tuple[list[object], _Static]:
    values, known = vars(h), getattr(h, "_leaves", ())
    names = [k for k, x in values.items() if k in known or isinstance(x, Array | np.ndarray)]
    static = tuple((k, x) for k, x in values.items() if k not in names)
    return [values[name] for name in names], (tuple(names), static)


def _unflatten(static: _Static, leaves: Iterable[object]) -> Hyper:
    h = Hyper(**dict(zip(static[0], leaves)), **dict(static[1]))
    h._leaves = static[0]
    return h


jax.tree_util.register_pytree_node(Hyper, _flatten, _unflatten)


def extended(h: Hyper, values: Mapping[str, object]) -> Hyper:
    return Hyper(**{**vars(h), **values})
