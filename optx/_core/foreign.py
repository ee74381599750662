"""Another library's `(init, update)` pair, such as one of Optax's, as a link.

The pair is held to optx's own rules. It sees trees of float32 or wider arrays, with None for the
leaves that do not train. A guard holds its state back, and a leaf with no gradient keeps its state.
optx cannot look inside it, so what it returns is checked after it has run.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import squarable
from optx._arrays.branching import select
from optx._arrays.dtypes import cast, wide_dtype, widen
from optx._arrays.sharding import cast_like
from optx._arrays.storage import init_weights
from optx._config.arguments import Tree
from optx._core import rows
from optx._core.checker import Trait
from optx._core.edge import example_axes
from optx._core.flow import Flow
from optx._core.link import Node
from optx._core.plan import Plan
from optx._core.signs import sign_of_trial
from optx._core.skipping import revert
from optx._optax.states import optax_kind
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, is_masked_node, is_none, is_trainable, map_leaves, pick

T = TypeVar("T")


def bind_foreign(link: Any, plan: Plan, leaves: Arrays) -> Node:
    init_function, update_function = link.functions
    layout, is_in_group = plan.layout, plan.is_inside(Trait.SPLITS)

    def init(params: Arrays) -> Tree:
        state = _call_around_holes(init_function, layout.build(map_leaves(init_weights, params)))
        return jax.tree.map(_own_array, state)

    def check(state: Tree) -> None:
        for i in pick(pick(plan.live, leaves), plan.tables):
            why = "optx cannot tell it to leave the other rows and their state alone"
            raise rows.refusal(repr(link), layout.show(i), why)

    def run(flow: Flow, old: Tree) -> tuple[Flow, Tree]:
        params, grads = map_leaves(widen, flow.params), _gradients(flow, old)
        given = old if flow.has_value is None else _plateaus_paused(flow.has_value, old)
        updates, new = _call_around_holes(
            functools.partial(_call_with_accepted, update_function),
            layout.build(grads),
            given,
            layout.build(params) if plan.has_params else None,
            _keywords(flow, is_in_group),
        )
        if operator.eq(jax.tree.structure(new), jax.tree.structure(old)):
            new = _with_idle_leaves_kept(jax.tree.map(_same_type, new, old), old, flow)
        if flow.has_value is not None:
            new = _plateaus_reverted(flow.has_value, new, old)
        if flow.step_ok is not None:
            new = revert(flow.step_ok, new, old)
        updates = _checked_updates(link, flow, grads, updates)
        if not plan.has_params:  # the stand-ins lose their axis of examples with the gradients
            reduced = {i: x for i, x in updates.items() if x.shape != grads[i].shape}
            like = map_leaves(lambda x, p: cast(x, p.dtype), reduced, flow.params)
            flow = flow._replace(params=flow.params | like)
        return flow.with_updates(plan.unless_frozen(updates, lambda i: -0.0)), new

    return Node(leaves, run, init, check)


def keeps_sign(init: Callable[..., Tree], update: Callable[..., Any]) -> bool:
    """Whether a pair leaves a gradient pointing uphill, as a clip does, when tried on one."""

    def trial() -> Array:
        ones = jnp.ones((2, 2), jnp.float32)
        return _call_with_accepted(update, ones, init(ones), ones, {})[0]

    return sign_of_trial(trial) > 0


def reset_foreign(link: Any, old: Tree, fresh: Tree) -> Tree:
    """A foreign state with its moments forgotten, and with Optax's schedules going on."""

    def is_schedule(node: object) -> bool:
        return optax_kind(node) == "schedule"

    def reset(before: Tree, new: Tree) -> Tree:
        return before if is_schedule(before) else _same_type(new, before)

    return jax.tree.map(reset, old, fresh, is_leaf=is_schedule)


