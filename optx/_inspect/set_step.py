"""Moving a state's schedules to another step."""

import functools
import warnings

import jax
import jax.numpy as jnp

from optx._config.arguments import Scalar, Tree, Whole
from optx._core.records import is_record, walk
from optx._inspect.edit import edited, filled
from optx._inspect.find import find
from optx._optax.states import counts_for_schedule
from optx._trees.boxes import unboxed
from optx._wrappers.inject import InjectState


def set_step(state: Tree, step: "Scalar", name: str | None = None) -> Tree:
    """A state whose schedules go on from `step`. The moments and their age stay as they are.

    It sets the `count` that `metrics` reports, in Optax's schedules too, so the next step reads
    each schedule at `step`. A pinned rate stays pinned. Nothing recompiles.

    `ema` and `lookahead` read their `start_step`, their period and a `power_decay` from the same
    count. To leave them alone, pass the rule's name.

    Args:
        state: An optimizer state, inside `jit` or out, replicated or not.
        step: The number of steps that are to count as taken.
        name: The link or group to move, with all that is inside it. By default, every link.

    Examples:
        >>> tx, params = optx.sgd(optx.linear_schedule(1.0, 0.0, 100)), jnp.zeros(())
        >>> state = optx.set_step(tx.init(params), 75)
        >>> print(tx.step(1.0, params, state)[0])
        -0.25
    """
    clocks = _clocks(state, name)
    if not clocks:
        raise ValueError(
            f"set_step: no link{'' if name is None else f' under {name!r}'} counts steps. Pass the "
            "state of a transformation that has a schedule."
        )
    is_per_replica = jnp.ndim(step) and all(jnp.shape(step) == _count(x).shape for x in clocks)
    if not is_per_replica:
        step = Whole(0)("set_step: step", step)
    return edited(state, dict.fromkeys(map(id, clocks), functools.partial(_moved, step=step)))


def _field(clock: Tree) -> str:
    return "steps" if is_record(clock) else "count"


def _count(clock: Tree) -> jax.Array:
    count = unboxed(getattr(clock, _field(clock)))
    return jnp.int32(count) if isinstance(count, int) else count


def _moved(clock: Tree, step: Scalar) -> Tree:
    field = _field(clock)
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
            warnings.warn(
                f"set_step: {name!r} is inside {entry.name!r}, whose schedules serve other links "
                f"too, and stay where they are. To move them, pass name={entry.name!r}.",
                stacklevel=3,
            )
    return clocks
