"""Flax's boxes around arrays: `nnx.Variable` and Linen's `AxisMetadata`.

Flax passes boxes to some calls and bare arrays to others, so a box adds nothing to a path.
"""

import sys
from collections.abc import Hashable, Iterable

import jax
from jax.sharding import PartitionSpec

from optx._config.arguments import Tree

_VARIABLE = ("flax.nnx", "Variable")
_AXIS_METADATA = ("flax.core.meta", "AxisMetadata")
_PARTITIONED = ("flax.core.meta", "Partitioned")
_BRIDGED = ("flax.nnx.bridge.variables", "NNXMeta")
_SHARDING_KEYS = ("out_sharding", "optimizer_sharding")


def _is_a(node: object, module: str, name: str) -> bool:
    """`isinstance` for a class of Flax's. optx never imports Flax, but a user with boxes has."""
    return isinstance(node, getattr(sys.modules.get(module), name, ()))


def _is_variable(node: object) -> bool:
    # Until Flax 0.11, a tree holds a `VariableState` in place of each variable.
    return _is_a(node, *_VARIABLE) or type(node).__name__ == "VariableState"


def is_box(node: object) -> bool:
    return _is_variable(node) or _is_a(node, *_AXIS_METADATA)


def unbox_leaves(leaves: list[Tree]) -> list[Tree]:
    """Unboxes the variables that JAX treats as leaves, which Flax makes with `hijax=True`."""
    variable = getattr(sys.modules.get(_VARIABLE[0]), _VARIABLE[1], ())
    has_getter = hasattr(variable, "get_value")  # from Flax 0.12, as is `hijax`
    values = (x.get_value() if has_getter and isinstance(x, variable) else x for x in leaves)
    return [value if hasattr(value, "dtype") else x for value, x in zip(values, leaves)]


def _is_plain_variable(leaf: object) -> bool:
    """Until Flax 0.11, the variables in `nnx.Optimizer.opt_state` are leaves."""
    return _is_a(leaf, *_VARIABLE) and not hasattr(type(leaf), "get_value")


def in_place_of(leaf: Tree, value: Tree) -> Tree:
    """`value`, in a copy of `leaf` if that is a variable which Flax expects to find again."""
    return leaf.replace(value) if _is_plain_variable(leaf) else value


def unboxed(tree: Tree) -> Tree:
    """`tree` with each box around a single array replaced by that array."""

    def unbox(node: Tree) -> Tree:
        inside = jax.tree.leaves(node, lambda x: x is None)
        inside = [x.value if _is_plain_variable(x) else x for x in inside]
        return unbox_leaves(inside)[0] if len(inside) == 1 else node

    return jax.tree.map(unbox, tree, is_leaf=is_box)


def refit_boxes(slots: Tree, params: Tree) -> Tree:
    """Corrects the sharding annotation of each boxed slot that is not shaped like its parameter.

    Flax shards an array as its box says. A slot inherits its parameter's box, whose annotation
    might split an axis that has length 1 in the slot.
    """

    def refit(param: Tree, box: Tree) -> Tree:
        arrays = jax.tree.leaves((box, param))
        if not is_box(box) or len(arrays) != 2 or arrays[0].shape == arrays[1].shape:
            return box
        shapes = (arrays[0].shape, arrays[1].shape)
        if _is_a(box, *_PARTITIONED):
            return box.replace(names=shared_axes(box.names, *shapes))
        if _is_a(box, *_BRIDGED):
            specs = {k: x for k in _SHARDING_KEYS if (x := box.metadata.get(k)) is not None}
            refitted = {key: _refit_sharding(spec, *shapes) for key, spec in specs.items()}
            return box.replace(metadata={**box.metadata, **refitted})
        if _is_variable(box):
            box = box.copy()
            for key in _SHARDING_KEYS:
                if (sharding := box.get_metadata().get(key)) is not None:
                    box.set_metadata(key, _refit_sharding(sharding, *shapes))
        return box

    return jax.tree.map(refit, params, slots, is_leaf=lambda x: x is None or is_box(x))


def _refit_sharding(
    sharding: jax.NamedSharding | Iterable[Hashable], shape: tuple[int, ...], full: tuple[int, ...]
) -> jax.NamedSharding | Iterable[Hashable]:
    if isinstance(sharding, jax.NamedSharding):
        return sharding.update(spec=_refit_sharding(sharding.spec, shape, full))
    axes = shared_axes(sharding, shape, full)
    return PartitionSpec(*axes) if isinstance(sharding, PartitionSpec) else axes


def shared_axes(
    axes: Iterable[Hashable], shape: tuple[int, ...], full: tuple[int, ...]
) -> tuple[Hashable, ...]:
    """A parameter's mesh `axes`, kept only where a slot has the parameter's full length."""
    is_reduction = len(shape) == len(full) and all(n in (1, m) for n, m in zip(shape, full))
    padded = (*axes, *[None] * len(full))
    return tuple(padded[i] if is_reduction and n == full[i] else None for i, n in enumerate(shape))
