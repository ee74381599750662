"""The edge of a step: from the caller's trees and keywords to `Arrays`, and back.

Everything that a caller can get wrong about gradients and parameters is refused here, so that the
links meet only floating arrays of the right shapes.
"""

import difflib
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._arrays.arithmetic import no_update
from optx._arrays.dtypes import cast
from optx._arrays.indexing import Table
from optx._arrays.sharding import on_device
from optx._config.arguments import Tree
from optx._core.plan import params_needed
from optx._core.rows import as_table, is_rows
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, flatten_with_paths, is_array, is_trainable, show
from optx._versions import Ref

# These are harmless where no link reads them, so that one training loop serves every optimizer.
KEYWORDS = ("conjugate", "flush", "grad", "sync", "value", "value_fn", "weight")


class Inputs(NamedTuple):
    """The gradients and the parameters of one call."""

    layout: Layout
    params: Arrays  # the gradients stand in for them if the caller gave none
    grads: Arrays
    tables: dict[int, Table]  # the gradients that came as `Rows`, which are in `grads` too
    given: Collection[int]  # the leaves whose gradient was not None, even if they do not train
    has_params: bool


def read_inputs(
    grads: Tree, params: Tree, noun: str = "gradient", allows_examples: bool = False
) -> Inputs:
    """With `allows_examples`, a gradient may have leading axes that its parameter lacks."""
    leaves, structure = jax.tree.flatten(grads, is_rows)
    has_rows = any(map(is_rows, leaves))
    if params is None:
        if has_rows:
            raise params_needed(f"A {noun} that is a Rows")
        arrays = trainable(layout := Layout(grads, f"{noun}s"))
        return Inputs(layout, arrays, arrays, {}, layout.select(lambda x: x is not None), False)

    layout, tables = Layout(params), {}
    arrays, dense = trainable(layout), grads
    if has_rows:
        dense = jax.tree.unflatten(structure, (None if is_rows(x) else x for x in leaves))
    given = layout.read(dense, f"{noun}s")
    if has_rows:
        tables = _tables(grads, layout, arrays, noun)
        given |= {i: table.dense for i, table in tables.items()}
    own = {}
    for i, param in list(arrays.items()):
        grad = given.get(i)
        if grad is None or getattr(grad, "dtype", None) == jax.dtypes.float0:
            if not is_array(layout.leaves[i]):
                del arrays[i]  # a Python number is then a setting, such as a rate of dropout
        elif fault := gradient_fault(grad, param, allows_examples):
            raise ValueError(f"The {noun} for {layout.show(i)} {fault}")
        else:
            own[i] = _as_array(grad if is_trainable(grad) else cast(grad, param.dtype))
    return Inputs(layout, arrays, own, tables, given, True)


def trainable(layout: Layout) -> Arrays:
    """The floating and complex leaves, as JAX arrays."""
    for i, leaf in enumerate(layout.leaves):
        if not is_array(leaf) and _is_array_like(leaf):
            raise TypeError(
                f"The {layout.noun} hold a {type(leaf).__name__} at {layout.show(i)}, "
                "which is not a JAX or NumPy array, so it would never train. Convert it with "
                "jnp.asarray, or register its class as a pytree."
            )
    return {i: _as_array(leaf) for i, leaf in layout.select(is_trainable).items()}


def differentiated(layout: Layout) -> Arrays:
    """The leaves that a loss is differentiated by.

    A Python float is left out if an Equinox module holds it, since it is then a setting.
    """
    return {i: x for i, x in trainable(layout).items() if not is_equinox_setting(layout, i)}


def is_equinox_setting(layout: Layout, i: int) -> bool:
    """Whether a leaf is a Python number in an Equinox module, such as a rate of dropout."""
    if is_array(layout.leaves[i]):
        return False
    return any(cls.__module__.startswith("equinox") for cls in layout.holders[i].__mro__)


