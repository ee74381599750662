"""Guards: links that skip a step, such as one whose gradients are not finite.

A guard measures the gradients, and decides whether the step passes. It then runs its links in
either case, through `skip_unless`: on a skipped step they get zero gradients, and their state and
the parameters stay bit for bit what they were. `Guard._bind` is all of that. A subclass only says
how it decides.
"""

import functools
import operator
from collections.abc import Collection, Iterator
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.counters import at_step, counter, safe_increment
from optx._arrays.sharding import cast_like, on_device, sum_over_shards, vary_like
from optx._config.arguments import AxisName, Bound, Flag, Period, Scalar, Within, is_unchecked
from optx._config.base import check_in
from optx._core.chain import Inner, Wrapper
from optx._core.checker import Effect, Trait
from optx._core.flow import Flow
from optx._core.link import Link, Node
from optx._core.plan import Plan
from optx._core.records import Record, State, is_record, record
from optx._core.rule.state import rate_in_force
from optx._core.skipping import skip_unless, zeroed_unless
from optx._stored import is_builtin
from optx._trees.by_path import by_path
from optx._trees.leaves import Arrays
from optx._wrappers.accumulate import accumulate, is_valid_weight

_Scale = Annotated[Scalar, Within("[1e-30, 1e30]")]


class Guard(Wrapper):
    """The base of links that skip steps. Each has an `axis_name`, and counts its skips."""

    _traits: ClassVar[Collection[Trait]] = (Trait.SKIPS, Trait.GUARDS)

    def _first_record(self, params: Arrays, inner: State) -> Record:
        raise NotImplementedError

    def _judge(self, flow: Flow, state: Record, is_valid: Array) -> tuple[Flow, Array, Record]:
        """The flow for the links, whether the step passes, and the guard's own new fields.

        `is_valid` says whether the call's keywords and the links' hyperparameters make sense.
        """
        raise NotImplementedError

    def _check(self, plan: Plan, state: Record) -> None:
        """Refuses a record or a call that this kind of guard cannot work with."""

    def _bind(self, plan: Plan, leaves: Arrays) -> Node:
        axis_name, windows = self._fields()["axis_name"], self._inside.find(accumulate)
        plan.declare_axes(axis_name)
        plan.meet(self, leaves, Effect.READS)
        start, inner = len(plan.links), self._inside.bind(plan, leaves)
        inside = plan.links[start:]
        final = plan.final_from_here(inner.leaves)

        def init(params: Arrays) -> Record:
            state = self._first_record(params, inner.init(params))
            return vary_like(state, params.values(), axis_name)

        def check(state: Record) -> None:
            plan.check_axis_name(self, leaves)
            self._check(plan, state)

        def run(flow: Flow, state: Record) -> tuple[Flow, Record]:
            def run_inner(flow: Flow) -> tuple[Flow, State]:
                # Landing in here is what keeps a parameter's bits, and keeps it from overflowing.
                flow, new = inner.run(flow, state.inner)
                return flow.land(final()), new

            checks = [ok for x in inside for ok in _checks_of_numbers(x.link, x.record)]
            if any(window.weighted for window in windows):
                checks.append(is_valid_weight(jnp.asarray(flow.extra["weight"])))
            is_valid: Any = functools.reduce(operator.and_, checks, True)
            flow, passes, new = self._judge(flow, state, is_valid)

            flush = flow.extra.get("flush") if windows else None
            if flush is None:
                end, new_inner = skip_unless(passes, flow, run_inner)
            else:
                # A skipped call must still close its window, so it goes ahead as an empty call.
                end, new_inner = skip_unless(
                    passes | (flush != 0), _emptied(passes, flow), run_inner
                )
                end = end._replace(has_data=flow.has_data, has_value=flow.has_value)
            total = jnp.where(passes, state.total_skipped, safe_increment(state.total_skipped))
            in_a_row = jnp.where(passes, 0, safe_increment(state.consecutive_skipped))
            return end, new._replace(
                skipped=~passes, total_skipped=total, consecutive_skipped=in_a_row, inner=new_inner
            )

        return Node(inner.leaves, run, init, check)


