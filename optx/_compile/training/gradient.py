"""Finds the gradients in a traced `jax.grad` that never need to exist in full.

There are two kinds, and `Gradient`, at the end of this file, holds what is found of both.

A *stack* is a parameter with one entry for each layer, which the loss goes through with `lax.scan`.
JAX differentiates that into a backward scan, whose stacked output is the gradient. If nothing but
casts and transposes follow, each layer can take its step inside that loop.

A *table* is a parameter that the loss reads with `take_rows`. JAX differentiates that into a
scatter into zeros. We take the scatter's indices and rows, and never run it.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from optx._arrays.indexing import layer_at, on_every_device, replicated
from optx._arrays.scopes import Mark
from optx._compile.axes import bind_on_part
from optx._compile.jaxprs import (
    Atom,
    Program,
    bodies,
    called,
    compute,
    evaluate,
    flatten,
    is_pure,
    name_of,
    needed_for,
    read,
    scopes_of,
    type_of,
    variables,
    within,
    zeros_for,
)
from optx._config.arguments import Tree

PLACING = ("copy", "psum_invariant", "pvary", "reshard", "sharding_constraint")
_VIEWS = (*PLACING, "convert_element_type", "transpose")
MAKES_ACTIVATIONS = ("conv_general_dilated", "dot_general", "scan")
SMALL = 16


class View(NamedTuple):
    """An array that is `source`, only cast, transposed or placed."""

    source: Var
    axis: int  # of the source, which becomes the first
    steps: list[tuple[JaxprEqn, int]]  # each with that axis of its result

    def layer(self, source: Array, index: Array) -> Array:
        x = layer_at(source, index, self.axis)
        for eqn, axis in self.steps:
            (x,) = bind_on_part(eqn, [x], axis, index[None])
        return x[0]


class Graph:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.makers = {var: eqn for eqn in program.eqns for var in eqn.outvars}
        operands = (x for eqn in program.eqns for x in eqn.invars)
        self.uses = collections.Counter(variables([*operands, *program.outputs]))

    def view(self, var: Var) -> View:
        axis, steps = 0, list[tuple[JaxprEqn, int]]()
        while (eqn := self.makers.get(var)) and name_of(eqn) in _VIEWS:
            if not isinstance(eqn.invars[0], Var) or eqn.invars[1:]:
                break
            if name_of(eqn) == "reshard" and is_split(eqn.invars[0], axis):
                break
            steps.insert(0, (eqn, axis))
            var = eqn.invars[0]
            axis = eqn.params["permutation"][axis] if name_of(eqn) == "transpose" else axis
        return View(var, axis, steps)

    def origins(self, atoms: list[Atom]) -> list[Var]:
        """The inputs that these are forms of. A product, a loop or a look-up makes a new thing."""
        queue = variables(atoms)
        found = dict.fromkeys(queue)
        while queue:
            eqn = self.makers.get(queue.pop())
            if eqn and name_of(eqn) not in MAKES_ACTIVATIONS and not is_look_up(eqn):
                queue += (new := [x for x in variables(eqn.invars) if x not in found])
                found |= dict.fromkeys(new)
        return [x for x in found if x not in self.makers]

    def is_zero(self, atom: Atom) -> bool:
        if isinstance(atom, Literal):
            return not atom.aval.ndim and bool(atom.val == 0)  # type: ignore[attr-defined]
        eqn = self.makers.get(atom)
        is_form = eqn and name_of(eqn) in (*_VIEWS, "broadcast_in_dim")
        return bool(eqn and is_form and self.is_zero(eqn.invars[0]))


def is_split(x: Atom, axis: int) -> bool:
    """Whether an explicit mesh divides that axis, so that no one index of it can be read."""
    return type_of(x).sharding.spec[axis] is not None


def is_look_up(eqn: JaxprEqn, name: str = "gather") -> bool:
    """Whether it comes from `take_rows`, whose derivative is a `scatter-add`."""
    return name_of(eqn) == name and Mark.TAKE_ROWS in scopes_of(eqn)


def familiar_name(eqn: JaxprEqn) -> str:
    return "checkpoint" if name_of(eqn) in ("remat2", "call_hi_primitive") else name_of(eqn)


def scanned_operands(eqn: JaxprEqn) -> list[Atom]:
    """The operands that have an entry for each turn, and so one more axis outside the loop."""
    pairs = zip(eqn.invars, eqn.params["jaxpr"].in_avals)
    return [x for x, inside in pairs if getattr(x.aval, "ndim", 0) > getattr(inside, "ndim", 0)]


def stacked_results(eqn: JaxprEqn) -> list[Var]:
    pairs = zip(eqn.outvars, eqn.params["jaxpr"].out_avals)
    return [x for x, inside in pairs if getattr(x.aval, "ndim", 0) > getattr(inside, "ndim", 0)]


def _is_deep(x: Atom) -> bool:
    """Whether it is a stack of layers. A long scan over tiny entries, as through time, is not."""
    size, length = type_of(x).size, type_of(x).shape[0]
    is_known = isinstance(size, int) and isinstance(length, int)
    return is_known and length > 1 and size > length * max(length, SMALL)


def reads_layers(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether it is a scan through a stack that the program was given."""
    scanned = scanned_operands(eqn) if name_of(eqn) == "scan" else []
    views = [graph.view(x) for x in variables(scanned) if _is_deep(x)]
    return any(x.source not in graph.makers for x in views) and variables(scanned) == scanned


