"""What a record of state declares about itself, so that other code need know no particular one.

    @record(trees=("slow",), inner="inner")
    class LookaheadState(NamedTuple):
        steps: Array
        slow: Tree
        inner: State

        def metrics(self): ...         # optional: scalars for `optx.metrics`
        def eval_weights(self): ...    # optional: weights for `optx.eval_params`

A record is a named tuple, which Flax and Orbax can save. Checkpoints hold the names of its fields,
and pickles its own name too, so none may change. The methods see no Flax boxes.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
from jax import Array

from optx._config.arguments import Tree
from optx._stored import stored
from optx._trees.paths import Path, flatten_with_paths

R = TypeVar("R", bound=type)
Record: TypeAlias = (
    Any  # one link's state: a declared named tuple, or whatever a foreign pair keeps
)
State: TypeAlias = dict[str, Record]


class Rank(enum.IntEnum):
    """Which weights `eval_params` prefers: the lowest."""

    AVERAGE = enum.auto()
    SLOW_WEIGHTS = enum.auto()
    RULE = enum.auto()


class EvalWeights(NamedTuple):
    rank: Rank
    trees: dict[str, Tree]
    # Gives the weights from a leaf of each tree and its parameter. By default, the only such leaf.
    formula: Callable[[dict[str, Array], Array], Array] | None = None


@dataclasses.dataclass(frozen=True)
class Declaration:
    """A record's fields by what they hold. Those not named here hold scalars."""

    trees: tuple[str, ...] = ()  # each is shaped like the parameters
    slots: str | None = None  # a dict of such trees
    inner: str | None = None  # a state
    groups: str | None = None  # a dict from label to state
    copy: str | None = None  # the tree that starts as the weights; the record has `is_new()`
    closed: bool = False  # whether only its own link may work on the arrays inside it in a step

    @property
    def fields(self) -> set[str | None]:
        return {*self.trees, self.slots, self.inner, self.groups}


DECLARATIONS: dict[type, Declaration] = {}


def record(**fields: Any) -> Callable[[R], R]:
    """Declares a named tuple to be a record. The keywords are `Declaration`'s."""

    def declare(cls: R) -> R:
        DECLARATIONS[cls] = Declaration(**fields)
        return stored(cls)

    return declare


def is_record(node: object) -> bool:
    return type(node) in DECLARATIONS


def is_state(tree: Tree) -> bool:
    """Whether `tree` is the state of an optx transformation."""
    return is_record(tree) or (isinstance(tree, dict) and any(map(is_record, tree.values())))


def nested_states(node: Record) -> dict[str | None, Any]:
    """The states inside a record: by label if they are groups, else the only one under None."""
    if not is_record(node):  # a named chain has no record of its own
        return {None: node}
    declared = DECLARATIONS[type(node)]
    if declared.groups is not None:
        return dict(getattr(node, declared.groups))
    return {} if declared.inner is None else {None: getattr(node, declared.inner)}


def param_trees(node: Record) -> dict[Path, Tree]:
    """A record's own parameter-shaped trees, by their paths within it."""
    declared = DECLARATIONS[type(node)]
    trees: dict[Path, Tree] = {(field,): getattr(node, field) for field in declared.trees}
    if declared.slots is not None:
        trees |= {(declared.slots, name): x for name, x in getattr(node, declared.slots).items()}
    return trees


def walk(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Tree]]:
    """Every node of a state, outermost first, even in another library's part of it.

    Of a record, only the states inside it are entered.
    """
    yield path, tree
    for key, child in _inside(tree).items():
        yield from walk(child, (*path, *key))


def rewritten(tree: Tree, edit: Callable[[Tree, Tree], Tree]) -> Tree:
    """`tree` with `edit(old, new)` for each node that `walk` finds. `new` has the edits inside."""
    inside = {id(x): rewritten(x, edit) for x in _inside(tree).values()}
    if not inside:
        return edit(tree, tree)
    return edit(
        tree, jax.tree.map(lambda x: inside.get(id(x), x), tree, is_leaf=lambda x: x is not tree)
    )


def _inside(node: Tree) -> dict[Path, Tree]:
    if is_record(node):
        declared = DECLARATIONS[type(node)]
        return {(k,): getattr(node, k) for k in (declared.inner, declared.groups) if k}
    return {path: x for path, x in flatten_with_paths(node, lambda x: x is not node) if path}


def records_with_paths(tree: Tree) -> Iterator[tuple[Path, Record]]:
    return ((path, node) for path, node in walk(tree) if is_record(node))


def param_paths(state: Tree) -> dict[Path, Path]:
    """From the path of each array in a parameter-shaped tree, to its parameter's path."""
    return {
        (*root, *field, *path): path
        for root, node in records_with_paths(state)
        for field, tree in param_trees(node).items()
        for path, leaf in flatten_with_paths(tree)
        if leaf is not None
    }
