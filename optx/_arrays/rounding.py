"""Rounds float32 to fewer bits, either to the nearest value or at random.

Rounding to the nearest loses every change of less than half the spacing between values, so a 16-bit
weight or average can stop moving. Random rounding goes up or down with the probabilities that make
it right on average.

A *key* here is one uint32, and not a `jax.random` key. The noise is a hash of the key and each
element's position.
"""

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
    """32 random bits for each position, which are the same however the array is sharded.

    The compiler fuses this hash into the loop that uses it, where `jax.random` would fill an array.
    """
    # Starting from the key keeps the compiler from working out every position while it compiles.
    position = jnp.broadcast_to(key, shape)
    for axis in range(len(shape)):
        position = position * GOLDEN + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return mix(position)


def uniform(bits: Array) -> Array:
    """Turns 32 random bits into a float32 in `[0, 1)`."""
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


@jax.custom_jvp
def straight_through(rounded: Array, exact: Array) -> Array:
    """Returns `rounded`, with the derivative of `exact`.

    Rounding has no derivative of any use. Nor has a select that only keeps the sign of a zero.
    """
    return rounded


@straight_through.defjvp
def _straight_through_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return straight_through(*primals), tangents[1]


def drop_bits(x: Array, keep: int, bits: Array) -> Array:
    """Cuts a float32 to `keep` mantissa bits, after adding `bits` to those that are dropped.

    Random `bits` make the rounding unbiased. All ones make it round away from zero.
    """
    dropped = np.uint32((1 << (FLOAT32_MANTISSA - keep)) - 1)
    return jnp.where(jnp.isfinite(x), from_bits((to_bits(x) + (bits & dropped)) & ~dropped), x)


def round_to(
    x: Array, dtype: DTypeLike, key: Array | None = None, step: Array | None = None
) -> Array:
    """Rounds `x` to a value that `dtype` can hold, and returns it as float32.

    It rounds at random if given a key, and otherwise to the nearest. A cast there and back would
    not do, since the compiler may remove the pair. The noise also changes with the `step` that led
    to `x`, so that it is fresh for a new batch even if the key is not.
    """
    x, info = x.astype(jnp.float32), jnp.finfo(dtype)
    bits = None if key is None else noise(key, x.shape)
    if bits is not None and step is not None:
        # The step's last digits are rounded off, since they vary between compilers.
        bits += ((to_bits(lax.stop_gradient(step).astype(jnp.float32)) + 2**13) >> 14) * GOLDEN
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
    """The noise for `add_dithered` at a given step, within half of float32's relative spacing.

    Successive counts cover that range evenly. One number serves every element, so it needs no hash.
    """
    return (uniform(count.astype(jnp.uint32) * GOLDEN) - 0.5) * 2.0**-FLOAT32_MANTISSA


def add_dithered(x: Array, step: Array, dither: Array) -> Array:
    """`x + step` in float32, which is right on average even if `step` is too small to change `x`.

    Adding noise as wide as the spacing, before the sum is rounded, makes that rounding random.
    """
    # The power of two at or below `|x|`, which sets the spacing.
    binade = from_bits(to_bits(lax.stop_gradient(x)) & np.uint32(0x7F800000))
    noisy = step + dither * binade
    # The noise must never reverse the step. Just below a power of two the spacing halves, and steps
    # backwards would trap `x` there.
    return x + straight_through(jnp.where(jnp.sign(step) * noisy > 0, noisy, step * 0), step)
