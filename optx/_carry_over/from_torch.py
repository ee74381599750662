"""Translates the `state_dict()` of a torch optimizer into values for an optx state.

torch knows its parameters only by number, and lays some out differently: a linear layer's weight is
transposed, for example. The user already has a function, `convert`, that turns torch's weights into
the JAX tree. So we run it on each kind of moment in place of the weights.

We also run it once on arrays filled with labels. Where the labels end up shows which of torch's
parameters went into each leaf, and so which step count belongs to that leaf.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optx._carry_over.from_optax import has_clock
from optx._carry_over.parts import AGE, STEPS, Matches, Part, Source, is_rule_name, without_box_key
from optx._carry_over.problems import Removal
from optx._config.arguments import Tree
from optx._core.rule.state import RuleState
from optx._trees.boxes import unboxed
from optx._trees.leaves import Path, flatten_with_paths, nearest, show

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
# The entries of a parameter's state that are not shaped like it, and so cannot be converted.
_SCALARS = ("step", "mu_product")


class _Profile(NamedTuple):
    """A torch parameter's step count, learning rate and names of moments. Each gets one label."""

    step: int | None
    rate: float
    fields: frozenset[str]


class _Leaf(NamedTuple):
    """The state for one leaf of the JAX tree, which may join several of torch's parameters."""

    profiles: list[_Profile]  # of those parameters that have state
    arrays: dict[str, np.ndarray]  # the converted moments, by torch's names
    has_idle_param: bool  # whether one of the parameters has no state


def is_state_dict(state: Tree) -> bool:
    return isinstance(state, Mapping) and {"state", "param_groups"} <= state.keys()


def from_torch(
    saved: Mapping[str, Any], convert: Callable[[list[Any]], Tree], new: list[Part]
) -> tuple[Matches, list[str], list[str]]:
    """Returns the matches, the problems, and the paths of torch's arrays that nothing takes."""
    leaves, matches, problems = _leaves(saved, convert), Matches(), list[str]()
    steps = {profile.step for leaf in leaves.values() for profile in leaf.profiles} - {None}
    for part in new:
        own: set[int | None] = set()
        if part.kind is RuleState and part.slots():
            problems += _fill_rule(part, leaves, matches, own)
        if (has_clock(part) or part.kind == "schedule") and (counts := own - {None} or steps):
            clock = part.path_of(STEPS if part.is_optx_record else ("count",))
            matches[clock] = Source(np.int32(max(filter(None, counts), default=0)), ())
    used = {path for source in matches.values() for path in source.paths}
    fields = (
        (path, x) for path, leaf in leaves.items() for k in leaf.profiles for x in sorted(k.fields)
    )
    dropped = [*dict.fromkeys("/".join((*path, x)) for path, x in fields if (*path, x) not in used)]
    if dropped:
        is_removal = used and all(
            x.is_optx_record or x.kind == "schedule" or not x.arrays for x in new
        )
        message = f"No rule of optx's takes torch's {dropped[0]}."
        problems.append(Removal(message) if is_removal else message)
    elif any(saved["state"].values()) and not used:
        problems.append("convert returns none of the arrays in its list. It must build on them.")
    if not steps and any("initial_lr" in group for group in saved["param_groups"]):
        problems.append(
            "torch's run has a scheduler, but its optimizer kept no step count, so schedules start "
            "again. Go on, and call optx.set_step(state, scheduler.last_epoch)."
        )
    return matches, problems, dropped


def _fill_rule(
    part: Part, leaves: dict[Path, _Leaf], matches: Matches, steps: set[int | None]
) -> Iterator[str]:
    """Adds a rule's slots and age to `matches`, and yields the problems.

    It also adds the step counts of the rule's leaves to `steps`.
    """
    name, unused = show(part.place.path), []
    for path, keys in part.slots().items():
        if (leaf := leaves.get(path)) is None:
            yield (
                f"convert returned nothing for {show(path)} (nearest: "
                f"{nearest('/'.join(path), leaves)}). It must give the parameters' structure."
            )
        elif not leaf.profiles:
            unused.append(path)
        elif (fields := _fields_for(part, set(keys), leaf)) is None:
            yield (
                f"{name} keeps {sorted(keys)} for {show(path)}, but torch kept "
                f"{sorted(leaf.profiles[0].fields)}. Build the same rule, with the same options."
            )
        else:
            steps.update(profile.step for profile in leaf.profiles)
            if leaf.has_idle_param:
                unused.append(path)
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
    """torch's name for each of `slots`, or `None` if torch's state for `leaf` is another rule's."""
    rule = re.sub(r"_\d+$", "", part.place.path[-1])
    for rules, fields in _SLOTS:
        fits = fields.keys() == slots and all(x.fields == {*fields.values()} for x in leaf.profiles)
        if fits and (rule in rules.split() or not is_rule_name(rule)):  # or the user renamed it
            return fields
    return None


