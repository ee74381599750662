"""Runs a step that was traced for a whole table on only the rows that its gradient names."""

from collections.abc import Callable, Collection

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from optx._arrays.backends.dispatch import before_writing
from optx._arrays.indexing import gathered, scattered
from optx._compile.cuts import Cuts, Part, Section, cuttable, unless_differentiated
from optx._compile.jaxprs import Traced, bind, compute, has_side_effects, link_of, variables
from optx._config.arguments import Tree
from optx._core.flow import Flow, RunStep
from optx._core.rule.rule import LeafRule
from optx._core.rule.state import RuleState
from optx._core.shards import WholeModels
from optx._matrix.rule import ByLayer
from optx._parts.rows import NamedRows, per_row, with_masks
from optx._trees.leaves import Leaves


def steps_by_row(rule: LeafRule, flow: Flow, state: RuleState, leaf: int) -> bool:
    """Whether no row of a leaf's step depends on another's gradient, but for 8-bit scales."""

    def run(grad: Array) -> Tree:
        updates = [grad if i == leaf else None for i in range(len(flow.updates))]
        extensions = (ByLayer(), WholeModels(()))
        end, new = rule._run(flow.replace(updates=updates, extensions=extensions), state)
        return end.updates, new

    program = cuttable(Traced(run, [flow.updates[leaf]]).jaxpr, {})
    return not Cuts(program, {program.inputs[-1]: 0}, ["reduce_max"]).obstacles


def on_rows(
    run: RunStep, flow: Flow, state: Tree, dense_links: Collection[str]
) -> tuple[Leaves, Tree]:
    """`run(flow, state)` on as few rows as it can. The `dense_links` read or change them all."""
    given_rows = {x.leaf: x for x in flow.find(NamedRows) if len(flow.params[x.leaf]) > 1}
    tables, old = list(given_rows), (flow.params, state)

    def traced_run(*arrays: Array) -> tuple[Leaves, Tree]:
        updates = dict(enumerate(flow.updates)) | dict(zip(tables, arrays))
        start = with_masks(flow, dict(zip(tables, arrays[len(tables) :])))
        return run(start.replace(updates=[*updates.values()]).extended(ByLayer()), state)

    dense = [flow.updates[i] for i in tables]
    traced = Traced(traced_run, [*dense, *(x.mask for x in given_rows.values())])
    program, count = cuttable(traced.jaxpr, {x.shape: 0 for x in dense}), len(traced.args)
    given = program.inputs[traced.first_given :]
    grads, masks = dict(zip(given, tables)), given[len(tables) :]
    olds = traced.counterparts(program, old)
    outputs_without_old_buffer = set(variables(program.outputs)) - olds.keys()

    def objects_to(eqn: JaxprEqn, rounds: int) -> bool:
        is_dense = link_of(eqn) in dense_links
        return is_dense or not outputs_without_old_buffer.isdisjoint(eqn.outvars)

    # Rules have made the other rows zero, so a sum over these rows is the sum over all.
    # A slot that only counts a row's steps depends on the mask, and not on the gradient.
    groups = grads | dict(zip(masks, tables))
    cuts = Cuts(program, groups, ["reduce_sum"], objects_to=objects_to)

    whole = jaxpr_as_fun(traced.jaxpr)

    def plain(*args: Array) -> list[Array]:
        return whole(*args[:count])

    def fast(*args: Array) -> list[Array]:
        values = program.constants | dict(zip(program.inputs, args))
        indices, named = dict(zip(tables, args[count::2])), dict[Part, Array]()
        for grad, mask, table, rows in zip(grads, masks, tables, args[count + 1 :: 2]):
            is_named = per_row(indices[table] < len(flow.params[table]), rows)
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
        return compute(program.eqns, values, program.outputs, effects=True)

    args = [
        *traced.args,
        *(x for i in tables for x in (given_rows[i].indices, given_rows[i].values)),
    ]
    if not cuts.of or has_side_effects(traced.jaxpr):
        return traced.result(plain(*args))
    return traced.result(unless_differentiated(fast, plain, *args))
