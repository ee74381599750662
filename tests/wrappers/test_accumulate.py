import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.helpers import VIEWS, assert_close, assert_same_bits, is_finite

WEIGHTED = optx.accumulate(optx.sgd(1.0), 3, weighted=True)
ONE = jnp.ones(2)
SGD = optx.sgd(1.0)


@functools.partial(jax.jit, static_argnums=0)
def run(tx, grads, **extra):
    """The parameter after each call, from 0, and the last state."""

    def step(carry, inputs):
        params, state = tx.step(inputs[0], *carry, **inputs[1])
        return (params, state), params

    inputs = (jnp.array(grads, float), {name: jnp.array(x) for name, x in extra.items()})
    (_, state), path = jax.lax.scan(step, (jnp.zeros(()), tx.init(jnp.zeros(()))), inputs)
    return path, state


@pytest.mark.parametrize("view", ["step", "update"])
def test_micro_batches_of_unequal_length_give_the_large_batchs_step(view):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 20, 4)), rng.standard_normal((2, 20))
    peer, tx = optax.sgd(0.1, 0.9), optx.accumulate(optx.sgd(0.1, 0.9), 3, weighted=True)
    params = expected = jnp.ones(4)
    state, peer_state = tx.init(params), peer.init(params)

    def gradient(w, x, y):
        return np.float32(2 * x.T @ (x @ np.asarray(w) - y) / len(y))

    @jax.jit
    def step(grads, params, state, weight):
        if view == "step":
            return tx.step(grads, params, state, weight=weight)
        updates, state = tx.update(grads, state, params, weight=weight)
        return optx.apply_updates(params, updates), state

    for batch in zip(x, y):
        for part in zip(*(np.split(array, [1, 15]) for array in batch)):
            params, state = step(gradient(params, *part), params, state, len(part[1]))
        updates, peer_state = peer.update(gradient(expected, *batch), peer_state)
        expected += updates
        assert_close(params, expected)


def test_a_weighted_sum():
    tx = optx.accumulate(optx.sgd(1.0), 2, weighted=True, mean=False)
    assert_close(run(tx, [1, 10], weight=[3, 0.5])[0], np.array([0, -8]))


@pytest.mark.parametrize("weighted, short", [(False, 15), (True, 17.5)])
def test_a_flush_closes_a_short_window_and_the_next_is_whole(weighted, short):
    tx = optx.accumulate(optx.sgd(1.0), 3, weighted=weighted)
    weights = {"weight": [1, 3, 2, 2, 2]} if weighted else {}
    path, _ = run(tx, [10, 20, 1, 2, 3], **weights, flush=np.arange(5) == 1)
    assert_close(path, -np.array([0, short, short, short, short + 2]))


@pytest.mark.parametrize("view", VIEWS)
def test_a_flush_may_be_a_python_bool(view):
    class Flushing:
        tx = optx.accumulate(optx.sgd(1.0), 100)

        def __getattr__(self, name):
            return lambda *args, **_: getattr(self.tx, name)(*args, flush=True)

    assert view(Flushing(), 2.0, 0.0, Flushing.tx.init(0.0))[0] == -2


def test_a_window_with_no_weight_takes_no_step():
    tx = optx.accumulate(optx.adamw(0.1), 2, weighted=True)
    nan = np.nan  # the mean over no tokens
    path, state = run(tx, [1, 2, nan, 5, nan, 3], weight=[1, 1, 0, 0, 0, 4])
    expected_path, expected = run(tx, [1, 2, 3, 3, 0, 0], weight=[1, 1, 2, 2, 0, 0])
    assert path[3] == path[1] and path[5] == expected_path[3] and is_finite(state)
    assert_same_bits(state["accumulate"].inner, expected["accumulate"].inner)


@pytest.mark.parametrize("weight", [1e-30, 1e30, 2**31 - 1])
@pytest.mark.parametrize("grad", [1e-20, 1e20])
def test_only_the_ratios_of_the_weights_count(weight, grad):
    path, _ = run(WEIGHTED, [grad, 2 * grad, 6 * grad], weight=[weight] * 3)
    np.testing.assert_allclose(path[-1], -3 * grad, rtol=1e-6)


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_a_bad_traced_weight_spoils_its_window_where_a_guard_can_see_it(weight):
    tx = optx.accumulate(optx.skip_nonfinite(optx.sgd(1.0)), 2, weighted=True)
    path, state = run(tx, [1, 1, 2, 2], weight=[float(weight), 5.0, 1.0, 1.0])
    assert list(path) == [0, 0, 0, -2]
    assert optx.metrics(state)["skip_nonfinite/total_skipped"] == 1


def test_a_skipped_micro_batch_leaves_no_weight_behind():
    path, _ = run(optx.skip_nonfinite(WEIGHTED), [1, np.nan, 2, 4], weight=[2, 100, 1, 1])
    assert_close(path, np.array([0, 0, 0, -2]))


def test_nested_windows_pass_on_their_weight_and_a_flush():
    tx = optx.accumulate(WEIGHTED, 2, weighted=True)
    path, _ = run(tx, [1, 2, 3], weight=[1, 4, 5], flush=[False, False, True])
    assert_close(path, np.array([0, 0, -2.4]))


