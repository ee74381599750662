"""The back ends' jobs, each done the way that suits the platform that it is compiled for.

The choice is made at lowering, so a program exported for a TPU on a CPU host gets the TPU's code.
"""

import functools
import operator
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax

from optx._core.backend import cpu
from optx._core.backend.base import Backend, Norm, Reduction, Total, branch, one_pass_norm, select
from optx._core.backend.gpu import GPU
from optx._core.backend.sharding import is_explicit
from optx._core.backend.tpu import TPU
from optx._core.config.arguments import is_traced
from optx._core.tree.leaves import Leaves

T = TypeVar("T")

BACKENDS = (cpu.CPU, GPU, TPU)
_OTHERS = Backend(())
PLATFORMS = (*(name for backend in BACKENDS for name in backend.platforms), "default")
NATIVE = "native"  # a CPU, as `fused` arranges a step for it
WAIT = "optx_wait"


def dispatch(
    job: Callable[[Backend], Callable[..., T]],
    *args: object,
    native: Callable[..., object] | None = None,
) -> T:
    """Calls `job(backend)(*args)`. Each distinct function is traced, and only one is compiled."""
    bind = functools.cache(lambda function: functools.partial(function, *args))
    by_platform = {name: bind(job(backend)) for backend in BACKENDS for name in backend.platforms}
    by_platform[NATIVE] = by_platform["cpu"] if native is None else bind(native)
    default = bind(job(_OTHERS))
    others = {name: function for name, function in by_platform.items() if function is not default}
    return lax.platform_dependent(**others, default=default)


def cond(condition: Array | bool, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """Branches or selects, for a choice whether to pass over some of the state."""
    if not is_traced(condition):
        return branch(condition, then, otherwise)
    if is_explicit(otherwise()):  # where JAX cannot `vmap` a conditional
        return select(condition, then, otherwise)
    chosen: Callable[[Backend], Callable[..., T]] = operator.attrgetter("cond")
    return dispatch(chosen, condition, then, otherwise, native=select)


def joint_norm(arrays: list[Array], total: Total, batch: int, job: str = "norm") -> Norm:
    if is_explicit(arrays):  # where JAX cannot `vmap` a conditional
        return one_pass_norm(arrays, total, batch)
    return dispatch(operator.attrgetter(job), arrays, total, batch)


def reduce(plain: Reduction, careful: Reduction, x: Array) -> Array:
    @jax.jit
    def optx_reduce(x: Array) -> Array:
        return dispatch(lambda backend: backend.reduce, plain, careful, x)

    return optx_reduce(x)


def eigenvectors(matrix: Array) -> Array:
    return dispatch(lambda backend: backend.eigenvectors, matrix)


def q_factor(matrix: Array) -> Array:
    return dispatch(lambda backend: backend.q_factor, matrix)


def before_writing(read: Callable[[], T]) -> T:
    """`read()`, finished before any of the arrays that it reads is overwritten with its results.

    The compiler would otherwise copy each such array whole, to write a small part of it.
    """
    return dispatch(lambda backend: backend.finish_first, read)


def leaf_keys(key: Array, leaves: Leaves) -> Leaves:
    """A key for rounding each of the leaves that are present."""
    count = sum(leaf is not None for leaf in leaves)
    keys = iter(optx_split_key(key, count) if count else ())
    return [None if leaf is None else next(keys) for leaf in leaves]


@jax.jit(static_argnums=1)
def optx_split_key(key: Array, count: int) -> list[Array]:
    return dispatch(lambda backend: backend.split_key, key, count)


class Serializer:
    """Makes large leaves run one after another, on hardware where that saves time or memory."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._earlier: list[Array] = []

    def wait(self, x: Array) -> Array:
        """`x`, ready once the last large leaf is done."""
        return optx_wait(self._earlier, x) if self._earlier and self.covers(x) else x

    def done(self, x: Array, results: list[Array]) -> None:
        if self.covers(x):
            self._earlier = results

    def covers(self, x: Array) -> bool:
        return self._enabled and cpu.is_worth_waiting_for(x)


@jax.jit
def optx_wait(earlier: list[Array], x: Array) -> Array:
    return dispatch(lambda backend: backend.add_dependency, earlier, x)
