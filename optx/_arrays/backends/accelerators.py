"""The back ends for GPUs and TPUs.

On a GPU a step is bound by memory and by the number of kernels. A conditional makes XLA copy the
predicate to the host and wait, so the host cannot queue the next kernels. It also splits one fused
pass over memory into several. Selects do neither. These choices are for the XLA in JAX 0.11.2, with
which `make accelerators` checks their counts.

A TPU takes a branch on the device, without the host. A branch is therefore cheap, and saves reading
the state that a step does not need. Its matrix unit multiplies in bfloat16.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array

from optx._arrays.backends.base import Backend
from optx._arrays.branching import branch, select
from optx._arrays.squares import two_scale_norm
from optx._versions import optimization_barrier

T = TypeVar("T")


def from_a_vector(x: Array) -> Array:
    """Returns the scalar `x`, read out of a vector.

    XLA merges kernels of one shape only if they share an operand that is not a scalar. This gives
    small leaves such an operand.
    """
    return optimization_barrier(jnp.stack([x, x]))[0]


def idle_first(condition: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """A branch with its two sides swapped, so that the usual, idle side is the true one.

    XLA removes the copies from the true side first, and the side that most steps take must have
    none.
    """
    return branch(~condition, otherwise, then)


GPU = Backend(
    ("cuda", "rocm", "oneapi"),
    cond=select,
    collective_cond=idle_first,
    norm=two_scale_norm,
    scalar_for_small_leaves=from_a_vector,
    # float16 has the mantissa of TF32, which float32 products use on a GPU if they can.
    matmul_dtype="float16",
)


TPU = Backend(("tpu",), cond=branch, matmul_dtype="bfloat16")