def _gradients(flow: Flow, state: Tree) -> Arrays:
    """The pair's state has a place for every parameter, so one with no gradient gets zeros."""
    axes = map_leaves(example_axes, flow.updates, flow.params).values()
    examples, grads = next(filter(None, axes), ()), {}
    for i, param in flow.params.items():
        if i not in flow.updates:
            zeros = jnp.zeros_like(widen(param))
            grads[i] = jnp.broadcast_to(zeros, examples + param.shape)
        else:
            like = param if flow.plan.has_params else flow.updates[i]
            grads[i] = cast(flow.updates[i], wide_dtype(like))
    if flow.step_ok is not None and any(map(is_trainable, jax.tree.leaves(state))):
        return map_leaves(squarable, grads)  # as for a rule, since the state may sum squares
    return grads


def _checked_updates(link: Any, flow: Flow, grads: Arrays, returned: Tree) -> Arrays:
    """Each update must be shaped like its gradient, or be reduced over the examples."""
    layout = flow.plan.layout
    updates = pick(layout.read(returned, "updates"), flow.updates)
    updates |= {i: jnp.asarray(x) for i, x in updates.items() if not isinstance(x, Array)}
    # Without parameters, the sign of a reduction is that every leaf has lost the same first axis.
    is_alike = len(set(map_leaves(example_axes, grads, updates).values())) == 1
    for i, update in updates.items():
        shape = grads[i].shape
        reduced = flow.params[i].shape if flow.plan.has_params else shape[1:] if is_alike else shape
        if update.shape not in (shape, reduced):
            raise ValueError(
                f"{link!r} turned a gradient of shape {shape} for {layout.show(i)} into an "
                f"update of shape {update.shape}. Both must have the parameter's shape."
            )
    return updates


def _with_idle_leaves_kept(new: Tree, old: Tree, flow: Flow) -> Tree:
    """Undoes the zero gradients in each part of the state that is shaped like the parameters."""
    had_gradient = [i in flow.updates for i in flow.params]
    if all(had_gradient):
        return new
    structure: Any = jax.tree.structure(flow.plan.layout.build(flow.params))

    def is_mirror(node: object) -> bool:
        return structure == jax.tree.structure(node, is_masked_node)

    def merge(new: Tree, old: Tree) -> Tree:
        if not is_mirror(new):
            return new
        pairs = zip(had_gradient, structure.flatten_up_to(new), structure.flatten_up_to(old))
        return structure.unflatten(a if ran else b for ran, a, b in pairs)

    return jax.tree.map(merge, new, old, is_leaf=is_mirror)


def _own_array(leaf: object) -> object:
    """An array in a buffer of its own and with no weak type, so that it can be donated."""
    if isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jnp.number):
        return jnp.copy(cast(leaf, leaf.dtype))
    return leaf


def _same_type(new: Any, old: Any) -> Any:
    numeric = isinstance(old, Array) and jnp.issubdtype(old.dtype, jnp.number)
    return cast_like(new, old) if numeric and jnp.shape(new) == old.shape else new


# Optax's `reduce_on_plateau` must not judge the `value=` of a call that has no data.


def _is_plateau(node: object) -> bool:
    return optax_kind(node) == "plateau"


def _plateaus_paused(has_value: Array, state: Tree) -> Tree:
    def pause(node: Any) -> Any:
        if not _is_plateau(node):
            return node
        # It judges when its count reaches `accumulation_size`, which a negative count does not.
        return node._replace(count=jnp.where(has_value, node.count, -2))

    return jax.tree.map(pause, state, is_leaf=_is_plateau)


def _plateaus_reverted(has_value: Array, new: Tree, old: Tree) -> Tree:
    def keep(node: Any, before: Any) -> Any:
        return select(has_value, lambda: node, lambda: before) if _is_plateau(node) else node

    return jax.tree.map(keep, new, old, is_leaf=_is_plateau)


# Calling the pair


def _call_with_accepted(
    update: Callable[..., Any], grads: Tree, state: Tree, params: Tree, extra: Mapping[str, object]
) -> tuple[Tree, Tree]:
    """Calls `update` with the arguments that it has a place for."""
    parameters = inspect.signature(update).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        extra = {name: value for name, value in extra.items() if name in parameters}
    positional = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    if positional > 2 or inspect.Parameter.VAR_POSITIONAL in kinds:
        return update(grads, state, params, **extra)
    if "params" in parameters:
        return update(grads, state, params=params, **extra)
    return update(grads, state, **extra)


