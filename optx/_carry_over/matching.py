"""Finds, for each array of a new state, the array of an old state that it continues.

`match` works in four stages:

1. Pair the arrays that have the same address. It tries full paths first, and then looser and
   looser addresses, so that a link is still found after it has been wrapped or grouped.
2. Translate what remains of Optax's states, with `from_optax`.
3. Undo the matches that would do harm by themselves, such as one of Adam's two moments.
4. Hand over the counts and pinned rates that have moved between a wrapper and its rules.
"""

import collections
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np

from optx._carry_over.from_optax import from_optax
from optx._carry_over.parts import (
    AGE,
    PIN,
    RATE,
    STEPS,
    Matches,
    Part,
    Source,
    common_source,
    concrete,
    used_paths,
    without_box_key,
)
from optx._core.rule.state import RuleState
from optx._trees.leaves import Path, show
from optx._wrappers.ema import EmaState
from optx._wrappers.inject import InjectState
from optx._wrappers.spikes import SpikeState

_PHASE, _WEIGHT = ("phase",), ("weight",)
_INJECTED_RATE = ("hyperparams", "learning_rate")
# If a link finds no match for one of these scalars, it takes that of the link its leaves came from.
_SETTINGS = (STEPS, RATE, PIN, _PHASE, ("mass",))

# Gives a part's address for one round of matching, or None to keep it out of that round.
_Address = Callable[[Part], Path | None]


def match(old: list[Part], new: list[Part]) -> tuple[Matches, list[str]]:
    """Returns the matches, and a message for each problem that came up in making them."""
    matches = _by_address(old, new)
    used = used_paths(matches)
    foreign = [part for part in old if isinstance(part.kind, str) and part.is_outside(used)]
    translated, problems = from_optax(foreign, new, matches)
    matches |= translated
    for part in new:
        if part.memory():
            _drop_incomplete_leaves(part, matches)
            _take_history(part, matches)
        if part.kind == "factored":
            problems += _drop_turned_factors(part, matches)
        elif part.kind is EmaState:
            _drop_history_of_new_average(part, matches)
        elif part.is_window():
            problems += _drop_unlike_window(part, old, matches)
    problems += _hand_over(old, new, matches)
    return matches, problems


def _wrapped_at(small: list[Part], large: list[Part]) -> Path | None:
    """The path at which `large` holds all of `small`, if it only adds wrappers around it."""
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
    """The path of `part` relative to `root`, or `None` if it is not under `root`."""
    path = part.place.path
    return path[len(root) :] if path[: len(root)] == root else None


def _ending(view: str, length: int, is_new: bool, part: Part) -> Path | None:
    """The last `length` keys of a part's path, in one of the forms that `Place` keeps."""
    path: Path = getattr(part.place, view)
    # The path of a foreign array runs on past its link's name, which must not be cut off.
    return None if is_new and not part.is_optx_record and len(path) > length else path[-length:]


def _rounds(old: list[Part], new: list[Part]) -> Iterator[tuple[_Address, _Address]]:
    """For each round, from the strictest to the loosest: how to address old parts and new ones."""

    def injection(part: Part) -> Path | None:
        return () if part.kind is InjectState else None

    # First see whether the whole chain was only wrapped or unwrapped. If we went by name, a new
    # wrapper would take the state of an old one of the same kind, which is now inside it.
    if root := _wrapped_at(old, new):
        yield partial(_below, ()), partial(_below, root)
    elif root := _wrapped_at(new, old):
        yield partial(_below, root), partial(_below, ())
    # Ever shorter endings find a state inside a whole checkpoint, or inside a named chain.
    depth = max((len(part.place.path) for part in (*old, *new)), default=0) + 1
    for length in range(depth, 0, -1):
        for view in ("path", "unwrapped", "ungrouped"):
            yield partial(_ending, view, length, False), partial(_ending, view, length, True)
    # Outside a chain, `inject_hyperparams` may be saved under any key, so ignore its name.
    yield injection, injection


