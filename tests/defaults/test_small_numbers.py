"""Steps and moments that are too small, or too large, for their dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.defaults.shared import run

ONES = jnp.ones(4096, jnp.bfloat16)
POSITIVE = optx.project(lambda p: jnp.maximum(p, 0))
RULES = {
    "adamw": optx.adamw(1e-3),
    "sgd": optx.sgd(1e-3),
    "parts": optx.chain(optx.scale_by_adam(), optx.scale(-1e-3)),
    "optax": optx.chain(optax.adam(1e-3)),
    "no-count": optx.chain(optax.sgd(1e-3)),
    "guarded": optx.skip_nonfinite(optx.chain(optx.adam(1e-3), optx.ema(0.9))),
    "accumulate": optx.accumulate(optx.adam(2e-3), 2),
    "lookahead": optx.lookahead(optx.adam(2e-3)),
    "project": optx.chain(optx.adam(1e-3), POSITIVE),
    "fused": optx.fused(optx.adam(1e-3)),
    "injected": optx.inject_hyperparams(optx.adam)(1e-3),
}


def mean(x):
    return np.asarray(x, np.float64).mean()


@pytest.mark.parametrize("through", ["step", "update"])
@pytest.mark.parametrize("name", RULES)
def test_bfloat16_weights_move_as_float32_ones_do(name, through):
    params, _ = run(RULES[name], ONES, ONES, 250, through)
    assert params.dtype == jnp.bfloat16 and mean(params) == pytest.approx(0.75, abs=0.003)


@pytest.mark.parametrize("through", ["step", "update"])
def test_float16_weights_do_too(through):
    ones = ONES.astype(jnp.float16)
    assert mean(run(optx.sgd(1e-4), ones, ones, 250, through)[0]) == pytest.approx(0.975, abs=5e-4)


def test_so_do_those_of_a_whole_step():
    def loss(layers):
        return optx.scan_layers(lambda x, w: (x + w.sum(dtype=float), None), 0.0, layers)[0]

    tx, params = optx.adamw(1e-3), ONES.reshape(4, -1)
    step, state = jax.jit(optx.make_step(loss, tx)), tx.init(params)
    for _ in range(250):
        params, state, _ = step(params, state)
    assert mean(params) == pytest.approx(0.75, abs=0.003)


@pytest.mark.parametrize("through", ["step", "update"])
def test_rounding_at_random_does_not_cross_a_bound(through):
    tx = optx.chain(optx.sgd(1e-3), optx.project(lambda p: jnp.minimum(p, 0.7)))
    assert run(tx, 0.69 * ONES, -ONES, 40, through)[0].max() <= 0.7


@pytest.mark.parametrize("tx", [optx.clip_by_global_norm(1e3), optx.clip(1.0), optx.scale(1.0)])
def test_what_is_still_a_gradient_is_not_rounded_to_the_weights(tx):
    grads = 1e-4 * ONES
    assert (tx.update(grads, tx.init(ONES), ONES)[0] == grads).all()


def test_replicas_stay_equal():
    tx = optx.adam(1e-3)
    params = jnp.stack([ONES, ONES])
    params, _ = jax.pmap(tx.step)(params, params, jax.pmap(tx.init)(params))
    assert (params[0] == params[1]).all() and (params[0] != 1).any()


def test_the_summary_says_how_each_leaf_is_rounded():
    tx = optx.partition({"a": optx.sgd(0.1), "b": optx.kahan(optx.sgd(0.1))}, {"a": "a", "b": "b"})
    text = str(optx.summary(tx, {"a": ONES, "b": ONES}))
    assert "at random 1 leaf (4,096): a" in text and "compensation 1 leaf (4,096): b" in text


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_step_that_cannot_be_rounded_asks_for_the_parameters(dtype):
    tx, grads = optx.sgd(1e-5), jnp.full(2, 1e-3, dtype)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(grads, tx.init(grads))


def test_a_whole_step_on_float16_weights_needs_a_loss_scale():
    tx, params = optx.sgd(0.1), jnp.ones(2, jnp.float16)
    with pytest.raises(ValueError, match=r"optx\.loss_scale"):
        optx.make_step(jnp.sum, tx)(params, tx.init(params))


@pytest.mark.parametrize("make", [optx.adam, optx.rmsprop, optx.adagrad, optx.adafactor])
def test_a_huge_gradient_acts_as_under_a_guard_and_a_nan_still_shows(make):
    tx, params = make(0.1), jnp.ones(2)
    plain, state = run(tx, params, jnp.array([1e21, 1.0]), 1)
    guarded, _ = run(optx.skip_nonfinite(tx), params, jnp.array([1e21, 1.0]), 1)
    np.testing.assert_allclose(plain, guarded)
    assert plain[0] < 1 and all(np.isfinite(x).all() for x in jax.tree.leaves(state))
    assert np.isnan(run(tx, params, jnp.array([jnp.nan, 1.0]), 1)[0][0])


def test_small_elements_of_an_8_bit_row_keep_their_momentum():
    def moved(tx):
        first = jnp.zeros(256).at[0].set(1)
        params, state = run(tx, jnp.zeros(256), first, 200)
        return -mean(run(tx, params, jnp.maximum(first, 2e-4), 200, state=state)[0][1:])

    assert moved(optx.adam(1e-3, state_dtype="int8")) == pytest.approx(moved(optx.adam(1e-3)), 0.15)


@pytest.mark.parametrize("rule", [optx.rmsprop, optx.adadelta, optx.adafactor, optx.adabelief])
def test_an_infinite_gradient_shows_in_the_update(rule):
    tx, params = rule(0.1), jnp.ones(2)
    new, _ = tx.step(jnp.array([jnp.inf, 1e21]), params, tx.init(params))
    assert jnp.isnan(new[0]) and jnp.isfinite(new[1])
