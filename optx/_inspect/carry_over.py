"""Moving a state across a change of chain, model or library."""

import collections
import contextlib
import operator
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optx._core.backend.sharding import on_device
from optx._core.config.arguments import Tree, is_traced
from optx._core.numerics.dtypes import standard_promotion
from optx._core.tree.paths import Path, flatten_with_paths, show
from optx._inspect.from_optax import from_optax
from optx._inspect.parts import Part, Source, agreed, bare, find_parts, fits

# The source of each array of the new state that has one, by that array's path.
Matches = dict[Path, Source]
_AGE, _STEPS, _PHASE, _WEIGHT = ("age",), ("steps",), ("phase",), ("weight",)


class Report(NamedTuple):
    """What `carry_over` did with each array, by its `/`-joined path."""

    kept: list[str]  # in the new state, with the old value
    fresh: list[str]  # in the new state, as init made it
    dropped: list[str]  # in the old state only

    def __str__(self) -> str:
        lines = [f"kept {len(self.kept)}, fresh {len(self.fresh)}, dropped {len(self.dropped)}"]
        lines += [f"  fresh    {path}" for path in self.fresh]
        lines += [f"  dropped  {path}" for path in self.dropped]
        return "\n".join(lines)


def carry_over(old_state: Tree, new_state: Tree) -> tuple[Tree, Report]:
    """Fills a fresh state with whatever still fits from an old one, which may be Optax's.

    Arrays are matched by link name, path and shape. A link is still found after a wrapper or a
    `partition` is put around it or taken away. A leaf's slots move together or not at all.

    A rule has one age for all its leaves, so a new layer beside trained ones would get no bias
    correction, and take steps several times too large. That draws a warning: give the layer a
    `partition` group of its own, which starts at age 0.

    From Optax's state come the moments, step counts, injected hyperparameters, open accumulation
    window and skip counts. It does not say which rule made it, so build the same optimizer.

    Args:
        old_state: The old state, or the plain dicts that Orbax and Flax restore without a target.
        new_state: `tx.init(params)` for the new chain and model. Its dtypes and shardings stay.

    Returns:
        The filled state, and a report whose `kept`, `fresh` and `dropped` list every path.

    Examples:
        >>> params = {"w": jnp.zeros(2)}
        >>> old = optx.chain(optx.adamw(1e-3), optx.ema()).init(params)
        >>> state, report = optx.carry_over(old, optx.skip_nonfinite(optx.adamw(1e-3)).init(params))
        >>> report.dropped
        ['ema/steps', 'ema/phase', 'ema/mass', 'ema/average/w']
    """
    old, new = _arrays(old_state), _arrays(new_state)
    is_eager = not any(map(is_traced, [*old.values(), *new.values()]))
    # Each array is converted where it lies, which need not be on the mesh that the caller has set.
    with standard_promotion(), _no_mesh() if is_eager else contextlib.nullcontext():
        matches, doubts = _match(find_parts(old_state, new_state), find_parts(new_state, new_state))
        leaves = [_placed(matches[p].value, x) if p in matches else x for p, x in new.items()]
    for doubt in doubts:
        warnings.warn(f"carry_over: {doubt}", stacklevel=2)
    taken = _taken(matches)
    report = Report(
        kept=["/".join(path) for path in new if path in matches],
        fresh=["/".join(path) for path in new if path not in matches],
        dropped=["/".join(path) for path in old if path not in taken],
    )
    return jax.tree.unflatten(jax.tree.structure(new_state), leaves), report


def _arrays(state: Tree) -> dict[Path, ArrayLike]:
    return {path: leaf for path, leaf in flatten_with_paths(state) if leaf is not None}


def _taken(matches: Matches) -> set[Path]:
    return {path for source in matches.values() for path in source.paths}


def _no_mesh() -> contextlib.AbstractContextManager[object]:
    return (
        contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
    )


def _match(old: list[Part], new: list[Part]) -> tuple[Matches, list[str]]:
    matches = _by_address(old, new)
    taken = _taken(matches)
    foreign = [
        part
        for part in old
        if isinstance(part.kind, str) and not any(part.path_of(key) in taken for key in part.arrays)
    ]
    translated, doubts = from_optax(foreign, new, matches)
    matches |= translated
    for rule in filter(Part.slots, new):
        _drop_incomplete_leaves(rule, matches)
        _take_history(rule, matches)
        doubts += _age_doubts(rule, matches)
    for window in filter(Part.is_window, new):
        doubts += _window_doubts(window, old, matches)
    if not any(part.is_ours for part in old):
        doubts += [*_missed(new, matches)] or _left_behind(old, new, matches)
    return matches, doubts


def _by_address(old: list[Part], new: list[Part]) -> Matches:
    """From the strictest match to the loosest. An old array serves in one round only."""
    matches: Matches = {}
    for address in map(operator.attrgetter, ("path", "unwrapped", "ungrouped")):
        taken, index = _taken(matches), collections.defaultdict(list)
        for part in old:
            history = {k: x for k, x in part.arrays.items() if k == _STEPS or _is_history(k)}
            for key, source in part.arrays.items():
                if part.path_of(key) not in taken:
                    where = isinstance(part.kind, str), bare((*address(part.place), *key))
                    index[where].append(source._replace(history=history))
        for part in new:
            for key, target in part.arrays.items():
                where = isinstance(part.kind, str), bare((*address(part.place), *key))
                found = agreed(index[where])
                if found and fits(found.value, target.value):
                    matches.setdefault(part.path_of(key), found)
    return matches


