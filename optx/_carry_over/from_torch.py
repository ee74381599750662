"""Translates the `state_dict()` of a torch optimizer into values for an optx state.

torch knows its parameters only by number, and lays some out differently: a linear layer's weight is
transposed, for example. The user already has a function, `convert`, that turns torch's weights into
the JAX tree. So we run it on each kind of moment in place of the weights.

We also run it once on arrays filled with labels. Where the labels end up shows which of torch's
parameters went into each leaf, and so which step count and settings belong to that leaf.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optx._carry_over.from_optax import has_clock
from optx._carry_over.parts import (
    AGE,
    STEPS,
    Matches,
    Part,
    Place,
    Source,
    concrete,
    is_rule_name,
    used_paths,
    without_box_key,
)
from optx._carry_over.problems import Note
from optx._carry_over.torch_settings import Group, compare_settings
from optx._config.arguments import Tree
from optx._core.records import walk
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


class _Param(NamedTuple):
    """What torch saved for one of its parameters."""

    key: str  # in the saved `state`
    group: int
    step: int | None
    fields: frozenset[str]  # the names of its moments
    arrays: dict[str, Any]  # those moments, and what we derive from them


class _Leaf(NamedTuple):
    """The state for one leaf of the JAX tree, which may join several of torch's parameters."""

    params: list[_Param]  # those that have state
    arrays: dict[str, np.ndarray]  # the converted moments, by torch's names
    has_idle_param: bool  # whether one of the parameters has no state


def is_state_dict(state: Tree) -> bool:
    return isinstance(state, Mapping) and {"state", "param_groups"} <= state.keys()


def from_torch(
    saved: Mapping[str, Any], convert: Callable[[list[Any]], Tree], new: list[Part], state: Tree
) -> tuple[Matches, list[str], list[str]]:
    """Returns the matches, the problems, and the paths of torch's arrays that nothing takes.

    `new` holds the parts of `state`, which is the new state.
    """
    params, groups = list(_params(saved)), saved["param_groups"]
    leaves, matches = _leaves(params, convert), Matches()
    rules = list(filter(_has_moments, new))
    problems = list(_missing_leaves(rules, leaves))
    steps = {param.step for param in params if param.step is not None}
    for part in new:
        own: set[int | None] = set()
        if _has_moments(part):
            problems += _fill_rule(part, leaves, matches, own)
        if (has_clock(part) or part.kind == "schedule") and (counts := own - {None} or steps):
            clock = part.path_of(STEPS if part.is_optx_record else ("count",))
            matches[clock] = Source(np.int32(max(filter(None, counts), default=0)), ())
    dropped, losses = _dropped(params, leaves, matches, new)
    # Some of Optax's links, such as `add_decayed_weights`, have an empty state, and so no part.
    empty = [Part(None, Place(path), {}) for path, x in walk(state) if _is_empty_tuple(x)]
    takers = _takers(groups, params, leaves, rules, matches)
    differences = compare_settings(groups, takers, [*new, *empty], max(steps, default=None))
    return matches, [*problems, *losses, *differences], dropped


def _has_moments(part: Part) -> bool:
    """Whether it is a rule with slots to fill. The flags of `zero_nans` are no memory."""
    return part.kind is RuleState and any(x.keys() != {"found_nan"} for x in part.slots().values())


def _is_empty_tuple(node: Tree) -> bool:
    return isinstance(node, tuple) and not node


def _missing_leaves(rules: list[Part], leaves: dict[Path, _Leaf]) -> Iterator[str]:
    """One problem for all the leaves that `convert` lacks, since finding similar paths is slow."""
    if missing := [path for rule in rules for path in rule.slots() if path not in leaves]:
        others = f", or for {len(missing) - 1} other leaves" if len(missing) > 1 else ""
        yield (
            f"convert returned nothing for {show(missing[0])} (nearest: "
            f"{nearest('/'.join(missing[0]), leaves)}){others}. It must give the parameters' "
            "structure."
        )


