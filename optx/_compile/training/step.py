"""Joins a traced gradient and the optimizer's step, layer by layer where it can.

`WholeStep` is what `make_step` calls. If the loss scans through stacks of layers, the optimizer's
step is traced too, and runs inside the backward loops. Otherwise the gradient is computed first and
the step follows, as usual. The numbers are the same either way, so falling back only draws a
warning about memory.
"""

import collections
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun

from optx._arrays.dtypes import standard_promotion
from optx._compile.cuts import cuttable, unless_differentiated
from optx._compile.jaxprs import (
    Traced,
    compute,
    evaluate,
    has_side_effects,
    link_of,
    mentions,
    read,
    type_of,
)
from optx._compile.training.gradient import (
    Gradient,
    layer_axis,
    reads_layers,
    why_whole,
)
from optx._compile.training.passes import Pass, PassSchedule, run_loop
from optx._compile.training.peaks import with_early_peaks
from optx._config.arguments import Tree, is_staging, is_traced

# The optimizer's step. It takes the gradients, the loss, and the positions of the gradients that
# arrive by layer, and returns the new parameters and state.
Finish: TypeAlias = Callable[[list[Tree], Array, list[int]], Tree]


class WholeStep:
    """The traced gradient of `objective`, ready to be joined with an optimizer's step.

    `objective(arrays)` returns `(scaled_loss, (loss, output))`, of which the first is
    differentiated. `names` has a name for each array, for messages.
    """

    def __init__(
        self, objective: Callable[..., Tree], arrays: list[Array], names: list[str]
    ) -> None:
        def differentiated(*arrays: Array) -> Tree:
            grads, (loss, output) = jax.grad(objective, has_aux=True)(list(arrays))
            # `Traced` leaves constants out of its outputs, so a constant gradient is made a tracer.
            return [x if is_traced(x) else jnp.copy(x) for x in (*grads, loss)], output

        self._traced = Traced(differentiated, arrays)
        self._gradient = Gradient(self._traced.jaxpr, names)

    def uses(self, *names: str) -> bool:
        """Whether the name of any primitive or optx scope in the gradient has such a prefix."""
        return mentions(self._gradient.program.eqns, names)

    def __call__(self, finish: Finish, old: Tree) -> tuple[Tree, Tree]:
        """Runs the gradient and `finish`, and returns the result of `finish` and the loss's output.

        `old` has the structure of that result, and holds the arrays that it may overwrite.
        """
        found = self._by_layer(finish, old) if is_staging() else None
        if found is None:
            pieces, others = _in_one_go(self._gradient, self._traced.args)
            found = finish(*self._gradient.assemble(pieces), []), others
        unused = [None] * (len(self._gradient.grads) + 1)
        return found[0], self._traced.result([*unused, *found[1]])[1]

    def _by_layer(self, finish: Finish, old: Tree) -> tuple[Tree, list[Array]] | None:
        """Runs the step inside the backward loops, or returns None if no gradient allows that."""
        gradient, loss, stacks = self._gradient, self._traced, self._gradient.stacks
        reasons = {
            gradient.names[var]: why
            for var, why in why_whole(gradient.graph).items()
            if var in gradient.grads.keys() - stacks.keys() - gradient.tables.keys()
            and not gradient.graph.is_zero(gradient.grads[var])
        }
        _warn_of_whole_gradients(reasons)
        if not stacks:
            return None
        positions = [i for i, var in enumerate(gradient.grads) if var in stacks]
        types: list[Tree] = [x.aval for x in gradient.pieces]
        step = Traced(lambda *pieces: finish(*gradient.assemble(pieces), positions), types)
        if has_side_effects(step.jaxpr) or has_side_effects(loss.jaxpr):
            names = (gradient.names[var] for var in stacks)
            _warn_of_whole_gradients(dict.fromkeys(names, "the step has side effects"))
            return None
        passes = _Passes(gradient, loss, step, old)
        if not passes.schedule.cuts.of:
            return None
        with standard_promotion():
            plain = functools.partial(_in_turn, gradient, step.jaxpr)
            outputs = unless_differentiated(
                passes, plain, *loss.args, *step.args[: step.first_given]
            )
        count = len(gradient.others)
        return step.result(outputs[count:]), outputs[:count]


