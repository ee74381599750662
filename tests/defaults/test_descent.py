"""Calls that would climb the loss, or never train."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.defaults.shared import run

ONE, PAIR = jnp.ones(2), [jnp.ones(2), jnp.ones(2)]
ADAM = optx.adam(0.1)


def zeroed(state):
    return jax.tree.map(jnp.zeros_like, state)


@pytest.mark.parametrize(
    "tx",
    [
        ADAM,
        optx.inject_hyperparams(optx.adam)(0.1),
        optx.inject_hyperparams(optx.adam)(optx.linear_schedule(0.0, 0.1, 2)),
        optx.chain(ADAM, optx.reduce_on_plateau(), optx.lookahead(None, 2), optx.ema(0.5)),
        optx.loss_scale(ADAM),
        optx.schedule_free_adamw(0.1),
    ],
)
def test_a_zeroed_state_trains_as_a_fresh_one(tx):
    params, state = run(tx, ONE, ONE, 3, value=1.0)
    ours, fresh = (run(tx, params, ONE, 4, state=x, value=1.0)[0] for x in (zeroed(state), None))
    np.testing.assert_allclose(ours, fresh, atol=0.2 if isinstance(tx, optx.loss_scale) else 1e-6)
    assert (ours < params - 0.1).all()


@pytest.mark.parametrize("make", [optx.sgd, optx.inject_hyperparams(optx.sgd)])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_real_pin_at_zero_holds(make, steps):
    tx = make(optx.linear_schedule(0.0, 1.0, 2))
    state = optx.set_learning_rate(run(tx, ONE, ONE, steps)[1], 0.0)
    assert (run(tx, ONE, ONE, 3, state=state)[0] == 1).all()


def test_a_complex_loss_falls():
    def loss(z):
        return jnp.sum(abs(z) ** 2)

    tx, z = optx.sgd(0.25), jnp.array([1 + 1j])
    state, grad = tx.init(z), jax.grad(loss)(z)
    with pytest.raises(TypeError, match="conjugate=True"):
        tx.step(grad, z, state)
    for new in (
        tx.step(grad, z, state, conjugate=True)[0],
        tx.step(grad.conj(), z, state, conjugate=False)[0],
        optx.make_step(loss, tx)(z, state)[0],
        z + tx.update(grad.conj(), state)[0],
    ):
        np.testing.assert_allclose(new, z / 2)


@pytest.mark.parametrize(
    ("tx", "hint"),
    [
        (optx.adadelta(), "learning_rate=None"),
        (optx.chain(optx.adamw(None), optx.scale(0.1), optx.ema()), "learning_rate=None"),
        (optx.chain(optx.adamw(None), optx.masked(optx.scale(-0.1), [True, False])), "'1'"),
        (optx.chain(optx.scale_by_adam(), optx.scale(0.1)), "negative"),
        (optx.masked(ADAM, [True, False]), "freeze"),
        (optx.chain(optx.clip(1.0), optx.masked(optax.adam(0.1), [True, False])), "freeze"),
        (optx.chain(ADAM, optx.scale_by_learning_rate(0.1)), "twice"),
        (optx.chain(ADAM, optx.add_decayed_weights(0.1)), "grow"),
    ],
)
def test_a_step_uphill_is_refused(tx, hint):
    with pytest.raises(ValueError, match=hint):
        tx.step(PAIR, PAIR, tx.init(PAIR))


@pytest.mark.parametrize(
    "tx",
    [
        optx.chain(optx.adamw(None), optx.scale(-0.1)),
        optx.chain(optx.adadelta(), optax.scale(-1.0)),
        optx.chain(optx.masked(ADAM, [True, False]), optx.masked(optx.sgd(0.1), [False, True])),
        optx.chain(optx.freeze([False, True]), optx.masked(ADAM, [True, False])),
        optx.chain(optx.masked(ADAM, [True, False]), optx.masked(optx.set_to_zero(), [0, 1])),
    ],
)
def test_a_later_link_may_supply_the_rate(tx):
    params, _ = tx.step(PAIR, PAIR, tx.init(PAIR))
    assert (params[0] < 1).all() and (params[1] <= 1).all()


@pytest.mark.parametrize(
    ("build", "hint"),
    [
        (
            lambda: optx.chain(optx.add_decayed_weights(0.1), optx.adam(0.1, maximize=True)),
            "Negate",
        ),
        (lambda: optx.chain(optx.reduce_on_plateau(), ADAM), "after the rule"),
        (lambda: optx.chain(optx.reduce_on_plateau(), optax.adam(0.1)), "after the rule"),
        (lambda: optx.clip_by_global_norm(0), "For no limit"),
        (lambda: optx.clip(0.0), "For no limit"),
        (lambda: optx.linear_schedule(0.0, 0.1, -5), "transition_steps"),
        (lambda: optx.exponential_decay(0.1, -5, 0.5), "transition_steps"),
        (lambda: optx.adamw(0.1, mask=[0.1, True]).init(PAIR), "True or False"),
    ],
)
def test_arguments_that_would_not_train_are_refused(build, hint):
    with pytest.raises((TypeError, ValueError), match=hint):
        build()


def test_a_ramp_of_no_steps_is_at_its_end():
    assert optx.warmup_constant_schedule(0, 0.1, 0)(0) == optx.linear_schedule(0, 0.1, 0)(0) == 0.1
    assert optx.polynomial_schedule(0, 1, 2, 0, 2)(jnp.arange(4)).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("share", [0.0, 0.5])
def test_a_pin_scales_both_rates_of_muon(share):
    tx, params = optx.muon(0.02, adam_learning_rate=0.001), [jnp.eye(2), ONE]
    whole = tx.update(params, tx.init(params), params)[0]
    pinned = tx.update(params, optx.set_learning_rate(tx.init(params), 0.02 * share), params)[0]
    for ours, full in zip(pinned, whole):
        np.testing.assert_allclose(ours, share * full, rtol=1e-6)
