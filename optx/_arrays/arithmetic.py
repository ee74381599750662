"""Arithmetic that many rules share, and that is easy to get subtly wrong.

The functions here take care of the edge cases, so that a rule can read like its equations: complex
values, infinities, signed zeros, and derivatives at zero.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from optx._arrays.dtypes import cast, largest, widen
from optx._arrays.rounding import straight_through


@jax.custom_jvp
def sqrt(x: Array) -> Array:
    """A square root whose derivative at 0 is 0. `safe_sqrt` is its public form."""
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


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def refusing_derivative(x: Any, message: str) -> Any:
    """Returns `x`, for work whose derivative would be wrong. Asking for it raises `message`."""
    return x


@refusing_derivative.defjvp
def _refuse(message: str, primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(message)


def square(x: Array) -> Array:
    """The squared magnitude, which is real for complex `x` too."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def norm(x: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    """The Euclidean norm, with no guard against overflow. A given `axis` is kept, as length 1."""
    return sqrt(jnp.sum(square(x), axis, keepdims=axis is not None))


def rms(its_norm: Array, count: ArrayLike) -> Array:
    """The root mean square of `count` elements, given their norm. It is 0 if there are none."""
    return its_norm / jnp.sqrt(jnp.maximum(jnp.asarray(count, its_norm.dtype), 1))


def by_parts(function: Callable[..., Array], *arrays: Array) -> Array:
    """Applies a real function to real arrays, or to each part of complex ones."""
    if not jnp.iscomplexobj(arrays[0]):
        return function(*arrays)
    return lax.complex(function(*(x.real for x in arrays)), function(*(x.imag for x in arrays)))


def clamp(x: Array, limit: Array | float) -> Array:
    """Limits `x` to `[-limit, limit]`. A NaN stays a NaN."""
    return by_parts(lambda part: jnp.clip(part, -limit, limit), x)


def keep_within(x: Array, limit: float) -> Array:
    """`clamp` for a safeguard. It is one operation, with a cheap derivative of 0 at the limit."""
    bound = np.asarray(limit, jnp.finfo(x.dtype).dtype)
    return by_parts(lambda part: lax.clamp(-bound, part, bound), x)


def saturate(x: Array) -> Array:
    """Replaces each infinity in `x` by the largest finite value of the same sign."""
    return keep_within(x, largest(x.dtype))


def largest_squarable(dtype: DTypeLike) -> float:
    """The size at which 2**27 squares still have a finite sum. In float32 it is 2**50."""
    return 2.0 ** (jnp.finfo(dtype).maxexp // 2 - 14)


def squarable(x: Array) -> Array:
    return keep_within(x, largest_squarable(x.dtype))


def unless_infinite(x: Array, value: Array) -> Array:
    """Returns `value`, with zero wherever `x` is infinite."""
    # The zero is negative because XLA would merge a plain 0 with the zeros that a backward scan
    # starts from, and write the whole array out.
    return jnp.where(jnp.isinf(x), -0.0, value)


def zero_infinities(x: Array) -> Array:
    return unless_infinite(x, x)


def no_update(update: Array) -> Array:
    """An update that changes nothing. It is -0.0, since adding +0.0 would turn -0.0 into +0.0."""
    return jnp.full_like(update, -0.0)


@jax.jit
def zero_unless(condition: Array, update: Array) -> Array:
    """Returns `update` in float32 or wider if `condition` holds, and otherwise no update."""
    # Widen before selecting. On a GPU, XLA may drop a cast to 16 bits and back, so only the wide
    # value is sure to be the one that the guard checked.
    return jnp.where(condition, widen(update), no_update(widen(update)))


@jax.jit
def times(update: Array, *factors: ArrayLike) -> Array:
    """Multiplies `update` by each factor in turn, in float32 or wider."""
    update = widen(update)
    for factor in factors:
        update = update * cast(factor, update.real.dtype)
    return update


@jax.jit
def difference(target: Array, x: Array) -> Array:
    """The update that takes `x` to `target`. It is zero if they are equal, even if infinite."""
    target, x = widen(target), widen(x)
    gap = target - x
    return straight_through(jnp.where(target == x, -0.0, gap), gap)


@jax.jit
def differs(target: Array, param: Array) -> Array:
    """Where a leaf that has no update must move to reach `target`.

    The rest must keep its bits. Moving it by zero would flush a subnormal, and change a NaN.
    """
    return abs(difference(target, param)) > 0


def lerp(start: Array, end: Array, weight: ArrayLike) -> Array:
    """Moves `start` a share of the way to `end`, arriving exactly when `weight` is 1."""
    origin, weight, gap = lerp_terms(start, end, weight, jnp.asarray(weight) == 1)
    return origin + weight * gap


def lerp_terms(
    start: Array, end: Array, weight: ArrayLike, arrives: Array | None
) -> tuple[Array, Array, Array]:
    """The terms of `lerp`, which is `origin + weight*gap`, for a caller that rounds the sum.

    `arrives` says whether `weight` is 1, and is None if it never can be. An infinite `start`, such
    as an entry of an attention mask, has no gap, so it does not turn into NaN.
    """
    end, weight = cast(end, start.dtype), cast(weight, start.real.dtype)
    gap = unless_infinite(start, end - start)
    if arrives is None:
        return start, weight, gap
    # At a weight of 1, `start + gap` might round to something other than `end`. Writing it as `end
    # + (weight - 1)*gap` is exact, and still has the right derivative.
    return jnp.where(arrives, end, start), jnp.where(arrives, weight - 1, weight), gap


def update_moment(moment: Array, x: Array, decay: ArrayLike) -> Array:
    return decay * moment + (1 - decay) * x


def safe_divide(numerator: ArrayLike, denominator: ArrayLike, otherwise: ArrayLike) -> Array:
    """A quotient, or `otherwise` where the denominator is zero. The derivative stays finite."""
    defined = denominator != 0
    return jnp.where(defined, numerator / jnp.where(defined, denominator, 1), otherwise)


def is_floor(eps: ArrayLike) -> bool:
    """Whether `eps` is known, while tracing, to be above zero in float32."""
    return isinstance(eps, int | float) and eps >= float(np.finfo(np.float32).tiny)


def divide_with_eps(x: Array | float, size: Array, eps: ArrayLike) -> Array:
    """`x / size`, where `size` includes `eps`. An element with no size takes no step.

    A NaN there would stay in the state of every later link, even under a guard.
    """
    return x / size if is_floor(eps) else safe_divide(x, size, 0)


def log_of(decay: Array | float) -> Array | float:
    """The logarithm of a decay's size. A Python number is not rounded to float32 first."""
    tiny = 1e-30  # stands in for 0, whose logarithm would put NaN into derivatives
    if isinstance(decay, Array):
        return jnp.log(jnp.maximum(abs(decay), tiny))
    return math.log(max(abs(decay), tiny))


def bias_correction(decay: Array | float, t: Array) -> Array:
    """`1 - decay**t` for a whole `t`, without the cancellation that ruins it for a decay near 1."""
    # This equals `-expm1(t * log(decay))`, which takes a quarter of the time of a tiny step.
    y = jnp.tanh(t * (-0.5 * log_of(decay)))
    if not isinstance(decay, Array) and decay >= 0:
        return 2 * y / (1 + y)
    # The logarithm has lost the sign, and the derivative at 0, which only the first step has.
    is_negative = (decay < 0) & (t % 2 == 1)
    return jnp.where(t == 1, 1 - decay, 2 * jnp.where(is_negative, 1, y) / (1 + y))


def is_zero(value: object) -> bool:
    """Whether a hyperparameter is known, while tracing, to switch its term off."""
    return value is None or (isinstance(value, int | float) and value == 0)


def selects_any(mask: Any) -> bool:
    """Whether a leaf's mask, which may be an array, can be true anywhere."""
    return isinstance(mask, jax.core.Tracer) or bool(np.any(np.asarray(mask)))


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
