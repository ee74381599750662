"""Compares the next step of a torch optimizer with that of the new chain, as far as states show it.

torch saves every setting of each parameter group. A fresh optx state shows much less: the names of
its links, each rule's rate at step 0, and the numbers in `inject_hyperparams`. It does not show
whether a rate is a schedule. So a difference that the states show is an error, and one that a
schedule or another link may explain is a `Note`, which says what to check.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from optx._carry_over.parts import PIN, RATE, STEPS, Part, is_rule_name
from optx._carry_over.problems import Note
from optx._core.rule.state import RuleState
from optx._trees.leaves import show
from optx._wrappers.inject import InjectState

Group = Mapping[str, Any]  # one of the `param_groups`

# A group may hold these with any value. Every other key is refused, unless it is in `_HARMLESS_AT`.
_UNDERSTOOD = {
    # The arguments that our rules have too.
    *("lr", "betas", "eps", "momentum", "nesterov", "alpha", "rho", "amsgrad", "centered"),
    *("weight_decay", "decoupled_weight_decay", "initial_accumulator_value", "maximize"),
    # How torch computes the step.
    *("foreach", "fused", "capturable", "differentiable"),
    # What schedulers keep. Their result is already in `lr`.
    *("initial_lr", "max_lr", "min_lr", "swa_lr", "lr_scale"),
    # The group's members, labels and step count.
    *("params", "param_names", "name", "group_name", "step"),
}
# The options that our rules lack, each with the value at which it changes nothing.
_HARMLESS_AT = {"dampening": 0, "lr_decay": 0, "bias_correction": True, "correct_bias": True}
_CYCLE = "The scheduler cycles the momentum. Give momentum or b1 a schedule that does the same."
_REMEDIES = {
    "dampening": "The same step is chain(scale(1 - dampening), sgd(...)).",
    "lr_decay": "The same rate is the schedule lambda step: lr / (1 + step * lr_decay).",
    "momentum_decay": "torch's NAdam raises b1 during the run, whereas nadam keeps it constant.",
    "base_momentum": _CYCLE,
    "max_momentum": _CYCLE,
}
_DECAY_AFTER_THE_MOMENTS = ("adamw", "nadamw")


def compare_settings(
    groups: list[Group], takers: Mapping[int, list[Part]], new: list[Part], step: int | None
) -> Iterator[str]:
    """Yields a problem for each way in which the next step would differ from torch's.

    Args:
        groups: torch's parameter groups.
        takers: For each group that trains, by its index, the rules that took its moments.
        new: The parts of the new state.
        step: torch's step count, if it kept one.
    """
    rated = [part for part in new if part.kind is RuleState and PIN in part.arrays]
    is_placed = any(rule.number(STEPS) for rule in rated)  # by the user, with `set_step`
    for index, rules in takers.items():
        group = groups[index]
        yield from _unknown_options(group)
        if group.get("maximize"):
            yield Note("torch's run has maximize=True. Check that the new one climbs too.")
        if step is None and "initial_lr" in group and not is_placed:
            yield (
                "torch's run has a scheduler, but its optimizer kept no step count, so schedules "
                "would start again. Pass optx.set_step(tx.init(params), n) as the new state, where "
                "n is the number of calls of optimizer.step() so far. Write the schedule in such "
                "steps too, even if the scheduler counted epochs."
            )
            continue
        # A rule with no moments does not show its leaves. So if no rule with a rate took this
        # group's moments, it is enough that one of the others agrees with it.
        choices = [[rule] for rule in rules if PIN in rule.arrays]
        others = [rule for rule in rated if not (rules and rule.slots())]
        for candidates in choices or filter(None, [others]):
            found = [list(_differences(group, rule, new, step)) for rule in candidates]
            yield from min(found, key=_severity)


def _severity(problems: list[str]) -> tuple[int, int]:
    """The number of errors, and then the number of all problems."""
    return sum(not isinstance(problem, Note) for problem in problems), len(problems)


def _unknown_options(group: Group) -> Iterator[str]:
    for key, value in group.items():
        is_idle = key == "dampening" and not group.get("momentum")
        if key in _UNDERSTOOD or is_idle or (key in _HARMLESS_AT and value == _HARMLESS_AT[key]):
            continue
        remedy = _REMEDIES.get(key, "If it is only a label, delete it from the param_groups.")
        yield f"torch's option {key}={value!r} has no counterpart in optx's rule. {remedy}"


def _differences(group: Group, rule: Part, new: list[Part], step: int | None) -> Iterator[str]:
    yield from _other_rule(group, rule)
    yield from _other_decay(group, rule, new)
    yield from _other_rate(group, rule, new, step)
    yield from _other_injected_values(group, rule, new)


def _other_rule(group: Group, rule: Part) -> Iterator[str]:
    """A rule that is not torch's, although its slots fit. The options tell which torch's is."""
    if "dampening" in group:
        theirs, ours = "SGD", ["sgd", "momentum"]
        if rule.slots() and not group.get("momentum"):
            yield f"{show(rule.place.path)} keeps moments, but torch's SGD has none. Build sgd(lr)."
    elif "momentum_decay" in group:
        theirs, ours = "NAdam", ["nadam", "nadamw"]
    elif "amsgrad" in group:
        theirs, ours = "Adam", ["adam", "adamw"]
    elif "decoupled_weight_decay" in group:
        theirs, ours = "RAdam", ["radam"]
    else:
        return
    # A rule with no moments only supplies the rate, as after `scale_by_adam`.
    if rule.slots() and is_rule_name(rule.name) and rule.name not in ours:
        yield f"{show(rule.place.path)} steps otherwise than torch's {theirs}. Build {ours[0]}."


def _other_decay(group: Group, rule: Part, new: list[Part]) -> Iterator[str]:
    """A weight decay that the new chain lacks, or applies on the other side of the moments."""
    decay, is_decoupled = group.get("weight_decay"), group.get("decoupled_weight_decay")
    if not decay or rule.name == "adadelta" or any(map(_is_unknown, new)):
        return
    has_link = any(part.name == "add_decayed_weights" for part in new)
    if rule.name in _DECAY_AFTER_THE_MOMENTS:
        # Older versions of torch do not say whether the decay is decoupled.
        agrees = has_link or is_decoupled is not False
    else:
        # A link cannot come between a rule's moments and its own rate.
        agrees = has_link and not (is_decoupled and rule.slots())
    if agrees:
        return
    if is_decoupled:
        remedy = "Build adamw with that weight_decay."
    else:
        remedy = "Put add_decayed_weights before a rule with no decay of its own."
    yield (
        f"torch's run has {'a decoupled ' if is_decoupled else ''}weight_decay={decay}, which "
        f"{show(rule.place.path)} would not apply as torch does. {remedy}"
    )


def _other_rate(group: Group, rule: Part, new: list[Part], step: int | None) -> Iterator[str]:
    """A learning rate that differs from the one that torch would use next."""
    theirs, (ours, is_pinned) = float(group["lr"]), _rate(rule, new)
    if ours is None or _is_close(ours, theirs):
        return
    where, placed_at = show(rule.place.path), rule.number(STEPS)
    step = int(placed_at or 0) if step is None else step
    # `ours` may be the start of a schedule, if there is some sign of one. No scheduler starts above
    # its peak, and `ReduceLROnPlateau`, which no schedule can follow, records no `initial_lr`.
    peak = max(float(group.get(key, 0)) for key in ("initial_lr", "max_lr"))
    is_scheduled = ours <= peak or _is_close(ours, peak) or bool(placed_at)
    if (is_scheduled and step and not is_pinned) or any(map(_may_rescale, new)):
        yield Note(
            f"torch's next step has the rate {theirs:.6g}, and {where} starts at {ours:.6g}. The "
            f"state does not show its schedule or scale, so check that they give torch's rate at "
            f"step {step}, counted in calls of optimizer.step()."
        )
    else:
        yield (
            f"torch's next step has the rate {theirs:.6g}, but {where} has {ours:.6g}. If the rate "
            "was cut, as by ReduceLROnPlateau, write torch's in the code, or pass "
            f"optx.set_learning_rate(tx.init(params), {theirs:.6g}) as the new state. If your "
            f"schedule gives it at step {step or 'n'}, where torch is, pass "
            f"optx.set_step(tx.init(params), {step or 'n'})."
        )


def _rate(rule: Part, new: list[Part]) -> tuple[float | None, bool]:
    """The rule's rate, if it can be read, and whether it is pinned."""
    rate, pin = rule.number(RATE), rule.number(PIN)
    if pin is not None and pin >= 0:
        return pin, True
    for inject in _injections_around(rule, new):
        # A rate that was assigned to the wrapper reaches the rule's record only in the next step.
        own, assigned = inject.number(("own_rate",)), inject.number(("hyperparams", *RATE))
        if rate is not None and assigned is not None and assigned != own:
            return assigned * (rate / own if own else 1), (inject.number(PIN) or 0) > 0
    return rate, False


