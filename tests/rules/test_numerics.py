"""Inputs at the edges of float16, bfloat16 and float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.helpers import after_steps, assert_close, train


def test_float16_gradients_neither_underflow_nor_overflow():
    params, _ = train(optx.adam(1e-3), jnp.ones(3), [jnp.array([1e-4, 1e-3, 300], jnp.float16)])
    assert_close(params, np.full(3, 0.999))


@pytest.mark.parametrize(
    ("dtype", "unit"),
    [(jnp.float16, 100), (jnp.float32, 1e20), (jnp.float32, 8e37), (jnp.bfloat16, 2.0**100)],
)
@pytest.mark.parametrize("wrap", [optx.chain, optx.skip_nonfinite])
def test_huge_gradients_are_clipped_not_zeroed(dtype, unit, wrap):
    tx, grads = wrap(optx.clip_by_global_norm(1.0)), jnp.array([3 * unit, 4 * unit], dtype)
    for update in (tx.update, jax.jit(tx.update)):
        assert_close(
            update(grads, tx.init(grads))[0], np.array([0.6, 0.8]), float(jnp.finfo(dtype).eps) * 2
        )


@pytest.mark.parametrize("unit", [0.0, 1e-30, 1e-15, 1.0, 1e19, 1e30])
def test_global_norm(unit):
    tree = {"a": jnp.array([3 * unit]), "b": jnp.array([4j * unit]), "n": 7}
    np.testing.assert_allclose(optx.global_norm(tree), 5 * unit, rtol=1e-6)


def test_a_clip_at_zero_is_refused():
    with pytest.raises(ValueError, match="max_norm"):
        optx.clip_by_global_norm(0.0)


@pytest.mark.parametrize(
    ("limit", "result"), [(optx.constant_schedule(0.0), 0.0), (np.inf, 3.0)], ids=["zero", "inf"]
)
def test_clipping_at_the_ends_of_its_range(limit, result):
    tx = optx.clip_by_global_norm(limit)
    assert tx.update(3.0, tx.init(0.0))[0] == result
    assert tx.update(0.0, tx.init(0.0))[0] == 0


def test_bias_correction_with_a_decay_near_one():
    tx = optx.adam(1.0, b2=0.999999, eps=0.0)
    state = tx.init(0.0)
    for _ in range(20):
        update, state = tx.update(0.37, state)
        assert abs(update + 1) < 1e-6


def test_decays_of_zero():
    assert_close(train(optx.adam(0.5, 0.0, 0.0), jnp.zeros(()), [1e3, -1e-3, 5.0])[0], -0.5, 1e-4)


@pytest.mark.parametrize("unit", [1e-25, 1.0, 1e20, 8e37])
def test_lars_takes_the_direction_of_a_gradient_of_any_size(unit):
    tx, params = optx.lars(1.0, trust_coefficient=0.5), jnp.array([0.0, 10.0])
    updates, _ = tx.update(jnp.array([3 * unit, 4 * unit]), tx.init(params), params)
    assert_close(updates, np.array([-3, -4]))


def test_each_unit_is_clipped_in_its_own_direction_whatever_its_size():
    tx, params = optx.adaptive_grad_clip(0.5), jnp.array([[0.0] * 4, [10.0] * 4])
    grads = np.outer([3, 4], [1e-3, 10, 1e20, 8e37]).astype(np.float32)
    assert_close(tx.update(grads, tx.init(params), params)[0], np.outer([3, 4], [1e-3, 1, 1, 1]))


def test_a_float16_first_moment_out_of_range_makes_steps_no_larger():
    tx = optx.adam(1.0, eps=0.0, mu_dtype="float16")
    grads = np.repeat(np.float32([[1e-9], [1e-7], [1], [1e6]]), 256, 1)

    def step(state, _):
        return tx.update(grads, state)[::-1]

    moves = -np.asarray(jax.lax.scan(step, tx.init(grads), length=100)[1])
    assert_close(moves[0], np.ones_like(grads), 1e-4)
    assert_close(moves[:, 2], np.ones((100, 256)), 0.01)
    assert moves.min() > 0.05 and moves.max() < 1.01


@pytest.mark.parametrize("make", [optx.adam, optx.rmsprop, optx.adagrad, optx.adafactor])
def test_a_huge_gradient_acts_as_under_a_guard_and_a_nan_still_shows(make):
    tx, params = make(0.1), jnp.ones(2)
    plain, state = after_steps(tx, params, jnp.array([1e21, 1.0]), 1)
    guarded, _ = after_steps(optx.skip_nonfinite(tx), params, jnp.array([1e21, 1.0]), 1)
    np.testing.assert_allclose(plain, guarded)
    assert plain[0] < 1 and all(np.isfinite(x).all() for x in jax.tree.leaves(state))
    assert np.isnan(after_steps(tx, params, jnp.array([jnp.nan, 1.0]), 1)[0][0])


@pytest.mark.parametrize("rule", [optx.rmsprop, optx.adadelta, optx.adafactor, optx.adabelief])
def test_an_infinite_gradient_shows_in_the_update(rule):
    tx, params = rule(0.1), jnp.ones(2)
    new, _ = tx.step(jnp.array([jnp.inf, 1e21]), params, tx.init(params))
    assert jnp.isnan(new[0]) and jnp.isfinite(new[1])
