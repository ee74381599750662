"""Two ways to act on a condition: run one of two functions, or run both and select."""

import functools
from collections.abc import Callable
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.arithmetic import no_update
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
    return jax.tree.map(functools.partial(hold, condition), then(), otherwise())


def hold(gate: Array | bool, new: Array, old: Array | None) -> Array:
    """`new` if `gate` is true, else `old`, for which None stands for a zero update."""
    if new is old or 0 in jnp.shape(new):
        return new
    if is_traced(gate):
        return jnp.where(gate, new, no_update(new) if old is None else old)
    return new if gate else no_update(new) if old is None else old
