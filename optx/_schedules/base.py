"""What all schedules share: exact arithmetic on steps, and the two shapes of a ramp.

Float32 counts only to 2**24, and JAX's default integers only to 2**31. So steps are compared and
subtracted in a type that holds them, and become floats last.
"""

import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from optx._arrays.arithmetic import safe_divide
from optx._arrays.dtypes import standard_promotion
from optx._config.arguments import Check, Scalar
from optx._config.base import Config

# A JAX array, or NumPy's float64 for steps that JAX would wrap round. Never negative.
Step: TypeAlias = Array | np.ndarray


class BaseSchedule(Config):
    """A schedule that is a value: it can be compared, hashed, printed and pickled."""

    def __call__(self, count: ArrayLike) -> Array:
        with standard_promotion():
            return self._at(as_step(count))

    def _at(self, step: Step) -> Array:
        raise NotImplementedError


def as_step(count: ArrayLike) -> Step:
    """`count` in a type that holds it. Before step 0, a schedule has its first value."""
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
    """A number of steps, from 0 up: of `step`'s integer type if that holds it, or else a float."""
    if isinstance(length, Array):
        length = jnp.maximum(length, 0)
        # JAX would combine uint32 with int32 in int32.
        return length.astype(step.dtype) if step.dtype == "u4" and length.dtype == "i4" else length
    length = max(length, 0)
    if _is_integer(step) and length % 1 == 0 and length <= np.iinfo(step.dtype).max:
        return step.dtype.type(length)
    return float(length)


def reached(step: Step, boundary: Scalar) -> Array | np.ndarray:
    if _is_integer(step) and not isinstance(boundary, Array):
        boundary = math.ceil(boundary)
        if boundary > np.iinfo(step.dtype).max:
            return jnp.zeros_like(step, bool)
    return step >= as_length(boundary, step)


def since(step: Step, start: Scalar) -> Step:
    """The steps that have passed since `start`: 0 until it is reached."""
    return (step - as_length(start, step)) * reached(step, start)


def progress(step: Step, start: Scalar, length: Scalar) -> Array:
    """How far `step` is through the `length` steps from `start`, from 0 to 1."""
    length, is_reached = jnp.maximum(as_float(length), 0), as_float(reached(step, start))
    share = safe_divide(as_float(since(step, start)), length, is_reached)
    return jnp.minimum(share, 1)


def line(start: Scalar, end: Scalar, share: Array) -> Array:
    return as_float(start) * (1 - share) + as_float(end) * share


def cosine(start: Scalar, end: Scalar, share: Array, exponent: Scalar = 1.0) -> Array:
    return line(end, start, (0.5 + 0.5 * jnp.cos(jnp.pi * share)) ** exponent)


def tuple_of(check: Check) -> Check:
    """A check for a list, from the check for its items."""

    def check_each(label: str, values: object) -> tuple[object, ...]:
        if isinstance(values, Mapping | str) or not isinstance(values, Iterable):
            raise TypeError(f"{label} must be a list, got {values!r}.")
        return tuple(check(f"{label}[{i}]", value) for i, value in enumerate(values))

    return check_each
