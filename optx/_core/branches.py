"""Real branches, for work that is too dear to compute and then throw away.

`cond` in the back ends may select where that is faster. These two branch on every platform.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.backends.dispatch import dispatch
from optx._arrays.branching import branch, select
from optx._arrays.sharding import is_explicit, is_on_host
from optx._config.arguments import is_staging, is_traced
from optx._versions import CAN_REWRITE

T = TypeVar("T")


def costly_cond(condition: Array | bool, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """For work that is mostly skipped, such as the step at the end of a window."""
    if not is_traced(condition) or not is_explicit(otherwise()):
        return branch(condition, then, otherwise)
    # JAX 0.10 cannot `vmap` a `lax.cond` whose operands are on an explicit mesh.
    if not is_staging() or not CAN_REWRITE:
        return select(condition, then, otherwise)
    if any(map(is_on_host, jax.tree.leaves(otherwise()))):
        return branch(condition, then, otherwise)
    from optx._compile.meshes import sharded_branch

    return sharded_branch(jnp.asarray(condition), then, otherwise)


def collective_cond(condition: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """For work in which devices communicate."""
    if not is_traced(condition) or is_explicit(otherwise()):
        return costly_cond(condition, then, otherwise)
    return dispatch(lambda backend: backend.collective_cond, condition, then, otherwise)
