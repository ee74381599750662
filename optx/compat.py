"""Optax's whole namespace, with optx's transformations in place of those that mean the same.

    from optx import compat as optax

Every other name is the installed Optax's own, such as `ema`, `lookahead`, `MultiSteps` and the
losses. This is the only module of optx that imports Optax. For type checkers, `compat.pyi` gives
each name Optax's own type, so a program that passed before still does.
"""

import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

import optx
from optx._core.records import is_record, is_state

try:
    import optax as _optax
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "optx.compat is a view of Optax, which did not import. Run: pip install optax",
        name=error.name,
    ) from error

# `ema`, `freeze`, `lbfgs`, `lookahead` and `muon` are left out, since optx's differ in meaning.
# So are `constant_schedule` and `join_schedules`: Optax's keep integers, as `MultiSteps` needs.
_SAME = """
    adabelief adadelta adafactor adagrad adam adamax adamw ademamix lamb lars lion nadam nadamw
    prodigy radam rmsprop schedule_free_adamw sgd

    adaptive_grad_clip add_decayed_weights clip clip_by_block_rms clip_by_global_norm identity
    reduce_on_plateau scale scale_by_adam scale_by_learning_rate scale_by_schedule set_to_zero
    trace zero_nans

    apply_updates chain global_norm incremental_update inject_hyperparams masked multi_transform
    named_chain partition safe_increment

    cosine_decay_schedule cosine_onecycle_schedule exponential_decay
    linear_onecycle_schedule linear_schedule piecewise_constant_schedule
    piecewise_interpolate_schedule polynomial_schedule sgdr_schedule warmup_constant_schedule
    warmup_cosine_decay_schedule warmup_exponential_decay_schedule
"""


class _EitherLibrary(type):
    def __instancecheck__(cls, instance: object) -> bool:
        if cls.__module__ != __name__:  # a user's subclass
            return super().__instancecheck__(instance)
        return isinstance(instance, (cls.__bases__[0], optx.GradientTransformation))


class GradientTransformation(_optax.GradientTransformation, metaclass=_EitherLibrary):
    """Optax's class, of which optx's transformations count as instances too."""


class GradientTransformationExtraArgs(
    _optax.GradientTransformationExtraArgs, metaclass=_EitherLibrary
):
    """Optax's class, of which optx's transformations count as instances too."""


# Optax's wrappers drop the extra keywords, such as `value=`, for any transformation that is not
# of Optax's own class. So they are given optx's transformations in that class.


def _in_optaxs_class(x: Any) -> Any:
    is_optx = isinstance(x, optx.GradientTransformation)
    return _optax.GradientTransformationExtraArgs(*x) if is_optx else x


