"""The backward pass of a traced loss, taken by hand so that it can stop at some operations.

embed  ->  [scan_layers]  ->  head            the program, cut at each stop
jax.vjp      `Layers`         jax.vjp         how each piece is differentiated
"""

import contextlib
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import ad
from jax.interpreters.partial_eval import dce_jaxpr

from optx._compile.jaxprs import (
    Program,
    evaluate,
    has_side_effects,
    name_of,
    read,
    type_of,
    variables,
)
from optx._compile.training.marks import mark_of, scanned
from optx._config.arguments import Tree
from optx._parts.indexing import layer_at, on_every_device, replicated
from optx._trees.rows import Rows

# For some values of the loss, its derivative by each.
Cotangents: TypeAlias = dict[Var, Array]


def differentiated(program: Program, params: Collection[Var]) -> set[Var]:
    """The floats that lie between `params` and the program's first output, which is the loss."""
    after, before = set(params), set(variables(program.outputs[:1]))
    eqns = [eqn for eqn in program.eqns if name_of(eqn) != "stop_gradient"]
    for eqn in eqns:
        if has_side_effects(eqn) or not after.isdisjoint(variables(eqn.invars)):
            after.update(var for var in eqn.outvars if _is_float(var))
    for eqn in reversed(eqns):
        if has_side_effects(eqn) or not before.isdisjoint(eqn.outvars):
            needed = variables(eqn.invars[i] for i in _needed_for(before, eqn))
            before.update(filter(_is_float, needed))
    return after & before


def _needed_for(results: Collection[Var], eqn: JaxprEqn) -> set[int]:
    """The positions of the operands that those `results` of an operation depend on.

    To differentiate any other, even with a cotangent of zero, could fail or give NaN.
    """
    if has_side_effects(eqn) or not (bodies := [*jaxprs_in_params(eqn.params)]):
        return set(range(len(eqn.invars)))
    operands = [Var(x.aval) for x in eqn.invars]
    info = bodies[0].debug_info.with_unknown_names()
    alone = Jaxpr([], operands, eqn.outvars, [eqn.replace([*operands])], eqn.effects, info)
    _, is_needed = dce_jaxpr(alone, [var in results for var in eqn.outvars])
    return {i for i, needed in enumerate(is_needed) if needed}


def _is_float(var: Var) -> bool:
    is_array = isinstance(var.aval, jax.core.ShapedArray)
    return is_array and jax.dtypes.issubdtype(type_of(var).dtype, jnp.inexact)


class Visitor(Protocol):
    """Takes each layer's gradients during one backward pass, and carries what it makes of them."""

    start: Tree

    def params(self, held: Tree) -> Mapping[Var, Array]:
        """The stacks that it is overwriting, which are to be read from there."""

    def visit(self, held: Tree, index: Array, grads: Cotangents, after: Tree) -> tuple[Tree, Tree]:
        """The new `held`, and `after`, which must have been computed before anything is written."""


class Layers:
    """One call of `scan_layers`, run forwards."""

    def __init__(
        self, eqn: JaxprEqn, values: dict[Var, Array], active: set[Var], stacks: Collection[Var]
    ) -> None:
        body, self._eqn = eqn.params["jaxpr"], eqn
        self._body, self._operands = jaxpr_as_fun(body), [read(values, x) for x in eqn.invars]
        self._scanned, self._unroll = scanned(eqn), eqn.params["unroll"]
        count = sum(type_of(x).ndim == y.ndim for x, y in zip(eqn.outvars, body.out_avals))
        self._carried = range(self._scanned[0] - count, self._scanned[0])
        self._stacks = {
            i: x for i in self._scanned for x in variables([eqn.invars[i]]) if x in stacks
        }
        self._active = [i for i, x in enumerate(eqn.invars) if isinstance(x, Var) and x in active]

        def forward(carry: list[Array], index: Array) -> tuple[list[Array], Tree]:
            results = self._body(*self._inputs_at(index, carry, {}))
            return results[:count], (carry, results[count:])

        self._indices = jnp.arange(eqn.params["length"], dtype=jnp.int32)
        first, reverse = [self._operands[i] for i in self._carried], eqn.params["reverse"]
        last, (self._carries, outputs) = lax.scan(
            forward, first, self._indices, None, reverse, self._unroll
        )
        values.update(zip(eqn.outvars, [*last, *outputs]))

    def _inputs_at(
        self, index: Array, carry: list[Array], held: Mapping[Var, Array]
    ) -> list[Array]:
        current = {i: held[var] for i, var in self._stacks.items() if var in held}
        stacks = (current.get(i, self._operands[i]) for i in self._scanned)
        layer = (layer_at(x, index)[0] for x in stacks)
        return [*self._operands[: self._carried.start], *carry, *layer]

    def _varies(self, result: Var) -> bool:
        """Whether it has a derivative by the parameters."""
        return _is_float(result) and not _needed_for([result], self._eqn).isdisjoint(self._active)

    def backward(self, given: Cotangents, visitor: Visitor) -> tuple[Cotangents, Tree]:
        """The cotangents of the operands, other than the stacks, and what `visitor` holds."""
        eqn, first = self._eqn, self._carried.start
        needed = _needed_for(given, eqn)
        carried = [i for i in self._carried if i in needed and self._varies(eqn.outvars[i - first])]
        shared = [i for i in self._active if i < first]
        by_layer = [i for i in self._active if i in self._scanned and i not in self._stacks]
        outputs = [j for j, x in enumerate(eqn.outvars) if j >= len(self._carried) and x in given]
        wanted = [*carried, *shared, *by_layer, *self._stacks]

        def one_layer(state: Tree, entries: Tree) -> tuple[Tree, list[Array]]:
            (flowing, sums, held), (index, carry, from_outputs) = state, entries
            operands = self._inputs_at(index, carry, visitor.params(held))

            def block(chosen: dict[int, Array]) -> tuple[list[Array], list[Array]]:
                results = self._body(*(chosen.get(i, x) for i, x in enumerate(operands)))
                return [results[i - first] for i in carried], [results[j] for j in outputs]

            _, pull_back = jax.vjp(block, {i: operands[i] for i in wanted})
            (grads,) = pull_back((flowing, from_outputs))
            own = {var: grads.pop(i)[None] for i, var in self._stacks.items()}
            held, grads = visitor.visit(held, index, own, grads)
            sums = [total + grads[i] for total, i in zip(sums, shared)]
            return ([grads[i] for i in carried], sums, held), [grads[i] for i in by_layer]

        last = [grad_in(given, eqn.outvars[i - first]) for i in carried]
        start = last, [jnp.zeros_like(self._operands[i]) for i in shared], visitor.start
        entries = self._indices, self._carries, [given[eqn.outvars[j]] for j in outputs]
        (flowing, sums, held), stacked = lax.scan(
            one_layer, start, entries, None, not eqn.params["reverse"], self._unroll
        )
        cotangents: Cotangents = {}
        for i, grad in zip(wanted, [*flowing, *sums, *stacked]):
            if i in self._active:
                _add(cotangents, dict.fromkeys(variables([eqn.invars[i]]), grad))
        return cotangents, held


