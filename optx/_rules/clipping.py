"""Links that limit the size of the updates: by element, by unit, by leaf, or all together.

The first three look at one leaf at a time, so they are rules. `clip_by_global_norm` needs the whole
tree, so it is a link with a record of its own. It takes the norm from the flow, which shares one
measurement with any guard or loss scale around it.
"""

from dataclasses import KW_ONLY
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import clamp, largest_squarable, norm, rms, safe_divide
from optx._arrays.backends.dispatch import reduce
from optx._arrays.counters import at_step, counter, safe_increment
from optx._arrays.dtypes import scalar_dtype, standard_promotion
from optx._arrays.norm import branchless_norm, norm_of
from optx._arrays.sharding import axis_names, cast_like, on_device, vary_like
from optx._arrays.slots import Slots
from optx._arrays.squares import Norm, far_from_one
from optx._config.arguments import AxisName, Bound, NonNegative, Scheduled, Tree, Within
from optx._core.checker import Effect
from optx._core.flow import Flow
from optx._core.link import Node
from optx._core.plan import Plan
from optx._core.records import record
from optx._core.rows import is_rows
from optx._core.rule.arguments import PerLeaf
from optx._core.rule.hooks import Hyper
from optx._core.rule.kernels import param_norm, trained_size
from optx._core.rule.rule import Rule
from optx._core.transformation import Transformation
from optx._rules.layers import is_like_torch, readings, shapes_by_path
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, is_trainable
from optx._versions import require_known_shards


def global_norm(updates: Tree) -> Array:
    """The Euclidean norm of all floating and complex leaves together, in float32 or wider.

    Examples:
        >>> float(optx.global_norm({"w": jnp.array([300, 400], jnp.float16)}))
        500.0
    """
    if any(map(is_rows, jax.tree.leaves(updates, is_rows))):
        raise TypeError(
            "global_norm cannot take a Rows, since only the table's length says which indices are "
            "padding or name the same row. Use record_norms, and read the norm with metrics."
        )
    with standard_promotion():
        leaves = filter(is_trainable, jax.tree.leaves(updates))
        return norm_of([on_device(jnp.asarray(x)) for x in leaves]).value


@record()
class ClipState(NamedTuple):
    steps: Array
    grad_norm: Array

    def metrics(self) -> dict[str, Array]:
        return {"count": self.steps, "grad_norm": self.grad_norm}


class clip_by_global_norm(Transformation):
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
    _effect = Effect.RESIZES
    _takes_any_state = True

    def _bind(self, plan: Plan, leaves: Arrays) -> Node:
        plan.declare_axes(self.axis_name)
        require_known_shards(axis_names(self.axis_name), "A clip's axis_name under shard_map")

        def init(params: Arrays) -> ClipState:
            grad_norm = jnp.zeros((), scalar_dtype(params.values()))
            return ClipState(counter(), vary_like(grad_norm, params.values(), self.axis_name))

        def run(flow: Flow, state: ClipState) -> tuple[Flow, ClipState]:
            flow, size = flow.measured(self.axis_name)
            label = f"{self._name}: max_norm"
            limit = at_step(label, self.max_norm, state.steps, size.rescale.dtype)
            new = ClipState(safe_increment(state.steps), cast_like(size.value, state.grad_norm))
            flow = flow.times(*_factors(size, limit))
            if isinstance(limit, int | float) and limit <= largest_squarable(jnp.float32):
                flow = flow._replace(clipped=flow.updates)
            return flow, new

        return Node(leaves, run, init, check=lambda state: plan.check_axis_name(self, leaves))


@jax.jit
def _factors(measured: Norm, limit: Array | float) -> tuple[Array, Array]:
    """Two numbers whose product is `min(1, limit / norm)`.

    They are applied one after the other, since for a huge norm their product would underflow.
    """
    within = measured.scaled <= limit * measured.rescale
    shrink = safe_divide(jnp.where(within, 0, limit), measured.scaled, 1)
    return jnp.where(within, 1, measured.rescale), jnp.where(within, 1, shrink)


class clip(Rule):
    """Limits each element, or each part of a complex one, to `[-max_delta, max_delta]`.

    Examples:
        >>> tx, grads = optx.clip(1.0), jnp.array([3.0, -0.5])
        >>> print(tx.update(grads, tx.init(grads))[0])
        [ 1.  -0.5]
    """

    max_delta: Bound

    only_rescales = True
    _takes_any_state = True

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        return clamp(g, h.max_delta)


class adaptive_grad_clip(Rule):
    """Limits each unit's gradient relative to its weights (Brock et al. 2021, arXiv:2102.06171).

        g *= min(1, clipping * max(|p|, eps) / |g|)       norms taken unit by unit

    Args:
        clipping: The largest ratio of gradient norm to weight norm.
        eps: The least weight norm assumed, so that weights which start at zero can move.
        axis: The axes that make up one unit. By default a vector is one unit, arrays with two or
            three axes reduce over the first, and larger ones over all but the last, as in
            Optax. Where the outputs come first, as in Equinox's layers or a `weight` whose `bias`
            matches its first axis, each output is a unit.

    Examples:
        >>> tx, params = optx.adaptive_grad_clip(0.5), jnp.array([0.0, 2.0])
        >>> tx.update(jnp.array([8.0, 0.0]), tx.init(params), params)[0]
        Array([1., 0.], dtype=float32)
    """

    clipping: Annotated[Scheduled, Within("(0, inf)", schedules=True)]
    eps: NonNegative = 1e-3
    axis: Any = None

    only_rescales = True
    _takes_any_state = True
    _needs_whole_leaves = True
    _reads_params = True

    def _per_leaf(self, layout: Layout, leaves: Arrays) -> PerLeaf:
        values = super()._per_leaf(layout, leaves)
        if self.axis is not None:
            return values
        known, shapes = readings(layout), shapes_by_path(layout)

        def unit(i: int) -> tuple[int, ...] | None:
            reading, rank, path = known[i], leaves[i].ndim, "/".join(layout.paths[i])
            if reading.is_equinox and reading.kind == "vector":
                return tuple(range(reading.stack, rank))
            if reading.is_equinox and rank > 1:
                return reading.axes(rank)[0]
            if sum(size > 1 for size in leaves[i].shape) <= 1:
                return None
            if path in shapes and is_like_torch(path, shapes):
                return tuple(range(1, rank))
            return (0,) if rank <= 3 else tuple(range(rank - 1))

        return values | {"axis": {i: unit(i) for i in leaves}}

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        axis = h.axis
        limit, far = h.clipping * jnp.maximum(param_norm(h, axis), h.eps), far_from_one(g.dtype)

        def careful(g: Array) -> Array:
            """Where a unit's squares overflow, gives minus the norm of `g / far` instead."""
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


class clip_by_block_rms(Rule):
    """Scales each leaf down until its root mean square is at most `threshold`.

    Examples:
        >>> tx, grads = optx.clip_by_block_rms(1.0), jnp.array([1.0, 7.0])
        >>> print(tx.update(grads, tx.init(grads))[0])
        [0.2 1.4]
    """

    threshold: Bound

    only_rescales = True
    has_temporaries = True
    _takes_any_state = True

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        norm = branchless_norm(g)  # right even if the squares of `g` overflow
        size = norm._replace(scaled=rms(norm.scaled, trained_size(g, h))).value
        within = size <= h.threshold
        return g * safe_divide(jnp.where(within, 1, h.threshold), jnp.where(within, 1, size), 1)
