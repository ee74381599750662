"""Gradients of known mean and variance have a known noise scale."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.helpers import needs_weight, operations
from tests.training.models import assert_ordinary, inputs, passes, small, small_loss

SIZE, SGD = 400, optx.sgd(0.0)
KEY = "accumulate/noise_scale"


def estimate(tx, weights, spoil=lambda call, grad: grad):
    """Each element has a mean of 0.5, and a variance of 9 for a unit of weight: a scale of 36."""
    weights = jnp.resize(jnp.array(weights, float), 2400)
    draws = jax.random.normal(jax.random.key(0), (len(weights), SIZE))
    extra = (lambda w: {"weight": w}) if needs_weight(tx) else (lambda w: {})

    def call(carry, xs):
        i, weight, draw = xs
        grad = spoil(i, 0.5 + 3 * draw / jnp.sqrt(weight))
        return tx.step(grad, *carry, **extra(weight)), None

    start = jnp.zeros(SIZE), tx.init(jnp.zeros(SIZE))
    return optx.metrics(
        jax.lax.scan(call, start, (jnp.arange(len(weights)), weights, draws))[0][1]
    )[KEY]


@pytest.mark.parametrize("mean", [True, False])
def test_in_micro_batches(mean):
    tx = optx.accumulate(SGD, 4, mean=mean, noise_scale=True)
    assert estimate(tx, [4]) == pytest.approx(36 / 4, 0.05)


@pytest.mark.parametrize("options", [{}, {"mean": False}, {"state_dtype": "bfloat16"}])
def test_in_units_of_weight_with_empty_calls(options):
    tx = optx.accumulate(SGD, 4, weighted=True, noise_scale=True, **options)
    assert estimate(tx, [1, 0, 20, 5, 0, 0, 0, 9, 3]) == pytest.approx(36, 0.05)


def test_bad_calls_and_frozen_parts_are_left_out():
    def spoil(call, grad):
        return jnp.where(call % 41 == 0, jnp.nan, grad.at[:100].set(1e3))

    inner = optx.chain(optx.freeze(np.arange(SIZE) < 100), SGD)
    outside = optx.skip_nonfinite(optx.accumulate(inner, 4, noise_scale=True))
    inside = optx.accumulate(optx.skip_nonfinite(inner), 4, noise_scale=True)
    assert [estimate(tx, [4], spoil) for tx in (outside, inside)] == pytest.approx([9, 9], 0.06)


def test_one_step_by_hand():
    tx, params = optx.accumulate(SGD, 2, noise_scale=True), jnp.zeros(())
    state = tx.step(1.0, params, tx.init(params))[1]
    assert np.isnan(optx.metrics(state)[KEY])
    assert optx.metrics(tx.step(3.0, params, state)[1])[KEY] == pytest.approx(2 / 3)
    assert optx.metrics(tx.step(-1.0, params, state)[1])[KEY] == np.inf
    with pytest.raises(ValueError, match="at least 2"):
        optx.accumulate(SGD, 1, noise_scale=True)


def test_a_guard_outside_and_a_clip_inside_share_its_norms():
    def sums(noise_scale):
        inner = optx.chain(optx.clip_by_global_norm(1.0), SGD)
        tx, p = optx.skip_nonfinite(optx.accumulate(inner, 2, noise_scale=noise_scale)), jnp.ones(9)
        found = operations(jax.make_jaxpr(tx.step)(p, p, tx.init(p)), "cuda")
        return sum(eqn.primitive.name == "reduce_sum" for eqn in found)

    assert sums(True) == sums(False) > 0


def test_under_make_step_in_one_pass():
    tx = optx.accumulate(optx.sgd(0.1), 2, noise_scale=True)
    assert not assert_ordinary(small_loss, tx, small(), inputs(4), tolerance=1e-4)
    assert passes(small_loss, tx, small(), *inputs(1)) == 1


def test_it_can_be_switched_on_in_a_run():
    old, new = (optx.accumulate(optx.sgd(1.0), 3, noise_scale=on) for on in (False, True))
    params = jnp.zeros(())
    state, _ = optx.carry_over(old.step(1.0, params, old.init(params))[1], new.init(params))
    params, state = new.step(3.0, *new.step(2.0, params, state))
    assert params == -2 and np.isnan(optx.metrics(state)[KEY])  # it saw only part of this window
