"""One whole step: plan once, then run.

`execute` is the single implementation behind `step` and `update`. It unpacks the state, binds the
links to their leaves, and makes every refusal that shapes can decide. Only then does it run the
links, which is plain JAX arithmetic, and pack their records again.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optx._arrays.arithmetic import no_update
from optx._arrays.dtypes import widen
from optx._arrays.sharding import colocate
from optx._config.arguments import Tree, is_staging
from optx._core.apply import note_rounded
from optx._core.checker import Effect, Trait, check_descent, check_landings, leaves_meeting
from optx._core.edge import Inputs, check_keywords, gradient_fault, trainable
from optx._core.flow import STEP, Exit, Flow
from optx._core.link import Node, Sequential
from optx._core.plan import Bound, Plan
from optx._core.records import State
from optx._core.skipping import zeroed_unless
from optx._core.state import clock_of, pack, pack_first, unpack, with_first_weights
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, map_leaves, pick
from optx._versions import CAN_REWRITE

# From the gradients, and the masks of those that are `Rows`, to the results and the new state.
_Step: TypeAlias = Callable[[Arrays, Arrays], tuple[Arrays, State]]


class Planned(NamedTuple):
    plan: Plan
    root: Node  # all the links as one
    nodes: dict[Bound, Node]


def make_plan(links: Sequential, layout: Layout, params: Arrays, **known: Any) -> Planned:
    """Binds the links to `params`. `known` has more fields of the `Plan`."""
    plan = Plan(layout, params, has_foreign=links.has_foreign, **known)
    root = links.bind(plan, params)
    check_landings(plan.route, layout.show)
    # The nodes refer to the plan. If it kept them, that cycle would keep the old state alive.
    nodes, plan.nodes = plan.nodes, {}
    return Planned(plan, root, nodes)


def init_state(links: Sequential, params: Tree) -> State:
    layout = Layout(params)
    arrays = trainable(layout)
    state = make_plan(links, layout, arrays).root.init(arrays)
    return colocate(pack_first(links, layout, state), arrays.values())


def execute(
    links: Sequential,
    exit: Exit,
    inputs: Inputs,
    state: State,
    extra: Mapping[str, Any],
    *,
    fuses: bool = True,
    **known: Any,
) -> tuple[Arrays, State]:
    """The results for the leaves that move, and the new state."""
    layout, params, grads, tables, _, has_params = inputs
    unpacked = unpack(links, layout, state)
    by_row = bool(tables) and exit is STEP and is_staging()
    if by_row:
        known.setdefault("by_layer", ())
    known |= {"grads": grads, "extra": extra, "has_params": has_params, "tables": tables.keys()}
    plan, root, nodes = make_plan(links, layout, params, state=unpacked, **known)

    if exit is STEP:  # it has the last word, whereas `update` may be part of someone else's chain
        check_keywords(extra, links.keywords)
    check_descent(plan.route, plan.live, layout.show, is_whole_chain=exit is STEP)
    for place in plan.links:
        nodes[place].check(place.record)
    if not has_params:  # the weights may be wider than their gradients, so a step stays wide
        params = params | map_leaves(widen, pick(params, plan.narrow_steps))
    start = Flow(plan, exit, params, {}, {}, extra, clock_of(state) if plan.narrow_steps else None)

    def run(grads: Arrays, rows: Arrays) -> tuple[Arrays, State]:
        flow = _with_gradients(links, start._replace(rows=rows), grads)
        flow, new = root.run(flow, with_first_weights(links, unpacked, flow, plan.syncs))
        return flow.land(flow.updates).landed, new

    # These features rewrite the traced step, each around the one before.
    step: _Step = _refusing_examples(plan, run)
    if links.having(Trait.OFFLOADS) and is_staging():
        from optx._compile.offload import leaf_by_leaf

        step = functools.partial(_rewritten, leaf_by_leaf, step)
    if links.is_fused and fuses and CAN_REWRITE and exit is STEP and is_staging():
        from optx._compile.native.runner import natively

        step = functools.partial(_rewritten, lambda f: natively(f, (params, unpacked)), step)
    if by_row:
        from optx._compile.rows import on_rows

        results, new = on_rows(step, grads, tables, (params, unpacked), plan.on_all_rows)
    else:
        results, new = step(grads, {i: table.mask for i, table in tables.items()})
    if exit is not STEP and has_params:
        note_rounded(pick(results, plan.narrow_steps), params)
    return results, pack(links, layout, new, state)


def _with_gradients(links: Sequential, flow: Flow, grads: Arrays) -> Flow:
    """The flow for the first link. What is frozen counts in no norm or guard, however early."""
    plan = flow.plan
    updates = pick(grads, plan.live)
    if links.having(Trait.SPLITS):
        # A group that is only set to zero stays in the step, since a later link may decay it.
        zeroed = pick(updates, leaves_meeting(plan.route, {Effect.ZEROES}))
        updates |= map_leaves(no_update, zeroed)
    updates = plan.unless_frozen(updates, lambda i: -0.0)
    hidden = {i: grad for i, grad in grads.items() if updates.get(i) is not grad}
    flow = flow._replace(updates=updates, hidden=hidden)
    if not plan.is_weighted:
        return flow
    # The mean loss of no tokens has a gradient of NaN, so no link may see that gradient.
    has_data = jnp.asarray(plan.extra["weight"] != 0)
    return zeroed_unless(has_data, flow)._replace(has_data=has_data, has_value=has_data)


def _rewritten(rewrite: Callable[..., Any], step: _Step, *args: Arrays) -> tuple[Arrays, State]:
    return rewrite(lambda: step(*args))


def _refusing_examples(plan: Plan, step: _Step) -> _Step:
    """Per-example gradients are for another library's link, such as Optax's `dpsgd`, to reduce.

    Only running that link shows whether it does.
    """
    faults = map_leaves(gradient_fault, plan.live, plan.params) if plan.has_foreign else {}
    found = [f"The gradient for {plan.layout.show(i)} {x} " for i, x in faults.items() if x]
    if not found and not plan.has_examples:
        return step
    message = "".join(found[:1]) + (
        "Per-example gradients need a link that reduces them, such as Optax's "
        "differentially_private_aggregate, ahead of any that keeps a sum or a moment."
    )

    def shapes(tree: Tree) -> list[tuple[int, ...]]:
        return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]

    def checked(*args: Arrays) -> tuple[Arrays, State]:
        try:
            results, new = step(*args)
        except (TypeError, ValueError) as cause:
            raise ValueError(message) from cause
        is_wrong = plan.has_params and shapes(results) != shapes(pick(plan.params, results))
        if is_wrong or shapes(new) != shapes(plan.state):
            raise ValueError(message)
        return results, new

    return checked
