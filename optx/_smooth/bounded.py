"""The search direction of L-BFGS-B, which `lbfgs` uses when it has bounds.

Near the current point, the loss is modelled as `m(z) = g·z + z·Bz/2`, where `z` is a move and `B`
is L-BFGS's estimate of the Hessian. Without bounds only the inverse of `B` is needed. Here we need
`B` itself, and `Compact` and `Dense` are two ways to hold it.

`bounded_direction` minimises the model in two stages, after Byrd, Lu, Nocedal and Zhu (1995) and
Morales and Nocedal (2011). The first goes down the gradient, stopping each element at its bound,
until the model no longer falls. That is the Cauchy point. The second keeps the elements that have
stopped at their bounds, and solves for the others.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.sharding import vary_like
from optx._smooth.vectors import Box, Vector, contract, each, either

_MOST_PIECES = 40  # the most pieces of the path that `_cauchy_step` visits


class Pairs(NamedTuple):
    """L-BFGS's memory of its last steps, as a ring buffer: step `k` is in row `k % size`."""

    s: Vector  # the changes in the parameters, stacked
    y: Vector  # the changes in the gradient, stacked
    sy: Array  # the dot product of each pair
    age: Array  # how many pairs have been stored, including those since overwritten

    def oldest_first(self) -> tuple[Array, Array]:
        """The row numbers from the oldest to the newest, and whether each row has been filled."""
        size = len(self.sy)
        numbers = self.age - size + jnp.arange(size, dtype=jnp.int32)
        return numbers % size, numbers >= 0


class Compact:
    """`B` in low-rank form, whose size grows only linearly with the number of parameters.

    `B = θI - W K⁻¹ Wᵀ`, with `W = [Y, θS]` (Byrd, Nocedal and Schnabel, 1994).
    """

    def __init__(self, pairs: Pairs, theta: Array) -> None:
        self._s, self._y, self._theta = pairs.s, pairs.y, theta
        rows, is_used = pairs.oldest_first()
        self._used = jnp.tile(jnp.roll(is_used, rows[0]), 2)
        rank = jnp.roll(jnp.arange(len(rows)), rows[0])
        below = jnp.where(rank[:, None] > rank, _products(pairs.s, pairs.y), 0)
        corner = theta * _products(pairs.s, pairs.s)
        self._k = jnp.block([[-jnp.diag(pairs.sy), below.T], [below, corner]])
        # Steps shrink by many orders of magnitude on the way to a minimum, which makes K badly
        # conditioned. So it is scaled to have a diagonal of size 1 before it is factorised.
        self._scale = jnp.where(self._used, lax.rsqrt(abs(jnp.diag(self._k))), 0)
        self._factors = self._factorised(self._k)

    def times(self, v: Vector) -> Vector:
        return v * self._theta - self._through(self._factors, v)

    def solve(self, free: Vector, v: Vector) -> Vector:
        """Solves `Bx = v` in only the `free` rows and columns, by Woodbury's identity."""
        s, y, theta = self._s.where(free), self._y.where(free), self._theta
        sy = _products(s, y)
        wtw = jnp.block([[_products(y, y) / theta, sy.T], [sy, theta * _products(s, s)]])
        correction = self._through(self._factorised(self._k - wtw), v.where(free))
        return (v + correction * (1 / theta)).where(free) * (1 / theta)

    def _factorised(self, k: Array) -> tuple[Array, Array]:
        """The LU factors of `k` after scaling, with the identity in the rows not yet filled."""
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
    """`B` as a full matrix, which is smaller than `Compact` when there are few parameters."""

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
        """Solves `Bx = v` in only the `free` rows and columns."""
        mask, identity = free.flat(), jnp.eye(len(self._b), dtype=self._b.dtype)
        b = jnp.where(mask[:, None] & mask, self._b, identity)
        return v.like(jnp.linalg.solve(b, v.where(free).flat()))


def _products(a: Vector, b: Vector) -> Array:
    """The dot product of each row of one stack with each row of another."""
    products = each(lambda x, y: contract(x, y, [list(range(1, x.ndim))] * 2), a, b).leaves
    return sum(products[1:], products[0])


# The direction


def bounded_direction(hessian: Compact | Dense, grad: Vector, room: Box, guess: Array) -> Vector:
    """A move that lowers the model and stays within the bounds.

    Args:
        hessian: The model's `B`.
        grad: The gradient at the current point.
        room: The bounds, measured from the current point.
        guess: Roughly the multiple of `-grad` at which the minimum lies.
    """
    down = grad * -1
    reach = room.reach(down)
    t = _cauchy_step(hessian, grad, room, reach, guess)
    cauchy = room.clip(down * t)
    free = each(lambda reach, a, b: (reach > t) & (a < b), reach, *room)
    held = each(lambda free, x, g: jnp.where(free | (g == 0), 0, x), free, room.ahead(down), grad)
    newton = held - hessian.solve(free, grad + hessian.times(held))

    # Clipping the Newton step to the bounds may turn it uphill. In that case, go from the Cauchy
    # point towards it only as far as the first bound. If that is uphill too, use the Cauchy point.
    clipped, onwards = room.clip(newton), (newton - cauchy).where(free)
    share = jnp.minimum(room.seen_from(cauchy).reach(onwards).min(), 1)
    direction = either(grad @ clipped < 0, clipped, room.clip(cauchy + onwards * share))
    return either(grad @ direction < 0, direction, cauchy)


class _Bracket(NamedTuple):
    """An interval of `t` that holds a minimum of the model."""

    low: Array  # the model is falling just before this
    high: Array  # the model is not falling just after this
    t: Array  # where to look next
    passes: Array


def _cauchy_step(
    hessian: Compact | Dense, grad: Vector, room: Box, reach: Vector, guess: Array
) -> Array:
    """Finds a `t` at which the model has a minimum along the path `clip(-t * grad)`.

    The path bends each time an element reaches its bound, and the model is quadratic on each piece
    between two bends. The paper sorts the bends and walks through them. This instead jumps to the
    minimum of the current piece's quadratic, and narrows a bracket until that minimum lies within
    its own piece. It takes a few passes, and needs no sort across devices.
    """

    def narrow(b: _Bracket) -> _Bracket:
        moving = each(lambda x: x > b.t, reach)
        begins = each(lambda x: jnp.where(x > b.t, 0, x), reach).max()
        ends = each(lambda x: jnp.where(x > b.t, x, jnp.inf), reach).min()
        # `d` is the direction of this piece. Scaling it by `guess` keeps `d·Bd` from overflowing.
        z, d = room.clip(grad * -b.t), (grad * -guess).where(moving)
        bd = hessian.times(d)
        least = b.t - guess * (grad @ d + z @ bd) / (d @ bd)
        # If no element still moves, `least` is NaN, and the negation makes that count as earlier.
        is_later, is_earlier = least > ends, ~(least >= begins)
        low = jnp.where(is_later, ends, jnp.where(is_earlier, b.low, least))
        high = jnp.where(is_later, b.high, jnp.where(is_earlier, begins, least))
        is_within = (low <= least) & (least < high)
        return _Bracket(low, high, jnp.where(is_within, least, (low + high) / 2), b.passes + 1)

    start = _Bracket(jnp.zeros_like(guess), jnp.full_like(guess, jnp.inf), guess * 0, jnp.int32(0))
    return lax.while_loop(
        lambda b: (b.low < b.high) & (b.passes < _MOST_PIECES),
        narrow,
        vary_like(start, grad.leaves, None),
    ).low
