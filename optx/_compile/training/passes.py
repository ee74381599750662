"""Runs a traced optimizer step within backward passes through the stacks of layers.

    adamw                   pass 1: step each layer
    clip, adamw             pass 1: each layer's norm     pass 2: step each layer
    accumulate(clip, ...)   pass 1: add to the sum        then the rest, on whole arrays

A value that needs every layer is there once a pass has ended. Whatever uses it waits for the next.
The step's results are written over the old ones in the last pass, since any earlier would change
the gradients of those that follow.
"""

import collections
import operator
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from optx._arrays.backends.dispatch import before_writing
from optx._arrays.indexing import layer_at, with_layer
from optx._arrays.sharding import in_order
from optx._compile.cuts import Cuts, Part, Section
from optx._compile.jaxprs import (
    Program,
    bind,
    compute,
    has_axes,
    read,
    type_of,
    variables,
    zeros_for,
)
from optx._compile.training.gradient import SMALL, Graph, View, scanned_operands, stacked_results
from optx._config.arguments import Tree

_MOST_PASSES = 3  # each costs most of a training step


class PassSchedule:
    """What each pass through each stack computes. `grads` maps a gradient to its stack."""

    def __init__(
        self, program: Program, grads: Mapping[Var, int], late: list[Var], olds: dict[Var, Var]
    ) -> None:
        """`late` are the other gradients, and `olds` the inputs that outputs can overwrite."""
        outputs = dict.fromkeys(variables(program.outputs))
        self.program, self.olds = program, olds
        self.cuts = cuts = Cuts(
            program,
            grads,
            ["reduce_max"],
            may_keep=lambda var, cut: var in outputs or _is_small(var, cut.axis),
            objects_to=lambda eqn, rounds: rounds > _MOST_PASSES,
            late=late,
        )
        # By stack and pass.
        self.writes = collections.defaultdict[tuple[int, int], list[Var]](list)
        self.reductions = collections.defaultdict[tuple[int, int], list[JaxprEqn]](list)
        for eqn in cuts.reductions:
            group = cuts.of[cuts.operand(eqn)].group
            self.reductions[group, cuts.rounds[eqn.outvars[0]]].append(eqn)
        for var in cuts.obstacles:
            self.writes[grads[var], 1].append(var)
        for var in cuts.kept:
            self.writes[cuts.of[var].group, cuts.rounds[var]].append(var)
        results = [var for var in outputs if var in cuts.of and var not in cuts.kept]
        due = [(cuts.of[var].group, cuts.rounds[var]) for var in results]
        last = dict(sorted([*due, *self.writes, *self.reductions]))  # the later number stays
        for var in results:
            group = cuts.of[var].group
            self.writes[group, last[group]].append(var)
        self.passes = max(last.values(), default=1)

    def has_work(self, group: int, number: int) -> bool:
        return bool(self.writes[group, number] or self.reductions[group, number])


