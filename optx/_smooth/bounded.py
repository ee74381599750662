"""A direction within bounds, after Byrd, Lu, Nocedal and Zhu (1995) and Morales and Nocedal (2011).

Both stages minimise the model `m(z) = g·z + z·Bz/2`, where `z` is a move from the current point.
The first goes down the gradient, bent along the bounds, and so picks the elements that stay at a
bound. The second solves for the others.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.sharding import vary_like
from optx._smooth.box import Box
from optx._smooth.hessians import Compact, Dense
from optx._smooth.vectors import Vector, each, either

_MOST_PIECES = 40


def bounded_direction(hessian: Compact | Dense, grad: Vector, room: Box, guess: Array) -> Vector:
    """`guess` is about how far down the gradient the minimum lies."""
    down = grad * -1
    reach = room.reach(down)
    t = _cauchy_step(hessian, grad, room, reach, guess)
    cauchy = room.clip(down * t)
    free = each(lambda reach, a, b: (reach > t) & (a < b), reach, *room)
    held = each(lambda free, x, g: jnp.where(free | (g == 0), 0, x), free, room.ahead(down), grad)
    newton = held - hessian.solve(free, grad + hessian.times(held))

    # Clipping may turn it uphill. It then goes only as far as the first bound in its way.
    clipped, onwards = room.clip(newton), (newton - cauchy).where(free)
    share = jnp.minimum(room.seen_from(cauchy).reach(onwards).min(), 1)
    direction = either(grad @ clipped < 0, clipped, room.clip(cauchy + onwards * share))
    return either(grad @ direction < 0, direction, cauchy)


class _Bracket(NamedTuple):
    low: Array  # the model falls until here
    high: Array  # and rises from here
    t: Array
    passes: Array


def _cauchy_step(
    hessian: Compact | Dense, grad: Vector, room: Box, reach: Vector, guess: Array
) -> Array:
    """A minimum of the model along `clip(-t*grad)`, on which it is quadratic in pieces.

    The paper sorts the pieces and walks through them. This jumps to the minimum of the piece that
    it is on, which takes a few passes, and needs no sort across devices.
    """

    def narrow(b: _Bracket) -> _Bracket:
        moving = each(lambda x: x > b.t, reach)
        begins = each(lambda x: jnp.where(x > b.t, 0, x), reach).max()
        ends = each(lambda x: jnp.where(x > b.t, x, jnp.inf), reach).min()
        z, d = room.clip(grad * -b.t), (grad * -guess).where(moving)  # scaled against overflow
        bd = hessian.times(d)
        least = b.t - guess * (grad @ d + z @ bd) / (d @ bd)
        is_later, is_earlier = least > ends, ~(least >= begins)  # NaN if nothing moves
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
