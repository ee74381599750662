"""Which parameters a traced loss gives to `scan_layers` and `take_rows`."""

import collections
import warnings
from collections.abc import Iterator, Mapping

from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from optx._compile.jaxprs import has_side_effects, name_of, scopes_of, type_of, variables

# The operation that each function comes down to, however `vmap` or `jit` has wrapped it.
_MARKS = {"scan": "scan_layers", "gather": "take_rows"}
_SMALL = 16  # elements for each layer; such a value, as a norm, costs nothing to keep


def mark_of(eqn: JaxprEqn) -> str | None:
    mark = _MARKS.get(name_of(eqn))
    return mark if mark in scopes_of(eqn)[-1:] else None


def scanned(eqn: JaxprEqn) -> list[int]:
    """The positions of a loop's operands that have an entry for each turn."""
    operands = enumerate(zip(eqn.invars, eqn.params["jaxpr"].in_avals))
    return [i for i, (x, inside) in operands if _rank(x.aval) > _rank(inside)]


def is_small(var: Var, axis: int) -> bool:
    return type_of(var).size <= _SMALL * type_of(var).shape[axis]


def _rank(aval: object) -> int:
    return getattr(aval, "ndim", 0)


class Uses:
    """How a loss uses its parameters, given the operations that its gradient goes through.

    `stacks` has, for each parameter that can step layer by layer, the loop that scans it. `tables`
    has the look-ups of each parameter whose gradient is a `Rows`.
    """

    def __init__(self, eqns: list[JaxprEqn], names: Mapping[Var, str]) -> None:
        self._names = names
        self._makers = {var: eqn for eqn in eqns for var in eqn.outvars}
        self._users = collections.defaultdict[Var, list[JaxprEqn]](list)
        for eqn in eqns:
            for var in variables(eqn.invars):
                self._users[var].append(eqn)
        self.stacks: dict[Var, JaxprEqn] = {}
        self.tables: dict[Var, list[JaxprEqn]] = {}
        for eqn in eqns:
            if mark_of(eqn) == "scan_layers":
                self._add_stack(eqn)
            elif mark_of(eqn) == "take_rows":
                self._add_table(eqn)
            self._check_inside(eqn)

    def _add_stack(self, eqn: JaxprEqn) -> None:
        layers = variables(eqn.invars[i] for i in scanned(eqn))
        own = [var for var in layers if var in self._names]
        changed = [var for x in layers if x not in own for var in self._origins(x)]
        why = "the loss changes it before scan_layers. Do that inside the block, to one layer"
        self._held_whole(changed, why)
        shared = [var for var in own if len(self._users[var]) > 1]
        self._held_whole(shared, "the loss scans it twice, or also uses it outside scan_layers")
        if has_side_effects(eqn):
            self._held_whole(own, "its block has side effects")
        elif eqn.params["length"] > 1:
            self.stacks |= {var: eqn for var in own if var not in shared}

    def _add_table(self, eqn: JaxprEqn) -> None:
        (table,) = variables(eqn.invars[:1])
        numbers = eqn.params["dimension_numbers"]
        is_by_row = numbers.start_index_map == (0,) and not numbers.operand_batching_dims
        for var in self._origins(table):
            users = list(self._users_anywhere(var))
            if not is_by_row or not any(user is eqn for user in users):
                raise self._not_sparse(var, "changes it before take_rows", "Change its rows after")
            for user in (x for x in users if mark_of(x) != "take_rows"):
                use = f"also uses all of it, in a {name_of(user)}"
                raise self._not_sparse(var, use, "Give that use a parameter of its own")
            self.tables[var] = users

    def _users_anywhere(self, var: Var) -> Iterator[JaxprEqn]:
        """The operations that use `var`, however it has been placed on a mesh before."""
        for eqn in self._users[var]:
            is_placing = name_of(eqn) in ("pvary", "reshard", "sharding_constraint")
            yield from self._users_anywhere(eqn.outvars[0]) if is_placing else [eqn]

    def _check_inside(self, eqn: JaxprEqn) -> None:
        """The backward pass cannot stop within another loop, a branch or a checkpoint."""
        where = {"remat2": "checkpoint"}.get(name_of(eqn), mark_of(eqn) or name_of(eqn))
        for inner in _marks_inside(eqn):
            is_stack = mark_of(inner) == "scan_layers"
            shapes = {type_of(inner.invars[i]).shape for i in (scanned(inner) if is_stack else [0])}
            found = [
                var
                for x in variables(eqn.invars)
                for var in self._origins(x)
                if not shapes.isdisjoint([type_of(var).shape, type_of(var).shape[1:]])
            ]
            if is_stack:
                others = [var for var in found if var not in self.stacks]
                self._held_whole(others, f"scan_layers is inside a {where}")
            elif found:
                use = f"calls take_rows on it inside a {where}"
                raise self._not_sparse(found[0], use, "Look the rows up before that")

    def _origins(self, var: Var) -> list[Var]:
        """The parameters that `var` is a form of. A product or a loop makes an activation."""
        found, queue = {var: None}, [var]
        while queue:
            maker = self._makers.get(queue.pop())
            makes_activations = ("dot_general", "conv_general_dilated", "scan")
            if maker is not None and name_of(maker) not in makes_activations and not mark_of(maker):
                queue += [x for x in variables(maker.invars) if x not in found]
                found |= dict.fromkeys(queue)
        return [x for x in found if x in self._names]

    def _held_whole(self, params: list[Var], why: str) -> None:
        large = (var for var in params if type_of(var).ndim and not is_small(var, 0))
        warn_of_whole_gradient([self._names[var] for var in large], why)

    def _not_sparse(self, table: Var, use: str, fix: str) -> ValueError:
        return ValueError(
            f"make_step: the gradient of {self._names[table]} cannot be a Rows, since the loss "
            f"{use}. {fix}, or write table[indices] in place of take_rows, for a dense step."
        )


def _marks_inside(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            if mark_of(inner):
                yield inner
            yield from _marks_inside(inner)


def warn_of_whole_gradient(names: list[str], why: str) -> None:
    if names := list(dict.fromkeys(names)):
        others = f" and {len(names) - 1} more" if names[1:] else ""
        warnings.warn(
            f"make_step holds the whole gradient of {names[0]}{others}, since {why}. The numbers "
            "are the same, but the step takes more memory.",
            stacklevel=2,
        )
