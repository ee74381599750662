"""All that is known about a step before any arithmetic.

A plan lasts for one call or one trace. Binding the links fills it in: which leaves each link has,
what it does to them, and the few facts that links elsewhere in the chain must respect, such as a
frozen part or a projection. The links' `run` functions only read it.

It holds arrays, but only so that their shapes, dtypes and shardings can be read.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.dtypes import is_narrow
from optx._config.arguments import AxisName
from optx._core.checker import CHANGES, DESCENDS, Effect, Stop, Tag, leaves_meeting
from optx._core.records import Record, State
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, is_array, pick, without
from optx._versions import varying_axes

REINITIALISE = (
    "Use the state that init returned for this transformation and these parameters; "
    "after changing either, optx.carry_over moves what still fits."
)


def params_needed(subject: str) -> ValueError:
    return ValueError(
        f"{subject} needs the parameters: call update(grads, state, params), "
        "or step(grads, params, state)."
    )


class Projection(NamedTuple):
    """A set that some parameters must stay in, even when a later link or a rounding moves them."""

    function: Callable[[Arrays], Arrays]  # from wide parameters to the nearest allowed ones
    seen: Collection[int]  # the leaves that the function is given
    moved: Collection[int]  # those of them that it may change


@dataclasses.dataclass(eq=False)
class Bound:
    """A link in its place in the plan."""

    link: Any
    name: str  # its key in the state
    group: str | None  # the label of the `partition` group that it is directly in
    around: "Bound | None"  # the link that it is inside
    leaves: Arrays
    record: Record  # None if the plan has no state, as in `init`


@dataclasses.dataclass(eq=False)
class Plan:
    # What the caller gave.
    layout: Layout
    params: Arrays  # the gradients stand in for them if `has_params` is false
    grads: Arrays = dataclasses.field(default_factory=dict)
    state: State | None = None
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the keywords
    has_params: bool = True
    tables: Collection[int] = ()  # the leaves whose gradient came as a `Rows`
    has_foreign: bool = False  # whether some link is another library's
    may_round: bool = True  # false if the results may well be gradients still, and not steps
    is_last_word: bool = True  # false if the results may go on through someone else's chain

    # What `make_step` knows about the call.
    by_layer: Collection[int] | None = None  # if the step will be cut up, the stacks of layers
    supplies_value: bool = False  # whether `value=` is its own, and not the user's
    # Along each tuple's `shard_map` axes, or along all if it is empty, each device holds a whole
    # model and not a shard of one. Links with an `axis_name` add to this.
    whole_along: list[tuple[Hashable, ...]] = dataclasses.field(default_factory=list)

    # What binding finds.
    links: list[Bound] = dataclasses.field(default_factory=list)  # at any depth, outermost first
    nodes: dict[Bound, Any] = dataclasses.field(default_factory=dict)  # until they are checked
    binding: Bound | None = None  # the link that is being bound now
    route: list[Stop] = dataclasses.field(default_factory=list)
    frozen_parts: Arrays = dataclasses.field(default_factory=dict)  # masks, true where frozen
    projections: list[Projection] = dataclasses.field(default_factory=list)
    rounded_by_wrapper: set[int] = dataclasses.field(default_factory=set)
    on_all_rows: set[str] = dataclasses.field(default_factory=set)  # links that a `Rows` cannot cut
    has_examples: bool = False  # whether the gradients have a leading axis of examples
    is_weighted: bool = False  # whether some link reads `weight=`, so that a call can be empty
    syncs: bool = False  # whether replicas exchange their weights in a branch

    # For a link that is being bound.

    def meet(self, link: Any, leaves: Collection[int], effect: Effect) -> None:
        """Puts `link` on the route of some leaves. Its own `_effect` is added once it is bound."""
        self.route.append(Stop(link._name, effect, leaves))

    def final_from_here(self, leaves: Arrays) -> Callable[[], Arrays]:
        """Gives, once every link is bound, those of `leaves` whose update no later link needs."""
        here = len(self.route)
        return lambda: without(leaves, leaves_meeting(self.route[here:], CHANGES))

    def is_inside(self, tag: Tag) -> bool:
        """Whether a link around the one that is being bound has this trait."""
        place = self.binding
        while place is not None and (place := place.around) is not None:
            if tag in place.link._tags:
                return True
        return False

    def projections_of(self, leaves: Arrays) -> list[Projection]:
        """The projections so far that constrain any of these leaves."""
        return [x for x in self.projections if not leaves.keys().isdisjoint(x.seen)]

    def declare_axes(self, axis_name: AxisName) -> None:
        """For a clip or a guard, whose `axis_name=()` says that the devices hold separate runs."""
        if axis_name == ():
            self.whole_along.append(())

    # Once every link is bound.

    @functools.cached_property
    def frozen(self) -> set[int]:
        """The leaves that some link freezes. Their gradients reach no link, however early."""
        return leaves_meeting(self.route, {Effect.FREEZES})

    @functools.cached_property
    def live(self) -> Arrays:
        """The gradients that the links get."""
        return without(self.grads, self.frozen)

    @functools.cached_property
    def narrow_steps(self) -> list[int]:
        """The 16-bit leaves whose result is a step, and not a gradient still."""
        narrow = [i for i, x in self.params.items() if is_narrow(x) and self.may_round]
        stepping = leaves_meeting(self.route, DESCENDS) if narrow else set()
        return [i for i in narrow if i in stepping]

    @functools.cached_property
    def rounded(self) -> list[int]:
        """Those of them that are rounded at random, which takes their parameters and no wrapper."""
        return [
            i for i in self.narrow_steps if self.has_params and i not in self.rounded_by_wrapper
        ]

    def unless_frozen(self, new: Arrays, old: Callable[[int], Array | float]) -> Arrays:
        """`new`, with `old(i)` in the frozen part of each leaf `i` that has one."""
        masks = pick(self.frozen_parts, new)
        return new | {i: jnp.where(mask, old(i), new[i]) for i, mask in masks.items()}

    def shard_axes(self, leaves: Iterable[int]) -> tuple[Hashable, ...]:
        """The `shard_map` axes along which these gradients differ, for no reason that was given.

        Types cannot tell shards of one model from separate models, so a link that needs whole
        leaves has to ask.
        """
        axes: set[Hashable] = set()
        for i, grad in pick(self.live, leaves).items():
            # Another library's link may average the gradients of a parameter that devices share.
            like = self.params[i] if self.has_foreign else grad
            axes |= varying_axes(grad) & varying_axes(like)
        for whole in self.whole_along:
            axes -= set(whole or axes)
        return tuple(sorted(axes, key=str))

    # Checks that several links share. Each raises an error that says what to write.

    def require_params(self, link: Any) -> None:
        if not self.has_params:
            raise params_needed(link._name)

    def scalar(self, link: Any, keyword: str) -> Any:
        """The real number or flag that the caller passed as `keyword`, or None."""
        value = self.extra.get(keyword)
        is_number = is_array(value) or isinstance(value, int | float)
        if value is None or (is_number and not jnp.shape(value) and not jnp.iscomplexobj(value)):
            return value
        got = f"{value.dtype}{list(value.shape)}" if is_array(value) else repr(value)
        raise TypeError(f"{link._name}: {keyword}= must be a real scalar, got {got}.")

    def check_axis_name(self, link: Any, leaves: Iterable[int]) -> None:
        """Refuses a clip or a guard that would judge each shard of a model by itself."""
        if link.axis_name is None and (axes := self.shard_axes(leaves)):
            raise ValueError(
                f"{link._name} got gradients that differ along {axes} under shard_map, and would "
                f"see only one device's. If they are shards of one model, pass axis_name={axes}. "
                "If the devices hold separate runs, pass axis_name=()."
            )

    def fits(self, i: int, accepts: Callable[[tuple[int, ...]], bool]) -> bool:
        """Whether `accepts` the shape of a leaf.

        With no parameters, only the state can show that the gradients are per example, for another
        library's link to reduce.
        """
        shape = self.params[i].shape
        if accepts(shape):
            return True
        if self.has_foreign and not self.has_params and shape and accepts(shape[1:]):
            self.has_examples = True
            return True
        return False

    def check_kept(self, link: Any, kept: Arrays, leaves: Collection[int]) -> None:
        """Refuses a tree in the state that lacks one of `leaves`, or holds another shape for it."""
        for i in leaves:
            if i not in kept and i in self.live and self.has_params:
                fault = "nothing"
            elif i in kept and not self.fits(i, kept[i].shape.__eq__):
                fault = f"shape {kept[i].shape}"
            else:
                continue
            raise ValueError(
                f"The state of {link._name} holds {fault} for {self.layout.show(i)}, "
                f"which now has shape {self.params[i].shape}. {REINITIALISE}"
            )

    def check_not_stale(self, link: Any, weights: Arrays, leaves: Collection[int]) -> None:
        """Refuses a link that holds weights for a leaf which is no longer among its `leaves`.

        `eval_params` has only the state to go by, so it would return those weights for ever.
        """
        for i in without(weights, leaves) if self.has_params else ():
            # A Python number gets state from `init`, but only trains while it has a gradient.
            if is_array(given := self.layout.leaves[i]) and not jax.typeof(given).weak_type:
                raise ValueError(
                    f"{link._name} holds weights for {self.layout.show(i)}, which has been frozen "
                    "or masked out since init, so eval_params would return stale ones. After "
                    "changing a mask, use state, _ = optx.carry_over(state, tx.init(params))."
                )
