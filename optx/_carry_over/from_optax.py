"""Translates an Optax state, which is laid out differently, into values for an optx state.

In this module, `ours` is a part of the new state, and `theirs` is one of Optax's old parts. Each of
theirs proposes values for the arrays of ours that it could fill. A proposal is accepted only if it
is clearly the best, both for the new array and for the old one. We never guess between equals.

Step counts are found separately. An optx rule has exactly one, whereas Optax's chain has one for
each schedule, or none at all.
"""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from optx._arrays.arithmetic import square
from optx._arrays.dtypes import widen
from optx._carry_over.parts import Part, Source, common_source, is_rule_name
from optx._config.arguments import is_traced
from optx._core.rule.state import RuleState
from optx._rules.clipping import ClipState
from optx._trees.leaves import Path, show
from optx._wrappers.guards import GuardState
from optx._wrappers.inject import InjectState
from optx._wrappers.lookahead import LookaheadState
from optx._wrappers.plateau import PlateauState

T = TypeVar("T")

_ADAMS = "adam adamw nadam nadamw scale_by_adam radam lamb adamax adabelief muon"

# Each row has a kind of Optax part, the optx rules that can continue it, and Optax's field for each
# of their slots.
_SLOTS = [
    ("adam", _ADAMS, {"mu": "mu", "nu": "nu"}),
    ("adam", "rmsprop", {"mu": "mu", "variance": "nu"}),
    ("centered", "rmsprop", {"mu": "mu", "variance": "nu"}),
    ("rms", "rmsprop schedule_free_adamw", {"nu": "nu"}),
    ("trace", "sgd trace", {"trace": "trace"}),
    ("trace", "momentum lars rmsprop", {"velocity": "trace"}),
    ("lion", "lion", {"mu": "mu"}),
    ("muon", "muon", {"mu": "mu"}),
    ("adagrad", "adagrad", {"nu": "sum_of_squares"}),
    ("adadelta", "adadelta", {"nu": "e_g", "nu_update": "e_x"}),
    ("factored", "adafactor", {"nu": "v"}),
    ("factored", "adafactor", {"nu_row": "v_row", "nu_column": "v_col"}),
    ("ema", "adafactor", {"mu": "ema"}),
    ("ademamix", "ademamix", {"mu": "m1", "mu_slow": "m2", "nu": "nu"}),
    ("schedule_free", "schedule_free_adamw", {"z": "z"}),
    ("zero_nans", "zero_nans", {"found_nan": "found_nan"}),
    (
        "prodigy",
        "prodigy",
        {"mu": "exp_avg", "nu": "exp_avg_sq", "grad_sum": "grad_sum", "start": "params0"},
    ),
]
# Optax's field for each of a rule's scalars that must move together with its slots.
_HISTORY = {
    ("age",): "count",
    ("scalars", "estim_lr"): "estim_lr",
    ("scalars", "numerator"): "numerator_weighted",
    ("scalars", "peak_rate"): "max_lr",
    ("scalars", "weight_sum"): "weight_sum",
    ("scalars", "interpolation"): "b1",
}
_MEAN_OR_SUM = (
    "MultiSteps was saved within a window, and its state does not say whether it holds a mean "
    "or a sum. It is read as a mean, which is its default. With use_grad_mean=False, resume "
    "from a state whose mini_step is 0 or 1."
)


class _Proposal(NamedTuple):
    """An offer to fill the array at `key` in `ours` with `source`, which comes from `theirs`."""

    ours: Part
    key: Path
    theirs: Part
    source: Source
    score: tuple[int, ...]  # among rival proposals, the highest wins


def from_optax(
    old: list[Part], new: list[Part], filled: Mapping[Path, Source]
) -> tuple[dict[Path, Source], list[str]]:
    """Returns sources for the paths in `new` that are not yet `filled`, and any problems."""
    proposals = [
        proposal
        for ours in new
        for theirs in old
        for proposal in _proposals(ours, theirs, old)
        if ours.path_of(proposal.key) not in filled
    ]
    found, contested = _unrivalled(proposals)
    problems = [_MEAN_OR_SUM] if any(_is_within_window(p.theirs) for p in proposals) else []
    for ours in filter(has_clock, new):
        donors = [p.theirs for p in proposals if p.ours is ours and ours.path_of(p.key) in found]
        path, counts = ours.path_of(("steps",)), _counts(ours, donors, old)
        if counts and path not in filled:
            if count := common_source(counts):
                found[path] = count
            else:
                contested.append(path)
    if contested:
        problems.append(
            f"Several of Optax's arrays could stand for {show(contested[0])}, which starts afresh. "
            "To tell the links apart, give them the same names on both sides, with named_chain."
        )
    return found, problems


