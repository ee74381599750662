"""Norms by leaf or by group, for `metrics`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.dtypes import scalar_dtype
from optx._arrays.norm import BY_LEAF, IN_PASSING, norm_of, norms_by_layer
from optx._arrays.sharding import cast_like, vary_like
from optx._arrays.squares import Norm
from optx._config.arguments import AxisName, Mask, Tree
from optx._core.chain import Inner, Wrapper
from optx._core.checker import Trait
from optx._core.flow import Flow
from optx._core.link import Node
from optx._core.plan import REINITIALISE, Plan
from optx._core.records import State, record
from optx._stored import stored
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, pick


@stored
class Norms(NamedTuple):
    grad_norm: Array
    update_norm: Array
    param_norm: Array


@record(inner="inner")
class NormsState(NamedTuple):
    norms: dict[str, Norms]  # by group
    inner: State

    def metrics(self) -> dict[str, Array]:
        return {
            f"{group}/{name}": value
            for group, norms in self.norms.items()
            for name, value in norms._asdict().items()
        }


class record_norms(Wrapper):
    """Adds three norms to `metrics` for each leaf or group. Training is not changed.

    They are `record_norms/<group>/grad_norm`, of what goes into `inner`; `update_norm`, of what
    comes out; and `param_norm`, of the parameters after that. `plot.history` draws them.

    Around a guard it shows every step, and a skipped one has an update of zero. Inside a guard,
    where it must be for `loss_scale`, it shows the last step that was taken. Inside `accumulate` it
    shows whole steps. Around `freeze` it still measures the frozen gradients.

    Args:
        inner: The transformation to watch.
        groups: A tree of labels shaped like the parameters or a prefix of them, or a function that
            returns one, such as `by_path`. A leaf labelled `None` is left out. By default each
            leaf is a group, named by its path.
        stacked: A mask of the leaves that hold a stack of layers along their first axis. Each of
            their norms is a vector, with an entry for each layer. By default there are none.

    Examples:
        >>> tx, params = optx.record_norms(optx.sgd(0.5)), {"w": jnp.zeros(2)}
        >>> params, state = tx.step({"w": jnp.array([3.0, 4.0])}, params, tx.init(params))
        >>> print(optx.metrics(state)["record_norms/w/update_norm"])
        2.5
    """

    inner: Inner
    groups: Tree = None
    stacked: Mask = None

    _record = NormsState
    _traits = (Trait.MEASURES,)

    def _bind(self, plan: Plan, leaves: Arrays) -> Node:
        members = self._members(plan.layout, leaves)
        shapes = self._shapes(plan.layout, leaves, members)
        inner = self._inside.bind(plan, leaves)
        final = plan.final_from_here(inner.leaves)
        plan.on_all_rows.add(self._name)

        def init(params: Arrays) -> NormsState:
            dtype = scalar_dtype(params.values())
            norms = {
                group: Norms(*(jnp.zeros(shape, dtype) for _ in Norms._fields))
                for group, shape in shapes.items()
            }
            return NormsState(vary_like(norms, params.values()), inner.init(params))

        def check(state: NormsState) -> None:
            plan.require_params(self)
            for group, shape in shapes.items():
                if group not in state.norms or state.norms[group].grad_norm.shape != shape:
                    kind = f" of {shape[0]} layers" if shape else ""
                    raise ValueError(
                        f"The state of record_norms has no group {group!r}{kind}. {REINITIALISE}"
                    )

        def run(flow: Flow, state: NormsState) -> tuple[Flow, NormsState]:
            def by_leaf(some: list[int], axis_name: AxisName) -> Norm:
                return norm_of(pick(flow.updates, some).values(), axis_name, BY_LEAF)

            # A clip inside then shares its read of the gradients with us.
            start = flow._replace(known_norm=flow.known_norm or by_leaf)
            end, new = inner.run(start, state.inner)
            if flow.hidden or flow.landed:  # the gradient of a frozen layer is of interest too
                start = flow.with_updates(flow.moves() | flow.hidden)
            updates, end = end.moves(), end.land(final())
            params = flow.params | end.land(end.updates).held(end.params)
            norms = {
                group: _measure(old, members.get(group, []), start, updates, params)
                for group, old in state.norms.items()
            }
            return end, NormsState(vary_like(norms, flow.params.values()), new)

        return Node(inner.leaves, run, init, check)

    def _members(self, layout: Layout, leaves: Arrays) -> dict[str, list[int]]:
        """The positions of each group's leaves."""
        labels: Arrays = {i: "/".join(layout.paths[i]) or "params" for i in leaves}
        if self.groups is not None:
            labels = layout.spread(self.groups, "record_norms: groups", leaves)
        members: dict[str, list[int]] = {}
        for i, label in labels.items():
            if label is None:
                continue
            if not isinstance(label, str | int):
                raise TypeError(
                    "record_norms: groups must hold a string, an integer or None for each leaf, "
                    f"got {label!r} at {layout.show(i)}."
                )
            group = members.setdefault(str(label), [])
            if group and labels[group[0]] != label:
                raise ValueError(
                    f"record_norms: the labels {labels[group[0]]!r} and {label!r} would have the "
                    "same name in metrics. Rename one."
                )
            group.append(i)
        return members

    def _shapes(
        self, layout: Layout, params: Arrays, members: dict[str, list[int]]
    ) -> dict[str, tuple[int, ...]]:
        """The shape of each group's norms."""
        picked = False if self.stacked is None else self.stacked
        stacked, shapes = layout.mask(picked, "record_norms: stacked", params), {}
        for group, own in sorted(members.items()):
            found = {params[i].shape[:1] if stacked[i] else (): i for i in own}
            if scalars := [i for i in own if stacked[i] and not params[i].ndim]:
                raise ValueError(
                    f"record_norms: stacked picks {layout.show(scalars[0])}, which is a "
                    "scalar and so has no layers."
                )
            if len(found) > 1:
                first, second, *_ = (layout.show(i) for i in found.values())
                raise ValueError(
                    f"record_norms: {first} and {second} are in the group {group!r}, so both must "
                    "be stacked, with as many layers, or neither. Give them different labels."
                )
            (shapes[group],) = found
        return shapes


def _measure(old: Norms, own: list[int], start: Flow, updates: Arrays, params: Arrays) -> Norms:
    """The norms of one group, shaped like its `old` ones."""
    grads, updates, params = (pick(x, own) for x in (start.updates, updates, params))
    if old.grad_norm.ndim:
        new = Norms(*(norms_by_layer(x.values(), old.grad_norm) for x in (grads, updates, params)))
    else:
        new = Norms(
            start.part(own).norm().value,
            norm_of(updates.values(), method=IN_PASSING).value,
            norm_of(params.values(), method=BY_LEAF).value,
        )
    return jax.tree.map(cast_like, new, old)