def _in_one_go(gradient: Gradient, args: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Runs the gradient as JAX made it, and returns its pieces and its other outputs."""
    values = gradient.run(args)
    return [values[x] for x in gradient.pieces], [read(values, x) for x in gradient.others]


def _in_turn(gradient: Gradient, step: ClosedJaxpr, *args: Array) -> list[Array]:
    """Runs the whole gradient and then the step. Derivatives are taken through this form."""
    count = len(gradient.program.inputs)
    pieces, others = _in_one_go(gradient, args[:count])
    return others + jaxpr_as_fun(step)(*args[count:], *pieces)


class _Passes:
    """The gradient and the step as one function, with the step inside the backward loops.

    Building one schedules the passes, and warns of gradients that stay whole. Calling it runs them.
    """

    def __init__(
        self, gradient: Gradient, loss: Traced[Tree], step: Traced[Tree], old: Tree
    ) -> None:
        self._gradient, stacks, makers = gradient, gradient.stacks, gradient.graph.makers
        axes = {type_of(var).shape: layer_axis(view) for var, view in stacks.items()}
        program = with_early_peaks(cuttable(step.jaxpr, axes), axes)
        # The two programs have separate variables. `_pieces` and `_shared` map those of the
        # gradient's program to the inputs of the step's that hold the same arrays.
        self._pieces = dict(zip(gradient.pieces, program.inputs[step.first_given :]))
        inputs = {id(x): var for x, var in zip(step.args[: step.first_given], program.inputs)}
        shared = zip(gradient.program.inputs, map(id, loss.args))
        self._shared = {var: inputs[key] for var, key in shared if key in inputs}
        # The stacks of one loop form a group. A loop is identified by its first result.
        loop_of = {x.source: makers[x.source].outvars[0] for x in stacks.values()}
        self._groups = {var: i for i, var in enumerate(dict.fromkeys(loop_of.values()))}
        groups = {self._pieces[piece]: self._groups[loop] for piece, loop in loop_of.items()}
        late = [x for piece, x in self._pieces.items() if piece is not gradient.value]
        self.schedule = PassSchedule(program, groups, late, step.counterparts(program, old))
        obstacles = {
            k: self.schedule.cuts.obstacles.get(self._pieces[x.source]) for k, x in stacks.items()
        }
        _warn_of_whole_gradients({gradient.names[k]: _blame(x) for k, x in obstacles.items() if x})

    def __call__(self, *args: Array) -> list[Array]:
        gradient, schedule = self._gradient, self.schedule
        count = len(gradient.program.inputs)
        in_step = schedule.program.constants | dict(zip(schedule.program.inputs, args[count:]))
        stacks, loops = {x.source for x in gradient.stacks.values()}, list[JaxprEqn]()

        def run_pass(number: int, eqn: JaxprEqn, values: dict[Var, Array]) -> dict[Var, Array]:
            in_step.update(
                {x: values[piece] for piece, x in self._pieces.items() if piece in values}
            )
            takes = {var: self._pieces[var] for var in eqn.outvars if var in stacks}
            visitor = Pass(
                schedule, self._groups[eqn.outvars[0]], number, in_step, takes, self._shared
            )
            results, held = run_loop(gradient.graph, eqn, values, visitor)
            visitor.finish(held)
            return results

        def with_first_passes(eqns: list[JaxprEqn], values: dict[Var, Array]) -> None:
            """Runs the gradient, with the first pass in place of each backward loop."""
            for eqn in eqns:
                if not stacks.isdisjoint(eqn.outvars):
                    loops.append(eqn)
                    values.update(run_pass(1, eqn, values))
                elif reads_layers(gradient.graph, eqn):
                    values.update(run_loop(gradient.graph, eqn, values)[0])
                else:
                    evaluate([eqn], values)

        values = gradient.run(args[:count], with_first_passes)
        in_step.update({x: values[piece] for piece, x in self._pieces.items() if piece in values})
        for number in range(2, schedule.passes + 1):
            for eqn in (x for x in loops if schedule.has_work(self._groups[x.outvars[0]], number)):
                run_pass(number, eqn, values)
        results = compute(schedule.program.eqns, in_step, schedule.program.outputs, effects=True)
        return [*(read(values, x) for x in gradient.others), *results]


def _warn_of_whole_gradients(reasons: Mapping[str, str]) -> None:
    by_reason = collections.defaultdict(list)
    for name, why in reasons.items():
        by_reason[why].append(name)
    for why, (first, *others) in by_reason.items():
        more = f" and {len(others)} more" if others else ""
        warnings.warn(
            f"make_step holds the whole gradient of {first}{more}, since {why}. The numbers are "
            "the same, but the step takes more memory.",
            stacklevel=2,
        )


def _blame(obstacle: JaxprEqn) -> str:
    """Names the link that keeps a gradient whole, for the warning."""
    link = link_of(obstacle) or "the optimizer"
    name = "a link from another library" if link == "custom" else link
    return f"{name} needs all the layers at once"
