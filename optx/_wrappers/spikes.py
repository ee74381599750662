"""A guard that skips steps whose gradient norm or loss is far above those before it."""

from dataclasses import KW_ONLY
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from optx._arrays.arithmetic import clamp
from optx._arrays.counters import at_step, counter, safe_increment
from optx._arrays.dtypes import cast, largest, scalar_dtype
from optx._arrays.sharding import sum_over_shards
from optx._config.arguments import AxisName, OneOf, Scheduled, Whole, Within
from optx._core.chain import Inner
from optx._core.checker import Trait
from optx._core.flow import Flow
from optx._core.plan import REINITIALISE, Plan
from optx._core.records import State, record, walk
from optx._optax.states import optax_kind
from optx._stored import stored
from optx._trees.leaves import Arrays, is_array, is_trainable
from optx._wrappers.guards import Guard, no_skips, on_all_devices, skip_metrics

# The least deviation, as a share of the mean. Without one, rounding would be a spike in a signal
# that has been constant.
_LEAST_NOISE = 1e-6


@stored
class History(NamedTuple):
    """The signal on the last finite steps, oldest first."""

    values: Array
    is_filled: Array
    is_spike: Array


class _Signal(NamedTuple):
    size: Array
    exists: Array  # an empty call has none
    least_noise: float


@record(inner="inner")
class SpikeState(NamedTuple):
    steps: Array  # those that were taken
    skipped: Array
    total_skipped: Array
    consecutive_skipped: Array
    watches_value: Array  # else the history is of norms
    history: History
    inner: State

    def metrics(self) -> dict[str, Array]:
        return skip_metrics(self)


class skip_spikes(Guard):
    """Skips a step that is not finite, or whose gradient norm is far above the recent ones.

        skip if x > mean + sigmas*std     of x over the last `window` finite steps

    `x` is the global norm of the gradients, or `value=` if the call passes one, such as the loss.
    A step is skipped as in `skip_nonfinite`, with the same `metrics`. No finite step is skipped
    until a quarter of the window, and at least 8 steps of it, is filled.

    A spike is left out of the mean and deviation, so that it does not hide the next one. If `x`
    stays high, that becomes the new normal after a sixteenth of the window, and at least 2 steps.

    With float16, put it inside `loss_scale`, and pass the unscaled loss. Inside `accumulate`,
    `watch="value"` judges the last micro-batch of each step.

    Args:
        inner: The transformation to protect.
        sigmas: How many standard deviations make a spike; a number or a schedule.
        window: The number of steps to compare with.
        axis_name: The `pmap` or `shard_map` axis whose devices must all decide alike.
            `()` says that they hold separate runs.
        watch: What `x` is: the `"norm"`, the `"value"`, or `"both"`, each with its own history.
            It is required where a `value=` may be meant for another link.

    Examples:
        >>> tx, params = optx.skip_spikes(optx.sgd(1.0), window=8), jnp.zeros(())
        >>> state = tx.init(params)
        >>> for grad in [1.0, 2.0] * 4 + [100.0]:
        ...     params, state = tx.step(grad, params, state)
        >>> print(params, optx.metrics(state)["skip_spikes/skipped"])
        -12.0 True
    """

    inner: Inner
    sigmas: Annotated[Scheduled, Within("(0, inf]", schedules=True)] = 6.0
    _: KW_ONLY
    window: Annotated[int, Whole(2, static=True)] = 128
    axis_name: AxisName = None
    watch: Annotated[str, OneOf(("norm", "value", "both"))] | None = None

    _record = SpikeState

    @property
    def _keywords(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("value",) if self.watch in ("value", "both") else ()

    @property
    def _shape(self) -> tuple[int, ...]:
        """Of the history, which has a row for each signal if there are two."""
        return (2, self.window) if self.watch == "both" else (self.window,)

    def _first_record(self, params: Arrays, inner: State) -> SpikeState:
        dtypes = (scalar_dtype(params.values()), bool, bool)
        history = History(*(jnp.zeros(self._shape, dtype) for dtype in dtypes))
        return SpikeState(counter(), *no_skips(), jnp.zeros((), bool), history, inner)

    def _check(self, plan: Plan, state: SpikeState) -> None:
        if (values := state.history.values).shape != self._shape:
            raise ValueError(
                f"skip_spikes has window={self.window} and watch={self.watch!r}, but its state has "
                f"a window of {values.shape[-1]} and {values.ndim} signal(s). {REINITIALISE}"
            )
        value = plan.scalar(self, "value") if self._may_watch_value(plan) else None
        if value is None and self.watch in ("value", "both"):
            raise TypeError(
                f"skip_spikes(watch={self.watch!r}) needs value= in each call, such as the loss: "
                "step(grads, params, state, value=loss)."
            )
        if (
            value is not None
            and self.watch is None
            and (other_use := self._other_use_of_value(plan))
        ):
            raise ValueError(
                f"skip_spikes would judge value=, {other_use}, in place of the gradient norm. Say "
                'which is meant with watch="norm" or "value", which keep its state, or with '
                'watch="both".'
            )

    def _may_watch_value(self, plan: Plan) -> bool:
        """By default it does, unless `make_step` has supplied the value for another link."""
        return not plan.supplies_value if self.watch is None else self.watch != "norm"

    def _other_use_of_value(self, plan: Plan) -> str | None:
        """Why `value=` may not be meant for this link."""
        is_ours = any(Trait.CUTS_RATE in place.link._tags for place in plan.links)
        if is_ours or any(optax_kind(node) == "plateau" for _, node in walk(plan.state)):
            return "which reduce_on_plateau reads too"
        windows = (place.link for place in plan.links if Trait.WINDOWS in place.link._tags)
        if any(link is self for window in windows for link in window._chain.all):
            return "which inside accumulate is only the last call's"
        return None

    def _judge(
        self, flow: Flow, state: SpikeState, is_valid: Array
    ) -> tuple[Flow, Array, SpikeState]:
        history, dtype = state.history, state.history.values.dtype
        flow, norm = flow.measured(self.axis_name)
        is_finite = jnp.isfinite(norm.scaled) & on_all_devices(is_valid, self.axis_name)
        signals = [_Signal(norm.value, self._on_any_device(flow.has_data), _LEAST_NOISE)]
        if value := self._value(flow, dtype):
            is_finite &= jnp.isfinite(value.size) | ~value.exists
            signals = [*signals, value] if self.watch == "both" else [value]

        # A history of norms says nothing about values, so a change of signal empties it.
        watches_value = jnp.full_like(state.watches_value, value is not None)
        is_comparable = watches_value == state.watches_value
        history = history._replace(is_filled=history.is_filled & is_comparable)
        sigmas = at_step("skip_spikes: sigmas", self.sigmas, state.steps, dtype)
        is_spike, history = _find_spikes(history, signals, is_finite, sigmas)

        passes = is_finite & ~is_spike
        steps = jnp.where(passes, safe_increment(state.steps), state.steps)
        return (
            flow,
            passes,
            state._replace(steps=steps, watches_value=watches_value, history=history),
        )

    def _value(self, flow: Flow, dtype: DTypeLike) -> _Signal | None:
        value = flow.extra.get("value") if self._may_watch_value(flow.plan) else None
        if value is None:
            return None
        is_inexact = is_array(value) and is_trainable(value)
        spacing = float(jnp.finfo(value.dtype).eps) if is_inexact else 0.0
        # A sum is as good as a mean, since the test does not depend on the scale.
        size = sum_over_shards(cast(value, dtype), self.axis_name)
        exists = on_all_devices(True if flow.has_value is None else flow.has_value, self.axis_name)
        return _Signal(size, exists, max(spacing, _LEAST_NOISE))

    def _on_any_device(self, flag: Array | None) -> Array:
        return jnp.asarray(True) if flag is None else ~on_all_devices(~flag, self.axis_name)


@jax.jit
def _find_spikes(
    history: History, signals: list[_Signal], is_finite: Array, sigmas: Array
) -> tuple[Array, History]:
    """Whether any signal is a spike, and the history with this step."""
    if len(signals) == 1:
        return _find_spike(history, signals[0], is_finite, sigmas)
    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *signals)
    is_spike, history = jax.vmap(_find_spike, (0, 0, None, None))(
        history, stacked, is_finite, sigmas
    )
    return is_spike.any(), history


