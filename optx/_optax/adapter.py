"""Transformations from outside optx, held to the same rules for leaves and dtypes."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optx._arrays.arithmetic import squarable
from optx._arrays.dtypes import cast, wide_dtype, widen
from optx._arrays.sharding import cast_like
from optx._arrays.storage import init_weights
from optx._config.arguments import Tree
from optx._core.boundary import example_axes
from optx._core.flow import Flow
from optx._core.order import Trait
from optx._optax.holes import call_around_holes
from optx._optax.keywords import keywords_for
from optx._optax.manners import BareState
from optx._optax.per_example import PerExample
from optx._optax.states import optax_kind
from optx._stored import stored
from optx._trees.layout import Layout
from optx._trees.leaves import (
    Leaves,
    combine,
    is_masked_node,
    is_trainable,
    map_leaves,
    mask_leaves,
    present,
)
from optx._trees.paths import show


@stored
class Adapter(BareState):
    """Somebody else's `(init, update)` pair, such as one of Optax's, as a link."""

    functions: tuple[Callable[..., Any], Callable[..., Any]]

    _record = object
    _traits = Trait.MOVES | Trait.DESCENDS | Trait.NORMALIZES | Trait.FOREIGN
    _name = "custom"
    _shows_arguments = False
    _extensions = (PerExample(),)

    def __init__(self, init: Callable[..., Any], update: Callable[..., Any]) -> None:
        for name, function in (("init", init), ("update", update)):
            if not callable(function):
                raise TypeError(
                    f"GradientTransformation: {name} must be a function, got {function!r}."
                )
        object.__setattr__(self, "functions", (init, update))

    def __repr__(self) -> str:
        names = (getattr(f, "__qualname__", type(f).__name__) for f in self.functions)
        return f"GradientTransformation({', '.join(names)})"

    @functools.cached_property
    def _keywords(self) -> list[str]:  # type: ignore[override]
        parameters = inspect.signature(self.functions[1]).parameters.values()
        named = (x for x in parameters if x.kind is not x.VAR_POSITIONAL)
        return ["*" if x.kind is x.VAR_KEYWORD else x.name for x in named]

    def _check_order(self, order: str, state: Tree, **trees: Tree) -> None:
        """The pair's state may be any tree, so it cannot be told from the parameters."""

    def _init(self, layout: Layout, params: Leaves) -> Tree:
        state = call_around_holes(self.functions[0], layout.build(map_leaves(init_weights, params)))
        return jax.tree.map(_own_array, state)

    def _run(self, flow: Flow, state: Tree) -> tuple[Flow, Tree]:
        # The pair's state has a place for every parameter, so a skipped one gets a zero gradient.
        params = map_leaves(widen, flow.params)
        zeros = map_leaves(jnp.zeros_like, params)
        if examples := next(filter(None, map_leaves(example_axes, flow.updates, params)), None):
            zeros = map_leaves(lambda x: jnp.broadcast_to(x, examples + x.shape), zeros)
        grads = combine(zeros, map_leaves(widen, flow.updates))
        grads = combine(grads, map_leaves(lambda g, p: cast(g, wide_dtype(p)), grads, params))
        if flow.is_guarded and any(map(is_trainable, jax.tree.leaves(state))):
            grads = map_leaves(squarable, grads)  # as for a rule, since the state may sum squares
        updates, new_state = call_around_holes(
            functools.partial(_call_with_accepted, self.functions[1]),
            flow.layout.build(grads),
            state,
            flow.layout.build(params) if flow.has_params else None,
            {k: x for k, x in keywords_for(flow, present(grads)).items() if k != "conjugate"},
        )
        if operator.eq(jax.tree.structure(new_state), jax.tree.structure(state)):
            new_state = jax.tree.map(_same_type, new_state, state)
            new_state = _with_skipped_leaves_kept(new_state, state, flow, grads)
        updates = mask_leaves(flow.layout.read(updates, "updates"), present(flow.updates))
        reduced = _reduced_shapes(flow, grads, updates)
        for path, update, grad, shape in zip(flow.layout.paths, updates, grads, reduced):
            if update is not None and jnp.shape(update) not in (grad.shape, shape):
                raise ValueError(
                    f"{self!r} turned a gradient of shape {grad.shape} for {show(path)} into an "
                    f"update of shape {jnp.shape(update)}. Both must have the parameter's shape."
                )
        return flow.replace(updates=updates), new_state

    def _reset(self, layout: Layout, params: Leaves, state: Tree) -> Tree:
        def reset(old: Tree, new: Tree) -> Tree:
            return old if optax_kind(old) == "schedule" else _same_type(new, old)

        fresh = self._init(layout, params)
        return jax.tree.map(reset, state, fresh, is_leaf=lambda x: optax_kind(x) == "schedule")


def _reduced_shapes(flow: Flow, grads: Leaves, updates: Leaves) -> Leaves:
    """The shapes that the updates have if the link has reduced per-example gradients."""
    if flow.has_params:
        return map_leaves(jnp.shape, flow.params)
    # Without parameters, the sign of it is that every leaf has lost the same first axis.
    lost = set(map_leaves(lambda g, u: example_axes(g, jnp.asarray(u)), grads, updates)) - {None}
    return map_leaves(lambda g: g.shape[1:] if len(lost) == 1 else g.shape, grads)


def _with_skipped_leaves_kept(new: Tree, old: Tree, flow: Flow, grads: Leaves) -> Tree:
    """Undoes the zero gradients in each part of the state that is shaped like the parameters."""
    ran = [update is not None for update, grad in zip(flow.updates, grads) if grad is not None]
    if all(ran):
        return new
    structure: Any = jax.tree.structure(flow.layout.build(grads))

    def is_mirror(node: object) -> bool:
        return structure == jax.tree.structure(node, is_masked_node)

    def merge(new: Tree, old: Tree) -> Tree:
        if not is_mirror(new):
            return new
        new_leaves, old_leaves = structure.flatten_up_to(new), structure.flatten_up_to(old)
        return structure.unflatten(combine(old_leaves, mask_leaves(new_leaves, ran)))

    return jax.tree.map(merge, new, old, is_leaf=is_mirror)


def _own_array(leaf: object) -> object:
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.number):
        return jnp.copy(cast(leaf, leaf.dtype))
    return leaf


def _same_type(new: Any, old: Any) -> Any:
    numeric = isinstance(old, jax.Array) and jnp.issubdtype(old.dtype, jnp.number)
    return cast_like(new, old) if numeric and jnp.shape(new) == old.shape else new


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
