"""A leaf lands in one place, so a link sees the parameters that the caller will hold."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.helpers import VIEWS, assert_close, assert_same_bits, gradients, random_tree

# Steps that are large beside the weights, so that a rounded update often misses its target.
SHAPE = (512,)
PARAMS = (0.01 * random_tree(shapes=SHAPE)).astype(jnp.bfloat16)
GRADS = gradients(4, shapes=SHAPE)


def updates_and_params(tx):
    """After each step, with `update` and the sum in separate programs, as a trainer may have it."""
    params, state = PARAMS, tx.init(PARAMS)
    for grads in GRADS:
        updates, state = jax.jit(tx.update)(grads, state, params)
        params = optax.apply_updates(params, updates)
        yield updates, params, state


def test_ema_averages_the_parameters_that_the_caller_holds():
    average = np.asarray(PARAMS, np.float64)
    for _, params, state in updates_and_params(optx.chain(optx.sgd(0.3), optx.ema(0.5))):
        average = (average + np.asarray(params, np.float64)) / 2
        assert_close(state["ema"].average, average, 1e-6, 1e-7)


def test_lookahead_changes_no_update_between_syncs():
    plain = updates_and_params(optx.sgd(0.3))
    wrapped = updates_and_params(optx.lookahead(optx.sgd(0.3), sync_period=9))
    for (ours, *_), (theirs, *_) in zip(wrapped, plain):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "first", [optx.lookahead(optx.sgd(0.5), 1, 1.0), optx.kahan(optx.sgd(0.5)), optx.sgd(0.5)]
)
def test_a_leaf_may_be_frozen_after_it_has_landed(first, view):
    tx = optx.chain(first, optx.ema(0.5), optx.freeze([True, False]))
    params = [jnp.ones(2, jnp.bfloat16)] * 2
    new, state = view(tx, params, params, tx.init(params))
    assert_close((new, optx.eval_params(state, new)), [np.full(2, x) for x in (1, 0.5, 1, 0.75)])


def test_a_rounding_wrapper_cannot_follow_a_projection():
    tx = optx.chain(optx.sgd(0.1), optx.project(abs), optx.master_weights(optx.identity()))
    with pytest.raises(ValueError, match="Put project inside it"):
        tx.init(PARAMS)
    assert_close(tx.step(jnp.float32(20), 1.0, tx.init(1.0))[0], 1)


@pytest.mark.parametrize("view", VIEWS)
def test_a_bound_from_injected_values_holds_outside_a_window(view):
    def make(low):
        return optx.chain(optx.sgd(1.0), optx.project(lambda p: jnp.maximum(p, low)))

    tx = optx.master_weights(optx.accumulate(optx.inject_hyperparams(make)(2.0**-27), 1))
    params = jnp.ones((), jnp.bfloat16)
    assert jax.jit(view, static_argnums=0)(tx, 2 * params, params, tx.init(params))[0] > 0
