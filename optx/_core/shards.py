"""Under `shard_map`, devices may hold shards of one model or whole models. Types cannot tell."""

import dataclasses
from collections.abc import Hashable

from optx._arrays.sharding import varying_axes
from optx._config.arguments import AxisName
from optx._core.flow import Extension, Flow
from optx._trees.leaves import Leaves


@dataclasses.dataclass(frozen=True)
class WholeModels(Extension):
    """A link has said that each device holds a whole model along these axes; with none, any."""

    axes: tuple[Hashable, ...]


def declared_by(axis_name: AxisName) -> tuple[Extension, ...]:
    """For a clip or a guard, whose `axis_name=()` stands for separate runs."""
    return (WholeModels(()),) if axis_name == () else ()


def shard_axes(flow: Flow, leaves: Leaves) -> tuple[Hashable, ...]:
    """The axes along which `leaves` differ between devices, for no reason that a link has given."""
    axes = {name for x in leaves if x is not None for name in varying_axes(x)}
    for whole in flow.find(WholeModels):
        axes -= set(whole.axes or axes)
    return tuple(sorted(axes, key=str))


def check_axis_name(link: str, flow: Flow, axis_name: AxisName) -> None:
    if axis_name is None and (axes := shard_axes(flow, flow.updates)):
        raise ValueError(
            f"{link} got gradients that differ along {axes} under shard_map, and would see only "
            f"one device's. If they are shards of one model, pass axis_name={axes}. If the "
            "devices hold separate runs, pass axis_name=()."
        )
