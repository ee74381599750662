"""The self-scaled Broyden method, which keeps a dense inverse Hessian."""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array

from optx._arrays.dtypes import scalar_dtype
from optx._config.arguments import Size
from optx._core.plan import REINITIALISE
from optx._smooth.method import Memory, QuasiNewton, SearchState, Secant, secant_scale
from optx._smooth.vectors import Box, Vector, contract, either
from optx._trees.leaves import Arrays


class ssbroyden(QuasiNewton):
    """The self-scaled Broyden method, with the search of `lbfgs`, and used in the same way.

    It suits small, badly conditioned problems in float64, such as physics-informed networks (Urbán,
    Stefanou and Pons, 2025). With `s` and `y` the changes in the parameters and the gradient:

        w = s/(s·y) - Hy/(y·Hy)
        H = (H - Hy Hyᵀ/(y·Hy) + φ (y·Hy) wwᵀ)/τ + ssᵀ/(s·y)

    It chooses `τ` and `φ` at each step. If both were 1, this would be BFGS.

    Args:
        max_size: The most parameters that `init` accepts, since `H` has their number squared.

    Examples:
        >>> loss = lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
        >>> print(optx.minimize(loss, jnp.zeros(2), optx.ssbroyden()).params.round(3))
        [1. 1.]
    """

    _: KW_ONLY
    max_size: Size = 20_000

    def _empty(self, params: Arrays) -> tuple[dict[str, Arrays], Array]:
        size, dtype = sum(x.size for x in params.values()), scalar_dtype(params.values())
        if size > self.max_size:
            raise ValueError(
                f"ssbroyden: {size:,} parameters are more than max_size={self.max_size:,}. Its "
                f"matrix would take {size**2 * dtype.itemsize / 1e9:.3g} GB. Use lbfgs, or raise "
                "max_size."
            )
        return {}, jnp.zeros((size, size), dtype)

    def _check_size(self, state: SearchState, size: int) -> None:
        if len(state.curvature) < size:
            raise ValueError(f"The state of ssbroyden is for fewer parameters. {REINITIALISE}")

    def _direction(self, memory: Memory, grad: Vector, room: Box | None) -> Vector:
        newton = grad.like(contract(memory.curvature, _padded(grad, memory), 1)[: grad.size])
        return either(memory.age > 0, newton * -1, memory.downhill(grad))

    def _learn(self, memory: Memory, secant: Secant) -> Memory:
        s, y = _padded(secant.s, memory), _padded(secant.y, memory)
        sy, is_new = secant.sy, memory.age == 0
        first = secant.scale  # the diagonal that it starts from
        if memory.units is not None:
            # Padding must not divide by zero below.
            units = _padded(memory.units, memory, 1)
            first = units * secant_scale(secant.y * memory.units, sy) * units
        hy = jnp.where(is_new, first * y, contract(memory.curvature, y, 1))
        yhy = jnp.sum(y * hy)
        sbs = jnp.where(is_new, jnp.sum(s / first * s), secant.sbs)
        tau, phi = _scalings(yhy / sy, sbs / sy, secant.s.size)
        w = s / sy - hy / yhy

        # Only numbers and vectors are selected, so the matrix is read and written once, in place.
        is_usable = secant.is_usable & (yhy > 0) & jnp.isfinite(yhy)
        weights = [-1 / (tau * yhy), phi * yhy / tau, 1 / sy]
        kept = jnp.where(is_usable, jnp.where(is_new, 0, 1 / tau), 1)
        diagonal = jnp.where(is_usable & is_new, first / tau, 0)
        h = kept * memory.curvature + jnp.atleast_2d(diagonal) * jnp.eye(len(s), dtype=s.dtype)
        for weight, v in zip(weights, (hy, w, s)):
            h += jnp.outer(*either(is_usable, (weight * v, v), (0, 0)))
        return memory._replace(curvature=h)


def _padded(v: Vector, memory: Memory, fill: float = 0) -> Array:
    """`init` also made room for leaves that turn out to have no gradient."""
    return jnp.pad(v.flat(), (0, len(memory.curvature) - v.size), constant_values=fill)


def _scalings(h: Array, b: Array, size: int) -> tuple[Array, Array]:
    """`τ` and `φ`, from `h = y·Hy/(s·y)` and `b = s·H⁻¹s/(s·y)`."""
    a = b * h - 1
    rho = jnp.minimum(1, h * (1 - jnp.sqrt(a / (1 + a))))
    theta = jnp.maximum((rho - 1) / a, jnp.minimum(1 / rho, (1 - b) / b))
    sigma = 1 + a * theta
    root, most = abs(sigma) ** (-1 / max(size - 1, 1)), jnp.minimum(1, 1 / b)
    tau = jnp.where(theta > 0, most * jnp.minimum(root, 1 / theta), jnp.minimum(most * root, sigma))
    # `a` is 0 where the step was along an axis of the curvature. Any `φ` is then the same.
    is_sound = (a > 100 * jnp.finfo(a.dtype).eps) & (tau > 0) & (sigma > 0)
    return either(is_sound, (tau, (1 - theta) / sigma), (1, 1))
