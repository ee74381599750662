import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import assert_same_bits, is_finite
from tests.versions import IS_OLD, make_mesh, shard_map

INNER = optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(0.01), optx.ema(0.9))


@functools.partial(jax.jit, static_argnums=0)
def run(tx, grads, **extra):
    """The last parameters and state, and every step's metrics."""

    def step(carry, inputs):
        params, state = tx.step(inputs[0], *carry, **inputs[1])
        return (params, state), optx.metrics(state)

    params = jnp.ones(grads.shape[1:])
    return *(end := jax.lax.scan(step, (params, tx.init(params)), (grads, extra)))[0], end[1]


def noise(steps, seed=0):
    return np.random.default_rng(seed).standard_normal((steps, 8), np.float32)


def skipped(signal, tx=optx.skip_spikes(optx.sgd(0.0)), by="norm"):  # noqa: B008
    """The steps that are skipped when the norm, or the value, follows `signal`."""
    signal = np.float32(signal)
    extra = {} if by == "norm" else {"value": signal}
    log = run(tx, (signal if by == "norm" else np.ones_like(signal))[:, None], **extra)[2]
    return list(np.flatnonzero(log["skip_spikes/skipped"]))


def around_one(steps=400):
    return 1 + 0.05 * np.random.default_rng(0).standard_normal(steps)


@pytest.mark.parametrize("size", [30.0, 1e30, np.inf, np.nan])
def test_a_run_with_a_spike_ends_where_the_run_without_that_step_ends(size):
    grads, tx = noise(100), optx.skip_spikes(INNER)
    params, state, log = run(tx, np.insert(grads, 70, size, axis=0))
    expected_params, expected, _ = run(tx, grads)
    assert_same_bits(params, expected_params)
    assert_same_bits(state["skip_spikes"].inner, expected["skip_spikes"].inner)
    assert log["skip_spikes/total_skipped"][-1] == 1 and is_finite(state)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize("sigmas", [5.9, 6.1])
def test_the_limit_is_the_mean_plus_sigmas_deviations_of_the_window(sigmas, scale):
    signal = around_one()
    signal[:200] *= 3  # before the window, so it must not count
    last = signal[-129:-1]
    signal[-1] = last.mean() + sigmas * last.std(ddof=1)
    assert skipped(signal * scale) == ([399] if sigmas > 6 else [])


def test_ordinary_noise_is_not_skipped():
    rng = np.random.default_rng(1)
    assert skipped(np.linalg.norm(noise(400), axis=1) * np.geomspace(10, 1, 400)) == []
    assert skipped(np.exp(0.2 * rng.standard_normal(400))) == []
    assert skipped(np.where(np.arange(400) % 4, 1, 10)) == []
    assert skipped(np.where(np.arange(400) == 300, 1 + 1e-6, 1)) == []
    assert skipped(np.where(np.arange(400) == 300, 1e-6, around_one())) == []


def test_no_finite_step_is_skipped_without_enough_history():
    signal = around_one()
    signal[[1, 5, 20]] = 1e3, np.nan, 1e9
    assert skipped(signal) == [5]


def test_one_spike_does_not_hide_the_next():
    signal = around_one()
    signal[[200, 201, 230]] = 1e9, 1e4, 2
    assert skipped(signal) == [200, 201, 230]


@pytest.mark.parametrize("before, after", [(1, 3), (1, 1e30), (0, 1)])
def test_a_lasting_rise_is_followed_and_then_guarded(before, after):
    signal = around_one() * np.where(np.arange(400) < 200, before, after)
    signal[-1] *= 2
    assert skipped(signal) == [*range(200, 208), 399]


def test_steps_that_are_not_finite_do_not_wear_the_history_out():
    signal = around_one()
    signal[100:300], signal[300] = np.nan, 5
    assert skipped(signal) == list(range(100, 301))


def test_a_value_is_watched_in_place_of_the_norm():
    signal = around_one() - 5
    signal[[100, 200, 300]] = -3, np.nan, -9
    assert skipped(signal, by="value") == [100, 200]
    grads = np.ones((400, 1), np.float32)
    grads[[100, 200], 0] = 1e6, np.inf
    log = run(optx.skip_spikes(optx.sgd(0.0)), grads, value=np.float32(around_one()))[2]
    assert list(np.flatnonzero(log["skip_spikes/skipped"])) == [200]


def test_values_are_not_judged_against_norms():
    tx = optx.skip_spikes(optx.sgd(0.0))
    params, state, _ = run(tx, np.float32(around_one())[:, None])
    state = tx.step(params, params, state, value=100.0)[1]
    assert not optx.metrics(state)["skip_spikes/skipped"]


def test_the_metrics_are_those_of_skip_nonfinite():
    def names(guard):
        return set(optx.metrics(optx.chain(guard=guard(INNER)).init(0.0)))

    assert names(optx.skip_spikes) == names(optx.skip_nonfinite)


def test_a_growing_loss_scale_is_no_spike():
    tx = optx.loss_scale(optx.skip_spikes(optx.sgd(0.0)), 1.0, growth_interval=100, factor=16.0)
    signal = around_one() * 16.0 ** (np.arange(400) // 100)
    signal[350] *= 2
    assert skipped(signal, tx) == [350]


def test_the_nesting_with_accumulate_decides_what_a_spike_costs():
    grads = np.float32(around_one(200))[:, None]
    grads[150] = 100
    outside = run(optx.skip_spikes(optx.accumulate(optx.sgd(1.0), 2, mean=False)), grads)[0]
    np.testing.assert_allclose(1 - outside, grads[:-1].sum() - 100, rtol=1e-5)
    inside = run(optx.accumulate(optx.skip_spikes(optx.sgd(1.0)), 2, mean=False), grads)[0]
    np.testing.assert_allclose(1 - inside, grads.sum() - 100 - grads[151], rtol=1e-5)


@pytest.mark.parametrize("by", ["norm", "value"])
def test_devices_agree_when_one_of_them_sees_a_spike(by):
    tx = optx.skip_spikes(optx.sgd(0.1), axis_name="data")
    grads, values = noise(60), np.abs(noise(60, 1)[:, :4])
    (grads if by == "norm" else values)[50, 2] = 1e3

    @shard_map(
        mesh=make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,)),
        in_specs=(P("data"), P(None, "data"), P(None, "data")),
        out_specs=P("data"),
        check_vma=not IS_OLD,  # JAX 0.5.3 cannot check a carry that starts as a scalar constant
    )
    def train(params, grads, values):
        def step(carry, inputs):
            extra = {"value": inputs[1][0]} if by == "value" else {}
            return tx.step(inputs[0], *carry, **extra), None

        return jax.lax.scan(step, (params, tx.init(params)), (grads, values))[0][0]

    params = jax.jit(train)(np.zeros(8, np.float32), grads, values)
    np.testing.assert_allclose(params, -0.1 * np.delete(grads, 50, 0).sum(0), atol=1e-5)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: optx.skip_spikes(INNER, 0), "sigmas"),
        (lambda: optx.skip_spikes(INNER, window=1), "window"),
        (lambda: optx.skip_spikes(6.0), "must be a transformation"),
        (lambda: optx.skip_spikes(optx.loss_scale(INNER)), r"loss_scale\(skip_spikes\("),
        (lambda: run(optx.skip_spikes(INNER), noise(2), value=noise(2)), "value= must be a real"),
        (
            lambda: optx.skip_spikes(INNER, window=8).step(
                1.0, 1.0, optx.skip_spikes(INNER).init(1.0)
            ),
            "window of 128",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
