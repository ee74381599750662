"""From the user's trees to a flow, and back."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._arrays.arithmetic import no_update
from optx._arrays.dtypes import cast, standard_promotion
from optx._arrays.host import on_device
from optx._arrays.sharding import cast_like
from optx._config.arguments import Tree
from optx._core.flow import Flow
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves, combine, is_array, is_trainable, map_leaves, mask_leaves
from optx._trees.paths import show
from optx._trees.rows import is_rows


def trainable(layout: Layout) -> Leaves:
    """The floating and complex leaves, as JAX arrays."""
    for index, leaf in enumerate(layout.leaves):
        if not is_array(leaf) and _is_array_like(leaf):
            raise TypeError(
                f"The {layout.noun} hold a {type(leaf).__name__} at {show(layout.paths[index])}, "
                "which is not a JAX or NumPy array, so it would never train. Convert it with "
                "jnp.asarray, or register its class as a pytree."
            )
    return [_as_array(leaf) if is_trainable(leaf) else None for leaf in layout.leaves]


def _is_array_like(leaf: object) -> bool:
    protocols = ("__jax_array__", "__array__", "__dlpack__", "__array_namespace__")
    if any(hasattr(type(leaf), protocol) for protocol in protocols):
        return True
    return not isinstance(leaf, type) and hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _as_array(leaf: Any) -> Array:
    if isinstance(leaf, jax.Ref):
        leaf = leaf[...]
    elif isinstance(leaf, jax.ShapeDtypeStruct):
        concrete = not isinstance(getattr(leaf.sharding, "mesh", None), jax.sharding.AbstractMesh)
        leaf = jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding if concrete else None)
    return on_device(leaf) if isinstance(leaf, Array) else jnp.asarray(leaf)


def enter(
    grads: Tree,
    params: Tree,
    extra: Mapping[str, Any],
    returns_params: bool,
    *,
    noun: str = "gradient",
    leading_axes: bool = False,
) -> Flow:
    """With `leading_axes`, a gradient may have some that its parameter lacks."""
    dense = _dense(grads)
    flow = _enter_dense(dense, params, extra, returns_params, noun, leading_axes)
    if dense is not grads:
        from optx._parts.rows import with_rows

        return with_rows(flow, grads, noun)
    return flow


def _dense(grads: Tree) -> Tree:
    """`grads` with None in place of each `Rows`."""
    leaves, structure = jax.tree.flatten(grads, is_rows)
    if not any(map(is_rows, leaves)):
        return grads
    return jax.tree.unflatten(structure, (None if is_rows(x) else x for x in leaves))


def _enter_dense(
    grads: Tree,
    params: Tree,
    extra: Mapping[str, Any],
    returns_params: bool,
    noun: str,
    leading_axes: bool,
) -> Flow:
    if params is None:
        layout = Layout(grads, f"{noun}s")
        nothing = [None] * len(layout.leaves)
        return Flow(layout, nothing, trainable(layout), nothing, extra, returns_params)
    layout = Layout(params)
    arrays, updates = trainable(layout), layout.read(grads, f"{noun}s")
    for index, (param, update) in enumerate(zip(arrays, updates)):
        if param is None or update is None or getattr(update, "dtype", None) == jax.dtypes.float0:
            updates[index] = None
            if not is_array(layout.leaves[index]):
                arrays[index] = None  # a setting, such as the rate in Equinox's Dropout
        elif fault := gradient_fault(update, param, leading_axes):
            raise ValueError(f"The {noun} for {show(layout.paths[index])} {fault}")
        else:
            updates[index] = _as_array(
                update if is_trainable(update) else cast(update, param.dtype)
            )
    return Flow(layout, arrays, updates, [None] * len(arrays), extra, returns_params)


def example_axes(update: Array, param: Array) -> tuple[int, ...]:
    """The sizes of the leading axes that `update` has beyond those of `param`."""
    return np.shape(update)[: max(np.ndim(update) - param.ndim, 0)]


def gradient_fault(update: Any, param: Array, leading_axes: bool = False) -> str | None:
    if not is_array(update) and not isinstance(update, int | float | complex):
        return f"must be an array or None, got {update!r}."
    if np.shape(update) != (example_axes(update, param) if leading_axes else ()) + param.shape:
        return (
            f"has shape {np.shape(update)}, but the parameter has shape {param.shape}. "
            "They must be equal: optx does not broadcast."
        )
    if np.iscomplexobj(update) and not np.iscomplexobj(param):
        return f"is complex, but the parameter is {param.dtype}. Pass its real part."
    return None


def params_after(start: Flow, results: Leaves) -> Tree:
    """The user's parameters after a step. Leaves that no link moved are the same objects."""
    return start.layout.build(combine(start.layout.leaves, results))


def updates_after(start: Flow, results: Leaves, grads: Tree) -> Tree:
    """The updates for the user, in the parameters' dtypes, and None where the gradient was."""
    templates = combine(start.updates, start.params)
    given = start.layout.read(_dense(grads), "gradients")
    unused = mask_leaves(combine(given, start.updates), (u is None for u in results))
    nothing = map_leaves(lambda leaf, _: _no_change(leaf), start.layout.leaves, unused)
    if not start.has_params and any(map_leaves(example_axes, templates, results)):
        # The gradients were per example, and are all that tells the parameters' shapes.
        nothing = map_leaves(lambda x: x[0] if np.ndim(x) else x, nothing)
        templates = map_leaves(lambda x, new: cast(new, x.dtype), templates, results)
    return start.layout.build(combine(nothing, map_leaves(cast_like, results, templates)))


def _no_change(leaf: Any) -> Array | int | None:
    """An update that leaves `leaf` as it is, even in a framework that adds without looking."""
    if is_trainable(leaf):
        return no_update(_as_array(leaf))
    if is_array(leaf):
        addable = any(jax.dtypes.issubdtype(leaf.dtype, kind) for kind in (jnp.integer, jnp.bool_))
        return jnp.zeros_like(_as_array(leaf)) if addable else None
    return type(leaf)(0) if isinstance(leaf, int) else None


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Adds `updates` to `params` in float32 or wider, and rounds once to each parameter's dtype.

    Leaves that do not train, and leaves whose update is `None`, come back untouched.

    Examples:
        >>> optx.apply_updates({"w": jnp.ones(2), "n": 7}, {"w": jnp.full(2, 0.5), "n": None})
        {'n': 7, 'w': Array([1.5, 1.5], dtype=float32)}
    """
    if params is None:
        return None
    with standard_promotion():
        flow = enter(updates, params, {}, returns_params=True, noun="update")
        return params_after(flow, flow.finished().results)