def _is_array_like(leaf: object) -> bool:
    protocols = ("__jax_array__", "__array__", "__dlpack__", "__array_namespace__")
    if any(hasattr(type(leaf), protocol) for protocol in protocols):
        return True
    return not isinstance(leaf, type) and hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _as_array(leaf: Any) -> Array:
    if isinstance(leaf, Ref):
        leaf = leaf[...]
    elif isinstance(leaf, jax.ShapeDtypeStruct):
        concrete = not isinstance(getattr(leaf.sharding, "mesh", None), jax.sharding.AbstractMesh)
        leaf = jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding if concrete else None)
    return on_device(leaf) if isinstance(leaf, Array) else jnp.asarray(leaf)


def _tables(grads: Tree, layout: Layout, params: Arrays, noun: str) -> dict[int, Table]:
    found = {path: x for path, x in flatten_with_paths(grads, is_rows) if is_rows(x)}
    if strays := found.keys() - set(layout.paths):
        raise ValueError(
            f"The {noun}s hold a Rows at {show(min(strays))}, where the parameters hold no array."
        )
    rows = {i: found[layout.paths[i]] for i in params if layout.paths[i] in found}
    return {i: as_table(x, params[i], layout.show(i)) for i, x in rows.items()}


def example_axes(grad: Array, param: Array) -> tuple[int, ...]:
    """The sizes of the leading axes that `grad` has beyond those of `param`."""
    shape = getattr(grad, "shape", ())
    return shape[: max(len(shape) - param.ndim, 0)]


def gradient_fault(grad: Any, param: Array, allows_examples: bool = False) -> str | None:
    """Why `grad` cannot be the gradient of `param`, as the end of a sentence."""
    if not is_array(grad) and not isinstance(grad, int | float | complex):
        return f"must be an array or None, got {grad!r}."
    if np.shape(grad) != (example_axes(grad, param) if allows_examples else ()) + param.shape:
        return (
            f"has shape {np.shape(grad)}, but the parameter has shape {param.shape}. "
            "They must be equal: optx does not broadcast."
        )
    if np.iscomplexobj(grad) and not np.iscomplexobj(param):
        return f"is complex, but the parameter is {param.dtype}. Pass its real part."
    return None


def conjugated(grads: Tree, conjugate: object) -> Tree:
    """`grads` as the caller's `conjugate=` asks. Complex ones need it to be True or False."""
    if conjugate is False or not any(map(np.iscomplexobj, jax.tree.leaves(grads))):
        return grads
    if conjugate is not True:
        raise TypeError(
            "A gradient is complex, so step needs conjugate=True for what jax.grad returns, which "
            "does not point uphill, or conjugate=False if you have conjugated it already."
        )
    return jax.tree.map(lambda x: x.conjugate() if np.iscomplexobj(x) else x, grads)


def check_keywords(given: Iterable[str], read: Collection[str]) -> None:
    """Refuses a keyword that would have no effect. `read` has those that some link reads."""
    for name in (x for x in given if x not in KEYWORDS and x not in read):
        near = difflib.get_close_matches(name, KEYWORDS, 1, 0.85)
        if name in ("learning_rate", "lr"):
            hint = "To change the rate, call optx.set_learning_rate(state, rate)."
        elif near or "*" not in read:
            hint = f"Did you mean {near[0]}=?" if near else f"It knows {', '.join(KEYWORDS)}."
        else:
            continue
        raise TypeError(f"step got {name}=, which no link is known to read. {hint}")


def updates_tree(inputs: Inputs, results: Arrays) -> Tree:
    """What `update` returns. A leaf that had a gradient and did not move gets a zero update."""
    layout = inputs.layout
    zeros = {i: _no_change(layout.leaves[i]) for i in inputs.given if i not in results}
    if not inputs.has_params and any(example_axes(inputs.grads[i], x) for i, x in results.items()):
        # The gradients were per example, and they are all that shows the parameters' shapes.
        zeros = {i: x[0] if np.ndim(x) else x for i, x in zeros.items()}
    return layout.build(zeros | results)


def _no_change(leaf: Any) -> Any:
    """An update that leaves `leaf` as it is, even in a framework that adds without looking."""
    if is_trainable(leaf):
        return no_update(_as_array(leaf))
    if is_array(leaf):
        addable = any(jax.dtypes.issubdtype(leaf.dtype, kind) for kind in (jnp.integer, jnp.bool_))
        return jnp.zeros_like(_as_array(leaf)) if addable else None
    return type(leaf)(0) if isinstance(leaf, int) else None
