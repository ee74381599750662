"""The loop of `minimize`.

It steps until progress ends, which makes one *round*. With a `tolerance`, that is all. Without one,
`verdict.py` then examines the point. A search goes on for another round with what that has shown:
how much of a change in the loss is only rounding, and a natural unit for each element. It ends
after a round that gains nothing. Any other optimizer goes on until it is at a minimum.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.dtypes import cast, standard_promotion
from optx._arrays.sharding import full_like, on_device, untracked, vary_like
from optx._config.arguments import Scalar, Tree
from optx._core.edge import trainable
from optx._core.records import rewritten
from optx._core.transformation import Transformation
from optx._smooth.checks import not_differentiable
from optx._smooth.constraints import nearest_allowed, projected_gradient, within_bounds
from optx._smooth.method import GuidedLoss, QuasiNewton, SearchState, full_precision, search_in
from optx._smooth.result import Minimum
from optx._smooth.units import adapted, first_units, rounded, with_measured
from optx._smooth.vectors import Packing, Vector, each, either
from optx._smooth.verdict import VISIBLE, Point, Verdict, examine, resolution
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, map_leaves, pick
from optx._versions import manual_axes

_PATIENCE = 10  # steps in a row that lower neither the loss nor its gradient
_CRAWL = 128  # see `_off_the_walls`
_SLACK = 4  # a search distrusts changes in the loss of up to this many times the measured rounding


class _Progress(NamedTuple):
    lowest: Array  # loss in this round
    least: Array  # size of the gradient in this round
    idle: Array  # steps since either fell; negative while the next examination has to wait


class _Run(NamedTuple):
    """What the loop carries from step to step."""

    x: Vector
    state: Tree
    value: Array
    grad: Vector
    size: Array  # of the projected gradient
    units: Vector | None
    noise: Array
    progress: _Progress
    crawled: Array  # steps whose own slope was within the tolerance
    steps: Array
    evaluations: Array


class _Rounds(NamedTuple):
    """What it carries from round to round."""

    run: _Run
    is_first: Array
    seems_minimum: Array
    is_minimum: Array  # it seems so, and another round would gain nothing
    goes_on: Array


class Problem:
    """A loss and a transformation, with the positions of the leaves that move."""

    def __init__(
        self,
        loss: Callable[[Tree], tuple[Array, Tree]],
        tx: Transformation,
        layout: Layout,
        moving: list[int],
        max_steps: Scalar,
        tolerance: Scalar | None,
    ) -> None:
        self._loss, self._tx, self._layout, self._moving = loss, tx, layout, moving
        self._max_steps, self._tolerance = max_steps, tolerance
        packing = Packing(pick(trainable(layout), moving))
        self._pack, self._unpack = packing.pack, packing.unpack
        self._searches = bool(tx._chain.find(QuasiNewton))
        self._eps = 0.0  # of the loss's dtype, which is known once it has been traced

    def solve(self, has_aux: bool) -> Minimum:
        self._check_alone()
        run = self._first_run()
        typical = each(lambda x: jnp.where(x == 0, 1, abs(x)), run.x)
        if self._tolerance is None:
            run, converged = self._rounds(run, typical)
        else:
            run = self._round(run, typical, jnp.array(True))
            converged = jnp.isfinite(run.value) & (run.size <= self._tolerance)
        value: Any = run.value
        count = run.evaluations
        if has_aux:
            with self._precision():
                value, count = (run.value, self._loss(self._params(run.x))[1]), count + 1
        state = run.state
        if self._searches:  # this is how the result tells a stall from the end of `max_steps`
            has_stalled = ~converged & ((run.steps < self._max_steps) | ~_is_finite(run))
            state = _with_search(state, failed=has_stalled)
        return Minimum(self._unpack(run.x), state, value, run.steps, count, converged)

    def _first_run(self) -> _Run:
        state = self._tx.init(self._layout.tree)
        x = self._vector(within_bounds(self._tx, self._layout.tree, state, projects=True))
        zero, unknown = jnp.int32(0), jnp.array(jnp.inf, float)
        run = _Run(
            x=x,
            state=state,
            value=unknown,
            grad=each(jnp.zeros_like, x),
            size=unknown,
            units=first_units(x) if self._searches else None,
            noise=jnp.zeros_like(unknown),
            progress=_Progress(unknown, unknown, zero),
            crawled=zero,
            steps=zero,
            evaluations=zero,
        )
        if manual_axes():
            # Under `shard_map`, a loss that differs between devices makes separate problems.
            run = vary_like(run, [jax.eval_shape(self._value, self._params(x)), *x.leaves])
        if self._searches:  # it evaluates the start itself, which saves compiling the loss again
            return run
        value, grad = not_differentiable(self._evaluate(run.x))
        size = _largest(self._projected(run.x, grad, run.state))
        return run._replace(value=value, grad=grad, size=size, evaluations=run.evaluations + 1)

    def _check_alone(self) -> None:
        """Under `pmap`, `jax.grad` of a mean over devices is only each device's own part."""
        if untracked(manual_axes()):
            from optx._compile.jaxprs import communicates

            if communicates(lambda: self._value(self._layout.tree)):
                raise ValueError(
                    "minimize is under pmap, or shard_map with check_vma=False, and its loss "
                    "communicates. Shard the data under jit, or use make_step with axis_name."
                )

    # Rounds

    def _rounds(self, first: _Run, typical: Vector) -> tuple[_Run, Array]:
        """The last run, and whether it is at a minimum."""

        def advance(old: _Rounds) -> _Rounds:
            run = self._round(old.run, typical, old.goes_on)
            # The steps may run out while a search only polishes a minimum that it has found.
            is_due = old.goes_on & _is_finite(run) & (self._has_settled(run) | old.seems_minimum)
            is_new = old.is_first | each(jnp.not_equal, run.x, old.run.x).any()
            verdict = self._examine(run, typical, is_due & is_new)
            seems_minimum = jnp.where(is_new, verdict.is_minimum, old.seems_minimum)
            if self._searches:
                has_gained = old.run.value - run.value > VISIBLE * verdict.noise
                wants_more = has_gained & (run.size > 0)
            else:
                wants_more = ~seems_minimum
            return _Rounds(
                run=self._next_round(run, verdict),
                is_first=no,
                seems_minimum=seems_minimum,
                is_minimum=seems_minimum & ~wants_more,
                goes_on=wants_more & is_due & (run.steps < self._max_steps),
            )

        no = vary_like(jnp.array(False), [first.value])
        end = lax.while_loop(lambda x: x.goes_on, advance, _Rounds(first, ~no, no, no, ~no))
        return end.run, end.is_minimum

    def _round(self, run: _Run, typical: Vector, is_wanted: Array) -> _Run:
        def goes_on(run: _Run) -> Array:
            has_time = (run.steps < self._max_steps) & ~self._has_settled(run)
            return is_wanted & ((run.evaluations == 0) | _is_finite(run) & has_time)

        step = self._search_step if self._searches else self._plain_step
        return lax.while_loop(goes_on, lambda run: step(run, typical, goes_on(run)), run)

    def _has_settled(self, run: _Run) -> Array:
        is_idle = run.progress.idle >= _PATIENCE
        if self._tolerance is not None:
            return (run.size <= self._tolerance) | is_idle & self._searches
        return is_idle | (run.size == 0) & (run.progress.idle >= 0)

    def _examine(self, run: _Run, typical: Vector, is_wanted: Array) -> Verdict:
        def probe(target: Vector) -> Point:
            here, targets = Layout(self._params(run.x)), self._unpack(target)
            with standard_promotion():
                allowed = nearest_allowed(self._tx, here, targets, run.state)
            value, grad, _ = self._evaluate_if_new(x := self._pack(allowed), run)
            return Point(x, value, self._projected(x, grad, run.state))

        at = Point(run.x, run.value, self._projected(run.x, run.grad, run.state))
        # An element that a bound holds heads into that bound, and so stays where it is.
        slopes = each(lambda own, whole: jnp.where(own == 0, whole, own), at.grad, run.grad)
        heading = each(lambda g: jnp.where(g > 0, -1, 1).astype(g.dtype), slopes)
        return examine(probe, at, heading, typical, self._eps, is_wanted)

    def _next_round(self, run: _Run, verdict: Verdict) -> _Run:
        run = run._replace(evaluations=run.evaluations + verdict.evaluations)
        if not self._searches:
            # It may be idle for long, as in a warm-up, so the next look waits for twice the steps.
            return run._replace(progress=run.progress._replace(idle=-1 - run.steps))
        fresh = _Progress(run.value, full_like(run.size, jnp.inf), full_like(run.steps, 0))
        units = run.units and with_measured(run.units, verdict.units)
        return run._replace(units=units, noise=_SLACK * verdict.noise, progress=fresh)

    # Steps

    def _moved(self, run: _Run, is_running: Array) -> tuple[Vector, Tree]:
        units = None if run.units is None else self._unpack(rounded(run.units))
        loss = GuidedLoss(self._value, units, run.noise) if self._searches else self._value
        # Under `vmap`, a problem that is done still comes here. With no loss, it does not search.
        extra = {"value": jnp.where(is_running, run.value, jnp.nan), "value_fn": loss}
        grads = self._layout.build(self._unpack(run.grad))
        if "*" in self._tx._chain.keywords:
            extra["grad"] = grads
        params, state = self._tx.step(grads, self._params(run.x), run.state, **extra)
        return self._vector(params), state

    def _plain_step(self, run: _Run, typical: Vector, is_running: Array) -> _Run:
        x, state = self._moved(run, is_running)
        value, grad, has_moved = self._evaluate_if_new(x, run)
        new = run._replace(
            x=x,
            state=state,
            value=value,
            grad=grad,
            size=_largest(self._projected(x, grad, state)),
            steps=run.steps + 1,
            evaluations=run.evaluations + cast(has_moved, jnp.int32),
        )
        return new._replace(progress=self._progress(run, new, typical, jnp.int32(1)))

    def _search_step(self, run: _Run, typical: Vector, is_running: Array) -> _Run:
        x, state = self._moved(run, is_running)
        before, after = search_in(run.state), search_in(state)
        assert before is not None and after is not None
        grad, count = self._vector(after.grad), after.evaluations - before.evaluations
        # Evaluating the start is no step, and nor is a failed try in a later round.
        is_step = (run.evaluations > 0) & ~(after.failed & (run.noise > 0))
        new = run._replace(
            x=x,
            state=state,
            value=after.value,
            grad=grad,
            size=_largest(self._projected(x, grad, state)),
            units=run.units and adapted(run.units, x - run.x, grad - run.grad),
            steps=run.steps + cast(is_step, jnp.int32),
            evaluations=jnp.maximum(run.evaluations + count, 1),
        )
        progress = self._progress(run, new, typical, jnp.minimum(count, 1))
        # A search that failed straight down the gradient would only repeat itself.
        idle = jnp.where(after.failed & (before.age == 0), _PATIENCE, progress.idle)
        return self._off_the_walls(run, new._replace(progress=progress._replace(idle=idle)), after)

    def _off_the_walls(self, old: _Run, new: _Run, search: SearchState) -> _Run:
        """Restarts a search that crawls along a valley whose floor is level within the tolerance.

        In a curved valley each step ends a little way up a wall, where the gradient is steep, and
        so would never meet the tolerance. Steps straight down the gradient reach the floor. In case
        that is not level after all, each restart waits twice as long as the one before.
        """
        if self._tolerance is None or new.units is None:
            return new
        length = cast(each(abs, new.x - old.x).sum(), new.value.dtype)
        is_level = old.value - new.value < cast(self._tolerance, length.dtype) * length
        crawled = old.crawled + cast(is_level, jnp.int32)
        restarts = is_level & (crawled >= _CRAWL) & (lax.population_count(crawled) == 1)
        return new._replace(
            state=_with_search(new.state, age=jnp.where(restarts, 0, search.age)),
            units=either(restarts, first_units(new.x), new.units),
            crawled=crawled,
        )

    def _progress(self, old: _Run, new: _Run, typical: Vector, tries: Array) -> _Progress:
        lowest, least, idle = old.progress
        is_lower, is_flatter = new.value < lowest - old.noise, new.size < least
        has_advanced = is_lower | is_flatter
        if self._tolerance is None:
            # A minimum at exactly 0 can be approached until the loss underflows.
            moves = each(lambda a, b, t: abs(a - b) > resolution(a, t), new.x, old.x, typical)
            has_advanced &= moves.any() | (old.evaluations == 0)
        return _Progress(
            lowest=jnp.where(is_lower, new.value, lowest),
            least=jnp.where(is_flatter, new.size, least),
            idle=jnp.where(has_advanced, jnp.minimum(idle + tries, 0), idle + tries),
        )

    # The loss

    def _precision(self) -> contextlib.AbstractContextManager[object]:
        return full_precision() if self._searches else contextlib.nullcontext()

    def _value(self, params: Tree) -> Array:
        value = self._loss(params)[0]
        self._eps = float(jnp.finfo(value.dtype).eps)
        return value

    def _evaluate(self, x: Vector) -> tuple[Array, Vector]:
        with self._precision():
            value, grad = jax.value_and_grad(lambda x: self._value(self._params(x)))(x)
        return cast(value, jnp.result_type(float)), grad

    def _evaluate_if_new(self, x: Vector, run: _Run) -> tuple[Array, Vector, Array]:
        is_new = each(jnp.not_equal, x, run.x).any()
        value, grad = lax.cond(is_new, lambda: self._evaluate(x), lambda: (run.value, run.grad))
        return value, grad, is_new

    def _projected(self, x: Vector, grad: Vector, state: Tree) -> Vector:
        layout, grads = Layout(self._params(x)), self._unpack(grad)
        with standard_promotion():
            own = projected_gradient(self._tx, layout, grads, state)
        return self._pack(map_leaves(jnp.zeros_like, grads) | own)

    def _params(self, x: Vector) -> Tree:
        return self._layout.replace(self._unpack(x))

    def _vector(self, tree: Tree) -> Vector:
        leaves: Arrays = pick(self._layout.read(tree, "parameters"), self._moving)
        return self._pack(map_leaves(lambda x: cast(on_device(x), x.dtype), leaves))


def _with_search(state: Tree, **fields: Any) -> Tree:
    return rewritten(state, lambda _, x: x._replace(**fields) if isinstance(x, SearchState) else x)


def _largest(grad: Vector) -> Array:
    with standard_promotion():
        size = each(lambda g: jnp.where(jnp.isnan(g), jnp.inf, abs(g)), grad).max()
    return cast(size, jnp.result_type(float))


def _is_finite(run: _Run) -> Array:
    return jnp.isfinite(run.value) & jnp.isfinite(run.size)
