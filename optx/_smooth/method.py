"""What the smooth solvers share: a step takes a direction, searches along it, and learns from that.

A subclass of `QuasiNewton` supplies the direction and the learning. The search evaluates the loss
itself, through the caller's `value_fn=`, and the link lands the parameters at the point it finds.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import difference
from optx._arrays.counters import counter, safe_increment
from optx._arrays.dtypes import cast
from optx._arrays.sharding import automatically_sharded, cast_like, full_like, vary_like
from optx._config.arguments import Tree, is_staging
from optx._core.checker import Effect, Trait
from optx._core.flow import Flow
from optx._core.link import Node
from optx._core.plan import Plan, Projection
from optx._core.records import record, records_with_paths
from optx._core.transformation import Transformation
from optx._smooth.checks import check_alone, check_dtypes, check_value, not_differentiable
from optx._smooth.search import Found, search
from optx._smooth.vectors import Box, Vector, each, either
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, map_leaves, pick

T = TypeVar("T")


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

    def after_edit(self) -> "SearchState":
        """This record for parameters that were set from outside.

        An infinite value tells `optax.value_and_grad_from_state` that the gradient is stale too.
        The curvature was measured somewhere else, so the next step starts afresh.
        """
        return self._replace(
            age=full_like(self.age, 0),
            failed=full_like(self.failed, False),
            value=full_like(self.value, jnp.inf),
        )


@dataclasses.dataclass(frozen=True)
class GuidedLoss:
    """A `value_fn` that also carries what `minimize` has learnt, for which a record has no room."""

    function: Callable[[Tree], Array]
    units: Arrays | None  # a natural length for each element, if they may differ
    noise: Array | float  # the largest change in the loss that may be only rounding

    def __call__(self, params: Tree) -> Array:
        return self.function(params)


class Memory(NamedTuple):
    """The part of the state that a method reads and writes."""

    age: Array
    pairs: dict[str, Vector]
    curvature: Array
    units: Vector | None  # the first guess at the inverse Hessian is a multiple of their squares

    def in_units(self, v: Vector) -> Vector:
        return v if self.units is None else v * self.units

    def downhill(self, grad: Vector) -> Vector:
        """The steepest step that is one unit long, for when there is nothing else to go by."""
        grad = self.in_units(grad)
        return self.in_units(grad * (-1 / grad.norm()))


class Secant(NamedTuple):
    """What a step has shown of the curvature."""

    s: Vector  # the change in the parameters
    y: Vector  # the change in the gradient
    sy: Array
    scale: Array  # `s·y / y·y`, the multiple of the identity that best fits the inverse Hessian
    sbs: Array  # what the method had expected `sy` to be
    is_usable: Array


class QuasiNewton(Transformation):
    """The base of links that search along a direction."""

    _record = SearchState
    _effect = Effect.CHOOSES
    _traits = (Trait.MOVES,)
    _keywords = ("value", "value_fn")

    def _empty(self, params: Arrays) -> tuple[dict[str, Arrays], Array]:
        """The pairs and the curvature before any step."""
        raise NotImplementedError

    def _direction(self, memory: Memory, grad: Vector, room: Box | None) -> Vector:
        raise NotImplementedError

    def _learn(self, memory: Memory, secant: Secant) -> Memory:
        raise NotImplementedError

    def _first_trial(self, steps: Array) -> Any:
        return 1.0

    def _bounds(self, layout: Layout, params: Arrays) -> list[Arrays] | None:
        """The lower and the upper bound of each leaf, if the method has any."""
        return None

    def _check_size(self, state: SearchState, size: int) -> None:
        """Refuses a state that cannot serve this many parameters."""

    def _bind(self, plan: Plan, leaves: Arrays) -> Node:
        plan.on_all_rows.add(self._name)
        bounds, projections = self._bounds(plan.layout, leaves), []
        if bounds is not None:  # they must hold even after the caller of `update` has rounded a sum
            own = pick(leaves, plan.grads)
            projections = [Projection(functools.partial(_clipped, bounds), own, own)]
            plan.projections += projections

        def init(params: Arrays) -> SearchState:
            check_dtypes(self._name, plan.layout, params)
            pairs, curvature = self._empty(params)
            state = SearchState(
                steps=counter(),
                age=counter(),
                evaluations=counter(),
                failed=jnp.array(False),
                value=jnp.array(jnp.inf, float),  # the loss may be wider than the parameters
                grad=map_leaves(lambda p: full_like(p, 0), params),
                pairs=pairs,
                curvature=curvature,
            )
            return vary_like(state, params.values())

        def check(state: SearchState) -> None:
            moving = pick(leaves, plan.live)
            check_alone(self, plan)
            plan.require_params(self)
            check_dtypes(self._name, plan.layout, moving)
            plan.check_kept(self, state.grad, leaves)
            if moving:
                check_value(self, plan, moving)
                self._check_size(state, sum(x.size for x in moving.values()))

        def run(flow: Flow, state: SearchState) -> tuple[Flow, SearchState]:
            if not flow.updates:
                return flow, state
            moving = pick(flow.params, flow.updates)
            box = None if bounds is None else box_for(plan, bounds, moving)
            # As a Python number, the value would be a constant, and each step a new program.
            extra = {**flow.extra, "value": jnp.asarray(flow.extra["value"])}
            search = functools.partial(self._search, flow._replace(extra=extra), state, moving, box)
            targets, new = _compiled(search)
            kept = flow.revert_if_skipped((new.grad, new.pairs), (state.grad, state.pairs))
            flow = flow.with_results(flow.results_at(targets, projections))
            return flow, new._replace(grad=kept[0], pairs=kept[1])

        return Node(leaves, run, init, check, roles=lambda: {"trains": leaves})

    def _search(
        self, flow: Flow, state: SearchState, moving: Arrays, box: Box | None
    ) -> tuple[Arrays, SearchState]:
        """Where the `moving` parameters go, and the state with what that step has shown."""
        given, whole_grad = Vector.of(moving, moving), Vector.of(_gradient(flow), moving)
        value = not_differentiable(cast(jnp.asarray(flow.extra["value"]), jnp.result_type(float)))
        pairs = {name: Vector.of(stack, moving) for name, stack in state.pairs.items()}
        loss = flow.extra["value_fn"]
        units, noise = (loss.units, loss.noise) if isinstance(loss, GuidedLoss) else (None, 0.0)
        memory = Memory(
            state.age, pairs, state.curvature, Vector.of(units, moving) if units else None
        )

        def unfrozen(v: Vector) -> Vector:
            return Vector.of(flow.plan.unless_frozen(v.at(moving), lambda i: -0.0), moving)

        def usable(grad: Vector, x: Vector) -> Vector:
            """The gradient, less what is frozen, or is infinite and held back by a bound."""
            return unfrozen(grad if box is None else grad.where(_is_free(grad, x, box)))

        x, room = given, None
        if box is not None:  # from outside, the whole step is the way in
            x = box.clip(given)
            room = Box(*(side.where(_is_free(whole_grad, x, box)) for side in box.seen_from(x)))
            value = jnp.where(each(jnp.not_equal, x, given).sum() == 0, value, jnp.inf)
        grad = usable(whole_grad, x)
        # The memory may hold moves of a part that has been frozen since.
        direction = unfrozen(automatically_sharded(self._direction, grad, memory, grad, room))
        first = jnp.asarray(self._first_trial(state.steps), x.dtype)
        may_search = (value != jnp.inf) & (first > 0)
        direction = each(lambda d: jnp.where(may_search, d, 0), direction)
        new, found = _along(
            direction, x, box, _evaluator(flow), usable, (value, whole_grad), first, noise
        )

        s, y = each(difference, new, x), usable(found.grad, new) - grad
        sy, has_moved = s @ y, found.step > 0
        scale = secant_scale(y, sy)
        fall = -found.step * (grad @ direction)
        is_usable = (
            has_moved & (sy > jnp.finfo(x.dtype).eps * fall) & jnp.isfinite(scale + 1 / scale)
        )
        secant = Secant(s, y, sy, scale, cast(found.step * fall, sy.dtype), is_usable)
        memory = automatically_sharded(self._learn, memory, memory, secant)
        # There is nothing to find where no element can go downhill.
        failed = may_search & ~has_moved & (each(abs, descent(grad, room)).sum() != 0)
        failed |= ~jnp.isfinite(found.value)

        return new.at(moving), SearchState(
            steps=jnp.where(value == jnp.inf, state.steps, safe_increment(state.steps)),
            age=jnp.where(failed, 0, jnp.where(is_usable, safe_increment(memory.age), memory.age)),
            evaluations=state.evaluations + found.evaluations,
            failed=failed,
            value=cast(found.value, state.value.dtype),
            grad=state.grad | found.grad.at(moving),
            pairs={k: state.pairs[k] | stack.at(moving) for k, stack in memory.pairs.items()},
            curvature=memory.curvature,
        )


def search_in(state: Tree) -> SearchState | None:
    return next((x for _, x in records_with_paths(state) if isinstance(x, SearchState)), None)


def secant_scale(y: Vector, sy: Array) -> Array:
    """`s·y / y·y`. The latter is in the square of the loss's units, and so might overflow."""
    return 1 / (y * (1 / sy) @ y)


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """Stops an accelerator from rounding the factors of a product, unless the user has chosen."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def _compiled(function: Callable[[], T]) -> T:
    """`function()`. Without `jit`, its loops would otherwise compile again on every step."""
    if is_staging():
        return function()
    from optx._compile.reuse import run_compiled

    return run_compiled(function)


def box_for(plan: Plan, bounds: list[Arrays], params: Arrays) -> Box:
    """The bounds of `params`. Both bounds of a frozen part are at its value."""
    sides = (plan.unless_frozen(pick(side, params), params.__getitem__) for side in bounds)
    return Box(*(Vector.of(side, params) for side in sides))


def _clipped(bounds: list[Arrays], params: Arrays) -> Arrays:
    box = Box(*(Vector.of(side, params) for side in bounds))
    return box.clip(Vector.of(params, params)).at(params)


def descent(grad: Vector, room: Box | None) -> Vector:
    """Minus the gradient, and 0 where a bound blocks that."""
    down = grad * -1
    return down if room is None else down.where(each(lambda x: x != 0, room.ahead(down)))


def _is_free(grad: Vector, x: Vector, box: Box) -> Vector:
    """False where an infinite slope presses an element against its bound, as `sqrt` does at 0."""
    return each(lambda g, x, end: ~jnp.isinf(g) | (x != end), grad, x, box.ahead(grad * -1))


def _gradient(flow: Flow) -> Arrays:
    """In another library's chain, only `grad=` is sure to be the loss's own."""
    grads = flow.updates
    if (given := flow.extra.get("grad")) is not None:
        grads = grads | pick(flow.plan.layout.read(given, "gradients in grad="), grads)
    return map_leaves(cast_like, grads, flow.params)


def _evaluator(flow: Flow) -> Callable[[Vector], tuple[Array, Vector]]:
    """The loss and its gradient, as a function of the leaves that move."""
    value_fn, plan, moving = flow.extra["value_fn"], flow.plan, list(flow.updates)
    named = list(inspect.signature(value_fn).parameters)[1:]
    keywords = {name: flow.extra[name] for name in named if name in flow.extra}

    def loss(x: Vector) -> Array:
        return value_fn(plan.layout.replace(x.at(moving)), **keywords)

    def evaluate(x: Vector) -> tuple[Array, Vector]:
        with full_precision():
            return jax.value_and_grad(loss)(x)

    return evaluate


def _along(
    direction: Vector,
    x: Vector,
    box: Box | None,
    evaluate: Callable[[Vector], tuple[Array, Vector]],
    usable: Callable[[Vector, Vector], Vector],
    start: tuple[Array, Vector],
    first: Array,
    noise: Array | float,
) -> tuple[Vector, Found]:
    """Searches along `direction` from `x`, whose loss and gradient are `start`."""
    value, grad = start
    reach = None if box is None else box.seen_from(x).reach(direction)

    def point(step: Array) -> Vector:
        moved = x + direction * step
        if box is None or reach is None:
            return moved
        # Rounding would leave an element just short of its bound, or just past it.
        ends = moved, reach, box.ahead(direction)
        return box.clip(each(lambda x, t, bound: jnp.where(step >= t, bound, x), *ends))

    def at(step: Array) -> tuple[Array, Vector, Array]:
        new_value, new_grad = evaluate(new := point(step))
        # The path bends along the bounds, so one search can bring many elements to theirs.
        onwards = direction if reach is None else direction.where(each(lambda t: step <= t, reach))
        return not_differentiable(new_value), new_grad, usable(new_grad, new) @ onwards

    def least_step(x: Array, d: Array) -> Array:
        return jnp.where(d == 0, jnp.inf, jnp.finfo(x.dtype).eps * abs(x / d))

    longest = jnp.array(jnp.inf)
    if reach is not None:
        longest = reach.where(each(lambda d: d != 0, direction)).max()
    limits = each(least_step, x, direction).min(), longest
    found = search(at, value, grad, usable(grad, x) @ direction, first, limits, noise)
    return either(found.step > 0, point(found.step), x), found
