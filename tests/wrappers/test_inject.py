"""Hyperparameters that are read and assigned in the state."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optx
from tests.helpers import assert_close, gradients, random_tree, through_update, types
from tests.versions import IS_OLD, nnx_data, nnx_update

SGD, ZERO = optx.inject_hyperparams(optx.sgd), jnp.zeros(())
RAMP = optx.linear_schedule(1.0, 0.0, 10)


def rate_in_effect(tx, state):
    """The size of the next step on a gradient of 1, and the state after it."""
    moved, state = tx.step(-1.0, ZERO, state)
    return pytest.approx(float(moved)), state


def test_assignments_and_schedules_act_as_under_optax():
    def run(library):
        tx = library.inject_hyperparams(library.adamw)(0.1, b1=lambda t: 0.5 + t / 10)
        params, step = random_tree(), jax.jit(through_update, static_argnums=0)
        state = tx.init(params)
        for grads in gradients(3):
            state.hyperparams["learning_rate"] *= 0.5
            state.hyperparams["b1"] *= 0.5  # in vain, since it has a schedule
            params, state = step(tx, grads, params, state)
        return params, state.hyperparams, state.count

    assert_close(run(optx), run(optax))


@pytest.mark.parametrize(("own", "later"), [(1.0, 1.0), (RAMP, 0.9)], ids=["number", "schedule"])
def test_the_accessors_act_on_the_injected_rate(own, later):
    tx = optx.skip_nonfinite(optx.chain(optx.clip(9.0), SGD(own)))
    fresh = tx.init(ZERO)
    state = optx.set_learning_rate(fresh, 0.25)
    assert types(state) == types(fresh) and optx.get_learning_rate(state) == 0.25
    rate, state = rate_in_effect(tx, state)
    assert rate == 0.25 == optx.metrics(state)["inject_hyperparams/learning_rate"]
    assert rate_in_effect(tx, optx.set_learning_rate(state, None))[0] == later


def test_the_last_of_pinning_and_assigning_wins():
    tx = SGD(1)
    state = optx.set_learning_rate(tx.init(ZERO), 0.25)
    state.hyperparams["learning_rate"] = 0.5
    assert optx.get_learning_rate(state) == 0.5 == rate_in_effect(tx, state)[0]


def test_a_rate_under_another_name_is_pinned_in_the_rule():
    tx = optx.inject_hyperparams(lambda lr: optx.sgd(lr))(1.0)
    assert rate_in_effect(tx, optx.set_learning_rate(tx.init(ZERO), 0.25))[0] == 0.25


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_hyperparameters_stay_wide_beside_narrow_parameters(dtype):
    tx = optx.inject_hyperparams(optx.adam, hyperparam_dtype=dtype)(0.1)
    params = random_tree(dtype=jnp.bfloat16)
    fresh = tx.init(params)
    assert fresh.hyperparams["b2"] == np.float32(0.999)  # bfloat16 would make it 1
    assigned = fresh._replace(hyperparams=fresh.hyperparams | {"b1": 0.5, "eps": jnp.bfloat16(1)})
    assert types(jax.eval_shape(tx.step, params, params, assigned)[1]) == types(fresh)


def test_a_whole_number_may_be_replaced_by_a_fraction():
    tx = optx.inject_hyperparams(optx.adamw)(1, weight_decay=0)
    state = tx.init(ZERO)
    state.hyperparams["weight_decay"] = 0.25
    assert jax.jit(tx.step)(ZERO, ZERO + 1, state)[0] == 0.75


@pytest.mark.parametrize("factory", [optx.adafactor, optx.muon, functools.partial(optx.soap)])
def test_a_built_in_rule_needs_no_static_args(factory):
    tx, params = optx.inject_hyperparams(factory)(0.1), random_tree()
    state = jax.eval_shape(tx.init, params)
    assert {"learning_rate", "eps"} <= state.hyperparams.keys()
    assert types(jax.eval_shape(tx.step, params, params, state)[1]) == types(state)


def test_a_random_key_is_no_hyperparameter():
    tx = optx.inject_hyperparams(lambda rate, key: optx.sgd(rate))(0.1, jax.random.key(0))
    assert list(tx.init(ZERO).hyperparams) == ["rate"]


def test_a_schedule_with_state_sees_the_extra_keywords():
    class Total:
        def init(self):
            return jnp.ones(())

        def update(self, total, *, value, **_):
            return total + value

        def __call__(self, total, **_):
            return total

    tx = SGD(Total())
    _, state = tx.step(1.0, ZERO, tx.init(ZERO), value=2.0)
    assert tx.step(1.0, ZERO, state, value=2.0)[0] == -3


def test_under_nnx():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, SGD(1.0), wrt=nnx.Param)
    grads = jax.tree.map(jnp.ones_like, nnx.state(model))
    rate = optimizer.opt_state.hyperparams["learning_rate"]
    if IS_OLD:
        rate.value = jnp.float32(0.5)
    else:
        rate[...] = 0.5
    nnx_update(optimizer, model, grads)
    optimizer.opt_state = nnx_data(optx.set_learning_rate(optimizer.opt_state, 0.25))
    nnx_update(optimizer, model, grads)
    assert model.bias[0] == -0.75 and optx.get_learning_rate(optimizer.opt_state) == 0.25


def test_a_partial_with_a_mask_function_pickles():
    tx = optx.inject_hyperparams(functools.partial(optx.adamw, mask=bool))(0.5)
    assert pickle.loads(pickle.dumps(tx)).init(ZERO).hyperparams["learning_rate"] == 0.5


def test_mistakes():
    with pytest.raises(TypeError, match=r"inject_hyperparams\(adamw\)\(learning_rate"):
        optx.inject_hyperparams(optx.adamw(0.1))
    with pytest.raises(ValueError, match=r"static_args.*'lr'"):
        optx.inject_hyperparams(optx.adamw, "lr")
    with pytest.raises(ValueError, match=r"b1 must be in \(-1, 1\)"):
        optx.inject_hyperparams(optx.adamw)(0.1, 1.5)
    state = SGD(0.1).init(ZERO)
    state.hyperparams["lr"] = 0.5
    with pytest.raises(ValueError, match=r"must have the keys \['learning_rate'\]"):
        SGD(0.1).step(ZERO, ZERO, state)


@pytest.mark.parametrize(
    "factory", [optx.ema, lambda decay, every: optx.chain(optx.ema(decay, every=every))]
)
def test_an_injected_power_decay_keeps_its_width(factory):
    tx = optx.inject_hyperparams(factory)(optx.power_decay(0.1), every=10)

    def step(carry, _):
        return tx.step(1.0, *carry), None

    (params, state), _ = jax.lax.scan(step, (ZERO, tx.init(ZERO)), length=1000)
    # Karras et al. give gamma = 6.94 for this width, and the first n of 100 this share.
    weights = np.diff((np.arange(101) / 100) ** 7.94)
    assert optx.eval_params(state, params) == pytest.approx(weights @ np.arange(10, 1001, 10), 1e-3)


@pytest.mark.parametrize("factory", [optx.muon, lambda rate, mesh: optx.muon(rate, mesh=mesh)])
def test_a_mesh_is_no_schedule(factory):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "x")
    tx, params = optx.inject_hyperparams(factory)(0.02, mesh=mesh), jnp.ones((2, 2))
    state = jax.eval_shape(tx.init, params)
    assert "mesh" not in state.hyperparams
    assert types(jax.eval_shape(tx.step, params, params, state)[1]) == types(state)


def test_a_function_is_a_schedule_only_where_a_number_may_stand():
    tx = optx.inject_hyperparams(optx.project)(jnp.abs)
    assert tx.step(-2.0, ZERO, tx.init(ZERO))[0] == 2
    assert optx.inject_hyperparams(optx.adam)(0.1, eps=RAMP).init(ZERO).hyperparams["eps"] == 1
