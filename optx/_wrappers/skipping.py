"""Steps that do not count: one that a guard skips, and a call with no data.

A call with `weight=0` can still close a window of `accumulate`, as can a skipped one that asks for
a `flush`. The window's step then goes ahead, and the call itself leaves no trace in any link.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

from jax import Array

from optx._arrays.arithmetic import zero_unless
from optx._core.flow import Extension, Flow, RunLink
from optx._core.holding import held_record
from optx._core.link import Link
from optx._core.order import Trait
from optx._core.records import Record
from optx._optax.states import ignoring_value_unless

T = TypeVar("T")


def skip_unless(
    condition: Array, flow: Flow, run: Callable[[Flow], tuple[Flow, T]]
) -> tuple[Flow, T]:
    """Calls `run`, which runs links, so that they change nothing unless `condition` holds.

    They run all the same, and selects keep the old values. A branch around them would have to
    write out the updates for `update` to return, which takes longer than the rest of the step.
    """
    gate = condition if flow.gate is None else condition & flow.gate
    # On zeros, so that a NaN reaches neither a factorisation nor a derivative.
    end, result = run(zeroed_unless(condition, flow).replace(gate=gate))
    return end.unguarded().replace(gate=flow.gate), result


def zeroed_unless(condition: Array, flow: Flow) -> Flow:
    return flow.scaled(functools.partial(zero_unless, condition))


@dataclasses.dataclass(frozen=True, eq=False)
class Call(Extension):
    """What of this call counts. None means that it surely does."""

    has_data: Array | None = None  # false if its gradients must not count, as with `weight=0`
    has_value: Array | None = None  # the same for `value=`, which passes through a window as it is
    is_past_window: bool = False  # whether an earlier link of this chain has one

    depth = 1

    @staticmethod
    def around_link(run: RunLink, link: Link, flow: Flow, old: Record) -> tuple[Flow, Record]:
        call, is_around = call_of(flow), link._sequential.having(Trait.WINDOWS)
        is_foreign, has_data = bool(link._traits & Trait.FOREIGN), call.has_data
        if is_foreign and call.has_value is not None:
            run = functools.partial(ignoring_value_unless, call.has_value, run)
        start = with_call(flow, Call(has_data if is_around else None, call.has_value))
        if has_data is None or link._traits & Trait.WINDOWS:
            end, new = run(start, old)
        elif is_around or call.is_past_window:  # it must pass the window's step on
            end, new = run(start, old)
            trees = not is_around and not link._sequential.having(Trait.OFFLOADS)
            new = held_record(has_data, new, old, is_foreign, trees=trees)
        else:
            end, new = skip_unless(has_data, start, lambda flow: run(flow, old))
        is_past_window = call.is_past_window or is_around
        return with_call(end, dataclasses.replace(call, is_past_window=is_past_window)), new


def call_of(flow: Flow) -> Call:
    return next(iter(flow.find(Call)), Call())


def with_call(flow: Flow, call: Call) -> Flow:
    others = tuple(x for x in flow.extensions if not isinstance(x, Call))
    is_plain = call.has_data is None and call.has_value is None
    return flow.replace(extensions=others if is_plain else (*others, call))
