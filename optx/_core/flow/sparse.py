"""Steps on a few rows of a table.

The links see a `Rows` as a dense gradient, beside a mask of the rows that it names, and rules leave
the other rows alone. That says what the step is, and is how `update` runs it. Under `jit`, `step`
then runs the same program on the named rows only, unless a link such as `ema` changes them all.
"""

import functools
from collections.abc import Callable, Collection
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from optx._core.backend.dispatch import before_writing
from optx._core.backend.rows import gathered, on_every_device, scattered
from optx._core.backend.sharding import full_like
from optx._core.config.arguments import Tree
from optx._core.flow.flow import Flow
from optx._core.numerics.dtypes import widen
from optx._core.program.jaxprs import Traced, bind, compute, has_side_effects, scopes_of, variables
from optx._core.program.parts import Cuts, Part, Section, opened, unless_differentiated
from optx._core.tree.paths import show
from optx._core.tree.rows import Rows

T = TypeVar("T")


def with_rows(flow: Flow, rows: dict[int, Rows]) -> Flow:
    """`flow`, with a dense gradient and a mask for each of these leaves."""
    updates, active, merged = list(flow.updates), {}, {}
    for i, given in rows.items():
        merged[i], updates[i], active[i] = _entered(given, flow.params[i])
    return flow.replace(updates=updates, active=active, rows=merged)


@jax.jit
def _entered(rows: Rows, table: Array) -> tuple[Rows, Array, Array]:
    """Rows with distinct indices, of which all padding is `len(table)` and zero."""
    indices, values = on_every_device(rows.indices, widen(rows.values), table)
    indices, length = jnp.where(indices < 0, indices + len(table), indices), len(table)
    indices = jnp.where((indices < 0) | (indices > length), length, indices)
    indices, places = jnp.unique(indices, size=len(indices), fill_value=length, return_inverse=True)
    values = jnp.zeros_like(values).at[places].add(values)
    values = jnp.where(_per_row(indices < length, table), values, 0)
    dense = scattered(full_like(table.astype(values.dtype), 0), indices, values)
    mask = full_like(rows_not_zero(table), False)
    return Rows(indices, values), dense, scattered(mask, indices, jnp.ones((), bool))


def rows_not_zero(x: Array) -> Array:
    return jnp.any(x != 0, range(1, x.ndim), keepdims=True)


def _per_row(x: Array, table: Array) -> Array:
    return lax.expand_dims(x, range(1, table.ndim))


def rows_refused(link: str, flow: Flow, index: int, why: str) -> ValueError:
    return ValueError(
        f"{link} cannot take the Rows for {show(flow.layout.paths[index])}, since {why}. Use "
        "partition to give that table an element-wise rule, such as optx.adam, or pass a dense "
        "gradient: under make_step, write table[indices] in place of take_rows."
    )


def is_row_wise(function: Callable[[Array], Tree], grad: Array) -> bool:
    """Whether no row of the results depends on another of `grad`, but for 8-bit scales."""
    program = opened(Traced(function, [grad]).jaxpr)
    return not Cuts(program, {program.inputs[-1]: 0}, ["reduce_max"]).obstacles


def on_rows(
    run: Callable[[Flow], T],
    flow: Flow,
    old: Tree,
    dense_links: Collection[str],
    arrange: Callable[[Callable[[], list[Array]]], list[Array]],
) -> T:
    """`run(flow)`, whose arrays take the places of those in `old`, on as few rows as it can."""
    tables = [i for i, rows in flow.rows.items() if len(flow.params[i]) > 1]

    def traced_run(*arrays: Array) -> T:
        updates = dict(enumerate(flow.updates)) | dict(zip(tables, arrays))
        active = flow.active | dict(zip(tables, arrays[len(tables) :]))
        in_parts = flow.in_parts.union(tables)
        return run(flow.replace(updates=[*updates.values()], active=active, in_parts=in_parts))

    traced = Traced(traced_run, [x[i] for x in (flow.updates, flow.active) for i in tables])
    program, count = opened(traced.jaxpr), len(traced.args)
    given = program.inputs[traced.first_given :]
    grads, masks = dict(zip(given, tables)), given[len(tables) :]
    olds = traced.counterparts(program, old)
    homeless = set(variables(program.outputs)) - olds.keys()

    def objects_to(eqn: JaxprEqn, rounds: int) -> bool:
        is_dense = any(name in dense_links for name in scopes_of(eqn)[-1:])
        return is_dense or not homeless.isdisjoint(eqn.outvars)

    # Rules have made the other rows zero, so a sum over these rows is the sum over all.
    # A slot that only counts a row's steps depends on the mask, and not on the gradient.
    groups = grads | dict(zip(masks, tables))
    cuts = Cuts(program, groups, ["reduce_sum"], objects_to=objects_to)

    def plain(*args: Array) -> list[Array]:
        return jaxpr_as_fun(traced.jaxpr)(*args[:count])

    def fast(*args: Array) -> list[Array]:
        values = program.constants | dict(zip(program.inputs, args))
        indices, named = dict(zip(tables, args[count::2])), dict[Part, Array]()
        for grad, mask, table, rows in zip(grads, masks, tables, args[count + 1 :: 2]):
            is_named = _per_row(indices[table] < len(flow.params[table]), rows)
            named |= {(grad, 0): rows, (mask, 0): is_named}

        def prepared(table: int, wanted: list[Var]) -> Callable[[], list[Array]]:
            section = Section(cuts, table, [*map(cuts.part, wanted)])
            compute(program.eqns, values, [x[0] for x in section.inputs if x not in named])

            def rows_of(part: Part) -> Array:
                var, axis = part
                return named[part] if part in named else gathered(values[var], indices[table], axis)

            return jax.jit(lambda: section(indices[table], map(rows_of, section.inputs)))

        for eqn in cuts.reductions:
            operand = cuts.operand(eqn)
            values.update(
                zip(eqn.outvars, bind(eqn, prepared(cuts.of[operand].group, [operand])()))
            )
        for table in tables:
            results = [x for x in olds if x in cuts.of and cuts.of[x].group == table]
            for var, rows in zip(results, before_writing(prepared(table, results))):
                values[var] = scattered(values[olds[var]], indices[table], rows, cuts.of[var].axis)
        return arrange(lambda: compute(program.eqns, dict(values), program.outputs, effects=True))

    args = [*traced.args, *(x for i in tables for x in flow.rows[i])]
    if not cuts.of or has_side_effects(traced.jaxpr):
        return traced.result(arrange(functools.partial(plain, *args)))
    return traced.result(unless_differentiated(fast, plain, *args))
