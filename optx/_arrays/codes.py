"""The 8-bit format in which rules can store their state.

Each value is cut to a float with three mantissa bits. Those floats form a *ladder* with eight
*rungs* for each power of two. An array is divided into *blocks*, and each block stores a *scale*,
which is at least about its largest magnitude. Each element stores a *code*, which is its rung,
counted so that the scale's rung is the top code. Code 0 means zero.

The ladder is the same for every scale, so a change of scale adds no error. Signed values (int8)
span a factor of 2**16 and squares (uint8) 2**32, so a moment and its square run out of range
together.

Values are rounded at random, except below a block's lowest rung. There a signed value becomes zero
and a square goes up to that rung, both of which make a step smaller. Random rounding there would
divide noise by a tiny denominator. The one exception is an average that is growing towards a value
above that rung: `onto_ladder` lets it get started.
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
    """The axis along which blocks run, or None if the whole array is one block.

    A block spans one whole axis, so it needs no reshape and suits any sharding. Choosing the
    shortest axis that is long enough gives each token of an embedding a scale of its own.
    """
    long_enough = [axis for axis in reversed(range(len(shape))) if shape[axis] >= _SHORTEST_BLOCK]
    return (min(long_enough, key=shape.__getitem__),) if long_enough else None


def _sizes(x: Array) -> Array:
    return jnp.abs(lax.stop_gradient(x)).astype(jnp.float32)


def rough_peak(x: Array) -> Array:
    """Each block's largest magnitude, to the precision of bfloat16.

    The magnitudes are cut to 16 bits first, which halves the memory if the compiler writes them
    out.
    """
    with scope(Mark.PEAK):
        cut = (to_bits(_sizes(x)) >> 16).astype(jnp.uint16)
        peak = jnp.max(cut, block_axis(x.shape), keepdims=True, initial=0)
    return from_bits(peak.astype(jnp.uint32) << 16)


def _as_scale(bound: Array, peak: Array, bits: Array) -> Array:
    """Rounds `bound` to a rung, using the random `bits`. A `peak` that is not finite is kept."""
    rounded = drop_bits(jnp.minimum(bound, _LARGEST_SCALE), _MANTISSA, bits)
    return jnp.where(jnp.isfinite(peak), rounded, peak).astype(jnp.bfloat16)


def exact_scale(x: Array) -> Array:
    """The smallest scale that holds `x`. It costs a pass over `x` before any code is written."""
    peak = jnp.max(_sizes(x), block_axis(x.shape), keepdims=True, initial=0)
    return _as_scale(peak, peak, ~jnp.uint32(0))  # rounded up


def moving_scale(
    scale: Array, peak: Array, decay: ArrayLike, weight: ArrayLike, key: Array
) -> Array:
    """A scale for `decay*old + weight*x`, from the `scale` of `old` and the `peak` of `x`.

    It is rounded at random. If it were always rounded up, it could never fall at a decay near 1.
    """
    bound = jnp.abs(decay) * scale.astype(jnp.float32) + (_HEADROOM * jnp.abs(weight)) * peak
    bound = lax.stop_gradient(bound).astype(jnp.float32)
    return _as_scale(bound, peak, key)


def lowest_value(scale: Array, dtype: DTypeLike) -> Array:
    """The smallest magnitude, other than zero, that a block with this scale can hold."""
    return _value(_bottom(scale, dtype) + 1)


def onto_ladder(x: Array, lowest: Array, is_wanted: Array, key: Array) -> Array:
    """Where `is_wanted`, rounds values below the `lowest` rung to it or to zero, without bias."""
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
    """The float32 values that `codes` stand for."""
    rungs = codes.astype(jnp.int32)
    magnitude = jnp.where(rungs == 0, 0, _value(_bottom(scale, codes.dtype) + jnp.abs(rungs)))
    return magnitude if codes.dtype == jnp.uint8 else jnp.where(rungs < 0, -magnitude, magnitude)


def _bottom(scale: Array, dtype: DTypeLike) -> Array:
    """The rung of code 0."""
    return _rung(scale.astype(jnp.float32)) - jnp.iinfo(dtype).max


def _rung(magnitude: Array) -> Array:
    """The rung at or below a float32, which is its exponent and its first three mantissa bits."""
    return (to_bits(magnitude) >> (FLOAT32_MANTISSA - _MANTISSA)).astype(jnp.int32)


def _value(rung: Array) -> Array:
    return from_bits(jnp.maximum(rung, 0).astype(jnp.uint32) << (FLOAT32_MANTISSA - _MANTISSA))
