"""The `Backend` table, which lists the jobs that are best done differently on different hardware.

Its defaults, defined here, suit most hardware. `cpu.py` and `accelerators.py` each replace a few,
and `dispatch.py` picks among them when a step is lowered. So no rule has to name a platform.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import numpy as np
from jax import Array, lax

from optx._arrays.branching import Cond, branch
from optx._arrays.rounding import GOLDEN
from optx._arrays.squares import Norm, one_pass_norm, one_sum_norm
from optx._config.arguments import Tree
from optx._versions import optimization_barrier, varying_axes

T = TypeVar("T")
Reduction: TypeAlias = Callable[[Array], Array]


def always_careful(plain: Reduction, careful: Reduction, x: Array) -> Array:
    return careful(x)


def as_it_is(x: Array) -> Array:
    return x


def no_dependency(earlier: list[Array], x: Array) -> Array:
    return x


def behind_barrier(function: Callable[[], T]) -> T:
    """Calls `function`, and keeps the compiler from fusing its work into what uses the results."""
    leaves, structure = jax.tree.flatten(function())
    # Under `shard_map`, JAX 0.10.2 types all the results of a barrier as varying if any operand is.
    # So arrays that vary along different axes get separate barriers. JAX 0.11.2 does not need this.
    for axes in dict.fromkeys(map(varying_axes, leaves)):
        alike = optimization_barrier(
            {i: x for i, x in enumerate(leaves) if varying_axes(x) == axes}
        )
        leaves = [alike.get(i, x) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, leaves)


def read_layer(x: Array, index: Array, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(x, index, 1, axis)


def split_key(key: Array, count: int) -> list[Array]:
    """Makes `count` keys for rounding, behind a barrier so that each is held in memory.

    Otherwise the compiler would compute each key inside the kernel that uses it. No two kernels
    would then be alike, and it would compile one for every leaf in place of one for every shape.
    """
    offsets = GOLDEN * np.arange(1, count + 1, dtype=np.uint32)
    return [key + offset for offset in optimization_barrier(list(offsets))]


@dataclasses.dataclass(frozen=True)
class Backend:
    """How one kind of hardware does each job. All give the same results, up to rounding."""

    # The names under which JAX lowers for it.
    platforms: tuple[str, ...]
    # Branches or selects, on a condition that says whether to update some of the state.
    cond: Cond = branch
    # Branches around work in which devices communicate.
    collective_cond: Cond = branch
    # Takes the joint norm of some arrays without overflow. The flag lets similar arrays share a
    # sum.
    norm: Callable[[list[Array], bool], Norm] = one_pass_norm
    # The same, for arrays such as updates, which should be measured without being written out.
    passing_norm: Callable[[list[Array], bool], Norm] = one_sum_norm
    # Returns a scalar in a form that lets the small leaves which read it share a kernel.
    scalar_for_small_leaves: Callable[[Array], Array] = as_it_is
    # Given `(plain, careful, x)`, returns `careful(x)`. It may use the faster `plain(x)` if that is
    # finite, since the two then agree.
    reduce: Callable[[Reduction, Reduction, Array], Array] = always_careful
    # Given `(earlier, x)`, returns `x`. It may delay the work on `x` until `earlier` is ready.
    add_dependency: Callable[[list[Array], Array], Array] = no_dependency
    # Calls a function, and finishes its work before anything that uses its results begins.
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
