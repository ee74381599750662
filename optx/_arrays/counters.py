"""Step counters, which saturate rather than wrap, and the schedules that they drive."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from optx._arrays.dtypes import cast
from optx._config.arguments import Scalar, Scheduled, check_schedule

LAST_COUNT = 2**31 - 1
# A schedule sees no count above this, so that its own `step + 1` cannot overflow.
LAST_SCHEDULED = 2**31 - 2**16


def counter() -> Array:
    return jnp.zeros((), jnp.int32)


def safe_increment(count: "Scalar") -> Array:
    """`count + 1` in the same dtype, stopping at its largest value in place of wrapping round.

    Examples:
        >>> print(optx.safe_increment(jnp.array([0, 2**31 - 1])))
        [         1 2147483647]
    """
    dtype = jnp.result_type(count)
    if not jnp.issubdtype(dtype, jnp.integer) and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"safe_increment: count must be an integer or a float, got {dtype}.")
    if not isinstance(count, Array):
        # A 64-bit count on the host has to be capped there, before JAX cuts it to 32 bits.
        count = np.minimum(np.asarray(count), _limits(dtype).max).astype(dtype)
    return _incremented(count)


@jax.jit
def _incremented(count: Array) -> Array:
    last = count.dtype.type(_limits(count.dtype).max)
    return jnp.minimum(count, last - count.dtype.type(1)) + 1


def _limits(dtype: DTypeLike) -> Any:
    return jnp.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype)


@jax.jit
def tick(steps: Array, phase: Array, period: ArrayLike) -> tuple[Array, Array]:
    """The next step count and its remainder by `period`, which goes on when the count is full."""
    position = jnp.where(steps < LAST_COUNT, steps, phase)
    return safe_increment(steps), cast((position % period + 1) % period, jnp.int32)


@jax.jit
def next_age(age: Array, period: Array | int) -> Array:
    """`age + 1`. When full it steps back by whole periods, which keeps its rhythm going."""
    return cast(jnp.where(age < LAST_COUNT, age, age - (2**30 // period) * period) + 1, jnp.int32)


def at_step(label: str, value: Scheduled, steps: Array, dtype: DTypeLike) -> Any:
    """A hyperparameter's value now. Python numbers stay as they are, in double precision."""
    if callable(value):
        result = check_schedule(label, value)(jnp.minimum(steps, LAST_SCHEDULED))
        if isinstance(result, str) or result is None or jnp.shape(result) != ():
            raise ValueError(f"{label} is a schedule that must return a scalar, got {result!r}.")
        return cast(jnp.asarray(result, dtype), dtype)
    return cast(value, dtype) if isinstance(value, Array) else value


@jax.jit
def finite_or_zero(x: Array) -> Array:
    """What a link inside a guard reads for a schedule that is not finite."""
    return jnp.where(jnp.isfinite(x), x, 0)
