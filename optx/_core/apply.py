"""`apply_updates`, which adds updates from anywhere to the parameters.

Those of optx's own `update` take a 16-bit parameter to a value that it can hold. Others may not,
such as ones that the user has scaled, so the sum is rounded at random.
"""

import weakref

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.compiled import compiled_if_possible
from optx._arrays.dtypes import is_narrow, standard_promotion, widen
from optx._arrays.keys import fresh_keys
from optx._arrays.sharding import shard_like
from optx._config.arguments import Tree, is_traced
from optx._core.edge import read_inputs
from optx._core.flow import STEP
from optx._trees.leaves import Arrays, map_leaves

_NOISE_STREAM = 8
# Traced updates that are rounded already, by their own and their parameter's identity. Rounding
# them again would give the same result, but would take a quarter of a step's time.
_ROUNDED: "weakref.WeakValueDictionary[tuple[int, int], Array]" = weakref.WeakValueDictionary()


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Adds `updates` to `params` in float32 or wider, and rounds once to each parameter's dtype.

    A sum that a 16-bit parameter cannot hold is rounded at random, so that small steps add up.
    Leaves that do not train, and leaves whose update is `None`, come back untouched.

    Examples:
        >>> optx.apply_updates({"w": jnp.ones(2), "n": 7}, {"w": jnp.full(2, 0.5), "n": None})
        {'n': 7, 'w': Array([1.5, 1.5], dtype=float32)}
    """
    if params is None:
        return None
    return compiled_if_possible(_added, None, params, updates)[0]


def note_rounded(updates: Arrays, params: Arrays) -> None:
    """Says that these updates have been rounded for these very parameters."""
    _ROUNDED.update({(id(x), id(params[i])): x for i, x in updates.items() if is_traced(x)})


def _added(static: None, inputs: None, params: Tree, updates: Tree) -> tuple[Tree]:
    with standard_promotion():
        layout, arrays, given, *_ = read_inputs(updates, params, "update")
        narrow = {i: arrays[i] for i in given if is_narrow(arrays[i])}
        loose = {i: given[i] for i, x in narrow.items() if (id(given[i]), id(x)) not in _ROUNDED}
        keys = fresh_keys(narrow, loose, None, _NOISE_STREAM)
        new = map_leaves(_at_random, arrays, given, keys)
        new |= {i: STEP.adding(arrays[i], x, None) for i, x in given.items() if i not in keys}
        return (layout.replace(new),)


@jax.jit
def _at_random(param: Array, update: Array, key: Array) -> Array:
    """A long step is rounded to the nearest, which loses a negligible share of it.

    That is the one case in which the sum with a 16-bit update of optx's own can be inexact, and
    links such as `ema` count on knowing where the parameter ends.
    """
    is_short = 2 * shard_like(abs(widen(update)), param) < abs(widen(param))
    return jnp.where(is_short, STEP.adding(param, update, key), STEP.adding(param, update, None))
