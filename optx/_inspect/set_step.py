"""Moving a state's schedules to another step."""

import functools

import jax
import jax.numpy as jnp

from optx._config.arguments import Scalar, Tree, Whole
from optx._core.records import is_record, walk
from optx._core.rule.state import RuleState
from optx._inspect.edit import edited, fetched, filled
from optx._inspect.find import find
from optx._optax.states import counts_for_schedule
from optx._trees.boxes import unboxed
from optx._wrappers.ema import EmaState
from optx._wrappers.inject import InjectState
from optx._wrappers.lookahead import LookaheadMomentumState, LookaheadState


def set_step(state: Tree, step: "Scalar", name: str | None = None) -> Tree:
    """A state whose schedules go on from `step`. The moments and their age stay as they are.

    It sets the `count` that `metrics` reports, in Optax's schedules too, so the next step reads
    each schedule at `step`. A pinned rate stays pinned. Nothing recompiles.

    An `ema` moves only if it is named, since its count also weighs what it has averaged so far.

    Args:
        state: An optimizer state, inside `jit` or out, replicated or not.
        step: The number of steps that are to count as taken.
        name: The link or group to move, with all that is inside it. By default, all.

    Examples:
        >>> tx, params = optx.sgd(optx.linear_schedule(1.0, 0.0, 100)), jnp.zeros(())
        >>> state = optx.set_step(tx.init(params), 75)
        >>> print(tx.step(1.0, params, state)[0])
        -0.25
    """
    named = [entry.record for entry in find(state) if name in (entry.name, entry.key)]
    clocks = [
        x for x in _clocks(state, name) if not isinstance(x, EmaState) or id(x) in map(id, named)
    ]
    if not clocks:
        raise ValueError(
            f"set_step: no link{'' if name is None else f' under {name!r}'} counts steps. Pass the "
            "state of a transformation that has a schedule, or the name of an ema."
        )
    is_per_replica = jnp.ndim(step) and all(jnp.shape(step) == _count(x).shape for x in clocks)
    if not is_per_replica:
        step = Whole(0)("set_step: step", step)
    return edited(state, dict.fromkeys(map(id, clocks), functools.partial(_moved, step=step)))


def _field(clock: Tree) -> str:
    return next(k for k in ("steps", "gradient_step", "count") if k in clock._fields)


def _count(clock: Tree) -> jax.Array:
    count = unboxed(getattr(clock, _field(clock)))
    return jnp.int32(count) if isinstance(count, int) else count


def _moved(clock: Tree, step: Scalar) -> Tree:
    field = _field(clock)
    if isinstance(clock, RuleState) and clock.pinned_rate is not None:
        like = unboxed(clock.pinned_rate)
        scalars = jax.tree.map(fetched, unboxed(clock._replace(slots={})))
        clock = clock._replace(
            pinned_rate=filled(clock.pinned_rate, scalars.revived().pinned_rate, like)
        )
    if isinstance(clock, LookaheadState | LookaheadMomentumState):
        phase = unboxed(clock.phase)
        is_new = clock._replace(steps=fetched(_count(clock)), phase=fetched(phase)).is_new()
        clock = clock._replace(
            phase=filled(clock.phase, jnp.where(is_new, -1, fetched(phase)), phase)
        )
    return clock._replace(**{field: filled(getattr(clock, field), step, _count(clock))})


def _is_clock(node: object) -> bool:
    if is_record(node):
        return "steps" in type(node).__annotations__ and _count(node) is not None
    return counts_for_schedule(node)


def _all_clocks(tree: Tree) -> list[Tree]:
    """Every node in `tree` that counts the steps of a schedule, itself included."""
    nodes = (x for _, node in walk(tree) for x in (node, *_schedule_states(node)))
    return list(filter(_is_clock, nodes))


def _schedule_states(node: Tree) -> list[Tree]:
    return [*node.hyperparams_states.values()] if isinstance(node, InjectState) else []


def _clocks(state: Tree, name: str | None) -> list[Tree]:
    entries = find(state)
    if name is None:
        return _all_clocks(state)
    # Optax's links have no record for `find` to know them by, but their names are in their paths.
    foreign = [x for path, x in walk(state) if counts_for_schedule(x) and name in path]
    is_known = any(name in (entry.name, *entry.around) for entry in entries)
    named = [entry.record for entry in find(state, name)] if is_known or not foreign else []
    clocks = _all_clocks([*named, *foreign])
    # The schedules of a link inside `inject_hyperparams` are run by that wrapper.
    for entry in reversed(entries):
        if not isinstance(entry.record, InjectState) or id(entry.record) in map(id, clocks):
            continue
        chosen = [id(clock) in map(id, clocks) for clock in _all_clocks(entry.record.inner)]
        if chosen and all(chosen):
            clocks += _all_clocks(entry.record)
        elif any(chosen):
            raise ValueError(
                f"set_step: {name!r} is inside {entry.name!r}, whose schedules serve other links "
                f"too. To move them all, pass name={entry.name!r}."
            )
    return clocks
