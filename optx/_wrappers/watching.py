"""Which gradients a wrapper judges or measures: all but those that a `freeze` inside it hides."""

from collections.abc import Iterator

from optx._core.backend.base import Norm
from optx._core.chain import Wrapper
from optx._core.config.arguments import AxisName
from optx._core.flow import Flow
from optx._core.flow.flow import FrozenPart
from optx._core.link import Link, Sequential
from optx._core.order import Trait
from optx._core.records import State
from optx._core.tree.leaves import Leaves, combine, present


def watched_norm(
    wrapper: Wrapper, flow: Flow, inner: State, axis_name: AxisName = None
) -> tuple[Flow, Norm]:
    """Their norm, and a flow that shares it with a clip inside.

    Those of a `set_to_zero` group still count, as they do under Optax's `apply_if_finite`.
    """
    keep = present(flow.updates)
    for link, grads in _freezes(wrapper._inside, inner, flow, flow.updates, first=True):
        kept = link._unfrozen(flow.layout, grads)
        keep = [ok and (g is None or x is not None) for ok, g, x in zip(keep, grads, kept)]
        flow = flow.freezing(link._frozen_parts(flow.layout, grads))
    return flow.measured(keep, axis_name)


def frozen_inside(wrapper: Wrapper, flow: Flow, inner: State) -> Iterator[FrozenPart]:
    """The parts that the links inside freeze, found without running them."""
    leaves = combine(flow.updates, flow.params)
    for link, seen in _freezes(wrapper._inside, inner, flow, leaves, first=False):
        yield from link._frozen_parts(flow.layout, seen)


def _freezes(
    links: Sequential, state: State, flow: Flow, leaves: Leaves, *, first: bool
) -> Iterator[tuple[Link, Leaves]]:
    """Each `freeze` and the leaves it sees; with `first`, until a link computes with the gradients.

    It takes the state since a mask may depend on a value in `inject_hyperparams`.
    """
    if not links.having(Trait.FREEZES):
        return
    links._check(state)
    for name, link in links.by_name.items():
        if link._traits & Trait.FREEZES:
            yield link, leaves
        elif link._sequential.having(Trait.FREEZES):
            parts = link._parts_at(flow, state[name])
            for label, own in link._split(flow.layout, leaves).items():
                yield from _freezes(*parts[label], flow, own, first=first)
        others = (x for x in link._sequential.all() if not x._traits & Trait.FREEZES)
        if first and any(x._traits & Trait.CHANGES for x in others):
            return
        leaves = link._unfrozen(flow.layout, leaves)
