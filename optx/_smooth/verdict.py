"""Whether a point is a minimum, as nearly as its dtype can tell.

No size of gradient can say so, since that has the units of the loss and of each parameter. So this
looks at the loss near the point. It *probes*: it moves every element downhill by a few roundings,
and then further and further, until that element's slope has turned. The point is a minimum if

1. every slope turns close by,
2. going that far would gain no more than rounding does to the loss, which the probes measure too,
3. and further out the slopes keep growing, as they do in a bowl and do not at a kink or a plateau.

All elements move at once, so the number of probes hardly depends on the number of parameters.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.dtypes import cast
from optx._arrays.sharding import vary_like
from optx._smooth.vectors import Vector, each, either

_FIRST = 4  # the first probe moves each element by this many roundings
_GROWTH = 8  # each probe goes this many times as far as the one before
_FURTHEST = 1 / 8  # a slope must turn within this share of its element's size
_BEYOND = 64  # the last probe goes this many times as far as the turn
_STEEPER = 4  # and must find the slope this many times as steep
VISIBLE = 32  # a change in the loss is real if it is this many times the measured rounding


class Point(NamedTuple):
    x: Vector
    value: Array
    grad: Vector  # less what is frozen, or held back by a bound


class Verdict(NamedTuple):
    is_minimum: Array
    noise: Array  # how much rounding changes the loss
    units: Vector  # lengths along which the loss curves about equally
    evaluations: Array


class _Probing(NamedTuple):
    distance: Vector  # how far each element went when its slope turned, or is to go next
    is_open: Vector  # the elements whose slope has yet to turn
    change: Vector  # of each element's slope, over that distance
    noise: Array
    lowest: Array
    is_bowl: Array
    evaluations: Array
    goes_on: Array


def resolution(x: Array, typical: Array) -> Array:
    """The least change that counts. Floats grow ever denser towards 0, so it needs a floor."""
    info = jnp.finfo(x.dtype)
    return jnp.maximum(info.eps * jnp.maximum(abs(x), info.eps * typical), info.tiny)


def examine(
    probe: Callable[[Vector], Point],
    at: Point,
    heading: Vector,
    typical: Vector,
    eps: float,
    is_wanted: Array,
) -> Verdict:
    """Judges a point.

    Args:
        probe: Evaluates the loss at the allowed point that is nearest to a given one.
        at: The point to judge.
        heading: The way downhill for each element, as 1 or -1.
        typical: A size for each element, which serves where it is now about 0.
        eps: The precision of the loss's dtype.
        is_wanted: If false, nothing is evaluated, and the point does not count as a minimum.
    """
    slope, least = each(abs, at.grad), each(resolution, at.x, typical)
    size = each(lambda x, typical: jnp.maximum(abs(x), typical), at.x, typical)
    # Within this distance a smooth loss is a parabola, so all that departs from one is rounding.
    near = each(lambda x: x * jnp.finfo(x.dtype).eps ** -0.5, least)

    def wide(x: Array) -> Array:
        return cast(x, at.value.dtype)

    def last_distance(turn: Array, near: Array, slope: Array, size: Array) -> Array:
        from_level = size * jnp.finfo(size.dtype).eps ** 0.5
        return jnp.where(slope == 0, from_level, jnp.maximum(_BEYOND * turn, near))

    def advance(p: _Probing) -> _Probing:
        is_trying = each(
            lambda o, d, size: o & (d <= _FURTHEST * size), p.is_open, p.distance, size
        )
        is_last = ~is_trying.any()
        outwards = each(last_distance, p.distance, near, slope, size)
        distance = either(is_last, outwards, p.distance.where(is_trying))
        new = probe(at.x + heading * distance)
        move, change = new.x - at.x, new.grad - at.grad
        is_finite = jnp.isfinite(new.value)

        linear, bend = wide(slope @ each(abs, move)), wide(change @ move)
        error = abs(new.value - at.value - wide(at.grad @ move) - bend / 2)
        # What a few roundings of the parameters do to the loss is rounding too.
        error += jnp.where((p.evaluations == 0) & ~is_last, linear + abs(bend), 0)
        is_near = ~each(jnp.greater, distance, near).any() & jnp.isfinite(error)

        def has_turned(is_trying: Array, grad: Array, heading: Array) -> Array:
            return is_trying & is_finite & ~is_last & (grad * heading >= 0)

        turned = each(has_turned, is_trying, new.grad, heading)
        is_open = each(lambda a, b: a & ~b, p.is_open, turned)
        # Among many elements some are always late, since the others' moves change their slopes.
        growth = jnp.where(2 * turned.sum() > is_trying.sum(), 2, _GROWTH)
        grows = each(lambda a, b: a & b & ~is_last, is_open, is_trying)
        is_held = ~each(lambda move, least: abs(move) > _FIRST * least, move, least).any()
        is_zero = (bend == 0) & (linear == 0) & (at.value == 0)  # as where a hinge is met
        return _Probing(
            distance=p.distance + p.distance.where(grows) * (growth - 1),
            is_open=is_open,
            change=p.change + each(abs, change).where(turned),
            noise=jnp.where(is_near, jnp.maximum(p.noise, error), p.noise),
            lowest=jnp.where(is_finite, jnp.minimum(p.lowest, new.value), p.lowest),
            is_bowl=~(bend <= _STEEPER * linear) | is_held | is_zero,
            evaluations=p.evaluations + cast(move.any(), jnp.int32),
            goes_on=~is_last,
        )

    start = _Probing(
        distance=least * _FIRST,
        is_open=each(lambda slope: slope != 0, slope),
        change=slope * 0,
        noise=jnp.maximum(eps * abs(at.value), jnp.finfo(at.x.dtype).tiny.item()),
        lowest=at.value,
        is_bowl=jnp.array(False),
        evaluations=jnp.int32(0),
        goes_on=is_wanted,
    )
    end = lax.while_loop(lambda p: p.goes_on, advance, vary_like(start, [at.value, *at.x.leaves]))
    gain = jnp.maximum(wide((slope * end.distance).max()) / _GROWTH, at.value - end.lowest)
    # A loss that vanishes at 0 shrinks along with its rounding, so that alone would never do.
    floor = wide(each(_one_rounding, at.x, typical, end.change, end.distance).max())
    is_spent = (gain <= VISIBLE * end.noise) | (abs(at.value) + gain <= floor)
    is_minimum = ~end.is_open.any() & is_spent & end.is_bowl
    return Verdict(is_minimum, end.noise, _units(end, slope), end.evaluations)


def _one_rounding(x: Array, typical: Array, change: Array, distance: Array) -> Array:
    """What it would add to the loss if an element were off by one rounding of its typical size."""
    rounding = jnp.finfo(x.dtype).eps * typical
    # A smaller element has hardly moved, so the change in its slope came from the others.
    return jnp.where(abs(x) > rounding, change * rounding * (rounding / distance), 0)


def _units(end: _Probing, slope: Vector) -> Vector:
    """The root of each element's inverse curvature, and 0 where the probes did not show it."""

    def root(distance: Array, change: Array, slope: Array) -> Array:
        return jnp.where(slope == 0, 0, jnp.sqrt(distance) / jnp.sqrt(jnp.maximum(change, slope)))

    units = each(root, end.distance, end.change, slope)
    return units * (units * slope).norm()  # so that a step of one unit goes as far as the turns
