"""Changes a run between steps: `set_step` moves its schedules, and `set_params` its weights.

Here a *clock* is any node of a state that counts steps for a schedule, whether it is one of optx's
records or one of Optax's states. Both functions keep every array's dtype and placement, so the next
step compiles nothing.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.dtypes import standard_promotion
from optx._arrays.sharding import full_like, is_on_host, on_device, on_host
from optx._config.arguments import Mask, Scalar, Tree, Whole, is_traced
from optx._config.base import plain
from optx._core.edge import trainable
from optx._core.records import (
    DECLARATIONS,
    is_record,
    is_state,
    param_trees,
    rewritten,
    walk,
    with_trees,
)
from optx._core.rule.state import RuleState
from optx._core.state import as_copy
from optx._inspect.find import edited, fetched, filled, find
from optx._optax.states import WITH_WEIGHTS, counts_for_schedule
from optx._trees.boxes import unboxed
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, map_leaves, pick
from optx._wrappers.ema import EmaState
from optx._wrappers.inject import InjectState
from optx._wrappers.lookahead import LookaheadMomentumState, LookaheadState
from optx._wrappers.precision import KahanState, MasterState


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
    """The name of the field in which a clock keeps its count."""
    return next(k for k in ("steps", "gradient_step", "count") if k in clock._fields)


def _count(clock: Tree) -> jax.Array:
    count = unboxed(getattr(clock, _field(clock)))
    return jnp.int32(count) if isinstance(count, int) else count


def _moved(clock: Tree, step: Scalar) -> Tree:
    """`clock` with its count set to `step`.

    Some records use a count of 0 to tell that they are new, or were reset with `zeros_like`. That
    is first recorded in another field, so that it survives the change of count.
    """
    field = _field(clock)
    if isinstance(clock, RuleState) and clock.pinned_rate is not None:
        like = unboxed(clock.pinned_rate)
        scalars = jax.tree.map(fetched, unboxed(clock._replace(slots={})))
        clock = clock._replace(
            pinned_rate=filled(
                clock.pinned_rate, scalars.repaired_after_zeroing().pinned_rate, like
            )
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
    nodes = [node for _, node in walk(tree)]
    # `walk` does not enter the states of the schedules that `inject_hyperparams` runs.
    nodes += [x for n in nodes if isinstance(n, InjectState) for x in n.hyperparams_states.values()]
    return list(filter(_is_clock, nodes))


def _clocks(state: Tree, name: str | None) -> list[Tree]:
    """The clocks in the link or group called `name`, or all of them if it is None."""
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


def set_params(state: Tree, params: Tree, mask: Mask = None) -> Tree:
    """The state for weights that you have loaded, pruned, merged or reset since the last step.

    Averages, slow weights, float32 copies and schedule-free's sequence would pull the old values
    back. This makes each of them equal to `params`. Moments and schedules go on, and every array
    keeps its dtype and its place. It works under `jit`.

    Args:
        state: An optimizer state.
        params: The new parameters.
        mask: Where they have changed; by default everywhere. It is a tree of booleans or a function
            such as `by_path`. For part of a leaf, give an array of them that broadcasts to it.

    Examples:
        >>> tx, params = optx.chain(optx.sgd(1.0), optx.ema(0.5)), jnp.ones(2)
        >>> params, state = tx.step(jnp.full(2, -2.0), params, tx.init(params))
        >>> params = params.at[0].set(0)
        >>> print(optx.eval_params(optx.set_params(state, params, params == 0), params))
        [0. 2.]
    """
    if is_state(params):
        raise TypeError("set_params takes (state, params), but got a state as params.")
    find(state)  # which refuses a state that has been turned into plain dicts
    layout = Layout(params)
    arrays = trainable(layout)
    where = layout.mask(plain(mask), "set_params: mask", arrays, arrays=True)
    where = {i: mask for i, mask in where.items() if mask is not False}

    def replaced(node: Tree, tree: Tree, new: Arrays = arrays) -> Tree:
        old = pick(layout.read(tree, "weights in the state"), arrays)
        for i, x in old.items():
            if jnp.shape(x) != arrays[i].shape:
                raise ValueError(
                    f"set_params: the state holds shape {jnp.shape(x)} for {layout.show(i)}, which "
                    f"has shape {arrays[i].shape}. After changing a shape, use optx.carry_over."
                )
        return layout.write(tree, map_leaves(functools.partial(_set, node), old, new, where))

    def edit(_: Tree, node: Tree) -> Tree:
        if isinstance(node, KahanState):
            zeros = map_leaves(lambda p: full_like(p, 0), arrays)
            return node._replace(compensation=replaced(node, node.compensation, zeros))
        if isinstance(node, MasterState):
            return node._replace(master=replaced(node, node.master))
        if is_record(node) and hasattr(type(node), "after_edit"):
            return node.after_edit()
        if (name := type(node).__name__) in WITH_WEIGHTS:
            if (field := WITH_WEIGHTS[name]) is None:
                raise ValueError(
                    f"set_params cannot move Optax's {name}, which would bring the old weights "
                    "back. Start the state afresh with tx.init(params)."
                )
            old = getattr(node, field)
            # A line search takes an infinite loss for one that it has to evaluate again.
            new = filled(old, jnp.inf, unboxed(old)) if field == "value" else replaced(node, old)
            return node._replace(**{field: new})
        if isinstance(node, RuleState) and any("eval_weights_of_" in x for x in node.scalars):
            raise ValueError(
                "set_params cannot tell which slots hold weights in a rule of your own that "
                "defines eval_weights. Start its state afresh with tx.init(params)."
            )
        if is_record(node) and (path := DECLARATIONS[type(node)].copy(node)) is not None:
            return with_trees(node, {path: replaced(node, param_trees(node)[path])})
        return node

    with standard_promotion():
        return rewritten(state, edit)


def _set(node: Tree, stored: Array, param: Array, where: Array | bool) -> Array:
    """`stored`, with the values of `param` where the mask is true, and with its old placement."""
    stored = stored if isinstance(stored, Array) else jnp.asarray(stored)
    old = on_device(stored)
    # Even with no mask this reads `old`, so that `jit` gives the result its sharding.
    new = jnp.where(where, as_copy(node, old, param), old)
    if is_traced(new):
        return on_host(new) if is_on_host(stored) else new
    return jax.device_put(new, stored.sharding) if stored.committed else new
