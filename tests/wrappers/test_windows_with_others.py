"""What has to cross the edge of an `accumulate` window: a flush, a bound, a missing value."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.helpers import VIEWS, assert_close
from tests.wrappers.windows import run, weighted

FLUSH_LAST = [False, False, True]
ONE = jnp.ones(2)
SGD = optx.sgd(1.0)


@pytest.mark.parametrize("through", ["step", "update"])
def test_a_flush_on_an_empty_window_reaches_the_window_inside(through):
    tx = weighted(weighted(optx.sgd(1.0), 9))
    params, _ = run(tx, [1, 3, np.nan], 0.0, through, weight=[3, 1, 0], flush=FLUSH_LAST)
    assert params == -1.5


@pytest.mark.parametrize("through", ["step", "update"])
def test_a_skipped_flush_reaches_the_window_inside(through):
    tx = optx.skip_nonfinite(optx.accumulate(optx.accumulate(optx.sgd(1.0), 9), 2))
    assert run(tx, [1, 3, np.nan], 0.0, through, flush=FLUSH_LAST)[0] == -2


def test_a_flush_of_two_empty_windows_takes_no_step():
    tx = weighted(weighted(optx.adamw(1.0, weight_decay=0.5), 9))
    params, state = run(tx, [np.nan], 1.0, weight=[0], flush=[True])
    assert params == 1 and optx.metrics(state)["adamw/count"] == 0


@pytest.mark.parametrize("value", [0.0, 9.0, np.nan])
def test_optaxs_plateau_does_not_judge_an_empty_call_that_closes_a_window(value):
    tx = weighted(optx.chain(optx.sgd(1.0), optax.contrib.reduce_on_plateau(0.5, 1)))
    values = [3, 3, 3, value, 2, 2, 2, 2]
    params, _ = run(tx, [1] * 8, weight=[1, 1, 1, 0, 1, 1, 1, 1], value=values)
    assert_close(params, -3.5)


def positive(params):
    return jnp.maximum(params, 2.0**-27)


@optx.inject_hyperparams
def injected(learning_rate):
    return optx.chain(optx.sgd(learning_rate), optx.project(positive))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("wrap", [optx.master_weights, optx.kahan])
@pytest.mark.parametrize("inner", ["optax", "injected"])
def test_a_bound_holds_outside_a_window(inner, wrap, view):
    foreign = optx.chain(optax.sgd(1.0), optx.project(positive))
    tx = wrap(optx.accumulate(foreign if inner == "optax" else injected(1.0), 1))
    params = jnp.ones((), jnp.bfloat16)
    assert view(tx, 2 * params, params, tx.init(params))[0] > 0


def test_an_injected_bound_does_not_leak_from_a_window():
    def make(low):
        return optx.chain(optx.sgd(1.0), optx.project(lambda p: jnp.maximum(p, low)))

    tx, params = optx.kahan(optx.accumulate(optx.inject_hyperparams(make)(0.5), 1)), jnp.bfloat16(1)
    assert jax.jit(tx.step)(2 * params, params, tx.init(params))[0] == 0.5


def test_an_average_after_a_window_must_decay_once_a_step():
    window = optx.accumulate(optx.accumulate(SGD, 4), 2)
    for every in (1, 4):
        with pytest.raises(ValueError, match="every=8"):
            optx.chain(window, optx.ema(0.9, every=every))
    assert "ema" in optx.chain(window, optx.ema(0.9, every=16)).init(ONE)
