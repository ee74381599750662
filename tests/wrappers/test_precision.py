import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.helpers import (
    VIEWS,
    after_steps,
    assert_close,
    assert_same_bits,
    gradients,
    random_tree,
    recipe,
    train,
)

WRAPPERS = [optx.master_weights, optx.kahan, optx.stochastic_rounding]
views = pytest.mark.parametrize("view", VIEWS)
wrappers = pytest.mark.parametrize("wrap", WRAPPERS)
dtypes = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
ONE = jnp.ones(2)


def mean(x):
    return np.asarray(x, float).mean()


@pytest.mark.quick("bfloat16-*")
@views
@wrappers
@dtypes
def test_decay_alone_moves_a_narrow_weight(wrap, view, dtype):
    tx, params = wrap(optx.adamw(1e-3, weight_decay=0.1)), jnp.ones(1024, dtype)
    carry = (params, tx.init(params))
    params, _ = jax.lax.fori_loop(0, 1000, lambda _, c: view(tx, 0 * params, *c), carry)
    assert mean(params) == pytest.approx((1 - 1e-4) ** 1000, abs=3e-3)


@views
@wrappers
def test_small_steps_survive_lookahead_and_ema(wrap, view):
    chain = optx.chain(optx.sgd(1e-3), optx.lookahead(), optx.ema(0.9))
    grads = [jnp.ones(1024)] * 403
    params, state = train(wrap(chain), jnp.ones(1024, jnp.bfloat16), grads, view)
    exact, exact_state = train(chain, jnp.ones(1024), grads)
    assert mean(params) == pytest.approx(mean(exact), abs=3e-3)
    average = mean(optx.eval_params(exact_state, exact))
    assert mean(optx.eval_params(state, params)) == pytest.approx(average, abs=3e-3)


@views
def test_master_weights_are_the_float32_run(view):
    start, grads = random_tree(dtype=jnp.bfloat16), gradients(10)
    params, state = train(optx.master_weights(recipe()), start, grads, view)
    exact, _ = train(recipe(), jax.tree.map(lambda x: x.astype(jnp.float32), start), grads)
    assert_close(state["master_weights"].master, exact)
    assert_close(params, exact, 2**-8, 2e-4)


@wrappers
def test_wide_parameters_pass_through_at_no_cost(wrap):
    params, state = train(wrap(optx.sgd(0.1)), random_tree(), gradients(3))
    assert_same_bits(params, train(optx.sgd(0.1), random_tree(), gradients(3))[0])
    assert all(x.ndim == 0 for x in jax.tree.leaves(state))


@pytest.mark.quick("skip_nonfinite-*")
@views
@wrappers
@pytest.mark.parametrize("pause", [optx.skip_nonfinite, lambda tx: optx.accumulate(tx, 2)])
def test_a_pause_inside_leaves_the_parameters_alone(wrap, view, pause):
    tx, shape = wrap(pause(optx.sgd(0.7))), (4096,)
    before, state = train(tx, random_tree(0, jnp.bfloat16, shape), gradients(4, shapes=shape), view)
    assert_same_bits(view(tx, jnp.full(shape, jnp.nan), before, state)[0], before)


def rounded(update, start, seed=0, steps=0):
    tx = optx.stochastic_rounding(optx.identity(), seed)
    state = tx.init(start)
    for _ in range(steps + 1):
        params, state = tx.step(
            jax.tree.map(lambda p: jnp.full(p.shape, update), start), start, state
        )
    return params


@pytest.mark.parametrize(
    ("dtype", "start", "share"),
    [
        (jnp.bfloat16, 1.0, 0.3),
        (jnp.bfloat16, -3.0, 0.01),
        (jnp.float16, 1.0, 0.8),
        (jnp.float16, 2.0**-20, 0.3),  # subnormal
        (jnp.float16, 0.0, 0.3),
    ],
)
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype, start, share):
    above = float(np.nextafter(np.array(start, dtype), np.array(np.inf, dtype)))
    values = np.asarray(rounded(share * (above - start), jnp.full(200_000, start, dtype)), float)
    assert set(values) == {start, above}
    assert (values == above).mean() == pytest.approx(share, abs=4e-3)


def test_the_noise_is_reproducible_and_independent():
    start = [jnp.ones((300, 300), jnp.bfloat16)] * 2
    first = rounded(2.0**-8, start)
    assert_same_bits(first, rounded(2.0**-8, start))
    others = [
        first[1],
        rounded(2.0**-8, start, seed=1)[0],
        *rounded(2.0**-8, start, steps=1),
        *(jnp.roll(first[0], 1, axis) for axis in (0, 1)),
    ]
    correlations = np.corrcoef([np.asarray(x, float).ravel() for x in (first[0], *others)])
    assert np.abs(correlations - np.eye(len(correlations))).max() < 0.015


def test_replicas_round_alike():
    copies = jax.pmap(lambda p: rounded(2.0**-8, p))(jnp.ones((4, 1000), jnp.bfloat16))
    assert_same_bits(list(np.asarray(copies)), [rounded(2.0**-8, jnp.ones(1000, jnp.bfloat16))] * 4)


@views
@wrappers
@dtypes
def test_nan_and_infinity_stay_as_they_are(wrap, view, dtype):
    tx, params = wrap(optx.identity()), jnp.array([jnp.nan, jnp.inf, -jnp.inf, 1, 1], dtype)
    params, _ = train(tx, params, [jnp.array([0, 0, 0, jnp.inf, jnp.nan])] * 2, view)
    np.testing.assert_array_equal(
        np.asarray(params, float), [np.nan, np.inf, -np.inf, np.inf, np.nan]
    )


@pytest.mark.parametrize("through", ["step", "update"])
def test_master_weights_follow_an_edit_of_one_last_digit(through):
    tx, params = optx.master_weights(optx.sgd(1e-6)), jnp.ones((), jnp.bfloat16)
    state = tx.init(params)
    for _ in range(20):
        params += 2**-7
        if through == "step":
            params, state = tx.step(1.0, params, state)
        else:
            updates, state = tx.update(1.0, state, params)
            params = optx.apply_updates(params, updates)
    assert params == 1 + 20 * 2**-7


@pytest.mark.parametrize("through", ["step", "update"])
def test_kahan_forgets_what_it_owed_to_a_weight_that_was_replaced(through):
    tx, params = optx.kahan(optx.sgd(0.01)), jnp.full(2, 100, jnp.bfloat16)
    _, state = after_steps(tx, params, ONE, 20, through)
    params, _ = after_steps(tx, 0 * params, ONE, 1, through, state)
    np.testing.assert_allclose(params.astype(float), -0.01, rtol=0.01)
