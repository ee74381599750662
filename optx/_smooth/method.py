"""What the methods share: a step takes a direction, searches along it, and learns from that."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import difference
from optx._arrays.counters import counter, safe_increment
from optx._arrays.dtypes import cast
from optx._arrays.sharding import automatically_sharded, cast_like, full_like, vary_like
from optx._config.arguments import Tree
from optx._core.flow import Flow
from optx._core.link import Link
from optx._core.order import Trait
from optx._core.records import record
from optx._parts.frozen import zero_frozen
from optx._smooth.box import Box
from optx._smooth.checks import ALONE, check_dtypes, checked_value, not_differentiable
from optx._smooth.search import Found, search
from optx._smooth.vectors import Vector, each, either
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves, combine, map_leaves, mask_leaves, present
from optx._wrappers.project import Projection


@record(trees=("grad",), slots="pairs")
class SearchState(NamedTuple):
    steps: Array
    age: Array  # how many steps the curvature rests on; at 0, whatever is stored is ignored
    evaluations: Array
    failed: Array
    value: Array  # at the new parameters, or before any step infinity, as in Optax
    grad: Tree
    pairs: dict[str, Tree]  # stacks of recent changes in the parameters and the gradient
    curvature: Array

    def metrics(self) -> dict[str, Array]:
        names = ("evaluations", "failed", "value")
        return {"count": self.steps} | {name: getattr(self, name) for name in names}


class Memory(NamedTuple):
    """The part of the state that a method reads and writes."""

    age: Array
    pairs: dict[str, Vector]
    curvature: Array


class Secant(NamedTuple):
    """What a step has shown of the curvature."""

    s: Vector  # the change in the parameters
    y: Vector  # the change in the gradient
    sy: Array
    yy: Array
    sbs: Array  # what the method had expected `sy` to be
    is_usable: Array


class QuasiNewton(Link):
    """The abstract base of links that search along a direction."""

    _record = SearchState
    _traits = Trait.MOVES | Trait.DESCENDS | Trait.ALL_ROWS
    _extensions = (ALONE,)
    _keywords = ("value", "value_fn")

    def _empty(self, layout: Layout, params: Leaves) -> tuple[dict[str, Leaves], Array]:
        """The pairs and the curvature before any step."""
        raise NotImplementedError

    def _direction(self, memory: Memory, grad: Vector, room: Box | None) -> Vector:
        raise NotImplementedError

    def _learn(self, memory: Memory, secant: Secant) -> Memory:
        raise NotImplementedError

    def _first_trial(self, steps: Array) -> Any:
        return 1.0

    def _box(self, flow: Flow) -> Box | None:
        return None

    def _init(self, layout: Layout, params: Leaves) -> SearchState:
        check_dtypes(self._name, layout, params)
        pairs, curvature = self._empty(layout, params)
        state = SearchState(
            steps=counter(),
            age=counter(),
            evaluations=counter(),
            failed=jnp.array(False),
            value=jnp.array(jnp.inf, float),  # the loss may be wider than the parameters
            grad=layout.build(map_leaves(lambda p: full_like(p, 0), params)),
            pairs={name: layout.build(leaves) for name, leaves in pairs.items()},
            curvature=curvature,
        )
        return vary_like(state, params, None)

    def _run(self, flow: Flow, state: SearchState) -> tuple[Flow, SearchState]:
        flow.require_params(self._name)
        check_dtypes(self._name, flow.layout, mask_leaves(flow.params, present(flow.updates)))
        flow.stored(state.grad, self._name, present(flow.updates))
        if not any(present(flow.updates)):
            return flow, state
        layout, box, given = flow.layout, self._box(flow), gathered(flow, flow.params)
        value, grad = checked_value(self._name, flow), _gradient(flow)
        pairs = {k: gathered(flow, layout.read(x, "state")) for k, x in state.pairs.items()}
        memory = Memory(state.age, pairs, state.curvature)

        x, room = given, None
        if box is not None:  # from outside, the whole step is the way in
            x = box.clip(given)
            room = box.seen_from(x)
            value = jnp.where(each(jnp.not_equal, x, given).sum() == 0, value, jnp.inf)
        direction = automatically_sharded(self._direction, grad, memory, grad, room)
        first = jnp.asarray(self._first_trial(state.steps), x.dtype)
        may_search = (value != jnp.inf) & (first > 0)
        direction = each(lambda d: jnp.where(may_search, d, 0), direction)
        new, found = _along(direction, x, box, _evaluator(flow), value, grad, first)

        s, y = each(difference, new, x), found.grad - grad
        sy, yy, has_moved = s @ y, y @ y, found.step > 0
        fall = -found.step * (grad @ direction)
        is_usable = (
            has_moved & (sy > jnp.finfo(x.dtype).eps * fall) & jnp.isfinite(sy / yy + yy / sy)
        )
        secant = Secant(s, y, sy, yy, cast(found.step * fall, sy.dtype), is_usable)
        memory = automatically_sharded(self._learn, memory, memory, secant)
        # There is nothing to find where no element can go downhill.
        failed = may_search & ~has_moved & (each(abs, descent(grad, room)).sum() != 0)
        failed |= ~jnp.isfinite(found.value)

        def written(tree: Tree, vector: Vector) -> Tree:
            return layout.write(tree, scattered(flow, vector))

        state = SearchState(
            steps=jnp.where(value == jnp.inf, state.steps, safe_increment(state.steps)),
            age=jnp.where(failed, 0, jnp.where(is_usable, safe_increment(memory.age), memory.age)),
            evaluations=state.evaluations + found.evaluations,
            failed=failed,
            value=cast(found.value, state.value.dtype),
            grad=written(state.grad, found.grad),
            pairs={k: written(state.pairs[k], stack) for k, stack in memory.pairs.items()},
            curvature=memory.curvature,
        )
        moved = flow.moved_to(scattered(flow, new))
        return moved if box is None else moved.extended(_projection(flow, box)), state

    def _roles(self, layout: Layout, params: Leaves) -> dict[str, Leaves]:
        return {"trains": params}


def gathered(flow: Flow, leaves: Leaves) -> Vector:
    """Those of `leaves` whose parameters have a gradient."""
    return Vector([x for x, grad in zip(leaves, flow.updates) if grad is not None])


def scattered(flow: Flow, vector: Vector) -> Leaves:
    leaves = iter(vector.leaves)
    return [None if grad is None else next(leaves) for grad in flow.updates]


def descent(grad: Vector, room: Box | None) -> Vector:
    """Minus the gradient, and 0 where a bound blocks that."""
    down = grad * -1
    return down if room is None else down.where(each(lambda x: x != 0, room.ahead(down)))


def _gradient(flow: Flow) -> Vector:
    """In another library's chain, only `grad=` is sure to be the loss's own."""
    given = flow.extra.get("grad")
    leaves = flow.updates if given is None else flow.layout.read(given, "gradients in grad=")
    leaves = zero_frozen(flow, combine(flow.updates, leaves))
    return gathered(flow, map_leaves(cast_like, leaves, flow.params))


def _evaluator(flow: Flow) -> Callable[[Vector], tuple[Array, Vector]]:
    value_fn, layout = flow.extra["value_fn"], flow.layout
    named = list(inspect.signature(value_fn).parameters)[1:]
    keywords = {name: flow.extra[name] for name in named if name in flow.extra}

    def loss(x: Vector) -> Array:
        return value_fn(layout.build(combine(layout.leaves, scattered(flow, x))), **keywords)

    def evaluate(x: Vector) -> tuple[Array, Vector]:
        value, grad = jax.value_and_grad(loss)(x)
        return value, gathered(flow, zero_frozen(flow, scattered(flow, grad)))

    return evaluate


def _along(
    direction: Vector,
    x: Vector,
    box: Box | None,
    evaluate: Callable[[Vector], tuple[Array, Vector]],
    value: Array,
    grad: Vector,
    first: Array,
) -> tuple[Vector, Found]:
    reach = None if box is None else box.seen_from(x).reach(direction)

    def point(step: Array) -> Vector:
        moved = x + direction * step
        if box is None or reach is None:
            return moved
        # Rounding would leave an element just short of its bound, or just past it.
        ends = moved, reach, box.ahead(direction)
        return box.clip(each(lambda x, t, bound: jnp.where(step >= t, bound, x), *ends))

    def at(step: Array) -> tuple[Array, Vector, Array]:
        new_value, new_grad = evaluate(point(step))
        # The path bends along the bounds, so one search can bring many elements to theirs.
        onwards = direction if reach is None else direction.where(each(lambda t: step <= t, reach))
        return not_differentiable(new_value), new_grad, new_grad @ onwards

    def least_step(x: Array, d: Array) -> Array:
        return jnp.where(d == 0, jnp.inf, jnp.finfo(x.dtype).eps * abs(x / d))

    longest = jnp.array(jnp.inf)
    if reach is not None:
        longest = reach.where(each(lambda d: d != 0, direction)).max()
    limits = each(least_step, x, direction).min(), longest
    found = search(at, value, grad, grad @ direction, first, limits)
    return either(found.step > 0, point(found.step), x), found


def _projection(flow: Flow, box: Box) -> Projection:
    """Keeps the parameters within bounds even after the caller of `update` has rounded a sum."""

    def clip(params: Tree) -> Tree:
        x = gathered(flow, flow.layout.read(params, "parameters"))
        return flow.layout.build(scattered(flow, box.clip(x)))

    return Projection(clip, flow.layout, present(flow.updates), present(flow.updates))