def on_mesh_of(var: Var) -> AbstractContextManager[object]:
    mesh = type_of(var).sharding.mesh
    return contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh)


def zeros_for(var: Var) -> Array:
    with on_mesh_of(var):
        return ad.zeros_like_aval(var.aval)


def as_rows(
    table: Var,
    lookups: list[JaxprEqn],
    value_of: Callable[[Var], Array],
    grad_of: Callable[[Var], Array],
) -> Rows:
    """A table's gradient, from the indices of its look-ups and the cotangents of their results."""
    parts, like = [], zeros_for(table)
    for eqn in lookups:
        indices = replicated(value_of(variables(eqn.invars)[1]), like)
        grad = replicated(grad_of(eqn.outvars[0]), like)
        within_row = eqn.params["dimension_numbers"].offset_dims
        grad = jnp.moveaxis(grad, within_row, range(-len(within_row), 0))
        # Negative ones have been counted from the end already, so these are out of range.
        parts.append(on_every_device(jnp.where(indices < 0, len(like), indices), grad, like))
    return Rows(*map(jnp.concatenate, zip(*parts)))


class Tape:
    """Runs a loss forwards, and adds all that its outputs and its `stops` need to `values`."""

    def __init__(
        self,
        program: Program,
        values: dict[Var, Array],
        active: set[Var],
        stops: list[JaxprEqn],
        stacks: Collection[Var],
    ) -> None:
        self._values, self._active = values, active
        (self._loss,) = program.outputs[:1]
        self._pieces: list[Callable[[Cotangents], Cotangents] | tuple[JaxprEqn, Layers]] = []
        self._last_use = {x: i for i, eqn in enumerate(program.eqns) for x in variables(eqn.invars)}
        self._last_use |= dict.fromkeys(variables(program.outputs), len(program.eqns))
        start, stop_at = 0, {eqn.outvars[0] for eqn in stops}
        for i, eqn in enumerate(program.eqns):
            if not stop_at.isdisjoint(eqn.outvars):
                self._run(program.eqns[start:i], i)
                if mark_of(eqn) == "scan_layers":
                    self._pieces.append((eqn, Layers(eqn, values, active, stacks)))
                else:
                    evaluate([eqn], values)
                start = i + 1
        self._run(program.eqns[start:], len(program.eqns))

    def _run(self, eqns: list[JaxprEqn], end: int) -> None:
        used = dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars))
        inputs = [var for var in used if var in self._values and var in self._active]
        made = [var for eqn in eqns for var in eqn.outvars if self._last_use.get(var, -1) >= end]
        outputs = [var for var in made if var in self._active]

        def piece(arrays: list[Array]) -> tuple[list[Array], list[Array]]:
            values = self._values | dict(zip(inputs, arrays))
            evaluate(eqns, values)
            return [values[var] for var in outputs], [values[var] for var in made]

        _, pull_back, results = jax.vjp(piece, [self._values[var] for var in inputs], has_aux=True)
        self._values.update(zip(made, results))

        def backward(given: Cotangents) -> Cotangents:
            return dict(zip(inputs, *pull_back([grad_in(given, var) for var in outputs])))

        self._pieces.append(backward)

    def backward(self, through: Callable[[JaxprEqn, Layers, Cotangents], Cotangents]) -> Cotangents:
        """Every cotangent at the edge of a piece. `through` takes the pass through a stack."""
        cotangents = {var: jnp.ones_like(self._values[var]) for var in variables([self._loss])}
        for piece in reversed(self._pieces):
            _add(
                cotangents,
                piece(cotangents) if callable(piece) else through(*piece, dict(cotangents)),
            )
        return cotangents


def grad_in(cotangents: Cotangents, var: Var) -> Array:
    return cotangents[var] if var in cotangents else zeros_for(var)


def _add(totals: Cotangents, more: Cotangents) -> None:
    totals.update({var: totals[var] + x if var in totals else x for var, x in more.items()})
