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

# Primitives that only move an array between devices, or sum its copies on them.
_PLACING = ("copy", "psum_invariant", "pvary", "reshard", "sharding_constraint")
_VIEWS = (*_PLACING, "convert_element_type", "transpose")
# Primitives whose result is something new, and not another form of a parameter.
_MAKES_ACTIVATIONS = ("conv_general_dilated", "dot_general", "scan")
# A value with at most this many elements for each layer, such as a norm, costs nothing to keep.
SMALL = 16


class View(NamedTuple):
    """An array that is `source` after nothing but casts, transposes and moves between devices."""

    source: Var
    axis: int  # the axis of the source that becomes the array's first
    steps: list[tuple[JaxprEqn, int]]  # the operations, each with where that axis is in its result

    def layer(self, source: Array, index: Array) -> Array:
        """One layer of the array, for which only that layer of `source` is cast or transposed."""
        x = layer_at(source, index, self.axis)
        for eqn, axis in self.steps:
            (x,) = bind_on_part(eqn, [x], axis, index[None])
        return x[0]


class Graph:
    """A program, with the operation that makes each value and the number of its uses."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.makers = {var: eqn for eqn in program.eqns for var in eqn.outvars}
        operands = (x for eqn in program.eqns for x in eqn.invars)
        self.uses = collections.Counter(variables([*operands, *program.outputs]))

    def view(self, var: Var) -> View:
        """Follows `var` back through casts, transposes and moves, as far as it can."""
        axis, steps = 0, list[tuple[JaxprEqn, int]]()
        while (eqn := self.makers.get(var)) and name_of(eqn) in _VIEWS:
            if not isinstance(eqn.invars[0], Var) or eqn.invars[1:]:
                break
            if name_of(eqn) == "reshard" and _is_split(eqn.invars[0], axis):
                break
            steps.insert(0, (eqn, axis))
            var = eqn.invars[0]
            axis = eqn.params["permutation"][axis] if name_of(eqn) == "transpose" else axis
        return View(var, axis, steps)

    def origins(self, atoms: list[Atom]) -> list[Var]:
        """The inputs that `atoms` are computed from, not going past a product, loop or look-up."""
        queue = variables(atoms)
        found = dict.fromkeys(queue)
        while queue:
            eqn = self.makers.get(queue.pop())
            if eqn and name_of(eqn) not in _MAKES_ACTIVATIONS and not _is_look_up(eqn):
                queue += (new := [x for x in variables(eqn.invars) if x not in found])
                found |= dict.fromkeys(new)
        return [x for x in found if x not in self.makers]

    def is_zero(self, atom: Atom) -> bool:
        """Whether a value is a constant zero, as the gradient of an unused parameter is."""
        if isinstance(atom, Literal):
            return not atom.aval.ndim and bool(atom.val == 0)  # type: ignore[attr-defined]
        eqn = self.makers.get(atom)
        is_form = eqn and name_of(eqn) in (*_VIEWS, "broadcast_in_dim")
        return bool(eqn and is_form and self.is_zero(eqn.invars[0]))


def _is_split(x: Atom, axis: int) -> bool:
    """Whether an explicit mesh divides that axis, so that no one index of it can be read."""
    return type_of(x).sharding.spec[axis] is not None


def _is_look_up(eqn: JaxprEqn, name: str = "gather") -> bool:
    """Whether it comes from `take_rows`, whose derivative is a `scatter-add`."""
    return name_of(eqn) == name and Mark.TAKE_ROWS in scopes_of(eqn)


def _familiar_name(eqn: JaxprEqn) -> str:
    """The name by which a user would know an operation, for a message."""
    return "checkpoint" if name_of(eqn) in ("remat2", "call_hi_primitive") else name_of(eqn)


def scanned_operands(eqn: JaxprEqn) -> list[Atom]:
    """A scan's operands that have an entry for each turn, and so one more axis outside it."""
    pairs = zip(eqn.invars, eqn.params["jaxpr"].in_avals)
    return [x for x, inside in pairs if getattr(x.aval, "ndim", 0) > getattr(inside, "ndim", 0)]


def stacked_results(eqn: JaxprEqn) -> list[Var]:
    """A scan's results that have an entry for each turn."""
    pairs = zip(eqn.outvars, eqn.params["jaxpr"].out_avals)
    return [x for x, inside in pairs if getattr(x.aval, "ndim", 0) > getattr(inside, "ndim", 0)]