def find_stacks(graph: Graph, grads: Mapping[Var, Atom], value: Atom) -> dict[Var, View]:
    """The parameters whose whole gradient comes out of a loop, layer by layer, after `value`."""
    loops = list[JaxprEqn]()
    for eqn in graph.program.eqns:
        if value in eqn.outvars:
            loops.clear()
        elif name_of(eqn) == "scan" and is_pure(eqn):
            loops += [eqn] * (variables(scanned_operands(eqn)) == scanned_operands(eqn))
    outputs = {x for eqn in loops for x in stacked_results(eqn) if _is_deep(x)}
    views = {k: graph.view(x) for k, x in grads.items() if isinstance(x, Var) and type_of(x).ndim}
    return {
        param: view
        for param, view in views.items()
        if view.source in outputs
        and not is_split(param, layer_axis(view))
        and all(graph.uses[x] == 1 for x in (view.source, *(e.outvars[0] for e, _ in view.steps)))
    }


def layer_axis(gradient: View) -> int:
    """The axis of a gradient that was the first when it left its loop."""
    axis = 0
    for eqn, _ in gradient.steps:
        axis = eqn.params["permutation"].index(axis) if name_of(eqn) == "transpose" else axis
    return axis


def why_whole(graph: Graph) -> dict[Var, str]:
    """For each input that a loop goes through, the likely reason if it is not among the stacks."""
    reasons: dict[Var, str] = {}
    for eqn in graph.program.eqns:
        for loop in (x for x in within(eqn) if name_of(x) == "scan"):
            for x in filter(_is_deep, variables(scanned_operands(loop))):
                origins = graph.origins([x] if loop is eqn else eqn.invars)
                for var in (var for var in origins if type_of(var).size == type_of(x).size):
                    if loop is not eqn:
                        reasons[var] = f"its scan is inside a {familiar_name(eqn)}"
                    elif not is_pure(eqn):
                        reasons[var] = "its block has side effects"
                    elif graph.view(x).source is not var:
                        reasons[var] = "the loss changes it before the scan, not inside the block"
                    else:
                        reasons.setdefault(var, "the loss scans it twice, or uses it outside too")
    return reasons


