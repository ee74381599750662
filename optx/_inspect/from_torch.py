"""Finds the values for a state in the `state_dict()` of a torch optimizer.

torch numbers its parameters, and lays some out differently. The user's own conversion of the
weights knows both, so it is run on each kind of moment, and on labels that tell where each went.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optx._config.arguments import Tree
from optx._core.rule.rule import subclasses
from optx._core.rule.state import RuleState
from optx._inspect.doubts import Removal
from optx._inspect.from_optax import has_clock
from optx._inspect.parts import AGE, STEPS, Matches, Part, Source, bare
from optx._rules.base import Rule
from optx._trees.boxes import unboxed
from optx._trees.paths import Path, flatten_with_paths, nearest, show

_ADAMS = "adam adamw nadam nadamw radam scale_by_adam"
_MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}
_CENTERED = {"mu": "grad_avg", "variance": "square_avg"}
# Our rules, and torch's name for each of their slots.
_SLOTS = [
    (_ADAMS, _MOMENTS),
    (_ADAMS, _MOMENTS | {"nu_max": "max_exp_avg_sq"}),
    ("adamax", {"mu": "exp_avg", "nu": "exp_inf"}),
    ("sgd trace", {"trace": "momentum_buffer"}),
    ("momentum", {"velocity": "momentum_buffer"}),
    ("rmsprop", {"nu": "square_avg"}),
    ("rmsprop", {"nu": "square_avg", "velocity": "momentum_buffer"}),
    ("rmsprop", _CENTERED),
    ("rmsprop", _CENTERED | {"velocity": "momentum_buffer"}),
    ("adagrad", {"nu": "sum"}),
    ("adadelta", {"nu": "square_avg", "nu_update": "acc_delta"}),
]
_SCALARS = ("step", "mu_product")


class _Kind(NamedTuple):
    """What some of torch's parameters have in common."""

    step: int | None
    rate: float
    fields: frozenset[str]


class _Leaf(NamedTuple):
    kinds: list[_Kind]  # of the parameters that went into it
    arrays: dict[str, np.ndarray]
    is_idle: bool  # whether one more, with no state, did


def is_state_dict(state: Tree) -> bool:
    return isinstance(state, Mapping) and {"state", "param_groups"} <= state.keys()


def from_torch(
    saved: Mapping[str, Any], convert: Callable[[list[Any]], Tree], new: list[Part]
) -> tuple[Matches, list[str], list[str]]:
    """The matches, the doubts, and the arrays of torch's that nothing takes."""
    leaves, matches, doubts = _leaves(saved, convert), Matches(), list[str]()
    steps = {kind.step for leaf in leaves.values() for kind in leaf.kinds} - {None}
    for part in new:
        own: set[int | None] = set()
        if part.kind is RuleState and part.slots():
            doubts += _fill_rule(part, leaves, matches, own)
        if (has_clock(part) or part.kind == "schedule") and (counts := own - {None} or steps):
            clock = part.path_of(STEPS if part.is_ours else ("count",))
            matches[clock] = Source(np.int32(max(filter(None, counts), default=0)), ())
    used = {path for source in matches.values() for path in source.paths}
    fields = (
        (path, x) for path, leaf in leaves.items() for k in leaf.kinds for x in sorted(k.fields)
    )
    dropped = [*dict.fromkeys("/".join((*path, x)) for path, x in fields if (*path, x) not in used)]
    if dropped:
        is_removal = used and all(x.is_ours or x.kind == "schedule" or not x.arrays for x in new)
        doubts.append(
            (Removal if is_removal else str)(f"No rule of optx's takes torch's {dropped[0]}.")
        )
    elif any(saved["state"].values()) and not used:
        doubts.append("convert returns none of the arrays in its list. It must build on them.")
    if not steps and any("initial_lr" in group for group in saved["param_groups"]):
        doubts.append(
            "torch's run has a scheduler, but its optimizer kept no step count, so schedules start "
            "again. Go on, and call optx.set_step(state, scheduler.last_epoch)."
        )
    return matches, doubts, dropped


def _fill_rule(
    part: Part, leaves: dict[Path, _Leaf], matches: Matches, steps: set[int | None]
) -> Iterator[str]:
    name, unused = show(part.place.path), []
    for path, keys in part.slots().items():
        if (leaf := leaves.get(path)) is None:
            yield (
                f"convert returned nothing for {show(path)} (nearest: "
                f"{nearest('/'.join(path), leaves)}). It must give the parameters' structure."
            )
        elif not leaf.kinds:
            unused.append(path)
        elif (fields := _fields_for(part, set(keys), leaf)) is None:
            yield (
                f"{name} keeps {sorted(keys)} for {show(path)}, but torch kept "
                f"{sorted(leaf.kinds[0].fields)}. Build the same rule, with the same options."
            )
        else:
            steps.update(kind.step for kind in leaf.kinds)
            unused += [path] * leaf.is_idle
            for slot, key in keys.items():
                source = Source(_value(slot, fields[slot], leaf), ((*path, fields[slot]),))
                if part.accepts(key, source):
                    matches[part.path_of(key)] = source
                else:
                    yield (
                        f"convert gave {show(path)} the shape {source.value.shape} and the dtype "
                        f"{source.value.dtype}, but {name} has {part.arrays[key].value.shape}."
                    )
    if len(counts := sorted(x for x in steps if x is not None)) > 1:
        yield (
            f"torch's step counts for the leaves of {name} differ, from {counts[0]} to "
            f"{counts[-1]}, but a rule has one. Give each count a partition group of its own."
        )
    if unused and counts and {"mu", "nu"} <= part.slots()[unused[0]].keys():
        yield (
            f"{show(unused[0])} has no state in torch, so its step count is 0, but {name} is at "
            f"{counts[-1]}. Freeze it, or give it a partition group of its own."
        )
    if steps:
        matches[part.path_of(AGE)] = Source(np.int32(max(counts, default=1)), ())


