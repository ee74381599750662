"""An array stands for the number that it holds. `contract/test_numbers.py` has the general test."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import optx
from tests.helpers import assert_close, gradients, random_tree, through_update, train


def test_a_population_that_was_made_under_vmap_steps_later():
    def ends(library):
        def create(rate):
            tx = library.inject_hyperparams(library.adam)(rate)
            return TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=tx)

        population = jax.vmap(create)(jnp.array([0.1, 0.2]))
        step = jax.vmap(lambda state: state.apply_gradients(grads=state.params))
        return jax.jit(step)(step(population)).params

    assert_close(ends(optx), ends(optax))


def test_the_derivative_of_a_decay_at_zero():
    def loss(b1, library):
        tx, w = library.adam(0.1, b1=b1), jnp.array([1.0, -2.0])
        state = tx.init(w)
        for _ in range(3):
            updates, state = tx.update(2 * w, state)
            w += updates
        return jnp.sum(w**2)

    slope = (loss(0.01, optax) - loss(-0.01, optax)) / 0.02
    assert jax.grad(loss)(0.0, optx) == pytest.approx(float(slope), abs=1e-3)


@pytest.mark.parametrize(
    "build",
    [
        lambda library, x: library.sgd(0.1, momentum=x, nesterov=True),
        lambda library, x: library.rmsprop(0.1, momentum=x),
        lambda library, x: library.adam(0.1, b1=x),
    ],
)
@pytest.mark.parametrize("momentum", [-0.5, jnp.float32(-0.5)], ids=["number", "array"])
def test_negative_momentum_is_optaxs(build, momentum):
    theirs = optx.GradientTransformation(*build(optax, momentum))
    ours, theirs = (
        train(tx, random_tree(), gradients(4))[0] for tx in (build(optx, momentum), theirs)
    )
    assert_close(ours, theirs, 1e-4, 1e-5)


@pytest.mark.parametrize("adamw", [optx.adamw, optx.inject_hyperparams(optx.adamw)])
def test_an_array_is_never_checked_so_jit_changes_nothing(adamw):
    def step(decay):
        tx = adamw(optx.linear_schedule(0.1, 0.0, decay), weight_decay=decay)
        return through_update(tx, jnp.zeros(2), jnp.ones(2), tx.init(jnp.ones(2)))[0]

    for run in (step, jax.jit(step)):
        assert_close(run(jnp.float32(-1e-3)), np.full(2, 1.0001))
    with pytest.raises(ValueError, match="must be in"):
        step(np.float32(-1e-3))


@pytest.mark.parametrize("tx", [optx.sgd(1.0), optx.inject_hyperparams(optx.sgd)(1.0)])
def test_a_negative_rate_in_an_array_is_pinned_as_zero(tx):
    def step(rate):
        return tx.step(1.0, jnp.zeros(()), optx.set_learning_rate(tx.init(0.0), rate))[0]

    assert step(jnp.float32(-1e-3)) == jax.jit(step)(-1e-3) == 0
    assert jax.grad(step)(0.0) == -1


def test_a_rate_for_each_element_is_sent_to_scale():
    with pytest.raises(ValueError, match=r"scale\(array\)"):
        optx.sgd(jnp.ones(3))


class noisy(optx.Rule):
    key: jax.Array

    @staticmethod
    def apply(g, p, slots, h):
        return jax.random.normal(h.key, g.shape) - g


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_random_key_reaches_a_rule(make_key):
    def step(key):
        return noisy(key).step(jnp.zeros(2), jnp.zeros(2), noisy(key).init(jnp.zeros(2)))[0]

    key = make_key(1)
    assert_close([step(key), jax.jit(step)(key)], [jax.random.normal(key, (2,))] * 2)
    assert pickle.loads(pickle.dumps(noisy(key))) == noisy(key) != noisy(make_key(2))


@pytest.mark.parametrize("b2", [0.9, 0.999, 0.9999, 0.999999])
def test_radam_rectifies_as_in_float64(b2):
    t, n = np.arange(1, 301), 2 / np.longdouble(1 - b2) - 1
    rho = n - 2 * t / np.expm1(-t * np.log(np.longdouble(b2)))
    r_squared = (rho - 4) * (rho - 2) * n / ((n - 4) * (n - 2) * rho)
    tx = optx.radam(1.0, b2=b2)
    _, updates = jax.lax.scan(lambda s, _: tx.update(1.0, s)[::-1], tx.init(1.0), length=300)
    assert_close(-updates, np.sqrt(np.where(rho > 5, r_squared, 1)), 1e-3, 0)


def test_count_is_the_count_as_in_optax():
    tx = optx.chain(optx.clip_by_global_norm(1.0), optx.adam(0.1), optx.ema())
    _, state = train(tx, random_tree(), gradients(3))
    assert [record.count for record in state.values()] == [3, 3, 3]


def test_numbers_that_shape_the_program_say_so():
    for build in (lambda x: optx.muon(0.1, (x, 1, 1)), lambda x: optx.muon(0.1, ns_steps=x)):
        with pytest.raises(TypeError, match=r"shapes? the compiled.*cannot be traced"):
            jax.jit(lambda x, build=build: build(x).init(jnp.eye(2)))(3)
