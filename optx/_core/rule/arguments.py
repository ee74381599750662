"""From a rule's arguments to each leaf's `h`.

Masks and routes differ from leaf to leaf, and are matched to the leaves when the rule is bound.
Schedules and the pinned rate are the same for all leaves, and are worked out once in each step.
"""

import inspect
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from optx._arrays.arithmetic import safe_divide
from optx._arrays.counters import at_step, finite_or_zero
from optx._arrays.dtypes import cast
from optx._config.arguments import Bound, Within, may_be_input
from optx._config.base import check_in
from optx._core.rule.hooks import Hyper, RuleHooks
from optx._core.rule.state import RuleState, rate_in_force
from optx._stored import is_builtin
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays

_DECAY_MASKS = ("mask", "weight_decay_mask")
# For each argument that differs from leaf to leaf, its value at every leaf.
PerLeaf: TypeAlias = dict[str, Arrays]


def per_leaf_values(
    rule: type[RuleHooks], arguments: Mapping[str, Any], layout: Layout, leaves: Arrays
) -> PerLeaf:
    """The masks, and the `leaf_arguments`, matched to the leaves."""
    values: PerLeaf = {}
    for name, spec in arguments.items():
        label = f"{rule.__name__}: {name}"
        if name in rule.leaf_arguments:
            values[name] = layout.spread(spec, label, leaves)
            for i, value in values[name].items():
                try:
                    values[name][i] = rule.leaf_arguments[name](value, leaves[i].shape)
                except (TypeError, ValueError) as error:
                    raise type(error)(f"{label} at {layout.show(i)} {error}") from None
        elif name == "mask" or name.endswith("_mask"):
            values[name] = layout.mask(spec, label, leaves, arrays=name in _DECAY_MASKS)
    return values


def shared_values(
    rule: type[RuleHooks], arguments: Mapping[str, Any], state: RuleState, dtype: DTypeLike
) -> Hyper:
    """The arguments that all leaves share, with each schedule at its current value."""
    h = Hyper(t=cast(state.age, dtype) + 1, **state.scalars)
    for name, value in arguments.items():
        if callable(value) or _is_real_array(value):
            value = at_step(f"{rule.__name__}: {name}", value, state.steps, dtype)
        if name == "learning_rate" and state.pinned_rate is not None:
            own_rate, value = value, rate_in_force(value, state.pinned_rate)
        setattr(h, name, tuple(value) if isinstance(value, list) else value)
    for name in rule._other_rates:
        if getattr(h, name) is not None and state.pinned_rate is not None:
            setattr(h, name, _in_proportion(getattr(h, name), own_rate, state.pinned_rate))
    return h


def _is_real_array(value: Any) -> TypeGuard[Array]:
    """Other arrays, such as counts and random keys, reach a rule as they are."""
    return isinstance(value, Array) and jnp.issubdtype(value.dtype, jnp.floating)


@jax.jit
def _in_proportion(rate: ArrayLike, own: ArrayLike, pinned: Array) -> Array:
    """A second rate, scaled as a pin scales the rule's `own`."""
    return jnp.where(pinned < 0, 1, safe_divide(pinned, own, pinned > 0)) * rate


def as_inputs(rule: Any, h: Hyper, dtype: DTypeLike) -> None:
    """For a step that runs operation by operation, makes arrays of the numbers in `h`.

    A new value is then no new program. That is safe only for arguments that the rule itself
    declares may be traced.
    """
    for name, annotation in inspect.get_annotations(rule).items():
        value = vars(h).get(name)
        if may_be_input(value) and value is not rule._declared[name].default:
            is_factor = name == "step_size" and is_builtin(rule)
            if is_factor or isinstance(check_in(annotation, value), Within):
                setattr(h, name, jnp.asarray(value, dtype))


def without_overflows(rule: Any, h: Hyper) -> None:
    """Keeps each of the rule's schedules finite, except a bound, for which infinity is right."""
    for name, field in rule._declared.items():
        is_known = name == "learning_rate" or (is_builtin(rule) and field.type != Bound)
        if is_known and _is_real_array(x := vars(h).get(name)):
            setattr(h, name, finite_or_zero(x))


def for_leaf(h: Hyper, per_leaf: PerLeaf, i: int) -> Hyper:
    return Hyper(**vars(h) | {name: values[i] for name, values in per_leaf.items()})
