"""Frozen leaves count in no norm or guard, wherever in the chain they are frozen."""

import dataclasses
import operator
from collections.abc import Iterator

from optx._arrays.arithmetic import no_update
from optx._config.arguments import Tree
from optx._core.flow import Extension, Flow, RunStep
from optx._core.link import Sequential
from optx._core.order import Trait
from optx._core.records import State, is_record, nested_states
from optx._parts.frozen import Frozen, freezing
from optx._trees.leaves import Leaves, combine, map_leaves
from optx._wrappers.inject import Injected


@dataclasses.dataclass(frozen=True, eq=False)
class _Hidden(Extension):
    given: Leaves
    left: Leaves


def as_given(flow: Flow) -> Leaves:
    """The updates, with the frozen gradients back in if no link has changed any since."""
    for hidden in flow.find(_Hidden):
        if all(map(operator.is_, flow.updates, hidden.left)):
            return hidden.given
    return flow.updates


class Freezing(Extension):
    """Takes their gradients out ahead of every link."""

    @staticmethod
    def around_step(
        run: RunStep, links: Sequential, flow: Flow, state: Tree
    ) -> tuple[Leaves, Tree]:
        layout, grads = flow.layout, flow.updates
        if not links.having(Trait.FREEZES | Trait.ZEROES):
            return run(flow, state)
        kept = links.unfrozen(layout, grads)
        # Later links still see a leaf that is only set to zero, and may decay it.
        for link, seen in links.visit(layout, grads):
            if link._traits & Trait.ZEROES:
                kept = combine(kept, map_leaves(lambda g, _: no_update(g), kept, seen))
        if not flow.has_params:  # a foreign link then has nothing else to make its zeros from
            kept = combine(map_leaves(no_update, grads), kept)
        first, *_ = links.by_name.items()
        named = {first[0]: state} if isinstance(first[1], Injected) and is_record(state) else state
        parts = _frozen_parts(links, named, flow, combine(grads, flow.params))
        flow = freezing(flow.replace(updates=kept), parts)
        return run(flow.extended(_Hidden(grads, flow.updates)), state)


FREEZING = Freezing()


def _frozen_parts(links: Sequential, state: State, flow: Flow, leaves: Leaves) -> Iterator[Frozen]:
    """It takes the state since a mask may depend on a value in `inject_hyperparams`."""
    if not links.having(Trait.FREEZES):
        return
    links._check(state)
    for name, link in links.by_name.items():
        if link._traits & Trait.FREEZES:
            yield from link._frozen_parts(flow.layout, leaves)  # type: ignore[attr-defined]
        elif link._sequential.having(Trait.FREEZES):
            record, parts = state[name], link._parts()
            if isinstance(link, Injected):
                parts = {None: link._built_at(flow, record)}
            for label, own in link._split(flow.layout, leaves).items():
                inner = nested_states(record).get(label, {})
                yield from _frozen_parts(parts[label], inner, flow, own)
        leaves = link._unfrozen(flow.layout, leaves)
