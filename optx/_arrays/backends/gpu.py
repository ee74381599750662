"""A GPU, where a step is bound by memory and by the number of kernels.

A conditional makes XLA copy the predicate to the host and wait, so the host cannot queue the next
kernels. It also splits one fused pass over memory into several. Selects do neither.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.backends.base import Backend
from optx._arrays.branching import branch, select
from optx._arrays.squares import two_scale_norm

T = TypeVar("T")


def from_a_vector(x: Array) -> Array:
    """XLA merges kernels of one shape if they share an operand that is not a scalar."""
    return lax.optimization_barrier(jnp.stack([x, x]))[0]


def idle_first(condition: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """XLA removes the copies of the true branch first, and the usual one must have none."""
    return branch(~condition, otherwise, then)


GPU = Backend(
    ("cuda", "rocm", "oneapi"),
    cond=select,
    collective_cond=idle_first,
    norm=two_scale_norm,
    scalar_for_small_leaves=from_a_vector,
    matmul_dtype="float16",  # it has the mantissa of TF32, which float32 products use if they can
)
