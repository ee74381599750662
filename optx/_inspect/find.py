"""Finding the records in a state by name, and editing their scalars.

The names are those that `metrics` reports and `name=` takes. An edit keeps each scalar's type and
place, so that the next step compiles no new program.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.sharding import is_on_host, on_device, on_host
from optx._config.arguments import Scalar, Tree, is_traced
from optx._core.link import unused_name
from optx._core.records import DECLARATIONS, Record, is_record, is_state, rewritten, walk
from optx._trees.boxes import in_place_of, unboxed
from optx._trees.leaves import Path, flatten_with_paths
from optx._wrappers.inject import InjectState

_INJECTED = "inject_hyperparams"


class Found(NamedTuple):
    """A record, and where in the state it is."""

    record: Record
    scope: Path  # the group labels and chain names around the link
    key: str
    around: tuple[str, ...]  # every name that it is inside, wrappers included
    groups: Path = ()  # the labels alone
    name: str = ""


def find(state: Tree, name: str | None = None) -> list[Found]:
    """Every record, or those in the link or group called `name`."""
    nodes = dict(walk(state))
    # A record that only holds groups is not listed, since its links go by their groups' labels.
    paths = [k for k, x in nodes.items() if is_record(x) and DECLARATIONS[type(x)].groups is None]
    found = _named([_found_at(path, nodes) for path in paths])
    if not found and any("steps" in path[-2:] for path, _ in flatten_with_paths(state)):
        raise TypeError(
            "This state has been turned into plain dicts. Restore it into a target from "
            "tx.init(params), or pass it through optx.carry_over(restored, tx.init(params))."
        )
    if name is None:
        return found
    named = [e for e in found if name in e.around or f"{e.name}/".startswith(f"{name}/")]
    if not named:
        known = [e.name for e in found]
        raise ValueError(f"The state has no link or group named {name!r}. It has {known}.")
    return named


def with_records(state: Tree) -> Tree:
    """For a state that was restored with no target, gives each record its class back.

    Such a state has dicts in place of named tuples, whose keys show which record each was. If a
    writer has left some fields out, the state stays as it is, for `find` to refuse.
    """
    kinds = {frozenset(cls._fields): cls for cls in DECLARATIONS}  # type: ignore[attr-defined]

    def revive(node: Tree) -> Tree:
        if isinstance(node, list):
            return list(map(revive, node))
        if not isinstance(node, dict):
            return node
        if (cls := kinds.get(frozenset(node))) is None:
            return {key: revive(x) for key, x in node.items()}
        nested = node.keys() & {DECLARATIONS[cls].inner, DECLARATIONS[cls].groups}
        return cls(**node | {field: revive(node[field]) for field in nested})

    if is_state(state) or any(is_record(x) for _, x in walk(state)):
        return state
    revived = revive(state)
    is_whole = not any(isinstance(x, dict) and "steps" in x for _, x in walk(revived))
    return revived if is_whole else state


def exactly(entries: list[Found], name: str | None) -> list[Found]:
    """The link called `name` if it is among `entries`, else all of those under that name."""
    return [entry for entry in entries if entry.name == name] or entries


def _found_at(path: Path, nodes: Mapping[Path, Tree]) -> Found:
    """Describes the record at `path`, by following the path down from the root of the state."""
    scope, around, groups, key = Path(), Path(), Path(), ""
    for depth, step in enumerate(path):
        parent, above = nodes[path[:depth]], nodes[path[: max(depth - 1, 0)]]
        if isinstance(parent, InjectState) and not key:
            around += (_INJECTED,)
        if not isinstance(parent, dict):
            key = ""
            continue
        around += (step,)
        if is_record(above) and DECLARATIONS[type(above)].groups == path[depth - 1]:
            scope, groups, key = (*scope, step), (*groups, step), ""
        else:
            scope += (key,) if key and is_state(parent) else ()
            # A link that is alone in its group is named by the group's label.
            is_only = groups and path[depth - 1] == groups[-1] and not key and len(parent) == 1
            key = "" if is_only and depth == len(path) - 1 else step
    if isinstance(nodes[path], InjectState) and not (path and isinstance(nodes[path[:-1]], dict)):
        key, around = _INJECTED, (*around, _INJECTED)  # no dict around it gives it a name
    return Found(nodes[path], scope, key, around, groups)


def _named(entries: list[Found]) -> list[Found]:
    """If several records want one name, the outermost gets it, and the rest are numbered."""
    wanted = ["/".join(filter(None, (*entry.scope, entry.key))) or "link" for entry in entries]
    names: dict[int, str] = {}
    for i in sorted(range(len(entries)), key=lambda i: len(entries[i].around)):
        is_free = wanted[i] not in names.values()
        names[i] = wanted[i] if is_free else unused_name(wanted[i], {*wanted, *names.values()})
    return [entry._replace(name=names[i]) for i, entry in enumerate(entries)]


def fetched(x: Tree) -> Tree:
    """`x` out of host memory, if it is an array there."""
    return on_device(x) if isinstance(x, Array) else x


def with_scalars_fetched(record: Record) -> Record:
    """A record with no boxes, of which only the scalars are brought out of host memory."""
    large = DECLARATIONS[type(record)].fields
    scalars = {field: x for field, x in record._asdict().items() if field not in large}
    return unboxed(record._replace(**jax.tree.map(fetched, scalars)))


def filled(field: Tree, value: Scalar, like: Array) -> Tree:
    """Puts `value` in `field`, which may be a Flax box, with the dtype and placement of `like`."""

    def fill() -> Array:
        x = jnp.where(False, fetched(like), jnp.asarray(fetched(value), like.dtype))
        if not is_on_host(like):
            return x
        return on_host(x) if is_traced(x) else jax.device_put(x, like.sharding)

    return jax.tree.map(lambda old: in_place_of(old, fill()), field)


def edited(state: Tree, edits: Mapping[int, Callable[[Tree], Tree]]) -> Tree:
    """`state` with each edit applied to the node with that `id`, which may be inside another."""
    return rewritten(state, lambda old, new: edits[id(old)](new) if id(old) in edits else new)
