"""Passes step counts and pinned rates between a wrapper and the rules inside it.

`inject_hyperparams` runs the schedule and holds the pin that are otherwise its rule's. So when it
comes or goes, these change hands, and no match by name would find them.
"""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from optx._core.rule.state import RuleState
from optx._inspect.parts import PIN, RATE, STEPS, Matches, Part, Source, agreed, known, taken
from optx._trees.paths import Path, show
from optx._wrappers.inject import InjectState
from optx._wrappers.spikes import SpikeState

INJECTED_RATE = ("hyperparams", "learning_rate")


def hand_over(old: list[Part], new: list[Part], matches: Matches) -> Iterator[str]:
    """Adds to `matches`, and yields a doubt for what cannot be passed on."""
    used = taken(matches)
    for part in reversed(new):  # from the inside out
        # The counts of these drive schedules and nothing else.
        if part.kind in (InjectState, SpikeState) or part.is_window():
            yield from _take_steps(part, _rules_inside(part, new), matches)
        if _injects_rate(part) and part.path_of(INJECTED_RATE) not in matches:
            yield from _take_pin(part, _rules_inside(part, new), matches)
    for part in filter(_injects_rate, old):
        if part.path_of(INJECTED_RATE) in used:
            continue
        if part.is_ours:
            yield from _give_back(part, _rules_inside(part, old), new, matches)
        else:
            yield from _optax_rate_doubts(part, new)


def _injects_rate(part: Part) -> bool:
    return part.kind in (InjectState, "inject") and INJECTED_RATE in part.arrays


def _rules_inside(wrapper: Part, parts: list[Part]) -> list[Part]:
    """Those with a learning rate, or all if none has one."""
    root = wrapper.place.path
    rules = [p for p in parts if p.kind is RuleState and p.place.path[: len(root)] == root]
    return [rule for rule in rules if PIN in rule.arrays] or rules


def _found(parts: list[Part], key: Path, matches: Matches) -> list[Source]:
    paths = (part.path_of(key) for part in parts if key in part.arrays)
    return [matches[path] for path in paths if path in matches]


def _differ(a: Source, b: Source) -> bool:
    """Whether two scalars are known to differ, by more than a change of dtype would make them."""
    x, y = known(a.value), known(b.value)
    return x is not None and y is not None and not np.isclose(x.max(), y.max(), 1e-6, 0)


def may_be_pinned(pin: Source) -> bool:
    rate = known(pin.value)
    return rate is None or bool((rate >= 0).any())


def _take_steps(wrapper: Part, rules: list[Part], matches: Matches) -> Iterator[str]:
    if STEPS not in wrapper.arrays or wrapper.path_of(STEPS) in matches:
        return
    counts = _found(rules, STEPS, matches)
    if not counts or not wrapper.accepts(STEPS, counts[0]):
        return
    matches[wrapper.path_of(STEPS)] = agreed(counts) or counts[0]
    if wrapper.kind is InjectState and any(_differ(counts[0], count) for count in counts):
        yield (
            f"The links inside {show(wrapper.place.path)} are at different steps, but it has one "
            "count for their schedules. Choose it with optx.set_step(state, step)."
        )


def _take_pin(inject: Part, rules: list[Part], matches: Matches) -> Iterator[str]:
    """A pin that stayed on the rule would override every rate that is set from now on."""
    pins = _found(rules, PIN, matches)
    if not any(map(may_be_pinned, pins)):
        return
    own, pin = inject.arrays[INJECTED_RATE], agreed(pins)
    if pin is None or len(pins) < len(rules) or any(_differ(own, r.arrays[RATE]) for r in rules):
        if any(known(pin.value) is not None for pin in pins):
            yield (
                f"A link inside {show(inject.place.path)} keeps its pinned rate, and so ignores "
                "the injected one. To release it, call optx.set_learning_rate(state, None, name)."
            )
        return
    for rule in rules:
        del matches[rule.path_of(PIN)]
    rate, pinned = pin.value, known(pin.value)
    if pinned is None or (pinned < 0).any():
        rate = jnp.where(jnp.asarray(rate) < 0, jnp.asarray(own.value), jnp.asarray(rate))
    matches[inject.path_of(PIN)] = pin
    matches[inject.path_of(INJECTED_RATE)] = pin._replace(value=rate)


def _give_back(inject: Part, rules: list[Part], new: list[Part], matches: Matches) -> Iterator[str]:
    """Leaves the pin of a removed `inject_hyperparams` to the rules that were inside it."""
    rules = [rule for rule in rules if PIN in rule.arrays]
    pin, rate, own = (inject.arrays[key] for key in (PIN, INJECTED_RATE, ("own_rate",)))
    if may_be_pinned(pin):
        # A factory may derive each rule's rate from the injected one, and then the pin is not it.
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
    """A rule's own pin overrides the one around it."""
    if not may_be_pinned(inner):
        return Source(outer.value, inner.paths + outer.paths)
    own = jnp.asarray(inner.value)
    return Source(jnp.where(own < 0, jnp.asarray(outer.value), own), inner.paths + outer.paths)


def _optax_rate_doubts(inject: Part, new: list[Part]) -> Iterator[str]:
    """Optax keeps no trace of an assignment, so compare its rate with those in the new code."""
    is_scheduled = any(key[:2] == ("hyperparams_states", "learning_rate") for key in inject.arrays)
    rates = [part.arrays[RATE] for part in new if part.kind is RuleState and RATE in part.arrays]
    if not is_scheduled and rates and all(_differ(inject.arrays[INJECTED_RATE], x) for x in rates):
        yield _lost_rate(inject)


def _lost_rate(inject: Part) -> str:
    return (
        f"The learning rate of {np.max(inject.arrays[INJECTED_RATE].value):.6g} that "
        "inject_hyperparams held gives way to the rate in the code. To go on with it, call "
        "optx.set_learning_rate on the new state."
    )
