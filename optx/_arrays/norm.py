"""The global norm, in float32 or wider, which neither overflows nor underflows."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from optx._arrays.backends.dispatch import joint_norm
from optx._arrays.dtypes import cast, scalar_dtype, widen
from optx._arrays.sharding import axis_names, cast_like, split_axes, sum_over_shards
from optx._arrays.squares import Norm, from_three_scales, one_pass_norm, to_three_scales
from optx._config.arguments import AxisName

_Method: TypeAlias = Callable[[list[Array]], Norm]

# Each array has sums of its own, which the compiler shares with any other norm of that array.
BY_LEAF = functools.partial(joint_norm, together=False)
# For arrays that need not be written out.
IN_PASSING = functools.partial(BY_LEAF, in_passing=True)


def norm_of(
    arrays: Iterable[Array], axis_name: AxisName = None, method: _Method = joint_norm
) -> Norm:
    """The joint norm of some arrays, and of their shards along `axis_name`."""
    return _norm(list(arrays), axis_name, method)


def branchless_norm(x: Array) -> Norm:
    """The norm of one array, in a form that suits `vmap`."""
    return _norm([x], None, one_pass_norm)


def norms_by_layer(stacks: Iterable[Array], like: Array) -> Array:
    """The joint norm of some arrays at each index of their first axis."""
    norms = jax.vmap(lambda xs: _norm(xs, None, one_pass_norm).value, axis_size=len(like))
    # One by one at first, since `vmap` refuses arrays that are sharded differently on that axis.
    each = [cast_like(norms([x]), like) for x in stacks]
    return each[0] if len(each) == 1 else norms(each)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _norm(arrays: list[Array], axis_name: AxisName, method: _Method) -> Norm:
    if not axis_names(axis_name) or not arrays:
        return method(arrays)
    by_axes, dtype = collections.defaultdict(list), scalar_dtype(arrays)
    for x in arrays:
        by_axes[split_axes(x, axis_name)].append(x)
    norms = (Norm(*(cast(x, dtype) for x in method(group))) for group in by_axes.values())
    return from_three_scales(*_total(dtype, axis_name, [*map(to_three_scales, norms)]))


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
