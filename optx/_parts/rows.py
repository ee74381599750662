"""Steps on a few rows of a table.

The links see a `Rows` as a dense gradient, and rules leave the rows that it does not name alone.
That says what the step is, and is how `update` runs it. Under `jit`, `step` then runs the same
program on the named rows only, unless a link such as `ema` changes them all.
"""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optx._arrays.arithmetic import zero_unless
from optx._arrays.dtypes import widen
from optx._arrays.indexing import on_every_device, scattered
from optx._arrays.sharding import full_like
from optx._config.arguments import Tree, is_staging
from optx._core.flow import Extension, Flow, RunLink, RunStep, params_needed
from optx._core.link import Link, Sequential
from optx._core.order import Trait
from optx._core.records import Record
from optx._core.rule.state import RuleState
from optx._matrix.rule import MatrixRule
from optx._parts.masking import run_masked
from optx._trees.leaves import Leaves, is_array, is_trainable
from optx._trees.paths import flatten_with_paths, show
from optx._trees.rows import Rows, is_rows


@dataclasses.dataclass(frozen=True, eq=False)
class NamedRows(Extension):
    """A gradient that came as a `Rows`, and a mask of the rows that it names."""

    leaf: int
    indices: Array
    values: Array
    mask: Array

    depth = -2

    @staticmethod
    def around_step(
        run: RunStep, links: Sequential, flow: Flow, state: Tree
    ) -> tuple[Leaves, Tree]:
        if not flow.returns_params or not is_staging():
            return run(flow, state)
        from optx._compile.rows import on_rows

        return on_rows(run, flow, state, {x._name for x in links.all if x._traits & Trait.ALL_ROWS})

    @staticmethod
    def around_link(run: RunLink, link: Link, flow: Flow, state: Record) -> tuple[Flow, Record]:
        masks = {x.leaf: x.mask for x in flow.find(NamedRows) if flow.updates[x.leaf] is not None}
        if masks and link._traits & Trait.FOREIGN:
            why = "optx cannot tell it to leave the other rows and their state alone"
            raise _refused(repr(link), flow, min(masks), why)
        if masks and isinstance(link, MatrixRule):
            for leaf in masks:
                _check_row_wise(link, flow, state, leaf)
            return run_masked(run, link, flow, state, masks, by_row=True)
        end, state = run(flow, state)
        if link._sequential.having(Trait.WINDOWS):
            end = naming_nonzero_rows(end)
        elif link._traits & Trait.RESCALES and not link._parts():  # perhaps by NaN
            rows = enumerate(end.updates)
            updates = [
                zero_unless(masks[i], x) if i in masks and x is not None else x for i, x in rows
            ]
            end = end.replace(updates=updates, results=end.results, known_norm=end.known_norm)
        return end, state


def with_rows(flow: Flow, grads: Tree, noun: str) -> Flow:
    """`flow`, with a dense gradient and a mask for each `Rows` in `grads`."""
    if not flow.has_params:
        raise params_needed(f"A {noun} that is a Rows")
    found = {path: x for path, x in flatten_with_paths(grads, is_rows) if is_rows(x)}
    if strays := found.keys() - set(flow.layout.paths):
        raise ValueError(
            f"The {noun}s hold a Rows at {show(min(strays))}, where the parameters hold no array."
        )
    updates, named = list(flow.updates), []
    for i, (path, table) in enumerate(zip(flow.layout.paths, flow.params)):
        if path in found and table is not None:
            updates[i], parts = _entered(*_checked(found[path], table, show(path)), table)
            named.append(NamedRows(i, *parts))
    return flow.replace(updates=updates).extended(*named)


def with_masks(flow: Flow, masks: Mapping[int, Array]) -> Flow:
    """`flow`, in which some tables name other rows."""
    extensions = (
        dataclasses.replace(x, mask=masks.get(x.leaf, x.mask)) if isinstance(x, NamedRows) else x
        for x in flow.extensions
    )
    return flow.replace(extensions=tuple(extensions))


def naming_nonzero_rows(flow: Flow) -> Flow:
    """For updates that are sums of several gradients, each of which named rows of its own."""
    sums = {x.leaf: flow.updates[x.leaf] for x in flow.find(NamedRows)}
    return with_masks(flow, {i: _rows_not_zero(x) for i, x in sums.items() if x is not None})


def _check_row_wise(rule: MatrixRule, flow: Flow, state: RuleState, leaf: int) -> None:
    from optx._compile.rows import steps_by_row

    if rule._defines("sum_over_leaves") or not steps_by_row(rule, flow, state, leaf):
        raise _refused(rule._name, flow, leaf, "the step of each row depends on the others")


@jax.jit
def _entered(
    indices: Array, values: Array, table: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    """The dense gradient, and distinct rows, whose padding is `len(table)` and zero."""
    indices, values = on_every_device(indices, widen(values), table)
    indices, length = jnp.where(indices < 0, indices + len(table), indices), len(table)
    indices = jnp.where((indices < 0) | (indices > length), length, indices)
    order = jnp.argsort(indices)  # as in `jnp.unique`, which takes no symbolic size
    starts = (indices[order] != jnp.roll(indices[order], 1)).at[:1].set(False)
    places = jnp.zeros_like(order).at[order].set(jnp.cumsum(starts, dtype=order.dtype))
    indices = jnp.full_like(indices, length).at[places].set(indices)
    values = jnp.zeros_like(values).at[places].add(values)
    values = jnp.where(per_row(indices < length, table), values, 0)
    dense = scattered(full_like(table.astype(values.dtype), 0), indices, values)
    mask = full_like(_rows_not_zero(table), False)
    return dense, (indices, values, scattered(mask, indices, jnp.ones((), bool)))


def _rows_not_zero(x: Array) -> Array:
    return jnp.any(x != 0, range(1, x.ndim), keepdims=True)


def per_row(x: Array, table: Array) -> Array:
    return lax.expand_dims(x, range(1, table.ndim))


def _refused(link: str, flow: Flow, index: int, why: str) -> ValueError:
    return ValueError(
        f"{link} cannot take the Rows for {show(flow.layout.paths[index])}, since {why}. Use "
        "partition to give that table an element-wise rule, such as optx.adam, or pass a dense "
        "gradient: under make_step, write table[indices] in place of take_rows."
    )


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


def _checked(rows: Rows, table: Array, where: str) -> tuple[Array, Array]:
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
    return indices, jnp.asarray(rows.values)
