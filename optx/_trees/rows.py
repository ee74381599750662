"""A gradient that is zero outside some rows."""

from typing import NamedTuple

from jax import Array


class Rows(NamedTuple):
    """A gradient that is zero outside some rows of the first axis, as an embedding table's is.

    Pass it in place of that leaf's gradient. Only these rows and their state move, with no decay
    for the others, as in torch's `SparseAdam`. Under `jit`, with the table and the state donated,
    `step` then takes a time that does not depend on the length of the table.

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

    indices: "Array"
    values: "Array"


def is_rows(node: object) -> bool:
    return isinstance(node, Rows)
