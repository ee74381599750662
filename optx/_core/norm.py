"""The global norm, in float32 or wider, which neither overflows nor underflows."""

import functools
from collections.abc import Callable, Collection
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from optx._core.backend.base import (
    Norm,
    Total,
    from_three_scales,
    one_pass_norm,
    three_scales_by_row,
    to_three_scales,
)
from optx._core.backend.dispatch import joint_norm
from optx._core.backend.sharding import cast_like, on_device, sum_over_shards
from optx._core.config.arguments import AxisName, Tree
from optx._core.numerics.dtypes import cast, scalar_dtype, standard_promotion, widen
from optx._core.tree.leaves import Leaves, is_trainable
from optx._core.tree.rows import is_rows

NORM = "optx_norm"
_Method: TypeAlias = Callable[[list[Array], Total], Norm]


# Arrays of one shape share a kernel, which can take only so many operands.
_TOGETHER = functools.partial(joint_norm, batch=32)
# Each array has sums of its own, which the compiler shares with any other norm of that array.
BY_LEAF = functools.partial(joint_norm, batch=1)
# For arrays that need not be written out.
IN_PASSING = functools.partial(BY_LEAF, job="passing_norm")


def norm_of(
    leaves: Leaves,
    axis_name: AxisName = None,
    method: _Method = _TOGETHER,
    *,
    in_parts: Collection[int] = (),
) -> Norm:
    """The leaves at the positions `in_parts` are measured in a way that can be cut into parts."""
    cut = [leaves[i] for i in sorted(in_parts) if leaves[i] is not None]
    whole = [x for i, x in enumerate(leaves) if x is not None and i not in in_parts]
    if not cut:
        return optx_norm(whole, axis_name, method)
    return _norm([*cut, *whole], axis_name, functools.partial(_with_parts, len(cut), axis_name))


def _with_parts(count: int, axis_name: AxisName, arrays: list[Array], total: Total) -> Norm:
    """The first `count` arrays get sums for each index of their first axis."""
    dtype = total([]).dtype
    sums = total([jnp.sum(three_scales_by_row(x, dtype), 0) for x in arrays[:count]])
    if arrays[count:]:
        others = optx_norm(arrays[count:], axis_name, _TOGETHER)
        sums += to_three_scales(Norm(*(cast(x, dtype) for x in others)))
    return from_three_scales(*sums)


def branchless_norm(x: Array) -> Norm:
    """The norm of one array, in a form that suits `vmap`."""
    return _norm([x], None, one_pass_norm)


def norms_by_layer(stacks: Leaves, like: Array) -> Array:
    """The joint norm of some arrays at each index of their first axis."""
    norms = jax.vmap(lambda xs: _norm(xs, None, one_pass_norm).value, axis_size=len(like))
    # One by one at first, since `vmap` refuses arrays that are sharded differently on that axis.
    each = [cast_like(norms([x]), like) for x in stacks if x is not None]
    return each[0] if len(each) == 1 else norms(each)


@jax.jit(static_argnums=(1, 2))
def optx_norm(arrays: list[Array], axis_name: AxisName, method: _Method) -> Norm:
    """By this name it stays one operation of a traced step, which is the whole tree's."""
    return _norm(arrays, axis_name, method)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _norm(arrays: list[Array], axis_name: AxisName, method: _Method) -> Norm:
    return method(arrays, functools.partial(_total, scalar_dtype(arrays), axis_name))


@_norm.defjvp
def _norm_jvp(
    axis_name: AxisName, method: _Method, primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> tuple[Norm, Norm]:
    """The sums that are out of range, and a norm of zero, would make the plain derivative NaN."""
    norm = _norm(*primals, axis_name, method)
    is_smooth = (norm.scaled > 0) & jnp.isfinite(norm.scaled)
    size, rescale = jnp.where(is_smooth, norm.scaled, 1), norm.rescale
    parts = [
        jnp.sum((jnp.where(is_smooth, widen(x), 0) * rescale / size).conj() * widen(dx)).real
        for x, dx in zip(*primals, *tangents)
    ]
    return norm, Norm(_total(size.dtype, axis_name, parts) * rescale, jnp.zeros_like(rescale))


def _total(dtype: DTypeLike, axis_name: AxisName, parts: list[Array]) -> Array:
    if axis_name is not None:
        parts = [sum_over_shards(part, axis_name) for part in parts]
    return cast(sum(parts), dtype)


def global_norm(updates: Tree) -> Array:
    """The Euclidean norm of all floating and complex leaves together, in float32 or wider.

    Examples:
        >>> float(optx.global_norm({"w": jnp.array([300, 400], jnp.float16)}))
        500.0
    """
    if any(map(is_rows, jax.tree.leaves(updates, is_rows))):
        raise TypeError(
            "global_norm cannot take a Rows, since only the table's length says which indices are "
            "padding or name the same row. Use record_norms, and read the norm with metrics."
        )
    with standard_promotion():
        leaves = filter(is_trainable, jax.tree.leaves(updates))
        return norm_of([on_device(jnp.asarray(x)) for x in leaves]).value
