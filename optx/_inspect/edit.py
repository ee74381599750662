"""Changing scalars in a state, so that the next step compiles no new program."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.host import is_on_host, on_device, on_host
from optx._config.arguments import Scalar, Tree, is_traced
from optx._core.records import rewritten


def fetched(x: Tree) -> Tree:
    """`x` out of host memory, if it is an array there."""
    return on_device(x) if isinstance(x, Array) else x


def filled(field: Tree, value: Scalar, like: Array) -> Tree:
    """`field`, which may be in a box, holding `value` with the type and the place of `like`."""

    def fill(_: object) -> Array:
        x = jnp.where(False, fetched(like), jnp.asarray(fetched(value), like.dtype))
        if not is_on_host(like):
            return x
        return on_host(x) if is_traced(x) else jax.device_put(x, like.sharding)

    return jax.tree.map(fill, field)


def edited(state: Tree, edits: Mapping[int, Callable[[Tree], Tree]]) -> Tree:
    """`state` with each edit applied to the node with that `id`, which may be inside another."""
    return rewritten(state, lambda old, new: edits[id(old)](new) if id(old) in edits else new)
