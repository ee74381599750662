"""Hides the indices of a `Rows` in a dtype that can be moved and sliced, but not added.

A `Rows` is a pytree, so `psum`, or a `tree.map` that sums gradients, would add up its indices along
with its values, and the wrong rows would be trained. JAX refuses arithmetic on random keys. Storing
the indices as keys turns that mistake into an error.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

# JAX's error quotes the name of the dtype, so the name says how to mend the mistake.
_TAG = "the indices of an optx.Rows. To sum Rows, concatenate or all_gather(tiled=True)"


@functools.cache
def _implementation(bits: int) -> Any:
    """A kind of key that holds one integer of this width, and cannot make random numbers."""
    nothing: Any = dict.fromkeys(("seed", "split", "random_bits", "fold_in"))
    return define_prng_impl(key_shape=(bits // 32,), name=f"rows{bits}", tag=_TAG, **nothing)


def sealed(x: Any) -> Any:
    """Hides an array of integers. Anything else, such as a sharding, is returned as it is."""
    if not hasattr(x, "dtype") or not jax.dtypes.issubdtype(x.dtype, jnp.integer):
        return x
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(dtype=jax.eval_shape(sealed, x).dtype)
    # Clip before the cast, so that an index which is out of range cannot wrap round into range.
    limits = jnp.iinfo(jnp.result_type(int))
    low, high = max(limits.min, np.iinfo(x.dtype).min), min(limits.max, np.iinfo(x.dtype).max)
    x = jnp.asarray(x.clip(x.dtype.type(low), x.dtype.type(high)), int)
    return jax.random.wrap_key_data(
        x[..., None].view(jnp.uint32), impl=_implementation(limits.bits)
    )


def unsealed(x: Any) -> Any:
    """Gives back the integers that `sealed` hid. Anything else is returned as it is."""
    if not isinstance(x, jax.Array) or not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x
    words = jax.random.key_data(x)
    return words.view(f"int{32 * words.shape[-1]}")[..., 0]
