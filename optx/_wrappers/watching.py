"""Which gradients a wrapper judges or measures: all but those that a `freeze` inside it hides."""

from collections.abc import Iterator

from optx._core.backend.base import Norm
from optx._core.chain import Wrapper
from optx._core.config.arguments import AxisName
from optx._core.flow import Flow
from optx._core.link import Link, Sequential
from optx._core.order import Trait
from optx._core.tree.layout import Layout
from optx._core.tree.leaves import Leaves, present


def watched_norm(wrapper: Wrapper, flow: Flow, axis_name: AxisName = None) -> tuple[Flow, Norm]:
    """Their norm, and a flow that shares it with a clip inside.

    Those of a `set_to_zero` group still count, as they do under Optax's `apply_if_finite`.
    """
    keep = present(flow.updates)
    for link, grads in _first_freezes(wrapper._inside, flow.layout, flow.updates):
        kept = link._unfrozen(flow.layout, grads)
        keep = [ok and (g is None or x is not None) for ok, g, x in zip(keep, grads, kept)]
        flow = flow.freezing(link._frozen_parts(flow.layout, grads))
    return flow.measured(keep, axis_name)


def _first_freezes(
    links: Sequential, layout: Layout, grads: Leaves
) -> Iterator[tuple[Link, Leaves]]:
    """Each `freeze` that comes before any link computes with the gradients, and those it sees."""
    for link in links.by_name.values() if links.having(Trait.FREEZES) else ():
        if link._traits & Trait.FREEZES:
            yield link, grads
            continue
        for label, part in link._split(layout, grads).items():
            yield from _first_freezes(link._parts()[label], layout, part)
        inside = link._sequential.all()
        if any(x._traits & Trait.CHANGES and not x._traits & Trait.FREEZES for x in inside):
            return
