"""Finds, for each array of a new state, the array of an old one that it continues."""

import collections
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from optx._inspect.from_optax import from_optax
from optx._inspect.parts import (
    AGE,
    PIN,
    RATE,
    STEPS,
    Matches,
    Part,
    Source,
    agreed,
    bare,
    known,
    taken,
)
from optx._trees.paths import Path, show
from optx._wrappers.ema import EmaState
from optx._wrappers.inject import InjectState

_PHASE, _WEIGHT = ("phase",), ("weight",)
# The scalars that follow a leaf into a link which has found none of its own.
_SETTINGS = (STEPS, RATE, PIN, _PHASE, ("mass",))

# Where a part is, as one round of matching sees it. None keeps the part out of that round.
_Address = Callable[[Part], Path | None]


def match(old: list[Part], new: list[Part]) -> tuple[Matches, list[str]]:
    """The matches, and the doubts that came up in making them."""
    matches = _by_address(old, new)
    used = taken(matches)
    foreign = [part for part in old if isinstance(part.kind, str) and part.is_outside(used)]
    translated, doubts = from_optax(foreign, new, matches)
    matches |= translated
    for part in new:
        if part.memory():
            _drop_incomplete_leaves(part, matches)
            _take_history(part, matches)
        if part.kind == "factored":
            doubts += _drop_turned_factors(part, matches)
        elif part.kind is EmaState:
            _drop_history_of_new_average(part, matches)
        elif part.is_window():
            doubts += _drop_unlike_window(part, old, matches)
    return matches, doubts


def _wrapped_at(small: list[Part], large: list[Part]) -> Path | None:
    """Where `large` holds all of `small`, if it has no other link than wrappers around that."""
    wanted = {(part.place.path, part.kind) for part in small}
    for part in large if small else ():
        length = len(part.place.path) - len(small[0].place.path)
        root = part.place.path[: max(length, 0)]
        if part.place.path[len(root) :] != small[0].place.path:
            continue
        inside = {(path, p.kind) for p in large if (path := _below(root, p)) is not None}
        others = (p for p in large if p.kind and _below(root, p) is None)
        if inside == wanted and all(root[: len(p.place.path)] == p.place.path for p in others):
            return root
    return None


def _below(root: Path, part: Part) -> Path | None:
    path = part.place.path
    return path[len(root) :] if path[: len(root)] == root else None


def _rounds(old: list[Part], new: list[Part]) -> Iterator[tuple[_Address, _Address]]:
    """The addresses of old parts and of new ones, from the strictest match to the loosest."""

    def ending(view: str, length: int, is_new: bool) -> _Address:
        def address(part: Part) -> Path | None:
            path: Path = getattr(part.place, view)
            # The path of a foreign array runs on past its link's name, which must not be cut off.
            return None if is_new and not part.is_ours and len(path) > length else path[-length:]

        return address

    def injection(part: Part) -> Path | None:
        return () if part.kind is InjectState else None

    # By name, a new wrapper would take the state of another of its kind that is inside it.
    if root := _wrapped_at(old, new):
        yield partial(_below, ()), partial(_below, root)
    elif root := _wrapped_at(new, old):
        yield partial(_below, root), partial(_below, ())
    # Ever shorter endings find a state inside a whole checkpoint, or inside a named chain.
    depth = max((len(part.place.path) for part in (*old, *new)), default=0) + 1
    for length in range(depth, 0, -1):
        for view in ("path", "unwrapped", "ungrouped"):
            yield ending(view, length, False), ending(view, length, True)
    yield injection, injection  # outside a chain, it has whatever name its holder gave it


