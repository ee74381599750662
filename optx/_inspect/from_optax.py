"""Finds the values for a state in the parts of an Optax state, which is laid out differently.

Each of Optax's parts proposes values for the arrays of ours that it could stand for. A proposal
holds only if nothing rivals it on either side. Step counts are not tied to one part: a rule of ours
has one count, where Optax's chain has one for each schedule, or none.
"""

import collections
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from optx._arrays.arithmetic import square
from optx._arrays.dtypes import widen
from optx._config.arguments import is_traced
from optx._core.rule.rule import subclasses
from optx._core.rule.state import RuleState
from optx._inspect.parts import Part, Source, agreed
from optx._rules.base import Rule
from optx._rules.clipping import ClipState
from optx._trees.paths import Path, show
from optx._wrappers.guards import GuardState
from optx._wrappers.inject import InjectState
from optx._wrappers.lookahead import LookaheadState
from optx._wrappers.plateau import PlateauState

T = TypeVar("T")

_ADAMS = "adam adamw nadam nadamw scale_by_adam radam lamb adamax adabelief muon"

# A kind of Optax part, the rules that take their slots from it, and the field for each slot.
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
# The field for each scalar that goes with the slots.
_HISTORY = {
    ("age",): "count",
    ("scalars", "estim_lr"): "estim_lr",
    ("scalars", "numerator"): "numerator_weighted",
    ("scalars", "peak_rate"): "max_lr",
    ("scalars", "weight_sum"): "weight_sum",
    ("scalars", "interpolation"): "b1",
}


class _Proposal(NamedTuple):
    ours: Part
    key: Path
    theirs: Part
    source: Source
    score: tuple[int, ...]


def from_optax(
    old: list[Part], new: list[Part], filled: Mapping[Path, Source]
) -> tuple[dict[Path, Source], list[str]]:
    """Sources for the paths in `new` that are not `filled`, and doubts for the user to hear of."""
    proposals = [
        proposal
        for ours in new
        for theirs in old
        for proposal in _proposals(ours, theirs, old)
        if ours.path_of(proposal.key) not in filled
    ]
    found, contested = _unrivalled(proposals)
    doubts = [_window_doubt(p) for p in proposals if p.theirs.kind == "multi_steps"]
    for ours in filter(has_clock, new):
        donors = [p.theirs for p in proposals if p.ours is ours and ours.path_of(p.key) in found]
        path, counts = ours.path_of(("steps",)), _counts(ours, donors, old)
        if counts and path not in filled:
            if count := agreed(counts):
                found[path] = count
            else:
                contested.append(path)
    if contested:
        doubts.append(
            f"Several of Optax's arrays could stand for {show(contested[0])}, which starts afresh. "
            "To tell the links apart, give them the same names on both sides, with named_chain."
        )
    return found, [*dict.fromkeys(filter(None, doubts))]


def _proposals(ours: Part, theirs: Part, old: list[Part]) -> Iterator[_Proposal]:
    is_rule = ours.kind is RuleState
    offers = _slots(ours, theirs) if is_rule else _fields(ours, theirs)
    sources = {key: x for key, x in offers if key in ours.arrays and ours.accepts(key, x)}
    if not ours.is_ours and not sources.keys() == ours.arrays.keys() == theirs.arrays.keys():
        return
    score = (0 if is_rule else len(sources), *_closeness(ours, theirs, old))
    yield from (_Proposal(ours, key, theirs, source, score) for key, source in sources.items())


def _closeness(ours: Part, theirs: Part, old: list[Part]) -> tuple[int, int]:
    return len(ours.place.names & theirs.place.names), _pauses(ours, old) == theirs.place.pauses


def _pauses(ours: Part, old: list[Part]) -> tuple[str, ...]:
    """The wrappers around `ours` that hold steps back, less those that came with the move."""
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
        source = agreed(p.source for p in best)
        claims = _best(by_source[best[0].source.paths], lambda p: p.score)
        is_shared = len(best) > 1 or best[0].key == ("count",)  # equal scalars, in any order
        if source and (is_shared or all(claim.ours is best[0].ours for claim in claims)):
            found[path] = source
        elif any(claim.ours is best[0].ours for claim in claims):
            contested.append(path)
    return found, contested


def _best(items: list[T], score: Callable[[T], int | tuple[int, ...]]) -> list[T]:
    highest = max(map(score, items), default=None)
    return [item for item in items if score(item) == highest]


# Rules