def _by_address(old: list[Part], new: list[Part]) -> Matches:
    """Matches the arrays whose addresses agree in some round.

    An old array may fill several new ones in one round, as when a rule is split into groups. After
    that it is used up, so that a looser round cannot give it to an unrelated link.
    """
    matches: Matches = {}
    for old_address, new_address in _rounds(old, new):
        used, index = used_paths(matches), collections.defaultdict(list)
        for part in old:
            history = {k: x for k, x in part.arrays.items() if k in _SETTINGS or _is_history(k)}
            for key, where in _addresses(part, old_address(part)):
                if part.path_of(key) not in used:
                    index[where].append(part.arrays[key]._replace(history=history))
        for part in new:
            for key, where in _addresses(part, new_address(part)):
                found = None if part.path_of(key) in matches else common_source(index[where])
                if found and part.accepts(key, found):
                    matches[part.path_of(key)] = found
        if len(matches) == sum(len(part.arrays) for part in new):
            break
    return matches


def _addresses(part: Part, address: Path | None) -> Iterator[tuple[Path, tuple[bool, Path]]]:
    """Each key of `part`, with its array's address. Foreign named tuples match only each other."""
    if address is not None:
        for key in part.arrays:
            yield key, (isinstance(part.kind, str), without_box_key((*address, *key)))


# Undoing matches that would do harm by themselves


def _is_history(key: Path) -> bool:
    """Whether a rule's scalar describes its slots, and means nothing without them."""
    return key == AGE or key[:1] == ("scalars",)


def _unmatch(part: Part, keys: Iterable[Path], matches: Matches) -> None:
    """Makes the arrays at `keys` start afresh."""
    for key in keys:
        matches.pop(part.path_of(key), None)


def _drop_incomplete_leaves(rule: Part, matches: Matches) -> None:
    """Keeps all of a leaf's slots or none.

    An old first moment divided by a fresh second moment would make a huge step.
    """
    for keys in rule.slots().values():
        if not all(rule.path_of(key) in matches for key in keys.values()):
            _unmatch(rule, keys.values(), matches)


def _take_history(rule: Part, matches: Matches) -> None:
    """Takes a rule's age, or an average's mass, from wherever its leaves came from."""
    slots = _matched_sources([rule], [k for keys in rule.memory().values() for k in keys], matches)
    for key in rule.arrays:
        path = rule.path_of(key)
        if not _is_history(key) and (key not in _SETTINGS or path in matches):
            continue
        offered = [slot.history[key] for slot in slots if key in slot.history]
        if (source := common_source(offered)) and rule.accepts(key, source):
            matches[path] = source
        elif not slots:
            matches.pop(path, None)


def _drop_history_of_new_average(average: Part, matches: Matches) -> None:
    """Starts an `ema` wholly afresh if none of its averages was matched.

    With the old count and mass, it would treat its initial copy of the weights as a long average.
    """
    keys = [key for keys in average.memory().values() for key in keys]
    if keys and average.is_outside(matches, keys):
        _unmatch(average, average.arrays, matches)


def _drop_turned_factors(part: Part, matches: Matches) -> Iterator[str]:
    """Drops the factors of Optax's adafactor if a resize may have swapped their roles.

    Its `v_row` runs along a leaf's shorter axis, and after a resize that may be the other axis.
    """
    for leaf in (key[1:] for key in part.arrays if key[0] == "v_row"):
        keys = [(field, *leaf) for field in ("v_row", "v_col")]
        new = [np.shape(part.arrays[key].value) for key in keys]
        was = [np.shape(source.value) for source in _matched_sources([part], keys, matches)]
        is_alike = len(was) == 2 and was[0] == new[0] and was[0] != was[1] and new[0] != new[1]
        if was and was != new and not is_alike:
            _unmatch(part, keys, matches)
            yield (
                f"Optax's adafactor starts afresh for {show(leaf)}, whose rows and columns may "
                "have changed places in the resize."
            )


