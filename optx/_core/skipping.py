"""Steps that must not count: one that a guard skips, and a call that has no data.

Nothing branches around the links. A branch would have to write out every update, which takes longer
than the rest of the step. The links run on zero gradients, and `flow.step_ok` says whether the step
counts. On a skipped step:

- each link keeps its own large arrays, by `flow.revert_if_skipped` or `flow.when`, at the point
  where it stores them, so that the compiler needs no second copy;
- `revert_scalars` keeps the rest of every record;
- landing leaves the parameters where they are.

A call with `weight=0` is different, since it can still close a window of `accumulate`. So can a
skipped call that asks for a `flush`. The window's step then goes ahead, and `flow.has_data` sees to
it that the call itself leaves no trace in the links outside the window.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import by_parts, zero_unless
from optx._arrays.branching import either
from optx._arrays.dtypes import is_narrow, largest
from optx._config.arguments import Tree
from optx._core.flow import Flow
from optx._core.records import DECLARATIONS, Record
from optx._trees.leaves import is_trainable, map_leaves

T = TypeVar("T")
Run: TypeAlias = Callable[[Flow, Record], tuple[Flow, Record]]


def skip_unless(passes: Array, flow: Flow, run: Callable[[Flow], tuple[Flow, T]]) -> tuple[Flow, T]:
    """Calls `run`, which runs some links, so that they change nothing unless `passes` holds."""
    step_ok = passes if flow.step_ok is None else passes & flow.step_ok
    # They run on zeros, so that a NaN reaches neither a factorisation nor a derivative.
    end, result = run(zeroed_unless(passes, flow)._replace(step_ok=step_ok))
    return without_guard(end)._replace(step_ok=flow.step_ok), result


def zeroed_unless(condition: Array, flow: Flow) -> Flow:
    return flow.scaled(functools.partial(zero_unless, condition))


def without_guard(flow: Flow) -> Flow:
    """`flow` as a link outside the guard sees it: with zero updates on a skipped step."""
    if flow.step_ok is None:
        return flow
    updates = map_leaves(functools.partial(zero_unless, flow.step_ok), flow.updates)
    return flow.with_updates(updates)._replace(step_ok=None)


def revert_scalars(ok: Array, new: Record, old: Record) -> Record:
    """A record whose counters, rates and histories are those of `old` unless `ok` holds."""
    if (declared := DECLARATIONS.get(type(new))) is None:
        return new
    scalars = (name for name in new._fields if name not in declared.fields)
    return new._replace(**{k: revert(ok, getattr(new, k), getattr(old, k)) for k in scalars})


def revert(ok: Array, new: Tree, old: Tree) -> Tree:
    """`new` if `ok` holds, else `old`. A guard also promises that no state overflows."""

    def choose(x: Array, before: Array) -> Array:
        may_overflow = x is not before and is_trainable(x) and not is_narrow(jnp.asarray(x))
        return either(ok, _saturated(x, before) if may_overflow else x, before)

    return jax.tree.map(choose, new, old)


@jax.jit
def _saturated(new: Array, old: Array) -> Array:
    def saturate(x: Array, before: Array) -> Array:
        limit = jnp.maximum(jax.lax.stop_gradient(jnp.abs(before)), largest(x.dtype))
        return jnp.clip(x, -limit, limit)  # an infinity that was there, as in a mask, may stay

    return by_parts(saturate, new, old)


# How each link of a chain runs on a call that may have no data, by its place beside the window.


def before_window(run: Run, flow: Flow, old: Record) -> tuple[Flow, Record]:
    """The link works on the call's own gradients, so an empty call is a skipped step."""
    assert flow.has_data is not None
    end, new = skip_unless(flow.has_data, flow._replace(has_data=None), lambda x: run(x, old))
    return end._replace(has_data=flow.has_data), new


def around_window(run: Run, flow: Flow, old: Record) -> tuple[Flow, Record]:
    """The link must let the window step, and its large arrays follow that step."""
    assert flow.has_data is not None
    end, new = run(flow, old)
    return end, revert_scalars(flow.has_data, new, old)


def after_window(run: Run, flow: Flow, old: Record) -> tuple[Flow, Record]:
    """The link must pass the window's step on, but keeps nothing of the call."""
    assert flow.has_data is not None
    end, new = run(flow._replace(has_data=None), old)
    kept = jax.tree.map(functools.partial(either, flow.has_data), new, old)
    return end._replace(has_data=flow.has_data), kept
