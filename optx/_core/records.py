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

The caller holds each field in `trees` as a tree like the parameters. During a step it is an
`Arrays`.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._config.arguments import Tree
from optx._stored import stored
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, Path, flatten_with_paths

R = TypeVar("R", bound=type)
Record: TypeAlias = Any  # one link's state: a declared named tuple, or another library's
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
    # Gives the path of the tree, if any, that the first step fills with the parameters. Such a
    # record also has a method `is_new`, which says whether that step is still to come.
    copy: Callable[[Record], Path | None] = lambda record: None
    # Whether only its own link may touch the arrays inside it, since they are in host memory or
    # are only worked on inside a branch.
    closed: bool = False

    @functools.cached_property
    def fields(self) -> set[str | None]:
        return {*self.trees, self.slots, self.inner, self.groups}


DECLARATIONS: dict[type, Declaration] = {}


def record(**fields: Any) -> Callable[[R], R]:
    """Declares a named tuple to be a record. The keywords are `Declaration`'s."""

    def declare(cls: R) -> R:
        DECLARATIONS[cls] = Declaration(**fields)
        if "steps" in cls.__annotations__:  # Optax's name for it would find the tuple's method
            cls.count = property(_count)  # type: ignore[attr-defined]
        return stored(cls)

    return declare


def _count(node: Record) -> Tree:
    """A rule's slot of that name, or else the number of steps."""
    return getattr(node, "slots", {}).get("count", node.steps)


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


def with_trees(node: Record, trees: Mapping[Path, Tree]) -> Record:
    """A record with some of its `param_trees` replaced."""
    fields = {path[0]: tree for path, tree in trees.items() if len(path) == 1}
    if slots := {path[1]: tree for path, tree in trees.items() if len(path) == 2}:
        name = str(DECLARATIONS[type(node)].slots)
        fields[name] = {**getattr(node, name), **slots}
    return node._replace(**fields)


@jax.jit
def is_zeroed(*scalars: Array) -> Array:
    """Whether a record was reset with `zeros_like`, judging by scalars that are never all 0."""
    return functools.reduce(jnp.logical_and, (x == 0 for x in scalars))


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


def owners(state: Tree, layout: Layout, params: Arrays) -> list[int | None]:
    """For each of `jax.tree.leaves(state)`, the position of its parameter, if it has one."""
    positions = {layout.paths[i]: i for i in params}
    scalars = bookkeeping(state)
    declared = {
        (*root, *field, *path): path
        for root, node in records_with_paths(state)
        for field, tree in param_trees(node).items()
        for path, _ in flatten_with_paths(tree)
    }

    def owner(path: Path, shape: tuple[int, ...]) -> int | None:
        if path in declared:
            return positions.get(declared[path])
        if path in scalars:
            return None
        # Another library's state declares nothing, so take the longest ending of `path` that fits.
        endings = (path[start:] for start in range(len(path) + 1))
        candidates = (positions[ending] for ending in endings if ending in positions)
        return next((i for i in candidates if is_reduction(shape, params[i].shape)), None)

    return [owner(path, np.shape(x)) for path, x in flatten_with_paths(state) if x is not None]


def bookkeeping(state: Tree) -> set[Path]:
    """The paths of what optx's records hold for no one parameter: counters, rates and histories."""
    return {
        (*root, field, *path)
        for root, node in records_with_paths(state)
        for field, value in node._asdict().items()
        if field not in DECLARATIONS[type(node)].fields
        for path, _ in flatten_with_paths(value)
    }


def is_reduction(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    """Whether `shape` is `full`, perhaps summed over some axes."""
    return len(shape) == len(full) and all(n in (1, whole) for n, whole in zip(shape, full))
