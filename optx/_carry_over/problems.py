"""Explains how the new run will differ from the old one, given what `carry_over` could match.

Each problem is a message for the user, which names the fix. A plain string is an error unless
`strict=False`. A `Note` is only ever a note in the report.
"""

import itertools
from collections.abc import Container, Iterator

import numpy as np

from optx._carry_over.parts import (
    AGE,
    PIN,
    STEPS,
    Matches,
    Part,
    Source,
    concrete,
    is_rule_name,
    used_paths,
)
from optx._core.rule.state import RuleState
from optx._trees.leaves import Path, show
from optx._wrappers.ema import EmaState
from optx._wrappers.inject import InjectState
from optx._wrappers.plateau import PlateauState


class Note(str):
    """A problem that is no error: the user removed a link, or the states leave room for doubt."""


def find_problems(old: list[Part], new: list[Part], matches: Matches) -> Iterator[str]:
    """Yields a message for state that wrongly starts afresh, and for state that is left behind."""
    used = used_paths(matches)
    for part in new:
        yield from _wrong_ages(part, matches)
        yield from _late_averages(part, matches)
    if not any(part.is_optx_record for part in old):
        yield from _missed(old, new, matches)
    yield from _lost_beside_links(old, used)
    for part in filter(_has_run, old):
        yield from _lost_settings(part, used)
        # One loss often fails several of these checks, so report only the first problem.
        ours = (_replaced, _lost_leaves, _restarted, _lost_history, _lost_link, _lost_slots)
        losses = ours if part.is_optx_record else (_lost_optax, _lost_array)
        found = (problem for loss in losses for problem in loss(part, new, matches, used))
        yield from itertools.islice(found, 1)


def _is_positive(count: Source) -> bool:
    """Whether a count is above 0. A traced count cannot be read, so assume that it is."""
    value = concrete(count.value)
    return value is None or bool((value > 0).any())


def _has_run(part: Part) -> bool:
    """Whether `part` may have something to lose: it has taken a step, or has a pinned rate."""
    if not part.is_optx_record or STEPS not in part.arrays or _pinned_rate(part) is not None:
        return True
    # Look beyond `steps`, since `set_step` may have moved a trained link's count back to 0.
    keys = (STEPS, AGE, ("mass",), ("phase",))
    return any(_is_positive(part.arrays[key]) for key in keys if key in part.arrays)


def _pinned_rate(part: Part) -> float | None:
    """The rate that `set_learning_rate` pinned, or `None` if there is none or it is traced."""
    pin = part.number(PIN)
    return None if pin is None or pin < 0 else pin


def _others(count: int) -> str:
    return f" ({count} leaves differ in all)" if count > 1 else ""


# State that starts afresh, beside state that was carried over


def _wrong_ages(rule: Part, matches: Matches) -> Iterator[str]:
    """Second moments whose age differs from their rule's, so that bias correction is wrong."""
    if not rule.slots():
        return
    own_age = matches.get(rule.path_of(AGE), Source(0, ()))
    age, odd = concrete(own_age.value), []
    for leaf, keys in rule.slots().items():
        # Without a second moment to divide by, a wrong age does little harm.
        for path in [rule.path_of(key) for name, key in keys.items() if name in ("nu", "nu_row")]:
            own = concrete(matches[path].history.get(AGE, own_age).value if path in matches else 0)
            if own is not None and age is not None and own.max() != age.max():
                odd.append((leaf, own.max()))
    if odd and age is not None:
        yield (
            f"{show(rule.place.path)} is {age.max()} steps old, but its moments for "
            f"{show(odd[0][0])} are {odd[0][1]} steps old{_others(len(odd))}. With the wrong bias "
            "correction, their steps can be six times Adam's usual size. Give such leaves a "
            "partition group of their own, which has its own age."
        )


def _late_averages(average: Part, matches: Matches) -> Iterator[str]:
    """Leaves that join an `ema` which has already been averaging the others."""
    mass = matches.get(average.path_of(("mass",))) if average.kind is EmaState else None
    if mass and _is_positive(mass) and (late := _leaves_outside(average, matches)):
        yield (
            f"{show(average.place.path)} has been averaging, but not {show(next(iter(late)))}"
            f"{_others(len(late))}. Neither debias nor power_decay will discount its initial "
            "value, which eval_params returns until the average forgets it. Give such leaves a "
            "partition group of their own, with its own ema."
        )