def test_every_may_be_a_schedule_of_whole_steps():
    def every(step):
        return jnp.minimum(step + 1, 3)

    grads, peer = np.arange(1.0, 13.0), optax.MultiSteps(optax.sgd(1.0), every)

    def step(state, grad):
        return peer.update(grad, state)[::-1]

    updates = jax.lax.scan(step, peer.init(jnp.zeros(())), grads)[1]
    assert_close(run(optx.accumulate(optx.sgd(1.0), every), grads)[0], np.cumsum(updates))


def test_a_fractional_length_rounds_up():
    tx = optx.accumulate(optx.sgd(1.0), optx.linear_schedule(0.0, 3.0, 2))
    assert list(run(tx, np.ones(6))[0]) == [-1, -1, -2, -2, -2, -3]


@pytest.mark.parametrize(
    "extra, message",
    [
        ({}, "needs weight="),
        ({"weights": 1}, "Did you mean weight="),
        ({"weight": -1}, "weight"),
        ({"weight": np.nan}, "weight"),
        ({"weight": np.ones(2)}, "weight"),
        ({"weight": 1, "flush": "yes"}, "flush"),
        ({"weight": 1, "flush": jnp.ones(2, bool)}, "flush"),
    ],
)
def test_bad_keywords(extra, message):
    with pytest.raises((TypeError, ValueError), match=message):
        WEIGHTED.step(1.0, 1.0, WEIGHTED.init(1.0), **extra)


def test_a_state_from_other_options_is_refused():
    plain = optx.accumulate(optx.sgd(1.0), 3)
    scheduled = optx.accumulate(optx.sgd(1.0), optx.constant_schedule(3))
    for tx, other in [(plain, WEIGHTED), (WEIGHTED, plain), (WEIGHTED, scheduled)]:
        with pytest.raises(ValueError, match="carry_over"):
            tx.step(1.0, 1.0, other.init(1.0), **({"weight": 1} if tx.weighted else {}))


def test_a_weighted_window_inside_an_unweighted_one_is_refused():
    with pytest.raises(ValueError, match="outer one weighted=True"):
        optx.accumulate(WEIGHTED, 2)


LATE = {
    "adamw": optx.adamw(0.1, weight_decay=0.5),
    "averages": optx.chain(optx.sgd(0.1, 0.9), optx.lookahead(sync_period=2), optx.ema(0.5)),
    "optax": optx.chain(optax.adamw(0.1, weight_decay=0.5)),
}


@pytest.mark.parametrize("name, view", list(zip(LATE, 2 * VIEWS)))
def test_a_leaf_with_no_gradient_in_the_closing_call_keeps_its_earlier_sum(name, view):
    inner, step = LATE[name], jax.jit(view, static_argnums=0)
    tx, params = optx.accumulate(inner, 2), {key: jnp.ones(2) for key in "abc"}
    actual, expected = (params, tx.init(params)), (params, inner.init(params))

    def grads(keys, size):
        return {key: np.float32([size, -2 * size]) if key in keys else None for key in "abc"}

    for early in ["ab", "a"]:  # `c` misses the first window, and `b` too misses the second
        actual = step(tx, grads("a", 3), *step(tx, grads(early, 1), *actual))
        expected = step(inner, grads(early, 0.5) | {"a": grads("a", 2)["a"]}, *expected)
        assert_close((actual[0], actual[1]["accumulate"].inner), expected)


@pytest.mark.parametrize("view", VIEWS)
def test_that_sum_reaches_the_wrappers_around_it(view):
    tx = optx.skip_nonfinite(optx.master_weights(optx.accumulate(optx.sgd(1.0), 2)))
    params = [jnp.zeros((), jnp.bfloat16)] * 2
    carry = view(tx, [1.0, 1.0], params, tx.init(params))
    assert view(tx, [3.0, None], *carry)[0] == [-2, -0.5]


@pytest.mark.parametrize("weighted", [False, True])
def test_a_bfloat16_sum_is_right_on_average(weighted):
    """Rounded to the nearest, a sum of ones would stop at 256."""
    tx = optx.accumulate(optx.sgd(1.0), 1000, weighted=weighted, state_dtype="bfloat16")
    params, extra = jnp.zeros(4096), {"weight": 2.0} if weighted else {}

    def call(i, carry):
        return tx.step(jnp.full(4096, 1.0 + (i >= 500)), *carry, **extra)

    first = jax.lax.fori_loop(0, 1000, call, (params, tx.init(params)))
    second = jax.lax.fori_loop(0, 1000, call, (params, first[1]))
    assert first[1]["accumulate"].total.dtype == jnp.bfloat16
    assert first[0].mean() == pytest.approx(-1.5, abs=0.005)
    assert abs(np.corrcoef(first[0], second[0])[0, 1]) < 0.1  # each window has noise of its own


def test_a_sum_is_not_dropped_for_want_of_parameters():
    tx = optx.accumulate(SGD, 2)
    _, state = tx.update([ONE, ONE], tx.init([ONE, ONE]))
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update([ONE, None], state)
