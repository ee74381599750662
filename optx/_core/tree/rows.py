"""A gradient that is zero outside some rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._core.tree.leaves import is_array, is_trainable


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


def checked_indices(indices: object, length: int, label: str) -> Array:
    """`indices` as signed integers that are wide enough to count `length` rows from either end."""
    given = indices if isinstance(indices, Array) else np.asarray(indices)
    if given.dtype.kind not in "iu":
        raise TypeError(f"{label} must be an array of integers, got {given.dtype}.")
    if isinstance(given, np.ndarray):  # JAX may have no 64 bits to hold them
        given = np.where((given >= length) | (given < -length), length, given.astype(int))
    array = jnp.asarray(given)
    if array.dtype.itemsize >= 4:  # a cast must not bring a huge index into range
        array = jnp.clip(array, None if array.dtype.kind == "u" else -length - 1, length)
    return array.astype(jnp.int32 if length < 2**31 - 1 else int)


def checked(rows: Rows, table: Array, where: str) -> Rows:
    """`rows` as arrays that fit `table`."""
    if not table.ndim:
        raise ValueError(f"The gradient for {where} is a Rows, but the parameter is a scalar.")
    indices = checked_indices(rows.indices, len(table), f"The indices of the Rows for {where}")
    expected = indices.shape + table.shape[1:]
    if not is_trainable(rows.values) or np.shape(rows.values) != expected:
        got = jax.typeof(rows.values).str_short() if is_array(rows.values) else repr(rows.values)
        raise ValueError(
            f"The Rows for {where} has indices of shape {indices.shape}, and the parameter has "
            f"shape {table.shape}. So its values must be floats of shape {expected}, got {got}."
        )
    if np.iscomplexobj(rows.values) and not np.iscomplexobj(table):
        raise ValueError(f"The Rows for {where} is complex, but the parameter is {table.dtype}.")
    return Rows(indices, jnp.asarray(rows.values))
