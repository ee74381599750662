"""The leaves that train as one `Vector`, and the `Box` of bounds that it must stay in.

The leaves of a vector stay apart, so each keeps its sharding.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._arrays.dtypes import cast, scalar_dtype
from optx._config.arguments import Tree, check_broadcasts, is_traced
from optx._config.base import unshared
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, is_array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vector:
    """`*` takes a number, and `@` is the dot product. In a stack, each leaf has one more axis."""

    leaves: list[Array]

    @classmethod
    def of(cls, arrays: Arrays, leaves: Iterable[int]) -> "Vector":
        return cls([arrays[i] for i in leaves])

    def at(self, leaves: Iterable[int]) -> Arrays:
        """The inverse of `of`."""
        return dict(zip(leaves, self.leaves))

    def __add__(self, other: "Vector") -> "Vector":
        return each(operator.add, self, other)

    def __sub__(self, other: "Vector") -> "Vector":
        return each(operator.sub, self, other)

    def __mul__(self, factor: Array | float) -> "Vector":
        return each(lambda x: x * cast(factor, x.dtype), self)

    def __matmul__(self, other: "Vector") -> Array:
        return each(operator.mul, self, other).sum()

    def __getitem__(self, row: Array) -> "Vector":
        return each(lambda x: row_of(x, row), self)

    def sum(self) -> Array:
        return functools.reduce(operator.add, map(jnp.sum, self.leaves))

    def min(self) -> Array:
        return functools.reduce(jnp.minimum, (jnp.min(x, initial=np.inf) for x in self.leaves))

    def max(self) -> Array:
        """The greatest element, or 0."""
        return functools.reduce(jnp.maximum, (jnp.max(x, initial=0) for x in self.leaves))

    def norm(self) -> Array:
        largest = jnp.maximum(each(abs, self).max(), jnp.finfo(self.dtype).tiny)
        return largest * jnp.sqrt(each(lambda x: (x / largest) ** 2, self).sum())

    def where(self, mask: "Vector") -> "Vector":
        return each(lambda x, keep: jnp.where(keep, x, 0), self, mask)

    @property
    def size(self) -> int:
        return sum(x.size for x in self.leaves)

    @property
    def dtype(self) -> np.dtype:
        return scalar_dtype(self.leaves)

    def flat(self) -> Array:
        return jnp.concatenate([jnp.ravel(x) for x in self.leaves])

    def like(self, flat: Array) -> "Vector":
        """The inverse of `flat`."""
        parts = jnp.split(flat, np.cumsum([x.size for x in self.leaves[:-1]], dtype=int))
        return each(lambda x, part: cast(part, x.dtype).reshape(x.shape), self, Vector(parts))


def row_of(stack: Array, row: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(stack, row, keepdims=False, allow_negative_indices=False)


def each(function: Callable[..., Any], *vectors: Vector) -> Vector:
    return Vector([function(*row) for row in zip(*(x.leaves for x in vectors))])


def either(condition: Array, then: Any, otherwise: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), then, otherwise)


# By default an accelerator would round the factors, and lose the digits that these methods are for.
contract = functools.partial(jnp.tensordot, precision="highest")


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


def bounds_by_leaf(bounds: tuple[Tree, Tree], layout: Layout, params: Arrays) -> list[Arrays]:
    """The lower and the upper bound of each leaf, as arrays that broadcast to it."""
    lower, upper = (layout.spread(x, f"lbfgs: bounds[{i}]", params) for i, x in enumerate(bounds))
    for i, param in params.items():
        label = f"lbfgs: bounds at {layout.show(i)}"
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
