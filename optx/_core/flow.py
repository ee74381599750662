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
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import difference, no_update
from optx._arrays.backends.dispatch import cond, costly_cond
from optx._arrays.branching import hold, select
from optx._arrays.dtypes import is_narrow, largest, widen
from optx._arrays.norm import norm_of
from optx._arrays.sharding import axis_names, cast_like, shard_like
from optx._arrays.squares import Norm
from optx._config.arguments import AxisName, Tree
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves, combine, is_array, map_leaves, mask_leaves, present
from optx._trees.paths import show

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


RunStep: TypeAlias = Callable[["Flow", Tree], tuple[Leaves, Tree]]
RunLink: TypeAlias = Callable[["Flow", Tree], tuple["Flow", Tree]]


class Extension:
    """How a feature reaches links that know nothing of it. A plain step has none.

    An instance is a note that travels with the flow. The hooks run once for each class that has a
    note there, and read them with `flow.find`.
    """

    depth: ClassVar[int] = 0  # the hooks of a deeper one run inside those of a shallower
    lasts: ClassVar[bool] = False  # whether it outlives the group of leaves that it was made in

    @staticmethod
    def around_step(run: RunStep, links: Any, flow: "Flow", state: Tree) -> tuple[Leaves, Tree]:
        return run(flow, state)

    @staticmethod
    def around_link(run: RunLink, link: Any, flow: "Flow", state: Tree) -> tuple["Flow", Tree]:
        return run(flow, state)

    @staticmethod
    def leaf_arguments(flow: "Flow") -> dict[str, Leaves]:
        """Further values for the `h` that a rule gets with each leaf."""
        return {}

    @staticmethod
    def finish(flow: "Flow", results: Leaves) -> Leaves:
        """Corrects the `results` that have just been made from the updates."""
        return results


E = TypeVar("E", bound=Extension)


@dataclasses.dataclass(frozen=True)
class Flow:
    """A link widens what it reads and leaves its results wide; they are rounded on the way out."""

    layout: Layout
    params: Leaves  # as they were before this step
    updates: Leaves
    # What the caller gets if no later link changes the updates: new parameters, or updates.
    # It is None where the update says all. Changing the updates clears it.
    results: Leaves
    extra: Mapping[str, Any]  # the caller's extra keywords
    returns_params: bool  # whether the caller takes new parameters, as `step` does
    # Gives the norm of some of `updates` without reading them, where that can be done.
    known_norm: Callable[[list[bool], AxisName], Norm] | None = None
    gate: Array | None = None  # inside a guard, whether this step counts
    extensions: tuple[Extension, ...] = ()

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
        return self.replace(**columns).extended(*(x for x in part.extensions if x.lasts))

    def extended(self, *extensions: Extension) -> "Flow":
        return self.replace(extensions=tuple(dict.fromkeys((*self.extensions, *extensions))))

    def find(self, kind: type[E]) -> list[E]:
        return [x for x in self.extensions if isinstance(x, kind)]

    @property
    def kinds(self) -> list[type[Extension]]:
        return sorted(dict.fromkeys(map(type, self.extensions)), key=lambda kind: kind.depth)

    def scalar(self, link: str, keyword: str) -> Any:
        """The real number or flag that the caller passed as `keyword`, or None."""
        value = self.extra.get(keyword)
        is_number = is_array(value) or isinstance(value, int | float)
        if value is None or (is_number and not jnp.shape(value) and not jnp.iscomplexobj(value)):
            return value
        got = f"{value.dtype}{list(value.shape)}" if is_array(value) else repr(value)
        raise TypeError(f"{link}: {keyword}= must be a real scalar, got {got}.")

    # Norms

    def norm(self, axis_name: AxisName = None) -> Norm:
        if self.known_norm is None:
            return norm_of(self.updates, axis_name)
        return self.known_norm(present(self.updates), axis_name)

    def measured(self, axis_name: AxisName = None) -> tuple["Flow", Norm]:
        """The norm of the updates, and a flow that shares it with later links."""
        keep, norm = present(self.updates), self.norm(axis_name)

        def known_norm(wanted: list[bool], axis: AxisName) -> Norm:
            is_same = (wanted, axis_names(axis)) == (keep, axis_names(axis_name))
            return norm if is_same else self.restricted(wanted).norm(axis)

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
        if self.returns_params:
            finish = _add_in_range if self.is_guarded else _add_rounded
            results = map_leaves(finish, self.params, updates)
        elif self.is_guarded:
            results = combine(updates, map_leaves(_update_in_range, self.params, updates))
        else:
            results = updates
        for kind in self.kinds:
            results = kind.finish(self, results)
        return self.replace(results=combine(self.results, results)).holding(self)

    def new_params(self) -> Leaves:
        """The new parameters as the user will hold them, in their own dtypes."""
        results = self.finished().results
        new = results if self.returns_params else map_leaves(_add_rounded, self.params, results)
        return combine(self.params, new)

    def whole_updates(self) -> Leaves:
        """How far each parameter moves, with all that has been settled in `results`."""
        moves = (
            map_leaves(difference, self.results, self.params)
            if self.returns_params
            else self.results
        )
        return combine(self.updates, moves)

    def moved_to(self, targets: Leaves) -> "Flow":
        """The flow that takes some parameters to `targets`; under `step`, exactly there.

        A target that is wider than its parameter is rounded with the other results.
        """
        moved = self.replace(updates=map_leaves(difference, targets, self.params))
        if self.returns_params:
            fits = map_leaves(lambda x, p: is_narrow(x) or not is_narrow(p), targets, self.params)
            results = map_leaves(cast_like, mask_leaves(targets, fits), self.params)
            moved = moved.replace(results=results)
        return self.joined(moved, present(targets))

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

        The back end branches or selects. For `costly` work, such as a factorisation or a whole
        inner step, it always branches. `then` may be traced more than once.
        """
        if self.gate is not None:
            if condition is True:  # a branch would save nothing, since few steps are skipped
                return select(self.gate, then, lambda: otherwise)
            condition &= self.gate
        return (costly_cond if costly else cond)(condition, then, lambda: otherwise)

    def kept(self, new: Leaves, old: Leaves) -> Leaves:
        """`new`, or `old` on a skipped step. Later work should read the result, and not `new`."""
        return (
            new if self.gate is None else map_leaves(functools.partial(hold, self.gate), new, old)
        )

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
            new
            if new is None or new is old
            else hold(start.gate, new, p if self.returns_params else None)
            for new, old, p in zip(self.results, start.results, self.params)
        ]
        return self.replace(results=results)


@jax.jit
def _add_rounded(param: Array, update: Array) -> Array:
    return cast_like(add(param, update), param)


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
