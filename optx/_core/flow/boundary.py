"""From the user's trees to a flow, and back."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._core.backend.sharding import cast_like, on_device
from optx._core.config.arguments import Tree
from optx._core.flow.flow import Flow, params_needed
from optx._core.flow.sparse import with_rows
from optx._core.numerics.arithmetic import no_update
from optx._core.numerics.dtypes import cast, standard_promotion
from optx._core.tree.layout import Layout
from optx._core.tree.leaves import Leaves, combine, is_array, is_trainable, map_leaves, mask_leaves
from optx._core.tree.paths import Path, flatten_with_paths, show
from optx._core.tree.rows import Rows, checked, is_rows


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
    *,
    applies: bool,
    noun: str = "gradient",
    per_example: bool = False,
) -> Flow:
    """With `per_example`, a gradient may have leading axes that its parameter lacks."""
    grads, sparse = _without_rows(grads, params, noun)
    if params is None:
        layout = Layout(grads, f"{noun}s")
        nothing = [None] * len(layout.leaves)
        return Flow(layout, nothing, trainable(layout), nothing, extra, applies)
    layout = Layout(params)
    arrays, updates = trainable(layout), layout.read(grads, f"{noun}s")
    for index, (param, update) in enumerate(zip(arrays, updates)):
        if param is None or update is None or getattr(update, "dtype", None) == jax.dtypes.float0:
            updates[index] = None
            if not is_array(layout.leaves[index]):
                arrays[index] = None  # a setting, such as the rate in Equinox's Dropout
        elif fault := _fault_in(update, param, per_example):
            raise ValueError(f"The {noun} for {show(layout.paths[index])} {fault}")
        else:
            updates[index] = _as_array(
                update if is_trainable(update) else cast(update, param.dtype)
            )
    flow = Flow(layout, arrays, updates, [None] * len(arrays), extra, applies)
    tables = {i: sparse[x] for i, x in enumerate(layout.paths if sparse else ()) if x in sparse}
    rows = {
        i: checked(given, arrays[i], show(layout.paths[i]))
        for i, given in tables.items()
        if arrays[i] is not None
    }
    return with_rows(flow, rows) if rows else flow


def _without_rows(grads: Tree, params: Tree, noun: str) -> tuple[Tree, dict[Path, Rows]]:
    """`grads` with None in place of each `Rows`, and those by their paths."""
    leaves, structure = jax.tree.flatten(grads, is_rows)
    if not any(map(is_rows, leaves)):
        return grads, {}
    found = {path: x for path, x in flatten_with_paths(grads, is_rows) if is_rows(x)}
    if params is None:
        raise params_needed(f"A {noun} that is a Rows")
    if strays := found.keys() - set(Layout(params).paths):
        raise ValueError(
            f"The {noun}s hold a Rows at {show(min(strays))}, where the parameters hold no array."
        )
    return jax.tree.unflatten(structure, (None if is_rows(x) else x for x in leaves)), found


def example_axes(update: Array, param: Array) -> tuple[int, ...]:
    """The sizes of the leading axes that `update` has beyond those of `param`."""
    return np.shape(update)[: max(np.ndim(update) - param.ndim, 0)]


def per_example_error(flow: Flow) -> ValueError | None:
    """If `flow` holds per-example gradients, the error for a step that does not reduce them."""
    for index, (param, update) in enumerate(zip(flow.params, flow.updates)):
        if param is not None and update is not None and update.shape != param.shape:
            return ValueError(
                f"The gradient for {show(flow.layout.paths[index])} {_fault_in(update, param)} "
                "Per-example gradients need a link that reduces them, such as Optax's "
                "differentially_private_aggregate, ahead of any that keeps a sum or a moment."
            )
    return None


def _fault_in(update: Any, param: Array, per_example: bool = False) -> str | None:
    if not is_array(update) and not isinstance(update, int | float | complex):
        return f"must be an array or None, got {update!r}."
    if np.shape(update) != (example_axes(update, param) if per_example else ()) + param.shape:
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
    given = start.layout.read(_without_rows(grads, start.layout.tree, "gradient")[0], "gradients")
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
        flow = enter(updates, params, {}, applies=True, noun="update")
        return params_after(flow, flow.finished().results)
