"""Integers in a dtype that can be moved, gathered and sliced, but not added: that of a key."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

# JAX's error for an operation quotes the name of the dtype.
_TAG = "the indices of an optx.Rows. To sum Rows, concatenate or all_gather(tiled=True)"


@functools.cache
def _implementation(bits: int) -> Any:
    nothing: Any = dict.fromkeys(("seed", "split", "random_bits", "fold_in"))
    return define_prng_impl(key_shape=(bits // 32,), name=f"rows{bits}", tag=_TAG, **nothing)


def sealed(x: Any) -> Any:
    """Anything but an array of integers is left as it is, such as a sharding."""
    if not hasattr(x, "dtype") or not jax.dtypes.issubdtype(x.dtype, jnp.integer):
        return x
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(dtype=jax.eval_shape(sealed, x).dtype)
    limits = jnp.iinfo(jnp.result_type(int))  # an index that is out of range must stay so
    low, high = max(limits.min, np.iinfo(x.dtype).min), min(limits.max, np.iinfo(x.dtype).max)
    x = jnp.asarray(x.clip(x.dtype.type(low), x.dtype.type(high)), int)
    return jax.random.wrap_key_data(
        x[..., None].view(jnp.uint32), impl=_implementation(limits.bits)
    )


def unsealed(x: Any) -> Any:
    if not isinstance(x, jax.Array) or not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x
    words = jax.random.key_data(x)
    return words.view(f"int{32 * words.shape[-1]}")[..., 0]