def _leaves_outside(part: Part, paths: Container[Path]) -> dict[Path, tuple[int, ...]]:
    """The leaves that have no moment or average among `paths`, with the shape of the first."""
    return {
        leaf: np.shape(part.arrays[keys[0]].value)
        for leaf, keys in part.memory().items()
        if part.is_outside(paths, keys)
    }


def _missed(old: list[Part], new: list[Part], matches: Matches) -> Iterator[str]:
    """New links that found nothing in a foreign state, which the user surely meant to continue."""
    for part in new:
        keys = [key for key in part.arrays if not part.is_optx_record or key[:1] == ("slots",)]
        if not keys and PIN in part.arrays and old and not any(p.kind for p in old):
            keys = [STEPS]  # the old tree is no optimizer's state, so the count is missing too
        if part.kind and keys and part.is_outside(matches, keys):
            yield (
                f"Nothing in the old state fits {show(part.place.path)}, which starts afresh. "
                "Build the same optimizer, for the same parameters."
            )


# State that the old run had, and the new one lacks. `part` is an old part, `used` holds the old
# paths that were matched, and a successor is a new part that could have continued `part`.


def _lost_settings(part: Part, used: set[Path]) -> Iterator[str]:
    """A pinned rate, a cut of the rate on a plateau, or an open window, that is left behind."""

    def is_lost(key: Path) -> bool:
        return key in part.arrays and part.path_of(key) not in used

    where = show(part.place.path)
    if is_lost(PIN) and (rate := _pinned_rate(part)) is not None:
        yield Note(
            f"The rate of {rate:.6g} that was pinned in {where} gives way to the rate in the code. "
            "To go on with it, call optx.set_learning_rate on the new state."
        )
    if part.kind in (PlateauState, "plateau") and is_lost(("scale",)):
        scale = concrete(part.arrays["scale",].value)
        if scale is not None and scale.min() != 1:
            yield Note(
                f"{where} had cut the rate by a factor of {scale.min():.6g}, which is now undone. "
                "Keep that link under its name, or lower the rate in the code."
            )
    if part.is_window() and is_lost(("phase",)) and _is_positive(part.arrays["phase",]):
        yield Note(f"The open window of {where} is dropped. Switch when one has just closed.")


def may_be_one_link(part: Part, successor: Part) -> bool:
    """Whether two parts may be the same link, perhaps under a new name.

    A state does not say which rule made it, so rules are told apart by their names and slots.
    """
    names = {name for p in (part, successor) for name in p.place.path[-1:]}
    if part.kind is not RuleState or successor.kind is not RuleState or len(names) < 2:
        return part.kind is successor.kind
    old, new = ({name for keys in p.slots().values() for name in keys} for p in (part, successor))
    have_rates = PIN in part.arrays and PIN in successor.arrays
    return old == new and (bool(old) or have_rates or not all(map(is_rule_name, names)))


def _replaced(part: Part, new: list[Part], matches: Matches, used: set[Path]) -> Iterator[str]:
    """A rule that the user has replaced with unrelated ones, which counts as a removal."""
    successors = [p for p in new if p.kind is RuleState and p.path_of(STEPS) not in matches]
    has_successor = any(may_be_one_link(part, successor) for successor in successors)
    if part.kind is RuleState and part.is_outside(used) and not has_successor:
        yield from _lost_link(part, new, matches, used)


def _lost_leaves(part: Part, new: list[Part], matches: Matches, used: set[Path]) -> Iterator[str]:
    """Moments or averages left behind, while those of the same leaf, or one like it, restart."""
    left = _leaves_outside(part, used)
    for successor in (p for p in new if left and p.kind is part.kind):
        for leaf, shape in _leaves_outside(successor, matches).items():
            if leaf in left or shape in left.values():
                was = left.get(leaf, shape)
                is_resized = was != shape and len(was) == len(shape) and not successor.resizes
                yield (
                    f"{show(successor.place.path)} starts afresh for {show(leaf)}, since what "
                    f"{show(part.place.path)} held does not fit it. "
                    + ("If the leaf only grew or shrank, pass resize=True. " if is_resized else "")
                    + "State is kept for the same link, with the same options and parameter names."
                )


