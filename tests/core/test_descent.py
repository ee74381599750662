"""A step goes down the loss, and a chain that would climb it is refused."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx

PAIR = [jnp.ones(2), jnp.ones(2)]
ADAM = optx.adam(0.1)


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


LINKS = {
    "rate": optx.sgd(0.01),
    "no rate": optx.adam(None),
    "direction": optx.scale_by_adam(),
    "positive": optx.scale(0.5),
    "clip": optx.clip(1.0),
}


@pytest.mark.full
def test_step_refuses_exactly_the_chains_that_climb():
    """On p²/2 from 1, `update` shows which way each chain of up to three links really goes."""
    for names in (x for n in (1, 2, 3) for x in itertools.product(LINKS, repeat=n)):
        if not {"rate", "no rate", "direction"} & {*names}:  # a clip alone is no optimizer
            continue
        tx, one = optx.chain(*map(LINKS.get, names)), jnp.ones(())
        state = tx.init(one)
        with jax.disable_jit():
            climbs = tx.update(one, state, one)[0] > 0
        with pytest.raises(ValueError, match="would climb") if climbs else contextlib.nullcontext():
            jax.eval_shape(tx.step, one, one, state)


def test_a_users_own_factor_may_negate_a_direction():
    class negated(optx.Rule):
        only_rescales = True

        @staticmethod
        def apply(g, p, slots, h):
            return -g

    tx = optx.chain(optx.scale_by_adam(), negated())
    assert (tx.step(PAIR, PAIR, tx.init(PAIR))[0][0] < 1).all()


def test_a_traced_number_keeps_the_sign_that_it_was_injected_with():
    tx = optx.inject_hyperparams(lambda x: optx.chain(optx.scale_by_adam(), optx.scale(x)))(0.1)
    with pytest.raises(ValueError, match="would climb"):
        jax.jit(tx.step)(PAIR, PAIR, tx.init(PAIR))


def warm_up(step):
    return 0.1 * jnp.minimum(jnp.maximum(step - 5, 0) / 10, 1)


@pytest.mark.parametrize(
    "last",
    [
        optx.add_decayed_weights(1e-4),
        optx.scale(0.1),
        optx.scale(warm_up),
        optx.scale_by_schedule(warm_up),
        optx.scale_by_schedule(optx.linear_schedule(0.1, 0.0, 100)),
    ],
)
def test_a_direction_with_no_negative_factor_is_refused(last):
    tx = optx.chain(optx.scale_by_adam(), last)
    with pytest.raises(ValueError, match=r"would climb.*maximize=True"):
        tx.step(PAIR, PAIR, tx.init(PAIR))
    assert all((x >= 0).all() for x in tx.update(PAIR, tx.init(PAIR), PAIR)[0])


@pytest.mark.parametrize(
    "rule", [optx.sgd(0.1), optx.chain(optx.scale_by_adam(), optx.scale(lambda n: -warm_up(n)))]
)
def test_update_refuses_a_decay_that_would_grow_the_weights(rule):
    tx = optx.chain(rule, optx.add_decayed_weights(0.01))
    with pytest.raises(ValueError, match="add_decayed_weights would grow it"):
        tx.update(PAIR, tx.init(PAIR), PAIR)
    tx = optx.chain(rule, optx.add_decayed_weights(-0.01))
    updates, _ = tx.update([jnp.zeros(2)] * 2, tx.init(PAIR), PAIR)
    np.testing.assert_allclose(updates, -0.01)


def test_a_schedule_that_runs_only_inside_a_step_has_no_known_sign():
    tx = optx.chain(optx.scale_by_adam(), optx.scale(lambda n: -0.25 * jax.lax.psum(1, "i")))
    step = jax.vmap(lambda p: tx.step(p, p, tx.init(p))[0], axis_name="i")
    np.testing.assert_allclose(step(jnp.ones(2)), 0.5, 1e-5)


def test_a_negative_rate_is_refused_with_the_way_to_climb():
    with pytest.raises(ValueError, match="maximize=True"):
        optx.adam(-0.01)
