import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optx
from tests.helpers import (
    after_steps,
    assert_close,
    assert_same_bits,
    gradients,
    random_tree,
    train,
    types,
)

pytestmark = pytest.mark.filterwarnings("error")

RAMP = optx.linear_schedule(0.0, 1.0, 100)
ONE = jnp.ones(())
ONES = jnp.ones(2)


def rates_used(tx, state, params=ONE):
    return jax.tree.map(jnp.negative, tx.update(params, state, params)[0])


@pytest.mark.parametrize(
    "tx",
    [
        optx.skip_nonfinite(optx.accumulate(optx.sgd(RAMP), 1)),
        optx.chain(optx.clip_by_global_norm(RAMP), optx.sgd(1.0)),
        optx.inject_hyperparams(optx.sgd)(RAMP),
        optx.chain(optax.sgd(RAMP)),
        optx.chain(optax.inject_hyperparams(optax.sgd)(RAMP)),
    ],
    ids=["wrapped", "clip", "injected", "optax", "injected by optax"],
)
def test_the_next_step_reads_the_schedule_there(tx):
    fresh = tx.init(ONE)
    for state in (optx.set_step(fresh, 40), jax.jit(optx.set_step)(fresh, 40)):
        assert types(state) == types(fresh)
        assert_close(rates_used(tx, state), 0.4)


def test_the_moments_and_their_age_stay():
    params, old = train(optx.adam(0.1), random_tree(), gradients(3))
    state = optx.set_step(old, 50)
    assert_same_bits(state["adam"]._replace(steps=old["adam"].steps), old["adam"])
    expected = optx.adam(0.5).update(params, old, params)[0]
    assert_close(optx.adam(RAMP).update(params, state, params)[0], expected)


def test_a_name_picks_the_schedules():
    groups = {
        "a": optx.sgd(RAMP),
        "b": optx.inject_hyperparams(optx.sgd)(RAMP),
        "c": optx.chain(theirs=optax.sgd(RAMP)),
    }
    tx, params = optx.partition(groups, list("abc")), [ONE] * 3
    for name, expected in (("a", 0), ("b", 1), ("b/sgd", 1), ("c", 2), ("theirs", 2)):
        state = optx.set_step(tx.init(params), 40, name)
        assert_close(rates_used(tx, state, params), list(0.4 * np.eye(3)[expected]))


def test_a_schedule_that_other_links_share_is_not_moved_for_one_of_them():
    tx = optx.inject_hyperparams(lambda x: optx.chain(optx.sgd(x), optx.ema()))(RAMP)
    with pytest.raises(ValueError, match="name='inject_hyperparams'"):
        optx.set_step(tx.init(ONE), 40, "sgd")


def test_a_stacked_state_and_a_boxed_one():
    stacked = jax.vmap(optx.sgd(RAMP).init)(jnp.ones(2))
    assert optx.set_step(stacked, 4)["sgd"].steps.tolist() == [4, 4]
    assert optx.set_step(stacked, jnp.array([4, 5]))["sgd"].steps.tolist() == [4, 5]
    boxed = nnx.Optimizer(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), optx.sgd(RAMP), wrt=nnx.Param)
    state = optx.set_step(boxed.opt_state, 4)
    assert jax.tree.structure(state) == jax.tree.structure(boxed.opt_state)
    assert optx.metrics(state)["sgd/count"] == 4


@pytest.mark.parametrize(
    ("tx", "arguments", "message"),
    [
        (optx.sgd(RAMP), (-1,), "whole number"),
        (optx.sgd(RAMP), (1.5,), "whole number"),
        (optx.sgd(RAMP), (1, "adam"), "no link or group named 'adam'"),
        (optx.identity(), (1,), "no link counts steps"),
    ],
)
def test_what_it_refuses(tx, arguments, message):
    with pytest.raises(ValueError, match=message):
        optx.set_step(tx.init(ONE), *arguments)


def test_set_step_moves_the_schedule_of_multi_steps():
    tx = optx.chain(optax.MultiSteps(optax.sgd(1.0), lambda step: jnp.where(step < 10, 4, 1)))
    assert (tx.step(ONES, ONES, optx.set_step(tx.init(ONES), 10))[0] == 0).all()


def test_set_step_refuses_one_of_several_injected_links():
    def make(rate):
        return optx.chain(optx.clip(1.0), optx.sgd(rate))

    state = optx.inject_hyperparams(make)(optx.linear_schedule(1, 0, 9)).init(ONES)
    with pytest.raises(ValueError, match="name='inject_hyperparams'"):
        optx.set_step(state, 5, "sgd")


@pytest.mark.parametrize("is_injected", [False, True])
def test_a_running_average_moves_only_if_it_is_named(is_injected):
    ema = optx.inject_hyperparams(optx.ema) if is_injected else optx.ema
    tx = optx.chain(optx.sgd(1.0), ema(optx.power_decay(0.1)))
    params, state = after_steps(tx, ONES, ONES, 50)

    def average(state):
        return optx.eval_params(after_steps(tx, params, ONES, 1, state=state)[1], params)

    np.testing.assert_array_equal(average(optx.set_step(state, 0)), average(state))
    np.testing.assert_array_equal(average(optx.set_step(state, 0, "ema")), params - 1)
