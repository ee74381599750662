"""What a back end chooses, and the choices that suit most hardware."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import numpy as np
from jax import Array, lax

from optx._arrays.branching import Cond, branch
from optx._arrays.rounding import GOLDEN
from optx._arrays.sharding import varying_axes
from optx._arrays.squares import Norm, one_pass_norm, one_sum_norm
from optx._config.arguments import Tree

T = TypeVar("T")
Reduction: TypeAlias = Callable[[Array], Array]


def always_careful(plain: Reduction, careful: Reduction, x: Array) -> Array:
    return careful(x)


def as_it_is(x: Array) -> Array:
    return x


def no_dependency(earlier: list[Array], x: Array) -> Array:
    return x


def behind_barrier(function: Callable[[], T]) -> T:
    leaves, structure = jax.tree.flatten(function())
    # Under `shard_map`, one barrier would make a replicated array vary with the others.
    for axes in dict.fromkeys(map(varying_axes, leaves)):
        alike = lax.optimization_barrier(
            {i: x for i, x in enumerate(leaves) if varying_axes(x) == axes}
        )
        leaves = [alike.get(i, x) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, leaves)


def read_layer(x: Array, index: Array, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(x, index, 1, axis)


def split_key(key: Array, count: int) -> list[Array]:
    """`count` keys for rounding, each held in memory.

    Otherwise the compiler would work each out inside the kernel that uses it. No two kernels would
    then be alike, and it would compile one for every leaf in place of one for every shape.
    """
    offsets = GOLDEN * np.arange(1, count + 1, dtype=np.uint32)
    return [key + offset for offset in lax.optimization_barrier(list(offsets))]


@dataclasses.dataclass(frozen=True)
class Backend:
    """One kind of hardware's way to do each job. All give the same result, up to rounding."""

    # The names under which JAX lowers for it.
    platforms: tuple[str, ...]
    # Acts on a condition that guards a pass over some of the state.
    cond: Cond = branch
    # Branches around work in which devices communicate.
    collective_cond: Cond = branch
    # Takes the joint norm of some arrays without overflow. If asked, alike ones share a sum.
    norm: Callable[[list[Array], bool], Norm] = one_pass_norm
    # The same for arrays that are computed and used up in one kernel, such as updates.
    passing_norm: Callable[[list[Array], bool], Norm] = one_sum_norm
    # Gives the form of a scalar that small leaves should read.
    scalar_for_small_leaves: Callable[[Array], Array] = as_it_is
    # Reduces an array in one of two ways, of which the plain one is right wherever it is finite.
    reduce: Callable[[Reduction, Reduction, Array], Array] = always_careful
    # Holds the work on an array back until earlier arrays are ready.
    add_dependency: Callable[[list[Array], Array], Array] = no_dependency
    # Calls a function, none of whose work may be fused into that which uses its results.
    finish_first: Callable[[Callable[[], Tree]], Tree] = behind_barrier
    # Read and write an array at one index of an axis, in a loop over that axis.
    read_layer: Callable[[Array, Array, int], Array] = read_layer
    write_layer: Callable[[Array, Array, Array, int], Array] = lax.dynamic_update_slice_in_dim
    # Makes a key for each leaf.
    split_key: Callable[[Array, int], list[Array]] = split_key
    # A fast dtype for matrix products that need only a few digits.
    matmul_dtype: str = "float32"
    # Whether large leaves share stacks of matrices. If not, each finishes its step before the next.
    stacks_large_leaves: bool = True
    # The most elements that one device gets in a stack of matrices, unless one matrix has more.
    stack_size: int = 3 * 2**23