def _checks_of_numbers(link: Link, state: Record) -> Iterator[Array]:
    """For each schedule or array among a link's arguments, whether this step can use its value.

    A NaN would spoil the state, and calling it 0 would stop training unnoticed. So would an
    infinity, which is right only as a bound. One on the first step, as in `t**-0.5`, does count
    as 0, since a skipped step does not advance the schedule.
    """
    steps = getattr(state, "steps", None) if is_record(state) else None
    for name, field in link._declared.items():
        value, is_rate = getattr(link, name), name == "learning_rate"
        if not is_rate and not (is_builtin(type(link)) and check_in(field.type, value)):
            continue
        is_schedule = callable(value) and steps is not None and not isinstance(value, by_path)
        if is_schedule:
            label, dtype = f"{link._name}: {name}", jax.dtypes.canonicalize_dtype(float)
            value = at_step(label, value, on_device(jnp.asarray(steps)), dtype)
        if is_rate and getattr(state, "pinned_rate", None) is not None:
            value = rate_in_force(value, on_device(jnp.asarray(state.pinned_rate)))
        if isinstance(value, Array) and not value.shape:
            yield ~jnp.isnan(value)
            if is_schedule and field.type != Bound:
                yield ~jnp.isinf(value) | (on_device(jnp.asarray(steps)) == 0)


def _emptied(passes: Array, flow: Flow) -> Flow:
    """`flow` as a call that has neither data nor a value, unless it passes."""
    has_data, has_value = (
        passes if x is None else passes & x for x in (flow.has_data, flow.has_value)
    )
    return zeroed_unless(passes, flow)._replace(has_data=has_data, has_value=has_value)


def _all_finite(flow: Flow, is_valid: Array, axis_name: AxisName) -> tuple[Flow, Array]:
    """One norm shows a NaN anywhere, and a clip inside can use the same norm."""
    flow, norm = flow.measured()
    return flow, on_all_devices(jnp.isfinite(norm.scaled) & is_valid, axis_name)


def on_all_devices(flag: Array | bool, axis_name: AxisName) -> Array:
    if flag is True or axis_name is None:
        return jnp.asarray(flag)
    return sum_over_shards((~jnp.asarray(flag)).astype(jnp.int32), axis_name) == 0


def no_skips() -> tuple[Array, Array, Array]:
    """The first `skipped`, `total_skipped` and `consecutive_skipped`."""
    return jnp.zeros((), bool), counter(), counter()


def skip_metrics(guard: Record) -> dict[str, Array]:
    names = ("skipped", "total_skipped", "consecutive_skipped")
    return {name: getattr(guard, name) for name in names}


@record(inner="inner")
class GuardState(NamedTuple):
    skipped: Array
    total_skipped: Array
    consecutive_skipped: Array
    inner: State

    def metrics(self) -> dict[str, Array]:
        return skip_metrics(self)


class skip_nonfinite(Guard):
    """Skips any step with a NaN or infinite gradient, however many there are in a row.

    On such a step the parameters and the state of `inner`, schedules and averages included, stay
    bit for bit what they were. `metrics` counts the skips. A step is skipped too if a rate or
    another hyperparameter is NaN.

    Args:
        inner: The transformation to protect.
        axis_name: The `pmap` or `shard_map` axis whose devices must all decide alike.
            `()` says that they hold separate runs.

    Examples:
        >>> tx, params = optx.skip_nonfinite(optx.adamw(0.1)), jnp.ones(2)
        >>> params, state = tx.step(jnp.array([1.0, jnp.inf]), params, tx.init(params))
        >>> print(params, optx.metrics(state)["skip_nonfinite/skipped"])
        [1. 1.] True
    """

    inner: Inner
    _: KW_ONLY
    axis_name: AxisName = None

    _record = GuardState

    def _first_record(self, params: Arrays, inner: State) -> GuardState:
        return GuardState(*no_skips(), inner)

    def _judge(self, flow: Flow, state: GuardState, is_valid: Array) -> tuple[Flow, Array, Record]:
        return *_all_finite(flow, is_valid, self.axis_name), state


