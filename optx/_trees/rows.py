"""A gradient that is zero outside some rows."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jax import Array


class _Fields(NamedTuple):
    indices: Any
    values: "Array"


class Rows(_Fields):
    """A gradient that is zero outside some rows of the first axis, as an embedding table's is.

    Pass it in place of that leaf's gradient. Only these rows and their state move, with no decay
    for the others, as in torch's `SparseAdam`. Under `jit`, with the table and the state donated,
    `step` then takes a time that does not depend on the length of the table.

    They add up by `concatenate` or `all_gather(..., tiled=True)`. So that `psum` or a plain sum
    raises, and does not add the indices, their leaf has a dtype with no arithmetic.

    Args:
        indices: Integers, in any shape. Repeated ones add up, and negative ones count from the end.
            Those out of range are padding, whose values are ignored.
        values: The gradient for each index, shaped like `table[indices]`.

    Examples:
        >>> tx, table = optx.sgd(1.0), jnp.zeros((4, 1))
        >>> grad = optx.Rows(jnp.array([2, 0, 2]), jnp.ones((3, 1)))
        >>> print(tx.step(grad, table, tx.init(table))[0].ravel())
        [-1.  0. -2.  0.]
    """

    __slots__ = ()

    def __new__(cls, indices: "Array", values: "Array") -> "Rows":
        from optx._compile.opaque import sealed

        return super().__new__(cls, sealed(indices), values)

    @classmethod
    def _make(cls, iterable: Iterable[Any]) -> "Rows":  # type: ignore[override]
        return cls(*iterable)

    @property
    def indices(self) -> Array:
        from optx._compile.opaque import unsealed

        return unsealed(super().indices)

    def __iter__(self) -> Iterator[Array]:
        return iter((self.indices, self.values))

    def __getitem__(self, index: Any) -> Any:
        return (*self,)[index]

    def __repr__(self) -> str:
        return f"Rows(indices={self.indices!r}, values={self.values!r})"


def is_rows(node: object) -> bool:
    return isinstance(node, Rows)