def _is_deep(x: Atom) -> bool:
    """Whether a scanned array looks like a stack of layers.

    A long scan over tiny entries, such as one through time, does not count.
    """
    size, length = type_of(x).size, type_of(x).shape[0]
    is_known = isinstance(size, int) and isinstance(length, int)
    return is_known and length > 1 and size > length * max(length, SMALL)


def _is_plain_scan(eqn: JaxprEqn) -> bool:
    """Whether it is a scan that `run_loop` can run again, since it scans no literal."""
    return name_of(eqn) == "scan" and all(isinstance(x, Var) for x in scanned_operands(eqn))


def reads_layers(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a scan through a stack that is an input of the program."""
    stacks = filter(_is_deep, variables(scanned_operands(eqn))) if _is_plain_scan(eqn) else ()
    return any(graph.view(x).source not in graph.makers for x in stacks)


def _find_stacks(graph: Graph, grads: Mapping[Var, Atom], value: Atom) -> dict[Var, View]:
    """Finds the parameters whose whole gradient is the stacked result of one loop.

    The loop must come after the loss, `value`, since the step may need that. Nothing else may use
    the gradient, since it will never exist in full.
    """
    loops = list[JaxprEqn]()
    for eqn in graph.program.eqns:
        if value in eqn.outvars:
            loops.clear()
        elif _is_plain_scan(eqn) and is_pure(eqn):
            loops.append(eqn)
    outputs = {x for eqn in loops for x in stacked_results(eqn) if _is_deep(x)}
    views = {k: graph.view(x) for k, x in grads.items() if isinstance(x, Var) and type_of(x).ndim}
    return {
        param: view
        for param, view in views.items()
        if view.source in outputs
        and not _is_split(param, layer_axis(view))
        and all(graph.uses[x] == 1 for x in (view.source, *(e.outvars[0] for e, _ in view.steps)))
    }


def layer_axis(gradient: View) -> int:
    """The axis of a gradient that was the first when it left its loop."""
    axis = 0
    for eqn, _ in gradient.steps:
        axis = eqn.params["permutation"].index(axis) if name_of(eqn) == "transpose" else axis
    return axis


def why_whole(graph: Graph) -> dict[Var, str]:
    """For each input that a loop goes through, the likeliest reason for it not to be a stack.

    This is only for warnings. It gives a reason for the real stacks too, which the caller ignores.
    """
    reasons: dict[Var, str] = {}
    for eqn in graph.program.eqns:
        for loop in (x for x in within(eqn) if name_of(x) == "scan"):
            for x in filter(_is_deep, variables(scanned_operands(loop))):
                origins = graph.origins([x] if loop is eqn else eqn.invars)
                for var in (var for var in origins if type_of(var).size == type_of(x).size):
                    if loop is not eqn:
                        reasons[var] = f"its scan is inside a {_familiar_name(eqn)}"
                    elif not is_pure(eqn):
                        reasons[var] = "its block has side effects"
                    elif graph.view(x).source is not var:
                        reasons[var] = "the loss changes it before the scan, not inside the block"
                    else:
                        reasons.setdefault(var, "the loss scans it twice, or uses it outside too")
    return reasons


def _find_tables(
    graph: Graph, grads: Mapping[Var, Atom], names: Mapping[Var, str]
) -> dict[Var, list[JaxprEqn]]:
    """For each parameter that `take_rows` reads, the scatters whose sum is its gradient.

    It raises an error if the gradient has any other term, since it could not then be a `Rows`.
    """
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
    """The values that come from a scatter of `take_rows`, and so are gradients of a table."""
    found: set[Var] = set()
    for eqn in eqns:
        passes_on = name_of(eqn) not in (*_MAKES_ACTIVATIONS, "reduce_sum", "scatter-add")
        if _is_scatter(eqn) or (passes_on and not found.isdisjoint(variables(eqn.invars))):
            found.update(eqn.outvars)
        for body in bodies(eqn):
            inside, pairs = _from_scatters(body.eqns), zip(eqn.outvars, body.outvars)
            found.update(var for var, x in pairs if isinstance(x, Var) and x in inside)
    return found


def _is_looked_up(graph: Graph, var: Var) -> bool:
    """Whether `take_rows` reads this parameter, even if its gradient is zero."""
    return any(
        var in graph.origins(eqn.invars[:1] if _is_look_up(eqn) else eqn.invars)
        for eqn in graph.program.eqns
        if any(map(_is_look_up, within(eqn)))
    )


def _is_scatter(eqn: JaxprEqn) -> bool:
    return _is_look_up(eqn, "scatter-add")


def _is_by_row(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a scatter of `take_rows` that adds whole rows along the first axis."""
    if not _is_scatter(eqn):
        return False
    numbers = eqn.params["dimension_numbers"]
    return numbers.scatter_dims_to_operand_dims == (0,) and not numbers.operand_batching_dims


def _terms(graph: Graph, grad: Atom) -> list[JaxprEqn | None]:
    """The operations whose results add up to `grad`, with None for an input."""
    if graph.is_zero(grad):
        return []
    eqn = graph.makers.get(grad) if isinstance(grad, Var) else None
    if eqn and name_of(eqn) in ("add_any", *_PLACING):
        return [term for x in eqn.invars for term in _terms(graph, x)]
    return [eqn, *(_terms(graph, eqn.invars[0]) if eqn and _is_scatter(eqn) else [])]


def _not_sparse(table: str, terms: list[JaxprEqn]) -> ValueError:
    """The error for a table whose gradient has these `terms`, with the likeliest fix."""
    use, fix = "changes it before take_rows", "Change its rows after"
    if any(map(_is_by_row, terms)):
        use, fix = "also uses all of it", "Give that use a parameter of its own"
    for eqn in (x for x in terms if not _is_scatter(x) and any(map(_is_scatter, within(x)))):
        use, fix = f"looks it up inside a {_familiar_name(eqn)}", "Call take_rows before that"
    return ValueError(
        f"make_step: the gradient of {table} cannot be a Rows, since the loss {use}. {fix}, or "
        "write table[indices] in place of take_rows, for a dense step."
    )


def _as_rows(table: Var, scatters: list[JaxprEqn], values: dict[Var, Array]) -> tuple[Array, ...]:
    """The indices and the values of a table's gradient, from which the caller makes a `Rows`."""
    like = zeros_for(table)
    parts = [] if scatters else [(jnp.zeros(0, int), jnp.zeros((0, *like.shape[1:]), like.dtype))]
    for eqn in scatters:
        indices, grad = (replicated(jnp.asarray(read(values, x)), like) for x in eqn.invars[1:])
        within_row = eqn.params["dimension_numbers"].update_window_dims
        grad = jnp.moveaxis(grad, within_row, range(-len(within_row), 0))
        # JAX has already counted negative indices from the end. Any that are still negative are out
        # of range, and must stay so, or `Rows` would count them from the end again.
        parts.append(on_every_device(jnp.where(indices < 0, len(like), indices), grad, like))
    return tuple(map(jnp.concatenate, zip(*parts)))


def _inline_if_relevant(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """Inlines only the `jit` calls that hide a loop or a look-up."""
    matters = (name_of(x) == "scan" or _is_look_up(x) or _is_scatter(x) for x in within(eqn))
    return called(eqn) if any(matters) else None


class Gradient:
    """A traced gradient, cut short at the *pieces* from which the optimizer's step can start.

    A stack's piece is the result of its backward loop. A table's pieces are the indices and rows of
    its scatters. Any other gradient is its own piece, and so is the loss.

    The last inputs of `jaxpr` are the parameters, which `names` names. Its outputs are their
    gradients, the loss, and then any `others`. This object holds none of the arguments, so a
    program that refers to it keeps no trace alive.
    """

    def __init__(self, jaxpr: ClosedJaxpr, names: Sequence[str]) -> None:
        self.program = program = flatten(jaxpr, _inline_if_relevant)
        self.graph = graph = Graph(program)
        self.names = dict(zip(program.inputs[len(program.inputs) - len(names) :], names))
        self.grads = dict(zip(self.names, program.outputs))
        self.value, *self.others = program.outputs[len(names) :]
        self.tables = _find_tables(graph, self.grads, self.names)
        self.stacks = _find_stacks(graph, self.grads, self.value)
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
        """Computes the pieces and the other outputs, and returns every value on the way.

        `step` runs the operations. A caller passes its own to run some of them in another way.
        """
        values = self.program.constants | dict(zip(self.program.inputs, args))
        step(needed_for(self.program.eqns, values, [*self.pieces, *self.others], True), values)
        return values

    def assemble(self, pieces: Sequence[Array]) -> tuple[list[Tree], Array]:
        """Builds the gradients and the loss from the pieces. A table's is `(indices, rows)`."""
        values = self.program.constants | dict(zip(self.pieces, pieces))
        dense = [x for var, x in self.grads.items() if var not in self.tables]
        value, *arrays = compute(self.program.eqns, values, [self.value, *dense])
        rows = {var: _as_rows(var, eqns, values) for var, eqns in self.tables.items()}
        return [rows[var] if var in rows else arrays.pop(0) for var in self.grads], value
