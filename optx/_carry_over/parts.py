"""Splits a state into *parts*, the units that `carry_over` matches.

A part is one of optx's records, one of another library's named tuples, or a loose array that is in
neither. Each array has a *path*, from the root of the whole state, and a *key*, which is its path
within its part.

A checkpoint may have turned the named tuples into dicts, so a part is recognised by its set of
fields. For example, the state of `optax.adamw(schedule)` is `(ScaleByAdamState, EmptyState,
ScaleByScheduleState)`. It has two parts: an "adam" at `0`, with the fields `count mu nu`, and a
"schedule" at `2`, with `count`.
"""

import collections
import re
import types
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._config.arguments import Tree, is_traced
from optx._core.records import DECLARATIONS, is_record
from optx._core.rule.state import RULES
from optx._optax.states import OPTAX_KINDS, kind_with
from optx._trees.boxes import unboxed
from optx._trees.leaves import Path, flatten_with_paths
from optx._wrappers.inject import InjectState

# The fields in which Optax's wrappers keep the states inside them.
_OPTAX_NESTED = {
    "inner_state",
    "inner_states",
    "inner_opt_state",
    "base_optimizer_state",
    "fast_state",
}
# A wrapper of either library that has one of these fields runs its links on only some calls. So the
# step counts inside it fall behind those outside.
_PAUSES = {"total": "window", "acc_grads": "window", "skipped": "guard", "last_finite": "guard"}

# What a part is: one of optx's record classes, a name for another library's named tuple, or None
# for a loose array. The name comes from `OPTAX_KINDS`, or else is the tuple's fields.
Kind: TypeAlias = type | str | None
Node: TypeAlias = dict[str, Tree]  # a tree node's children, by key


# The keys of the scalars that several kinds of record have.
STEPS, AGE, RATE, PIN = ("steps",), ("age",), ("learning_rate",), ("pinned_rate",)
# The slots that are means over some axes, and have length 1 along those.
_FACTORS = ("nu_row", "nu_column", "nu_neuron")


@dataclass(frozen=True)
class Coded:
    """An 8-bit slot's codes and scales, with the shape and dtype of the floats that they encode."""

    codes: Array
    scale: Array

    dtype = np.dtype("float32")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim


# An array of any library, a Python number, a `ShapeDtypeStruct` or a `Coded`.
Value: TypeAlias = Tree


class Source(NamedTuple):
    """A value, and the paths of the arrays that it was read or computed from."""

    value: Value
    paths: tuple[Path, ...]
    # The scalars of the part that it came from, such as a rule's age, by their keys. They follow a
    # moment into its new link.
    history: Mapping[Path, "Source"] = types.MappingProxyType({})


# The source of each array of the new state that has one, by that array's path.
Matches: TypeAlias = dict[Path, Source]


@dataclass(frozen=True)
class Place:
    """Where a part is in its state. The looser forms find it again after a change of chain."""

    path: Path = ()
    unwrapped: Path = ()  # the path as it would be without wrappers
    ungrouped: Path = ()  # the path as it would be without wrappers or partitions
    names: frozenset[str] = frozenset()  # the labels and link names on the way
    pauses: tuple[str, ...] = ()  # the kinds of wrapper on the way that hold steps back
    ends_chain: bool = False  # whether it is the last of several links in Optax's chain

    def under(self, key: str, *, is_name: bool = False) -> "Place":
        """The place of the child at `key`. `is_name` says that the key names a link or a group."""
        return Place(
            (*self.path, key),
            (*self.unwrapped, key),
            (*self.ungrouped, key),
            self.names | {key} if is_name else self.names,
            self.pauses,
        )


