"""Skipping, loss scaling and accumulation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.helpers import (
    VIEWS,
    assert_close,
    assert_same_bits,
    gradients,
    random_tree,
    recipe,
    stack,
    train,
)

BAD = jax.tree.map(lambda x: x.at[0].set(jnp.nan), random_tree())
views = pytest.mark.parametrize("view", VIEWS)


def scaled(grads, factor):
    return jax.tree.map(lambda g: g * factor, grads)


def outcome(params, state):
    return params, optx.eval_params(state, params)


@views
@pytest.mark.parametrize("library", [optx, optax])
def test_skipped_steps_leave_no_trace_however_many(view, library):
    tx, good = optx.skip_nonfinite(recipe(library)), gradients(7)
    params, state = train(tx, random_tree(), [*good[:2], *[BAD] * 300, *good[2:], BAD, BAD], view)
    assert_close(outcome(params, state), outcome(*train(recipe(library), random_tree(), good)))
    log = optx.metrics(state)
    assert [log[f"skip_nonfinite/{k}skipped"] for k in ("", "total_", "consecutive_")] == [
        1,
        302,
        2,
    ]


def test_the_largest_finite_gradients_are_not_skipped():
    tx, grads = optx.skip_nonfinite(optx.sgd(1e-38 * 4)), jnp.full(1000, 3e38)
    assert_close(tx.step(grads, jnp.zeros(1000), tx.init(grads))[0], np.full(1000, -12.0))


def test_a_nan_does_not_reach_derivatives():
    def final(rate):
        return train(optx.skip_nonfinite(optx.adam(rate)), jnp.zeros(()), [1.0, jnp.nan, 1.0])[0]

    assert jax.grad(final)(0.1) == pytest.approx(-2, rel=1e-4)


@pytest.mark.parametrize("guard", [optx.skip_nonfinite, optx.loss_scale])
def test_devices_decide_alike(guard):
    tx, params = guard(optx.sgd(0.1), axis_name="i"), random_tree()
    run = jax.pmap(lambda g: tx.step(g, params, tx.init(params))[0], "i")
    assert_same_bits(run(stack([params, params, BAD, params])), stack([params] * 4))
    assert not np.array_equal(run(stack([params] * 4))["w"][0], params["w"])


@views
def test_loss_scale_widens_before_it_unscales(view):
    tx = optx.loss_scale(optx.chain(optx.clip_by_global_norm(1.0), optx.sgd(1e9)))
    state = tx.init(jnp.zeros(2))

    def loss(p):
        return optx.scale_loss(1e-9 * p.astype(jnp.float32).sum(), state)

    params, state = view(tx, jax.grad(loss)(jnp.zeros(2, jnp.float16)), jnp.zeros(2), state)
    assert_close(params, -np.ones(2), 2e-3)
    assert_close(optx.metrics(state)["clip_by_global_norm/grad_norm"], 2**0.5 * 1e-9, 2e-3, 0)


def test_the_scale_backs_off_and_recovers_within_its_bounds():
    tx = optx.loss_scale(optx.sgd(0.1), 8.0, growth_interval=3, min_scale=2.0, max_scale=32.0)
    grads = jnp.array([1, 1, jnp.inf, 1, 1, 1] + [jnp.inf] * 500 + [1] * 500)

    def step(state, g):
        return tx.update(g, state)[1], optx.metrics(state)["loss_scale/loss_scale"]

    scales = jax.lax.scan(step, tx.init(0.0), grads)[1].tolist()
    assert scales[:9] == [8, 8, 8, 4, 4, 4, 8, 4, 2]
    assert (min(scales), scales[506], scales[509], max(scales), scales[-1]) == (2, 2, 4, 32, 32)


def test_a_static_scale_stays():
    tx = optx.loss_scale(optx.sgd(1.0), 4.0, dynamic=False, growth_interval=1)
    params, state = train(tx, jnp.zeros(()), [4.0, jnp.inf, 4.0])
    assert params == -2 and optx.scale_loss(1.0, state) == 4
    with pytest.raises(ValueError, match="no loss_scale"):
        optx.scale_loss(1.0, optx.sgd(1.0).init(0.0))


NESTINGS = {
    "plain": lambda tx: optx.accumulate(tx, 3),
    "in a guard": lambda tx: optx.skip_nonfinite(optx.accumulate(tx, 3)),
    "around a guard": lambda tx: optx.accumulate(optx.skip_nonfinite(tx), 3),
    "in loss_scale": lambda tx: optx.loss_scale(optx.accumulate(tx, 3), 4.0),
    "around loss_scale": lambda tx: optx.accumulate(optx.loss_scale(tx, 4.0), 3),
}


@pytest.mark.quick(
    "plain-*",
    "in a guard-through_step",
    "around a guard-through_update",
    "in loss_scale-through_step",
)
@views
@pytest.mark.parametrize("nesting", NESTINGS)
def test_accumulation_equals_steps_on_the_means(nesting, view):
    micro, tx = gradients(12), NESTINGS[nesting](recipe())
    means = [jax.tree.map(lambda *g: sum(g) / 3, *micro[i : i + 3]) for i in range(0, 12, 3)]
    carry, step = (random_tree(), tx.init(random_tree())), jax.jit(view, static_argnums=0)
    for call, grads in enumerate(scaled(micro, 4 if "loss_scale" in nesting else 1), 1):
        before, carry = carry[0], step(tx, grads, *carry)
        if call % 3:
            assert_same_bits(carry[0], before)
    assert_close(outcome(*carry), outcome(*train(recipe(), random_tree(), means)))
    assert optx.metrics(carry[1])["adamw/count"] == 4


def test_accumulation_sums_in_float32():
    grads = [jnp.ones((), jnp.bfloat16)] * 1000
    assert train(optx.accumulate(optx.sgd(1.0), 1000, mean=False), jnp.zeros(()), grads)[0] == -1000


def test_a_nan_costs_its_window_inside_and_only_itself_outside():
    grads, sgd = [1.0, jnp.nan, 3.0, 5.0], optx.sgd(1.0)
    assert train(optx.accumulate(optx.skip_nonfinite(sgd), 2), jnp.zeros(()), grads)[0] == -4
    assert train(optx.skip_nonfinite(optx.accumulate(sgd, 2)), jnp.zeros(()), grads)[0] == -2


@views
@pytest.mark.parametrize(
    "first", [optx.skip_nonfinite(optx.sgd(1.0)), optx.accumulate(optx.sgd(2.0), 2)]
)
def test_a_later_link_still_sees_the_updates(first, view):
    assert train(optx.chain(first, optx.scale(0.5)), jnp.zeros(()), [1.0, 1.0], view)[0] == -1


def spoilt(value, bad):
    return lambda step: jnp.where(step < 2, value, bad)


@pytest.mark.parametrize(
    "inner",
    [
        optx.adam(spoilt(0.1, jnp.nan)),
        optx.sgd(spoilt(0.1, jnp.inf)),
        optx.adam(0.1, b2=spoilt(0.9, jnp.nan)),
        optx.chain(optx.sgd(0.1), optx.ema(spoilt(0.9, jnp.nan))),
        optx.chain(optx.clip_by_global_norm(spoilt(jnp.inf, jnp.nan)), optx.sgd(0.1)),
        optx.lookahead(optx.sgd(0.1), 1, spoilt(0.5, jnp.nan)),
        optx.schedule_free_adamw(spoilt(0.1, jnp.nan)),
        optx.inject_hyperparams(optx.sgd)(spoilt(0.1, jnp.nan)),
    ],
)
def test_a_hyperparameter_that_is_no_longer_a_number_is_a_counted_skip(inner):
    tx, grads = optx.skip_nonfinite(inner), gradients(5)
    params, state = train(tx, random_tree(), grads)
    assert optx.metrics(state)["skip_nonfinite/total_skipped"] == 3
    assert_close(outcome(params, state), outcome(*train(tx, random_tree(), grads[:2])))


def test_a_pinned_rate_lets_a_run_go_on_past_its_schedule():
    tx = optx.skip_nonfinite(optx.sgd(lambda step: jnp.nan))
    params, state = tx.step(1.0, jnp.zeros(()), optx.set_learning_rate(tx.init(0.0), 0.5))
    assert params == -0.5 and not optx.metrics(state)["skip_nonfinite/skipped"]
