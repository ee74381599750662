"""What all schedules share: a base class, exact arithmetic on steps, and two shapes of ramp.

Float32 holds whole numbers exactly only up to 2**24, and int32 only up to 2**31. A long run, or one
that counts tokens, passes both. So the functions here compare and subtract steps in a type that
holds them exactly, and convert to float only at the end.
"""

import contextlib
import math
from typing import Annotated, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from optx._arrays.arithmetic import safe_divide
from optx._arrays.compiled import NotCompiled
from optx._arrays.dtypes import standard_promotion
from optx._config.arguments import Scalar, Within, is_unchecked
from optx._config.base import Config
from optx._core.eager import schedule_compiled

# A step number, which is never negative. It is a JAX array, except that a count from the host that
# would overflow int32 stays in NumPy's float64.
Step: TypeAlias = Array | np.ndarray


def check_length(label: str, value: object) -> Scalar:
    """A negative length is how Optax's users ask for a constant."""
    length = Within("(-inf, inf)")(label, value)
    if not is_unchecked(length) and 0 < length < 1:
        raise ValueError(
            f"{label} is a number of steps, got {length!r}. For that share of a run, multiply it "
            "by the run's length."
        )
    return length


Length = Annotated[Scalar, check_length]


class BaseSchedule(Config):
    """A schedule that can be compared, hashed, printed and pickled, unlike a closure.

    A subclass declares its arguments as annotated fields, and implements `_at`.
    """

    def __call__(self, count: ArrayLike) -> Array:
        with contextlib.suppress(NotCompiled):
            return schedule_compiled(self, count)
        return self._value(count)

    def _value(self, count: ArrayLike) -> Array:
        with standard_promotion():
            return self._at(as_step(count))

    def _at(self, step: Step) -> Array:
        """The value at `step`, which comes from `as_step` and may be an array of steps."""
        raise NotImplementedError


def as_step(count: ArrayLike) -> Step:
    """Converts the caller's count to a `Step`.

    A negative count becomes 0, so a schedule has its first value before it starts.
    """
    if isinstance(count, int | float | np.ndarray | np.generic):
        exact = np.asarray(count, np.float64)
        if np.any(np.abs(exact) > np.iinfo(np.int32).max):
            return np.maximum(exact, 0)
    step = jnp.maximum(jnp.asarray(count), 0)
    return step if _is_integer(step) else as_float(step)


def as_float(x: ArrayLike) -> Array:
    return jnp.asarray(x, float)


def _is_integer(x: Step) -> bool:
    return jnp.issubdtype(x.dtype, jnp.integer)


def as_length(length: Scalar, step: Step) -> Scalar:
    """Converts a number of steps so that arithmetic between it and `step` is exact.

    A Python number takes `step`'s integer type if it fits there, and otherwise becomes a float. A
    negative length becomes 0.
    """
    if isinstance(length, Array):
        length = jnp.maximum(length, 0)
        # Without 64-bit mode, JAX 0.10.2 promotes uint32 with int32 to int32, which would overflow.
        return length.astype(step.dtype) if step.dtype == "u4" and length.dtype == "i4" else length
    length = max(length, 0)
    if _is_integer(step) and length % 1 == 0 and length <= np.iinfo(step.dtype).max:
        return step.dtype.type(length)
    return float(length)


def reached(step: Step, boundary: Scalar) -> Array | np.ndarray:
    """Whether `step >= boundary`, even if the boundary is a fraction or too large for the dtype."""
    if _is_integer(step) and not isinstance(boundary, Array):
        boundary = math.ceil(boundary)
        if boundary > np.iinfo(step.dtype).max:
            return jnp.zeros_like(step, bool)
    return step >= as_length(boundary, step)


def since(step: Step, start: Scalar) -> Step:
    """The number of steps that have passed since `start`, or 0 before it."""
    return (step - as_length(start, step)) * reached(step, start)


def progress(step: Step, start: Scalar, length: Scalar) -> Array:
    """How far `step` is through the `length` steps that begin at `start`, from 0 to 1.

    With a length of 0, the result jumps from 0 to 1 at `start`.
    """
    length, is_reached = jnp.maximum(as_float(length), 0), as_float(reached(step, start))
    share = safe_divide(as_float(since(step, start)), length, is_reached)
    return jnp.minimum(share, 1)


def line(start: Scalar, end: Scalar, share: Array) -> Array:
    """A straight line from `start` to `end`, as `share` goes from 0 to 1."""
    return as_float(start) * (1 - share) + as_float(end) * share


def cosine(start: Scalar, end: Scalar, share: Array, exponent: Scalar = 1.0) -> Array:
    """Half a cosine, raised to `exponent`, from `start` to `end` as `share` goes from 0 to 1."""
    return line(end, start, (0.5 + 0.5 * jnp.cos(jnp.pi * share)) ** exponent)