def _is_history(key: Path) -> bool:
    """Whether a rule's scalar describes its slots, and means nothing without them."""
    return key == _AGE or key[:1] == ("scalars",)


def _drop_incomplete_leaves(rule: Part, matches: Matches) -> None:
    """An old first moment over a fresh second one would be a huge step."""
    for keys in rule.slots().values():
        paths = list(map(rule.path_of, keys.values()))
        if not all(path in matches for path in paths):
            for path in paths:
                matches.pop(path, None)


def _take_history(rule: Part, matches: Matches) -> None:
    """Takes the rule's age from wherever its slots came from."""
    paths = (rule.path_of(key) for keys in rule.slots().values() for key in keys.values())
    slots = [matches[path] for path in paths if path in matches]
    for key, target in rule.arrays.items():
        path = rule.path_of(key)
        if not _is_history(key) and (key != _STEPS or path in matches):
            continue
        offered = [slot.history[key] for slot in slots if key in slot.history]
        if (source := agreed(offered)) and fits(source.value, target.value):
            matches[path] = source
        elif not slots:
            matches.pop(path, None)


def _age_doubts(rule: Part, matches: Matches) -> Iterator[str]:
    age = matches[rule.path_of(_AGE)].value if rule.path_of(_AGE) in matches else 0
    odd = []
    for leaf, keys in rule.slots().items():
        # Without a second moment to divide by, a wrong age does little harm.
        for path in [rule.path_of(key) for name, key in keys.items() if name in ("nu", "nu_row")]:
            own = matches[path].history.get(_AGE, Source(age, ())).value if path in matches else 0
            if not is_traced(own) and not is_traced(age) and np.max(own) != np.max(age):
                odd.append((leaf, np.max(own)))
    if odd:
        others = f" ({len(odd)} leaves differ in all)" if len(odd) > 1 else ""
        yield (
            f"{show(rule.place.path)} is {np.max(age)} steps old, but its moments for "
            f"{show(odd[0][0])} are {odd[0][1]} steps old{others}. With the wrong bias "
            "correction, their steps can be six times Adam's usual size. Give such leaves a "
            "partition group of their own, which has its own age."
        )


def _window_doubts(window: Part, old: list[Part], matches: Matches) -> Iterator[str]:
    """Starts a window afresh if only one side weighs its calls: a sum is no weighted mean."""
    phase = matches.get(window.path_of(_PHASE))
    if phase is None:
        return
    donors = (p for p in old if any(x.paths[0] in phase.paths for x in p.arrays.values()))
    if all((_WEIGHT in donor.arrays) == (_WEIGHT in window.arrays) for donor in donors):
        return
    for key in window.arrays.keys() - {_STEPS}:
        matches.pop(window.path_of(key), None)
    if is_traced(phase.value) or np.any(phase.value):
        yield (
            f"{show(window.place.path)} drops the gradients of its open window, since only one of "
            "the two states is weighted. Switch when a window has just closed."
        )


def _missed(new: list[Part], matches: Matches) -> Iterator[str]:
    """Moments that found nothing, where the point was to go on with Optax's run."""
    for part in new:
        keys = [key for key in part.arrays if isinstance(part.kind, str) or key[:1] == ("slots",)]
        if keys and not any(part.path_of(key) in matches for key in keys):
            yield (
                f"Nothing in the old state fits {show(part.place.path)}, which starts afresh. "
                "Build the same optimizer, for the same parameters, and with no int8 moments."
            )


def _left_behind(old: list[Part], new: list[Part], matches: Matches) -> Iterator[str]:
    """Optax's moments that nothing took, and its schedules' counts while one of ours restarts."""
    taken = _taken(matches)
    restarts = any(p.path_of(_STEPS) not in matches for p in new if _AGE in p.arrays)
    for part in old:
        if not isinstance(part.kind, str) or any(part.path_of(key) in taken for key in part.arrays):
            continue
        has_moments = any(np.ndim(x.value) for x in part.arrays.values())
        if has_moments or (part.kind == "schedule" and restarts):
            yield (
                f"Nothing in the new state takes Optax's {part.kind} state at "
                f"{show(part.place.path)}, so the run will not go on as it was. Build the same "
                "optimizer, and keep the links that have no counterpart, such as optax.ema."
            )


def _placed(old: ArrayLike, new: ArrayLike) -> ArrayLike:
    """A copy, since the old state may be donated later, with the dtype and devices of `new`."""
    if not isinstance(new, jax.Array):
        return old
    if isinstance(old, jax.Array):
        value: ArrayLike = jnp.array(on_device(old), new.dtype)
    else:
        value = np.array(old, new.dtype)  # so that no one device has to hold all of it
    if is_traced(new) or not new.committed:
        return jnp.asarray(value)
    return jax.device_put(value, new.sharding)
