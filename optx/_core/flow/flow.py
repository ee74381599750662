"""The parameters and their pending updates, on their way through the links.

A link maps a flow and its record to new ones, and need not know what is around it:

    def _run(self, flow, state):
        flow = flow.finished()                              # no later link changes the updates
        best = flow.when(is_due, flow.new_params, state.best)
        return flow, state._replace(best=best)

Under a guard, the core holds back all that the link returns on a skipped step, and `when` does not
fire. Under `accumulate`, the link runs only on the calls that take a step.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from optx._core.backend.base import Norm, branch, hold, select
from optx._core.backend.dispatch import cond
from optx._core.backend.sharding import cast_like, is_explicit, shard_like
from optx._core.config.arguments import AxisName, Tree, is_traced
from optx._core.norm import norm_of
from optx._core.numerics.arithmetic import difference, no_update, zero_unless
from optx._core.numerics.dtypes import is_narrow, largest, widen
from optx._core.program.jaxprs import is_staging
from optx._core.storage.arrays import narrowed
from optx._core.tree.layout import Layout
from optx._core.tree.leaves import Leaves, combine, is_array, map_leaves, mask_leaves, present
from optx._core.tree.paths import show
from optx._core.tree.rows import Rows

T = TypeVar("T")

REINITIALISE = (
    "Use the state that init returned for this transformation and these parameters; "
    "after changing either, optx.carry_over moves what still fits."
)


@jax.jit
def add(param: Array, update: Array) -> Array:
    return shard_like(widen(param) + widen(update), param)


_COLUMNS = ("params", "updates", "results")


def params_needed(link: str) -> ValueError:
    return ValueError(
        f"{link} needs the parameters: call update(grads, state, params), "
        "or step(grads, params, state)."
    )


class FrozenPart(NamedTuple):
    link: object  # the `freeze` that asks for it
    leaf: int
    mask: Array


@dataclasses.dataclass(frozen=True)
class Flow:
    """A link widens what it reads and leaves its results wide; they are rounded on the way out."""

    layout: Layout
    params: Leaves  # as they were before this step
    updates: Leaves
    # What the caller gets if no later link changes the updates: new parameters if `applies`, else
    # updates. It is None where the update says all. Changing the updates clears it.
    results: Leaves
    extra: Mapping[str, Any]  # the caller's extra keywords
    applies: bool  # whether the caller takes new parameters, as `step` does
    # Gives the norm of some of `updates` without reading them, where that can be done.
    known_norm: Callable[[list[bool], AxisName], Norm] | None = None
    gate: Array | None = None  # inside a guard, whether this step counts; for the core alone
    # Where a call can be empty, or skipped while it closes a window: whether its gradients count.
    has_data: Array | None = None
    has_value: Array | None = None  # the same for `value=`, which passes through a window as it is
    # One for each `project` so far. Each takes parameters to its set, and gives None for others.
    projections: tuple[Callable[[Leaves], Leaves], ...] = ()
    may_branch: bool = True  # a branch needs all its inputs in memory at once
    is_routed: bool = False  # whether labels chose these leaves, so that each must have state
    # By position, the gradients that came as `Rows`, and for each a mask of the rows that it names.
    rows: dict[int, Rows] = dataclasses.field(default_factory=dict)
    active: dict[int, Array] = dataclasses.field(default_factory=dict)
    frozen: tuple[FrozenPart, ...] = ()  # whose updates are zero
    # The leaves whose step will be cut along their first axis, as `program/parts.py` tells.
    in_parts: frozenset[int] = frozenset()

    @property
    def has_params(self) -> bool:
        return self.layout.noun == "parameters"

    @property
    def is_guarded(self) -> bool:
        """Whether a guard promises that finite gradients leave all state finite."""
        return self.gate is not None

    def replace(self, **changes: Any) -> "Flow":
        if "updates" in changes or "params" in changes:
            changes.setdefault("results", [None] * len(self.results))
        if "updates" in changes:
            changes.setdefault("known_norm", None)
        return dataclasses.replace(self, **changes)

    def restricted(self, keep: list[bool]) -> "Flow":
        """This flow with only some of its leaves."""
        columns = {name: mask_leaves(getattr(self, name), keep) for name in _COLUMNS}
        return self.replace(**columns, known_norm=self.known_norm)

    def joined(self, part: "Flow", own: list[bool]) -> "Flow":
        """This flow with some of its leaves taken from `part`."""

        def column(name: str) -> Leaves:
            rows = zip(own, getattr(part, name), getattr(self, name))
            return [new if is_own else old for is_own, new, old in rows]

        columns = {name: column(name) for name in _COLUMNS}
        projections = tuple(dict.fromkeys(self.projections + part.projections))
        return self.replace(**columns, projections=projections).with_frozen(part.frozen)

    def scalar(self, link: str, keyword: str) -> Any:
        """The real number or flag that the caller passed as `keyword`, or None."""
        value = self.extra.get(keyword)
        is_number = is_array(value) or isinstance(value, int | float)
        if value is None or (is_number and not jnp.shape(value) and not jnp.iscomplexobj(value)):
            return value
        got = f"{value.dtype}{list(value.shape)}" if is_array(value) else repr(value)
        raise TypeError(f"{link}: {keyword}= must be a real scalar, got {got}.")

    # Parts of leaves

    def freezing(self, parts: Iterable[FrozenPart]) -> "Flow":
        """This flow, in which no link moves these parts any more."""
        flow = self.with_frozen(parts)
        return flow.keeping_frozen() if len(flow.frozen) > len(self.frozen) else self

    def with_frozen(self, parts: Iterable[FrozenPart]) -> "Flow":
        """The same, for parts whose updates are zero already."""

        def is_new(part: FrozenPart) -> bool:
            return not any(x.link is part.link and x.leaf == part.leaf for x in self.frozen)

        return self.replace(frozen=(*self.frozen, *filter(is_new, parts)))

    def keeping_frozen(self) -> "Flow":
        """This flow without what a link may have done to the frozen parts."""
        if not self.frozen:
            return self
        results = list(self.results)
        for _, i, mask in self.frozen:
            if results[i] is not None:
                idle = self.params[i] if self.applies else no_update(results[i])
                results[i] = jnp.where(mask, idle, results[i])
        return self.replace(updates=self.zero_frozen(self.updates), results=results)

    def zero_frozen(self, leaves: Leaves) -> Leaves:
        leaves = list(leaves)
        for _, i, mask in self.frozen:
            leaves[i] = None if leaves[i] is None else zero_unless(~mask, leaves[i])
        return leaves

    def stepping(self, index: int, *, rows: bool = True) -> Array | None:
        """If only a part of a leaf takes this step, a mask of it with as many axes as the leaf.

        Without `rows`, that is all that is not frozen, whichever rows a `Rows` names.
        """
        masks = [~mask for _, i, mask in self.frozen if i == index]
        masks += [self.active[index]] if rows and index in self.active else []
        if not masks:
            return None
        return functools.reduce(
            jnp.logical_and, masks, jnp.ones((1,) * self.updates[index].ndim, bool)
        )

    # Norms

    def norm(self, axis_name: AxisName = None) -> Norm:
        if self.known_norm is None:
            return norm_of(self.updates, axis_name, in_parts=self.in_parts)
        return self.known_norm(present(self.updates), axis_name)

    def measured(self, keep: list[bool], axis_name: AxisName = None) -> tuple["Flow", Norm]:
        """The norm of some of the updates, and this flow, which gives it to any link that asks."""
        norm = self.restricted(keep).norm(axis_name)

        def known_norm(wanted: list[bool], axis: AxisName) -> Norm:
            return (
                norm if (wanted, axis) == (keep, axis_name) else self.restricted(wanted).norm(axis)
            )

        return self.replace(known_norm=known_norm), norm

    def scaled(self, scale: Callable[[Array], Array]) -> "Flow":
        """Multiplies every update by one number, which is what `scale` does to an array.

        A later norm is then scaled too. Measuring it afresh would write the products out.
        """

        def known_norm(keep: list[bool], axis_name: AxisName) -> Norm:
            norm = self.restricted(keep).norm(axis_name)
            return Norm(scale(norm.scaled), norm.rescale)

        return self.replace(updates=map_leaves(scale, self.updates), known_norm=known_norm)

    # Parameters

    def require_params(self, link: str) -> None:
        if not self.has_params:
            raise params_needed(link)

    def finished(self) -> "Flow":
        """This flow with all its results. Under a guard, none takes a parameter out of range."""
        updates = mask_leaves(self.updates, (x is None for x in self.results))
        if self.applies:
            finish = _add_in_range if self.is_guarded else _add_rounded
            results = map_leaves(finish, self.params, updates)
        elif self.is_guarded:
            results = combine(updates, map_leaves(_update_in_range, self.params, updates))
        else:
            results = updates
        if self.projections and not self.applies and any(present(results)):
            new = map_leaves(_add_as_caller, self.params, combine(results, self.results))
            allowed = self.projected(combine(self.params, new))
            results = combine(results, map_leaves(_nudged, results, new, allowed))
        return self.replace(results=combine(self.results, results)).holding(self)

    def projected(self, params: Leaves) -> Leaves:
        """`params`, taken back into the set of every `project` so far."""
        for project in self.projections:
            allowed = map_leaves(cast_like, project(self.zero_frozen(params)), params)
            for _, i, mask in self.frozen:
                allowed[i] = None if allowed[i] is None else jnp.where(mask, params[i], allowed[i])
            params = combine(params, allowed)
        return params

    def new_params(self) -> Leaves:
        """The new parameters as the user will hold them, in their own dtypes."""
        results = self.finished().results
        new = results if self.applies else map_leaves(_add_rounded, self.params, results)
        return combine(self.params, new)

    def whole_updates(self) -> Leaves:
        """How far each parameter moves, with all that has been settled in `results`."""
        moves = map_leaves(difference, self.results, self.params) if self.applies else self.results
        return combine(self.updates, moves)

    def moved_to(self, targets: Leaves) -> "Flow":
        """The flow that takes some parameters to `targets`; under `step`, exactly there."""
        results = map_leaves(cast_like, targets, self.params) if self.applies else self.results
        moved = self.replace(updates=map_leaves(difference, targets, self.params))
        return self.joined(
            moved.replace(results=results) if self.applies else moved, present(targets)
        )

    def stored(self, tree: Tree, link: str, needed: list[bool]) -> Leaves:
        """The leaves of a parameter-shaped part of a link's state, checked against this flow."""
        leaves = self.layout.read(tree, f"state of {link}")
        arrays = combine(self.params, self.updates)
        for index, (leaf, array, need) in enumerate(zip(leaves, arrays, needed)):
            if leaf is None and need and self.has_params:
                fault = "nothing"
            elif leaf is not None and array is not None and leaf.shape != array.shape:
                fault = f"shape {leaf.shape}"
            else:
                continue
            raise ValueError(
                f"The state of {link} holds {fault} for {show(self.layout.paths[index])}, "
                f"which now has shape {array.shape}. {REINITIALISE}"
            )
        return leaves

    # Conditions

    def when(
        self, condition: Array | bool, then: Callable[[], T], otherwise: T, *, costly: bool = False
    ) -> T:
        """`then()` on a step that counts and meets `condition`, else `otherwise`.

        The back end branches or selects. For `costly` work, such as a factorisation, a collective
        or a whole inner step, it always branches. `then` may be traced more than once.
        """
        if condition is True:
            return then()
        if self.gate is not None:
            condition &= self.gate
        choose = cond if self.may_branch else select
        if costly or not is_traced(condition):
            # On an explicit mesh, `vmap` can take a branch only in a step that is rearranged.
            is_mapped = is_traced(condition) and not is_staging() and is_explicit(otherwise)
            choose = select if is_mapped else branch
        return choose(condition, then, lambda: otherwise)

    def skip_unless(
        self, condition: Array, run: Callable[["Flow"], tuple["Flow", T]]
    ) -> tuple["Flow", T]:
        """Calls `run`, which runs links, so that they change nothing unless `condition` holds.

        They run all the same, and selects keep the old values. A branch around them would have to
        write out the updates for `update` to return, which takes longer than the rest of the step.
        """
        gate = jnp.copy(condition if self.gate is None else condition & self.gate)
        # On zeros, so that a NaN reaches neither a factorisation nor a derivative.
        end, result = run(self.zero_unless(condition).replace(gate=gate))
        return end.unguarded().replace(gate=self.gate), result

    def zero_unless(self, condition: Array) -> "Flow":
        return self.scaled(functools.partial(zero_unless, condition))

    def unguarded(self) -> "Flow":
        """This flow outside its guard, so with no updates on a skipped step."""
        if self.gate is None:
            return self
        updates = map_leaves(functools.partial(hold, self.gate, old=None), self.updates)
        return self.replace(updates=updates, results=self.finished().results, gate=None)

    def holding(self, start: "Flow") -> "Flow":
        """This flow, in which the results that are new since `start` move nothing if skipped."""
        if start.gate is None:
            return self
        results = [
            new if new is None or new is old else hold(start.gate, new, p if self.applies else None)
            for new, old, p in zip(self.results, start.results, self.params)
        ]
        return self.replace(results=results)


