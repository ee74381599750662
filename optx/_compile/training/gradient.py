"""What `jax.grad` computes for a loss, up to the pieces that the optimizer's step takes."""

from collections.abc import Callable, Sequence

from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from optx._compile.jaxprs import (
    Atom,
    called,
    compute,
    evaluate,
    flatten,
    name_of,
    needed_for,
    variables,
    within,
)
from optx._compile.training.graph import Graph, is_look_up
from optx._compile.training.loops import find_stacks
from optx._compile.training.tables import as_rows, find_tables
from optx._config.arguments import Tree


def _opened(eqn: JaxprEqn) -> ClosedJaxpr | None:
    matters = (
        name_of(x) == "scan" or is_look_up(x) or is_look_up(x, "scatter-add") for x in within(eqn)
    )
    return called(eqn) if any(matters) else None


class Gradient:
    """For a jaxpr that ends in the parameters, and gives their gradients, the loss and the rest.

    The `pieces` of a stack's gradient are a loop's result, and of a table's the indices and their
    rows. It holds no arrays, so a program that refers to it keeps no trace alive.
    """

    def __init__(self, jaxpr: ClosedJaxpr, names: Sequence[str]) -> None:
        self.program = program = flatten(jaxpr, _opened)
        self.graph = graph = Graph(program)
        self.names = dict(zip(program.inputs[len(program.inputs) - len(names) :], names))
        self.grads = dict(zip(self.names, program.outputs))
        self.value, *self.others = program.outputs[len(names) :]
        self.tables = find_tables(graph, self.grads, self.names)
        self.stacks = find_stacks(graph, self.grads, self.value)
        pieces: list[Atom] = [self.value]
        for var, grad in self.grads.items():
            if var in self.tables:
                pieces += (x for eqn in self.tables[var] for x in eqn.invars[1:])
            else:
                pieces.append(self.stacks[var].source if var in self.stacks else grad)
        self.pieces = [*dict.fromkeys(variables(pieces))]

    def run(
        self,
        args: Sequence[Array],
        step: Callable[[list[JaxprEqn], dict[Var, Array]], None] = evaluate,
    ) -> dict[Var, Array]:
        """The pieces, the other outputs and all that leads to them."""
        values = self.program.constants | dict(zip(self.program.inputs, args))
        step(needed_for(self.program.eqns, values, [*self.pieces, *self.others], True), values)
        return values

    def assemble(self, pieces: Sequence[Array]) -> tuple[list[Tree], Array]:
        """The gradients and the loss."""
        values = self.program.constants | dict(zip(self.pieces, pieces))
        dense = [x for var, x in self.grads.items() if var not in self.tables]
        value, *arrays = compute(self.program.eqns, values, [self.value, *dense])
        rows = {var: as_rows(var, eqns, values) for var, eqns in self.tables.items()}
        return [rows[var] if var in rows else arrays.pop(0) for var in self.grads], value
