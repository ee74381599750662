"""Ways to compute a norm that neither overflows nor underflows. Each back end picks one.

In float32, squares overflow above about 1e19 and vanish below about 1e-19. The usual cure is to
divide by the largest magnitude, but finding that takes another pass over memory. These functions
sum the squares at two or three fixed scales in one pass, and keep whichever sum is in range.

With `together`, arrays may share a sum, which makes fewer kernels. Without it, each array has sums
of its own, which the compiler can share with another norm of that array.

The remarks on XLA's kernels are about its GPU compiler, whose counts `make accelerators` checks
with JAX 0.11.2.
"""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from optx._arrays.arithmetic import square
from optx._arrays.dtypes import cast, scalar_dtype, wide_dtype, widen
from optx._arrays.sharding import is_explicit, is_placed_by_compiler
from optx._versions import optimization_barrier, varying_axes

_LONG_ROW = 256  # long enough that a sum for each row takes next to no memory
_TINY = 2**12  # elements
_MOST_TOGETHER = 32  # arrays in one kernel, which can take only so many operands


class Norm(NamedTuple):
    """A norm as `scaled / rescale`, since even finite gradients can have one that overflows."""

    scaled: Array
    rescale: Array

    @property
    def value(self) -> Array:
        return self.scaled / self.rescale


