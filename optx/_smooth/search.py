"""The line search with which `lbfgs` and `ssbroyden` choose how far to go along a direction.

It looks for a step that meets the strong Wolfe conditions: the loss falls enough, and its slope
flattens enough. It lengthens the step until an interval encloses a minimum, and then narrows that
interval. If no step meets the conditions, it takes the lowest point that it saw.

Near a minimum, rounding hides changes in the loss long before it hides its slope. Where a change is
too small to trust, the slopes at its two ends stand in for it, as in Hager and Zhang (2005).

The method is that of Moré and Thuente, ACM Transactions on Mathematical Software 20 (1994). It runs
in a `while_loop`, so every case is computed, and `where` picks the one that applies.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.sharding import vary_like
from optx._smooth.vectors import Vector, either

_DECREASE = 1e-3  # the loss must fall by this share of what the first slope predicts
_CURVATURE = 0.9  # the slope must flatten to this share of the first slope
_NARROWEST = 0.1  # the search ends when the interval's width is this share of its far end
_SHRINK = 0.66  # unless two trials shrink the interval to this share, the next one bisects it
_GROWTH = 1.1, 4.0  # the least and the most that a stride grows, until a minimum is enclosed
_MOST_TRIALS = 20


class Trial(NamedTuple):
    """A step length, with the change in the loss and its slope along the direction there."""

    step: Array
    value: Array
    slope: Array

    def tilted(self, slope: Array) -> "Trial":
        """This trial on the loss minus a line of that slope: the paper's auxiliary function."""
        return Trial(self.step, self.value - slope * self.step, self.slope - slope)


class Found(NamedTuple):
    """The result of a search: a step length, with the loss and the gradient there."""

    step: Array  # 0 if the search failed
    value: Array
    grad: Vector
    evaluations: Array


class _Search(NamedTuple):
    """What the loop carries from one trial to the next."""

    found: Found  # the result, if the search were to end now
    step: Array  # the step to try next
    best: Trial  # the end of the interval with the lower loss
    other: Trial  # the interval's other end, which is `best` until a minimum is enclosed
    widths: tuple[Array, Array]  # the interval's last two widths, the older first
    has_turned: Array  # whether a trial was low enough, and its slope pointed up
    goes_on: Array


def search(
    evaluate: Callable[[Array], tuple[Array, Vector, Array]],
    value: Array,
    grad: Vector,
    slope: Array,
    first: Array,
    limits: tuple[Array, Array],
    noise: Array | float,
) -> Found:
    """Finds how far to go along a direction.

    Args:
        evaluate: Returns the loss, its gradient and its slope at a given step length.
        value: The loss at step 0. Infinity means that it is not known yet, and the search then
            only evaluates step 0.
        grad: The gradient at step 0.
        slope: The slope along the direction at step 0. Unless it is negative, the search fails.
        first: The step to try first.
        limits: The shortest step that changes the parameters at all, and the step beyond which
            the bounds stop all further change.
        noise: The largest change in the loss that may be only rounding. No step raises it by more.
    """
    first, slope, resolution, longest = (x.astype(value.dtype) for x in (first, slope, *limits))
    zero = jnp.zeros_like(first)
    start, wanted = Trial(zero, zero, slope), _DECREASE * slope
    level, is_unknown = value, value == jnp.inf

    def advance(s: _Search) -> _Search:
        value, grad, slope = evaluate(s.step)
        rise, slope = value.astype(zero.dtype) - level, slope.astype(zero.dtype)
        rise = jnp.where(abs(rise) <= noise, s.step * (start.slope + slope) / 2, rise)
        trial = Trial(s.step, rise, slope)
        is_finite = jnp.isfinite(trial.value) & jnp.isfinite(trial.slope)
        trial = trial._replace(value=jnp.where(is_finite, trial.value, jnp.inf))
        is_low = trial.value <= wanted * trial.step
        is_flat = abs(trial.slope) <= -_CURVATURE * start.slope
        is_met = is_unknown | is_low & (is_flat | ((trial.step >= longest) & (trial.slope < 0)))
        is_lowest = is_finite & (value.astype(zero.dtype) < s.found.value - noise)
        found = either(is_met | is_lowest, (s.step, value, grad), s.found[:3])

        # Update the interval. Until the search has turned, a trial that is lower than the best,
        # but not low enough, is judged on the tilted loss, as in the paper's first stage.
        has_turned = s.has_turned | (is_low & (trial.slope >= 0))
        tilt = jnp.where(~has_turned & ~is_low & (trial.value <= s.best.value), wanted, 0)
        was_enclosed = s.other.step != s.best.step
        step, is_higher, is_across = _next_step(
            s.best.tilted(tilt), s.other.tilted(tilt), trial.tilted(tilt), was_enclosed
        )
        best = either(is_higher, s.best, trial)
        other = either(
            is_higher, trial, either(is_across, s.best, either(was_enclosed, s.other, trial))
        )

        # Bisect if interpolation is slow or has failed. If the loss was not finite and no step has
        # succeeded yet, back off faster, by a factor of 10.
        is_enclosed, width = other.step != best.step, abs(other.step - best.step)
        is_slow = is_enclosed & (width >= _SHRINK * s.widths[0])
        step = jnp.where(is_slow | ~jnp.isfinite(step), (best.step + other.step) / 2, step)
        step = jnp.where(~is_finite & (best.step == 0), trial.step / 10, step)
        step = jnp.minimum(jnp.maximum(step, resolution), longest)

        near, far = jnp.minimum(best.step, other.step), jnp.maximum(best.step, other.step)
        margin = jnp.where(is_enclosed, jnp.minimum(step - near, far - step), step - far)
        # Give up if there is no room for a new point, or if rounding would hide what it gains.
        is_spent = (margin < resolution) | (margin <= 0)
        is_hidden = (noise == 0) & (-far * start.slope <= jnp.finfo(value.dtype).eps * abs(level))
        is_spent |= is_enclosed & ((width <= _NARROWEST * far) | is_hidden)
        count = s.found.evaluations + 1
        widths = either(is_enclosed, (s.widths[1], width), s.widths)
        goes_on = ~is_met & ~is_spent & (count < _MOST_TRIALS)
        result = Found(found[0], found[1], found[2], count)
        return _Search(result, step, best, other, widths, has_turned, goes_on)

    first = jnp.where(is_unknown, 0, jnp.minimum(jnp.maximum(first, resolution), longest))
    goes_on = is_unknown | jnp.isfinite(value + start.slope) & (start.slope < 0) & (first > 0)
    nothing, widths = Found(zero, value, grad, jnp.int32(0)), (zero + jnp.inf,) * 2
    initial = _Search(nothing, first, start, start, widths, jnp.array(False), goes_on)
    return lax.while_loop(lambda s: s.goes_on, advance, vary_like(initial, [value], None)).found