def _drop_unlike_window(window: Part, old: list[Part], matches: Matches) -> Iterator[str]:
    """Starts `accumulate`'s window afresh if only one of the two states weights its calls.

    One then holds a sum and the other a weighted mean, so neither can continue the other.
    """
    phase = matches.get(window.path_of(_PHASE))
    if phase is None:
        return
    donors = (p for p in old if not p.is_outside(set(phase.paths)))
    if all((_WEIGHT in donor.arrays) == (_WEIGHT in window.arrays) for donor in donors):
        return
    _unmatch(window, window.arrays.keys() - {STEPS}, matches)
    if (calls := concrete(phase.value)) is None or calls.any():
        yield (
            f"{show(window.place.path)} drops the gradients of its open window, since only one of "
            "the two states is weighted. Switch when a window has just closed."
        )


# Handing step counts and pinned rates between a wrapper and the rules inside it.
#
# A *pin* is a rate that `set_learning_rate` has put in the state, and is negative when there is
# none. `inject_hyperparams` runs the schedule and holds the pin that would otherwise be its rule's.
# So when it is added or removed, these change owners, and no match by name would find them.


def _hand_over(old: list[Part], new: list[Part], matches: Matches) -> Iterator[str]:
    """Updates `matches`, and yields a problem for each count or rate that cannot be passed on."""
    used = used_paths(matches)
    for part in reversed(new):  # from the inside out
        # These wrappers count steps only for their schedules, so the rules' count will do.
        if part.kind in (InjectState, SpikeState) or part.is_window():
            yield from _take_steps(part, _rules_inside(part, new), matches)
        if _injects_rate(part) and part.path_of(_INJECTED_RATE) not in matches:
            yield from _take_pin(part, _rules_inside(part, new), matches)
    for part in filter(_injects_rate, old):
        if part.path_of(_INJECTED_RATE) in used:
            continue
        if part.is_optx_record:
            yield from _give_back(part, _rules_inside(part, old), new, matches)
        else:
            yield from _optax_rate_problems(part, new)


def _injects_rate(part: Part) -> bool:
    return part.kind in (InjectState, "inject") and _INJECTED_RATE in part.arrays


def _rules_inside(wrapper: Part, parts: list[Part]) -> list[Part]:
    """The rules inside `wrapper` that have a learning rate, or all of them if none has one."""
    rules = [part for part in parts if part.kind is RuleState and wrapper.holds(part)]
    return [rule for rule in rules if PIN in rule.arrays] or rules


def _matched_sources(parts: list[Part], keys: list[Path], matches: Matches) -> list[Source]:
    """The sources that have been found for the arrays at `keys` in each of `parts`."""
    paths = (part.path_of(key) for part in parts for key in keys if key in part.arrays)
    return [matches[path] for path in paths if path in matches]


def _differ(a: Source, b: Source) -> bool:
    """Whether two scalars are known to differ, by more than a change of dtype would make them."""
    x, y = concrete(a.value), concrete(b.value)
    return x is not None and y is not None and not np.isclose(x.max(), y.max(), 1e-6, 0)


def _may_be_pinned(pin: Source) -> bool:
    """Whether a rate is pinned. A traced value cannot be read, so it may be."""
    rate = concrete(pin.value)
    return rate is None or bool((rate >= 0).any())


def _take_steps(wrapper: Part, rules: list[Part], matches: Matches) -> Iterator[str]:
    """Gives a new wrapper the step count of the rules inside it."""
    if STEPS not in wrapper.arrays or wrapper.path_of(STEPS) in matches:
        return
    counts = _matched_sources(rules, [STEPS], matches)
    if not counts or not wrapper.accepts(STEPS, counts[0]):
        return
    matches[wrapper.path_of(STEPS)] = common_source(counts) or counts[0]
    if wrapper.kind is InjectState and any(_differ(counts[0], count) for count in counts):
        yield (
            f"The links inside {show(wrapper.place.path)} are at different steps, but it has one "
            "count for their schedules. Choose it with optx.set_step(state, step)."
        )


