"""From the user's trees to dicts of leaves, and back.

Gradients, states and masks are all matched to the structure of the parameters. Where a structure
differs, the match goes by path, and an error names the path that does not fit.
"""

import collections
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from optx._config.arguments import Tree, check_broadcasts, is_traced
from optx._trees.boxes import unbox_leaves
from optx._trees.leaves import (
    Arrays,
    Path,
    all_nodes,
    flatten_with_paths,
    is_array,
    is_masked_node,
    is_none,
    is_sparse,
    is_trainable,
    keyless_nodes,
    nearest,
    prefixes,
    show,
)


class Layout:
    """The structure of the parameters, or of the gradients when those are all that we have.

    Other trees are matched to it by path, so boxed and bare arrays are interchangeable.
    """

    def __init__(self, tree: Tree, noun: str = "parameters") -> None:
        self._structure: Any  # mypy cannot resolve JAX's PyTreeDef
        leaves, self._structure = jax.tree.flatten(tree, is_none)
        self.leaves: list[Any] = unbox_leaves(leaves)  # None included
        self.tree = tree
        self.noun = noun

    @functools.cached_property
    def paths(self) -> list[Path]:
        return [path for path, _ in flatten_with_paths(self.tree)]

    @functools.cached_property
    def holes(self) -> list[Path]:
        """Where a leaf or a subtree may have been taken out: None, or Optax's `MaskedNode`."""
        return [path for path, x in flatten_with_paths(self.tree, _is_hole) if _is_hole(x)]

    @functools.cached_property
    def holders(self) -> list[type]:
        """For each leaf, the class of the node that holds it."""
        nodes = all_nodes(self.tree, is_none)
        return [type(nodes[keys[:-1]]) for keys, _ in jax.tree.leaves_with_path(self.tree, is_none)]

    def show(self, i: int) -> str:
        """A leaf's path, as an error quotes it."""
        return show(self.paths[i])

    def select(self, wanted: Callable[[Any], bool]) -> Arrays:
        """The leaves for which `wanted` is true, by position."""
        return {i: leaf for i, leaf in enumerate(self.leaves) if wanted(leaf)}

    def build(self, leaves: Mapping[int, Any]) -> Tree:
        """A tree like ours that holds `leaves`, and None everywhere else."""
        return jax.tree.unflatten(self._structure, map(leaves.get, range(len(self.leaves))))

    def replace(self, leaves: Mapping[int, Any]) -> Tree:
        """Our own tree, with some of its leaves replaced."""
        return self.build(dict(enumerate(self.leaves)) | dict(leaves))

    def read(self, tree: Tree, noun: str) -> Arrays:
        """The leaves of `tree` by their positions in ours. None may stand for a whole subtree."""
        leaves, structure = jax.tree.flatten(tree, is_none)
        if self._structure != structure:
            leaves = self._matched_by_path(tree, noun)
        return {i: leaf for i, leaf in enumerate(unbox_leaves(leaves)) if leaf is not None}

    def write(self, tree: Tree, leaves: Arrays) -> Tree:
        """`tree` with some leaves replaced. It keeps its own structure, boxes included."""
        old, structure = jax.tree.flatten(tree, is_none)
        if self._structure == structure:
            return jax.tree.unflatten(structure, (leaves.get(i, x) for i, x in enumerate(old)))
        by_path = {self.paths[i]: leaf for i, leaf in leaves.items()}
        new = (by_path.get(path, x) for path, x in flatten_with_paths(tree))
        return jax.tree.unflatten(structure, new)

    def given_to(self, function: Callable[[Tree], Tree]) -> Tree:
        """Calls a user's mask or labelling on our tree, with None in place of non-numbers."""
        return function(self.build(self.select(lambda x: is_array(x) or is_trainable(x))))

    def spread(self, spec: Tree, label: str, wanted: Collection[int]) -> Arrays:
        """A value for each wanted leaf, from a prefix tree or a function that returns one."""
        if not self.leaves:
            return {}
        # An Equinox module used as a mask is callable too, but it is not a leaf.
        if callable(spec) and jax.tree_util.all_leaves([spec]):
            spec = self.given_to(spec)
        self._check_keyless_nodes(spec, label)
        _check_distinct(self.paths)
        given = dict(self._entries(spec, ()))
        values, used = {}, set()
        for i, path in enumerate(self.paths):
            prefix = next((prefix for prefix in prefixes(path) if prefix in given), None)
            used.add(prefix)
            if i not in wanted:
                continue
            if prefix is None:
                raise ValueError(
                    f"{label} has no entry for {show(path)} (nearest: "
                    f"{nearest('/'.join(path), given)}). Give it the structure of the parameters."
                )
            values[i] = given[prefix]
        unused = {path: value for path, value in given.items() if path not in used}
        if stray := unused and self._strays(unused):
            raise ValueError(
                f"{label} has an entry {show(stray[0])}, which is not in the {self.noun} "
                f"(nearest: {nearest('/'.join(stray[0]), self.paths)})."
            )
        return values

    def mask(self, spec: Tree, label: str, wanted: Arrays, *, arrays: bool = False) -> Arrays:
        """Like `spread`, for booleans. No mask at all selects everything.

        With `arrays`, an array of booleans may select part of a leaf, and is returned as it is.
        """
        if spec is None:
            return dict.fromkeys(wanted, True)
        values = self.spread(spec, label, wanted)
        for i, value in values.items():
            if arrays and is_array(value) and value.shape and value.dtype == bool:
                try:
                    check_broadcasts(value, np.shape(wanted[i]))
                except ValueError as error:
                    raise ValueError(f"{label} at {self.show(i)} {error}") from None
            elif is_traced(value) or np.shape(value) != () or value not in (None, False, True):
                also = "or an array of booleans that broadcasts to it, " if arrays else ""
                raise TypeError(
                    f"{label} must hold one concrete True or False for each leaf, {also}"
                    f"got {value!r} at {self.show(i)}."
                )
            else:
                values[i] = bool(value)
        return values

    def masked(self, spec: Tree, label: str, leaves: Arrays) -> Arrays:
        """Those of `leaves` that a mask selects."""
        return {i: leaves[i] for i, chosen in self.mask(spec, label, leaves).items() if chosen}

    def _matched_by_path(self, tree: Tree, noun: str) -> list[Any]:
        """The leaves of a tree whose structure differs from ours, in the order of our paths."""
        theirs, ours = _by_path(tree), _by_path(self.tree)
        missing, extra = _unmatched(ours, theirs), _unmatched(theirs, ours)
        if missing or extra:
            _check_dense(tree, noun, ours)
            _check_dense(self.tree, self.noun, theirs)
            sides = ((missing, self.noun, noun), (extra, noun, self.noun))
            faults = [f"{show(p[0])} is in the {a} but not in the {b}" for p, a, b in sides if p]
            hint = ""
            if type(self.tree).__name__ == "LookaheadParams":
                hint = (
                    " Optax's lookahead needs optax.chain. optx.lookahead takes plain parameters."
                )
            raise ValueError(
                f"The {noun} and the {self.noun} must have the same structure: "
                f"{', and '.join(faults)}.{hint}"
            )
        self._check_keyless_nodes(tree, f"The {noun}")
        return [theirs.get(path) for path in self.paths]

    def _strays(self, entries: dict[Path, object]) -> list[Path]:
        """The entries that name no part of our tree, not even one that has been emptied."""
        emptied = {prefix for path in self.holes for prefix in prefixes(path)}
        return [path for path in _unmatched(entries, _by_path(self.tree)) if path not in emptied]

    @functools.cached_property
    def _nodes(self) -> set[Path]:
        """The path of every node in our tree, from the root down to the leaves."""
        return {prefix for path in self.paths for prefix in prefixes(path)}

    def _entries(self, spec: Tree, root: Path) -> Iterator[tuple[Path, object]]:
        """The values in a prefix tree. A tuple that mirrors no part of our tree is one value."""
        for path, node in flatten_with_paths(spec, lambda x: x is None or _is_tuple(x)):
            path = (*root, *path)
            keys = getattr(node, "_fields", range(len(node))) if _is_tuple(node) else ()
            children = [(*path, str(key)) for key in keys]
            if _is_tuple(node) and (not children or not self._nodes.isdisjoint(children)):
                for child_path, child in zip(children, node):
                    yield from self._entries(child, child_path)
            else:
                yield path, node

    @functools.cached_property
    def _keyless_nodes(self) -> dict[Path, tuple[type, object]]:
        return keyless_nodes(self.tree)

    def _check_keyless_nodes(self, tree: Tree, subject: str) -> None:
        """Refuses a custom node whose children might be in another order than ours.

        A class that is registered without keys numbers its children. Those numbers mean the same in
        two trees only if the nodes' auxiliary data is equal.
        """
        for path, theirs in keyless_nodes(tree).items():
            if (ours := self._keyless_nodes.get(path, theirs)) != theirs:
                raise ValueError(
                    f"{subject} and the {self.noun} must have the same structure, but at "
                    f"{show(path)} a {theirs[0].__name__} has the auxiliary data {theirs[1]!r} in "
                    f"one and {ours[1]!r} in the other. Build both in the same order, or register "
                    "the class with jax.tree_util.register_pytree_with_keys."
                )


