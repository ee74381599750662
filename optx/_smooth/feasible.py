"""Which points a transformation may reach, asked from outside its step."""

import jax.numpy as jnp
from jax import Array

from optx._arrays.dtypes import standard_promotion
from optx._config.arguments import Tree
from optx._core.boundary import enter, trainable
from optx._core.flow import Flow
from optx._core.link import Link
from optx._core.order import Trait
from optx._smooth.method import QuasiNewton, descent, gathered, scattered
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves, combine, is_array, map_leaves, mask_leaves, present
from optx._wrappers.freezing import FREEZING
from optx._wrappers.project import project


def without_frozen(tx: Link, grads: Tree, params: Tree, state: Tree) -> Flow:
    """The flow that the links would get."""
    flow, links = enter(grads, params, {}, returns_params=True), tx._sequential
    _, flow = FREEZING.around_step(lambda flow, _: ([], flow), links, flow, state)
    moving = present(links.unfrozen(flow.layout, flow.updates))
    return flow.replace(updates=mask_leaves(flow.updates, moving))


def _nearest_allowed(tx: Link, flow: Flow, point: Leaves) -> Leaves:
    """`point`, taken within the bounds and through each `project`."""
    for link, seen in tx._sequential.visit(flow.layout, flow.updates):
        part = flow.replace(updates=seen)
        if isinstance(link, QuasiNewton) and (box := link._box(part)) is not None:
            point = combine(point, scattered(part, box.clip(gathered(part, point))))
        elif isinstance(link, project):
            still = map_leaves(jnp.zeros_like, seen)
            start = flow.replace(params=mask_leaves(point, present(seen)), updates=still)
            point = combine(point, link._run(start, None)[0].results)
    return point


def projected_gradient(tx: Link, flow: Flow) -> Leaves:
    """The gradient, less what the bounds or a `project` hold back."""
    x, grads = flow.params, flow.updates
    for link, seen in tx._sequential.visit(flow.layout, grads):
        part = flow.replace(updates=seen)
        if isinstance(link, QuasiNewton) and (box := link._box(part)) is not None:
            down = descent(gathered(part, grads), box.seen_from(gathered(part, x)))
            return combine(grads, scattered(part, down * -1))
    if not tx._sequential.having(Trait.PROJECTS):
        return grads

    def projected(x: Array, grad: Array, free: Array, allowed: Array) -> Array:
        # `x - free` would round a small gradient to zero.
        return jnp.where((allowed == free) | ~jnp.isfinite(grad), grad, x - allowed)

    free = map_leaves(jnp.subtract, x, grads)
    return map_leaves(projected, x, grads, free, _nearest_allowed(tx, flow, combine(x, free)))


def within_bounds(tx: Link, params: Tree, state: Tree, *, projects: bool = False) -> Tree:
    """Where the loss may first be evaluated."""
    links = tx._sequential
    is_bounded = any(isinstance(x, QuasiNewton) and x._fields().get("bounds") for x in links.all)
    if not is_bounded and not (projects and links.having(Trait.PROJECTS)):
        return params
    with standard_promotion():
        flow = without_frozen(tx, _zeros(params), params, state)
        point = mask_leaves(_nearest_allowed(tx, flow, flow.params), present(flow.updates))
    return flow.layout.build(combine(flow.layout.leaves, point))


def _zeros(params: Tree) -> Tree:
    layout = Layout(params)
    return layout.build(map_leaves(jnp.zeros_like, differentiated(layout)))


def differentiated(layout: Layout) -> Leaves:
    """A Python number in an Equinox module is a setting, such as a rate of dropout."""
    is_setting = (
        not is_array(leaf) and any(x.__module__.startswith("equinox") for x in holder.__mro__)
        for leaf, holder in zip(layout.leaves, layout.holders)
    )
    return mask_leaves(trainable(layout), (not x for x in is_setting))
