"""`Rows`: a gradient that is zero outside some rows of a table.

The links see it as a dense gradient with a mask, and rules leave alone the rows that the mask
leaves out. That defines the step, and is how `update` runs it. Under `jit`, `step` then runs the
same program on the named rows only, unless a link such as `ema` changes them all.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._arrays.dtypes import widen
from optx._arrays.indexing import Table, on_every_device, per_row, scattered
from optx._arrays.sharding import full_like
from optx._stored import PickledByName
from optx._trees.leaves import is_array, is_trainable
from optx._versions import require_rewriting


class _Fields(NamedTuple):
    indices: Any
    values: "Array"


class Rows(_Fields, metaclass=PickledByName):
    """A gradient that is zero outside some rows of the first axis, as an embedding table's is.

    Pass it in place of that leaf's gradient. Only these rows and their state move, with no decay
    for the others, as in torch's `SparseAdam`. Under `jit`, with the table and the state donated,
    `step` then takes a time that does not depend on the length of the table.

    They add up by `concatenate` or `all_gather(..., tiled=True)`. So that `psum` or a plain sum
    raises, and does not add the indices, their leaf has a dtype with no arithmetic.

    Element-wise rules, clips, guards, groups and 16- or 8-bit state keep that speed. With `ema`,
    `lookahead`, `project`, `record_norms`, `offload` or `accumulate` on the table, or through
    `update`, the step is right but as slow as a dense one. So is 8-bit state for a table with fewer
    than 16 columns or more columns than rows, and with JAX 0.10 on a CPU, a bfloat16 table.

    A rule that mixes rows, such as `lamb`, and any link from Optax raise an error, so give the
    table its own rule with `partition`. `global_norm` refuses a `Rows` too, but a clip's
    `grad_norm` in `metrics` has that number.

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
        require_rewriting("Rows")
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


def as_table(rows: Rows, param: Array, where: str) -> Table:
    """`rows` as the gradient of `param`, or an error that says why it cannot be."""
    if not param.ndim:
        raise ValueError(f"The gradient for {where} is a Rows, but the parameter is a scalar.")
    indices = checked_indices(rows.indices, len(param), f"The indices of the Rows for {where}")
    expected = indices.shape + param.shape[1:]
    if not is_trainable(rows.values) or np.shape(rows.values) != expected:
        got = jax.typeof(rows.values).str_short() if is_array(rows.values) else repr(rows.values)
        raise ValueError(
            f"The Rows for {where} has indices of shape {indices.shape}, and the parameter has "
            f"shape {param.shape}. So its values must be floats of shape {expected}, got {got}."
        )
    if np.iscomplexobj(rows.values) and not np.iscomplexobj(param):
        raise ValueError(f"The Rows for {where} is complex, but the parameter is {param.dtype}.")
    return _table(indices, jnp.asarray(rows.values), param)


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


@jax.jit
def _table(indices: Array, values: Array, param: Array) -> Table:
    indices, values = on_every_device(indices, widen(values), param)
    length = len(param)
    indices = jnp.where(indices < 0, indices + length, indices)
    indices = jnp.where((indices < 0) | (indices > length), length, indices)
    # Repeated rows are added up by hand, since `jnp.unique` takes no symbolic size.
    order = jnp.argsort(indices)
    starts = (indices[order] != jnp.roll(indices[order], 1)).at[:1].set(False)
    places = jnp.zeros_like(order).at[order].set(jnp.cumsum(starts, dtype=order.dtype))
    indices = jnp.full_like(indices, length).at[places].set(indices)
    values = jnp.zeros_like(values).at[places].add(values)
    values = jnp.where(per_row(indices < length, param), values, 0)
    dense = scattered(full_like(param.astype(values.dtype), 0), indices, values)
    mask = scattered(full_like(nonzero_rows(param), False), indices, jnp.ones((), bool))
    return Table(dense, mask, indices, values)


def nonzero_rows(x: Array) -> Array:
    return jnp.any(x != 0, range(1, x.ndim), keepdims=True)


def refusal(link: str, where: str, why: str) -> ValueError:
    """The error for a link that cannot leave the other rows alone."""
    return ValueError(
        f"{link} cannot take the Rows for {where}, since {why}. Use partition to give that table "
        "an element-wise rule, such as optx.adam, or pass a dense gradient: under make_step, "
        "write table[indices] in place of take_rows."
    )
