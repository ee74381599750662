"""The types and the helper that optx shares with Optax."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from optx._config import arguments
from optx._config.arguments import Scalar, Tree
from optx._stored import PickledByName

Params: TypeAlias = arguments.Tree
"""A tree of parameters. Any class can be a pytree, so no narrower type would be true."""

Updates: TypeAlias = arguments.Tree
"""Gradients or updates: a tree like the parameters."""

OptState: TypeAlias = arguments.Tree
"""What a transformation's `init` returns."""

Schedule: TypeAlias = arguments.Schedule
"""A function from the step, counted from 0, to a number."""

ScalarOrSchedule: TypeAlias = arguments.Scheduled
"""A number, or a function from the step to a number."""


class _NoFields(NamedTuple):
    pass


class EmptyState(_NoFields, metaclass=PickledByName):
    """The state for an `(init, update)` pair of your own that remembers nothing.

    Examples:
        >>> negate = optx.GradientTransformation(
        ...     lambda params: optx.EmptyState(),
        ...     lambda grads, state, params=None: (jax.tree.map(jnp.negative, grads), state),
        ... )
        >>> negate.init(jnp.zeros(2))
        EmptyState()
    """

    __slots__ = ()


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
