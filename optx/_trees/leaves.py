"""Leaves: what counts as an array, the dicts of them that optx works on, and their paths.

A leaf is known by its position in the user's flattened tree. An `Arrays` maps positions to arrays,
in order, and simply leaves out any leaf that takes no part. Paths are for matching trees of another
structure, and for errors.
"""

import difflib
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optx._config.arguments import Tree
from optx._trees.boxes import is_box
from optx._versions import Ref, visit_nodes

Arrays: TypeAlias = dict[int, Any]

_ARRAY_TYPES = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | Ref


def is_array(leaf: object) -> bool:
    return isinstance(leaf, _ARRAY_TYPES)


def is_trainable(leaf: object) -> bool:
    if isinstance(leaf, _ARRAY_TYPES):
        return jax.dtypes.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def is_masked_node(node: object) -> bool:
    """Whether it is an empty named tuple, which Optax puts where a leaf has been masked out."""
    return getattr(type(node), "_fields", None) == ()


def is_sparse(node: object) -> bool:
    # The module is slow to import. If the user has not imported it, no sparse array can exist.
    return isinstance(node, getattr(sys.modules.get("jax.experimental.sparse"), "JAXSparse", ()))


def pick(arrays: Mapping[int, Any], leaves: Iterable[int]) -> Arrays:
    """Those of `arrays` that are among `leaves`."""
    return {i: arrays[i] for i in sorted(leaves) if i in arrays}


def without(arrays: Mapping[int, Any], leaves: Container[int]) -> Arrays:
    """Those of `arrays` that are not among `leaves`."""
    return {i: x for i, x in arrays.items() if i not in leaves}


def map_leaves(function: Callable[..., Any], first: Arrays, *others: Mapping[int, Any]) -> Arrays:
    """Maps over the leaves that are in every one of the dicts."""
    shared = set(first).intersection(*others)
    return {i: function(first[i], *[other[i] for other in others]) for i in first if i in shared}


Path: TypeAlias = tuple[str, ...]


def is_none(node: object) -> bool:
    return node is None


def _path(keys: Iterable[object]) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def flatten_with_paths(
    tree: Tree, is_leaf: Callable[[object], bool] = is_none
) -> list[tuple[Path, Tree]]:
    """Each leaf, None included, with its path."""
    found = []
    for keys, node in jax.tree.leaves_with_path(tree, lambda x: is_leaf(x) or is_box(x)):
        if is_box(node):
            inside = jax.tree.leaves_with_path(node, is_leaf)
            found += [(_path((*keys, *inner[1:])), leaf) for inner, leaf in inside]
        else:
            found.append((_path(keys), node))
    return found


def map_paired(function: Callable[..., object], new: Tree, *olds: Tree) -> Tree:
    """Maps over `new`. `function` also gets the leaf at the same path in each old tree, or None."""
    befores = [dict(jax.tree.leaves_with_path(old)) for old in olds]
    return jax.tree.map_with_path(lambda keys, x: function(x, *(b.get(keys) for b in befores)), new)


def all_nodes(tree: Tree, is_leaf: Callable[[object], bool]) -> dict[jax.tree_util.KeyPath, Tree]:
    """Every node of a tree, from the root down to the leaves, by JAX's key path."""
    nodes = {}

    def visit(keys: jax.tree_util.KeyPath, node: Tree) -> bool:
        nodes[keys] = node
        return is_leaf(node)

    visit_nodes(tree, visit)
    return nodes


def keyless_nodes(tree: Tree) -> dict[Path, tuple[type, object]]:
    """The type and auxiliary data of each node whose children have only positions for names."""
    nodes = all_nodes(tree, is_box)
    keyless = {k[:-1] for k in nodes if k and isinstance(k[-1], jax.tree_util.FlattenedIndexKey)}
    structures: dict[Path, Any] = {_path(keys): jax.tree.structure(nodes[keys]) for keys in keyless}
    return {path: structure.node_data() for path, structure in structures.items()}


def prefixes(path: Path) -> list[Path]:
    return [path[:length] for length in range(len(path) + 1)]


def show(path: Path) -> str:
    return repr("/".join(path)) if path else "the root"


def nearest(text: str, paths: Iterable[Path]) -> str:
    """The three paths that are most like `text`, quoted for an error message."""
    close = difflib.get_close_matches(text, ["/".join(path) for path in paths], n=3, cutoff=0)
    return ", ".join(map(repr, close)) or "none"
