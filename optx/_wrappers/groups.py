"""Links that choose leaves: `masked`, `partition` and `freeze`.

All their work is done while binding, where they hand each link inside only its own leaves. Their
`run` merely splits the flow and joins it again.
"""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY
from typing import Annotated, Any, NamedTuple

from optx._config.arguments import Flag, Mask
from optx._core.chain import Inner, Wrapper, as_link
from optx._core.checker import DESCENDS, Effect, Trait
from optx._core.flow import Flow
from optx._core.foreign import cut_down
from optx._core.link import Link, Node, Sequential
from optx._core.plan import Plan
from optx._core.records import State, record
from optx._core.transformation import Transformation
from optx._rules.basic import set_to_zero
from optx._trees.leaves import Arrays, pick, without


def _flow_for(flow: Flow, leaves: Arrays, cuts_keywords: bool) -> Flow:
    """The flow for one group. Keywords that are shaped like the parameters may be cut down too."""
    if not cuts_keywords:
        return flow.part(leaves)
    extra = {name: cut_down(x, flow.plan.layout, leaves) for name, x in flow.extra.items()}
    return flow.part(leaves)._replace(extra=extra)


@record(inner="inner")
class MaskedState(NamedTuple):
    inner: State


class masked(Wrapper):
    """Runs `inner` on the leaves that `mask` selects, and passes the others' updates on unchanged.

    To train some leaves only, use `freeze` or `partition`. `step` refuses `masked(adam(lr), mask)`
    alone, which would add the other leaves' raw gradients to them.

    Args:
        inner: The transformation for the selected leaves. It keeps no state for the rest.
        mask: A tree of booleans shaped like the parameters or a prefix of them, or a function that
            returns one, such as `by_path`.
        mask_compatible_extra_args: Whether extra keywords that are shaped like the parameters are
            cut down to the selected leaves too.

    Examples:
        >>> tx, grads = optx.masked(optx.scale(10.0), [True, False]), [jnp.ones(()), jnp.ones(())]
        >>> print(*tx.update(grads, tx.init(grads))[0])
        10.0 1.0
    """

    inner: Inner
    mask: Mask
    _: KW_ONLY
    mask_compatible_extra_args: Flag = False

    _record = MaskedState
    _traits = (Trait.SPLITS,)

    def _bind(self, plan: Plan, leaves: Arrays) -> Node:
        own = plan.layout.masked(self.mask, "masked: mask", leaves)
        inner, rest = self._inside.bind(plan, own), without(leaves, own)
        if any(x._effect in DESCENDS and Trait.MOVES in x._tags for x in self._inside.all):
            plan.meet(self, rest, Effect.OMITS)

        def init(params: Arrays) -> MaskedState:
            return MaskedState(inner.init(pick(params, own)))

        def run(flow: Flow, state: MaskedState) -> tuple[Flow, MaskedState]:
            part = _flow_for(flow, own, self.mask_compatible_extra_args)
            part, new = inner.run(part, state.inner)
            return flow.joined([part, flow.part(rest)]), MaskedState(new)

        return Node(pick(leaves, rest | inner.leaves), run, init)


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


class partition(Transformation):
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
    _traits = (Trait.SPLITS,)

    @functools.cached_property
    def _groups(self) -> dict[str, Sequential]:
        return {str(label): link._chain for label, link in self.transforms.items()}

    def _parts(self) -> dict[str | None, Sequential]:
        return dict(self._groups.items())

    def _bind(self, plan: Plan, leaves: Arrays) -> Node:
        members, nodes, trained = self._members(plan, leaves), {}, []
        for name, links in self._groups.items():
            if [type(link) for link in links.by_name.values()] == [set_to_zero]:
                plan.meet(self, members[name], Effect.FREEZES)
            else:
                trained.append(name)
            nodes[name] = links.bind(plan, members[name], group=name)

        def init(params: Arrays) -> PartitionState:
            return PartitionState({k: x.init(pick(params, members[k])) for k, x in nodes.items()})

        def run(flow: Flow, state: PartitionState) -> tuple[Flow, PartitionState]:
            parts, groups = [], dict(state.groups)
            for name in trained:
                part = _flow_for(flow, members[name], self.mask_compatible_extra_args)
                part, groups[name] = nodes[name].run(part, groups[name])
                parts.append(part)
            return flow.joined(parts), PartitionState(groups)

        return Node(pick(leaves, (i for name in trained for i in nodes[name].leaves)), run, init)

    def _members(self, plan: Plan, leaves: Arrays) -> dict[str, Arrays]:
        """The leaves of each group."""
        members: dict[str, Arrays] = {name: {} for name in self._groups}
        labels = plan.layout.spread(self.param_labels, "partition: param_labels", leaves)
        for i, label in labels.items():
            if str(label) not in members:
                raise ValueError(
                    f"partition: {plan.layout.show(i)} has the label {label!r}, which has no "
                    f"transformation. Use one of {list(self.transforms)}, or add it to transforms."
                )
            members[str(label)][i] = leaves[i]
        return members


multi_transform = partition
"""Another name for `partition`."""


class freeze(Transformation):
    """Leaves the parameters that `mask` selects as they are.

    Those leaves count in no norm or guard, and do not decay, as with `requires_grad=False` in
    torch. Put it first in the chain, and they cost no state either. Optax's `freeze` hands zeros
    on instead, so that later weight decay still shrinks them; for that, write
    `masked(set_to_zero(), mask)`.

    A stack with frozen layers is still one leaf. So `lamb`, `lars`, `adafactor` and
    `clip_by_block_rms` take one norm of all its other layers, and `soap` does not keep a frozen
    layer's state as it is. A link from Optax gets zero gradients for those layers.

    A later link from Optax sees only the leaves that train, and optx fits the extra keywords to
    match. So give `optax.lbfgs` the whole gradient from `jax.value_and_grad`, and not from
    `optax.value_and_grad_from_state`.

    Args:
        mask: `True` for each leaf to freeze: a tree of booleans shaped like the parameters or a
            prefix of them, or a function that returns one, such as `by_path`. For a leaf, an array
            of booleans that broadcasts to it freezes a part, such as the lower layers of a stack.
            That part keeps its state, but counts in no norm and never moves. The array may be
            traced, and so change during the run.

    Examples:
        >>> frozen = optx.by_path({"lora_*": False}, default=True)
        >>> tx = optx.chain(optx.freeze(frozen), optx.clip_by_global_norm(1.0), optx.adamw(0.25))
        >>> params = {"kernel": jnp.ones(2), "lora_a": jnp.ones(2)}
        >>> params, state = tx.step(params, params, tx.init(params))
        >>> print(params["kernel"], params["lora_a"], state["adamw"].slots["mu"]["kernel"])
        [1. 1.] [0.75 0.75] None
    """

    mask: Mask

    def _validate(self) -> None:
        if self.mask is None:
            raise TypeError("freeze: mask is None. Pass False to freeze nothing, or True for all.")

    def _bind(self, plan: Plan, leaves: Arrays) -> Node:
        masks = plan.layout.mask(self.mask, "freeze: mask", leaves, arrays=True)
        whole = {i for i, mask in masks.items() if mask is True}
        parts = {i: mask for i, mask in masks.items() if not isinstance(mask, bool)}
        for i, mask in parts.items():
            plan.frozen_parts[i] = plan.frozen_parts[i] | mask if i in plan.frozen_parts else mask
        rest = without(leaves, whole)
        return Node(
            rest,
            run=lambda flow, state: (flow.part(rest), state),
            roles=lambda: {"freezes": whole, "freezes part of": parts},
        )
