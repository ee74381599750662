"""Telling a state that the weights were changed in mid-run."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.dtypes import standard_promotion
from optx._arrays.host import is_on_host, on_device, on_host
from optx._arrays.sharding import full_like
from optx._config.arguments import Mask, Tree, is_traced
from optx._config.base import plain
from optx._core.boundary import trainable
from optx._core.copies import copy_in, in_place_of, with_copy
from optx._core.records import is_record, is_state, rewritten
from optx._core.rule.state import RuleState
from optx._inspect.find import find
from optx._optax.states import optax_kind
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves, map_leaves
from optx._trees.paths import show
from optx._wrappers.precision import KahanState, MasterState

_IN_OPTAX = {"schedule_free": "z", "prodigy": "params0", "dog": "init_params", "mechanic": "x0"}


def set_params(state: Tree, params: Tree, mask: Mask = None) -> Tree:
    """The state for weights that you have loaded, pruned, merged or reset since the last step.

    Averages, slow weights, float32 copies and schedule-free's sequence would pull the old values
    back. This makes each of them equal to `params`. Moments and schedules go on, and every array
    keeps its dtype and its place. It works under `jit`.

    Args:
        state: An optimizer state.
        params: The new parameters.
        mask: Where they have changed; by default everywhere. It is a tree of booleans or a function
            such as `by_path`. For part of a leaf, give an array of them that broadcasts to it.

    Examples:
        >>> tx, params = optx.chain(optx.sgd(1.0), optx.ema(0.5)), jnp.ones(2)
        >>> params, state = tx.step(jnp.full(2, -2.0), params, tx.init(params))
        >>> params = params.at[0].set(0)
        >>> print(optx.eval_params(optx.set_params(state, params, params == 0), params))
        [0. 2.]
    """
    if is_state(params):
        raise TypeError("set_params takes (state, params), but got a state as params.")
    find(state)  # which refuses a state that has been turned into plain dicts
    layout = Layout(params)
    arrays = trainable(layout)
    where = layout.mask(plain(mask), "set_params: mask", arrays, arrays=True)

    def replaced(node: Tree, tree: Tree, new: Leaves = arrays) -> Tree:
        old = layout.read(tree, "weights in the state")
        for path, x, param in zip(layout.paths, old, arrays):
            if x is not None and param is not None and jnp.shape(x) != param.shape:
                raise ValueError(
                    f"set_params: the state holds shape {jnp.shape(x)} for {show(path)}, which has "
                    f"shape {param.shape}. After changing a shape, use optx.carry_over."
                )
        chosen = [None if x is False else x for x in where]
        return layout.write(tree, map_leaves(functools.partial(_set, node), old, new, chosen))

    def edit(_: Tree, node: Tree) -> Tree:
        if isinstance(node, KahanState):
            zeros = map_leaves(lambda p: full_like(p, 0), arrays)
            return node._replace(compensation=replaced(node, node.compensation, zeros))
        if (
            field := "master"
            if isinstance(node, MasterState)
            else _IN_OPTAX.get(str(optax_kind(node)))
        ):
            return node._replace(**{field: replaced(node, getattr(node, field))})
        if isinstance(node, RuleState) and any("eval_weights_of_" in x for x in node.scalars):
            raise ValueError(
                "set_params cannot tell which slots hold weights in a rule of your own that "
                "defines eval_weights. Start its state afresh with tx.init(params)."
            )
        if is_record(node) and (tree := copy_in(node)) is not None:
            return with_copy(node, replaced(node, tree))
        return node

    with standard_promotion():
        return rewritten(state, edit)


def _set(node: Tree, stored: Array, param: Array, where: Array | bool) -> Array:
    stored = stored if isinstance(stored, Array) else jnp.asarray(stored)
    old = on_device(stored)
    # Even with no mask this reads `old`, so that `jit` gives the result its sharding.
    new = jnp.where(where, in_place_of(node, old, param), old)
    if is_traced(new):
        return on_host(new) if is_on_host(stored) else new
    return jax.device_put(new, stored.sharding) if stored.committed else new
