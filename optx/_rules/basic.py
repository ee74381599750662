"""Small links to build chains from. They scale, decay or clean the updates, and keep no moments.

Some of them set `_effect`, which tells the core whether the link may change the sign of an update.
The core uses that to refuse a chain that would climb the loss.
"""

import functools
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._arrays.arithmetic import decayed, no_update, times
from optx._arrays.slots import Slots
from optx._config.arguments import (
    Flag,
    Mask,
    Rate,
    Schedule,
    Scheduled,
    Tree,
    Within,
    check_broadcasts,
    check_schedule,
    is_unchecked,
)
from optx._config.base import unshared
from optx._core.checker import Effect
from optx._core.flow import Flow
from optx._core.link import Node
from optx._core.plan import Plan
from optx._core.rule.hooks import Hyper, InitialSlots
from optx._core.rule.rule import Rule
from optx._core.signs import sign_of
from optx._core.transformation import Transformation
from optx._trees.by_path import by_path
from optx._trees.leaves import Arrays, flatten_with_paths, map_leaves, show

_AnyNumber = Annotated[Scheduled, Within("(-inf, inf)", schedules=True)]


class identity(Transformation):
    """Passes the updates on unchanged.

    Examples:
        >>> tx, grads = optx.identity(), jnp.array([3.0, -2.0])
        >>> print(tx.update(grads, tx.init(grads))[0])
        [ 3. -2.]
    """

    _takes_any_state = True

    def _bind(self, plan: Plan, leaves: Arrays) -> Node:
        return Node(leaves)


class set_to_zero(Transformation):
    """Replaces the updates with zeros. As a group of `partition`, it freezes that group.

    Examples:
        >>> tx, params = optx.set_to_zero(), jnp.ones(2)
        >>> print(tx.step(jnp.array([3.0, -2.0]), params, tx.init(params))[0])
        [1. 1.]
    """

    _effect = Effect.ZEROES
    _takes_any_state = True

    def _bind(self, plan: Plan, leaves: Arrays) -> Node:
        def run(flow: Flow, state: None) -> tuple[Flow, None]:
            return flow.with_updates(map_leaves(no_update, flow.updates)), state

        return Node(leaves, run, roles=lambda: {"freezes": leaves})


def _differs_by_leaf(step_size: Any) -> bool:
    """Whether `step_size` has a factor for each leaf or element, and not one for them all."""
    is_tree = step_size is not None and not jax.tree_util.all_leaves([step_size])
    return is_tree or isinstance(step_size, by_path) or _has_axes(step_size)


def _has_axes(factor: object) -> bool:
    return isinstance(factor, Array | np.ndarray) and factor.ndim > 0


def _check_step_size(label: str, value: Any) -> Any:
    if not _differs_by_leaf(value):
        return Within("(-inf, inf)", schedules=True)(label, value)
    is_by_path = isinstance(value, by_path)
    factors = {"default": value.default, **value.rules} if is_by_path else value
    for path, factor in flatten_with_paths(factors):
        where = f"{label} at {show(path)}"
        if callable(factor):
            raise TypeError(
                f"{where} is a function, but a leaf's factor must be a number or an array. "
                "For a schedule, add another scale(schedule), inside masked if need be."
            )
        if not _has_axes(factor):
            Within("(-inf, inf)")(where, 1 if factor is None else factor)
        elif factor.dtype.kind in "bc" or not (is_unchecked(factor) or np.isfinite(factor).all()):
            raise ValueError(f"{where} must hold finite real numbers, got {factor!r}.")
    return unshared(value)


def _factor_for(factor: Any, shape: tuple[int, ...]) -> object:
    """Checks one leaf's factor against the leaf's shape, and returns it as a float or an array."""
    check_broadcasts(factor, shape)
    if isinstance(factor, int | np.ndarray | np.integer):  # 32 bits may not hold an integer
        return factor * 1.0
    return 1.0 if factor is None else factor


def _effect_of_scaling(factors: Tree) -> Effect:
    return {1: Effect.RESIZES, -1: Effect.NEGATES, 0: Effect.CHOOSES}[sign_of(factors)]


