"""L-BFGS's estimate of the Hessian, `B`, which a step within bounds needs besides its inverse."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optx._smooth.vectors import Vector, contract, each


class Pairs(NamedTuple):
    """Stacks of changes in the parameters and in the gradient. The `k`th is in row `k % size`."""

    s: Vector
    y: Vector
    sy: Array
    age: Array

    def oldest_first(self) -> tuple[Array, Array]:
        """The rows, and whether each is in use."""
        size = len(self.sy)
        numbers = self.age - size + jnp.arange(size, dtype=jnp.int32)
        return numbers % size, numbers >= 0


class Compact:
    """`B = θI - W K⁻¹ Wᵀ`, with `W = [Y, θS]` (Byrd, Nocedal and Schnabel, 1994)."""

    def __init__(self, pairs: Pairs, theta: Array) -> None:
        self._s, self._y, self._theta = pairs.s, pairs.y, theta
        rows, is_used = pairs.oldest_first()
        self._used = jnp.tile(jnp.roll(is_used, rows[0]), 2)
        rank = jnp.roll(jnp.arange(len(rows)), rows[0])
        below = jnp.where(rank[:, None] > rank, _products(pairs.s, pairs.y), 0)
        corner = theta * _products(pairs.s, pairs.s)
        self._k = jnp.block([[-jnp.diag(pairs.sy), below.T], [below, corner]])
        # Steps shrink by many orders of magnitude on the way to a minimum.
        self._scale = jnp.where(self._used, lax.rsqrt(abs(jnp.diag(self._k))), 0)
        self._factors = self._factorised(self._k)

    def times(self, v: Vector) -> Vector:
        return v * self._theta - self._through(self._factors, v)

    def solve(self, free: Vector, v: Vector) -> Vector:
        """`B⁻¹v` for the `free` rows and columns, by Woodbury's identity."""
        s, y, theta = self._s.where(free), self._y.where(free), self._theta
        sy = _products(s, y)
        wtw = jnp.block([[_products(y, y) / theta, sy.T], [sy, theta * _products(s, s)]])
        correction = self._through(self._factorised(self._k - wtw), v.where(free))
        return (v + correction * (1 / theta)).where(free) * (1 / theta)

    def _factorised(self, k: Array) -> tuple[Array, Array]:
        scaled = self._scale[:, None] * k * self._scale
        in_use = self._used[:, None] & self._used
        return jax.scipy.linalg.lu_factor(jnp.where(in_use, scaled, jnp.eye(len(k), dtype=k.dtype)))

    def _through(self, factors: tuple[Array, Array], v: Vector) -> Vector:
        """`W K⁻¹ Wᵀ v`."""
        row = each(lambda x: x[None], v)
        wtv = jnp.append(_products(self._y, row), self._theta * _products(self._s, row))
        a, b = jnp.split(self._scale * jax.scipy.linalg.lu_solve(factors, self._scale * wtv), 2)
        return each(
            lambda y, s: (contract(a, y, 1) + contract(self._theta * b, s, 1)).astype(y.dtype),
            self._y,
            self._s,
        )


class Dense:
    """`B` itself, which for a few parameters is the smaller form."""

    def __init__(self, pairs: Pairs, theta: Array) -> None:
        rows, is_used = pairs.oldest_first()
        s, y = (jax.vmap(Vector.flat)(x)[rows] for x in (pairs.s, pairs.y))

        def update(b: Array, pair: tuple[Array, ...]) -> tuple[Array, None]:
            s, y, sy, is_used = pair
            bs = jnp.sum(b * s, 1)
            new = b - jnp.outer(bs, bs / jnp.sum(bs * s)) + jnp.outer(y, y / sy)
            return jnp.where(is_used, new, b), None

        start = theta * jnp.eye(s.shape[1], dtype=theta.dtype)
        self._b, _ = lax.scan(update, start, (s, y, pairs.sy[rows], is_used))

    def times(self, v: Vector) -> Vector:
        return v.like(jnp.sum(self._b * v.flat(), 1))

    def solve(self, free: Vector, v: Vector) -> Vector:
        mask, identity = free.flat(), jnp.eye(len(self._b), dtype=self._b.dtype)
        b = jnp.where(mask[:, None] & mask, self._b, identity)
        return v.like(jnp.linalg.solve(b, v.where(free).flat()))


def _products(a: Vector, b: Vector) -> Array:
    """The dot product of each row of one stack with each row of another."""
    products = each(lambda x, y: contract(x, y, [list(range(1, x.ndim))] * 2), a, b).leaves
    return sum(products[1:], products[0])