def _value(slot: str, field: str, leaf: _Leaf) -> np.ndarray:
    """torch's array for `slot`, in the form that optx keeps."""
    if slot == "variance":  # torch keeps the mean square
        return np.maximum(leaf.arrays[field] - leaf.arrays["grad_avg"] ** 2, 0)
    return leaf.arrays["velocity" if slot == "velocity" else field]


def _leaves(saved: Mapping[str, Any], convert: Callable[[list[Any]], Tree]) -> dict[Path, _Leaf]:
    """Runs `convert` on the labels and on each kind of moment, and gathers the results by leaf."""
    entries, profiles = [], []
    for group in saved["param_groups"]:
        for entry in (saved["state"].get(index, {}) for index in group["params"]):
            entries.append({k: x for k, x in entry.items() if x is not None and k not in _SCALARS})
            step = int(entry["step"]) if "step" in entry else None
            profiles.append(
                _Profile(step, float(group["lr"]), frozenset(entries[-1].keys() - {"like"}))
            )
            if "momentum_buffer" in entries[-1]:  # torch applies the rate after the momentum
                entries[-1]["velocity"] = -profiles[-1].rate * _numpy(entry["momentum_buffer"])
    # The labels are 5, 9, 13 and so on. Halving one, or adding 1 to it, never gives another label,
    # so we can tell if `convert` does such arithmetic.
    labels = {x: 4 * i + 5 for i, x in enumerate(dict.fromkeys(profiles))}
    shapes = [tuple(next(iter(entry.values())).shape) if entry else None for entry in entries]
    trees: list[Tree] = []

    def column(arrays: Iterator[np.ndarray | int]) -> dict[Path, np.ndarray]:
        """Converts one value for each of torch's parameters. An integer fills the whole array."""
        given = [
            None if shape is None else np.full(shape, x, np.float32) if isinstance(x, int) else x
            for x, shape in zip(arrays, shapes)
        ]
        # `convert` might write these arrays into the user's live model. An empty `jvp` prevents
        # that: inside a transformation, Flax 0.12.8 refuses to change a model from outside it.
        jax.jvp(lambda: trees.append(_call_with_stand_ins(convert, given)), (), ())
        if len(trees) > 1 and trees[-1] is trees[0]:
            raise ValueError(
                "carry_over: convert must build a new tree on each call. If it has written into "
                "your weights, load them again."
            )
        flat = flatten_with_paths(unboxed(trees[-1]))
        return {without_box_key(path): x for path, x in flat if hasattr(x, "dtype")}

    found = column(labels[profile] for profile in profiles)
    names = {name for entry in entries for name in entry} - {"like"}
    columns = {k: column(_numpy(x[k]) if k in x else 0 for x in entries) for k in names}
    leaves = {}
    for path, x in found.items():
        own = set(np.unique(np.asarray(x)).tolist()) - {0}
        is_moved = own <= set(labels.values())
        # A leaf with other values than labels is harmless only if it does not depend on the list.
        # Such a leaf, a buffer for example, is the same in every column.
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


def _numpy(x: Any) -> np.ndarray:
    """A tensor or an array as a NumPy array, in float32 if it had fewer bits."""
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        x = (x.float() if x.element_size() < 4 else x).numpy()
    return np.array(x, np.float32 if x.dtype.itemsize < 4 else None)


class _Absent(np.ndarray):
    """Stands in for a parameter of unknown shape. Reshaping or slicing it changes nothing."""

    def _same(self, *args: object, **kwargs: object) -> Any:
        return self

    reshape = swapaxes = transpose = __getitem__ = _same


def _call_with_stand_ins(
    convert: Callable[[list[Any]], Tree], arrays: list[np.ndarray | None]
) -> Tree:
    """Calls `convert`, with a stand-in for each array that is `None`.

    torch keeps no state for a parameter that never had a gradient, so its shape is unknown. We try
    the likely ranks in turn, until `convert` accepts one.
    """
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