@record(inner="inner")
class LossScaleState(NamedTuple):
    loss_scale: Array
    good_steps: Array  # since the scale last changed
    skipped: Array
    total_skipped: Array
    consecutive_skipped: Array
    inner: State

    def metrics(self) -> dict[str, Array]:
        return {"loss_scale": self.loss_scale} | skip_metrics(self)


@jax.jit
def scale_in_force(scale: Array) -> Array:
    """A scale of 0 comes from a reset with `zeros_like`. That one step is not scaled."""
    return jnp.where(scale == 0, 1, scale)


class loss_scale(Guard):
    """Undoes `scale_loss`, so that float16 gradients do not underflow, and skips overflows.

    Gradients are widened, then divided by the scale. A step that is not finite is skipped as in
    `skip_nonfinite`. See Micikevicius et al. 2018, arXiv:1710.03740.

    Args:
        inner: Everything else: it sees unscaled gradients.
        init_scale: The first scale.
        dynamic: Whether the scale adapts. If not, it stays at `init_scale`.
        growth_interval: The number of finite steps in a row after which the scale grows.
        factor: By how much the scale grows, and shrinks after each overflow.
        min_scale: The least scale.
        max_scale: The greatest scale.
        axis_name: The `pmap` or `shard_map` axis whose devices must all decide alike.
            `()` says that they hold separate runs.

    Examples:
        >>> tx, params = optx.loss_scale(optx.sgd(0.25)), jnp.ones(2)
        >>> state = tx.init(params)
        >>> grads = jax.grad(lambda p: optx.scale_loss(p.sum(), state))(params)
        >>> tx.step(grads, params, state)[0]
        Array([0.75, 0.75], dtype=float32)
    """

    inner: Inner
    init_scale: _Scale = 2.0**15
    _: KW_ONLY
    dynamic: Flag = True
    growth_interval: Period = 2000
    factor: Annotated[Scalar, Within("(1, inf)")] = 2.0
    min_scale: _Scale = 1.0
    max_scale: _Scale = 2.0**24
    axis_name: AxisName = None

    _record = LossScaleState
    _traits = (*Guard._traits, Trait.UNSCALES)

    def _validate(self) -> None:
        low, first, high = scales = (self.min_scale, self.init_scale, self.max_scale)
        if (
            self.dynamic
            and not any(map(is_unchecked, scales))
            and not float(low) <= float(first) <= float(high)
        ):
            raise ValueError(
                f"loss_scale: init_scale must lie between min_scale={low} and max_scale={high}, "
                f"got {first}."
            )

    def _first_record(self, params: Arrays, inner: State) -> LossScaleState:
        scale = jnp.array(self.init_scale, jnp.float32)
        return LossScaleState(scale, counter(), *no_skips(), inner)

    def _judge(self, flow: Flow, state: Record, is_valid: Array) -> tuple[Flow, Array, Record]:
        flow, finite = _all_finite(flow, is_valid, self.axis_name)
        scale, good_steps = self._adapt(state, finite)
        new = state._replace(loss_scale=scale, good_steps=good_steps)
        return flow.times(1 / scale_in_force(state.loss_scale)), finite, new

    def _adapt(self, state: LossScaleState, finite: Array) -> tuple[Array, Array]:
        """The next scale, and the number of finite steps since it changed."""
        scale = jnp.where(state.loss_scale == 0, self.init_scale, state.loss_scale)
        if not self.dynamic:
            return jnp.full_like(state.loss_scale, self.init_scale), state.good_steps
        good_steps = safe_increment(state.good_steps)
        grows = good_steps >= self.growth_interval
        wanted = jnp.where(
            finite, jnp.where(grows, scale * self.factor, scale), scale / self.factor
        )
        bounded = jnp.clip(wanted, jnp.float32(self.min_scale), jnp.float32(self.max_scale))
        return cast_like(bounded, state.loss_scale), jnp.where(finite & ~grows, good_steps, 0)