class scale(Rule):
    """Multiplies the updates by `step_size`, which is negative for descent.

    Args:
        step_size: A number or a schedule; or a number for each leaf, as a `by_path` or a tree
            shaped like the parameters or a prefix of them. There `None` stands for 1. In place of
            a leaf's number, an array that broadcasts to it gives each part a factor of its own,
            such as one of shape `(layers, 1, 1)` for a stack of matrices.

    Examples:
        >>> tx, grads = optx.scale(-0.5), jnp.array([3.0, -2.0])
        >>> print(tx.update(grads, tx.init(grads))[0])
        [-1.5  1. ]
        >>> tx, grads = optx.scale(optx.by_path({"head": 1.0}, 0.25)), {"body": 2.0, "head": 2.0}
        >>> print(*tx.update(grads, tx.init(grads))[0].values())
        0.5 2.0
    """

    step_size: Annotated[Scheduled | Tree, _check_step_size]

    only_rescales = True
    leaf_arguments: ClassVar = {"factor": _factor_for}
    _takes_any_state = True

    @functools.cached_property
    def _effect(self) -> Effect:  # type: ignore[override]
        size = self.step_size
        return _effect_of_scaling([size.default, size.rules] if isinstance(size, by_path) else size)

    def hyperparameters(self) -> dict[str, Any]:
        return {"factor" if _differs_by_leaf(self.step_size) else "step_size": self.step_size}

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        return times(g, h.factor) if hasattr(h, "factor") else h.step_size * g

    @staticmethod
    def describe_leaf(h: Hyper) -> list[str]:
        if not hasattr(h, "factor"):
            return []
        low, high = float(np.min(h.factor)), float(np.max(h.factor))
        amount = (
            f"a factor of {low:.4g}" if low == high else f"factors from {low:.4g} to {high:.4g}"
        )
        return [f"applies {amount} to"]


class scale_by_learning_rate(Rule):
    """Multiplies the updates by minus the learning rate, which can be read and set in the state.

    Args:
        learning_rate: A number or a schedule. `None` passes the updates on unchanged.
        flip_sign: Whether to negate, as descent needs.

    Examples:
        >>> tx, grads = optx.scale_by_learning_rate(0.5), jnp.array([3.0, -2.0])
        >>> print(tx.update(grads, tx.init(grads))[0])
        [-1.5  1. ]
    """

    learning_rate: Rate | None = None
    _: KW_ONLY
    flip_sign: Flag = True

    only_rescales = True

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        if h.learning_rate is None:
            return g
        return (-h.learning_rate if h.flip_sign else h.learning_rate) * g


class scale_by_schedule(Rule):
    """Multiplies the updates by `step_size_fn(step)`, which is negative for descent.

    For a rate that `metrics` reports and `set_learning_rate` sets, use `scale_by_learning_rate`.

    Examples:
        >>> tx, grads = optx.scale_by_schedule(lambda step: -1 / (step + 2)), jnp.ones(2)
        >>> print(tx.update(grads, tx.init(grads))[0])
        [-0.5 -0.5]
    """

    step_size_fn: Annotated[Schedule, check_schedule]

    only_rescales = True

    @functools.cached_property
    def _effect(self) -> Effect:  # type: ignore[override]
        return _effect_of_scaling(self.step_size_fn)

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        return h.step_size_fn * g


class add_decayed_weights(Rule):
    """Adds `weight_decay * p` to the updates.

    Args:
        weight_decay: A number or a schedule. Negative where the link follows the learning rate.
        mask: Which leaves to decay; all by default.

    Examples:
        >>> tx, params = optx.add_decayed_weights(0.25), jnp.full(2, 4.0)
        >>> print(tx.update(jnp.array([3.0, -2.0]), tx.init(params), params)[0])
        [ 4. -1.]
    """

    weight_decay: _AnyNumber = 0.0
    mask: Mask = None

    _is_linear = True
    _takes_any_state = True

    @functools.cached_property
    def _effect(self) -> Effect:  # type: ignore[override]
        # A negative decay belongs after the learning rate.
        return Effect.DECAYS if sign_of(self.weight_decay) > 0 else Effect.RESIZES

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        return decayed(g, p, h.weight_decay, h.mask)


class zero_nans(Rule):
    """Replaces each NaN with zero. The slot `found_nan` says which leaves had one in this step.

    An infinity passes, and the step goes ahead on the other elements. `skip_nonfinite` is safer: it
    drops the whole step.

    Examples:
        >>> tx, grads = optx.zero_nans(), jnp.array([1.0, jnp.nan])
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> print(updates, state["zero_nans"].slots["found_nan"])
        [1. 0.] True
    """

    only_rescales = True

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        # This is False, but computed from `p`, so that its type is the one that `apply` gives it.
        return {"found_nan": jnp.any(jnp.isnan(p) & False)}

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        slots.found_nan = jnp.any(jnp.isnan(g))
        return jnp.where(jnp.isnan(g), 0, g)
