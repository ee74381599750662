"""Keys for rounding weights at random, which are fresh on every step however the loop is written.

A step is a pure function, so new noise has to come from something that has changed. A counter will
not do alone: a chain may have none, and a loop may reset its state or never pass it on. With the
same noise on every step, most weights would stick and the rest would race. So a key also hashes
the weights, and changes whenever one of those moves. `round_to` then stirs in each element's own
step. Replicas hold equal weights and take equal steps, and so get equal noise.

Beside a counter, a sample of the weights is enough. Hashing them all takes a pass over memory.
"""

import collections
import functools
import math
from collections.abc import Collection, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from optx._arrays.backends.dispatch import leaf_keys
from optx._arrays.dtypes import is_narrow
from optx._arrays.rounding import fold, noise
from optx._arrays.sharding import is_explicit, untracked
from optx._config.arguments import is_traced
from optx._trees.leaves import Arrays, pick
from optx._versions import manual_axes, varying_axes

# Of this many weights, some move on nearly every step, even at 1/500 of their spacing.
_SAMPLE = 2**12
_MOST_LEAVES = 2  # that the sample is drawn from, since each costs some kernels
_FEWEST_ROWS = 4


def fresh_keys(
    weights: Arrays, moving: Collection[int], clock: Array | None, stream: int
) -> Arrays:
    """A key for each of the `weights` that is `moving`.

    Args:
        weights: The values before the step.
        moving: The leaves that are to be rounded now.
        clock: A count of steps, if there is one.
        stream: A number that sets this use of noise apart from the others in a step.
    """
    keys: Arrays = {}
    key: Any
    for group in _groups(weights):
        if group.keys().isdisjoint(moving):
            continue
        if clock is None:
            key, digests = np.uint32(stream), [_digest(x) for x in group.values()]
        else:
            sampled = sorted(group.values(), key=_unsuitability)[:_MOST_LEAVES]
            key = fold(clock, stream)
            digests = [_digest(x, _SAMPLE // len(sampled)) for x in sampled]
        keys |= pick(leaf_keys(functools.reduce(fold, digests, key), group), moving)
    return keys


def _size(x: Array) -> int:
    return x.size if isinstance(x.size, int) else 0  # `jax.export` may leave it symbolic


def _unsuitability(x: Array) -> tuple[bool, int]:
    """The best leaf is just large enough. The largest is often a table, whose rows seldom move."""
    excess = _size(x) - _SAMPLE // _MOST_LEAVES
    return excess < 0, abs(excess)


def _groups(weights: Arrays) -> list[Arrays]:
    """The sets of leaves that can share a sample, since the same devices hold the same copies."""
    # Under `pmap`, nothing says which leaves are replicas and which are shards.
    is_unknown = bool(weights) and bool(untracked(manual_axes()))
    groups: dict[Hashable, Arrays] = collections.defaultdict(dict)
    for i, x in weights.items():
        devices = jax.typeof(x).sharding.mesh if is_traced(x) else frozenset(x.devices())
        groups[i if is_unknown else (devices, varying_axes(x))][i] = x
    return list(groups.values())


@functools.partial(jax.jit, static_argnums=1)
def _digest(x: Array, size: int | None = None) -> Array:
    """A number that changes with any element of `x`, or of a sample of this size."""
    # Integers, since XLA on a CPU would widen a whole 16-bit float array to gather from it.
    x = lax.stop_gradient(x if is_narrow(x) else x.astype(jnp.bfloat16))
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    bits = (bits if size is None else _sample(bits, size)).astype(jnp.uint32)
    return jnp.sum(noise(bits, bits.shape), dtype=jnp.uint32)


def _sample(x: Array, size: int) -> Array:
    """Whole rows from all over `x`, with at least `size` elements between them.

    This is a gather, since XLA may collect a sharded array on every device to slice it.
    """
    if _size(x) <= size:
        return x
    grid = x.shape[:-1] or x.shape
    rows = math.prod(grid)
    count = max(math.ceil(size * rows / x.size), _FEWEST_ROWS)
    if count >= rows:
        return x
    where = np.unravel_index(np.linspace(0, rows - 1, count).astype(np.int64), grid)
    if not is_explicit(x):
        return x[where]
    return x.at[where].get(out_sharding=NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec()))
