"""Parameter-shaped state in a float dtype: moments, averages, slow weights and sums.

It is wide unless a dtype is chosen. Narrow state is rounded at random, so that it does not stall
when its steps are smaller than the gap between two stored values.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from optx._arrays.arithmetic import by_parts, lerp_terms, saturate, times
from optx._arrays.backends.dispatch import leaf_keys
from optx._arrays.dtypes import cast, is_narrow, wide_dtype, widen
from optx._arrays.rounding import add_dithered, dither_at, fold, round_to
from optx._arrays.sharding import cast_like, full_like, shard_like
from optx._trees.leaves import Arrays

# From this weight up, a float32 average that rounds to the nearest value stalls within 2**-14 of
# its size from where it should be. That takes in a decay of 0.999.
_LEAST_PLAIN_WEIGHT = 2.0**-10


def storage_dtype(x: Array, chosen: DTypeLike | None) -> DTypeLike:
    """The dtype in which to keep values like `x`. Complex ones have no narrow form."""
    if chosen is None or jnp.iscomplexobj(x):
        return wide_dtype(x)
    return jax.dtypes.canonicalize_dtype(jnp.dtype(chosen))


def narrowed(x: Array, dtype: DTypeLike, key: Array | None = None) -> Array:
    """`x` in `dtype`; if that is narrow, rounded at random given a key, else to the nearest."""
    return cast(round_to(x, dtype, key) if jnp.dtype(dtype).itemsize < 4 else x, dtype)


def rounding_keys(stored: Arrays, count: Array, stream: int) -> Arrays:
    """A key for each narrow leaf. Links that may share a `count` name different streams."""
    narrow = [i for i, x in stored.items() if is_narrow(x)]
    return leaf_keys(fold(count, stream), narrow) if narrow else {}


@jax.jit
def store(x: Array, template: Array, key: Array | None = None) -> Array:
    """`x`, rounded and sharded to take the place of `template`."""
    return shard_like(narrowed(x, template.dtype, key), template)


@partial(jax.jit, static_argnames="dtype")
def init_weights(param: Array, dtype: DTypeLike | None = None) -> Array:
    """A copy of a parameter, in a buffer of its own."""
    return jnp.copy(cast(param, storage_dtype(param, dtype)))


@partial(jax.jit, static_argnames="dtype")
def init_sum(param: Array, dtype: DTypeLike | None = None) -> Array:
    return full_like(cast(param, storage_dtype(param, dtype)), 0)


class Share(NamedTuple):
    """How far an average moves on this step, with only the safeguards that this calls for."""

    weight: Array
    arrives: Array | None  # whether the weight is 1, where it can be
    dither: Array | None  # where the weight can be so small that float32 would lose its steps

    @classmethod
    def of(cls, weight: ArrayLike, count: Array, bounds: tuple[float, float] = (0, 1)) -> "Share":
        """`count` must change from step to step. The weight is known to lie within `bounds`."""
        weight = jnp.asarray(weight)
        return cls(
            weight,
            weight == 1 if bounds[1] >= 1 else None,
            dither_at(count) if bounds[0] < _LEAST_PLAIN_WEIGHT else None,
        )


@partial(jax.jit, static_argnames="stays_finite")
def update_average(
    average: Array, x: Array, share: Share, key: Array | None = None, stays_finite: bool = False
) -> Array:
    """Moves a stored average a share of the way to `x`. Only a narrow average needs a `key`."""
    start = widen(average)
    origin, weight, gap = lerp_terms(start, cast_like(x, start), share.weight, share.arrives)
    return _add(origin, weight * (saturate(gap) if stays_finite else gap), average, share, key)


@jax.jit
def add_to_stored(x: Array, direction: Array, share: Share, key: Array | None = None) -> Array:
    """`x` plus a share of `direction`, stored like `x`."""
    return _add(widen(x), times(direction, share.weight), x, share, key)


def _add(x: Array, step: Array, template: Array, share: Share, key: Array | None) -> Array:
    if share.dither is None or x.real.dtype != jnp.float32:
        return store(x + step, template, key)
    return store(by_parts(partial(add_dithered, dither=share.dither), x, step), template, key)
