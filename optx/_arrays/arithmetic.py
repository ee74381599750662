"""Pieces of arithmetic that are easy to get subtly wrong, and that many rules share."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from optx._arrays.dtypes import cast, largest, widen


@jax.custom_jvp
def sqrt(x: Array) -> Array:
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return sqrt(x), dx * jnp.where(x > 0, 0.5 * lax.rsqrt(jnp.where(x > 0, x, 1)), 0)


def safe_sqrt(x: Array | float) -> Array:
    """A square root whose derivative at 0 is 0, where that of `jnp.sqrt` is infinite.

    Use it in a `Rule`, so that `jax.grad` through a step stays finite when a gradient is zero.

    Examples:
        >>> print(optx.safe_sqrt(4.0), jax.grad(optx.safe_sqrt)(0.0))
        2.0 0.0
    """
    x = jnp.asarray(x)
    return sqrt(x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float))


def square(x: Array) -> Array:
    """The squared magnitude, which is real for complex `x` too."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def norm(x: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    return sqrt(jnp.sum(square(x), axis, keepdims=axis is not None))


def rms(its_norm: Array, count: ArrayLike) -> Array:
    return its_norm / jnp.sqrt(jnp.maximum(jnp.asarray(count, its_norm.dtype), 1))


def by_parts(function: Callable[..., Array], *arrays: Array) -> Array:
    """Applies a real function to real arrays, or to each part of complex ones."""
    if not jnp.iscomplexobj(arrays[0]):
        return function(*arrays)
    return lax.complex(function(*(x.real for x in arrays)), function(*(x.imag for x in arrays)))


def clamp(x: Array, limit: Array | float) -> Array:
    """`x` within `[-limit, limit]`. A NaN stays one."""
    return by_parts(lambda part: jnp.clip(part, -limit, limit), x)


def saturate(x: Array) -> Array:
    """`x`, with the largest finite value in place of an infinity."""
    return clamp(x, largest(x.dtype))


def squarable(x: Array) -> Array:
    """`x`, clamped so that 2**27 of its squares have a finite sum: at 2**50 in float32."""
    return clamp(x, 2.0 ** (jnp.finfo(x.dtype).maxexp // 2 - 14))


def unless_infinite(x: Array, value: Array) -> Array:
    # XLA would share a plain 0 with the zeros that a backward scan starts from, and write it out.
    return jnp.where(jnp.isinf(x), -0.0, value)


def zero_infinities(x: Array) -> Array:
    return unless_infinite(x, x)


def no_update(update: Array) -> Array:
    return jnp.full_like(update, -0.0)  # adding +0.0 would turn a parameter's -0.0 into +0.0


@jax.jit
def zero_unless(condition: Array, update: Array) -> Array:
    # Widened first: XLA drops casts on a GPU, so only the wide value is the one that was checked.
    return jnp.where(condition, widen(update), no_update(widen(update)))


@jax.jit
def times(update: Array, *factors: ArrayLike) -> Array:
    update = widen(update)
    for factor in factors:
        update = update * cast(factor, update.real.dtype)
    return update


@jax.jit
def difference(target: Array, x: Array) -> Array:
    """The update that takes `x` to `target`: none if they are equal, even if infinite."""
    target, x = widen(target), widen(x)
    return jnp.where(target == x, -0.0, target - x)


def lerp(start: Array, end: Array, weight: ArrayLike) -> Array:
    """Moves `start` a share of the way to `end`, arriving exactly when `weight` is 1."""
    origin, weight, gap = lerp_terms(start, end, weight, jnp.asarray(weight) == 1)
    return origin + weight * gap


def lerp_terms(
    start: Array, end: Array, weight: ArrayLike, arrives: Array | None
) -> tuple[Array, Array, Array]:
    """`lerp` as `origin + weight*gap`. An infinite `start`, such as a mask's, stays as it is."""
    end, weight = cast(end, start.dtype), cast(weight, start.real.dtype)
    gap = unless_infinite(start, end - start)
    if arrives is None:
        return start, weight, gap
    # Where it arrives, the step is written from the other end, which keeps its derivative.
    return jnp.where(arrives, end, start), jnp.where(arrives, weight - 1, weight), gap


def update_moment(moment: Array, x: Array, decay: ArrayLike) -> Array:
    return decay * moment + (1 - decay) * x


def safe_divide(numerator: ArrayLike, denominator: ArrayLike, otherwise: ArrayLike) -> Array:
    """A quotient, with `otherwise` in place of a division by zero, in the derivative too."""
    defined = denominator != 0
    return jnp.where(defined, numerator / jnp.where(defined, denominator, 1), otherwise)


def log_of(decay: Array | float) -> Array | float:
    """The logarithm of a decay rate; of a Python number, before it is rounded to float32."""
    tiny = 1e-30  # stands in for 0, whose logarithm would put NaN into derivatives
    if isinstance(decay, Array):
        return jnp.log(jnp.maximum(decay, tiny))
    return math.log(max(decay, tiny))


def bias_correction(decay: Array | float, t: Array) -> Array:
    """`1 - decay**t`, without the cancellation that ruins it for a decay near 1."""
    return -jnp.expm1(t * log_of(decay))


def is_zero(value: object) -> bool:
    """Whether a hyperparameter is known, while tracing, to switch its term off."""
    return value is None or (isinstance(value, int | float) and value == 0)


def decayed(
    direction: Array,
    p: Array,
    weight_decay: ArrayLike | None,
    selected: Array | bool = True,
    cautious: bool = False,
) -> Array:
    """Adds weight decay to a direction that is about to be subtracted from `p`.

    With `cautious`, only where the direction does not already oppose the decay.
    """
    if weight_decay is None or is_zero(weight_decay) or selected is False:
        return direction
    if selected is not True:
        p = jnp.where(selected, p, 0)
    if cautious:
        # Signs, since the product of two small numbers could underflow.
        p = by_parts(lambda x, d: jnp.where(jnp.sign(x) * jnp.sign(d) >= 0, x, 0), p, direction)
    return direction + weight_decay * p