class Pass:
    """One backward pass through one stack, as the visitor of its layers.

    `values` are those of the step's program. `takes` and `shared` say which of them are results of
    the loop, and inputs of the gradient's program.
    """

    def __init__(
        self,
        schedule: PassSchedule,
        group: int,
        number: int,
        values: dict[Var, Array],
        takes: Mapping[Var, Var],
        shared: Mapping[Var, Var],
    ) -> None:
        cuts, self._values, self.takes, self._inputs = schedule.cuts, values, takes, shared
        self._reductions, self._written = (
            schedule.reductions[group, number],
            schedule.writes[group, number],
        )
        self._axes = [cuts.of[var].axis if var in cuts.of else 0 for var in self._written]
        operands = [cuts.part(cuts.operand(eqn)) for eqn in self._reductions]
        self._section = Section(cuts, group, [*zip(self._written, self._axes), *operands])
        own = {(var, 0) for var in takes.values() if var not in values}
        inputs = [part for part in self._section.inputs if part not in own]
        compute(schedule.program.eqns, values, [var for var, _ in inputs])

        olds = [schedule.olds.get(var) for var in self._written]
        self._places = {part: i for i, part in enumerate(zip(olds, self._axes))}
        self._shared = [x for x, axis in inputs if axis is None and has_axes(x)]
        self.start = (
            [zeros_for(new) if x is None else values[x] for new, x in zip(self._written, olds)],
            [_lowest(eqn.outvars[0]) for eqn in self._reductions],
        )

    def overwritten(self, held: Tree, view: View) -> Array | None:
        part = self._inputs.get(view.source, view.source), view.axis
        return held[0][self._places[part]] if part in self._places else None

    def visit(
        self, held: Tree, index: Array, grads: dict[Var, Array], after: Tree
    ) -> tuple[Tree, Tree]:
        arrays, peaks = held
        own: dict[Part, Array] = {(self.takes[var], 0): x[None] for var, x in grads.items()}

        def layer_of(part: Part) -> Array:
            if part in own:
                return own[part]
            var, axis = part
            x = arrays[self._places[part]] if part in self._places else self._values[var]
            return x if axis is None else layer_at(x, index, axis)

        @jax.jit  # so that it is traced once, for all platforms
        def step() -> list[Array]:
            return self._section(index[None], map(layer_of, self._section.inputs))

        finish = before_writing if self._written else operator.call
        results, after = finish(lambda: (step(), after))
        arrays = [
            with_layer(x, layer, index, axis) for x, layer, axis in zip(arrays, results, self._axes)
        ]
        reductions = zip(peaks, self._reductions, results[len(arrays) :])
        return (arrays, [jnp.maximum(peak, *bind(eqn, [x])) for peak, eqn, x in reductions]), after

    def finish(self, held: Tree) -> None:
        arrays, peaks = held
        # New 8-bit scales can then overwrite the old ones, which the loop has been reading.
        arrays, shared = in_order(arrays, [self._values[var] for var in self._shared])
        self._values.update(zip([*self._written, *self._shared], arrays + shared))
        self._values.update(zip((eqn.outvars[0] for eqn in self._reductions), peaks))


def run_loop(
    graph: Graph, eqn: JaxprEqn, values: dict[Var, Array], visitor: Pass | None = None
) -> tuple[dict[Var, Array], Tree]:
    """A scan's results, and what `visitor` holds. It casts or transposes only a layer at a time."""
    body, views = eqn.params["jaxpr"], [*map(graph.view, variables(scanned_operands(eqn)))]
    end, count = len(eqn.invars) - len(views), len(eqn.outvars) - len(stacked_results(eqn))
    operands = [read(values, x) for x in eqn.invars[:end]]
    kept = [x for x in eqn.outvars[count:] if not visitor or x not in visitor.takes]

    def turn(carried: Tree, index: Array) -> Tree:
        (carry, held), layers = carried, []
        for view in views:
            source = visitor.overwritten(held, view) if visitor else None
            layers.append(view.layer(values[view.source] if source is None else source, index))
        results = jaxpr_as_fun(body)(*operands[: end - count], *carry, *layers)
        outputs = dict(zip(eqn.outvars[count:], results[count:]))
        rest = results[:count], [outputs[var] for var in kept]
        if visitor:
            held, rest = visitor.visit(held, index, {x: outputs[x] for x in visitor.takes}, rest)
        return (rest[0], held), rest[1]

    start = operands[end - count :], visitor.start if visitor else None
    indices = jnp.arange(eqn.params["length"], dtype=jnp.int32)
    manner = {name: eqn.params[name] for name in ("reverse", "unroll")}
    (carry, held), outputs = lax.scan(turn, start, indices, **manner)
    return dict(zip([*eqn.outvars[:count], *kept], [*carry, *outputs])), held


def _is_small(var: Var, axis: int) -> bool:
    return type_of(var).size <= SMALL * type_of(var).shape[axis]


def _lowest(var: Var) -> Array:
    dtype = type_of(var).dtype
    lowest = (
        jnp.iinfo(dtype).min if dtype.kind in "iu" else False if dtype.kind == "b" else -jnp.inf
    )
    return jnp.full_like(zeros_for(var), lowest)