def _proposals(ours: Part, theirs: Part, old: list[Part]) -> Iterator[_Proposal]:
    is_rule = ours.kind is RuleState
    offers = _slots(ours, theirs) if is_rule else _fields(ours, theirs).items()
    sources = {key: x for key, x in offers if key in ours.arrays and ours.accepts(key, x)}
    # An Optax link in the new chain takes the whole of an old one, or nothing.
    if not ours.is_optx_record and not sources.keys() == ours.arrays.keys() == theirs.arrays.keys():
        return
    # Prefer the part that fills more of a wrapper, then the one that shares more names with ours,
    # and then the one that runs on the same calls.
    score = (
        0 if is_rule else len(sources),
        len(ours.place.names & theirs.place.names),
        _pauses(ours, old) == theirs.place.pauses,
    )
    yield from (_Proposal(ours, key, theirs, source, score) for key, source in sources.items())


def _pauses(ours: Part, old: list[Part]) -> tuple[str, ...]:
    """The kinds of wrapper around `ours` that hold steps back, if the old state had them too."""
    known = {pause for part in old for pause in part.place.pauses}
    return tuple(pause for pause in ours.place.pauses if pause in known)


def _unrivalled(proposals: list[_Proposal]) -> tuple[dict[Path, Source], list[Path]]:
    """The source of each path whose best proposal is clear, and the paths where it is not."""
    by_target, by_source = collections.defaultdict(list), collections.defaultdict(list)
    for proposal in proposals:
        by_target[proposal.ours.path_of(proposal.key)].append(proposal)
        by_source[proposal.source.paths].append(proposal)
    found, contested = {}, []
    for path, rivals in by_target.items():
        best = _best(rivals, lambda p: p.score)
        source = common_source(p.source for p in best)
        claims = _best(by_source[best[0].source.paths], lambda p: p.score)
        # Equal scalars are interchangeable, so it does not matter which part gets which.
        is_shared = len(best) > 1 or best[0].key == ("count",)
        if source and (is_shared or all(claim.ours is best[0].ours for claim in claims)):
            found[path] = source
        elif any(claim.ours is best[0].ours for claim in claims):
            contested.append(path)
    return found, contested


def _best(items: list[T], score: Callable[[T], int | tuple[int, ...]]) -> list[T]:
    """All the items that share the highest score."""
    highest = max(map(score, items), default=None)
    return [item for item in items if score(item) == highest]


# Rules


def _slots(ours: Part, theirs: Part) -> Iterator[tuple[Path, Source]]:
    """Offers a rule's slots. For each leaf, that is all the slots in a row of `_SLOTS`, or none."""
    history = {k: theirs.arrays[f,] for k, f in _HISTORY.items() if (f,) in theirs.arrays}
    for kind, rules, fields in _SLOTS:
        if kind != theirs.kind or not _may_be(ours, theirs, rules.split(), fields):
            continue
        for leaf, keys in ours.slots().items():
            arrays = {slot: theirs.arrays.get((field, *leaf)) for slot, field in fields.items()}
            given = {slot: x for slot, x in arrays.items() if x is not None and slot in keys}
            if len(given) == len(fields):
                for slot, source in given.items():
                    value = _converted(slot, given, np.shape(ours.arrays[keys[slot]].value))
                    yield keys[slot], Source(value, source.paths, history)


def _may_be(ours: Part, theirs: Part, rules: list[str], fields: Mapping[str, str]) -> bool:
    """Whether `ours` may be one of `rules`. A link that the user has named could be any rule."""
    # A name that is also on Optax's side is the user's own.
    rule = None if ours.place.path[-1] in theirs.place.names else ours.name
    # A trace at the end of Optax's chain comes after the learning rate, so it holds a velocity.
    # Anywhere else it holds a sum of gradients, as `sgd` does.
    if "velocity" in fields and not theirs.place.ends_chain:
        return False
    if rule == "sgd" and theirs.place.ends_chain:
        return False
    return rule in rules or rule is None or not is_rule_name(rule)


def _converted(slot: str, given: Mapping[str, Source], shape: tuple[int, ...]) -> ArrayLike:
    """Optax's array for `slot`, in the form that optx keeps."""
    value = given[slot].value
    if slot == "variance":  # Optax keeps the mean square
        return jnp.maximum(_wide(value).real - square(_wide(given["mu"].value)), 0)
    if slot in ("nu_row", "nu_column"):  # Optax drops the axis that it averages over
        without = [(*shape[:i], *shape[i + 1 :]) for i, size in enumerate(shape) if size == 1]
        if isinstance(value, Array | np.ndarray) and value.shape in without:
            value = value.reshape(shape)
    return value.real if slot.startswith("nu") and np.iscomplexobj(value) else value