@dataclass(frozen=True)
class Part:
    """One record, named tuple or loose array of a state, with the arrays that it holds itself."""

    kind: Kind
    place: Place
    arrays: dict[Path, Source]  # by key, and without those of the states nested inside it
    resizes: frozenset[Path] = frozenset()  # the keys that accept an array of another size

    @property
    def is_optx_record(self) -> bool:
        return isinstance(self.kind, type)

    @property
    def name(self) -> str:
        """The name of its link, without the suffix that numbers repeated links."""
        return re.sub(r"_\d+$", "", self.place.path[-1]) if self.place.path else ""

    def holds(self, other: "Part") -> bool:
        """Whether `other` is this part, or is inside it."""
        return other.place.path[: len(self.place.path)] == self.place.path

    def number(self, key: Path) -> float | None:
        """The scalar at `key`, or `None` if there is none or it cannot be read."""
        value = concrete(self.arrays[key].value) if key in self.arrays else None
        return None if value is None else float(value.max())  # replicas each have a copy

    def is_window(self) -> bool:
        """Whether it is one of `accumulate`'s records."""
        return isinstance(self.kind, type) and "total" in DECLARATIONS[self.kind].trees

    def path_of(self, key: Path) -> Path:
        """The path, from the root of the state, of the array at `key`."""
        return self.arrays[key].paths[0]

    def is_outside(self, paths: Container[Path], keys: Iterable[Path] | None = None) -> bool:
        """Whether none of its arrays, or none of those at `keys`, is among `paths`."""
        return not any(self.path_of(k) in paths for k in (self.arrays if keys is None else keys))

    def accepts(self, key: Path, source: Source) -> bool:
        """Whether `source` can take the place of the array at `key`."""
        old, new = source.value, self.arrays[key].value
        if _number_kind(old) != _number_kind(new) or np.ndim(old) != np.ndim(new):
            return False
        if key not in self.resizes:
            return np.shape(old) == np.shape(new)
        # A mean over rows must not be resized into a mean over columns.
        is_factor = key[:1] == ("slots",) and key[1] in _FACTORS
        return not is_factor or all((a == 1) == (b == 1) for a, b in zip(old.shape, new.shape))

    def memory(self) -> dict[Path, list[Path]]:
        """For each leaf, the keys of its moments, or of its average or slow weights."""
        if isinstance(self.kind, type) and hasattr(self.kind, "eval_weights"):
            field = DECLARATIONS[self.kind].trees[0]
            return {key[1:]: [key] for key in self.arrays if key[0] == field}
        return {leaf: list(keys.values()) for leaf, keys in self.slots().items()}

    def slots(self) -> dict[Path, dict[str, Path]]:
        """For each leaf that a rule keeps state for, the key of each slot."""
        leaves: dict[Path, dict[str, Path]] = collections.defaultdict(dict)
        for key in self.arrays:
            if self.is_optx_record and key[:1] == ("slots",):
                leaves[key[2:]][key[1]] = key
        return dict(leaves)


def without_box_key(path: Path) -> Path:
    """`path` without a trailing `value`, the key that a checkpoint has in place of a Flax box."""
    return without_box_key(path[:-1]) if path[-1:] == ("value",) else path


def common_source(sources: Iterable[Source]) -> Source | None:
    """One source that stands for all, if they are the same array or equal scalars. Else `None`."""
    unique = list({source.paths: source for source in sources}.values())
    if len(unique) <= 1:
        return next(iter(unique), None)
    # Scalars have a leading axis in a state that is stacked, as for `pmap`.
    if any(isinstance(x.value, Coded) or np.ndim(x.value) > 1 for x in unique):
        return None
    values = [concrete(x.value) for x in unique]
    if any(x is None or not np.array_equal(x, np.asarray(values[0])) for x in values):
        return None
    return unique[0]._replace(paths=tuple(path for source in unique for path in source.paths))


def used_paths(matches: Matches) -> set[Path]:
    """The paths in the old state that `matches` draws on."""
    return {path for source in matches.values() for path in source.paths}


def concrete(x: Value) -> np.ndarray | None:
    """`x` as a NumPy array, or `None` if it is traced, abstract or a random key."""
    is_key = hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return None if is_traced(x) or is_key or isinstance(x, jax.ShapeDtypeStruct) else np.asarray(x)


def is_rule_name(name: str) -> bool:
    """Whether some rule has this name. A link with any other name was renamed by the user."""
    return any(cls.__name__ == name for cls in RULES.values())


def _number_kind(x: Value) -> np.dtype | str:
    """The dtype, except that all floats count as one, since a state may change its precision."""
    dtype = x.dtype if hasattr(x, "dtype") else jnp.result_type(x)
    return "float" if jax.dtypes.issubdtype(dtype, jnp.floating) else dtype


# Finding the parts


def find_parts(state: Tree, like: Tree) -> list[Part]:
    """The parts of `state`, outermost first.

    Besides optx's records and Optax's states, it recognises any other kind of named tuple that is
    in `like`, such as the state of a user's own transformation.
    """
    kinds = OPTAX_KINDS | {fields: fields for fields in _foreign_tuples(unboxed(like))}
    # A lone `inject_hyperparams` has no dict around it to give it a name.
    name = ("inject_hyperparams",) if _record_class(unboxed(state)) is InjectState else ()
    return list(_walk(unboxed(state), Place((), name, name), kinds))


def _walk(node: Tree, place: Place, kinds: Mapping[str, str]) -> Iterator[Part]:
    children = _children(node)
    if children is None:
        yield Part(None, place, {(): Source(node, (place.path,))})
    elif kind := _record_class(node) or _foreign_kind(node, kinds):
        own = {field: x for field, x in children.items() if field not in _nested_fields(kind)}
        arrays = {
            without_box_key((field, *path)): Source(leaf, ((*place.path, field, *path),))
            for field, tree in own.items()
            for path, leaf in flatten_with_paths(tree)
            if leaf is not None
        }
        yield Part(kind, place, arrays)
        for inside, state in _nested(kind, children, place):
            yield from _walk(state, inside, kinds)
    else:
        # A plain container. Optax's chain is a tuple, whose keys here are "0", "1" and so on.
        last = max(filter(str.isdecimal, children), key=int, default="0")
        for key, child in children.items():
            inside = place.under(key, is_name=not key.isdecimal())
            yield from _walk(child, replace(inside, ends_chain=key == last and key != "0"), kinds)


