"""After `set_params`, nothing pulls the old weights back."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import assert_close
from tests.versions import make_mesh, set_mesh

SGD = optx.sgd(1e-4)
AVERAGES = optx.chain(optx.adam(1e-4), optx.lookahead(sync_period=2), optx.ema(0.9))
KEEPERS = {
    "averages": AVERAGES,
    "schedule-free": optx.schedule_free_adamw(1e-4),
    "optax": optx.chain(optax.contrib.schedule_free_adamw(1e-4)),
    "nested": optx.skip_nonfinite(optx.accumulate(optx.offload(AVERAGES), 2)),
    "groups": optx.partition({"w": optx.lookahead(SGD, 2, momentum=0.5)}, {"w": "w"}),
    "injected": optx.inject_hyperparams(optx.lookahead)(SGD, 2),
    "master": optx.master_weights(AVERAGES),
    "kahan": optx.kahan(AVERAGES),
}


def trained(tx, params, state, steps=4):
    step = jax.jit(tx.step)
    for _ in range(steps):
        params, state = step(jax.tree.map(jnp.ones_like, params), params, state)
    return params, state


def places(tree):
    return [
        (x.dtype, x.sharding.memory_kind, x.sharding.shard_shape(x.shape))
        for x in jax.tree.leaves(tree)
    ]


@pytest.mark.quick("nested-jit", "schedule-free-eager", "kahan-eager")
@pytest.mark.parametrize("call", [optx.set_params, jax.jit(optx.set_params)], ids=["eager", "jit"])
@pytest.mark.parametrize("name", KEEPERS)
def test_pruned_weights_stay_pruned(name, call):
    tx, dtype = KEEPERS[name], jnp.bfloat16 if name in ("master", "kahan") else jnp.float32
    params = {"w": jnp.full(2, 3.0, dtype)}
    params, old = trained(tx, params, tx.init(params))
    kept, params = optx.eval_params(old, params)["w"][1], {"w": params["w"].at[0].set(0)}
    state = call(old, params, {"w": jnp.array([True, False])})
    assert places(state) == places(old)
    assert optx.eval_params(state, params)["w"].tolist() == [0, kept]
    assert optx.metrics(state) == optx.metrics(old)
    params, state = trained(tx, params, state)
    for weights in (params, optx.eval_params(state, params)):
        assert_close(weights["w"].astype(float), np.array([0, 3]), 0, 2e-3)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_state_for_replicated_weights(axis_type):
    with set_mesh(make_mesh((2,), ("data",), (axis_type,))):
        old, params = AVERAGES.init(jax.device_put(jnp.ones(4), P("data"))), jnp.zeros(4)
        for call in (optx.set_params, jax.jit(optx.set_params)):
            state = call(old, params)
            assert places(state) == places(old) and not np.any(state["ema"].average)


def test_mistakes():
    state = AVERAGES.init(jnp.ones(2))
    with pytest.raises(TypeError, match=r"takes \(state, params\)"):
        optx.set_params(jnp.ones(2), state)
    with pytest.raises(ValueError, match="carry_over"):
        optx.set_params(state, jnp.ones(3))


@pytest.mark.parametrize(
    "theirs, field",
    [(optax.contrib.dog(), "init_params"), (optax.contrib.mechanize(optax.sgd(1.0)), "x0")],
)
def test_optaxs_starting_points(theirs, field):
    state = optx.set_params(optx.chain(theirs).init(jnp.ones(2)), jnp.zeros(2))
    assert optax.tree.get(state, field).tolist() == [0, 0]


@pytest.mark.parametrize("tx", [optx.lbfgs(), optax.lbfgs()], ids=["optx", "optax"])
def test_a_line_search_forgets_the_loss_that_it_had_reached(tx):
    def loss(x):
        return jnp.sum((x - 1) ** 2)

    def solved(x, state):
        def step(carry, _):
            x, state = carry
            value, grad = optax.value_and_grad_from_state(loss)(x, state=state)
            updates, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=loss)
            return (x + updates, state), None

        return jax.lax.scan(step, (x, state), length=5)[0]

    solved, moved = jax.jit(solved), jnp.array([5.0, -3.0])
    _, state = solved(jnp.zeros(2), tx.init(jnp.zeros(2)))
    assert_close(solved(moved, optx.set_params(state, moved))[0], np.ones(2), 1e-4)


@pytest.mark.parametrize(
    "theirs",
    [
        optax.contrib.madgrad(0.1),
        optax.contrib.cocob(),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1)),
    ],
)
def test_a_state_of_optaxs_that_cannot_follow_is_refused(theirs):
    with pytest.raises(ValueError, match="would bring the old weights back"):
        optx.set_params(optx.chain(theirs).init(jnp.ones(2)), jnp.zeros(2))