def _wide(x: ArrayLike) -> Array:
    return widen(jnp.asarray(x))


# Wrappers, and Optax's own links


def _fields(ours: Part, theirs: Part) -> dict[Path, Source]:
    """Offers values for the fields of a wrapper, or of an Optax link that is in both chains."""

    def read(field: str, convert: Callable[[ArrayLike], ArrayLike] = lambda x: x) -> Source:
        source = theirs.arrays[field,]
        return source._replace(value=convert(source.value))

    if ours.kind == theirs.kind:
        return theirs.arrays
    if theirs.kind == "inject" and ours.kind is InjectState:
        # Optax keeps a hyperparameter that was written as an integer, such as `eps=0`, as one.
        return theirs.arrays | {
            key: x._replace(value=jnp.asarray(x.value, jnp.result_type(ours.arrays[key].value)))
            for key, x in theirs.arrays.items()
            if key in ours.arrays and jnp.result_type(x.value).kind == "i"
        }
    if theirs.kind == "if_finite" and ours.kind is GuardState:
        return {
            ("skipped",): read("last_finite", jnp.logical_not),
            ("total_skipped",): read("total_notfinite"),
            ("consecutive_skipped",): read("notfinite_count"),
        }
    if theirs.kind == "multi_steps" and ours.is_window():
        # Optax keeps the mean of the window's gradients so far, and optx keeps their sum.
        calls = read("mini_step")
        return {("phase",): calls, ("steps",): read("gradient_step")} | {
            ("total", *leaf): mean._replace(value=_wide(mean.value) * jnp.ravel(calls.value)[0])
            for (field, *leaf), mean in theirs.arrays.items()
            if field == "acc_grads" and ("total", *leaf) in ours.arrays
        }
    if theirs.kind == "plateau" and ours.kind is PlateauState:
        return {
            ("scale",): read("scale"),
            ("best",): read("best_value"),
            ("bad_windows",): read("plateau_count"),
            ("cooldown",): read("cooldown_count"),
            ("phase",): read("count"),
            ("value_sum",): read("avg_value", lambda mean: _wide(mean) * read("count").value),
        }
    if theirs.kind == "lookahead" and ours.kind is LookaheadState:
        return {("steps",): read("steps_since_sync"), ("phase",): read("steps_since_sync")}
    return {}


def _is_within_window(theirs: Part) -> bool:
    """Whether it is a `MultiSteps` that may hold two calls or more, whose mean is not their sum."""
    calls = theirs.arrays["mini_step",].value if theirs.kind == "multi_steps" else 0
    return is_traced(calls) or np.max(calls) >= 2


# Step counts


def has_clock(ours: Part) -> bool:
    """Whether the part's `steps` only drive schedules, so that any link's count can fill them.

    An average is different, since its count also says how much history it holds.
    """
    return ours.kind in (RuleState, ClipState, InjectState)


def _counts(ours: Part, donors: list[Part], old: list[Part]) -> list[Source]:
    """Optax's counts that advanced on the same calls as `ours`, and are the nearest to it.

    `donors` are the old parts that gave `ours` its other arrays.
    """
    pauses = donors[0].place.pauses if donors else _pauses(ours, old)
    parts = [part for part in old if part.place.pauses == pauses and _clocks(part)]
    parts = _best(parts, lambda part: len(part.place.names & ours.place.names))
    # Prefer a schedule's count to a rule's, which a trainer may have reset or kept separately.
    parts = _best(parts, lambda part: part.kind in ("schedule", "inject"))
    counts = [count for part in parts for count in _clocks(part)]
    windows = (p for p in old if p.kind == "multi_steps" and (*p.place.pauses, "window") == pauses)
    return counts or [part.arrays["gradient_step",] for part in windows]


def _clocks(theirs: Part) -> list[Source]:
    """The step counts in one of Optax's parts that could drive a schedule."""
    counts = {key: x for key, x in theirs.arrays.items() if key[-1:] == ("count",)}
    if theirs.kind == "inject":
        # Each injected schedule has a count of its own, which usually equals the wrapper's.
        own = counts["count",]
        scheduled = (x for key, x in counts.items() if key[0] == "hyperparams_states")
        return [common_source([x, own]) or x for x in scheduled] or [own]
    is_known = theirs.kind == "schedule" or any(theirs.kind == kind for kind, *_ in _SLOTS)
    return [counts["count",]] if is_known and ("count",) in counts else []
