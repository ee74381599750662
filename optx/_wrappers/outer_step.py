"""What a sync of `lookahead` does to one leaf's slow weights and velocity.

The mathematics is in `lookahead`'s docstring. The rest of the code here keeps infinite and 16-bit
weights right, and keeps replicas equal.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import by_parts, clamp, times, unless_infinite
from optx._arrays.branching import branch
from optx._arrays.dtypes import is_narrow, largest, widen
from optx._arrays.rounding import fold, mix, noise, to_bits
from optx._arrays.sharding import cast_like, split_axes, vary_like
from optx._arrays.storage import Share, add_to_stored, store, update_average
from optx._config.arguments import AxisName
from optx._trees.leaves import Arrays, map_leaves


class Sync(NamedTuple):
    """The numbers that all the leaves share."""

    share: Share  # all the way while following
    momentum: Array
    is_following: Array  # whether this step is within `start_step`
    pulls: Array  # whether the parameters go to the slow weights on this step


@functools.partial(jax.jit, static_argnames=("nesterov", "axis_name", "is_guarded"))
def outer_step(
    sync: Sync,
    slow: Array,
    velocity: Array | None,
    param: Array,
    key: Array | None,
    *,
    nesterov: bool,
    axis_name: AxisName,
    is_guarded: bool,
) -> tuple[Array, Array | None]:
    """The new slow weights and velocity. Narrow ones need a `key`."""
    if velocity is None and axis_name is None:
        new_slow = update_average(slow, param, sync.share, key, is_guarded)
        if is_guarded and (is_narrow(slow) or sync.share.arrives is not None):  # it may overshoot
            new_slow = _in_range(new_slow, slow, param)
        return new_slow, None

    def finite(x: Array) -> Array:
        return clamp(x, largest(slow.dtype)) if is_guarded else x

    end = cast_like(param, widen(slow))
    # The mean of the differences is exactly zero for a leaf that has not moved. That of the
    # parameters themselves would be off by a rounding error. An infinity, as in a mask, stays.
    moved = unless_infinite(slow, finite(end - widen(slow)))
    if axis_name is not None:
        moved = jax.lax.pmean(moved, axis_name)

    direction = moved
    if velocity is not None:
        new = finite(times(velocity, sync.momentum) + moved)
        direction = finite(times(new, sync.momentum) + moved) if nesterov else new
        direction = jnp.where(sync.is_following, moved, direction)
        stored = store(new, velocity, None if key is None else fold(key, 1))
        velocity = jnp.where(sync.is_following, velocity, stored)

    new_slow = add_to_stored(slow, direction, sync.share, key)
    if axis_name is None:
        new_slow = jnp.where(sync.is_following, store(end, slow, key), new_slow)
    return _in_range(new_slow, slow, param) if is_guarded else new_slow, velocity


def average_if_diverged(slow: Arrays, axis_name: AxisName) -> Arrays:
    """The replicas' mean slow weights, if a checksum shows that they have started apart."""
    own = {i: x for i, x in slow.items() if split_axes(x, axis_name)}
    if not own:
        return slow
    checksum = sum(map(_checksum, own.values()))
    high, minus_low = jax.lax.pmax(jnp.stack([checksum, -checksum]), axis_name)

    def mean(x: Array) -> Array:
        # From a shared point, so that a leaf which is the same everywhere keeps its bits.
        wide = widen(x)
        base = by_parts(lambda y: jax.lax.pmax(jax.lax.stop_gradient(y), axis_name), wide)
        moved = jax.lax.pmean(unless_infinite(base, wide - base), axis_name)
        return vary_like(store(base + moved, x), [x])

    return slow | branch(high != -minus_low, lambda: map_leaves(mean, own), lambda: own)


@jax.jit
def _checksum(x: Array) -> Array:
    wide = jax.lax.stop_gradient(widen(x))
    bits = to_bits((wide.real + wide.imag).astype(jnp.float32))
    return jnp.sum(mix(bits + noise(jnp.uint32(0), x.shape)), dtype=jnp.uint32).astype(jnp.int32)


def _in_range(new: Array, old: Array, param: Array) -> Array:
    """`new`, no larger than both its own dtype and the parameter's can hold."""
    limit = min(largest(new.dtype), largest(param.dtype))
    if is_narrow(new):
        spacing = float(jnp.finfo(new.dtype).eps) * 2.0 ** math.floor(math.log2(limit))
        limit -= limit % spacing
    return jnp.where(jnp.isinf(old), old, clamp(new, limit))