def _next_step(best: Trial, other: Trial, trial: Trial, is_enclosed: Array) -> tuple[Array, ...]:
    """Picks the next step to try, by the paper's four cases.

    Compared with `best`, the latest `trial` is higher, or across a minimum (its slope has the other
    sign), or flatter, or steeper. Each case chooses among cubic, quadratic and secant estimates of
    the minimum.

    Returns the step, and whether the trial was higher, and whether it was across a minimum.
    """
    is_higher, is_across = trial.value > best.value, trial.slope * jnp.sign(best.slope) < 0
    stride, t = trial.step - best.step, trial.step
    cubic, has_minimum = _cubic(trial, best)
    secant = t - stride * trial.slope / (trial.slope - best.slope)
    chord = (trial.value - best.value) / stride
    quadratic = best.step + stride * best.slope / (best.slope - chord) / 2

    # This is `cubic` again, but measured from `best`, which is more accurate when it lies near it.
    back, _ = _cubic(best, trial)
    is_cautious = abs(back - best.step) < abs(quadratic - best.step)
    if_higher = jnp.where(is_cautious, back, (back + quadratic) / 2)
    if_across = jnp.where(abs(cubic - t) > abs(secant - t), cubic, secant)

    end = jnp.where(is_enclosed, other.step, t + _GROWTH[1] * stride)
    cubic = jnp.where(has_minimum & ((cubic - t) * stride > 0), cubic, end)
    ahead = abs(cubic - t), abs(secant - t)
    # While `best` is still step 0, the next stride has no lower limit.
    if_flatter = t + jnp.sign(stride) * jnp.where(
        is_enclosed,
        jnp.minimum(jnp.minimum(*ahead), _SHRINK * abs(end - t)),
        jnp.clip(jnp.maximum(*ahead), (best.step > 0) * _GROWTH[0] * stride, end - t),
    )
    if_steeper = jnp.where(is_enclosed, _cubic(trial, other)[0], end)

    step = jnp.where(abs(trial.slope) < abs(best.slope), if_flatter, if_steeper)
    step = jnp.where(is_higher, if_higher, jnp.where(is_across, if_across, step))
    return step, is_higher, is_across


def _cubic(a: Trial, b: Trial) -> tuple[Array, Array]:
    """The minimum of the cubic that fits two trials' values and slopes, and whether it has one."""
    theta = 3 * (a.value - b.value) / (b.step - a.step) + a.slope + b.slope
    # Dividing by the largest term keeps the squares from overflowing.
    scale = jnp.maximum(abs(theta), jnp.maximum(abs(a.slope), abs(b.slope)))
    square = (theta / scale) ** 2 - (a.slope / scale) * (b.slope / scale)
    gamma = jnp.sign(b.step - a.step) * scale * jnp.sqrt(jnp.maximum(square, 0))
    share = (gamma - a.slope + theta) / (2 * gamma - a.slope + b.slope)
    return a.step + share * (b.step - a.step), square > 0
