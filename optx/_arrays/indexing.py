"""Reads and writes some rows of a table, or one layer of a stack, wherever the array is placed.

`Rows` and `make_step` work on parts of an array. Plain indexing would do on one device. On an
explicit mesh each result needs its sharding spelled out, and under `shard_map` each device has
indices of its own. An index that is out of range is *padding*, and is never written.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from optx._arrays.backends.dispatch import dispatch
from optx._arrays.sharding import is_explicit, whole_along
from optx._versions import varying_axes


class Table(NamedTuple):
    """The gradient of a table that has only some rows, in both its dense and its sparse form."""

    dense: Array
    mask: Array  # true for those rows, with length 1 along the other axes
    indices: Array  # distinct, and padded with the length of the table
    values: Array  # zero at the padding


def per_row(x: Array, table: Array) -> Array:
    """A value for each row, shaped to broadcast against `table`."""
    return lax.expand_dims(x, range(1, table.ndim))


def replicated(x: Array, table: Array) -> Array:
    """Gives every device all of `x`, if it or `table` is on an explicit mesh."""
    if not is_explicit((x, table)):
        return x
    with jax.sharding.use_abstract_mesh(
        jax.typeof(table if is_explicit(table) else x).sharding.mesh
    ):
        return jax.sharding.reshard(x, PartitionSpec())


def _sharding_of_rows(x: Array, axis: int) -> NamedSharding | None:
    return whole_along(jax.typeof(x).sharding, axis) if is_explicit(x) else None


def on_every_device(indices: Array, values: Array, table: Array) -> tuple[Array, Array]:
    """Flattens `indices` and their rows, and gathers them on each device with a copy of `table`."""
    indices = replicated(indices, table).ravel()
    values = replicated(values, table).reshape(indices.size, *table.shape[1:])
    # Under `shard_map`, the gradient of a replicated parameter is the sum over all devices.
    for name in sorted(
        (varying_axes(indices) | varying_axes(values)) - varying_axes(table), key=str
    ):
        indices, values = (
            lax.all_gather(
                x if name in varying_axes(x) else lax.pcast(x, name, to="varying"),
                name,
                tiled=True,
                to="invarying",
            )
            for x in (indices, values)
        )
    if (sharding := _sharding_of_rows(table, 0)) is not None:
        with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
            values = jax.sharding.reshard(values, sharding.spec)
    return indices, values


def looked_up(table: Array, indices: Array) -> Array:
    """`table[indices]`, sharded like the indices, and always traced as a gather.

    `make_step` finds a table by that gather, so there must be one even for a single index or none.
    """
    if not indices.ndim:
        return looked_up(table, indices[None])[0]
    # JAX 0.10.2 and 0.11.2 leave an empty gather out, so read one row of padding and drop it.
    if 0 in indices.shape:
        none = lax.slice_in_dim(looked_up(table, jnp.full(1, len(table))), 0, 0)
        return lax.reshape(none, indices.shape + table.shape[1:])
    if not is_explicit((table, indices)):
        return table[indices]
    own, rows = jax.typeof(indices).sharding, jax.typeof(table).sharding
    taken = set(jax.tree.leaves(tuple(own.spec)))
    rest = (x if taken.isdisjoint(jax.tree.leaves(x)) else None for x in rows.spec[1:])
    mesh = rows.mesh if is_explicit(table) else own.mesh
    return table.at[indices].get(out_sharding=NamedSharding(mesh, PartitionSpec(*own.spec, *rest)))


def gathered(x: Array, indices: Array, axis: int | None) -> Array:
    """Reads `x` at `indices` along `axis`, or all of it for None. Padding reads the last row."""
    if axis is None:
        return x
    where = (*[slice(None)] * axis, indices)
    return x.at[where].get(mode="clip", out_sharding=_sharding_of_rows(x, axis))


def scattered(x: Array, indices: Array, rows: Array, axis: int = 0) -> Array:
    """Writes `rows` into `x` at `indices`, which must be distinct unless they are padding."""
    sharding = jax.typeof(x).sharding if is_explicit(x) else None
    return x.at[(*[slice(None)] * axis, indices)].set(rows, mode="drop", out_sharding=sharding)


@functools.partial(jax.jit, static_argnums=2)
def layer_at(x: Array, index: Array, axis: int = 0) -> Array:
    """Reads `x` at one index inside a loop, and keeps `axis` with a length of 1."""
    return dispatch(lambda backend: backend.read_layer, x, index, axis)


@functools.partial(jax.jit, static_argnums=3)
def with_layer(x: Array, layer: Array, index: Array, axis: int) -> Array:
    """Writes `layer` into `x` at one index inside a loop."""
    return dispatch(lambda backend: backend.write_layer, x, layer, index, axis)