def _slots(ours: Part, theirs: Part) -> Iterator[tuple[Path, Source]]:
    """For each leaf, all the slots that `theirs` keeps, or none of them."""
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
    """Whether `ours` may be one of `rules`. A name of the user's own does not say which it is."""
    name = ours.place.path[-1]
    rule = None if name in theirs.place.names else re.sub(r"_\d+$", "", name)
    # A trace that ends its chain comes after the learning rate, and so is a velocity.
    if "velocity" in fields and not theirs.place.ends_chain:
        return False
    if rule == "sgd" and theirs.place.ends_chain:
        return False
    return rule in rules or all(rule != cls.__name__ for cls in subclasses(Rule))


def _converted(slot: str, given: Mapping[str, Source], shape: tuple[int, ...]) -> ArrayLike:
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


def _fields(ours: Part, theirs: Part) -> Iterator[tuple[Path, Source]]:
    def read(field: str, convert: Callable[[ArrayLike], ArrayLike] = lambda x: x) -> Source:
        source = theirs.arrays[field,]
        return source._replace(value=convert(source.value))

    if ours.kind == theirs.kind:
        yield from theirs.arrays.items()
    elif theirs.kind == "inject" and ours.kind is InjectState:
        for key, source in theirs.arrays.items():
            if key in ours.arrays and jnp.result_type(source.value).kind == "i":  # as in `eps=0`
                dtype = jnp.result_type(ours.arrays[key].value)
                source = source._replace(value=jnp.asarray(source.value, dtype))
            yield key, source
    elif theirs.kind == "if_finite" and ours.kind is GuardState:
        yield ("skipped",), read("last_finite", jnp.logical_not)
        yield ("total_skipped",), read("total_notfinite")
        yield ("consecutive_skipped",), read("notfinite_count")
    elif theirs.kind == "multi_steps" and ours.is_window():
        calls = read("mini_step")
        yield ("phase",), calls
        yield ("steps",), read("gradient_step")
        for (field, *leaf), mean in theirs.arrays.items():
            if field == "acc_grads" and ("total", *leaf) in ours.arrays:
                total = _wide(mean.value) * jnp.ravel(calls.value)[0]
                yield ("total", *leaf), mean._replace(value=total)
    elif theirs.kind == "plateau" and ours.kind is PlateauState:
        yield ("scale",), read("scale")
        yield ("best",), read("best_value")
        yield ("bad_windows",), read("plateau_count")
        yield ("cooldown",), read("cooldown_count")
        yield ("phase",), read("count")
        yield ("value_sum",), read("avg_value", lambda mean: _wide(mean) * read("count").value)
    elif theirs.kind == "lookahead" and ours.kind is LookaheadState:
        yield ("steps",), read("steps_since_sync")
        yield ("phase",), read("steps_since_sync")


def _window_doubt(proposal: _Proposal) -> str | None:
    calls = proposal.theirs.arrays["mini_step",].value
    if not is_traced(calls) and np.max(calls) < 2:  # a mean of one call is also its sum
        return None
    return (
        "MultiSteps was saved within a window, and its state does not say whether it holds a mean "
        "or a sum. It is read as a mean, which is its default. With use_grad_mean=False, resume "
        "from a state whose mini_step is 0 or 1."
    )


# Step counts


def has_clock(ours: Part) -> bool:
    """Whether its `steps` only drive schedules. Those of an average also weigh its history."""
    return ours.kind in (RuleState, ClipState, InjectState)


def _counts(ours: Part, donors: list[Part], old: list[Part]) -> list[Source]:
    """The counts that advance on the same calls as `ours`, and are the nearest to it."""
    pauses = donors[0].place.pauses if donors else _pauses(ours, old)
    parts = [part for part in old if part.place.pauses == pauses and _clocks(part)]
    parts = _best(parts, lambda part: len(part.place.names & ours.place.names))
    # A schedule's count goes before a rule's, which a trainer may have reset or kept by itself.
    parts = _best(parts, lambda part: part.kind in ("schedule", "inject"))
    counts = [count for part in parts for count in _clocks(part)]
    windows = (p for p in old if p.kind == "multi_steps" and (*p.place.pauses, "window") == pauses)
    return counts or [part.arrays["gradient_step",] for part in windows]


def _clocks(theirs: Part) -> list[Source]:
    counts = {key: x for key, x in theirs.arrays.items() if key[-1:] == ("count",)}
    if theirs.kind == "inject":
        # Each schedule has its own count, which as a rule stands for the wrapper's too.
        own = counts["count",]
        scheduled = (x for key, x in counts.items() if key[0] == "hyperparams_states")
        return [agreed([x, own]) or x for x in scheduled] or [own]
    is_known = theirs.kind == "schedule" or any(theirs.kind == kind for kind, *_ in _SLOTS)
    return [counts["count",]] if is_known and ("count",) in counts else []
