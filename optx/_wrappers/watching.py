"""Which gradients a wrapper judges or measures: all but those that a `freeze` inside it hides."""

from collections.abc import Iterator

from optx._arrays.squares import Norm
from optx._config.arguments import AxisName
from optx._core.chain import Wrapper
from optx._core.flow import Flow
from optx._core.link import Sequential
from optx._core.order import Trait
from optx._core.records import State, nested_states
from optx._parts.frozen import Frozen, freezing
from optx._trees.leaves import Leaves, combine, present
from optx._wrappers.inject import Injected
from optx._wrappers.masked import freeze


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
        flow = freezing(flow, link._frozen_parts(flow.layout, grads))
    norm = flow.restricted(keep).norm(axis_name)

    def known_norm(wanted: list[bool], axis: AxisName) -> Norm:
        return norm if (wanted, axis) == (keep, axis_name) else flow.restricted(wanted).norm(axis)

    return flow.replace(known_norm=known_norm), norm


def frozen_inside(wrapper: Wrapper, flow: Flow, inner: State) -> Iterator[Frozen]:
    """The parts that the links inside freeze, found without running them."""
    leaves = combine(flow.updates, flow.params)
    for link, seen in _freezes(wrapper._inside, inner, flow, leaves, first=False):
        yield from link._frozen_parts(flow.layout, seen)


def _freezes(
    links: Sequential, state: State, flow: Flow, leaves: Leaves, *, first: bool
) -> Iterator[tuple[freeze, Leaves]]:
    """Each `freeze` and the leaves it sees; with `first`, until a link computes with the gradients.

    It takes the state since a mask may depend on a value in `inject_hyperparams`.
    """
    if not links.having(Trait.FREEZES):
        return
    links._check(state)
    for name, link in links.by_name.items():
        if isinstance(link, freeze):
            yield link, leaves
        elif link._sequential.having(Trait.FREEZES):
            record, parts = state[name], link._parts()
            if isinstance(link, Injected):
                parts = {None: link._built_at(flow, record)}
            for label, own in link._split(flow.layout, leaves).items():
                inner = nested_states(record).get(label, {})
                yield from _freezes(parts[label], inner, flow, own, first=first)
        others = (x for x in link._sequential.all if not x._traits & Trait.FREEZES)
        if first and any(x._traits & Trait.CHANGES for x in others):
            return
        leaves = link._unfrozen(flow.layout, leaves)
