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
from optx._core.flow import REINITIALISE, Flow
from optx._core.order import Trait
from optx._core.records import State, record
from optx._stored import stored
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves, combine, mask_leaves
from optx._trees.paths import show
from optx._wrappers.freezing import as_given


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
    _traits = Trait.MEASURES | Trait.ALL_ROWS | Trait.SELECTS

    def _members(self, layout: Layout, params: Leaves) -> dict[str, list[int]]:
        """The positions of each group's leaves."""
        labels: Leaves = ["/".join(path) or "params" for path in layout.paths]
        if self.groups is not None:
            labels = layout.spread(self.groups, "record_norms: groups", params)
        members: dict[str, list[int]] = {}
        for i, label in enumerate(labels):
            if params[i] is None or label is None:
                continue
            if not isinstance(label, str | int):
                raise TypeError(
                    "record_norms: groups must hold a string, an integer or None for each leaf, "
                    f"got {label!r} at {show(layout.paths[i])}."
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
        self, layout: Layout, params: Leaves, members: dict[str, list[int]]
    ) -> dict[str, tuple[int, ...]]:
        """The shape of each group's norms."""
        picked = False if self.stacked is None else self.stacked
        stacked, shapes = layout.mask(picked, "record_norms: stacked", params), {}
        for group, own in sorted(members.items()):
            found = {params[i].shape[:1] if stacked[i] else (): i for i in own}
            if scalars := [i for i in own if stacked[i] and not params[i].ndim]:
                raise ValueError(
                    f"record_norms: stacked picks {show(layout.paths[scalars[0]])}, which is a "
                    "scalar and so has no layers."
                )
            if len(found) > 1:
                first, second, *_ = (show(layout.paths[i]) for i in found.values())
                raise ValueError(
                    f"record_norms: {first} and {second} are in the group {group!r}, so both must "
                    "be stacked, with as many layers, or neither. Give them different labels."
                )
            (shapes[group],) = found
        return shapes

    def _init(self, layout: Layout, params: Leaves) -> NormsState:
        dtype, members = scalar_dtype(params), self._members(layout, params)
        norms = {
            group: Norms(*(jnp.zeros(shape, dtype) for _ in Norms._fields))
            for group, shape in self._shapes(layout, params, members).items()
        }
        return NormsState(vary_like(norms, params, None), self._inside.init(layout, params))

    def _run(self, flow: Flow, state: NormsState) -> tuple[Flow, NormsState]:
        flow.require_params(self._name)
        members = self._members(flow.layout, flow.params)
        for group, shape in self._shapes(flow.layout, flow.params, members).items():
            if group not in state.norms or state.norms[group].grad_norm.shape != shape:
                kind = f" of {shape[0]} layers" if shape else ""
                raise ValueError(
                    f"The state of record_norms has no group {group!r}{kind}. {REINITIALISE}"
                )

        def by_leaf(keep: list[bool], axis_name: AxisName) -> Norm:
            return norm_of(mask_leaves(flow.updates, keep), axis_name, BY_LEAF)

        # A clip inside then shares its read of the gradients with us.
        start = flow.replace(known_norm=flow.known_norm or by_leaf)
        end, inner = self._inside.run(start, state.inner)
        if (
            grads := as_given(flow)
        ) is not flow.updates:  # a frozen layer's gradient is of interest
            start = flow.replace(updates=grads)
        updates, end = end.whole_updates(), end.finished()
        params = combine(flow.params, end.new_params())

        norms = {}
        for group, old in state.norms.items():
            own = members.get(group, [])
            if old.grad_norm.ndim:
                columns = ([xs[i] for i in own] for xs in (start.updates, updates, params))
                new = Norms(*(norms_by_layer(x, old.grad_norm) for x in columns))
            else:
                new = Norms(
                    start.restricted(_picked(own, len(params))).norm().value,
                    norm_of([updates[i] for i in own], method=IN_PASSING).value,
                    norm_of([params[i] for i in own], method=BY_LEAF).value,
                )
            norms[group] = jax.tree.map(cast_like, new, old)
        return end, NormsState(vary_like(norms, flow.params, None), inner)


def _picked(positions: list[int], size: int) -> list[bool]:
    mask = [False] * size
    for i in positions:
        mask[i] = True
    return mask
