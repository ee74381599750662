"""Skipping steps whose gradient norm or loss is far above those before it."""

from dataclasses import KW_ONLY
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optx._core.backend.sharding import sum_over_shards, vary_like
from optx._core.chain import Inner, Wrapper
from optx._core.config.arguments import AxisName, Scheduled, Whole, Within
from optx._core.flow import REINITIALISE, Flow
from optx._core.numerics.arithmetic import clamp
from optx._core.numerics.counters import at_step, counter, safe_increment
from optx._core.numerics.dtypes import cast, largest, scalar_dtype
from optx._core.records import State, record
from optx._core.state import skip_metrics
from optx._core.tree.layout import Layout
from optx._core.tree.leaves import Leaves, is_array, is_trainable
from optx._wrappers.guards import GUARD, no_skips, tally, watched


class History(NamedTuple):
    """The signal on the last finite steps, oldest first."""

    values: Array
    is_filled: Array
    is_spike: Array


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


class skip_spikes(Wrapper):
    """Skips a step that is not finite, or whose gradient norm is far above the recent ones.

        skip if x > mean + sigmas*std     of x over the last `window` finite steps

    `x` is the global norm of the gradients, or `value=` if the call passes one, such as the loss.
    A step is skipped as in `skip_nonfinite`, with the same `metrics`. No finite step is skipped
    until a quarter of the window, and at least 8 steps of it, is filled.

    A spike is left out of the mean and deviation, so that it does not hide the next one. Once a
    sixteenth of the window (at least 2 steps) is spikes, they count, so a lasting rise is followed.

    Args:
        inner: The transformation to protect.
        sigmas: How many standard deviations make a spike; a number or a schedule.
        window: The number of steps to compare with.
        axis_name: The `pmap` or `shard_map` axis whose devices must all decide alike.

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

    _record = SpikeState
    _traits = GUARD

    def _init(self, layout: Layout, params: Leaves) -> SpikeState:
        dtypes = (scalar_dtype(params), bool, bool)
        history = History(*(jnp.zeros(self.window, dtype) for dtype in dtypes))
        inner = self._inside.init(layout, params)
        state = SpikeState(counter(), *no_skips(), jnp.zeros((), bool), history, inner)
        return vary_like(state, params, self.axis_name)

    def _run(self, flow: Flow, state: SpikeState) -> tuple[Flow, SpikeState]:
        history, dtype = state.history, state.history.values.dtype
        if history.values.shape != (self.window,):
            raise ValueError(
                f"skip_spikes has window={self.window}, but its state has a window of "
                f"{history.values.shape[-1]}. {REINITIALISE}"
            )
        flow, norm = flow.measured(watched(self, flow), self.axis_name)  # a clip inside shares it
        value = flow.scalar(self._name, "value")
        is_finite, signal, spacing = jnp.isfinite(norm.scaled), norm.value, 0.0
        if value is not None:
            # A sum is as good as a mean, since the test does not depend on the scale.
            signal = sum_over_shards(cast(value, dtype), self.axis_name)
            is_finite &= jnp.isfinite(signal)
            is_inexact = is_array(value) and is_trainable(value)
            spacing = float(jnp.finfo(value.dtype).eps) if is_inexact else 0.0

        watches_value = jnp.full_like(state.watches_value, value is not None)
        is_comparable = watches_value == state.watches_value
        history = history._replace(is_filled=history.is_filled & is_comparable)
        sigmas = at_step("skip_spikes: sigmas", self.sigmas, state.steps, dtype)
        passes, history = _judge(history, signal, is_finite, sigmas, max(spacing, _LEAST_NOISE))

        flow, inner = flow.skip_unless(passes, lambda flow: self._inside.run(flow, state.inner))
        steps = jnp.where(passes, safe_increment(state.steps), state.steps)
        return flow, SpikeState(steps, *tally(passes, state), watches_value, history, inner)


# The least deviation, as a share of the mean. Without one, rounding would be a spike in a signal
# that has been constant.
_LEAST_NOISE = 1e-6


@jax.jit
def _judge(
    history: History, signal: Array, is_finite: Array, sigmas: Array, least_noise: float
) -> tuple[Array, History]:
    """Whether to take this step, and the history with it."""
    dtype = history.values.dtype
    # The reciprocal of a larger value would be flushed to zero.
    signal = clamp(cast(jax.lax.stop_gradient(signal), dtype), largest(dtype) / 8)
    signal = jnp.where(is_finite, signal, 0)
    is_spike = _is_outlier(history, signal, jax.lax.stop_gradient(sigmas), least_noise)

    def push(old: Array, newest: Array) -> Array:
        return jnp.where(is_finite, jnp.append(old[1:], newest), old)

    return is_finite & ~is_spike, jax.tree.map(push, history, History(signal, is_finite, is_spike))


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
