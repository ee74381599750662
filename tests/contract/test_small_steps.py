"""Steps and averaging weights far below a dtype's spacing add up to the float64 result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.helpers import VIEWS, assert_close, repeat, started, through_step
from tests.versions import enable_x64

REMEDIES = [optx.master_weights, optx.kahan, optx.stochastic_rounding]
SPACING = 2.0**-5  # of bfloat16, from 4 to 8


@functools.partial(jax.jit, static_argnums=(0, 2))
def outcome(tx, params, view):
    grads = {"w": np.diag([1, 0.1, 0.01, 1e-3]) + 1e-3, "b": np.array([1, 0.1, -0.01, 1e-3])}
    params, state = repeat(tx, params, jax.tree.map(np.float32, grads), 1000, view)
    return params, optx.eval_params(state, params)


def assert_keeps_small_steps(narrow, tx, view, is_random):
    """`narrow` on bfloat16 parameters, against `tx` on float64 ones.

    `is_random` says that `narrow` rounds the parameters at random.
    """
    rng = np.random.default_rng(0)
    start = {"w": rng.uniform(5, 7, (4, 4)), "b": rng.uniform(5, 7, 4)}
    start = jax.tree.map(lambda x: x.astype(jnp.bfloat16), start)
    actual = outcome(narrow, start, view)
    # On constant gradients SOAP normalises its own rounding errors, so that plain float32 ends 0.12
    # from float64. Only the allowance for rounding at random covers that.
    is_float32 = isinstance(tx, optx.soap) and not isinstance(narrow, optx.stochastic_rounding)
    with enable_x64(not is_float32):
        wide = jax.tree.map(np.float32 if is_float32 else np.float64, start)
        exact = outcome(tx, wide, through_step)
    for a, b, first in zip(*map(jax.tree.leaves, (actual, exact, (start, start)))):
        a, b, first = (np.asarray(x, np.float64) for x in (a, b, first))
        move, spacing = np.abs(b - first), np.maximum(np.abs(b) / 128, SPACING)
        # Rounding at random adds a variance of at most the spacing times each step.
        noise = 4 * np.sqrt(move * spacing) if is_random else 0
        np.testing.assert_array_less(np.abs(a - b), spacing + 0.05 * move + noise)


@pytest.mark.quick("*-kahan-through_step")
@pytest.mark.catalog(skip="remedy")
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("remedy", REMEDIES)
def test_a_remedy_keeps_the_small_steps_of_every_transformation(make, remedy, view):
    is_random = remedy is optx.stochastic_rounding
    assert_keeps_small_steps(remedy(make(1e-3)), make(1e-3), view, is_random)


@pytest.mark.catalog(only="remedy")
@pytest.mark.parametrize("view", VIEWS)
def test_a_remedy_keeps_small_steps_wherever_it_is_nested(make, tags, view):
    assert_keeps_small_steps(make(1e-3), make(1e-3), view, tags.stochastic_rounding)


@pytest.mark.full  # wrappers/test_precision.py has a shorter run
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("remedy", REMEDIES)
def test_weight_decay_alone_adds_up(remedy, view):
    tx = optx.skip_nonfinite(remedy(optx.adamw(1e-3, weight_decay=0.01)))
    start = [jnp.full(256, 1.5, jnp.bfloat16), jnp.full(256, -1.5, jnp.float16)]
    params, _ = repeat(tx, start, [jnp.zeros(256)] * 2, 10_000, view)
    means = [np.asarray(x, np.float64).mean() for x in params]
    assert_close(means, list(np.array([1.5, -1.5]) * (1 - 1e-5) ** 10_000), 0, 8e-3)


@pytest.mark.parametrize(
    "tx",
    [
        optx.ema(1 - 1e-6),
        optx.skip_nonfinite(optx.ema(1 - 2e-6, every=2)),
        optx.lookahead(sync_period=1, slow_step_size=1e-6),
    ],
    ids=["ema", "guarded-ema", "lookahead"],
)
def test_float32_averages_take_weights_below_their_spacing(tx):
    """The parameters are put back each time, 1% above where the average starts."""
    start, steps = jnp.array([1.0, -3.0, 1e-3, 700.0]), 20_000
    params = 1.01 * start
    state = jax.lax.fori_loop(
        0, steps, lambda _, s: tx.step(0 * start, params, s)[1], started(tx, start)
    )
    reached = np.asarray(optx.eval_params(state, params), np.float64) / np.asarray(start) - 1
    assert_close(reached, np.full(4, 0.01 * (1 - (1 - 1e-6) ** steps)), 0.03, 0)


def test_sums_of_narrow_gradients_lose_nothing():
    tx, params = optx.accumulate(optx.sgd(1.0), 4096, mean=False), jnp.zeros(2)
    assert_close(repeat(tx, params, jnp.ones(2, jnp.bfloat16), 4096)[0], np.full(2, -4096))
