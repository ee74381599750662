"""Moving a state across a change of chain, model or library."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from optx._arrays.dtypes import standard_promotion
from optx._config.arguments import Tree, is_traced
from optx._inspect.convert import converted, resizable, with_codes_joined
from optx._inspect.doubts import Removal, carry_over_problems
from optx._inspect.from_torch import from_torch, is_state_dict
from optx._inspect.handover import hand_over
from optx._inspect.matching import match
from optx._inspect.parts import Matches, Part, find_parts, taken
from optx._stored import stored
from optx._trees.paths import Path, flatten_with_paths


@stored
class Report(NamedTuple):
    """What `carry_over` did with each array, by its `/`-joined path."""

    kept: list[str]  # in the new state, with the old value
    fresh: list[str]  # in the new state, as init made it
    dropped: list[str]  # in the old state only
    notes: tuple[str, ...] = ()  # where the run will not go on as it was

    def __str__(self) -> str:
        lines = [f"kept {len(self.kept)}, fresh {len(self.fresh)}, dropped {len(self.dropped)}"]
        lines += [f"  fresh    {path}" for path in self.fresh]
        lines += [f"  dropped  {path}" for path in self.dropped]
        return "\n".join([*lines, *self.notes])


def carry_over(
    old_state: Tree,
    new_state: Tree,
    resize: bool = False,
    *,
    strict: bool = True,
    convert: Callable[[list[Any]], Tree] | None = None,
) -> tuple[Tree, Report]:
    """Fills a fresh state with what still fits from an old one, which may be Optax's or torch's.

    Arrays are matched by link name, path and shape. A link is still found after a wrapper or a
    `partition` is put around it or taken away. A leaf's slots move together or not at all, and are
    converted if `state_dtype` has changed. It is an error if the run would go on wrongly, or
    lose state for a link and a leaf that are still there.

    A rule has one age for all its leaves, so a new layer beside trained ones would get no bias
    correction, and take steps several times too large. So give the layer a
    `partition` group of its own, which starts at age 0.

    From Optax's state come the moments, step counts, injected hyperparameters, open accumulation
    window and skip counts. It does not say which rule made it, so build the same optimizer.

    Args:
        old_state: The old state, or a whole checkpoint that holds it. It may be the plain dicts
            that Orbax and Flax restore without a target.
        new_state: `tx.init(params)` for the new chain and model. Its dtypes and shardings stay.
        resize: Whether a leaf that grew or shrank at the end of its axes, as a vocabulary does,
            keeps the state of the part that remains. The rest is as `init` made it.
        strict: If `False`, it goes on in place of that error.
        convert: For the `state_dict()` of a torch optimizer: your conversion of the weights. It
            takes a list of NumPy arrays, in the order of the parameters in the optimizer's groups,
            and returns the JAX tree.

    Returns:
        The filled state, and a report whose `kept`, `fresh` and `dropped` list every path. Its
        `notes` say what was lost.

    Examples:
        >>> params = {"w": jnp.zeros(2)}
        >>> old = optx.chain(optx.adamw(1e-3), optx.ema()).init(params)
        >>> state, report = optx.carry_over(old, optx.skip_nonfinite(optx.adamw(1e-3)).init(params))
        >>> report.dropped
        ['ema/steps', 'ema/phase', 'ema/mass', 'ema/average/w']
    """
    if is_state_dict(old_state) != (convert is not None):
        raise TypeError(
            "carry_over: a torch optimizer's state_dict(), and nothing else, needs convert=: a "
            "function from a list of arrays, one for each of torch's parameters, to the JAX tree."
        )
    old, new = {} if convert else _arrays(old_state), _arrays(new_state)
    is_eager = not any(map(is_traced, [*old.values(), *new.values()]))
    # Each array is converted where it lies, which need not be on the mesh that the caller has set.
    with standard_promotion(), _no_mesh() if is_eager else contextlib.nullcontext():
        parts = [with_codes_joined(part) for part in find_parts(new_state, new_state)]
        parts = list(map(resizable, parts)) if resize else parts
        if convert:
            matches, doubts, dropped = from_torch(old_state, convert, parts)
        else:
            matches, doubts = _match(find_parts(old_state, new_state), parts)
            used = taken(matches)
            dropped = ["/".join(path) for path in old if path not in used]
        filled: dict[Path, ArrayLike] = {}
        for target in (x for part in parts for x in part.arrays.values()):
            if source := matches.get(target.paths[0]):
                filled |= converted(source.value, target)
    doubts = list(dict.fromkeys(doubts))
    if strict and (faults := [x for x in doubts if not isinstance(x, Removal)]):
        raise ValueError(
            f"carry_over: {' '.join(faults[:5])} To go on as it is, pass strict=False."
        )
    report = Report(
        kept=["/".join(path) for path in new if path in filled],
        fresh=["/".join(path) for path in new if path not in filled],
        dropped=dropped,
        notes=tuple(map(str, doubts)),
    )
    return jax.tree.unflatten(jax.tree.structure(new_state), (new | filled).values()), report


def _match(old: list[Part], new: list[Part]) -> tuple[Matches, list[str]]:
    """Where the arrays of the new state come from, and what is lost."""
    old = list(map(with_codes_joined, old))
    matches, doubts = match(old, new)
    doubts += hand_over(old, new, matches)
    return matches, [*doubts, *carry_over_problems(old, new, matches)]


def _arrays(state: Tree) -> dict[Path, ArrayLike]:
    return {path: leaf for path, leaf in flatten_with_paths(state) if leaf is not None}


def _no_mesh() -> contextlib.AbstractContextManager[object]:
    return (
        contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
    )