def _dropped(
    params: list[_Param], leaves: dict[Path, _Leaf], matches: Matches, new: list[Part]
) -> tuple[list[str], list[str]]:
    """The paths of torch's arrays that nothing takes, and the problems that this makes."""
    used, problems = used_paths(matches), list[str]()
    offered = dict.fromkeys(
        (*path, field)
        for path, leaf in leaves.items()
        for param in leaf.params
        for field in sorted(param.fields)
    )
    untaken = ["/".join(path) for path in offered if path not in used]
    if untaken:
        is_ours = all(x.is_optx_record or x.kind == "schedule" or not x.arrays for x in new)
        message = f"No rule of optx's takes torch's {untaken[0]}."
        problems.append(Note(message) if used and is_ours else message)
    # A parameter that is in no leaf has no path in the JAX tree, so it goes by torch's.
    converted = {param.key for leaf in leaves.values() for param in leaf.params}
    left_out = [
        f"state/{x.key}/{k}" for x in params if x.key not in converted for k in sorted(x.fields)
    ]
    if left_out and not converted:
        problems.append("convert returns none of the arrays in its list. It must build on them.")
    elif left_out:
        problems.append(Note(f"convert leaves out the parameter that has torch's {left_out[0]}."))
    return [*untaken, *left_out], problems


def _takers(
    groups: list[Group],
    params: list[_Param],
    leaves: dict[Path, _Leaf],
    rules: list[Part],
    matches: Matches,
) -> dict[int, list[Part]]:
    """For each of torch's groups that goes on training, the rules that took its moments."""
    takers: dict[int, list[Part]] = {}
    for rule in rules:
        taken = (
            x for x, keys in rule.slots().items() if not rule.is_outside(matches, keys.values())
        )
        for group in {param.group for path in taken for param in leaves[path].params}:
            takers.setdefault(group, []).append(rule)
    # A group with no state is idle, unless it keeps none at all, as SGD without momentum does.
    has_run = any(param.fields for param in params)
    for param in params:
        if not has_run or groups[param.group].get("momentum") == 0:
            takers.setdefault(param.group, [])
    return takers