def _fields_for(part: Part, slots: set[str], leaf: _Leaf) -> dict[str, str] | None:
    rule = re.sub(r"_\d+$", "", part.place.path[-1])
    is_renamed = all(rule != cls.__name__ for cls in subclasses(Rule))
    for rules, fields in _SLOTS:
        fits = fields.keys() == slots and all(x.fields == {*fields.values()} for x in leaf.kinds)
        if fits and (is_renamed or rule in rules.split()):
            return fields
    return None


def _value(slot: str, field: str, leaf: _Leaf) -> np.ndarray:
    value = leaf.arrays[field]
    if slot == "velocity":
        return leaf.arrays["velocity"]
    return np.maximum(value - leaf.arrays["grad_avg"] ** 2, 0) if slot == "variance" else value


def _leaves(saved: Mapping[str, Any], convert: Callable[[list[Any]], Tree]) -> dict[Path, _Leaf]:
    """torch's state by our paths."""
    entries, kinds = [], []
    for group in saved["param_groups"]:
        for entry in (saved["state"].get(index, {}) for index in group["params"]):
            entries.append({k: x for k, x in entry.items() if x is not None and k not in _SCALARS})
            step = int(entry["step"]) if "step" in entry else None
            kinds.append(_Kind(step, float(group["lr"]), frozenset(entries[-1].keys() - {"like"})))
            if "momentum_buffer" in entries[-1]:  # torch applies the rate after the momentum
                entries[-1]["velocity"] = -kinds[-1].rate * _numpy(entry["momentum_buffer"])
    # Labels are 5, 9, 13 and so on, of which halving one or adding 1 to it makes no other.
    labels = {x: 4 * i + 5 for i, x in enumerate(dict.fromkeys(kinds))}
    shapes = [tuple(next(iter(entry.values())).shape) if entry else None for entry in entries]
    trees: list[Tree] = []

    def column(arrays: Iterator[np.ndarray | int]) -> dict[Path, np.ndarray]:
        given = [
            None if shape is None else np.full(shape, x, np.float32) if isinstance(x, int) else x
            for x, shape in zip(arrays, shapes)
        ]
        # Inside any transformation, Flax refuses to write into a model that was made outside it.
        jax.jvp(lambda: trees.append(_called(convert, given)), (), ())
        if len(trees) > 1 and trees[-1] is trees[0]:
            raise ValueError(
                "carry_over: convert must build a new tree on each call. If it has written into "
                "your weights, load them again."
            )
        return _arrays_in(trees[-1])

    found = column(labels[kind] for kind in kinds)
    names = {name for entry in entries for name in entry} - {"like"}
    columns = {k: column(_numpy(x[k]) if k in x else 0 for x in entries) for k in names}
    leaves = {}
    for path, x in found.items():
        own = set(np.unique(np.asarray(x)).tolist()) - {0}
        is_moved = own <= set(labels.values())
        # A leaf that does not depend on the list, such as a buffer, is the same in every column.
        if not is_moved and not all(np.array_equal(x, other[path]) for other in columns.values()):
            raise ValueError(
                f"carry_over: convert changes the values of {show(path)}, which would be wrong for "
                "a moment. It may only transpose, reshape, split and stack the arrays."
            )
        if is_moved and own and x.dtype.itemsize < 4:
            raise ValueError(
                f"carry_over: convert casts {show(path)} to {x.dtype}, which would round its "
                "moments, or flush them to zero. Cast the weights outside it."
            )
        sources = [k for k, n in labels.items() if is_moved and n in own]
        arrays = {k: _numpy(other[path]) for k, other in columns.items()}
        leaves[path] = _Leaf(
            [k for k in sources if k.fields], arrays, not all(k.fields for k in sources)
        )
    return leaves


def _arrays_in(tree: Tree) -> dict[Path, np.ndarray]:
    return {bare(path): x for path, x in flatten_with_paths(unboxed(tree)) if hasattr(x, "dtype")}


def _numpy(x: Any) -> np.ndarray:
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        x = (x.float() if x.element_size() < 4 else x).numpy()
    return np.array(x, np.float32 if x.dtype.itemsize < 4 else None)


class _Absent(np.ndarray):
    """Stands for a parameter of unknown shape, and comes through any rearrangement as it is."""

    def _same(self, *args: object, **kwargs: object) -> Any:
        return self

    reshape = swapaxes = transpose = __getitem__ = _same


def _called(convert: Callable[[list[Any]], Tree], arrays: list[np.ndarray | None]) -> Tree:
    if all(x is not None for x in arrays):
        return convert(arrays)
    for rank in (2, 4, 3, 5):
        try:
            absent = np.zeros((1,) * rank, np.float32).view(_Absent)
            return convert([absent if x is None else x for x in arrays])
        except (IndexError, TypeError, ValueError) as error:
            cause = error
    raise ValueError(
        "carry_over: convert failed on the stand-in for a parameter that has no state, and so no "
        'known shape. Add it to the state dict: saved["state"][index] = {"like": parameter}.'
    ) from cause
