"""Flat lists of leaves, and what counts as an array."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

# One entry for each leaf of the user's tree, with None where there is nothing to work on.
Leaves: TypeAlias = list[Any]

_ARRAY_TYPES = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | jax.Ref


def is_array(leaf: object) -> bool:
    return isinstance(leaf, _ARRAY_TYPES)


def is_trainable(leaf: object) -> bool:
    if isinstance(leaf, _ARRAY_TYPES):
        return jax.dtypes.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def is_masked_node(node: object) -> bool:
    """Whether it is an empty named tuple, which Optax puts where a leaf has been masked out."""
    return getattr(type(node), "_fields", None) == ()


def is_sparse(node: object) -> bool:
    # Importing the module is slow, and such an array can exist only if the user has.
    return isinstance(node, getattr(sys.modules.get("jax.experimental.sparse"), "JAXSparse", ()))


def combine(base: Sequence[object], top: Sequence[object]) -> Leaves:
    """`top`, with `base` filling its gaps."""
    return [old if new is None else new for old, new in zip(base, top)]


def mask_leaves(leaves: Sequence[object], keep: Iterable[bool]) -> Leaves:
    return [leaf if kept else None for leaf, kept in zip(leaves, keep)]


def present(leaves: Sequence[object]) -> list[bool]:
    return [leaf is not None for leaf in leaves]


def map_leaves(function: Callable[..., object], *columns: Sequence[object]) -> Leaves:
    """Maps over leaves, giving None wherever an argument is None."""
    return [None if any(leaf is None for leaf in row) else function(*row) for row in zip(*columns)]


def unzip(pairs: Leaves) -> tuple[Leaves, Leaves]:
    return map_leaves(lambda pair: pair[0], pairs), map_leaves(lambda pair: pair[1], pairs)
