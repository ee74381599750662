"""What a record of state declares about itself, so that other code need know no particular one.

    @record(trees=("slow",), inner="inner")
    class LookaheadState(NamedTuple):
        steps: Array
        slow: Tree
        inner: State

        def metrics(self): ...         # optional: scalars for `optx.metrics`
        def eval_weights(self): ...    # optional: weights for `optx.eval_params`

A record is a named tuple, which Flax and Orbax can save. The methods see no Flax boxes.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
from jax import Array

from optx._core.config.arguments import Tree
from optx._core.tree.paths import Path, flatten_with_paths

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

    @property
    def fields(self) -> set[str | None]:
        return {*self.trees, self.slots, self.inner, self.groups}


DECLARATIONS: dict[type, Declaration] = {}


def record(**fields: Any) -> Callable[[R], R]:
    """Declares a named tuple to be a record. The keywords are `Declaration`'s."""

    def declare(cls: R) -> R:
        DECLARATIONS[cls] = Declaration(**fields)
        return cls

    return declare


def is_record(node: object) -> bool:
    return type(node) in DECLARATIONS


def is_state(tree: Tree) -> bool:
    """Whether `tree` is the state of an optx transformation."""
    return is_record(tree) or (isinstance(tree, dict) and any(map(is_record, tree.values())))


def nested_states(node: Record) -> dict[str | None, Any]:
    """The states inside a record: by label if they are groups, else the only one under None."""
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


def records_with_paths(tree: Tree, root: Path = ()) -> Iterator[tuple[Path, Record]]:
    """Every record in `tree`, outermost first, even inside another library's state."""
    for path, node in flatten_with_paths(tree, is_record):
        if is_record(node):
            path, declared = (*root, *path), DECLARATIONS[type(node)]
            yield path, node
            for field in filter(None, (declared.inner, declared.groups)):
                yield from records_with_paths(getattr(node, field), (*path, field))


def param_paths(state: Tree) -> dict[Path, Path]:
    """From the path of each array in a parameter-shaped tree, to its parameter's path."""
    return {
        (*root, *field, *path): path
        for root, node in records_with_paths(state)
        for field, tree in param_trees(node).items()
        for path, leaf in flatten_with_paths(tree)
        if leaf is not None
    }


def latest_count(state: Tree) -> Array | None:
    """The largest step counter anywhere in a state, which changes with every step that it takes."""
    counts = [
        x
        for x in jax.tree.leaves(state)
        if isinstance(x, Array) and not x.ndim and x.dtype.kind == "i"
    ]
    return jax.numpy.stack([x.astype("uint32") for x in counts]).max() if counts else None