def _is_tuple(node: object) -> bool:
    return type(node) is tuple or (isinstance(node, tuple) and hasattr(node, "_fields"))


def _is_hole(node: object) -> bool:
    return node is None or is_masked_node(node)


def _check_dense(tree: Tree, noun: str, other: dict[Path, object]) -> None:
    """Explains a mismatch caused by a sparse array, which JAX flattens into several leaves."""
    for path, node in flatten_with_paths(tree, is_sparse):
        if is_sparse(node) and path in other:
            raise ValueError(
                f"The {noun} hold a sparse {type(node).__name__} at {show(path)}, where a "
                "dense array belongs. Pass its .todense()."
            )


def _by_path(tree: Tree) -> dict[Path, object]:
    leaves = flatten_with_paths(tree, _is_hole)
    _check_distinct([path for path, _ in leaves])
    return {path: None if _is_hole(x) else x for path, x in leaves}


def _check_distinct(paths: list[Path]) -> None:
    if len(set(paths)) < len(paths):
        ((path, _),) = collections.Counter(paths).most_common(1)
        raise ValueError(
            f"Two leaves have the path {show(path)}, as under the keys 1 and '1', so one would be "
            "taken for the other. Rename one key."
        )


def _unmatched(these: dict[Path, object], those: dict[Path, object]) -> list[Path]:
    """Paths to real leaves in `these` for which `those` has neither a leaf nor a None above."""
    return [
        path
        for path, leaf in these.items()
        if leaf is not None
        and path not in those
        and not any(those.get(prefix, True) is None for prefix in prefixes(path))
    ]