def _find_spike(
    history: History, signal: _Signal, is_finite: Array, sigmas: Array
) -> tuple[Array, History]:
    dtype, counts = history.values.dtype, is_finite & signal.exists
    # The reciprocal of a larger value would be flushed to zero.
    size = clamp(cast(jax.lax.stop_gradient(signal.size), dtype), largest(dtype) / 8)
    size = jnp.where(counts, size, 0)
    is_spike = counts & _is_outlier(
        history, size, jax.lax.stop_gradient(sigmas), signal.least_noise
    )

    def push(old: Array, newest: Array) -> Array:
        return jnp.where(counts, jnp.append(old[1:], newest), old)

    return is_spike, jax.tree.map(push, history, History(size, counts, is_spike))


def _is_outlier(history: History, signal: Array, sigmas: Array, least_noise: float) -> Array:
    window, spikes = len(history.values), history.is_spike & history.is_filled
    has_risen = spikes.sum() >= max(window // 16, 2)
    counted = history.is_filled & (has_risen | ~spikes)

    # In units of the largest value, so that the squares neither overflow nor underflow.
    values = jnp.where(counted, history.values, 0)
    unit = jnp.where(values.any(), abs(values).max(), 1)
    values, count = values / unit, cast(counted.sum(), values.dtype)
    mean = values.sum() / jnp.maximum(count, 1)
    variance = jnp.sum((values - mean) ** 2, where=counted) / jnp.maximum(count - 1, 1)
    deviation = jnp.maximum(jnp.sqrt(variance), least_noise * jnp.maximum(abs(mean), 1e-30))

    is_ready = history.is_filled.sum() >= min(max(window // 4, 8), window)
    # A signal can rise faster than its own history. Even then, a step is taken once a window.
    return is_ready & ~spikes.all() & (signal / unit > mean + sigmas * deviation)
