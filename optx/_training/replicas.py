"""A whole step on devices that each have a part of the batch."""

import math

import jax
from jax import Array, lax

from optx._arrays.sharding import axis_names, split_axes, sum_over_shards, untracked, varying_axes
from optx._config.arguments import AxisName, Tree
from optx._core.link import Link
from optx._core.shards import WholeModels
from optx._trees.rows import Rows, is_rows


def check_no_drift(tx: Link) -> None:
    mesh = jax.sharding.get_abstract_mesh()
    axes = {name for name in untracked(mesh.manual_axes) if mesh.shape[name] > 1}
    for note in (x for x in tx._sequential.extensions if isinstance(x, WholeModels)):
        axes -= set(note.axes or axes)
    if axes:
        raise ValueError(
            "make_step is under pmap, or shard_map with check_vma=False, so each device would step "
            "on its own gradient. To average them, pass make_step that axis_name. If the devices "
            "hold separate runs, or the optimizer averages, pass axis_name=()."
        )


def shared_out(x: Array, axis_name: AxisName) -> Array:
    """This device's part of the mean of `x`."""
    axes = split_axes(x, axis_name)
    return x / math.prod(map(lax.axis_size, axes)) if axes else x


def summed(grad: Tree, axis_name: AxisName) -> Tree:
    if not is_rows(grad):
        return sum_over_shards(grad, axis_name)
    axes = split_axes(grad.values, axis_name)
    return Rows(*lax.all_gather((*grad,), axes, tiled=True)) if axes else grad


def varying_along(arrays: list[Array], axis_name: AxisName) -> bool:
    return any(varying_axes(x) & set(axis_names(axis_name)) for x in arrays)
