"""The optimizer's step, traced, and run together with the backward pass."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from optx._arrays.dtypes import standard_promotion
from optx._compile.cuts import cuttable, unless_differentiated
from optx._compile.jaxprs import Traced, compute, has_side_effects, scopes_of
from optx._compile.training.gradient import Gradient
from optx._compile.training.marks import warn_of_whole_gradient
from optx._compile.training.passes import Pass, Plan
from optx._compile.training.tape import Cotangents, Layers
from optx._config.arguments import Tree
from optx._core.chain import Transparent
from optx._core.flow import Extension
from optx._core.link import Link
from optx._matrix.rule import ByLayer


class _Cut(Transparent):
    stacks: frozenset[int]

    @property
    def _extensions(self) -> tuple[Extension, ...]:  # type: ignore[override]
        return (ByLayer(self.stacks),)


class LayeredStep:
    """Building one plans the passes, and warns of what they cannot do. Calling it runs them."""

    def __init__(
        self, gradient: Gradient, tx: Link, params: Tree, state: Tree, extra: Mapping[str, object]
    ) -> None:
        self._gradient, zeros = gradient, gradient.zeros()
        arrays, structure = jax.tree.flatten(list(zeros.values()))

        def by_param(leaves: list[Any]) -> dict[Var, Tree]:
            return dict(zip(zeros, jax.tree.unflatten(structure, leaves)))

        def step(*grads: Array) -> tuple[Tree, Tree]:
            stacks = frozenset(gradient.params[var] for var in gradient.stacks)
            return _Cut(tx, stacks).step(
                gradient.as_tree(by_param(list(grads))), params, state, **extra
            )

        self._traced = traced = Traced(step, arrays)
        self.has_side_effects = any(has_side_effects(x.jaxpr) for x in (traced, gradient.traced))
        program = cuttable(traced.jaxpr, [zeros[var] for var in gradient.stacks])
        late = program.inputs[traced.first_given :]
        # From the parameters of the loss to the step's inputs: their gradients, and themselves.
        self._grads = by_param(late)
        inputs = {id(x): var for x, var in zip(traced.args[: traced.first_given], program.inputs)}
        arrays_by_param = ((var, id(gradient.arrays[i])) for var, i in gradient.params.items())
        self._params = {var: inputs[key] for var, key in arrays_by_param if key in inputs}
        loops = dict.fromkeys(eqn.outvars[0] for eqn in gradient.stacks.values())
        self._groups = {var: number for number, var in enumerate(loops)}
        groups = {self._grads[var]: self._group(eqn) for var, eqn in gradient.stacks.items()}
        self.plan = Plan(program, groups, late, traced.counterparts(program, (params, state)))
        self._warn()

    def _group(self, loop: JaxprEqn) -> int:
        return self._groups[loop.outvars[0]]

    def _warn(self) -> None:
        blocked = collections.defaultdict(list)
        for var in self._gradient.stacks:
            if (eqn := self.plan.cuts.obstacles.get(self._grads[var])) is not None:
                link = (scopes_of(eqn) or ["the optimizer"])[-1]
                name = "a link from another library" if link == "custom" else link
                blocked[f"{name} needs all the layers at once"].append(self._gradient.names[var])
            elif self.has_side_effects:
                blocked["the step has side effects"].append(self._gradient.names[var])
        for why, names in blocked.items():
            warn_of_whole_gradient(names, why)

    def __call__(self) -> tuple[Tree, Tree, Tree]:
        loss, step = self._gradient.traced, self._traced
        count, args = len(loss.args), [*loss.args, *step.args[: step.first_given]]
        with standard_promotion():
            outputs = unless_differentiated(
                lambda *args: self._in_passes(args[:count], args[count:]),
                lambda *args: self._in_turn(args[:count], args[count:]),
                *args,
            )
        of_loss = len(loss.jaxpr.out_avals)
        return *step.result(outputs[of_loss:]), self._gradient.value(outputs[:of_loss])

    def _in_turn(self, loss_args: tuple[Array, ...], step_args: tuple[Array, ...]) -> list[Array]:
        grads, outputs = self._gradient.whole(*loss_args)
        arrays = jax.tree.leaves(list(grads.values()))
        return outputs + jaxpr_as_fun(self._traced.jaxpr)(*step_args, *arrays)

    def _in_passes(self, loss_args: tuple[Array, ...], step_args: tuple[Array, ...]) -> list[Array]:
        plan, program, stacks = self.plan, self.plan.program, self._gradient.stacks
        values = program.constants | dict(zip(program.inputs, step_args))
        loops: list[tuple[JaxprEqn, Layers, Cotangents]] = []

        def run_pass(number: int, eqn: JaxprEqn, layers: Layers, given: Cotangents) -> Cotangents:
            own = {var: self._grads[var] for var, loop in stacks.items() if loop is eqn}
            visitor = Pass(plan, self._group(eqn), number, values, own, self._params)
            cotangents, held = layers.backward(given, visitor)
            visitor.finish(held)
            return cotangents

        def first_pass(eqn: JaxprEqn, layers: Layers, given: Cotangents) -> Cotangents:
            loops.append((eqn, layers, given))
            return run_pass(1, eqn, layers, given)

        grads, outputs = self._gradient.backward(loss_args, stacks, first_pass)
        for var, grad in grads.items():
            values.update(zip(jax.tree.leaves(self._grads[var]), jax.tree.leaves(grad)))
        for number in range(2, plan.passes + 1):
            for eqn, layers, given in loops:
                if plan.has_work(self._group(eqn), number):
                    run_pass(number, eqn, layers, given)
        return outputs + compute(program.eqns, values, program.outputs, effects=True)
