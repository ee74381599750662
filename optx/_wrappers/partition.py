"""Different transformations for different leaves."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import KW_ONLY
from typing import Annotated, Any, NamedTuple

from optx._config.arguments import Flag
from optx._core.chain import as_link
from optx._core.flow import REINITIALISE, Flow
from optx._core.link import Link, Sequential
from optx._core.order import Trait
from optx._core.records import State, record
from optx._optax.keywords import flow_for_part
from optx._rules.basic import set_to_zero
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves, combine, mask_leaves
from optx._trees.paths import show
from optx._wrappers.freezing import FREEZING


@record(groups="groups")
class PartitionState(NamedTuple):
    groups: dict[str, State]


def _check_transforms(label: str, value: object) -> dict[Hashable, Link]:
    if not isinstance(value, Mapping) or not value:
        raise TypeError(f"{label} must be a dict from label to transformation, got {value!r}.")
    if len(set(map(str, value))) < len(value):
        raise ValueError(
            f"{label} has labels that read the same, among {list(value)}. A label names its "
            "group in the state as text, so rename one."
        )
    return {key: as_link(f"{label}[{key!r}]", link) for key, link in value.items()}


class partition(Link):
    """Gives each leaf to the transformation that its label names.

    A group under `set_to_zero()` is frozen: no link changes it afterwards, and none keeps state
    for it. Labels name the groups in `metrics`, and in the `name=` of the other accessors.

    A link of your own gets `None` for the other groups' leaves. If it tests for
    `optax.MaskedNode`, keep `optax.partition`, which takes optx's links too.

    Args:
        transforms: A dict from label to transformation.
        param_labels: A tree of labels shaped like the parameters or a prefix of them, or a
            function that returns one, such as `by_path`.
        mask_compatible_extra_args: Whether extra keywords that are shaped like the parameters are
            cut down to each group too.

    Examples:
        >>> tx = optx.partition(
        ...     {"train": optx.sgd(0.5), "frozen": optx.set_to_zero()},
        ...     optx.by_path({"head": "train"}, default="frozen"),
        ... )
        >>> params = {"body": jnp.ones(()), "head": jnp.ones(())}
        >>> tx.step(params, params, tx.init(params))[0]
        {'body': Array(1., dtype=float32), 'head': Array(0.5, dtype=float32)}
    """

    transforms: Annotated[Mapping[Any, Any], _check_transforms]
    param_labels: Any
    _: KW_ONLY
    mask_compatible_extra_args: Flag = False

    _record = PartitionState
    _traits = Trait.RESCALES | Trait.SPLITS | Trait.SELECTS
    _extensions = (FREEZING,)

    @functools.cached_property
    def _groups(self) -> dict[str, Sequential]:
        return {str(label): Sequential(link._entries()) for label, link in self.transforms.items()}

    def _parts(self) -> dict[str | None, Sequential]:
        return dict(self._groups.items())

    def _members(
        self, layout: Layout, leaves: Leaves
    ) -> Iterator[tuple[str, Sequential, list[bool]]]:
        labels = layout.spread(self.param_labels, "partition: param_labels", leaves)
        for path, leaf, label in zip(layout.paths, leaves, labels):
            if leaf is not None and str(label) not in self._groups:
                raise ValueError(
                    f"partition: {show(path)} has the label {label!r}, which has no "
                    f"transformation. Use one of {list(self.transforms)}, or add it to transforms."
                )
        for name, group in self._groups.items():
            yield name, group, [x is not None and str(k) == name for x, k in zip(leaves, labels)]

    def _init(self, layout: Layout, params: Leaves) -> PartitionState:
        members = self._members(layout, params)
        return PartitionState(
            {k: group.init(layout, mask_leaves(params, own)) for k, group, own in members}
        )

    def _run(self, flow: Flow, state: PartitionState) -> tuple[Flow, PartitionState]:
        if state.groups.keys() != self._groups.keys():
            raise ValueError(
                f"Expected the state of groups {list(self._groups)}, but got that of "
                f"{list(state.groups)}. {REINITIALISE}"
            )
        end, groups = flow.restricted([False] * len(flow.params)), dict(state.groups)
        for name, group, own in self._members(flow.layout, combine(flow.updates, flow.params)):
            if not _is_frozen(group):
                part = flow_for_part(flow, own, self.mask_compatible_extra_args)
                part, groups[name] = group.run(part, groups[name])
                end = end.joined(part, own)
        return end, PartitionState(groups)

    def _reset(self, layout: Layout, params: Leaves, state: PartitionState) -> PartitionState:
        return PartitionState(
            {
                name: group.reset(layout, mask_leaves(params, own), state.groups[name])
                for name, group, own in self._members(layout, params)
            }
        )

    def _unfrozen(self, layout: Layout, params: Leaves, *, read: bool = False) -> Leaves:
        kept: Leaves = [None] * len(params)
        for _, group, own in self._members(layout, params):
            if not _is_frozen(group):
                kept = combine(kept, group.unfrozen(layout, mask_leaves(params, own), read=read))
        return kept

    def _split(self, layout: Layout, params: Leaves) -> dict[str | None, Leaves]:
        return {name: mask_leaves(params, own) for name, _, own in self._members(layout, params)}


def _is_frozen(group: Sequential) -> bool:
    return [type(link) for link in group.by_name.values()] == [set_to_zero]