def find_tables(
    graph: Graph, grads: Mapping[Var, Atom], names: Mapping[Var, str]
) -> dict[Var, list[JaxprEqn]]:
    """For each parameter that is looked up, the scatters whose sum is its gradient."""
    tables, sparse = {}, _from_scatters(graph.program.eqns)
    for var, grad in grads.items():
        terms = _terms(graph, grad)
        if not all(x and _is_by_row(x) for x in terms):
            if isinstance(grad, Var) and grad in sparse:
                raise _not_sparse(names[var], [*filter(None, terms)])
        elif terms or _is_looked_up(graph, var):
            tables[var] = [*filter(None, terms)]
    return tables


def _from_scatters(eqns: list[JaxprEqn]) -> set[Var]:
    """The gradients of what `take_rows` reads, and of whatever that is a form of."""
    found: set[Var] = set()
    for eqn in eqns:
        passes_on = name_of(eqn) not in (*MAKES_ACTIVATIONS, "reduce_sum", "scatter-add")
        if _is_scatter(eqn) or (passes_on and not found.isdisjoint(variables(eqn.invars))):
            found.update(eqn.outvars)
        for body in bodies(eqn):
            inside, pairs = _from_scatters(body.eqns), zip(eqn.outvars, body.outvars)
            found.update(var for var, x in pairs if isinstance(x, Var) and x in inside)
    return found


def _is_looked_up(graph: Graph, var: Var) -> bool:
    return any(
        var in graph.origins(eqn.invars[:1] if is_look_up(eqn) else eqn.invars)
        for eqn in graph.program.eqns
        if any(map(is_look_up, within(eqn)))
    )


def _is_scatter(eqn: JaxprEqn) -> bool:
    return is_look_up(eqn, "scatter-add")


def _is_by_row(eqn: JaxprEqn) -> bool:
    if not _is_scatter(eqn):
        return False
    numbers = eqn.params["dimension_numbers"]
    return numbers.scatter_dims_to_operand_dims == (0,) and not numbers.operand_batching_dims


def _terms(graph: Graph, grad: Atom) -> list[JaxprEqn | None]:
    """The operations whose results add up to `grad`, with None for an input."""
    if graph.is_zero(grad):
        return []
    eqn = graph.makers.get(grad) if isinstance(grad, Var) else None
    if eqn and name_of(eqn) in ("add_any", *PLACING):
        return [term for x in eqn.invars for term in _terms(graph, x)]
    return [eqn, *(_terms(graph, eqn.invars[0]) if eqn and _is_scatter(eqn) else [])]


def _not_sparse(table: str, terms: list[JaxprEqn]) -> ValueError:
    use, fix = "changes it before take_rows", "Change its rows after"
    if any(map(_is_by_row, terms)):
        use, fix = "also uses all of it", "Give that use a parameter of its own"
    for eqn in (x for x in terms if not _is_scatter(x) and any(map(_is_scatter, within(x)))):
        use, fix = f"looks it up inside a {familiar_name(eqn)}", "Call take_rows before that"
    return ValueError(
        f"make_step: the gradient of {table} cannot be a Rows, since the loss {use}. {fix}, or "
        "write table[indices] in place of take_rows, for a dense step."
    )


def as_rows(table: Var, scatters: list[JaxprEqn], values: dict[Var, Array]) -> tuple[Array, ...]:
    """The indices and the values of a table's gradient, from which the caller makes a `Rows`."""
    like = zeros_for(table)
    parts = [] if scatters else [(jnp.zeros(0, int), jnp.zeros((0, *like.shape[1:]), like.dtype))]
    for eqn in scatters:
        indices, grad = (replicated(jnp.asarray(read(values, x)), like) for x in eqn.invars[1:])
        within_row = eqn.params["dimension_numbers"].update_window_dims
        grad = jnp.moveaxis(grad, within_row, range(-len(within_row), 0))
        # Negative ones have been counted from the end already, so these are out of range.
        parts.append(on_every_device(jnp.where(indices < 0, len(like), indices), grad, like))
    return tuple(map(jnp.concatenate, zip(*parts)))


def _inline_if_relevant(eqn: JaxprEqn) -> ClosedJaxpr | None:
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
        self.program = program = flatten(jaxpr, _inline_if_relevant)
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
