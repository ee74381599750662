"""The 8-bit format.

Each value is cut to a float with three mantissa bits, which makes a ladder with eight rungs to a
power of two. Each block stores a scale, which is at least about its largest magnitude, and each
element the rung it is on, counted so that the scale's rung is the top code. Code 0 is zero. The
ladder is the same for every scale, so a change of scale adds no error. Signed values (int8) span
a factor of 2**16 and squares (uint8) 2**32, so a moment and its square run out of range together.

Below the lowest rung, a signed value becomes zero and a square goes up to that rung. Either way a
step gets smaller. Rounding at random there would divide noise by a tiny, exact denominator. The
exception is an average that is heading above it, which `onto_ladder` helps over that gap.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from optx._arrays.rounding import FLOAT32_MANTISSA, drop_bits, from_bits, noise, to_bits, uniform
from optx._arrays.scopes import Mark, scope

_MANTISSA = 3
_SHORTEST_BLOCK = 16
_LARGEST_SCALE = 1.875 * 2.0**127
# A moving scale is rounded at random, as the elements are, so it needs room above them.
_HEADROOM = 1.5


def block_axis(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """A block runs along one whole axis, so that it needs no reshape and keeps any sharding.

    The shortest axis that is long enough gives each token of an embedding a scale of its own.
    """
    long_enough = [axis for axis in reversed(range(len(shape))) if shape[axis] >= _SHORTEST_BLOCK]
    return (min(long_enough, key=shape.__getitem__),) if long_enough else None


def _sizes(x: Array) -> Array:
    return jnp.abs(lax.stop_gradient(x)).astype(jnp.float32)


def rough_peak(x: Array) -> Array:
    """Each block's largest magnitude, cut to 16 bits in case the compiler writes them all out."""
    with scope(Mark.PEAK):
        cut = (to_bits(_sizes(x)) >> 16).astype(jnp.uint16)
        peak = jnp.max(cut, block_axis(x.shape), keepdims=True, initial=0)
    return from_bits(peak.astype(jnp.uint32) << 16)


def _as_scale(bound: Array, peak: Array, bits: Array) -> Array:
    rounded = drop_bits(jnp.minimum(bound, _LARGEST_SCALE), _MANTISSA, bits)
    return jnp.where(jnp.isfinite(peak), rounded, peak).astype(jnp.bfloat16)


def exact_scale(x: Array) -> Array:
    """The scale that just holds `x`. It costs a pass over `x` before any code can be written."""
    peak = jnp.max(_sizes(x), block_axis(x.shape), keepdims=True, initial=0)
    return _as_scale(peak, peak, ~jnp.uint32(0))  # rounded up


def moving_scale(
    scale: Array, peak: Array, decay: ArrayLike, weight: ArrayLike, key: Array
) -> Array:
    """A scale for `decay*old + weight*x`, from the `scale` of `old` and the `peak` of `x`.

    Always rounding up would keep it from ever falling at a decay near 1.
    """
    bound = decay * scale.astype(jnp.float32) + (_HEADROOM * jnp.abs(weight)) * peak
    bound = lax.stop_gradient(bound).astype(jnp.float32)
    return _as_scale(bound, peak, key)


def lowest_value(scale: Array, dtype: DTypeLike) -> Array:
    return _value(_bottom(scale, dtype) + 1)


def onto_ladder(x: Array, lowest: Array, is_wanted: Array, key: Array) -> Array:
    """Where wanted, rounds an `x` that is below the `lowest` rung to it or to zero, at random."""
    x = lax.stop_gradient(x).astype(jnp.float32)
    goes_up = is_wanted & (uniform(noise(key, x.shape)) * lowest < jnp.abs(x))
    return jnp.where(goes_up & (jnp.abs(x) < lowest), jnp.where(x < 0, -lowest, lowest), x)


def quantize(x: Array, scale: Array, dtype: DTypeLike, key: Array) -> Array:
    """Codes for `x`, rounded at random. uint8 is for values that are squares."""
    x = lax.stop_gradient(x).astype(jnp.float32)
    size, is_square = jnp.abs(x), dtype == jnp.uint8
    rung = _rung(drop_bits(size, _MANTISSA, noise(key, x.shape))) - _bottom(scale, dtype)
    rung = jnp.minimum(rung, jnp.iinfo(dtype).max)
    on_ladder = (rung if is_square else jnp.where(x < 0, -rung, rung)).astype(dtype)
    below = ((size > 0) & is_square).astype(dtype)
    # Ending on a select of 8-bit values makes XLA store the codes once, and read them from there.
    return jnp.where((size < lowest_value(scale, dtype)) | (size == 0), below, on_ladder)


def dequantize(codes: Array, scale: Array) -> Array:
    rungs = codes.astype(jnp.int32)
    magnitude = jnp.where(rungs == 0, 0, _value(_bottom(scale, codes.dtype) + jnp.abs(rungs)))
    return magnitude if codes.dtype == jnp.uint8 else jnp.where(rungs < 0, -magnitude, magnitude)


def _bottom(scale: Array, dtype: DTypeLike) -> Array:
    """The rung of code 0."""
    return _rung(scale.astype(jnp.float32)) - jnp.iinfo(dtype).max


def _rung(magnitude: Array) -> Array:
    return (to_bits(magnitude) >> (FLOAT32_MANTISSA - _MANTISSA)).astype(jnp.int32)


def _value(rung: Array) -> Array:
    return from_bits(jnp.maximum(rung, 0).astype(jnp.uint32) << (FLOAT32_MANTISSA - _MANTISSA))
