"""Without `jit`, a solver compiles once, and yet never runs a loss that has since changed."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.helpers import assert_close


def distance_to(target):
    return lambda x: jnp.sum((x - target) ** 2)


@pytest.mark.parametrize("build", [optx.lbfgs, lambda: optax.sgd(lambda step: 0.25)])
def test_a_second_minimize_compiles_nothing_even_on_new_data(build, compilations):
    start, first, second = jnp.zeros(3), jnp.arange(3.0), jnp.arange(3.0, 6.0)
    optx.minimize(distance_to(first), start, build())
    compilations.clear()
    result = optx.minimize(distance_to(second), start, build())
    assert not compilations
    assert_close(result.params, second, 1e-5, 1e-5)


def test_a_later_step_compiles_nothing(compilations):
    def loss(x):
        return jnp.sum((x - jnp.arange(3.0)) ** 4)

    def step(x, state):
        value, grad = jax.value_and_grad(loss)(x)
        updates, state = tx.update(grad, state, x, value=float(value), value_fn=loss)
        return optx.apply_updates(x, updates), state

    tx, x = optx.lbfgs(), jnp.full(3, 5.0, float)
    x, state = step(x, tx.init(x))
    compilations.clear()
    later, _ = step(*step(x, state))
    assert not compilations
    assert loss(later) < loss(x)


def test_a_change_in_any_part_of_the_loss_is_seen():
    now = {}

    def on_host(x):
        answer = np.float32(now["x"])
        return jax.pure_callback(lambda: answer, jax.ShapeDtypeStruct((), "float32"))

    def in_jit(x):
        table = np.full(500, now["x"], np.float32)
        return jax.jit(lambda: jnp.median(table))()

    for target in (lambda x: now["x"], on_host, in_jit):
        for now["x"] in (1.0, 2.0):
            loss = lambda x, target=target: (x - target(x)) ** 2  # noqa: E731
            result = optx.minimize(loss, jnp.zeros((), "float32"), optx.sgd(0.5))
            assert result.params == now["x"]


def with_a_custom_derivative(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda x: (function(x), x), lambda x, g: (g * jax.grad(function)(x),))
    return custom


@pytest.mark.parametrize("wrap", [lambda f: f, with_a_custom_derivative])
def test_the_data_is_not_kept(wrap):
    data = jnp.arange(7.0)
    optx.minimize(wrap(distance_to(data)), jnp.zeros(7), optx.sgd(0.5))
    data = weakref.ref(data)
    gc.collect()
    assert data() is None


def test_numpy_data_may_be_refilled_once_it_returns():
    buffer = np.zeros(80, np.float32)
    data = buffer[-buffer.ctypes.data % 64 // 4 :][:64]  # JAX reads an aligned array in place
    start, results = jnp.zeros(64, "float32"), []
    for value in (1, 2):
        data[:] = value
        results.append(optx.minimize(distance_to(data), start, optx.sgd(1e-3), max_steps=20_000))
        data[:] = 99
    assert_close([x.params[0] for x in results], [1, 2], 1e-3)


def test_it_runs_on_the_device_of_its_arguments():
    for device in jax.devices():
        start = jax.device_put(jnp.zeros(2), device)
        assert optx.minimize(distance_to(1.0), start, optx.sgd(0.5)).params.device == device
        with jax.default_device(device):
            assert (
                optx.minimize(distance_to(1.0), np.zeros(2), optx.sgd(0.5)).params.device == device
            )
