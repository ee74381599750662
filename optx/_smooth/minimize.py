"""`minimize`: any transformation in one compiled loop, until the gradient vanishes.

It must not evaluate a loss outside its bounds, nor count a gradient that a bound holds back. The
functions at the end ask a plan for those bounds and projections.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.dtypes import cast, standard_promotion, wide_dtype
from optx._arrays.sharding import on_device, untracked, vary_like
from optx._config.arguments import Scalar, Tree, Whole, Within
from optx._core.chain import as_link
from optx._core.checker import Effect, Trait, leaves_meeting
from optx._core.edge import is_equinox_setting, trainable
from optx._core.flow import STEP, Flow
from optx._core.records import records_with_paths
from optx._core.transformation import Transformation
from optx._smooth.checks import check_dtypes, not_differentiable
from optx._smooth.method import QuasiNewton, SearchState, box_for, descent
from optx._smooth.vectors import Vector, each
from optx._stored import stored
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, is_array, map_leaves, pick

_PATIENCE = 10  # searches in a row that lower neither the loss nor its gradient


@stored
class Minimum(NamedTuple):
    params: Tree
    state: Tree
    value: Array
    steps: Array
    evaluations: Array
    converged: Array


def minimize(
    loss: "Callable[..., Any]",
    params: Tree,
    tx: Any,
    *args: Any,
    max_steps: "Scalar" = 1000,
    tolerance: "Scalar" = 1e-6,
) -> Minimum:
    """Steps `tx` on `loss(params, *args)` in one compiled loop, and evaluates no point twice.

    It stops when no element of the gradient exceeds `tolerance`, apart from what bounds, `project`
    or `freeze` hold back. Only then is `converged` true. It also stops after `max_steps`, if the
    loss is not finite, and if a line search can get no lower, which is the usual end in float32.

    Each call traces the loss afresh, and compiles only if the program has changed: new arrays do
    not change it. To solve many problems at once, put it under `jit` or `vmap`.

    Args:
        loss: A function from the parameters and `args` to a real scalar.
        params: Where to start, in float32 or float64.
        tx: Any transformation, such as `lbfgs()` or `adam(0.01)`.
        *args: The loss's other arguments.
        max_steps: The most steps to take.
        tolerance: The size of gradient that counts as zero.

    Returns:
        A named tuple of `params`, `state`, `value`, `steps`, `evaluations` and `converged`. The
        count leaves out evaluations in a search from another library.

    Examples:
        >>> result = optx.minimize(lambda x, y: (x - y) ** 2, 0.0, optx.lbfgs(), 3.0)
        >>> print(result.params, result.converged)
        3.0 True
    """
    if not callable(loss):
        raise TypeError(
            f"minimize takes (loss, params, tx), and the loss is a function; got {loss!r}."
        )
    link = as_link("minimize: tx", tx)
    limits = (
        Whole(0)("minimize: max_steps", max_steps),
        Within("[0, inf)")("minimize: tolerance", tolerance),
    )
    if link._chain.having(Trait.UNSCALES):
        raise ValueError("minimize works in float32 or float64, so take loss_scale out.")
    layout, data = Layout(params), Layout(args)
    moving = link._plan(layout, differentiated(layout)).root.leaves
    if not moving:
        raise ValueError("minimize has no floating parameter to move. For 1, write 1.0.")
    check_dtypes("minimize", layout, moving)

    from optx._compile.reuse import run_compiled

    inputs, structure = jax.tree.flatten((layout.select(is_array) | moving, data.select(is_array)))

    def solve(*inputs: Array) -> Minimum:
        arrays, data_arrays = jax.tree.unflatten(structure, inputs)
        given, start = data.replace(data_arrays), Layout(layout.replace(arrays))
        problem = _Problem(lambda p: loss(p, *given), link, start, list(moving))
        return problem.solve(list(inputs), *limits)

    result = run_compiled(solve, inputs)
    return result._replace(params=layout.replace(result.params))


class _Run(NamedTuple):
    """What the loop carries from step to step."""

    x: Arrays
    state: Tree
    value: Array
    grads: Arrays
    size: Array  # of the projected gradient
    least: Array  # size so far
    idle: Array  # searches since the last progress
    steps: Array
    evaluations: Array


class _Problem:
    """A loss and a transformation, with the positions of the leaves that move."""

    def __init__(
        self, loss: Callable[[Tree], Array], tx: Transformation, layout: Layout, moving: list[int]
    ) -> None:
        self._loss, self._tx, self._layout, self._moving = loss, tx, layout, moving
        self._searches = bool(tx._chain.find(QuasiNewton))

    def solve(self, given: list[Array], max_steps: Scalar, tolerance: Scalar) -> Minimum:
        self._check_alone()
        state = self._tx.init(self._layout.tree)
        x = self._leaves(within_bounds(self._tx, self._layout.tree, state, projects=True))
        grads, zero, unknown = (
            map_leaves(jnp.zeros_like, x),
            jnp.int32(0),
            jnp.array(jnp.inf, float),
        )
        run = _Run(x, state, unknown, grads, unknown, unknown, zero, zero, zero)
        step = self._search_step if self._searches else self._plain_step
        if not self._searches:  # a search evaluates the start itself, so the loss compiles once
            value, grads = not_differentiable(self._evaluate(x))
            size = self._size(x, grads, state)
            run = run._replace(value=value, grads=grads, size=size, evaluations=zero + 1)

        def goes_on(run: _Run) -> Array:
            is_finite = jnp.isfinite(run.value) & jnp.isfinite(run.size)
            has_time = (run.steps < max_steps) & (run.idle < _PATIENCE)
            return (run.evaluations == 0) | is_finite & has_time & (run.size > tolerance)

        run = lax.while_loop(goes_on, lambda run: step(run, goes_on(run)), vary_like(run, given))
        converged = jnp.isfinite(run.value) & (run.size <= tolerance)
        return Minimum(run.x, run.state, run.value, run.steps, run.evaluations, converged)

    def _check_alone(self) -> None:
        """Under `pmap`, `jax.grad` of a mean over devices is only each device's own part."""
        if untracked(jax.sharding.get_abstract_mesh().manual_axes):
            from optx._compile.jaxprs import communicates

            if communicates(lambda: self._value(self._layout.tree)):
                raise ValueError(
                    "minimize is under pmap, or shard_map with check_vma=False, and its loss "
                    "communicates. Shard the data under jit, or use make_step with axis_name."
                )

    def _moved(self, run: _Run, is_running: Array) -> tuple[Arrays, Tree]:
        # Under `vmap`, a problem that is done still comes here. With no loss, it does not search.
        extra = {"value": jnp.where(is_running, run.value, jnp.nan), "value_fn": self._value}
        grads = self._layout.build(run.grads)
        if "*" in self._tx._chain.keywords:
            extra["grad"] = grads
        params, state = self._tx.step(grads, self._params(run.x), run.state, **extra)
        return self._leaves(params), state

    def _plain_step(self, run: _Run, is_running: Array) -> _Run:
        x, state = self._moved(run, is_running)
        has_moved = each(jnp.not_equal, _vector(x), _vector(run.x)).sum() > 0
        value, grads = lax.cond(
            has_moved, lambda: self._evaluate(x), lambda: (run.value, run.grads)
        )
        size, count = self._size(x, grads, state), run.evaluations + cast(has_moved, jnp.int32)
        return _Run(x, state, value, grads, size, run.least, run.idle, run.steps + 1, count)

    def _search_step(self, run: _Run, is_running: Array) -> _Run:
        x, state = self._moved(run, is_running)
        old, new = _search_in(run.state), _search_in(state)
        value, grads = new.value, map_leaves(on_device, self._leaves(new.grad))
        size = self._size(x, grads, state)
        idle = run.idle + cast(new.evaluations > old.evaluations, jnp.int32)
        idle = jnp.where((value < run.value) | (size < run.least), 0, idle)
        # A search that failed straight down the gradient would only repeat itself.
        idle = jnp.where(new.failed & (old.age == 0), _PATIENCE, idle)
        steps = run.steps + cast(run.evaluations > 0, jnp.int32)
        least, count = jnp.minimum(size, run.least), jnp.maximum(new.evaluations, 1)
        return _Run(x, state, value, grads, size, least, idle, steps, count)

    def _size(self, x: Arrays, grads: Arrays, state: Tree) -> Array:
        """The largest element of the projected gradient."""
        with standard_promotion():
            projected = _vector(projected_gradient(self._tx, Layout(self._params(x)), grads, state))
            size = each(lambda g: jnp.where(jnp.isnan(g), jnp.inf, abs(g)), projected).max()
        return cast(size, jnp.result_type(float))

    def _value(self, params: Tree) -> Array:
        value = self._loss(params)
        if not is_array(value) or value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
            got = jax.typeof(value).str_short() if is_array(value) else f"a {type(value).__name__}"
            raise TypeError(f"minimize: loss must return a real scalar, got {got}.")
        return cast(value, wide_dtype(value))

    def _evaluate(self, x: Arrays) -> tuple[Array, Arrays]:
        return jax.value_and_grad(lambda x: self._value(self._params(x)))(x)

    def _params(self, x: Arrays) -> Tree:
        return self._layout.replace(x)

    def _leaves(self, tree: Tree) -> Arrays:
        leaves = pick(self._layout.read(tree, "parameters"), self._moving)
        return map_leaves(lambda x: cast(x, x.dtype), leaves)


def _vector(leaves: Arrays) -> Vector:
    return Vector.of(leaves, leaves)


def _search_in(state: Tree) -> SearchState:
    return next(x for _, x in records_with_paths(state) if isinstance(x, SearchState))


def differentiated(layout: Layout) -> Arrays:
    return {i: x for i, x in trainable(layout).items() if not is_equinox_setting(layout, i)}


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
        # `x - free` would round a small gradient to zero.
        return jnp.where((allowed == free) | ~jnp.isfinite(grad), grad, x - allowed)

    free = map_leaves(jnp.subtract, x, grads)
    return map_leaves(projected, grads, x, free, flow.projected(free, plan.projections))


def _flow(tx: Transformation, layout: Layout, grads: Arrays, state: Tree) -> Flow:
    params = differentiated(layout)
    return Flow(tx._plan(layout, params, state, grads=grads).plan, STEP, params, {}, {}, {})
