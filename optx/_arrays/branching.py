"""Two ways to act on a condition: run one of two functions, or run both and select."""

import functools
from collections.abc import Callable
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.sharding import is_on_host, on_device, on_host
from optx._config.arguments import is_traced

T = TypeVar("T")


class Cond(Protocol):
    def __call__(
        self, condition: Array, then: Callable[[], T], otherwise: Callable[[], T]
    ) -> T: ...


def branch(condition: Array | bool, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """Runs only one of two functions."""
    if is_traced(condition):
        return lax.cond(condition, then, otherwise)
    return then() if condition else otherwise()  # without jit, `cond` would compile every call


def select(condition: Array | bool, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """Runs both functions, and keeps the result of one."""
    return jax.tree.map(functools.partial(either, condition), then(), otherwise())


def either(condition: Array | bool, a: Array, b: Array) -> Array:
    """`a` if the scalar `condition` is true, else `b`. They may be in host memory."""
    if a is b or 0 in jnp.shape(a):
        return a
    if not is_traced(condition):
        return a if condition else b
    chosen = jnp.where(condition, on_device(a), on_device(b))
    return on_host(chosen) if is_on_host(a) else chosen
