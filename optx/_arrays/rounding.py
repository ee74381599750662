"""Rounding from float32 to fewer bits, to the nearest value or at random."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

FLOAT32_MANTISSA = 23
# 2**32 over the golden ratio. Its multiples cover the 32-bit numbers as evenly as any can.
GOLDEN = np.uint32(0x9E3779B9)


def mix(x: Array) -> Array:
    """The 32-bit finaliser of MurmurHash3: each input bit flips about half of the output."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@jax.jit
def fold(key: ArrayLike, data: ArrayLike) -> Array:
    """A new 32-bit key from a key and a number."""
    return mix(mix(jnp.uint32(key) + GOLDEN) + jnp.uint32(data))


def noise(key: Array, shape: tuple[int, ...]) -> Array:
    """32 random bits for each position, the same however the array is sharded.

    A hash of the position fuses into the loop that uses it; `jax.random` would fill an array.
    """
    # Starting from the key keeps the compiler from working out every position while it compiles.
    position = jnp.broadcast_to(key, shape)
    for axis in range(len(shape)):
        position = position * GOLDEN + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return mix(position)


def uniform(bits: Array) -> Array:
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


@jax.custom_jvp
def straight_through(rounded: Array, exact: Array) -> Array:
    """The rounded value with the exact one's derivative, which is right on average."""
    return rounded


@straight_through.defjvp
def _straight_through_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return straight_through(*primals), tangents[1]


def drop_bits(x: Array, keep: int, bits: Array) -> Array:
    """Cuts a float32 to `keep` mantissa bits, rounding away from zero as often as is unbiased."""
    dropped = np.uint32((1 << (FLOAT32_MANTISSA - keep)) - 1)
    return jnp.where(jnp.isfinite(x), from_bits((to_bits(x) + (bits & dropped)) & ~dropped), x)


def round_to(x: Array, dtype: DTypeLike, key: Array | None = None) -> Array:
    """The float32 value of `x` rounded to `dtype`: at random given a key, else to the nearest.

    A cast there and back would not do, since the compiler may remove the pair.
    """
    x, info = x.astype(jnp.float32), jnp.finfo(dtype)
    bits = None if key is None else noise(key, x.shape)
    if bits is None:
        rounded = lax.reduce_precision(x, 8, info.nmant)
    else:
        rounded = drop_bits(x, info.nmant, bits)
    if info.nexp < 8:  # below the normal range, values are evenly spaced
        spacing = float(info.smallest_subnormal)
        units = jnp.round(x / spacing) if bits is None else _round_randomly(x / spacing, bits)
        rounded = jnp.where(jnp.abs(x) < float(info.tiny), units * spacing, rounded)
        # A format with no infinity would turn an overflow into NaN.
        beyond = np.inf if np.isinf(np.float32(np.inf).astype(dtype)) else float(info.max)
        overflows = (jnp.abs(rounded) > float(info.max)) & jnp.isfinite(x)
        rounded = jnp.where(overflows, jnp.sign(x) * beyond, rounded)
    return straight_through(lax.stop_gradient(rounded), x)


def _round_randomly(x: Array, bits: Array) -> Array:
    below = jnp.floor(x)
    return jnp.where(uniform(bits) < x - below, below + 1, below)


def dither_at(count: Array) -> Array:
    """One evenly spread number for each count. It serves every element, and costs no hash."""
    return (uniform(count.astype(jnp.uint32) * GOLDEN) - 0.5) * 2.0**-FLOAT32_MANTISSA


def add_dithered(x: Array, step: Array, dither: Array) -> Array:
    """`x + step` in float32, right on average over `dither`s even if `step` is below the spacing.

    Noise of one spacing, added before the sum is rounded, makes that rounding stochastic.
    """
    binade = from_bits(to_bits(lax.stop_gradient(x)) & np.uint32(0x7F800000))
    noisy = step + dither * binade
    # Never backwards: below a power of two the spacing halves, and would trap `x` there.
    return x + straight_through(jnp.where(jnp.sign(step) * noisy > 0, noisy, step * 0), step)
