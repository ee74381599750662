"""16-bit weights are rounded at random by default, so that small steps add up."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.helpers import after_steps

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
    params, _ = after_steps(RULES[name], ONES, ONES, 250, through)
    assert params.dtype == jnp.bfloat16 and mean(params) == pytest.approx(0.75, abs=0.003)


@pytest.mark.parametrize("through", ["step", "update"])
def test_float16_weights_do_too(through):
    ones = ONES.astype(jnp.float16)
    assert mean(after_steps(optx.sgd(1e-4), ones, ones, 250, through)[0]) == pytest.approx(
        0.975, abs=5e-4
    )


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
    assert after_steps(tx, 0.69 * ONES, -ONES, 40, through)[0].max() <= 0.7


@pytest.mark.parametrize("tx", [optx.clip_by_global_norm(1e3), optx.clip(1.0), optx.scale(1.0)])
def test_what_is_still_a_gradient_is_not_rounded_to_the_weights(tx):
    grads = 1e-4 * ONES
    assert (tx.update(grads, tx.init(ONES), ONES)[0] == grads).all()


def test_replicas_stay_equal():
    tx = optx.adam(1e-3)
    params = jnp.stack([ONES, ONES])
    params, _ = jax.pmap(tx.step)(params, params, jax.pmap(tx.init)(params))
    assert (params[0] == params[1]).all() and (params[0] != 1).any()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_step_that_cannot_be_rounded_asks_for_the_parameters(dtype):
    tx, grads = optx.sgd(1e-5), jnp.full(2, 1e-3, dtype)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(grads, tx.init(grads))
