"""Reads the `bounds` of `lbfgs`, and refuses SciPy's pairs, which would mean something else."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._config.arguments import Tree, check_broadcasts
from optx._config.base import unshared
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, Path, flatten_with_paths, is_array

_SCIPYS = (
    "{label} looks like SciPy's, with a pair for each element. Pass the tuple (lower, upper), in "
    "which each side is a number, an array, a list or a tree: ([low, low], [high, high])."
)


def check_bounds(label: str, value: Any) -> tuple[Tree, Tree]:
    if isinstance(value, tuple | list) and value:
        # Two pairs in a tuple may be trees like the parameters, which only `bounds_by_leaf` sees.
        is_sides = len(value) == 2 and isinstance(value, tuple)
        if not is_sides and all(map(_is_interval, value)):
            raise TypeError(_SCIPYS.format(label=label))
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{label} must be a pair (lower, upper), got {value!r}.")
    if all(isinstance(x, int | float) for x in value):
        _check_order(label, *value)
    return unshared(tuple(value))


def bounds_by_leaf(bounds: tuple[Tree, Tree], layout: Layout, params: Arrays) -> list[Arrays]:
    """The lower and the upper bound of each leaf, as arrays that broadcast to it."""
    may_be_scipys = all(type(x) is tuple and _is_interval(x) for x in bounds)
    if may_be_scipys and not isinstance(layout.tree, tuple):
        raise TypeError(_SCIPYS.format(label="lbfgs: bounds"))
    lower, upper = (
        layout.spread(_with_arrays(side, layout), f"lbfgs: bounds[{i}]", params)
        for i, side in enumerate(bounds)
    )
    for i, param in params.items():
        label = f"lbfgs: bounds at {layout.show(i)}"
        pair = [_checked(label, side[i], param) for side in (lower, upper)]
        _check_order(label, *pair)
        lower[i], upper[i] = (jnp.asarray(x, param.dtype) for x in pair)
    return [lower, upper]


def _is_interval(x: Any) -> bool:
    """Whether SciPy would take `x` for the two bounds of one element."""
    if not isinstance(x, tuple | list) or len(x) != 2:
        return False
    if not all(end is None or isinstance(end, int | float | np.number) for end in x):
        return False
    return None in x or x[0] <= x[1]


def _with_arrays(node: Tree, layout: Layout, path: Path = ()) -> Tree:
    """Makes an array of each list that stands where the parameters have an array."""
    if isinstance(node, list | tuple) and path in layout.paths:
        numbers = jax.tree.leaves(node, lambda x: x is None)
        if any(x is None for x in numbers):
            return None  # which is refused later, with the leaf's name
        return jnp.asarray(node) if any(isinstance(x, Array) for x in numbers) else np.asarray(node)
    if not isinstance(node, list | tuple | dict):
        return node
    children = flatten_with_paths(node, lambda x: x is not node)
    new = [_with_arrays(x, layout, (*path, *key)) for key, x in children]
    return jax.tree.unflatten(jax.tree.structure(node, lambda x: x is not node), new)


def _checked(label: str, bound: Any, param: Array) -> Any:
    if not is_array(bound) and not isinstance(bound, int | float):
        raise TypeError(f"{label} must be numbers, with an infinity for no bound, got {bound!r}.")
    try:
        check_broadcasts(bound, param.shape)
    except ValueError as error:
        raise ValueError(f"{label} {error}") from None
    return bound


def _check_order(label: str, lower: Any, upper: Any) -> None:
    if isinstance(lower, Array) or isinstance(upper, Array):
        return
    if not np.all((lower <= upper) & (lower < np.inf) & (upper > -np.inf)):
        raise ValueError(f"{label} cross: no number lies between {lower} and {upper}.")