def _by_address(old: list[Part], new: list[Part]) -> Matches:
    """An old array serves in one round only."""
    matches: Matches = {}
    for old_address, new_address in _rounds(old, new):
        used, index = taken(matches), collections.defaultdict(list)
        for part in old:
            history = {k: x for k, x in part.arrays.items() if k in _SETTINGS or _is_history(k)}
            for key, where in _addresses(part, old_address(part)):
                if part.path_of(key) not in used:
                    index[where].append(part.arrays[key]._replace(history=history))
        for part in new:
            for key, where in _addresses(part, new_address(part)):
                found = None if part.path_of(key) in matches else agreed(index[where])
                if found and part.accepts(key, found):
                    matches[part.path_of(key)] = found
        if len(matches) == sum(len(part.arrays) for part in new):
            break
    return matches


def _addresses(part: Part, address: Path | None) -> Iterator[tuple[Path, tuple[bool, Path]]]:
    if address is not None:
        for key in part.arrays:
            yield key, (isinstance(part.kind, str), bare((*address, *key)))


def _is_history(key: Path) -> bool:
    """Whether a rule's scalar describes its slots, and means nothing without them."""
    return key == AGE or key[:1] == ("scalars",)


def _drop_incomplete_leaves(rule: Part, matches: Matches) -> None:
    """An old first moment over a fresh second one would be a huge step."""
    for keys in rule.slots().values():
        paths = list(map(rule.path_of, keys.values()))
        if not all(path in matches for path in paths):
            for path in paths:
                matches.pop(path, None)


def _take_history(rule: Part, matches: Matches) -> None:
    """Takes a rule's age, or an average's mass, from wherever its leaves came from."""
    paths = (rule.path_of(key) for keys in rule.memory().values() for key in keys)
    slots: list[Source] = [matches[path] for path in paths if path in matches]
    for key in rule.arrays:
        path = rule.path_of(key)
        if not _is_history(key) and (key not in _SETTINGS or path in matches):
            continue
        offered = [slot.history[key] for slot in slots if key in slot.history]
        if (source := agreed(offered)) and rule.accepts(key, source):
            matches[path] = source
        elif not slots:
            matches.pop(path, None)


def _drop_history_of_new_average(average: Part, matches: Matches) -> None:
    """With another average's count and mass, it would give its initial copy their weight."""
    paths = [average.path_of(key) for keys in average.memory().values() for key in keys]
    if paths and not any(path in matches for path in paths):
        for key in average.arrays:
            matches.pop(average.path_of(key), None)


def _drop_turned_factors(part: Part, matches: Matches) -> Iterator[str]:
    """Optax's `v_row` runs along a leaf's shorter axis, which after a resize may be the other."""
    for leaf in (key[1:] for key in part.arrays if key[0] == "v_row"):
        paths = [part.path_of((field, *leaf)) for field in ("v_row", "v_col")]
        new = [np.shape(part.arrays[field, *leaf].value) for field in ("v_row", "v_col")]
        was = [np.shape(matches[path].value) for path in paths if path in matches]
        is_alike = len(was) == 2 and was[0] == new[0] and was[0] != was[1] and new[0] != new[1]
        if was and was != new and not is_alike:
            for path in paths:
                matches.pop(path, None)
            yield (
                f"Optax's adafactor starts afresh for {show(leaf)}, whose rows and columns may "
                "have changed places in the resize."
            )


def _drop_unlike_window(window: Part, old: list[Part], matches: Matches) -> Iterator[str]:
    """Starts a window afresh if only one side weighs its calls: a sum is no weighted mean."""
    phase = matches.get(window.path_of(_PHASE))
    if phase is None:
        return
    donors = (p for p in old if not p.is_outside(set(phase.paths)))
    if all((_WEIGHT in donor.arrays) == (_WEIGHT in window.arrays) for donor in donors):
        return
    for key in window.arrays.keys() - {STEPS}:
        matches.pop(window.path_of(key), None)
    if (calls := known(phase.value)) is None or calls.any():
        yield (
            f"{show(window.place.path)} drops the gradients of its open window, since only one of "
            "the two states is weighted. Switch when a window has just closed."
        )
