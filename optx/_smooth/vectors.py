"""The leaves that train, as one vector. They stay apart, so each keeps its sharding."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._arrays.dtypes import cast, scalar_dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vector:
    """`*` takes a number, and `@` is the dot product. In a stack, each leaf has one more axis."""

    leaves: list[Array]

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
