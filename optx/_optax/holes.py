"""A second way to hide leaves from a foreign link, for one that cannot take None.

A frozen leaf is None to the links that follow. Some, such as Optax's GaLore, map over their trees
with None as a leaf, and fail on it. They do pass over an empty node, which is how `optax.masked`
hides a leaf. The state that optx keeps has None either way.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax

from optx._config.arguments import Tree
from optx._trees.paths import is_none

T = TypeVar("T")


class _Hole(NamedTuple):
    pass


def call_around_holes(function: Callable[..., T], tree: Tree, *others: Tree) -> T:
    """`function(tree, *others)`. If that fails, again with an empty node for each None of `tree`.

    The parts of `others` that are laid out like `tree` get the same nodes.
    """
    try:
        return function(tree, *others)
    except (AttributeError, TypeError, ValueError) as error:
        if not any(map(is_none, jax.tree.leaves(tree, is_none))):
            raise
        try:
            result = function(*_with_holes((tree, *others), tree))
        except (AttributeError, TypeError, ValueError):
            raise error from None
    return jax.tree.map(lambda x: None if _is_hole(x) else x, result, is_leaf=_is_hole)


def _is_hole(node: object) -> bool:
    return isinstance(node, _Hole)


def _with_holes(trees: Tree, like: Tree) -> Tree:
    structure: object = jax.tree.structure(like)

    def is_alike(node: object) -> bool:
        return structure == jax.tree.structure(node)

    def fill(node: Tree) -> Tree:
        return jax.tree.map(lambda x: _Hole() if x is None else x, node, is_leaf=is_none)

    return jax.tree.map(fill, trees, is_leaf=is_alike)
