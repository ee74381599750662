"""The loops that JAX made for a gradient, and the stacks of layers that they go through."""

import collections
import warnings
from collections.abc import Mapping
from typing import Protocol

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from optx._compile.jaxprs import Atom, is_pure, name_of, read, type_of, variables, within
from optx._compile.training.graph import Graph, View, familiar_name, is_split
from optx._config.arguments import Tree

SMALL = 16  # elements for each layer; such a value, as a norm, costs nothing to keep


class Visitor(Protocol):
    """Takes each layer's gradients in place of the stacks, and carries what it makes of them."""

    start: Tree
    takes: Mapping[Var, Var]

    def overwritten(self, held: Tree, view: View) -> Array | None:
        """The source of `view`, if the visitor writes to it, so that it is to be read there."""

    def visit(
        self, held: Tree, index: Array, grads: dict[Var, Array], after: Tree
    ) -> tuple[Tree, Tree]:
        """The new `held`, and `after`, which must have been computed before anything is written."""


def run_loop(
    graph: Graph, eqn: JaxprEqn, values: dict[Var, Array], visitor: Visitor | None = None
) -> tuple[dict[Var, Array], Tree]:
    """A scan's results, and what `visitor` holds. It casts or transposes only a layer at a time."""
    body, views = eqn.params["jaxpr"], [*map(graph.view, variables(_scanned(eqn)))]
    end, count = len(eqn.invars) - len(views), len(eqn.outvars) - len(_stacked(eqn))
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


def _scanned(eqn: JaxprEqn) -> list[Atom]:
    """The operands that have an entry for each turn, and so one more axis outside the loop."""
    pairs = zip(eqn.invars, eqn.params["jaxpr"].in_avals)
    return [x for x, inside in pairs if getattr(x.aval, "ndim", 0) > getattr(inside, "ndim", 0)]


def _stacked(eqn: JaxprEqn) -> list[Var]:
    pairs = zip(eqn.outvars, eqn.params["jaxpr"].out_avals)
    return [x for x, inside in pairs if getattr(x.aval, "ndim", 0) > getattr(inside, "ndim", 0)]


def _is_deep(x: Atom) -> bool:
    """Whether it is a stack of layers. A long scan over tiny entries, as through time, is not."""
    size, length = type_of(x).size, type_of(x).shape[0]
    is_known = isinstance(size, int) and isinstance(length, int)
    return is_known and length > 1 and size > length * max(length, SMALL)


def reads_layers(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether it is a scan through a stack that the program was given."""
    scanned = _scanned(eqn) if name_of(eqn) == "scan" else []
    views = [graph.view(x) for x in variables(scanned) if _is_deep(x)]
    return any(x.source not in graph.makers for x in views) and variables(scanned) == scanned


def find_stacks(graph: Graph, grads: Mapping[Var, Atom], value: Atom) -> dict[Var, View]:
    """The parameters whose whole gradient comes out of a loop, layer by layer, after `value`."""
    loops = list[JaxprEqn]()
    for eqn in graph.program.eqns:
        if value in eqn.outvars:
            loops.clear()
        elif name_of(eqn) == "scan" and is_pure(eqn):
            loops += [eqn] * (variables(_scanned(eqn)) == _scanned(eqn))
    outputs = {x for eqn in loops for x in _stacked(eqn) if _is_deep(x)}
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
            for x in filter(_is_deep, variables(_scanned(loop))):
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


def warn_of_whole_gradients(reasons: Mapping[str, str]) -> None:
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