def _other_injected_values(group: Group, rule: Part, new: list[Part]) -> Iterator[str]:
    """A decay of the moments that differs. Only `inject_hyperparams` puts those in the state."""
    values = dict(zip(("b1", "b2"), group.get("betas", ())))
    values |= {key: group[key] for key in ("momentum", "rho") if key in group}
    for inject in _injections_around(rule, new):
        for name, theirs in values.items():
            ours = inject.number(("hyperparams", name))
            if ours is not None and not _is_close(1 - ours, 1 - float(theirs)):
                yield (
                    f"The injected {name} is {ours:.6g}, but torch's "
                    f"run has {float(theirs):.6g}. Write torch's value in the code."
                )


def _injections_around(rule: Part, new: list[Part]) -> list[Part]:
    return [part for part in new if part.kind is InjectState and part.holds(rule)]


def _is_unknown(part: Part) -> bool:
    """Whether the state does not say what this link does: it is foreign, or the user named it."""
    return not part.is_optx_record or (part.kind is RuleState and not is_rule_name(part.name))


def _may_rescale(part: Part) -> bool:
    """Whether it may multiply the step by a number that is not in the state."""
    if part.kind is not RuleState:
        return part.kind == "schedule"
    has_no_state = PIN not in part.arrays and not part.slots()
    return has_no_state and (part.name in ("scale", "scale_by_schedule") or _is_unknown(part))


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-3)
