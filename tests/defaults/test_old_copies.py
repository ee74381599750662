"""A copy of the weights in the state must not win over the weights themselves."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.defaults.shared import run

ONE, SGD = jnp.ones(2), optx.sgd(1e-4)
AVERAGED = optx.chain(SGD, optx.ema(0.999))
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
    params, state = run(tx, ONE, ONE, 5, through, optx.set_step(tx.init(3 * ONE), 100))
    expected, other = run(tx, ONE, ONE, 5, through, optx.set_step(tx.init(ONE), 100))
    np.testing.assert_array_equal(params, expected)
    np.testing.assert_array_equal(optx.eval_params(state, params), optx.eval_params(other, params))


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
    _, state = run(tx, params, ONE, 20, through)
    params, _ = run(tx, 0 * params, ONE, 1, through, state)
    np.testing.assert_allclose(params.astype(float), -0.01, rtol=0.01)


@pytest.mark.parametrize("link", [optx.ema(0.9), optx.lookahead()])
def test_a_leaf_that_is_frozen_after_init_is_refused(link):
    state = optx.chain(optx.freeze(False), SGD, link).init([ONE, ONE])
    with pytest.raises(ValueError, match="carry_over"):
        optx.chain(optx.freeze([True, False]), SGD, link).step([ONE, ONE], [ONE, ONE], state)


@pytest.mark.parametrize("is_injected", [False, True])
def test_a_running_average_moves_only_if_it_is_named(is_injected):
    ema = optx.inject_hyperparams(optx.ema) if is_injected else optx.ema
    tx = optx.chain(optx.sgd(1.0), ema(optx.power_decay(0.1)))
    params, state = run(tx, ONE, ONE, 50)

    def average(state):
        return optx.eval_params(run(tx, params, ONE, 1, state=state)[1], params)

    np.testing.assert_array_equal(average(optx.set_step(state, 0)), average(state))
    np.testing.assert_array_equal(average(optx.set_step(state, 0, "ema")), params - 1)


def test_schedule_free_keeps_its_average_when_b1_changes():
    params, state = run(optx.schedule_free_adamw(0.1), ONE, ONE, 10)
    ends = [
        run(optx.schedule_free_adamw(0.1, b1=b), params, ONE, 3, state=state) for b in (0.9, 0.5)
    ]
    np.testing.assert_allclose(*(optx.eval_params(s, p) for p, s in ends), atol=1e-6)
    assert (ends[1][0] < ends[0][0]).all()


def test_no_foreign_link_may_follow_schedule_free():
    with pytest.raises(ValueError, match="its own copy"):
        optx.chain(optx.schedule_free_adamw(), optax.scale(0.5))
