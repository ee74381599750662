"""Choosing leaves with a mask: to transform them, or to freeze them."""

import functools
from collections.abc import Iterator
from dataclasses import KW_ONLY
from typing import NamedTuple

from optx._config.arguments import Flag, Mask
from optx._core.chain import Inner, Wrapper
from optx._core.flow import Flow
from optx._core.link import Link
from optx._core.order import Trait
from optx._core.records import State, record
from optx._optax.keywords import flow_for_part
from optx._parts.frozen import Frozen
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves, combine, mask_leaves
from optx._wrappers.freezing import FREEZING


@record(inner="inner")
class MaskedState(NamedTuple):
    inner: State


class masked(Wrapper):
    """Runs `inner` on the leaves that `mask` selects, and passes the others' updates on unchanged.

    To train some leaves only, use `freeze` or `partition`. `step` refuses `masked(adam(lr), mask)`
    alone, which would add the other leaves' raw gradients to them.

    Args:
        inner: The transformation for the selected leaves. It keeps no state for the rest.
        mask: A tree of booleans shaped like the parameters or a prefix of them, or a function that
            returns one, such as `by_path`.
        mask_compatible_extra_args: Whether extra keywords that are shaped like the parameters are
            cut down to the selected leaves too.

    Examples:
        >>> tx, grads = optx.masked(optx.scale(10.0), [True, False]), [jnp.ones(()), jnp.ones(())]
        >>> print(*tx.update(grads, tx.init(grads))[0])
        10.0 1.0
    """

    inner: Inner
    mask: Mask
    _: KW_ONLY
    mask_compatible_extra_args: Flag = False

    _record = MaskedState
    _extensions = (FREEZING,)

    @functools.cached_property
    def _traits(self) -> Trait:  # type: ignore[override]
        trains = Trait.DESCENDS | Trait.MOVES
        has_rule = any(trains in link._traits for link in self._inside.all)
        return Trait.SPLITS | Trait.SELECTS | (Trait.PASSES_OVER if has_rule else Trait.NONE)

    def _selected(self, layout: Layout, leaves: Leaves) -> list[bool]:
        return layout.mask(self.mask, "masked: mask", leaves)

    def _init(self, layout: Layout, params: Leaves) -> MaskedState:
        return MaskedState(self._inside.init(layout, self._split(layout, params)[None]))

    def _run(self, flow: Flow, state: MaskedState) -> tuple[Flow, MaskedState]:
        own = self._selected(flow.layout, combine(flow.updates, flow.params))
        part = flow_for_part(flow, own, self.mask_compatible_extra_args)
        part, inner = self._inside.run(part, state.inner)
        return flow.joined(part, own), MaskedState(inner)

    def _reset(self, layout: Layout, params: Leaves, state: MaskedState) -> MaskedState:
        return super()._reset(layout, self._split(layout, params)[None], state)

    def _unfrozen(self, layout: Layout, params: Leaves, *, read: bool = False) -> Leaves:
        own = self._selected(layout, params)
        inside = self._inside.unfrozen(layout, mask_leaves(params, own), read=read)
        return [a if is_own else b for is_own, a, b in zip(own, inside, params)]

    def _split(self, layout: Layout, params: Leaves) -> dict[str | None, Leaves]:
        return {None: mask_leaves(params, self._selected(layout, params))}


class freeze(Link):
    """Leaves the parameters that `mask` selects as they are.

    Those leaves count in no norm or guard, and do not decay, as with `requires_grad=False` in
    torch. Put it first in the chain, and they cost no state either. Optax's `freeze` hands zeros
    on instead, so that later weight decay still shrinks them; for that, write
    `masked(set_to_zero(), mask)`.

    Args:
        mask: `True` for each leaf to freeze: a tree of booleans shaped like the parameters or a
            prefix of them, or a function that returns one, such as `by_path`. For a leaf, an array
            of booleans that broadcasts to it freezes a part, such as the lower layers of a stack.
            That part keeps its state, but counts in no norm and never moves. The array may be
            traced, and so change during the run.

    Examples:
        >>> frozen = optx.by_path({"lora_*": False}, default=True)
        >>> tx = optx.chain(optx.freeze(frozen), optx.clip_by_global_norm(1.0), optx.adamw(0.25))
        >>> params = {"kernel": jnp.ones(2), "lora_a": jnp.ones(2)}
        >>> params, state = tx.step(params, params, tx.init(params))
        >>> print(params["kernel"], params["lora_a"], state["adamw"].slots["mu"]["kernel"])
        [1. 1.] [0.75 0.75] None
    """

    mask: Mask

    _traits = Trait.RESCALES | Trait.FREEZES
    _extensions = (FREEZING,)

    def _validate(self) -> None:
        if self.mask is None:
            raise TypeError("freeze: mask is None. Pass False to freeze nothing, or True for all.")

    def _masks(self, layout: Layout, leaves: Leaves) -> Leaves:
        return layout.mask(self.mask, "freeze: mask", leaves, arrays=True)

    def _trained(self, layout: Layout, leaves: Leaves) -> list[bool]:
        return [mask is not True for mask in self._masks(layout, leaves)]

    def _frozen_parts(self, layout: Layout, leaves: Leaves) -> Iterator[Frozen]:
        masks = enumerate(self._masks(layout, leaves))
        return (Frozen(i, mask) for i, mask in masks if not isinstance(mask, bool))

    def _run(self, flow: Flow, state: None) -> tuple[Flow, None]:
        leaves = combine(flow.updates, flow.params)
        return flow.restricted(self._trained(flow.layout, leaves)), state

    def _unfrozen(self, layout: Layout, params: Leaves, *, read: bool = False) -> Leaves:
        return mask_leaves(params, self._trained(layout, params))

    def _roles(self, layout: Layout, params: Leaves) -> dict[str, Leaves]:
        masks = self._masks(layout, params)
        return {
            "freezes": mask_leaves(params, (mask is True for mask in masks)),
            "freezes part of": mask_leaves(params, (not isinstance(mask, bool) for mask in masks)),
        }