def far_from_one(dtype: DTypeLike) -> float:
    """A power of two that brings squares which underflow or overflow back into range."""
    return 2.0 ** (jnp.finfo(dtype).maxexp * 11 // 16)


def rescale_for(sum_of_squares: Array) -> Array:
    """The factor by which to scale the values before squaring them: 1 if this sum is in range."""
    far, one = far_from_one(sum_of_squares.dtype), jnp.ones_like(sum_of_squares)
    rescale = jnp.where(sum_of_squares < 1 / far, far, one)
    return jnp.where(jnp.isfinite(sum_of_squares), rescale, 1 / far)


def from_three_scales(plain: Array, raised: Array, lowered: Array) -> Norm:
    """The norm, from the sums of squares of `x`, `x*far` and `x/far`, for `far_from_one`."""
    rescale = rescale_for(plain)
    chosen = jnp.where(rescale > 1, raised, jnp.where(rescale < 1, lowered, plain))
    return Norm(jnp.sqrt(chosen), rescale)


def to_three_scales(norm: Norm) -> Array:
    """The inverse of `from_three_scales`. In this form, norms can be joined by adding them."""
    far = far_from_one(norm.scaled.dtype)
    ratios = np.array([1, far, 1 / far], norm.scaled.dtype) / norm.rescale
    return square(optimization_barrier(ratios) * norm.scaled)


def three_scales(dtype: DTypeLike) -> tuple[Array, ...]:
    """A zero, and the factors that raise and lower the values, all hidden from the compiler."""
    return _unknown([0, far_from_one(dtype), 1 / far_from_one(dtype)], dtype)


def _two_scales(dtype: DTypeLike) -> tuple[Array, ...]:
    """Like `three_scales`, with factors that cover nearly the whole range without a plain sum.

    In float32, the lowered sum has room for 2**32 of the largest numbers, and the raised one is
    exact down to a norm of 1e-26.
    """
    exponent = np.finfo(dtype).maxexp
    return _unknown([0, 2.0 ** (exponent // 4), 2.0 ** (-exponent * 5 // 8)], dtype)


def _unknown(numbers: list[float], dtype: DTypeLike) -> tuple[Array, ...]:
    """Hides a zero and some factors from the compiler, for squaring `x*factor + zero`.

    If XLA knew the factor or `x`, it could square the factor on its own, which overflows.
    """
    return optimization_barrier(tuple(np.array(numbers, dtype)))


def one_pass_norm(arrays: list[Array], together: bool = False) -> Norm:
    """Sums the squares at three scales in one read, and keeps the sum that is in range."""
    zero, *factors = three_scales(scalar_dtype(arrays))
    return from_three_scales(*_sums(_batches(arrays, together), [None, *factors], zero))


def two_scale_norm(arrays: list[Array], together: bool) -> Norm:
    """Like `one_pass_norm` with two scales, which compiles faster, but is inexact below 1e-26."""
    # XLA would fuse two sums into the leaf's own step, and then split that step into two kernels.
    if not together:
        return one_pass_norm(arrays)
    zero, *factors = _two_scales(scalar_dtype(arrays))
    return _from_two_scales(*_sums(_batches(tiny_joined(arrays), True), factors, zero), *factors)


def one_sum_norm(arrays: list[Array], together: bool) -> Norm:
    """A norm at two scales, carried as the real and imaginary parts of one complex sum.

    XLA fuses only one sum into a kernel that has other results. This lets a step measure its
    updates without writing them out.
    """
    dtype = scalar_dtype(arrays)
    zero, *factors = _two_scales(dtype)
    total = lax.complex(zero, zero)
    for x in map(widen, arrays):
        squares = lax.complex(*(square(x * factor + zero).astype(dtype) for factor in factors))
        # Sum each row first. XLA would otherwise reshape the array, and could not update it in
        # place.
        total += jnp.sum(optimization_barrier(squares.sum(-1)) if x.ndim > 1 else squares)
    return _from_two_scales(total.real, total.imag, *factors)


def _from_two_scales(raised: Array, lowered: Array, far: Array, near: Array) -> Norm:
    fits = jnp.isfinite(raised)
    return Norm(jnp.sqrt(jnp.where(fits, raised, lowered)), jnp.where(fits, far, near))


def tiny_joined(arrays: list[Array]) -> list[Array]:
    """Concatenates the tiny arrays, so that the compiler does not make a sum for each."""
    groups = collections.defaultdict(list)
    for i, x in enumerate(arrays):
        is_tiny = isinstance(x.size, int) and x.size <= _TINY
        is_tiny &= not is_placed_by_compiler(x) and not is_explicit(x)
        groups[(x.dtype, varying_axes(x)) if is_tiny else i].append(x)
    return [xs[0] if len(xs) == 1 else jnp.concatenate(xs, None) for xs in groups.values()]


def _batches(arrays: list[Array], together: bool) -> list[list[Array]]:
    """Groups the arrays that can add their squares element by element, and then share one sum."""
    groups = collections.defaultdict(list)
    for i, x in enumerate(arrays):
        is_alone = not together or (x.ndim > 1 and is_placed_by_compiler(x))
        groups[i if is_alone else jax.typeof(x)].append(x)
    size = _MOST_TOGETHER
    return [xs[i : i + size] for xs in groups.values() for i in range(0, len(xs), size)]


def _sums(groups: list[list[Array]], factors: Sequence[Array | None], zero: Array) -> list[Array]:
    """The sum of the squares of all the arrays at each scale. A factor of None means 1."""
    parts = [_sums_of_batch(batch, factors, zero) for batch in groups]
    return [sum((part[i] for part in parts), zero) for i in range(len(factors))]


@jax.jit
def _sums_of_batch(batch: list[Array], factors: list[Array | None], zero: Array) -> list[Array]:
    batch = [cast(x, jnp.promote_types(wide_dtype(x), zero.dtype)) for x in batch]
    factors, zero = jax.tree.map(lambda k: jnp.broadcast_to(k, batch[0].shape), (factors, zero))
    scaled = (batch if k is None else [x * k + zero for x in batch] for k in factors)
    squares = [functools.reduce(jnp.add, map(square, arrays)) for arrays in scaled]
    x = squares[0]
    if x.ndim > 1 and isinstance(x.shape[-1], int) and x.shape[-1] >= _LONG_ROW:
        # A large sum takes two kernels. This way all the scales share the second.
        return list(jnp.sum(jnp.stack([jnp.sum(y, -1) for y in squares]), range(1, x.ndim)))
    return list(map(jnp.sum, squares))
