"""The gradient of a table that the loss reads with `take_rows`, before JAX makes it dense."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from optx._arrays.indexing import on_every_device, replicated
from optx._compile.jaxprs import Atom, bodies, name_of, read, variables, within, zeros_for
from optx._compile.training.graph import (
    MAKES_ACTIVATIONS,
    PLACING,
    Graph,
    familiar_name,
    is_look_up,
)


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
