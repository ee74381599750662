"""Running a rule on part of a leaf. The rest takes no step, and keeps its slots."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays import codes
from optx._arrays.arithmetic import zero_unless
from optx._arrays.slots import SCALE_SUFFIX, Stored, decode, is_coded, slot_names
from optx._core.flow import Flow, RunLink
from optx._core.rule.rule import written
from optx._core.rule.state import RuleState
from optx._matrix.rule import MatrixRule


def run_masked(
    run: RunLink,
    rule: MatrixRule,
    flow: Flow,
    state: RuleState,
    masks: Mapping[int, Array],
    by_row: bool = False,
) -> tuple[Flow, RuleState]:
    """`masks` has, for some leaves, where they step, with as many axes as the leaf.

    With `by_row`, the rule treats each row alone, so a slot of any rank may have one for each.
    """
    masks = {i: mask for i, mask in masks.items() if flow.updates[i] is not None}
    start = state
    if rule._defines("sum_over_leaves"):
        # What a part had gathered before it was left out no longer fades, so it must not count.
        zeros = state._replace(slots=jax.tree.map(jnp.zeros_like, state.slots))
        start = _slots_where(rule, flow, masks, state, zeros, by_row)
    end, new = run(flow, start)
    updates = [zero_unless(masks[i], u) if i in masks else u for i, u in enumerate(end.updates)]
    if rule.refresh_slots_every is None:  # else a slot may be in another basis
        new = _slots_where(rule, flow, masks, new, state, by_row)
    return end.replace(updates=updates), new


def _slots_where(
    rule: MatrixRule,
    flow: Flow,
    masks: Mapping[int, Array],
    new: RuleState,
    old: RuleState,
    by_row: bool,
) -> RuleState:
    after, before = rule._slots_by_leaf(flow, new), rule._slots_by_leaf(flow, old)
    rows = {i: _kept_unless(mask, after[i], before[i], by_row) for i, mask in masks.items()}
    return new._replace(slots=written(flow.layout, new.slots, rows))


@jax.jit(static_argnums=3)
def _kept_unless(mask: Array, new: Stored, old: Stored, by_row: bool) -> Stored:
    """`new` where `mask` holds, and else `old`. What both parts share, such as a mean, is new."""

    def fits(x: Array) -> bool:
        return x.ndim == mask.ndim and all(m in (1, n) for m, n in zip(mask.shape, x.shape))

    kept = {name: jnp.where(mask, x, old[name]) if fits(x) else x for name, x in new.items()}
    for name in slot_names(new):
        x = new[name]
        if by_row and x.ndim != mask.ndim and x.shape[:1] == mask.shape[:1]:
            own = {k: new[k] for k in (name, name + SCALE_SUFFIX) if k in new}
            kept |= _kept_unless(mask.reshape(-1, *[1] * (x.ndim - 1)), own, old, False)
        scale = name + SCALE_SUFFIX
        if is_coded(name, new) and fits(new[name]) and not fits(new[scale]):
            # A block has elements of both parts. Its ladder moves, and each value keeps its rung.
            before = decode(name, old)
            kept[scale] = jnp.maximum(new[scale], codes.exact_scale(jnp.where(mask, 0, before)))
            values = jnp.where(mask, decode(name, new), before)
            kept[name] = codes.quantize(values, kept[scale], new[name].dtype, jnp.uint32(0))
    return kept
