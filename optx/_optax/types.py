"""Optax's names for types."""

from typing import NamedTuple, TypeAlias

from optx._config import arguments
from optx._core.transformation import GradientTransformation

GradientTransformationExtraArgs: TypeAlias = GradientTransformation
"""Another name for `GradientTransformation`: in optx, every `update` takes extra keywords."""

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


class EmptyState(NamedTuple):
    """The state for an `(init, update)` pair of your own that remembers nothing.

    Examples:
        >>> negate = optx.GradientTransformation(
        ...     lambda params: optx.EmptyState(),
        ...     lambda grads, state, params=None: (jax.tree.map(jnp.negative, grads), state),
        ... )
        >>> negate.init(jnp.zeros(2))
        EmptyState()
    """
