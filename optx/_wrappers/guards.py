"""Skipping steps whose gradients are not finite, with or without loss scaling."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import times
from optx._arrays.counters import counter, safe_increment
from optx._arrays.sharding import cast_like, sum_over_shards, vary_like
from optx._config.arguments import AxisName, Flag, Period, Scalar, Within, is_traced
from optx._core.chain import Inner, Wrapper
from optx._core.flow import Extension, Flow
from optx._core.order import Trait
from optx._core.records import Record, State, record
from optx._core.shards import check_axis_name, declared_by
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves
from optx._wrappers.accumulate import is_valid_weight
from optx._wrappers.skipping import (
    Call,
    call_of,
    skip_unless,
    with_call,
    zeroed_unless,
)

_Scale = Annotated[Scalar, Within("[1e-30, 1e30]")]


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


def has_valid_weight(guard: Wrapper, flow: Flow) -> Array | bool:
    weight = flow.scalar("accumulate", "weight") if guard._inside.having(Trait.WEIGHS) else None
    return True if weight is None else is_valid_weight(jnp.asarray(weight))


def guarded(
    passes: Array, guard: Wrapper, flow: Flow, run: Callable[[Flow], tuple[Flow, State]]
) -> tuple[Flow, State]:
    """`skip_unless`, except that a skipped `flush` still closes its window."""
    flush = flow.scalar("accumulate", "flush") if guard._inside.having(Trait.WINDOWS) else None
    if flush is None:
        return skip_unless(passes, flow, run)
    call = call_of(flow)
    counts = (passes if x is None else passes & x for x in (call.has_data, call.has_value))
    start = with_call(zeroed_unless(passes, flow), Call(next(counts), next(counts)))
    end, inner = skip_unless(passes | (flush != 0), start, run)
    return with_call(end, call), inner


class Guard(Wrapper):
    """The abstract base of links that skip steps. Each has an `axis_name`."""

    _traits = Trait.RESCALES | Trait.SELECTS | Trait.SKIPS | Trait.GUARDS

    @property
    def _extensions(self) -> tuple[Extension, ...]:  # type: ignore[override]
        return declared_by(self._fields()["axis_name"])

    def _all_finite(self, flow: Flow) -> tuple[Flow, Array]:
        axis_name = self._fields()["axis_name"]
        check_axis_name(self._name, flow, axis_name)
        flow, norm = flow.measured()
        finite = jnp.isfinite(norm.scaled) & has_valid_weight(self, flow)
        return flow, on_all_devices(finite, axis_name)


def on_all_devices(flag: Array | bool, axis_name: AxisName) -> Array:
    if flag is True or axis_name is None:
        return jnp.asarray(flag)
    return sum_over_shards((~jnp.asarray(flag)).astype(jnp.int32), axis_name) == 0


def no_skips() -> tuple[Array, Array, Array]:
    return jnp.zeros((), bool), counter(), counter()


def tally(passes: Array, state: Record) -> tuple[Array, Array, Array]:
    """A guard's `skipped`, `total_skipped` and `consecutive_skipped` after this step."""
    total = jnp.where(passes, state.total_skipped, safe_increment(state.total_skipped))
    return ~passes, total, jnp.where(passes, 0, safe_increment(state.consecutive_skipped))


class skip_nonfinite(Guard):
    """Skips any step with a NaN or infinite gradient, however many there are in a row.

    On such a step the parameters and the state of `inner`, schedules and averages included, stay
    bit for bit what they were. `metrics` counts the skips.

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

    def _init(self, layout: Layout, params: Leaves) -> GuardState:
        state = GuardState(*no_skips(), self._inside.init(layout, params))
        return vary_like(state, params, self.axis_name)

    def _run(self, flow: Flow, state: GuardState) -> tuple[Flow, GuardState]:
        flow, finite = self._all_finite(flow)
        flow, inner = guarded(finite, self, flow, lambda flow: self._inside.run(flow, state.inner))
        return flow, GuardState(*tally(finite, state), inner)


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
    _traits = Guard._traits | Trait.UNSCALES

    def _validate(self) -> None:
        low, first, high = scales = (self.min_scale, self.init_scale, self.max_scale)
        if (
            self.dynamic
            and not any(map(is_traced, scales))
            and not float(low) <= float(first) <= float(high)
        ):
            raise ValueError(
                f"loss_scale: init_scale must lie between min_scale={low} and max_scale={high}, "
                f"got {first}."
            )

    def _init(self, layout: Layout, params: Leaves) -> LossScaleState:
        scale = jnp.array(self.init_scale, jnp.float32)
        state = LossScaleState(scale, counter(), *no_skips(), self._inside.init(layout, params))
        return vary_like(state, params, self.axis_name)

    def _run(self, flow: Flow, state: LossScaleState) -> tuple[Flow, LossScaleState]:
        inverse = 1 / scale_in_force(state.loss_scale)

        def run_unscaled(flow: Flow) -> tuple[Flow, State]:
            return self._inside.run(flow.scaled(lambda g: times(g, inverse)), state.inner)

        flow, finite = self._all_finite(flow)
        flow, inner = guarded(finite, self, flow, run_unscaled)
        skips = tally(finite, state)
        return flow, LossScaleState(*self._adapt(state, finite), *skips, inner)

    def _adapt(self, state: LossScaleState, finite: Array) -> tuple[Array, Array]:
        scale = jnp.where(state.loss_scale == 0, self.init_scale, state.loss_scale)
        if not self.dynamic:
            return jnp.full_like(scale, self.init_scale), state.good_steps
        good_steps = safe_increment(state.good_steps)
        grows = good_steps >= self.growth_interval
        wanted = jnp.where(
            finite, jnp.where(grows, scale * self.factor, scale), scale / self.factor
        )
        bounded = jnp.clip(wanted, jnp.float32(self.min_scale), jnp.float32(self.max_scale))
        return cast_like(bounded, scale), jnp.where(finite & ~grows, good_steps, 0)
