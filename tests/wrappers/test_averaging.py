"""Lookahead and EMA."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.helpers import (
    VIEWS,
    after_steps,
    assert_close,
    assert_same_bits,
    gradients,
    random_tree,
    started,
    train,
)

GRADS = gradients(14, shapes=(3,))
START = random_tree(shapes=(3,))
ONE = jnp.ones(2)
SGD = optx.sgd(1e-4)
AVERAGED = optx.chain(SGD, optx.ema(0.999))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("start_step", "reset"), [(0, False), (4, False), (0, True), (4, True)])
def test_lookahead_against_numpy(view, start_step, reset):
    p = slow = np.array(START, float)
    b = 0
    for t, g in enumerate(GRADS, 1):
        b = 0.9 * b + np.array(g, float)
        p = p - 0.1 / t * b
        if t <= start_step:
            slow = p
        elif t % 3 == 0:
            p = slow = slow + 0.4 * (p - slow)
            b = 0 if reset else b
    for library in (optx, optax):
        inner = library.sgd(lambda step: 0.1 / (step + 1), 0.9)
        tx = optx.lookahead(inner, 3, 0.4, reset, start_step=start_step)
        params, state = train(tx, START, GRADS, view)
        assert_close((params, optx.eval_params(state, params)), (p, slow))


@pytest.mark.parametrize("library", [optx, optax])
def test_a_reset_restarts_the_bias_correction(library):
    ours = train(optx.lookahead(library.adam(0.1), 3, 0.5, True), START, GRADS)[0]
    theirs, pair = (
        optax.lookahead(optax.adam(0.1), 3, 0.5, True),
        optax.LookaheadParams(START, START),
    )
    state = theirs.init(pair)
    for g in GRADS:
        updates, state = theirs.update(g, state, pair)
        pair = optax.apply_updates(pair, updates)
    assert_close(ours, pair.fast, 1e-4)


def test_wrapping_equals_chaining():
    wrapped = train(optx.lookahead(optx.adamw(0.1)), START, GRADS)[0]
    assert_same_bits(wrapped, train(optx.chain(optx.adamw(0.1), optx.lookahead()), START, GRADS)[0])


def test_lookahead_has_the_variance_that_theory_gives():
    lr, a, k, alpha = 0.1, 1.5, 5, 0.5
    r = 1 - lr * a
    plain = (lr * a) ** 2 / (1 - r**2)
    kept = alpha**2 * (1 - r ** (2 * k))
    damped = plain * kept / (kept + 2 * alpha * (1 - alpha) * (1 - r**k))
    noise = np.random.default_rng(0).standard_normal((100, 50_000), np.float32)
    for tx, expected in ((optx.sgd(lr), plain), (optx.lookahead(optx.sgd(lr), k, alpha), damped)):
        x = jnp.zeros(noise.shape[1])
        (x, state), _ = jax.lax.scan(
            lambda carry, c, tx=tx: (tx.step(a * (carry[0] - c), *carry), None),
            (x, tx.init(x)),
            noise,
        )
        assert optx.eval_params(state, x).var() == pytest.approx(expected, rel=0.02)


def test_periods_keep_their_rhythm_once_the_count_is_full():
    tx, params = optx.lookahead(optx.sgd(1.0), 3, 0.0), jnp.zeros(())
    state = tx.init(params)
    state["lookahead"] = state["lookahead"]._replace(steps=jnp.int32(2**31 - 3))
    synced = []
    for _ in range(9):
        params, state = tx.step(1.0, params, state)
        synced.append(bool(params == 0))
    assert synced == [t % 3 == 0 for t in range(2**31 - 2, 2**31 + 7)]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("debias", [False, True])
@pytest.mark.parametrize(("start_step", "every"), [(0, 1), (3, 1), (3, 4)])
def test_ema_against_numpy(view, debias, start_step, every):
    def decay(step):
        return 0.9 - 0.5 / (step + 1)

    p = average = first = np.array(START, float)
    share_of_first = 1
    for t, g in enumerate(GRADS, 1):
        p = p - 0.1 * np.array(g, float)
        if t <= start_step:
            average = first = p
        elif t % every == 0:
            average = decay(t - 1) * average + (1 - decay(t - 1)) * p
            share_of_first *= decay(t - 1)
    if debias:
        average = (average - share_of_first * first) / (1 - share_of_first)
    tx = optx.chain(
        optx.sgd(0.1), optx.ema(decay, debias=debias, start_step=start_step, every=every)
    )
    params, state = train(tx, START, GRADS, view)
    assert_close(optx.eval_params(state, params), average)
    assert_same_bits(params, train(optx.sgd(0.1), START, GRADS, view)[0])


def test_ema_follows_masked_leaves_at_no_cost():
    tx = optx.chain(optx.sgd(0.1), optx.lookahead(), optx.ema(0.5, mask={"w": True, "b": False}))
    params, state = train(tx, random_tree(), gradients(3))
    weights = optx.eval_params(state, params)
    assert_same_bits(weights["b"], params["b"])
    assert state["ema"].average["b"] is None and not np.allclose(weights["w"], params["w"])


def test_ema_alone_averages_bfloat16_without_stalling():
    tx, moved = optx.ema(0.999), jnp.full(2, 2, jnp.bfloat16)
    state = started(tx, jnp.ones(2, jnp.bfloat16))
    state = jax.lax.fori_loop(0, 2000, lambda _, s: tx.update(0 * moved, s, moved)[1], state)
    assert_close(state["ema"].average, np.full(2, 2 - 0.999**2000), 1e-4)
    assert optx.eval_params(state, moved).dtype == jnp.bfloat16


@pytest.mark.parametrize(("decay", "target"), [(0.9999, 2.0), (0.999999, 1.05)])
def test_a_bfloat16_average_does_not_stall(decay, target):
    tx, steps, moved = optx.ema(decay, state_dtype="bfloat16"), 10_000, jnp.full(1000, target)
    state = started(tx, jnp.ones(1000))
    state = jax.lax.fori_loop(0, steps, lambda _, s: tx.step(0 * moved, moved, s)[1], state)
    average = np.asarray(state["ema"].average)
    assert average.nbytes == 2 * average.size
    # Each element climbs by whole spacings of 2**-7, at random.
    expected = (target - 1) * (1 - decay**steps)
    deviation = np.sqrt(expected * 2**-7 / average.size)
    assert average.astype(float).mean() - 1 == pytest.approx(expected, abs=3 * deviation)


@pytest.mark.parametrize("every", [1, 2])
def test_a_power_average_against_its_closed_form(every):
    path = np.array(START, float) - 0.1 * np.cumsum(GRADS, 0, float)
    edges = np.arange(0, len(GRADS) + 1, every) / len(GRADS)
    expected = np.diff(edges ** (6.9372 + 1)) @ path[every - 1 :: every]
    tx = optx.chain(optx.sgd(0.1), optx.ema(optx.power_decay(0.1), every=every))
    assert_close(train(tx, START, GRADS)[1]["ema"].average, expected)


def test_a_power_average_still_moves_after_a_billion_steps():
    tx, ones = optx.ema(optx.power_decay(0.1)), jnp.ones(2)
    state = {"ema": tx.init(0 * ones)["ema"]._replace(steps=jnp.int32(10**9))}
    assert_close(tx.step(0 * ones, ones, state)[1]["ema"].average, 7.9372e-9 * ones, 1e-4, 0)


@pytest.mark.parametrize("link", [optx.ema, optx.lookahead])
@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_storage_that_cannot_hold_weights_is_refused(link, dtype):
    with pytest.raises(ValueError, match="smallest choice is 'bfloat16'"):
        link(state_dtype=dtype)


KEEPERS = {
    "lookahead": optx.lookahead(SGD),
    "schedule-free": optx.schedule_free_adamw(1e-4),
    "ema": AVERAGED,
    "sparse-ema": optx.chain(SGD, optx.ema(0.9, every=4)),
    "guarded": optx.skip_nonfinite(optx.chain(SGD, optx.lookahead(), optx.ema())),
    "accumulate": optx.accumulate(AVERAGED, 2),
    "offload": optx.offload(AVERAGED),
    "prodigy": optx.prodigy(),
}


@pytest.mark.parametrize("through", ["step", "update"])
@pytest.mark.parametrize("name", KEEPERS)
def test_the_first_step_takes_the_parameters_that_it_is_given(name, through):
    tx = KEEPERS[name]
    params, state = after_steps(tx, ONE, ONE, 5, through, optx.set_step(tx.init(3 * ONE), 100))
    expected, other = after_steps(tx, ONE, ONE, 5, through, optx.set_step(tx.init(ONE), 100))
    np.testing.assert_array_equal(params, expected)
    np.testing.assert_array_equal(optx.eval_params(state, params), optx.eval_params(other, params))