class _Hole(NamedTuple):
    """An empty node, which is how `optax.masked` hides a leaf."""


def _call_around_holes(function: Callable[..., T], tree: Tree, *others: Tree) -> T:
    """`function(tree, *others)`. If that fails, again with an empty node for each None of `tree`.

    Some links, such as GaLore in Optax 0.2.9, take None for a leaf and fail on it. The parts of
    `others` that are laid out like `tree` get the same nodes. The result has None either way.
    """
    structure: object = jax.tree.structure(tree)

    def is_alike(node: object) -> bool:
        return structure == jax.tree.structure(node)

    def fill(node: Tree) -> Tree:
        return jax.tree.map(lambda x: _Hole() if x is None else x, node, is_leaf=is_none)

    def is_hole(node: object) -> bool:
        return isinstance(node, _Hole)

    try:
        return function(tree, *others)
    except (AttributeError, TypeError, ValueError) as error:
        if not any(map(is_none, jax.tree.leaves(tree, is_none))):
            raise
        try:
            result = function(*jax.tree.map(fill, (tree, *others), is_leaf=is_alike))
        except (AttributeError, TypeError, ValueError):
            raise error from None
    return jax.tree.map(lambda x: None if is_hole(x) else x, result, is_leaf=is_hole)


def _keywords(flow: Flow, is_in_group: bool) -> Mapping[str, object]:
    """The caller's keywords, for a pair that may see only some of the parameters.

    After `freeze({"a": True, "b": False})`, L-BFGS gets the parameters `{"a": None, "b": b}`. So
    its `grad=` has to lose `"a"` too, and its `value_fn=` has to get `"a"` back to run the model.
    """
    layout, seen = flow.plan.layout, flow.params.keys()
    given = {name: x for name, x in flow.extra.items() if name != "conjugate"}
    # With one bare array, any scalar would pass for a tree that is shaped like the parameters.
    if seen == layout.select(lambda x: x is not None).keys() or layout.paths == [()]:
        return given

    def cut(value: object) -> object:
        # Under `masked` and `partition`, `mask_compatible_extra_args` has decided, as in Optax.
        is_whole = is_in_group and not _lacks_leaves(value, layout)
        return value if is_whole else cut_down(value, layout, seen)

    def on_all_params(function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function, updated=())  # Optax reads the signature, to pass keywords on
        def call(*args: object, **kwargs: object) -> object:
            if not args or Layout(args[0]).paths != layout.paths:
                return function(*args, **kwargs)
            whole = {k: given[k] for k in kwargs if k in was_cut}
            params = layout.replace(layout.read(args[0], "parameters"))
            return cut_down(function(params, *args[1:], **kwargs | whole), layout, seen)

        return call

    extra = {
        name: on_all_params(x) if flow.plan.has_params and _is_function(name, x) else cut(x)
        for name, x in given.items()
    }
    was_cut = {name for name in given if extra[name] is not given[name]}
    return extra


def cut_down(tree: Tree, layout: Layout, leaves: Collection[int]) -> Tree:
    """`tree` with only some leaves if it is laid out like the parameters, else `tree` itself."""
    own = Layout(tree)
    return own.build({i: own.leaves[i] for i in leaves}) if own.paths == layout.paths else tree


def _lacks_leaves(tree: Tree, layout: Layout) -> bool:
    leaves = jax.tree.leaves(tree, is_none)
    return any(x is None and is_trainable(p) for x, p in zip(leaves, layout.leaves))


def _is_function(name: str, value: object) -> bool:
    """Not any callable: a model is one too, and its attributes have to stay within reach."""
    is_plain = inspect.isroutine(inspect.unwrap(value)) if callable(value) else False
    return is_plain or isinstance(value, functools.partial) or (callable(value) and "_fn" in name)
