"""Reading and changing a state wherever it lies, and however it is stacked."""

import jax
import jax.numpy as jnp
import pytest

import optx
from tests.helpers import assert_close, recipe, repeat
from tests.versions import needs_new_jax

RULES = [optx.adam(0.1), optx.inject_hyperparams(optx.adam)(0.1)]


@pytest.mark.parametrize("tx", RULES, ids=["rule", "injected"])
@needs_new_jax  # for host memory
def test_a_state_in_pinned_host_memory_stays_there(tx):
    host = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    state = jax.device_put(tx.init(jnp.ones(2)), host)
    state = optx.set_step(optx.set_learning_rate(state, 0.5), 7)
    assert {x.sharding for x in jax.tree.leaves(state)} == {host}
    assert optx.get_learning_rate(state) == 0.5 and optx.metrics(state)["adam/count"] == 7


@pytest.mark.catalog(cheap=True)
def test_metrics_transfer_nothing(tx):
    state = tx.init({"w": jnp.ones((4, 4)), "b": jnp.ones(4)})
    with jax.transfer_guard("disallow"):
        optx.metrics(state)


def test_the_rate_and_the_weights_are_read_without_a_transfer():
    params = jnp.ones(2)
    state = recipe().init(params)
    with jax.transfer_guard("disallow"):
        optx.get_learning_rate(state)
        optx.eval_params(state, params)


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
def test_each_member_of_a_vmapped_state_gets_its_own_weights(shape):
    def run(b1):
        params, state = repeat(optx.schedule_free_adamw(0.1, b1=b1), *[jnp.ones(shape)] * 2, 3)
        return params, state

    params, state = jax.vmap(run)(jnp.array([0.5, 0.7, 0.9]))
    weights = optx.eval_params(state, params)
    # A constant gradient takes z through 0.9, 0.8 and 0.7, whatever b1 is.
    assert weights.shape == (3, *shape)
    assert_close(weights, jnp.full(weights.shape, 0.8))
