"""Rounds 16-bit parameters at random, so that steps below their spacing count on average."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._arrays.backends.dispatch import leaf_keys
from optx._arrays.dtypes import is_narrow, largest, widen
from optx._arrays.host import on_device
from optx._arrays.rounding import fold, mix, round_to, to_bits
from optx._arrays.sharding import cast_like, shard_like
from optx._config.arguments import Tree
from optx._core.flow import Extension, Flow, add, params_needed
from optx._core.order import Trait
from optx._core.records import walk
from optx._core.rule.state import RuleState
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves, combine, map_leaves, mask_leaves

_NOISE_STREAM = 6


@dataclasses.dataclass(frozen=True, eq=False)
class RandomRounding(Extension):
    leaves: list[bool]
    count: Array | None  # changes with every step, and is the same on all replicas

    depth = -1  # so that other corrections see the rounded results

    @staticmethod
    def finish(flow: Flow, results: Leaves) -> Leaves:
        (own,) = flow.find(RandomRounding)
        updates = mask_leaves(flow.updates, own.leaves)
        if own.count is None:
            keys = map_leaves(_key_without_count, flow.params, updates)
        else:
            keys = leaf_keys(fold(own.count, _NOISE_STREAM), mask_leaves(own.leaves, own.leaves))
        finish = _new_param if flow.returns_params else _update_on_grid
        return combine(results, map_leaves(finish, flow.params, updates, results, keys))


def with_random_rounding(flow: Flow, links: Any, state: Tree) -> Flow:
    arrays = combine(flow.updates, flow.params)
    if not any(x is not None and is_narrow(x) for x in arrays):
        return flow
    leaves = rounded_at_random(links, flow.layout, arrays)
    if any(leaves) and not flow.has_params:
        raise params_needed("A step on 16-bit gradients, which could be rounded away,")
    counts = [x.astype(jnp.uint32) for x in _counts(state)]
    count = sum(counts[1:], counts[0]) if counts else None
    return flow.extended(RandomRounding(leaves, count)) if any(leaves) else flow


def rounded_at_random(links: Any, layout: Layout, params: Leaves) -> list[bool]:
    """The narrow leaves that descend, less those that a wrapper rounds."""
    descends, is_wrapped = [None] * len(params), [None] * len(params)
    for link, seen in links.visit(layout, params):
        descends = combine(descends, seen) if link._traits & Trait.DESCENDS else descends
        is_wrapped = combine(is_wrapped, seen) if link._traits & Trait.ROUNDS else is_wrapped
    return [x is not None and is_narrow(x) and own is None for x, own in zip(descends, is_wrapped)]


def at_random(flow: Flow, targets: Leaves, count: Array) -> Leaves:
    """For a link that sets the parameters itself: `targets`, rounded as the flow rounds them."""
    for own in flow.find(RandomRounding):
        params = mask_leaves(flow.params, own.leaves)
        keys = leaf_keys(fold(count, _NOISE_STREAM + 1), params)
        targets = combine(targets, map_leaves(_rounded, targets, params, keys))
    return targets


def bits_of(step: Array) -> Array:
    return to_bits(jax.lax.stop_gradient(step).astype(jnp.float32))


@jax.jit
def _key_without_count(param: Array, update: Array) -> Array:
    """It changes with the step, and with any parameter of the same row."""
    rows = jnp.sum(bits_of(param), range(param.ndim)[-1:], jnp.uint32, keepdims=True)
    return shard_like(bits_of(update), param) + mix(rows)


def _counts(state: Tree) -> Iterator[Array]:
    """Those of the rules, and of other libraries' links. A guard's may differ between replicas."""
    for _, node in walk(state):
        for x in jax.tree.leaves((node.steps, node.age)) if isinstance(node, RuleState) else [node]:
            if isinstance(x, Array | np.ndarray) and not x.ndim and x.dtype in (np.int32, np.int64):
                yield on_device(jnp.asarray(x))


@jax.jit
def _rounded(x: Array, param: Array, key: Array) -> Array:
    return round_to(x, param.dtype, key)


def _landing(param: Array, update: Array, key: Array) -> tuple[Array, Array]:
    """Where the parameter lands, and where that matters. At the edge of its range it does not."""
    exact, limit = add(param, update), largest(param.dtype)
    size = shard_like(abs(widen(update)), param)
    return round_to(exact, param.dtype, key), (size > 0) & (jnp.maximum(abs(exact), size) <= limit)


@jax.jit
def _new_param(param: Array, update: Array, nearest: Array, key: Array) -> Array:
    new, matters = _landing(param, update, key)
    return cast_like(jnp.where(matters, new, widen(nearest)), param)


@jax.jit
def _update_on_grid(param: Array, update: Array, plain: Array, key: Array) -> Array:
    new, matters = _landing(param, update, key)
    return shard_like(
        jnp.where(matters, new - widen(param), shard_like(widen(plain), param)), plain
    )