def _restarted(part: Part, new: list[Part], matches: Matches, used: set[Path]) -> Iterator[str]:
    """A count left behind, while that of a link of the same kind is back at 0."""
    key = STEPS if STEPS in part.arrays else next(iter(part.arrays), None)
    if key is None or part.path_of(key) in used:
        return
    for successor in new:
        if (
            may_be_one_link(part, successor)
            and key in successor.arrays
            and successor.path_of(key) not in matches
        ):
            yield (
                f"{show(successor.place.path)} starts from step 0, and does not go on from "
                f"{show(part.place.path)}. If they are one link, give it the same name on both "
                "sides, as in chain(name=...). To move only the schedules, use optx.set_step."
            )


def _lost_history(part: Part, new: list[Part], matches: Matches, used: set[Path]) -> Iterator[str]:
    """The recent values of `skip_spikes`, left behind while a new one starts with none."""
    key = ("history", "values")
    if key in part.arrays and part.path_of(key) not in used:
        for successor in (p for p in new if p.kind is part.kind and p.path_of(key) not in matches):
            yield (
                f"{show(successor.place.path)} starts with no history, so it lets spikes pass "
                "until it has some. To keep the history, keep its window= and watch=."
            )


def _lost_link(part: Part, new: list[Part], matches: Matches, used: set[Path]) -> Iterator[str]:
    """A rule or an average of which nothing remains. A removed wrapper does not count."""
    keys = [key for keys in part.memory().values() for key in keys]
    if not keys and PIN in part.arrays:
        keys = [STEPS]
    if part.kind in (RuleState, EmaState) and keys and part.is_outside(used, keys):
        yield Note(
            f"Nothing in the new state takes what {show(part.place.path)} held, so the run will "
            "not go on as it was. To keep it, keep that link, with its name and its options."
        )


def _lost_slots(part: Part, new: list[Part], matches: Matches, used: set[Path]) -> Iterator[str]:
    """A moment left behind, while the link goes on with the others of the same leaf."""
    for leaf, keys in part.memory().items():
        if ("velocity", *leaf) in part.arrays:  # lookahead's momentum, which `memory` leaves out
            keys = [*keys, ("velocity", *leaf)]
        left = [key for key in keys if part.path_of(key) not in used]
        if 0 < len(left) < len(keys):
            yield (
                f"Nothing in the new state takes {show(part.path_of(left[0]))}, so the steps will "
                "change. Keep the link's options, or give it a new name if it is another rule."
            )


def _lost_array(part: Part, new: list[Part], matches: Matches, used: set[Path]) -> Iterator[str]:
    """A foreign array left behind, while one in the same kind of container starts afresh.

    A loose array that is left behind is no problem by itself, since the old tree may be a whole
    checkpoint, with the parameters in it.
    """
    if all(part.path_of(key) in used for key in part.arrays):
        return
    for successor in (p for p in new if p.kind == part.kind):
        for path in map(successor.path_of, successor.arrays):
            if path not in matches:
                yield (
                    f"{show(path)} starts afresh, since no array of the old state is known to be "
                    "it. Give its link the same name on both sides, with named_chain. If a leaf "
                    "grew or shrank, pass resize=True."
                )


def _lost_beside_links(old: list[Part], used: set[Path]) -> Iterator[str]:
    """Loose arrays left behind inside an old chain, where they must be a foreign link's state."""
    chains = {p.place.path[:-1] for p in old if p.is_optx_record and p.kind is not InjectState}
    for part in old:
        path = part.place.path
        if part.kind is None and path not in used and np.ndim(part.arrays[()].value):
            for chain in (x for x in chains if path[: len(x)] == x and len(path) > len(x) + 1):
                yield Note(
                    f"Nothing in the new state takes what {show(path[: len(chain) + 1])} held. To "
                    "keep it, keep that link, under the same name."
                )


def _lost_optax(part: Part, new: list[Part], matches: Matches, used: set[Path]) -> Iterator[str]:
    """Optax's moments left behind, or its schedule's count while one of optx's rules restarts."""
    if part.kind is None or not part.is_outside(used):
        return
    restarts = any(p.path_of(STEPS) not in matches for p in new if AGE in p.arrays)
    has_moments = any(np.ndim(x.value) for x in part.arrays.values())
    averages = (p for p in new if part.kind == "ema" and p.kind is EmaState)
    has_successor = any(p.path_of(STEPS) not in matches for p in averages)
    if has_moments or (part.kind == "schedule" and restarts):
        message = (
            f"Nothing in the new state takes Optax's {part.kind} state at "
            f"{show(part.place.path)}, so the run will not go on as it was. Build the same "
            "optimizer, and keep the links that have no counterpart, such as optax.ema."
        )
        yield Note(message) if has_moments and not has_successor else message