def _take_pin(inject: Part, rules: list[Part], matches: Matches) -> Iterator[str]:
    """Moves the rules' pin to a new `inject_hyperparams` around them.

    A pin that stayed on a rule would override every rate that is injected from now on.
    """
    pins = _matched_sources(rules, [PIN], matches)
    if not any(map(_may_be_pinned, pins)):
        return
    own, pin = inject.arrays[_INJECTED_RATE], common_source(pins)
    if pin is None or len(pins) < len(rules) or any(_differ(own, r.arrays[RATE]) for r in rules):
        if any(concrete(pin.value) is not None for pin in pins):
            yield (
                f"A link inside {show(inject.place.path)} keeps its pinned rate, and so ignores "
                "the injected one. To release it, call optx.set_learning_rate(state, None, name)."
            )
        return
    for rule in rules:
        _unmatch(rule, [PIN], matches)
    rate, pinned = pin.value, concrete(pin.value)
    if pinned is None or (pinned < 0).any():
        rate = jnp.where(jnp.asarray(rate) < 0, jnp.asarray(own.value), jnp.asarray(rate))
    matches[inject.path_of(PIN)] = pin
    matches[inject.path_of(_INJECTED_RATE)] = pin._replace(value=rate)


def _give_back(inject: Part, rules: list[Part], new: list[Part], matches: Matches) -> Iterator[str]:
    """Moves the pin of a removed `inject_hyperparams` to the rules that were inside it."""
    rules = [rule for rule in rules if PIN in rule.arrays]
    pin, rate, own = (inject.arrays[key] for key in (PIN, _INJECTED_RATE, ("own_rate",)))
    if _may_be_pinned(pin):
        # The user's factory may derive a rule's rate from the injected one, say by halving it. The
        # pin would then be wrong for that rule, so pass it on only if every rule used it unchanged.
        rates = [rule.arrays[RATE] for rule in rules]
        if not any(_differ(used, pin) and _differ(used, own) for used in rates):
            sources = {rule.path_of(PIN) for rule in rules}
            for path in [part.path_of(PIN) for part in new if PIN in part.arrays]:
                if path in matches and sources & set(matches[path].paths):
                    matches[path] = _first_pin(matches[path], pin)
    elif _differ(rate, own):
        yield _lost_rate(inject)
    for rule in rules:
        if _differ(inject.arrays[STEPS], rule.arrays[STEPS]):
            yield (
                f"{show(inject.place.path)} counted other steps than {show(rule.place.path)}, "
                "whose own count now drives its schedules. Move them with optx.set_step."
            )


def _first_pin(inner: Source, outer: Source) -> Source:
    """The rule's own pin if it has one, and otherwise that of the wrapper around it."""
    if not _may_be_pinned(inner):
        return Source(outer.value, inner.paths + outer.paths)
    own = jnp.asarray(inner.value)
    return Source(jnp.where(own < 0, jnp.asarray(outer.value), own), inner.paths + outer.paths)


def _optax_rate_problems(inject: Part, new: list[Part]) -> Iterator[str]:
    """Reports a rate that was assigned to Optax's `inject_hyperparams`, and is now lost.

    Optax's state does not record an assignment. So we assume one if the rate has no schedule, and
    differs from every rate in the new code.
    """
    is_scheduled = any(key[:2] == ("hyperparams_states", "learning_rate") for key in inject.arrays)
    rates = [part.arrays[RATE] for part in new if part.kind is RuleState and RATE in part.arrays]
    if not is_scheduled and rates and all(_differ(inject.arrays[_INJECTED_RATE], x) for x in rates):
        yield _lost_rate(inject)


def _lost_rate(inject: Part) -> str:
    return (
        f"The learning rate of {np.max(inject.arrays[_INJECTED_RATE].value):.6g} that "
        "inject_hyperparams held gives way to the rate in the code. To go on with it, call "
        "optx.set_learning_rate on the new state."
    )
