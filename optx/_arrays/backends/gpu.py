"""A GPU, where a step is bound by memory and by the number of kernels.

A conditional makes XLA copy the predicate to the host and wait, so the host cannot queue the next
kernels. It also splits one fused pass over memory into several. Selects do neither.
"""

import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.backends.base import Backend
from optx._arrays.branching import select
from optx._arrays.squares import two_scale_norm


def from_a_vector(x: Array) -> Array:
    """XLA merges kernels of one shape if they share an operand that is not a scalar."""
    return lax.optimization_barrier(jnp.stack([x, x]))[0]


GPU = Backend(
    ("cuda", "rocm"),
    cond=select,
    norm=two_scale_norm,
    scalar_for_small_leaves=from_a_vector,
    matmul_dtype="float16",  # its float32 products use TF32, which has the mantissa of float16
)
