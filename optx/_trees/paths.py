"""Paths to leaves, as a user would write them."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax

from optx._config.arguments import Tree
from optx._trees.boxes import is_box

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
    """Maps over the leaves of `new`, each with what the `olds` have in its place, or None."""
    befores = [dict(jax.tree.leaves_with_path(old)) for old in olds]
    return jax.tree.map_with_path(lambda keys, x: function(x, *(b.get(keys) for b in befores)), new)


def keyless_nodes(tree: Tree) -> dict[Path, tuple[type, object]]:
    """The type and auxiliary data of each node whose children have only positions for names."""
    nodes, keyless = {}, set()

    def visit(keys: jax.tree_util.KeyPath, node: Tree) -> bool:
        nodes[keys] = node
        if keys and isinstance(keys[-1], jax.tree_util.FlattenedIndexKey):
            keyless.add(keys[:-1])
        return is_box(node)

    jax.tree.leaves_with_path(tree, visit, is_leaf_takes_path=True)
    structures: dict[Path, Any] = {_path(keys): jax.tree.structure(nodes[keys]) for keys in keyless}
    return {path: structure.node_data() for path, structure in structures.items()}


def prefixes(path: Path) -> list[Path]:
    return [path[:length] for length in range(len(path) + 1)]


def show(path: Path) -> str:
    return repr("/".join(path)) if path else "the root"


def nearest(text: str, paths: Iterable[Path]) -> str:
    close = difflib.get_close_matches(text, ["/".join(path) for path in paths], n=3, cutoff=0)
    return ", ".join(map(repr, close)) or "none"