@jax.jit
def _add_rounded(param: Array, update: Array) -> Array:
    return cast_like(add(param, update), param)


@jax.jit
def _add_as_caller(param: Array, update: Array) -> Array:
    return _add_rounded(param, narrowed(update, param.dtype))


@jax.jit
def _nudged(update: Array, new: Array, allowed: Array) -> Array:
    """`update`, a last digit further where its rounding would leave the parameter out of bounds."""
    if jnp.iscomplexobj(update):
        return update
    rounded = widen(narrowed(update, new.dtype))
    inwards = jnp.sign(shard_like(difference(allowed, new), update))
    step = jax.lax.stop_gradient(inwards * abs(rounded) * float(jnp.finfo(new.dtype).eps))
    return jnp.where(abs(step) > 0, rounded + step, update)


def _is_in_range(param: Array, update: Array, new: Array) -> Array:
    size = jnp.abs(new)
    if is_narrow(param):  # `update` hands it over in the parameter's dtype
        size = jnp.maximum(size, shard_like(jnp.abs(widen(update)), param))
    return size <= largest(param.dtype)


@jax.jit
def _add_in_range(param: Array, update: Array) -> Array:
    new = add(param, update)
    return jnp.where(_is_in_range(param, update, new), cast_like(new, param), param)


@jax.jit
def _update_in_range(param: Array, update: Array) -> Array:
    is_in_range = shard_like(_is_in_range(param, update, add(param, update)), update)
    return jnp.where(is_in_range, update, no_update(update))
