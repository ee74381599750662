"""The back end for a CPU.

XLA's CPU compiler makes one loop for each result, and writes out any array that two loops share. It
also removes optimization barriers before it fuses loops. Most of this module works around those
habits, to keep temporaries out of memory.

These are workarounds for the XLA in JAX 0.10.2. `tests/integration/test_compiled.py` checks them
through the scratch memory that they save.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optx._arrays.arithmetic import square
from optx._arrays.backends.base import Backend, Reduction, read_layer
from optx._arrays.branching import branch
from optx._arrays.dtypes import is_narrow, scalar_dtype, widen
from optx._arrays.rounding import GOLDEN
from optx._arrays.sharding import is_explicit
from optx._arrays.squares import Norm, one_pass_norm, rescale_for, tiny_joined
from optx._config.arguments import Tree, is_traced
from optx._versions import optimization_barrier

_LARGE = 2**16  # elements; smaller leaves are better run side by side


def _is_large(x: Array) -> bool:
    return isinstance(x.size, int) and x.size > _LARGE


def is_worth_waiting_for(x: Array) -> bool:
    """Whether `x` is large enough to be ordered, and not on a mesh."""
    # On a mesh, each wait would be a collective.
    return is_traced(x) and _is_large(x) and jax.typeof(x).sharding.mesh.size <= 1


def add_dependency(earlier: list[Array], x: Array) -> Array:
    """Returns `x`, made to depend on one element of each of the `earlier` arrays.

    The runtime starts loops in the order that they become ready: the moments of every leaf, then
    every parameter. So each moment has left the cache by the time that it is read back, and the
    temporaries of all leaves are alive at once. Making each leaf wait for the one before avoids
    both.
    """
    numbers = [y for y in earlier if y.size and jnp.issubdtype(y.dtype, jnp.number)]
    if not numbers:
        return x
    # The barriers keep XLA from recomputing those elements, or testing them in the next loop.
    corners = [y[(0,) * y.ndim] for y in optimization_barrier(lax.stop_gradient(numbers))]
    probe = sum(y.real.astype(jnp.float32) for y in corners)
    never = optimization_barrier((probe < 0) & (probe > 0))
    return jnp.where(never, 0, x)


def careful_if_needed(plain: Reduction, careful: Reduction, x: Array) -> Array:
    """Tries the `plain` reduction first, and runs the `careful` one only if that is not finite.

    XLA sums plain squares twice as fast as squares that are scaled first.
    """
    if not is_worth_waiting_for(x):
        return careful(x)
    result = plain(x)
    return branch(jnp.isfinite(result).all(), lambda: result, lambda: careful(x))


def two_pass_norm(arrays: list[Array], together: bool) -> Norm:
    """Sums the plain squares, and reads the arrays again only if that sum is out of range.

    In float32 that happens if the norm is above about 1e19, below about 1e-13, or not finite.
    """
    # For one small array, a branch costs more than it saves. On an explicit mesh, JAX 0.10.2 and
    # 0.11.2 can fail to `vmap` a branch.
    if (len(arrays) <= 1 and not any(map(_is_large, arrays))) or is_explicit(arrays):
        return one_pass_norm(arrays)
    arrays = tiny_joined(arrays) if together else arrays
    plain = _sum_of_squares(arrays, None)
    rescale = rescale_for(plain)
    exact = branch(rescale != 1, lambda: _sum_of_squares(arrays, rescale), lambda: plain)
    return Norm(jnp.sqrt(exact), rescale)


def _sum_of_squares(arrays: list[Array], rescale: Array | None) -> Array:
    """The sum over all the arrays, which are first multiplied by `rescale` if it is given.

    XLA writes a float16 array out in float32 before it sums it. Large ones therefore take turns, so
    that only one such copy exists at a time.
    """
    total, earlier = jnp.zeros((), scalar_dtype(arrays)), list[Array]()
    for x in arrays:
        waits = x.dtype == jnp.float16 and is_worth_waiting_for(x)
        part = _sum_for_one(x, rescale, earlier if waits else [])
        total, earlier = total + part, [part] if waits else earlier
    return total


@jax.jit
def _sum_for_one(x: Array, rescale: Array | None, earlier: list[Array]) -> Array:
    x = add_dependency(earlier, x)
    if rescale is not None or is_narrow(x):
        # Without the barrier, XLA would share the widened array or the broadcast factor with other
        # work, and so write it out.
        x, rescale = optimization_barrier((x, rescale))
    return jnp.sum(square(widen(x) if rescale is None else widen(x) * rescale))


def in_a_branch(function: Callable[[], Tree]) -> Tree:
    """Calls `function` in a branch that is always taken, so that nothing is fused with it.

    A barrier would not do, since XLA removes those before it fuses loops.
    """
    always = optimization_barrier(True)
    return lax.cond(always, function, lambda: jax.tree.map(jnp.zeros_like, function()))


def read_as_bits(x: Array, index: Array, axis: int) -> Array:
    """Reads one layer, treating a 16-bit float array as integers.

    XLA would widen all of a 16-bit float array to read or write a part. It leaves integers alone.
    """
    if not _is_half(x):
        return read_layer(x, index, axis)
    x, index = optimization_barrier((x, index))  # so that the cast stays inside the loop
    return read_layer(x.view(jnp.uint16), index, axis).view(x.dtype)


def write_as_bits(x: Array, layer: Array, index: Array, axis: int) -> Array:
    """Writes one layer, treating a 16-bit float array as integers, as `read_as_bits` does."""
    bits = jnp.uint16 if _is_half(x) else x.dtype
    return lax.dynamic_update_slice_in_dim(x.view(bits), layer.view(bits), index, axis).view(
        x.dtype
    )


def _is_half(x: Array) -> bool:
    return x.dtype in (jnp.bfloat16, jnp.float16)


def split_key(key: Array, count: int) -> list[Array]:
    """Makes the same keys as the default `split_key`, except for about one in a billion.

    The default's barrier would be gone before loops are fused, so a remainder takes its place.
    """
    return [_key_at(key, offset) for offset in GOLDEN * np.arange(1, count + 1, dtype=np.uint32)]


@jax.jit
def _key_at(key: Array, offset: Array) -> Array:
    # XLA does not copy a remainder into the loops that use it, so leaves of one shape share a loop.
    return lax.rem(key + offset, np.uint32(2**32 - 5))


CPU = Backend(
    ("cpu",),
    cond=branch,
    norm=two_pass_norm,
    passing_norm=two_pass_norm,
    reduce=careful_if_needed,
    add_dependency=add_dependency,
    finish_first=in_a_branch,
    read_layer=read_as_bits,
    write_layer=write_as_bits,
    split_key=split_key,
    # A large matrix keeps every core busy by itself, and stays in the cache.
    stacks_large_leaves=False,
    stack_size=_LARGE,
)
