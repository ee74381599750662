"""Runs a traced optimizer step inside backward passes through the stacks of layers.

A layer's gradient is used as soon as the backward loop makes it, and is then forgotten. A value
that needs every layer, such as a global norm, is known only once the pass has ended. Whatever uses
it has to wait for another pass, which computes the gradients again:

    adamw                   pass 1: step each layer
    clip, adamw             pass 1: each layer's norm     pass 2: step each layer
    accumulate(clip, ...)   pass 1: add to the sum        then the rest, on whole arrays

The step's results overwrite the old values only in the last pass. Changing a parameter any earlier
would change the gradients of the later passes.
"""

import collections
import operator
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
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
    """Decides what each pass through each backward loop computes.

    Args:
        program: The optimizer's step.
        grads: For each gradient that arrives by layer, its group, which is its loop's number.
        late: The inputs that are known only once the first pass has ended.
        olds: For each output, the input that it may overwrite.
    """

    def __init__(
        self, program: Program, grads: Mapping[Var, int], late: list[Var], olds: dict[Var, Var]
    ) -> None:
        outputs = dict.fromkeys(variables(program.outputs))
        self.program, self.olds = program, olds
        self.cuts = cuts = Cuts(
            program,
            grads,
            ["reduce_max"],
            # An output has to be whole anyway, and a few numbers for each layer cost nothing.
            may_keep=lambda var, cut: (
                var in outputs or type_of(var).size <= SMALL * type_of(var).shape[cut.axis]
            ),
            objects_to=lambda eqn, rounds: rounds > _MOST_PASSES,
            late=late,
        )
        # What to write into whole arrays, and what to reduce, for each group and pass number.
        self.writes = collections.defaultdict[tuple[int, int], list[Var]](list)
        self.reductions = collections.defaultdict[tuple[int, int], list[JaxprEqn]](list)
        for eqn in cuts.reductions:
            group = cuts.of[cuts.operand(eqn)].group
            self.reductions[group, cuts.rounds[eqn.outvars[0]]].append(eqn)
        # A gradient that cannot be cut is simply collected in the first pass.
        for var in cuts.obstacles:
            self.writes[grads[var], 1].append(var)
        for var in cuts.kept:
            self.writes[cuts.of[var].group, cuts.rounds[var]].append(var)
        results = [var for var in outputs if var in cuts.of and var not in cuts.kept]
        due = [(cuts.of[var].group, cuts.rounds[var]) for var in results]
        # Each group's last pass. After sorting, the highest number is the one that the dict keeps.
        last = dict(sorted([*due, *self.writes, *self.reductions]))
        for var in results:
            group = cuts.of[var].group
            self.writes[group, last[group]].append(var)
        self.passes = max(last.values(), default=1)

    def has_work(self, group: int, number: int) -> bool:
        return bool(self.writes[group, number] or self.reductions[group, number])


class Pass:
    """The optimizer's work during one pass through one backward loop, which `run_loop` runs.

    The loop carries `held`, which begins as `start`. It has the arrays that the pass writes a layer
    at a time, and the running maxima of its reductions.

    Args:
        values: The known values of the step's program. `finish` adds this pass's results.
        takes: Maps each gradient that the loop makes to that input of the step's program.
        shared: Maps inputs of the gradient's program to the same arrays in the step's.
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
        """The carried copy of the source of `view`, if this pass writes to that array.

        The loop must read from that copy. Reading the original too would keep both in memory.
        """
        part = self._inputs.get(view.source, view.source), view.axis
        return held[0][self._places[part]] if part in self._places else None

    def visit(
        self, held: Tree, index: Array, grads: dict[Var, Array], after: Tree
    ) -> tuple[Tree, Tree]:
        """Does the work for the layer at `index`, and returns the new `held`, and `after`.

        `after` is the loop's own results. They are finished before anything is written, since they
        are computed from the layer's old parameters.
        """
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
        """Records the results of the pass among the values of the step's program."""
        arrays, peaks = held
        # Later uses of the arrays that all layers read, such as 8-bit scales, wait for the loop.
        # Their new values can then overwrite them without a copy.
        arrays, shared = in_order(arrays, [self._values[var] for var in self._shared])
        self._values.update(zip([*self._written, *self._shared], arrays + shared))
        self._values.update(zip((eqn.outvars[0] for eqn in self._reductions), peaks))


def run_loop(
    graph: Graph, eqn: JaxprEqn, values: dict[Var, Array], visitor: Pass | None = None
) -> tuple[dict[Var, Array], Tree]:
    """Runs the scan `eqn` again, and returns its results and what the `visitor` holds at the end.

    The visitor takes each layer's gradients, which are then not stacked. An operand that is a cast
    or a transpose of a stack is converted one layer at a time, so that no second stack is made.
    """
    body, views = eqn.params["jaxpr"], [*map(graph.view, variables(scanned_operands(eqn)))]
    # A scan's operands are its constants, then `count` carried values, and from `end` on the arrays
    # that it scans.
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


def _lowest(var: Var) -> Array:
    """The value from which a running maximum starts, which is the maximum of no values.

    That is not always minus infinity, which integers and most 8-bit floats lack.
    """
    lowest = lax.reduce_max(np.zeros(0, type_of(var).dtype), [0])
    return jnp.full_like(zeros_for(var), lowest)
