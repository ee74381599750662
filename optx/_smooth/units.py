"""The units in which `minimize` has a search measure each element.

A quasi-Newton method starts from the guess that the loss curves equally along every element. In a
fit with a height of 1e4 and a rate of 1e-6 that is off by 1e20, which it may never unlearn. So the
guess is made in units, which start at 1 and follow what the steps show.
"""

import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.sharding import full_like
from optx._smooth.vectors import Vector, each, either

_INERTIA = 0.3
_MOST_ELEMENTS = 1000  # with more, each has too small a share of a step to learn from


def first_units(x: Vector) -> Vector | None:
    return each(lambda x: full_like(x, 1), x) if x.size <= _MOST_ELEMENTS else None


def adapted(units: Vector, s: Vector, y: Vector) -> Vector:
    """The units after a step `s` that changed the gradient by `y`.

    In ideal units the two are parallel. So a unit grows if its element has a larger share of the
    step than of the change, and shrinks if it has a smaller one. Adding a constant to both shares
    keeps one step from deciding much.
    """
    y = y.where(each(lambda s: s != 0, s))
    sy = s @ y
    # Dividing by `sy` takes out the loss's units, whose square might overflow.
    step, change = each(jnp.divide, s, units), y * (1 / sy) * units
    step, change = (v * v * (1 / (v @ v)) for v in (step, change))

    def adapt(unit: Array, step: Array, change: Array) -> Array:
        factor = jnp.sqrt(jnp.sqrt((_INERTIA + step) / (_INERTIA + change)))
        return jnp.where((sy > 0) & jnp.isfinite(factor), _in_range(unit * factor), unit)

    return each(adapt, units, step, change)


def with_measured(units: Vector, measured: Vector) -> Vector:
    """`measured`, in which 0 means unknown. Those elements keep up with the fastest growth."""
    growth = each(jnp.divide, measured, units).max()
    new = each(lambda x, old: _in_range(jnp.where(x > 0, x, old)), measured, units * growth)
    return either((growth > 0) & jnp.isfinite(growth), new, units)


def rounded(units: Vector) -> Vector:
    """The nearest powers of 2. Converting to those is exact, so a step to a bound ends on it."""
    return each(lambda x: lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, 0), units)


def _in_range(unit: Array) -> Array:
    least = jnp.finfo(unit.dtype).tiny.item() ** 0.5
    return jnp.clip(unit, least, 1 / least)
