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
from optx._arrays.sharding import is_explicit, is_placed_by_compiler
from optx._trees.leaves import Arrays, pick

_LARGEST_PACKED = 2**12


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vector:
    """`*` goes element by element, and `@` is the dot product. A stack has one more axis."""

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

    def __mul__(self, factor: "Vector | Array | float") -> "Vector":
        if isinstance(factor, Vector):
            return each(operator.mul, self, factor)
        return each(lambda x: x * cast(factor, x.dtype), self)

    def __matmul__(self, other: "Vector") -> Array:
        return each(operator.mul, self, other).sum()

    def __getitem__(self, row: Array) -> "Vector":
        return each(lambda x: row_of(x, row), self)

    def sum(self) -> Array:
        return functools.reduce(operator.add, map(jnp.sum, self.leaves))

    def any(self) -> Array:
        return functools.reduce(operator.or_, map(jnp.any, self.leaves))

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


class Packing:
    """Joins the small leaves of each dtype into one array. Each leaf takes time to compile."""

    def __init__(self, arrays: Arrays) -> None:
        groups: dict[Any, list[int]] = {}
        for i, x in arrays.items():
            is_apart = x.size > _LARGEST_PACKED or is_explicit(x) or is_placed_by_compiler(x)
            groups.setdefault(i if is_apart else x.dtype.name, []).append(i)
        self._groups, self._arrays = list(groups.values()), arrays

    def pack(self, arrays: Arrays) -> Vector:
        parts = (Vector.of(arrays, group) for group in self._groups)
        return Vector([v.leaves[0] if len(v.leaves) == 1 else v.flat() for v in parts])

    def unpack(self, packed: Vector) -> Arrays:
        arrays: Arrays = {}
        for group, x in zip(self._groups, packed.leaves):
            part = Vector([x]) if len(group) == 1 else Vector.of(self._arrays, group).like(x)
            arrays |= part.at(group)
        return pick(arrays, self._arrays)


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
