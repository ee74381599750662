"""Scaling the updates down when a loss stops falling."""

import functools
from dataclasses import KW_ONLY
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import is_zero, zero_infinities
from optx._arrays.counters import counter, safe_increment
from optx._arrays.dtypes import scalar_dtype
from optx._arrays.sharding import cast_like
from optx._config.arguments import NonNegative, OneOf, Period, Scalar, Steps, Within
from optx._core.checker import Effect, Trait
from optx._core.flow import Flow
from optx._core.link import Node
from optx._core.plan import Plan
from optx._core.records import is_zeroed, record
from optx._core.transformation import Transformation
from optx._trees.leaves import Arrays


@record()
class PlateauState(NamedTuple):
    scale: Array
    best: Array
    bad_windows: Array
    cooldown: Array
    phase: Array
    value_sum: Array

    def metrics(self) -> dict[str, Array]:
        return {"scale": self.scale}


class reduce_on_plateau(Transformation):
    """Shrinks the updates when `value=`, passed to `update` or `step`, stops falling.

        improved = value < best - rtol*|best| - atol
        after `patience` values in a row that did not improve:  scale = max(scale*factor, min_scale)

    It goes after the rule, and `metrics` reports `scale`. It follows Optax, which reduces one
    value earlier than torch's `ReduceLROnPlateau`.

    Args:
        factor: What the scale is multiplied by.
        patience: How many values without improvement make a plateau.
        rtol: The least relative improvement that counts.
        atol: The least absolute improvement that counts.
        cooldown: How many values to let pass after a reduction.
        accumulation_size: How many calls are averaged into one value.
        min_scale: The least scale.
        mode: `"max"` for a value that should rise, such as an accuracy.

    Examples:
        >>> tx, params = optx.chain(optx.sgd(1.0), optx.reduce_on_plateau(0.5, 2)), jnp.zeros(())
        >>> state = tx.init(params)
        >>> for loss in (3.0, 3.0, 3.0):
        ...     params, state = tx.step(1.0, params, state, value=loss)
        >>> print(optx.metrics(state)["reduce_on_plateau/scale"])
        0.5
    """

    factor: Annotated[Scalar, Within("(0, 1)")] = 0.1
    patience: Steps = 10
    rtol: Annotated[Scalar, Within("[0, 1)")] = 1e-4
    atol: NonNegative = 0.0
    cooldown: Steps = 0
    accumulation_size: Period = 1
    min_scale: Annotated[Scalar, Within("[0, 1]")] = 0.0
    _: KW_ONLY
    mode: Annotated[str, OneOf(("min", "max"))] = "min"

    _record = PlateauState
    _effect = Effect.RESIZES
    _traits = (Trait.CUTS_RATE,)
    _keywords = ("value",)

    def _validate(self) -> None:
        if is_zero(self.rtol) and is_zero(self.atol):
            raise ValueError("reduce_on_plateau: rtol and atol are both 0. Make one positive.")

    @property
    def _sign(self) -> int:
        return 1 if self.mode == "min" else -1

    def _bind(self, plan: Plan, leaves: Arrays) -> Node:
        def check(state: PlateauState) -> None:
            if (value := plan.extra.get("value")) is None or jnp.shape(value) != ():
                raise TypeError(
                    f"reduce_on_plateau needs a scalar loss, got value={value!r}: call "
                    "update(grads, state, params, value=loss). Optax's chain passes keywords only "
                    "to its own class, so there write optax.GradientTransformationExtraArgs(*tx)."
                )

        return Node(leaves, self._run, self._init, check)

    def _init(self, params: Arrays) -> PlateauState:
        initial, dtype = (1, self._sign * jnp.inf, 0), scalar_dtype(params.values())
        scale, best, value_sum = (jnp.full((), x, dtype) for x in initial)
        return PlateauState(scale, best, counter(), counter(), counter(), value_sum)

    def _run(self, flow: Flow, state: PlateauState) -> tuple[Flow, PlateauState]:
        # A record that was reset with `zeros_like` starts afresh.
        old, is_reset = state, is_zeroed(state.scale, state.best)
        state = state._replace(
            scale=jnp.where(is_reset, 1, state.scale),
            best=jnp.where(is_reset, self._sign * jnp.inf, state.best),
            phase=safe_increment(state.phase),
            value_sum=state.value_sum + cast_like(flow.extra["value"], state.value_sum),
        )
        closes = state.phase >= self.accumulation_size
        judged = self._judge(state)
        state = jax.tree.map(lambda a, b: cast_like(jnp.where(closes, a, b), b), judged, state)
        if flow.has_value is not None:
            state = jax.tree.map(functools.partial(jnp.where, flow.has_value), state, old)
        return flow.times(state.scale), state

    def _judge(self, state: PlateauState) -> PlateauState:
        """The state once a window of values is complete."""
        mean = state.value_sum / state.phase
        margin = self.rtol * abs(zero_infinities(state.best)) + self.atol
        improved = self._sign * mean < self._sign * state.best - margin
        bad_windows = jnp.where(improved, 0, safe_increment(state.bad_windows))
        cooling = state.cooldown > 0
        reduces = ~cooling & (bad_windows >= self.patience)
        scale = state.scale * jnp.where(reduces, self.factor, 1)
        return PlateauState(
            scale=jnp.where(scale < self.min_scale, self.min_scale, scale),
            best=jnp.where(improved, mean, state.best),
            bad_windows=jnp.where(cooling | reduces, 0, bad_windows),
            cooldown=jnp.where(reduces, self.cooldown, jnp.maximum(state.cooldown - 1, 0)),
            phase=counter(),
            value_sum=jnp.zeros_like(mean),
        )
