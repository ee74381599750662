"""Which parts of a traced step become native loops, and why the others do not."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from optx._arrays.scopes import Mark
from optx._compile.jaxprs import (
    Program,
    branch_for,
    flatten,
    job_of,
    passed_through,
    type_of,
    undifferentiated,
    without,
)
from optx._compile.native.emit import Loop, NotElementwiseError, emit
from optx._compile.stages import LeafFunction, Stage, split

# From the position of a result to that of the argument that it takes the place of.
Pairs = Mapping[int, int]


class Call(NamedTuple):
    loop: Loop
    replaces: tuple[int | None, ...]  # for each output, the input that it is written over


class Plan:
    def __init__(self, jaxpr: ClosedJaxpr, pairs: Pairs) -> None:
        self._emit = functools.cache(_emit)
        program = flatten(jaxpr, lambda eqn: undifferentiated(eqn) or branch_for("cpu", eqn))
        waits = [eqn for eqn in program.eqns if job_of(eqn) == Mark.WAIT]
        # A native loop has no use for its turn, and would need a copy of the array that waits.
        self._arrange(program, waits, pairs)
        left = {
            var
            for stage in self.stages
            for leaf in stage.leaves
            if not isinstance(self.call_for(leaf), Call)
            for eqn in leaf.eqns
            for var in eqn.invars
            if isinstance(var, Var)
        }
        if len(needless := [eqn for eqn in waits if eqn.invars[-1] not in left]) < len(waits):
            self._arrange(program, needless, pairs)

    def _arrange(self, program: Program, dropped: list[JaxprEqn], pairs: Pairs) -> None:
        self.program = without(program, dropped)
        self.stages: list[Stage] = split(self.program, lambda eqn: job_of(eqn) == Mark.NORM)
        outputs, inputs = self.program.outputs, self.program.inputs
        self._old = {outputs[i]: inputs[j] for i, j in pairs.items() if isinstance(outputs[i], Var)}
        # What passes through a branch on its way to a result has the place of that result too.
        for eqn in reversed(self.program.eqns):
            for i, j in passed_through(eqn).items():
                if isinstance(operand := eqn.invars[1 + j], Var) and eqn.outvars[i] in self._old:
                    self._old.setdefault(operand, self._old[eqn.outvars[i]])

    def call_for(self, leaf: LeafFunction) -> Call | NotElementwiseError:
        free = {var: i for i, var in enumerate(leaf.inputs)}
        olds = (self._old.get(var) for var in leaf.outputs)
        replaces = tuple(
            free.pop(old, None) if old is not None and _is_alike(old, new) else None
            for old, new in zip(olds, leaf.outputs)
        )
        return self._emit(leaf, replaces)


def _is_alike(a: Var, b: Var) -> bool:
    return (type_of(a).shape, type_of(a).dtype) == (type_of(b).shape, type_of(b).dtype)


def _emit(leaf: LeafFunction, replaces: tuple[int | None, ...]) -> Call | NotElementwiseError:
    try:
        return Call(emit(leaf, replaces), replaces)
    except NotElementwiseError as error:
        return error
