"""Runs a step that was traced for a whole table on only the rows that its gradient names.

The step is traced once, on a dense gradient and a mask. `Cuts` finds the operations that treat each
row alone. Those run on gathered rows, and their results are scattered into the old arrays.
"""

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from optx._arrays.backends.dispatch import before_writing
from optx._arrays.indexing import Table, gathered, per_row, scattered
from optx._compile.cuts import Cuts, Part, Section, cuttable, unless_differentiated
from optx._compile.jaxprs import Traced, bind, compute, has_side_effects, link_of, variables
from optx._config.arguments import Tree
from optx._trees.leaves import Arrays

T = TypeVar("T")


def is_row_wise(step: Callable[[Array], Tree], grad: Array) -> bool:
    """Whether no row of `step(grad)` depends on another row of `grad`, but for 8-bit scales."""
    program = cuttable(Traced(step, [grad]).jaxpr, {})
    return not Cuts(program, {program.inputs[-1]: 0}, ["reduce_max"]).obstacles


def on_rows(
    step: Callable[[Arrays, Arrays], T],
    all_grads: Arrays,
    all_tables: Mapping[int, Table],
    old: Tree,
    dense_links: Collection[str],
) -> T:
    """`step(gradients, masks of the tables)`, on as few rows as it can.

    Its results take the places of the arrays in `old`. The `dense_links` read or change every row.
    """
    tables = [i for i, table in all_tables.items() if len(table.dense) > 1]
    all_masks = {i: table.mask for i, table in all_tables.items()}

    def traced_step(*arrays: Array) -> T:
        own_masks = zip(tables, arrays[len(tables) :])
        return step(all_grads | dict(zip(tables, arrays)), all_masks | dict(own_masks))

    dense = [all_grads[i] for i in tables]
    traced = Traced(traced_step, [*dense, *(all_masks[i] for i in tables)])
    program, count = cuttable(traced.jaxpr, {x.shape: 0 for x in dense}), len(traced.args)
    given = program.inputs[traced.first_given :]
    grads, masks = dict(zip(given, tables)), given[len(tables) :]
    olds = traced.counterparts(program, old)
    outputs_without_old_buffer = set(variables(program.outputs)) - olds.keys()

    def objects_to(eqn: JaxprEqn, rounds: int) -> bool:
        is_dense = link_of(eqn) in dense_links
        return is_dense or not outputs_without_old_buffer.isdisjoint(eqn.outvars)

    # The masks are cut along with the gradients, since a slot that only counts a row's steps
    # depends on the mask alone. Sums may be cut too, since rules make the other rows zero.
    groups = grads | dict(zip(masks, tables))
    cuts = Cuts(program, groups, ["reduce_sum"], objects_to=objects_to)

    whole = jaxpr_as_fun(traced.jaxpr)  # `plain` must not refer to `traced`, which holds tracers

    def plain(*args: Array) -> list[Array]:
        return whole(*args[:count])

    def fast(*args: Array) -> list[Array]:
        values = program.constants | dict(zip(program.inputs, args))
        indices, named = dict(zip(tables, args[count::2])), dict[Part, Array]()
        for grad, mask, table, rows in zip(grads, masks, tables, args[count + 1 :: 2]):
            is_named = per_row(indices[table] < len(all_grads[table]), rows)
            named |= {(grad, 0): rows, (mask, 0): is_named}

        def prepared(table: int, wanted: list[Var]) -> Callable[[], list[Array]]:
            """Computes the whole arrays that `wanted` needs. Returns a function for its rows."""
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
        return compute(program.eqns, values, program.outputs, effects=True)

    args = [
        *traced.args,
        *(x for i in tables for x in (all_tables[i].indices, all_tables[i].values)),
    ]
    if not cuts.of or has_side_effects(traced.jaxpr):
        return traced.result(plain(*args))
    return traced.result(unless_differentiated(fast, plain, *args))
