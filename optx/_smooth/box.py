"""Bounds on each element: how a user gives them, and how a point stays within them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._config.arguments import Tree, check_broadcasts, is_traced
from optx._config.base import unshared
from optx._smooth.vectors import Vector, each
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves, is_array
from optx._trees.paths import show


class Box(NamedTuple):
    lower: Vector
    upper: Vector

    def clip(self, x: Vector) -> Vector:
        """Traced bounds cannot raise an error, so those that cross give NaN."""
        return each(lambda x, a, b: jnp.where(a <= b, jnp.clip(x, a, b), jnp.nan), x, *self)

    def seen_from(self, x: Vector) -> "Box":
        return Box(self.lower - x, self.upper - x)

    def ahead(self, direction: Vector) -> Vector:
        """The bound that each element heads for."""
        return each(lambda d, a, b: jnp.where(d > 0, b, a), direction, *self)

    def reach(self, direction: Vector) -> Vector:
        """The multiple of `direction` that takes each element from 0 to its bound."""
        return each(
            lambda d, x: jnp.where(d == 0, jnp.inf, x / d), direction, self.ahead(direction)
        )


def check_bounds(label: str, value: Any) -> tuple[Tree, Tree]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{label} must be a pair (lower, upper), got {value!r}.")
    if isinstance(value, list) and all(isinstance(x, tuple) for x in value):
        raise TypeError(
            f"{label} looks like SciPy's list, with a pair for each element. Pass the tuple "
            "(lower, upper), in which each side is a number, an array or a tree."
        )
    if all(isinstance(x, int | float) for x in value):
        _check_order(label, *value)
    return unshared(tuple(value))


def bounds_by_leaf(bounds: tuple[Tree, Tree], layout: Layout, params: Leaves) -> list[Leaves]:
    lower, upper = (
        layout.spread(side, f"lbfgs: bounds[{i}]", params) for i, side in enumerate(bounds)
    )
    for i, param in enumerate(params):
        if param is not None:
            label = f"lbfgs: bounds at {show(layout.paths[i])}"
            pair = [_checked(label, side[i], param) for side in (lower, upper)]
            _check_order(label, *pair)
            lower[i], upper[i] = (jnp.asarray(x, param.dtype) for x in pair)
    return [lower, upper]


def _checked(label: str, bound: Any, param: Array) -> Any:
    if not is_array(bound) and not isinstance(bound, int | float):
        raise TypeError(f"{label} must be numbers, with an infinity for no bound, got {bound!r}.")
    try:
        check_broadcasts(bound, param.shape)
    except ValueError as error:
        raise ValueError(f"{label} {error}") from None
    return bound


def _check_order(label: str, lower: Any, upper: Any) -> None:
    if is_traced(lower) or is_traced(upper):
        return
    low, high = jax.device_get((lower, upper))
    if not np.all((low <= high) & (low < np.inf) & (high > -np.inf)):
        raise ValueError(f"{label} cross: no number lies between {lower} and {upper}.")
