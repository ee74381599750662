"""The back ends' jobs, each done the way that suits the platform that it is compiled for.

The choice is made at lowering, so a program exported for a TPU on a CPU host gets the TPU's code.
"""

import functools
from collections.abc import Callable, Collection
from typing import TypeVar

import jax
from jax import Array, lax

from optx._arrays.backends import cpu
from optx._arrays.backends.accelerators import GPU, TPU
from optx._arrays.backends.base import Backend, Reduction
from optx._arrays.branching import branch, select
from optx._arrays.scopes import Mark, scope
from optx._arrays.sharding import is_explicit
from optx._arrays.squares import Norm
from optx._config.arguments import Tree, is_traced
from optx._trees.leaves import Arrays
from optx._versions import untyped_shard_axes, varying_axes

T = TypeVar("T")

BACKENDS = (cpu.CPU, GPU, TPU)
_OTHERS = Backend(())
_SMALL = 2**14  # elements


def dispatch(job: Callable[[Backend], Callable[..., T]], *args: object) -> T:
    """Calls `job(backend)(*args)`. Each distinct function is traced, and only one is compiled."""
    bind = functools.cache(lambda function: functools.partial(function, *args))
    by_platform = {name: bind(job(backend)) for backend in BACKENDS for name in backend.platforms}
    default = bind(job(_OTHERS))
    if untyped_shard_axes():
        # Before JAX 0.6, `shard_map` refuses branches of which only some give a constant.
        return default()
    others = {name: function for name, function in by_platform.items() if function is not default}
    return lax.platform_dependent(**others, default=default)


def cond(condition: Array | bool, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """Branches or selects, for a choice whether to pass over some of the state."""
    if not is_traced(condition):
        return branch(condition, then, otherwise)
    if is_explicit(otherwise()):  # where JAX cannot `vmap` a conditional
        return select(condition, then, otherwise)
    with scope(Mark.COND):
        return dispatch(lambda backend: backend.cond, condition, then, otherwise)


def joint_norm(arrays: list[Array], together: bool = True, in_passing: bool = False) -> Norm:
    with scope(Mark.NORM):
        return _joint_norm(arrays, together, in_passing)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _joint_norm(arrays: list[Array], together: bool, in_passing: bool) -> Norm:
    return dispatch(lambda end: end.passing_norm if in_passing else end.norm, arrays, together)


def reduce(plain: Reduction, careful: Reduction, x: Array) -> Array:
    return dispatch(lambda backend: backend.reduce, plain, careful, x)


def spread_scalar(x: Array, leaves: Arrays) -> Arrays:
    """`x` for each leaf, in a form that lets small leaves of one shape share a kernel.

    A large leaf keeps its own, since a launch is a small part of its time.
    """
    own = dict.fromkeys(leaves, x)
    small = [i for i, leaf in leaves.items() if isinstance(leaf.size, int) and leaf.size < _SMALL]
    if len(small) < 2 or not is_traced(x):
        return own
    return own | dict.fromkeys(small, dispatch(lambda backend: backend.scalar_for_small_leaves, x))


def before_writing(read: Callable[[], T]) -> T:
    """`read()`, finished before any of the arrays that it reads is overwritten with its results.

    The compiler would otherwise copy each such array whole, to write a small part of it.
    """
    return dispatch(lambda backend: backend.finish_first, read)


def leaf_keys(key: Array, leaves: Collection[int]) -> Arrays:
    """A key for rounding each of some leaves."""
    return dict(zip(leaves, _split_key(key, len(leaves)))) if leaves else {}


@functools.partial(jax.jit, static_argnums=1)
def _split_key(key: Array, count: int) -> list[Array]:
    return dispatch(lambda backend: backend.split_key, key, count)


def after(earlier: list[Array], x: Tree) -> Tree:
    """The scalar `x`, ready once the `earlier` ones are, on hardware where that saves a copy."""
    if not is_traced(x) or any(varying_axes(y) - varying_axes(x) for y in earlier):
        return x
    with scope(Mark.WAIT):
        return _wait(earlier, x)


class Serializer:
    """Makes large leaves run one after another, on hardware where that saves time or memory."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._earlier: list[Array] = []

    def wait(self, x: Array) -> Array:
        """`x`, ready once the last large leaf is done."""
        if not self._earlier or not self.covers(x):
            return x
        with scope(Mark.WAIT):
            return _wait(self._earlier, x)

    def done(self, x: Array, results: list[Array]) -> None:
        if self.covers(x):
            # One of its own size stands for all, since each wait adds to the compiler's work.
            self._earlier = [y for y in results if y.shape == x.shape][-1:] or results

    def covers(self, x: Array) -> bool:
        return self._enabled and cpu.is_worth_waiting_for(x)


@jax.jit
def _wait(earlier: list[Array], x: Array) -> Array:
    return dispatch(lambda backend: backend.add_dependency, earlier, x)
