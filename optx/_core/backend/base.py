"""What a back end chooses, and the choices that suit most hardware."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from optx._core.backend.sharding import is_placed_by_compiler, varying_axes
from optx._core.config.arguments import Tree, is_traced
from optx._core.numerics.arithmetic import no_update, square
from optx._core.numerics.dtypes import wide_dtype, widen
from optx._core.numerics.rounding import GOLDEN

T = TypeVar("T")
# Adds up one number for each array, and over the devices that hold other parts of them.
Total: TypeAlias = Callable[[list[Array]], Array]
Reduction: TypeAlias = Callable[[Array], Array]
_LONG_ROW = 256  # long enough that a sum for each row takes next to no memory


class Norm(NamedTuple):
    """`scaled / rescale`: two parts, since finite gradients can have a norm that overflows."""

    scaled: Array
    rescale: Array

    @property
    def value(self) -> Array:
        return self.scaled / self.rescale


class Cond(Protocol):
    def __call__(
        self, condition: Array, then: Callable[[], T], otherwise: Callable[[], T]
    ) -> T: ...


def branch(condition: Array | bool, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """Runs only one of two functions."""
    if is_traced(condition):
        return lax.cond(condition, then, otherwise)
    return then() if condition else otherwise()  # without jit, `cond` would compile every call


HOLD = "optx_hold"


def hold(gate: Array | bool, new: Array, old: Array | None) -> Array:
    """`new` if `gate` is true, else `old`, for which None stands for a zero update.

    `program/skips.py` may move this select up to anything computed since `gate`. So pass a copy of
    the condition that was made just before the work that it decides on.
    """
    if new is old or 0 in jnp.shape(new):
        return new
    if is_traced(gate):
        return optx_hold(gate, new, old)
    return new if gate else no_update(new) if old is None else old


@jax.jit
def optx_hold(gate: Array, new: Array, old: Array | None) -> Array:
    return jnp.where(gate, new, no_update(new) if old is None else old)


def select(condition: Array | bool, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """Runs both functions, and keeps the result of one."""
    old, gate = otherwise(), jnp.copy(condition)
    return jax.tree.map(functools.partial(hold, gate), then(), old)


def far_from_one(dtype: DTypeLike) -> float:
    """A power of two that brings squares which underflow or overflow back into range."""
    return 2.0 ** (jnp.finfo(dtype).maxexp * 11 // 16)


def rescale_for(sum_of_squares: Array) -> Array:
    """1 if the squares were in range, else the factor with which to measure again."""
    far, one = far_from_one(sum_of_squares.dtype), jnp.ones_like(sum_of_squares)
    rescale = jnp.where(sum_of_squares < 1 / far, far, one)
    return jnp.where(jnp.isfinite(sum_of_squares), rescale, 1 / far)


def _unknown_factors(far: float, near: float, dtype: DTypeLike) -> tuple[Array, Array, Array]:
    """Two factors and a zero, for squaring `x*factor + zero`.

    If it knew the factor or `x`, XLA would square the bare factor, which overflows.
    """
    return lax.optimization_barrier(tuple(np.array([far, near, 0], dtype)))


def one_pass_norm(arrays: list[Array], total: Total, batch: int = 1) -> Norm:
    """Sums the squares at three scales in one read, and keeps the sum that is in range."""
    dtype = total([]).dtype
    far = far_from_one(dtype)
    factors = _unknown_factors(far, 1 / far, dtype)
    parts = [_sums_at_three_scales(xs, factors) for xs in _batches(arrays, batch)]
    return from_three_scales(*(total([part[i] for part in parts]) for i in range(3)))


def from_three_scales(plain: Array, raised: Array, lowered: Array) -> Norm:
    rescale = rescale_for(plain)
    chosen = jnp.where(rescale > 1, raised, jnp.where(rescale < 1, lowered, plain))
    return Norm(jnp.sqrt(chosen), rescale)


def to_three_scales(norm: Norm) -> Array:
    far = far_from_one(norm.scaled.dtype)
    ratios = np.array([1, far, 1 / far], norm.scaled.dtype) / norm.rescale
    return square(lax.optimization_barrier(ratios) * norm.scaled)


@jax.jit(static_argnums=1)
def three_scales_by_row(x: Array, dtype: DTypeLike) -> Array:
    """The sums of `one_pass_norm` for each index of the first axis, in three columns."""
    far, x = far_from_one(dtype), x.astype(jnp.promote_types(wide_dtype(x), dtype))
    *factors, zero = _unknown_factors(far, 1 / far, dtype)
    scaled = x, *(x * factor + zero for factor in factors)
    return jnp.stack([jnp.sum(square(y), range(1, x.ndim)) for y in scaled], -1)


def one_sum_norm(arrays: list[Array], total: Total, batch: int = 1) -> Norm:
    """A norm of 1e-26 or more from a single sum, which is all that XLA fuses with other results.

    The sum is complex, and its two parts are the squares at two scales.
    """
    dtype = total([]).dtype
    exponent = np.finfo(dtype).maxexp
    far, near, zero = _unknown_factors(2.0 ** (exponent // 3), 2.0 ** (-exponent // 2), dtype)
    sums = []
    for x in map(widen, arrays):
        squares = lax.complex(*(square(x * factor + zero).astype(dtype) for factor in (far, near)))
        # By rows first. XLA would otherwise reshape the array, and could not step it in place.
        sums.append(jnp.sum(lax.optimization_barrier(squares.sum(-1)) if x.ndim > 1 else squares))
    raised, lowered = total([x.real for x in sums]), total([x.imag for x in sums])
    fits = jnp.isfinite(raised)
    return Norm(jnp.sqrt(jnp.where(fits, raised, lowered)), jnp.where(fits, far, near))


def _batches(arrays: list[Array], size: int) -> list[list[Array]]:
    """Arrays that can add their squares element by element, and then share one sum."""
    groups = collections.defaultdict(list)
    for i, x in enumerate(arrays):
        groups[i if x.ndim > 1 and is_placed_by_compiler(x) else jax.typeof(x)].append(x)
    return [xs[i : i + size] for xs in groups.values() for i in range(0, len(xs), size)]


@jax.jit
def _sums_at_three_scales(batch: list[Array], factors: tuple[Array, ...]) -> tuple[Array, ...]:
    batch = [x.astype(jnp.promote_types(wide_dtype(x), factors[0].dtype)) for x in batch]
    far, near, zero = (jnp.broadcast_to(factor, batch[0].shape) for factor in factors)
    scaled = batch, [x * far + zero for x in batch], [x * near + zero for x in batch]
    squares = [functools.reduce(jnp.add, map(square, arrays)) for arrays in scaled]
    x = squares[0]
    if x.ndim > 1 and isinstance(x.shape[-1], int) and x.shape[-1] >= _LONG_ROW:
        # A large sum takes two kernels. This way the three share the second.
        rows = jnp.stack([jnp.sum(y, -1) for y in squares])
        return tuple(jnp.sum(rows, range(1, x.ndim)))
    return tuple(map(jnp.sum, squares))


def always_careful(plain: Reduction, careful: Reduction, x: Array) -> Array:
    return careful(x)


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


def eigenvectors(matrix: Array) -> Array:
    return jnp.linalg.eigh(matrix)[1]


def q_factor(matrix: Array) -> Array:
    return jnp.linalg.qr(matrix)[0]


@dataclasses.dataclass(frozen=True)
class Backend:
    """One kind of hardware's way to do each job. All give the same result, up to rounding."""

    # The names under which JAX lowers for it.
    platforms: tuple[str, ...]
    # Acts on a condition that guards a pass over some of the state.
    cond: Cond = branch
    # Takes the joint norm of some arrays, without overflow or underflow.
    # Up to the given number of them may share a kernel.
    norm: Callable[[list[Array], Total, int], Norm] = one_pass_norm
    # Takes the norm of arrays that are computed and used up in one kernel, such as updates.
    passing_norm: Callable[[list[Array], Total, int], Norm] = one_sum_norm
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
    # The fastest dtype whose matrix products are about as exact as its default ones in float32.
    matmul_dtype: str = "float32"
    # Whether large leaves share stacks of matrices. If not, each finishes its step before the next.
    stacks_large_leaves: bool = True
    # The most elements that one device gets in a stack of matrices, unless one matrix has more.
    stack_size: int = 3 * 2**23
    # The eigenvectors of a Hermitian matrix, as columns, from the smallest eigenvalue up.
    eigenvectors: Callable[[Array], Array] = eigenvectors
    # The Q of a square matrix's QR factorisation.
    q_factor: Callable[[Array], Array] = q_factor