def _nested_fields(kind: Kind) -> set[str | None]:
    """The fields in which this kind of part holds other states."""
    if isinstance(kind, type):
        return {DECLARATIONS[kind].inner, DECLARATIONS[kind].groups}
    return {*_OPTAX_NESTED}


def _nested(kind: Kind, fields: Node, place: Place) -> Iterator[tuple[Place, Tree]]:
    """The states inside a part, each with its place.

    Under one of optx's wrappers, the `unwrapped` and `ungrouped` paths leave out the wrapper's
    name. Under its `partition`, only `ungrouped` leaves out the name and the label.
    """
    pauses = (*place.pauses, *(_PAUSES[field] for field in fields if field in _PAUSES))
    for field in (name for name in fields if name in _nested_fields(kind)):
        inside = replace(place.under(field), pauses=pauses)
        unwrapped, ungrouped = place.unwrapped[:-1], place.ungrouped[:-1]
        if kind == "partition":
            for label, group in (_children(fields[field]) or {}).items():
                yield inside.under(label, is_name=True), group
        elif not isinstance(kind, type):
            yield inside, fields[field]
        elif field == DECLARATIONS[kind].inner:
            yield replace(inside, unwrapped=unwrapped, ungrouped=ungrouped), fields[field]
        else:
            for label, group in (_children(fields[field]) or {}).items():
                yield replace(inside.under(label, is_name=True), ungrouped=ungrouped), group


def _children(node: Tree) -> Node | None:
    """The direct children of a tree node, or `None` if it is a leaf."""
    if node is None:
        return {}
    entries = flatten_with_paths(node, lambda x: x is not node)
    return None if entries and not entries[0][0] else {path[0]: x for path, x in entries}


def _is_array(node: Tree) -> bool:
    """Whether `node` is an array, perhaps inside what a checkpoint made of a Flax box."""
    children = _children(node)
    return children is None or (children.keys() == {"value"} and _is_array(children["value"]))


def _is_named_tuple(node: Tree) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _record_class(node: Tree) -> type | None:
    """The class of `node`, if it is a record or a dict that a checkpoint made of one."""
    if is_record(node):
        return type(node)
    if not isinstance(node, Mapping):
        return None
    for cls, declared in DECLARATIONS.items():
        fields = cls.__annotations__
        scalars = [field for field in fields if fields[field] is Array]
        needed = scalars or [*filter(None, (declared.inner, declared.groups))]
        if not needed or not set(needed) <= node.keys() <= fields.keys():
            continue
        # A chain may have a link that is named `inner` or `groups`. That link holds arrays, whereas
        # a wrapper's field of the same name holds more links.
        inside = [] if scalars else [node[needed[0]]]
        holds_links = not any(is_record(x) or _holds_arrays(x) for x in inside)
        if holds_links and all(_is_array(node[field]) for field in scalars):
            return cls
    return None


def _holds_arrays(node: Tree) -> bool:
    children = _children(node)
    return children is None or any(map(_is_array, children.values()))


def _foreign_kind(node: Tree, kinds: Mapping[str, str]) -> str | None:
    """The kind of `node`, if it is one of the named tuples in `kinds`, or a dict made of one."""
    children = _children(node) or {}
    kind = kind_with(children, kinds)
    return kind if kind and (_is_named_tuple(node) or not _holds_parts(children, kinds)) else None


def _holds_parts(children: Node, kinds: Mapping[str, str]) -> bool:
    """Whether a dict is a chain, and only happens to have links named like a part's fields."""
    own = [child for field, child in children.items() if field not in _OPTAX_NESTED]
    if any(map(_record_class, own)) or not _is_array(children.get("count", 0)):
        return True
    links = [link for x in own for link in (x, (_children(x) or {}).get("0"))]
    return len(children) == 1 and any(_foreign_kind(link, kinds) for link in links)


def _foreign_tuples(node: Tree) -> Iterator[str]:
    """The fields of each outermost named tuple that is unknown, and holds none of our records."""
    children = _children(node) or {}
    kind = _record_class(node) or _foreign_kind(node, OPTAX_KINDS)
    is_container = any(map(is_record, jax.tree.leaves(node, is_record)))
    if _is_named_tuple(node) and children and not kind and not is_container:
        yield " ".join(children)
        return
    for field, child in children.items():
        if not kind or field in _nested_fields(kind):
            yield from _foreign_tuples(child)
