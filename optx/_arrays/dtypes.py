"""Dtypes. Float32 and above are "wide", and anything smaller is "narrow"."""

import contextlib
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Lets arithmetic be written plainly under the user's strict settings; results are cast."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def is_narrow(x: Array) -> bool:
    return x.dtype.itemsize < 4


def wide_dtype(*arrays: Array) -> np.dtype:
    """The dtype to compute in: float32, unless one of the arrays needs more."""
    return np.result_type(np.float32, *(x.dtype for x in arrays if not is_narrow(x)))


def scalar_dtype(leaves: Iterable[Array]) -> np.dtype:
    """The real dtype for numbers that all the leaves share."""
    one_of_each = {leaf.dtype: leaf for leaf in leaves}
    return np.finfo(wide_dtype(*one_of_each.values())).dtype


def largest(dtype: DTypeLike) -> float:
    """The largest finite value."""
    return float(jnp.finfo(dtype).max)


def cast(x: ArrayLike, dtype: DTypeLike) -> Array:
    """`astype` that always drops a weak type, and costs nothing when there is nothing to do."""
    if isinstance(x, Array) and x.dtype == dtype and not x.weak_type:
        return x
    return lax.convert_element_type(x, dtype)


def widen(x: Array) -> Array:
    return cast(x, wide_dtype(x))
