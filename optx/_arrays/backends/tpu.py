"""A TPU, which takes a branch on the device, and so skips the memory that a step does not need.

Its factorisations are ordinary programs, which XLA compiles for each size. The default ones are
unrolled, and take minutes for a model's matrices. Those here are loops.
"""

import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.arithmetic import norm, square
from optx._arrays.backends.base import Backend
from optx._arrays.branching import branch

_MAX_SWEEPS = 30  # about ten are usual
_PANEL = 128  # columns: the width of the matrix unit


def jacobi_eigenvectors(matrix: Array) -> Array:
    """The eigenvectors of a Hermitian matrix, by Jacobi rotations on disjoint pairs of columns.

    JAX has this method too, but refuses it in an export whose platforms include a CPU.
    """
    size = len(matrix)
    half = (size + 1) // 2
    matrix = jnp.pad(matrix, (0, size % 2))  # no rotation mixes a zero column with another
    tolerance = jnp.finfo(matrix.dtype).eps * jnp.linalg.norm(matrix)

    def rotate(_: Array, factors: tuple[Array, Array]) -> tuple[Array, Array]:
        """Clears `a[i, half + i]` for every `i`."""
        a, v = factors
        coupling, gap = a.diagonal(half), (a.diagonal()[half:] - a.diagonal()[:half]).real / 2
        reach = gap + jnp.copysign(jnp.hypot(gap, abs(coupling)), gap)
        tangent = coupling / jnp.where(reach == 0, 1, reach).astype(a.dtype)
        cosine = lax.rsqrt(1 + square(tangent)).astype(a.dtype)
        sine = tangent * cosine

        def turn(x: Array) -> Array:
            left = cosine * x[:, :half] - sine.conj() * x[:, half:]
            right = sine * x[:, :half] + cosine * x[:, half:]
            if half == 1:
                return jnp.hstack([left, right])
            # A round robin: in one sweep each column meets every other, and returns to its place.
            return jnp.hstack(
                [left[:, :1], right[:, :1], left[:, 1:-1], right[:, 1:], left[:, -1:]]
            )

        return turn(turn(a).T.conj()), turn(v)

    def is_unfinished(carry: tuple[Array, tuple[Array, Array]]) -> Array:
        sweeps, (a, _) = carry
        return (sweeps < _MAX_SWEEPS) & (jnp.max(abs(jnp.triu(a, 1))) > tolerance)

    _, (a, v) = lax.while_loop(
        is_unfinished,
        lambda carry: (carry[0] + 1, lax.fori_loop(0, 2 * half - 1, rotate, carry[1])),
        (jnp.int32(0), (matrix, _identity_like(matrix))),
    )
    v = v[:size, jnp.argsort(a.diagonal()[:size].real)]
    return v / norm(v, 0).astype(v.dtype)  # the rounding of many cosines adds up


def q_factor_by_panels(matrix: Array, width: int = _PANEL) -> Array:
    """The Q of a square matrix, by Householder reflections on `width` columns at a time.

    XLA's own panels shrink, so it compiles a kernel for each. These all have one shape.
    """
    size = len(matrix)
    if size <= width:
        return jnp.linalg.qr(matrix)[0]
    padded = size + -size % width
    matrix = jnp.pad(matrix, (0, padded - size))
    rows, corner = jnp.arange(padded)[:, None], jnp.eye(padded, width, dtype=matrix.dtype)

    def product(*factors: Array) -> Array:
        return jnp.linalg.multi_dot(factors, precision=lax.Precision.HIGHEST)

    def reflect(index: Array, factors: tuple[Array, Array]) -> tuple[Array, Array]:
        q, r = factors
        done = index * width
        # The finished rows are rolled to the bottom and cleared, where no reflection touches them.
        panel = jnp.roll(lax.dynamic_slice_in_dim(r, done, width, axis=1), -done, axis=0)
        packed, tau = jnp.linalg.qr(jnp.where(rows < padded - done, panel, 0), mode="raw")
        v = jnp.roll(jnp.tril(packed.T, -1) + corner, done, axis=0)
        # The panel's reflections, taken together, are I - V T V'.
        overlaps = tau[:, None] * product(v.T.conj(), v)
        t = lax.linalg.triangular_solve(overlaps, jnp.diag(tau), left_side=True, unit_diagonal=True)
        return q - product(q, v, t, v.T.conj()), r - product(v, t.T.conj(), v.T.conj(), r)

    factors = lax.fori_loop(0, padded // width, reflect, (_identity_like(matrix), matrix))
    return factors[0][:size, :size]


def _identity_like(matrix: Array) -> Array:
    # Under shard_map, a loop's first value must already vary from device to device.
    return jnp.where(False, matrix, jnp.eye(len(matrix), dtype=matrix.dtype))


TPU = Backend(
    ("tpu",),
    cond=branch,
    matmul_dtype="bfloat16",
    eigenvectors=jacobi_eigenvectors,
    q_factor=q_factor_by_panels,
)