def _fill_rule(
    part: Part, leaves: dict[Path, _Leaf], matches: Matches, steps: set[int | None]
) -> Iterator[str]:
    """Adds a rule's slots and age to `matches`, and yields the problems.

    It also adds the step counts of the rule's leaves to `steps`.
    """
    name, unused = show(part.place.path), []
    for path, keys in part.slots().items():
        if (leaf := leaves.get(path)) is None:
            continue
        if not leaf.params:
            unused.append(path)
        elif (fields := _fields_for(part, set(keys), leaf)) is None:
            yield (
                f"{name} keeps {sorted(keys)} for {show(path)}, but torch kept "
                f"{sorted(leaf.params[0].fields)}. Build the same rule, with the same options."
            )
        else:
            steps.update(param.step for param in leaf.params)
            if leaf.has_idle_param:
                unused.append(path)
            yield from _fill_leaf(part, path, keys, fields, leaf, matches)
    if None in steps and any({"mu", "nu"} <= keys.keys() for keys in part.slots().values()):
        yield (
            f"torch's state has no step count, which {name} needs for its bias correction. Add it "
            'to each of the param_groups, as group["step"] = n.'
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


def _fill_leaf(
    part: Part,
    path: Path,
    keys: dict[str, Path],
    fields: dict[str, str],
    leaf: _Leaf,
    matches: Matches,
) -> Iterator[str]:
    """Adds all the slots of one leaf to `matches`, or none, in which case it yields the reason."""
    sources = {
        key: Source(_value(slot, fields[slot], leaf), ((*path, fields[slot]),))
        for slot, key in keys.items()
    }
    is_complex = any(np.iscomplexobj(source.value) for source in sources.values())
    if is_complex and keys.keys() & {"nu", "variance"}:
        yield (
            f"{show(path)} is complex. torch scales the steps of its real and imaginary parts "
            "separately, whereas optx scales both by the modulus. To go on as torch would, make "
            "the two parts real parameters."
        )
    elif misfits := [key for key, source in sources.items() if not part.accepts(key, source)]:
        given, own = sources[misfits[0]].value, part.arrays[misfits[0]].value
        yield (
            f"convert gave {show(path)} the shape {given.shape} and the dtype {given.dtype}, but "
            f"{show(part.place.path)} has {own.shape} and {own.dtype}."
        )
    else:
        matches.update({part.path_of(key): source for key, source in sources.items()})


def _fields_for(part: Part, slots: set[str], leaf: _Leaf) -> dict[str, str] | None:
    """torch's name for each of `slots`, or `None` if torch's state for `leaf` is another rule's."""
    rule = part.name
    for rules, fields in _SLOTS:
        fits = fields.keys() == slots and all(x.fields == {*fields.values()} for x in leaf.params)
        if fits and (rule in rules.split() or not is_rule_name(rule)):  # or the user renamed it
            return fields
    return None


def _value(slot: str, field: str, leaf: _Leaf) -> np.ndarray:
    """torch's array for `slot`, in the form that optx keeps."""
    if slot == "variance":  # torch keeps the mean square
        return np.maximum(leaf.arrays[field] - leaf.arrays["grad_avg"] ** 2, 0)
    return leaf.arrays["velocity" if slot == "velocity" else field]


def _params(saved: Mapping[str, Any]) -> Iterator[_Param]:
    """torch's parameters, in the order of the list that `convert` takes."""
    for index, group in enumerate(saved["param_groups"]):
        for key in group["params"]:
            entry = saved["state"].get(key, {})
            arrays = {k: x for k, x in entry.items() if x is not None and k not in _SCALARS}
            fields = frozenset(arrays.keys() - {"like"})
            if "momentum_buffer" in arrays:  # torch applies the rate after the momentum
                arrays["velocity"] = -float(group["lr"]) * _numpy(arrays["momentum_buffer"])
            # Fused optimizers, such as Apex's, keep one count for the whole group.
            step = entry.get("step", group.get("step"))
            yield _Param(str(key), index, None if step is None else int(step), fields, arrays)


def _leaves(params: list[_Param], convert: Callable[[list[Any]], Tree]) -> dict[Path, _Leaf]:
    """Runs `convert` on the labels and on each kind of moment, and gathers the results by leaf."""
    # The labels are 5, 9, 13 and so on. Halving one, or adding 1 to it, never gives another label,
    # so we can tell if `convert` does such arithmetic.
    labelled = {4 * i + 5: param for i, param in enumerate(params)}
    entries = [param.arrays for param in params]
    shapes = [tuple(next(iter(entry.values())).shape) if entry else None for entry in entries]
    trees: list[Tree] = []

    def column(arrays: Iterable[np.ndarray | int]) -> dict[Path, np.ndarray]:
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
        values = {without_box_key(path): concrete(x) for path, x in flat if hasattr(x, "dtype")}
        return {path: x for path, x in values.items() if x is not None}  # without random keys

    found, blank = column(labelled), column(0 for _ in params)
    # A leaf that does not depend on the list, a buffer for example, holds none of the parameters.
    leaves = {
        path: _Leaf([], {}, False)
        for path, x in found.items()
        if x.tobytes() == blank[path].tobytes()
    }
    del blank  # which is as large as the model
    names = {name for entry in entries for name in entry} - {"like"}
    columns = {k: column(_numpy(x[k]) if k in x else 0 for x in entries) for k in names}
    for path, x in found.items():
        if path in leaves:
            continue
        if x.dtype.itemsize < 4:
            raise ValueError(
                f"carry_over: convert casts {show(path)} to {x.dtype}, which would round its "
                "moments, or flush them to zero. Cast the weights outside it."
            )
        labels = [label for label in np.unique(x).tolist() if label != 0]
        if not all(label in labelled for label in labels):
            raise ValueError(
                f"carry_over: convert changes the values of {show(path)}, which would be wrong for "
                "a moment. It may only transpose, reshape, split and stack the arrays."
            )
        sources = [labelled[label] for label in labels]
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
