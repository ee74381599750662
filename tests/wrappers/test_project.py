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
    train,
)

POSITIVE = optx.project(optax.projections.projection_non_negative)
SGD = optx.sgd(0.125)


@pytest.mark.parametrize("view", VIEWS)
def test_projected_descent_on_a_ball(view):
    tx = optx.chain(SGD, optx.project(optax.projections.projection_l2_ball))
    expected = jax.tree.map(np.float64, random_tree())
    for grads in gradients(4):
        expected = {k: p - 0.125 * np.float64(grads[k]) for k, p in expected.items()}
        norm = np.sqrt(sum((p**2).sum() for p in expected.values()))
        expected = {k: p / max(norm, 1) for k, p in expected.items()}
    assert_close(train(tx, random_tree(), gradients(4), view)[0], expected)


ORDERS = {
    "master": optx.master_weights(optx.chain(SGD, POSITIVE)),
    "kahan": optx.kahan(optx.chain(SGD, POSITIVE)),
    "rounding": optx.stochastic_rounding(optx.chain(SGD, POSITIVE)),
    "average": optx.chain(SGD, POSITIVE, optx.ema(0.5)),
    "slow-after": optx.chain(SGD, POSITIVE, optx.lookahead(sync_period=2)),
    "slow-around": optx.lookahead(optx.chain(SGD, POSITIVE), 2),
    "all": optx.skip_nonfinite(
        optx.master_weights(optx.chain(SGD, POSITIVE, optx.lookahead(sync_period=2), optx.ema(0.5)))
    ),
}


@pytest.mark.parametrize("name, view", list(zip(ORDERS, 4 * VIEWS)))
def test_no_copy_of_the_weights_drifts_past_the_boundary(name, view):
    tx, params = ORDERS[name], jnp.zeros(3, jnp.bfloat16)
    params, state = train(tx, params, [np.ones(3, np.float32)] * 20, view)
    assert not params.any() and not optx.eval_params(state, params).any()
    assert not any(x.any() for x in jax.tree.leaves(state) if x.shape == (3,))


def test_step_lands_exactly_on_the_projection():
    box = optx.project(lambda p: jnp.clip(p, -0.1, 0.1))
    params = np.linspace(1, 1000, 50, dtype=np.float32)
    for tx in (optx.chain(SGD, box), optx.chain(SGD, box, optx.ema())):
        assert (jax.jit(tx.step)(params, params, tx.init(params))[0] == np.float32(0.1)).all()


@pytest.mark.parametrize("view", VIEWS)
def test_a_skipped_step_is_not_projected(view):
    tx, params = optx.skip_nonfinite(optx.chain(SGD, POSITIVE)), -jnp.ones(2)
    assert_same_bits(view(tx, jnp.array([np.nan, 1]), params, tx.init(params))[0], params)


def test_the_function_sees_the_users_tree_and_moves_only_leaves_with_a_gradient():
    tx = optx.chain(SGD, optx.project(lambda p: {**p, "a": p["b"], "b": -p["b"]}))
    params = {"a": jnp.zeros(()), "b": jnp.ones(()), "name": "layer"}
    new, _ = tx.step({"a": 1.0, "b": None, "name": None}, params, tx.init(params))
    assert new == {"a": 1, "b": 1, "name": "layer"}


@pytest.mark.parametrize(
    "links",
    [
        (POSITIVE, SGD),
        (SGD, POSITIVE, optx.scale(0.5)),
        (SGD, POSITIVE, optx.reduce_on_plateau()),
        (optx.skip_nonfinite(optx.chain(SGD, POSITIVE)), optx.clip(0.1)),
        (SGD, optx.ema(), POSITIVE),
        (optx.lookahead(SGD), POSITIVE),
        (optx.master_weights(SGD), POSITIVE),
        (optx.accumulate(SGD, 2), POSITIVE),
        (optx.schedule_free_adamw(0.1), POSITIVE),
    ],
)
def test_an_order_that_would_hide_or_undo_the_projection_is_refused(links):
    with pytest.raises(ValueError, match="project"):
        optx.chain(*links)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda p: None, "project.*returned"),
        (lambda p: p["w"], "project"),
        (lambda p: {**p, "w": p["w"][0]}, r"project.*shape \(4,\).*w"),
        (lambda p: {**p, "w": p["w"] * 1j}, "project.*complex"),
        (1.0, "project: function"),
        (SGD, "project: function"),
    ],
)
def test_a_bad_function(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tx = optx.project(function)
        tx.step(random_tree(), random_tree(), tx.init(random_tree()))


def test_update_needs_the_parameters():
    with pytest.raises(ValueError, match="project needs the parameters"):
        POSITIVE.update(1.0, POSITIVE.init(1.0))


FOLLOWERS = {
    "none": lambda x: x,
    "lookahead": lambda x: optx.lookahead(x, 1, 1.0),
    "overshoot": lambda x: optx.lookahead(x, 2, 1.5, momentum=0.5, state_dtype="bfloat16"),
    "ema": lambda x: optx.skip_nonfinite(optx.chain(x, optx.ema(0.5))),
    "accumulate": lambda x: optx.master_weights(optx.accumulate(x, 1)),
    "master": optx.master_weights,
    "kahan": optx.kahan,
    "stochastic": optx.stochastic_rounding,
}


@pytest.mark.quick("none-*", "overshoot-*-float32", "kahan-*-bfloat16", "master-*-bfloat16")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("follower", FOLLOWERS)
def test_a_bound_holds_whatever_follows(follower, view, dtype):
    def clip(p):
        return jnp.clip(p, 2.0**-27, 1.25)

    tx = FOLLOWERS[follower](optx.chain(optx.sgd(1.0), optx.project(clip)))
    rng = np.random.default_rng(0)
    params = jnp.asarray(rng.uniform(0.1, 1.2, 512), dtype)
    step, state = jax.jit(view, static_argnums=0), tx.init(params)
    for _ in range(6):
        params, state = step(tx, np.float32(rng.normal(size=512)), params, state)
        assert (clip(params) == params).all()
    assert params.min() < 0.02 and params.max() > 1.2


@pytest.mark.parametrize("through", ["step", "update"])
def test_a_sync_ends_in_a_set_that_is_not_convex(through):
    sphere = optx.project(lambda p: p / jnp.linalg.norm(p))
    tx = optx.chain(optx.sgd(1.0), sphere, optx.lookahead(sync_period=2))
    params, _ = after_steps(tx, jnp.array([1.0, 0]), jnp.array([0, 5.0]), 2, through)
    assert jnp.linalg.norm(params) == pytest.approx(1, abs=1e-6)
