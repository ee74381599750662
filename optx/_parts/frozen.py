"""Parts of leaves that a `freeze` holds still, such as the lower layers of a stack."""

import dataclasses
from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import no_update, zero_unless
from optx._core.flow import Extension, Flow, RunLink
from optx._core.link import Link
from optx._core.order import Trait
from optx._core.records import Record
from optx._core.rule.hyper import Hyper
from optx._matrix.rule import MatrixRule
from optx._parts.masking import run_masked
from optx._trees.leaves import Leaves, map_leaves


@dataclasses.dataclass(frozen=True, eq=False)
class Frozen(Extension):
    """Where `mask` holds, the leaf's updates are zero, and no later link moves it."""

    leaf: int
    mask: Array

    depth = 2

    @staticmethod
    def around_link(run: RunLink, link: Link, flow: Flow, state: Record) -> tuple[Flow, Record]:
        if isinstance(link, MatrixRule):
            start = flow.replace(
                params=zero_frozen(flow, flow.params)
            )  # so that no norm counts them
            end, state = run_masked(run, link, start, state, _unfrozen_masks(flow))
            return end.replace(params=flow.params), state
        end, state = run(flow, state)
        return _restored(end) if link._traits & (Trait.MOVES | Trait.ROUNDS) else end, state

    @staticmethod
    def leaf_arguments(flow: Flow) -> dict[str, Leaves]:
        masks = _unfrozen_masks(flow)
        return {"_unfrozen": [masks.get(i) for i in range(len(flow.updates))]}


def freezing(flow: Flow, parts: Iterable[Frozen]) -> Flow:
    """`flow`, in which no link moves these parts any more."""
    new = list(parts)
    return _restored(flow.extended(*new)) if new else flow


def zero_frozen(flow: Flow, leaves: Leaves) -> Leaves:
    leaves = list(leaves)
    for part in flow.find(Frozen):
        if leaves[part.leaf] is not None:
            leaves[part.leaf] = zero_unless(~part.mask, leaves[part.leaf])
    return leaves


def unless_frozen(flow: Flow, new: Leaves, old: Leaves) -> Leaves:
    new = list(new)
    for part in flow.find(Frozen):
        if new[part.leaf] is not None:
            new[part.leaf] = jnp.where(part.mask, old[part.leaf], new[part.leaf])
    return new


def trained_size(g: Array, h: Hyper) -> Array | int:
    """How many elements of the leaf are not frozen, and so count in a mean."""
    mask = vars(h).get("_unfrozen")
    return g.size if mask is None else jnp.sum(mask, dtype=float) * float(g.size // mask.size)


def _restored(flow: Flow) -> Flow:
    """`flow` without what a link may have done to the frozen parts."""
    idle = flow.params if flow.returns_params else map_leaves(no_update, flow.results)
    results = unless_frozen(flow, flow.results, idle)
    return flow.replace(updates=zero_frozen(flow, flow.updates), results=results)


def _unfrozen_masks(flow: Flow) -> dict[int, Array]:
    masks: dict[int, Array] = {}
    for part in flow.find(Frozen):
        if (update := flow.updates[part.leaf]) is not None:
            everywhere = jnp.ones((1,) * update.ndim, bool)
            masks[part.leaf] = masks.get(part.leaf, everywhere) & ~part.mask
    return masks
