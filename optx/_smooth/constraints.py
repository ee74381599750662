"""What a transformation's bounds, projections and frozen parts allow, as its plan shows them."""

import jax.numpy as jnp
from jax import Array

from optx._arrays.dtypes import standard_promotion
from optx._config.arguments import Tree
from optx._core.checker import Effect, Trait, leaves_meeting
from optx._core.edge import differentiated
from optx._core.flow import STEP, Flow
from optx._core.transformation import Transformation
from optx._smooth.method import QuasiNewton, box_for, descent
from optx._smooth.vectors import Vector
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, map_leaves, pick, without


def within_bounds(tx: Transformation, params: Tree, state: Tree, *, projects: bool = False) -> Tree:
    """Where the loss may first be evaluated. With `projects`, `project` counts as a bound."""
    is_bounded = any(link._fields().get("bounds") for link in tx._chain.find(QuasiNewton))
    if not is_bounded and not (projects and tx._chain.having(Trait.PROJECTS)):
        return params
    layout = Layout(params)
    with standard_promotion():
        flow = _flow(tx, layout, differentiated(layout), state)
        point = pick(flow.params, flow.plan.live)
        return layout.replace(flow.projected(point, flow.plan.projections))


def projected_gradient(tx: Transformation, layout: Layout, grads: Arrays, state: Tree) -> Arrays:
    """The gradient at the parameters in `layout`, less what is frozen or held back."""
    flow = _flow(tx, layout, grads, state)
    plan, x = flow.plan, flow.params
    zeroed = pick(plan.live, leaves_meeting(plan.route, {Effect.ZEROES}))
    grads = plan.unless_frozen(plan.live | map_leaves(jnp.zeros_like, zeroed), lambda i: 0)
    for place in (place for place in plan.links if isinstance(place.link, QuasiNewton)):
        own = pick(place.leaves, grads)
        if (bounds := place.link._bounds(layout, own)) is not None:
            room = box_for(plan, bounds, own).seen_from(Vector.of(x, own))
            return grads | (descent(Vector.of(grads, own), room) * -1).at(own)
    if not plan.projections:
        return grads

    def projected(grad: Array, x: Array, free: Array, allowed: Array) -> Array:
        # A projection onto a curved set leaves rounding, which is no slope.
        rest = jnp.where(abs(x - allowed) <= 2 * jnp.finfo(x.dtype).eps * abs(x), 0, x - allowed)
        # `x - free` would round a small gradient to zero.
        return jnp.where((allowed == free) | ~jnp.isfinite(grad), grad, rest)

    free = map_leaves(jnp.subtract, x, grads)
    return map_leaves(projected, grads, x, free, flow.projected(free, plan.projections))


def nearest_allowed(tx: Transformation, layout: Layout, targets: Arrays, state: Tree) -> Arrays:
    """The point nearest to `targets` to which a step from the parameters in `layout` might go."""
    flow = _flow(tx, layout, targets, state)
    plan, x = flow.plan, pick(flow.params, targets)
    free = without(plan.live, leaves_meeting(plan.route, {Effect.ZEROES}))
    return x | flow.projected(plan.unless_frozen(free, x.__getitem__), plan.projections)


def _flow(tx: Transformation, layout: Layout, grads: Arrays, state: Tree) -> Flow:
    params = differentiated(layout)
    return Flow(tx._plan(layout, params, state, grads=grads).plan, STEP, params, {}, {}, {})
