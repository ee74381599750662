"""Clipping by element, by unit and by the global norm."""

from dataclasses import KW_ONLY
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import clamp, norm, safe_divide, times
from optx._arrays.backends.dispatch import reduce
from optx._arrays.counters import at_step, counter, safe_increment
from optx._arrays.dtypes import scalar_dtype
from optx._arrays.sharding import cast_like, vary_like
from optx._arrays.slots import Slots
from optx._arrays.squares import Norm, far_from_one
from optx._config.arguments import AxisName, Bound, NonNegative, Scheduled, Within
from optx._core.flow import Extension, Flow
from optx._core.order import Trait
from optx._core.records import record
from optx._core.rule.hyper import Hyper
from optx._core.rule.kernels import param_norm
from optx._core.shards import check_axis_name, declared_by
from optx._optax.manners import Memoryless
from optx._rules.base import Rule
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves


@record()
class ClipState(NamedTuple):
    steps: Array
    grad_norm: Array

    def metrics(self) -> dict[str, Array]:
        return {"count": self.steps, "grad_norm": self.grad_norm}


class clip_by_global_norm(Memoryless):
    """Scales all updates alike, so that their joint norm is at most `max_norm`.

    `metrics` reports the norm before clipping as `grad_norm`. See Pascanu et al. 2013,
    arXiv:1211.5063.

    Args:
        max_norm: The largest norm let through; a number or a schedule.
        axis_name: The `shard_map` or `pmap` axis over which each device holds a different part
            of the gradients. Leave it out if they are replicated, and under plain `jit`.
            `()` says that the devices hold separate runs.

    Examples:
        >>> tx, grads = optx.clip_by_global_norm(1.0), jnp.array([300, 400], jnp.float16)
        >>> tx.update(grads, tx.init(grads))[0]
        Array([0.6, 0.8], dtype=float16)
    """

    max_norm: Bound
    _: KW_ONLY
    axis_name: AxisName = None

    _record = ClipState
    _traits = Trait.RESCALES

    @property
    def _extensions(self) -> tuple[Extension, ...]:  # type: ignore[override]
        return declared_by(self.axis_name)

    def _init(self, layout: Layout, params: Leaves) -> ClipState:
        grad_norm = jnp.zeros((), scalar_dtype(params))
        return ClipState(counter(), vary_like(grad_norm, params, self.axis_name))

    def _run(self, flow: Flow, state: ClipState) -> tuple[Flow, ClipState]:
        check_axis_name(self._name, flow, self.axis_name)
        flow, measured = flow.measured(self.axis_name)
        limit = at_step(
            f"{self._name}: max_norm", self.max_norm, state.steps, measured.rescale.dtype
        )
        factors = _factors(measured, limit)
        return (
            flow.scaled(lambda u: times(u, *factors)),
            ClipState(safe_increment(state.steps), cast_like(measured.value, state.grad_norm)),
        )


@jax.jit
def _factors(measured: Norm, limit: Array | float) -> tuple[Array, Array]:
    """Two numbers whose product is `min(1, limit / norm)`, which alone could underflow."""
    within = measured.value <= limit
    shrink = safe_divide(jnp.where(within, 0, limit), measured.scaled, 1)
    return jnp.where(within, 1, measured.rescale), jnp.where(within, 1, shrink)


class clip(Memoryless, Rule):
    """Limits each element, or each part of a complex one, to `[-max_delta, max_delta]`.

    Examples:
        >>> tx, grads = optx.clip(1.0), jnp.array([3.0, -0.5])
        >>> print(tx.update(grads, tx.init(grads))[0])
        [ 1.  -0.5]
    """

    max_delta: Bound

    only_rescales = True

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        return clamp(g, h.max_delta)


class adaptive_grad_clip(Memoryless, Rule):
    """Limits each unit's gradient relative to its weights (Brock et al. 2021, arXiv:2102.06171).

        g *= min(1, clipping * max(|p|, eps) / |g|)       norms taken unit by unit

    Args:
        clipping: The largest ratio of gradient norm to weight norm.
        eps: The least weight norm assumed, so that weights which start at zero can move.
        axis: The axes that make up one unit. By default a vector is one unit, arrays with two or
            three axes reduce over the first, and larger ones over all but the last.

    Examples:
        >>> tx, params = optx.adaptive_grad_clip(0.5), jnp.array([0.0, 2.0])
        >>> tx.update(jnp.array([8.0, 0.0]), tx.init(params), params)[0]
        Array([1., 0.], dtype=float32)
    """

    clipping: Annotated[Scheduled, Within("(0, inf)", schedules=True)]
    eps: NonNegative = 1e-3
    axis: Any = None

    only_rescales = True
    _needs_whole_leaves = True

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        axis = h.axis
        if axis is None and sum(size > 1 for size in g.shape) > 1:
            axis = 0 if g.ndim <= 3 else tuple(range(g.ndim - 1))
        limit, far = h.clipping * jnp.maximum(param_norm(h, axis), h.eps), far_from_one(g.dtype)

        def careful(g: Array) -> Array:
            """A unit whose squares overflow is measured at a smaller scale, and negated."""
            size = norm(g, axis)
            return jnp.where(jnp.isfinite(size), size, -norm(g * (1 / far), axis))

        size = reduce(lambda g: norm(g, axis), careful, g)
        within = (size >= 0) & (size < limit)
        g, size = (
            g * jnp.where(size < 0, 1 / far, 1).astype(size.dtype),
            jnp.maximum(abs(size), 1e-6),
        )
        # With the division last, the factor is computed once for each unit.
        return g * (jnp.where(within, 1, limit) / jnp.where(within, 1, size))
