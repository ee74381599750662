"""Small functions for training loops that keep their own averages and counters."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from optx._config.arguments import Scalar, Tree


def incremental_update(new_tensors: Tree, old_tensors: Tree, step_size: "Scalar") -> Tree:
    """Moves each old leaf the share `step_size` of the way to the new, as for a target network.

    It computes in float32 or wider, and rounds once to the dtype that holds both leaves. So keep
    `old_tensors` in float32: in bfloat16, a `step_size` below 0.004 may not move them at all. For
    an average of the parameters, `ema` sees to that. Leaves that are not numbers, such as `None`,
    come from `new_tensors`.

    Examples:
        >>> print(optx.incremental_update(jnp.array([4.0, 8.0]), jnp.zeros(2), 0.25))
        [1. 2.]
    """

    def move(new: object, old: ArrayLike) -> object:
        if not isinstance(new, Array | np.ndarray | np.generic | int | float | complex):
            return new
        dtype = jnp.result_type(new, old, float)
        wide = dtype if dtype.itemsize >= 4 else jnp.float32
        new, old = jnp.asarray(new, wide), jnp.asarray(old, wide)
        moved = step_size * new + (1 - step_size) * old
        # A constant infinity, as in an attention mask, would be NaN at a step_size of 0 or 1.
        return jnp.where(jnp.isinf(new) & (new == old), new, moved).astype(dtype)

    with jax.numpy_dtype_promotion("standard"):
        return jax.tree.map(move, new_tensors, old_tensors, is_leaf=lambda node: node is None)


def safe_increment(count: "Scalar") -> Array:
    """`count + 1` in the same dtype, stopping at its largest value in place of wrapping round.

    Examples:
        >>> print(optx.safe_increment(jnp.array([0, 2**31 - 1])))
        [         1 2147483647]
    """
    dtype = jnp.result_type(count)
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.minimum(jnp.asarray(count, dtype) + 1, jnp.finfo(dtype).max)
    if not jnp.issubdtype(dtype, jnp.integer):
        raise ValueError(f"safe_increment: count must be an integer or a float, got {dtype}.")
    last = jnp.iinfo(dtype).max - 1
    if isinstance(count, Array):
        return jnp.minimum(count, dtype.type(last)) + 1
    # A 64-bit count on the host has to be capped there, before JAX cuts it to 32 bits.
    return jnp.asarray(np.minimum(np.asarray(count), last), dtype) + 1
