"""A check that `vmap` over a mesh axis leaves a branch around a collective a real branch."""

import warnings
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def alike_on_replicas(condition: Array) -> Array:
    """`condition`, with a warning if `vmap` gives each device one of its own.

    That may happen long after the step is traced, and only a primitive gets to hear of it.
    """
    return _alike_p.bind(condition)


def _batch(
    axis: Any, args: Sequence[Array], dims: Sequence[int | None]
) -> tuple[Array, int | None]:
    if dims[0] is not None and (axis.spmd_name or axis.explicit_mesh_axis):
        warnings.warn(
            "lookahead: vmap gives each replica its own counters, so JAX turns the sync's branch "
            "into a select, and the replicas communicate on every step. Give the `steps` and "
            "`phase` of its record in_axes=None and out_axes=None, or use shard_map.",
            stacklevel=2,
        )
    return _alike_p.bind(*args), dims[0]


_alike_p = Primitive("optx_alike_on_replicas")
_alike_p.def_impl(lambda x: x)
_alike_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_alike_p, lambda context, x: [x])
batching.fancy_primitive_batchers[_alike_p] = _batch
