"""What a guard does to the record that a link returns."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import by_parts
from optx._arrays.branching import hold
from optx._arrays.dtypes import is_narrow, largest
from optx._core.records import DECLARATIONS, Record, is_record
from optx._trees.leaves import is_trainable


def held_record(gate: Array, new: Record, old: Record, is_foreign: bool, *, trees: bool) -> Record:
    """`new`, or `old` on a skipped step, with or without its `trees` and the states inside it.

    Scalars, and another library's state, are also kept finite. optx's storage sees to that itself.
    """

    def held(new: Record, old: Record, is_held: bool = True) -> Record:
        return jax.tree.map(functools.partial(hold, gate), new, old) if is_held else new

    def finite(new: Record, old: Record) -> Record:
        return held(jax.tree.map(_finite, new, old), old)

    if is_foreign:
        return finite(new, old)
    if not is_record(new):  # a named chain's state, or None
        return held(new, old, trees)
    large = DECLARATIONS[type(new)].fields
    fields = zip(new._fields, new, old)
    return new._make(held(a, b, trees) if k in large else finite(a, b) for k, a, b in fields)


def _finite(new: Array, old: Array) -> Array:
    may_overflow = new is not old and is_trainable(new) and not is_narrow(jnp.asarray(new))
    return _saturated(new, old) if may_overflow else new


@jax.jit
def _saturated(new: Array, old: Array) -> Array:
    def saturate(x: Array, before: Array) -> Array:
        limit = jnp.maximum(jax.lax.stop_gradient(jnp.abs(before)), largest(x.dtype))
        return jnp.clip(x, -limit, limit)  # an infinity that was there, as in a mask, may stay

    return by_parts(saturate, new, old)