def _converting(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def converted(*args: Any, **keywords: Any) -> Any:
        keywords = {name: _in_optaxs_class(x) for name, x in keywords.items()}
        return function(*map(_in_optaxs_class, args), **keywords)

    return converted


class MultiSteps(_optax.MultiSteps):
    __doc__ = _optax.MultiSteps.__doc__
    __init__ = _converting(_optax.MultiSteps.__init__)


def _passing_keywords(x: Any) -> Any:
    """Optax's object `x`, with its arguments converted if any of them is a transformation."""
    if x is _optax.MultiSteps:
        return MultiSteps
    arguments = inspect.signature(x).parameters.values() if inspect.isfunction(x) else ()
    wraps = any("GradientTransformation" in str(argument.annotation) for argument in arguments)
    return _converting(x) if wraps else x


# Searching a state. optx calls a count `steps`, and has some fields and keys that Optax's lacks.

_Filter = Callable[[Any, Any], bool] | None


def _as_in_optax(filtering: _Filter) -> Callable[[Any, Any], bool]:
    """Hides the rate that a rule last used, and each link's name, which may be a slot's too."""

    def is_seen(path: Any, value: Any) -> bool:
        is_last_rate = _is_field_of(path, "RuleState") and path[-1].name == "learning_rate"
        is_hidden = is_last_rate or is_record(value)
        return not is_hidden and (filtering is None or filtering(path, value))

    return is_seen


def _is_field_of(path: Any, *records: str) -> bool:
    return getattr(path[-1], "tuple_name", None) in records


def _counts(filtering: _Filter) -> Callable[[Any, Any], bool]:
    """Picks the counts of rules and of injected schedules. Optax's other links keep none."""
    is_seen = _as_in_optax(filtering)
    return lambda path, x: _is_field_of(path, "RuleState", "InjectState") and is_seen(path, x)


def _rule_counts(tree: Any, filtering: _Filter) -> list[tuple[Any, Any]]:
    """Each rule's count, with its path. First come those of the rules that keep the most slots.

    The counts can differ, as around `MultiSteps`. In Optax, only rules with moments count steps.
    """
    find = _optax.tree_utils.tree_get_all_with_path
    sizes = {path[:-1]: len(slots) for path, slots in find(tree, "slots", _counts(None))}
    counts = find(tree, "steps", _counts(filtering))
    return sorted(counts, key=lambda found: -sizes.get(found[0][:-1], 0))


def _tree_get(tree: Any, key: Any, default: Any = None, filtering: _Filter = None) -> Any:
    """Optax's `tree_get`, which also finds `"count"` and `"learning_rate"` in optx's states."""
    if key == "count" and (counts := _rule_counts(tree, filtering)):
        default = counts[0][1]
    return _optax.tree_utils.tree_get(tree, key, default, _as_in_optax(filtering))


def _tree_get_all(tree: Any, key: Any, filtering: _Filter = None) -> list[tuple[Any, Any]]:
    """Optax's `tree_get_all_with_path`, which also finds what `tree_get` does in optx's states."""
    found = _optax.tree_utils.tree_get_all_with_path(tree, key, _as_in_optax(filtering))
    return found or (_rule_counts(tree, filtering)[:1] if key == "count" else [])


def _tree_set(tree: Any, filtering: _Filter = None, /, **values: Any) -> Any:
    """Optax's `tree_set`, which also finds `count` and `learning_rate` in optx's states."""
    utils, is_seen = _optax.tree_utils, _as_in_optax(filtering)
    for field in ("steps", "age") if "count" in values else ():
        if utils.tree_get_all_with_path(tree, field, _counts(filtering)):
            count = jnp.array(values["count"], jnp.int32)
            tree = utils.tree_set(tree, _counts(filtering), **{field: count})
    has_own_count = utils.tree_get_all_with_path(tree, "steps", _counts(filtering))
    if has_own_count and not utils.tree_get_all_with_path(tree, "count", is_seen):
        values.pop("count", None)
    return utils.tree_set(tree, is_seen, **values)


def _schedule_free_eval_params(state: Any, params: Any) -> Any:
    """The weights to evaluate, from the state of either library's schedule-free optimizer."""
    if is_state(state):
        return optx.eval_params(state, params)
    return _optax.contrib.schedule_free_eval_params(state, params)


def _names_for(theirs: types.ModuleType, **special: Any) -> dict[str, Any]:
    """The contents of a view of one of Optax's modules."""
    public = {name: x for name, x in vars(theirs).items() if not name.startswith("_")}
    # It has to be the very function: `tree.scale`, for one, only shares a name with the link.
    links = vars(_optax.contrib) | vars(_optax)
    same = [name for name in _SAME.split() if name in public and public[name] is links.get(name)]
    names = {name: _passing_keywords(x) for name, x in public.items()}
    names |= {name: getattr(optx, name) for name in same} | special
    # Optax serves its deprecated names, with their warnings, from a `__getattr__`.
    return names | {"__all__": [*names], "__getattr__": lambda name: _from(theirs, name)}


def _from(theirs: types.ModuleType, name: str) -> Any:
    if name.startswith("__"):  # such as `__path__`, which would pass this off as Optax's package
        raise AttributeError(name)
    return getattr(theirs, name)


def _view(name: str, **special: Any) -> types.ModuleType:
    module = sys.modules[f"{__name__}.{name}"] = types.ModuleType(f"{__name__}.{name}")
    vars(module).update(_names_for(importlib.import_module(f"optax.{name}"), **special))
    return module


_views = {
    "contrib": _view("contrib", schedule_free_eval_params=_schedule_free_eval_params),
    "schedules": _view("schedules"),
    "transforms": _view("transforms"),
    "tree_utils": _view(
        "tree_utils", tree_get=_tree_get, tree_get_all_with_path=_tree_get_all, tree_set=_tree_set
    ),
}
if hasattr(_optax, "tree"):  # from Optax 0.2.5
    _views["tree"] = _view("tree", get=_tree_get, get_all_with_path=_tree_get_all, set=_tree_set)

__version__ = _optax.__version__
globals().update(
    _names_for(
        _optax,
        GradientTransformation=GradientTransformation,
        GradientTransformationExtraArgs=GradientTransformationExtraArgs,
        **_views,
    )
)
# This lets `from optx.compat.losses import ...` work, as it does for the views.
for _name, _module in vars(_optax).items():
    if inspect.ismodule(_module) and not _name.startswith("_"):
        sys.modules.setdefault(f"{__name__}.{_name}", _module)
