"""The gradient of a table that the loss reads with `take_rows`, before JAX makes it dense."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from optx._compile.jaxprs import Atom, name_of, read, type_of, zeros_for
from optx._compile.training.graph import PLACING, Graph, familiar_name, is_look_up, within
from optx._parts.indexing import on_every_device, replicated
from optx._trees.rows import Rows


def find_tables(
    graph: Graph, grads: Mapping[Var, Atom], names: Mapping[Var, str]
) -> dict[Var, list[JaxprEqn]]:
    """For each parameter that is looked up, the scatters whose sum is its gradient."""
    every = [(outer, eqn) for outer in graph.program.eqns for eqn in within(outer)]
    differentiated = {type_of(x.invars[0]).shape for _, x in every if _is_scatter(x)}
    tables = {}
    for outer, eqn in (pair for pair in every if is_look_up(pair[1]) or _is_scatter(pair[1])):
        shape = type_of(eqn.invars[0]).shape
        for var in graph.origins(eqn.invars[:1] if eqn is outer else outer.invars):
            fits = eqn is outer or shape in (type_of(var).shape, type_of(var).shape[1:])
            if var in grads and fits:
                terms = _terms(graph, grads[var])
                if all(x and _is_by_row(x) for x in terms):
                    tables[var] = [*filter(None, terms)]
                elif shape in differentiated:
                    raise _not_sparse(names[var], [*filter(None, terms)])
    return tables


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


def as_rows(table: Var, scatters: list[JaxprEqn], values: dict[Var, Array]) -> Rows:
    like = zeros_for(table)
    parts = [] if scatters else [(jnp.zeros(0, int), jnp.zeros((0, *like.shape[1:]), like.dtype))]
    for eqn in scatters:
        indices, grad = (replicated(jnp.asarray(read(values, x)), like) for x in eqn.invars[1:])
        within_row = eqn.params["dimension_numbers"].update_window_dims
        grad = jnp.moveaxis(grad, within_row, range(-len(within_row), 0))
        # Negative ones have been counted from the end already, so these are out of range.
        parts.append(on_every_device(jnp.where(indices < 0, len(like), indices), grad, like))
    return Rows(*map(jnp.concatenate, zip(*parts)))
