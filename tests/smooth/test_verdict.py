"""`minimize` at its defaults reaches a minimum in any units, and says so only if it has."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax import lax

import optx
from benchmarks.shared import problems
from tests.helpers import assert_close
from tests.versions import enable_x64

METHODS = {
    "lbfgs": optx.lbfgs(),
    "bounded": optx.lbfgs(bounds=(-np.inf, np.inf)),
    "ssbroyden": optx.ssbroyden(),
}
# JAX 0.10 remembers a float64 NumPy constant in the dtype in which it first met it.
T = np.linspace(0, 4, 40, dtype=np.float32)
CENTRED = T - 2
NOISE = np.random.default_rng(0).normal(0, 0.01, 40).astype(np.float32)
TARGET = np.array([0.3, -1.7, 2.1], np.float32)
UNITS = (1e-12, 1.0, 3.7, 1e9)


def squares(x):
    return jnp.sum(x**2)


def polynomial(x):
    return x[0] + x[1] * CENTRED + x[2] * CENTRED**2


# A loss, a start, and the minimum.
MINIMA = {
    "at zero": (lambda x: squares(x * TARGET), [1, 2, 3], [0, 0, 0]),
    "quartic": (lambda x: squares((x - TARGET) ** 2), [1, 2, 3], TARGET),
    "quartic at zero": (lambda x: squares(x**2), [1, 2, 3], [0, 0, 0]),
    "on a pedestal": (lambda x: 1e6 + squares((x - TARGET) * TARGET), [0, 0, 0], TARGET),
    "negative": (lambda x: jnp.sum(jnp.exp(x) - x - 5), [1, -2, 3], [0, 0, 0]),
    "cancelling": (lambda x: jnp.sum(jnp.log(jnp.cosh(x - TARGET))), [0, 0, 0], TARGET),
    "already there": (lambda x: 1 + squares(x - 1), [1, 1, 1], [1, 1, 1]),
    "zero coefficients": (
        lambda x: squares(polynomial(x) / 3 - CENTRED / 4),
        [0, 0, 0],
        [0, 0.75, 0],
    ),
    "offset data": (
        lambda x: squares(100 + polynomial(x) - (100 + polynomial(TARGET.astype(x.dtype)))),
        [0, 0, 0],
        TARGET,
    ),
    "an unused element": (lambda x: 1 + squares(x[:2] - TARGET[:2]), [0, 0, 5], [*TARGET[:2], 5]),
    "valley": (lambda x: squares(10 * (x[1:] - x[:-1] ** 2)) + squares(1 - x), [0, 0, 0], [1] * 3),
}
# A loss, and a start from which no minimum is reached.
DEAD_ENDS = {
    "wrong gradient": (lambda x: 2 * lax.stop_gradient(squares(x)) - squares(x), [1, 2, 3]),
    "shifted gradient": (lambda x: squares(x) + jnp.sum(x - lax.stop_gradient(x)), [1, 2, 3]),
    "ridge": (lambda x: 10 * abs(x[0] - x[1]) + abs(x[0] + x[1]) + x[2] ** 2, [1, 1, 0]),
    "wall": (lambda x: jnp.where(x[0] > 1, squares(x), jnp.nan), [2, 2, 2]),
    "no bottom": (jnp.sum, [1, 2, 3]),
    "maximum": (lambda x: jnp.sum(jnp.cos(x)), [0, 0, 0]),
    "plateau": (lambda x: 1 - jnp.exp(-squares(x)), [30, 30, 30]),
    "not finite": (lambda x: squares(x) * jnp.nan, [1, 2, 3]),
}
# A model, its true parameters, and a start.
FITS = {
    "decay": (lambda p: p[0] * jnp.exp(-p[1] * T) + p[2], [2, 1.5, 0.5], [1, 1, 0]),
    "faint": (lambda p: p[0] * jnp.exp(-p[1] * T) + p[2], [2e-3, 1.5, 5e-4], [1, 1, 0]),
    "mixed units": (
        lambda p: p[0] * jnp.exp(-p[1] * 1e5 * T) + p[2],
        [3e4, 1e-5, 2e3],
        [1e4, 2e-5, 1e3],
    ),
    "enzyme": (lambda p: p[0] * T / (1e4 * p[1] + T) + p[2], [500, 1e-4, 20], [300, 3e-4, 1]),
    "peak": (lambda p: p[0] * jnp.exp(-(((T - p[1]) / p[2]) ** 2)), [80, 2.2, 0.6], [50, 2, 1]),
    "power": (lambda p: p[0] * (1 + 100 * T) ** p[1] + p[2], [0.02, 1.4, 30], [0.1, 1, 10]),
}


def residuals(name):
    model, truth, _ = FITS[name]
    return lambda p: model(p) - model(jnp.array(truth, float)) * (1 + NOISE)


LOSSES = {name: case[0] for name, case in (MINIMA | DEAD_ENDS).items()}
LOSSES |= {name: lambda p, name=name: squares(residuals(name)(p)) for name in FITS}


@functools.cache
def solver(method):
    """One program for all the losses, since compiling takes far longer than solving."""

    def solve(index, start, unit):
        def loss(x):
            return unit * lax.switch(index, list(LOSSES.values()), x)

        return optx.minimize(loss, start, METHODS[method])

    return jax.jit(solve)


def in_all_units(method, dtype, name, start):
    with enable_x64(dtype == "float64"):
        index, start = list(LOSSES).index(name), np.array(start, dtype)
        return [jax.device_get(solver(method)(index, start, unit)) for unit in UNITS]


def everywhere(test):
    test = pytest.mark.parametrize("method", METHODS)(test)
    test = pytest.mark.parametrize("dtype", ["float32", "float64"])(test)
    return pytest.mark.quick("*lbfgs-float32*")(test)


@everywhere
@pytest.mark.parametrize("name", MINIMA)
def test_a_minimum_is_reached_and_claimed(name, method, dtype):
    _, start, minimum = MINIMA[name]
    for result in in_all_units(method, dtype, name, start):
        assert result.converged, result
        assert_close(result.params, np.array(minimum), 0, 1e-4 if dtype == "float32" else 1e-12)


@everywhere
@pytest.mark.parametrize("name", DEAD_ENDS)
def test_a_dead_end_is_not_claimed(name, method, dtype):
    for result in in_all_units(method, dtype, name, DEAD_ENDS[name][1]):
        assert not result.converged, result


@everywhere
@pytest.mark.parametrize("name", FITS)
def test_a_fit_is_scipys(name, method, dtype):
    _, truth, start = FITS[name]
    tight = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
    fit = scipy.optimize.least_squares(residuals(name), truth, "cs", x_scale=truth, **tight)
    for result in in_all_units(method, dtype, name, start):
        assert result.converged, result
        assert_close(result.params, fit.x, 1e-3 if dtype == "float32" else 1e-7, 0)


@pytest.mark.quick("lbfgs")
@pytest.mark.parametrize("method", METHODS)
def test_float32_regressions(method):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(100, 50, 5)) * 10 ** rng.uniform(-2, 2, (100, 1, 5))
    b = (a @ rng.normal(size=(100, 5, 1)))[..., 0] + rng.normal(size=(100, 50))
    tx = METHODS[method]
    with enable_x64(False):
        result = jax.vmap(
            lambda a, b: optx.minimize(lambda x: squares(a @ x - b), jnp.zeros(5), tx)
        )(a, b)
    assert repr(result).startswith("Converged in 100 of 100 problems.\n")
    exact = np.linalg.pinv(a) @ b[..., None]
    assert_close(a @ np.asarray(result.params)[..., None], a @ exact, 0, 1e-3)


@pytest.mark.full  # the fits above are the quick form of this
@pytest.mark.parametrize("method", ["lbfgs", "ssbroyden"])
@pytest.mark.parametrize("name", ["powell_singular", "brown_badly_scaled", "box_3d", "wood"])
def test_standard_problems_are_solved(name, method):
    loss, start = problems.STANDARD[name]
    solve = jax.jit(lambda unit: optx.minimize(lambda x: unit * loss(x), start, METHODS[method]))
    for result in map(solve, UNITS):
        assert result.converged and loss(result.params) < 1e-20, result


def test_it_prints_why_it_stopped():
    def outcome(name, start):
        return repr(in_all_units("lbfgs", "float32", name, start)[1]).splitlines()[0]

    assert outcome("at zero", [0, 0, 0]) == "Converged after 0 steps: the gradient vanishes."
    assert "stalled" in outcome("wall", [2, 2, 2])
    assert outcome("not finite", [0, 0, 0]).endswith("the loss is not finite.")


@pytest.mark.full  # `test_stopping_is_not_converging` is its quick form
def test_the_end_of_the_steps_is_not_claimed():
    solve = jax.jit(
        lambda n: optx.minimize(LOSSES["valley"], jnp.zeros(3), optx.lbfgs(), max_steps=n)
    )
    for steps in range(12):
        assert repr(solve(steps)).startswith(f"Did not converge after {steps} step")
        assert "max_steps" in repr(solve(steps))


@pytest.mark.full  # `test_first_order_rules` is its quick form
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "tx",
    [optx.sgd(0.002, 0.9), optx.adam(0.05), optx.sgd(optx.linear_schedule(0, 0.005, 10, 50))],
    ids=["momentum", "adam", "late"],
)
def test_a_first_order_rule_ends_by_itself(tx, dtype):
    data, basis = polynomial(TARGET) + NOISE, np.vander(CENTRED, 3, increasing=True)
    with enable_x64(dtype == "float64"):
        result = optx.minimize(lambda x: squares(polynomial(x) - data), jnp.zeros(3), tx)
    assert result.converged and result.steps < 1000, result
    assert_close(
        result.params,
        np.linalg.pinv(basis.astype(float)) @ data,
        1e-4 if dtype == "float32" else 1e-6,
    )


@pytest.mark.full  # `test_first_order_rules` has a projection too
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_minimum_on_a_sphere(dtype):
    tx = optx.chain(optx.sgd(0.1), optx.project(lambda x: x / jnp.linalg.norm(x)))
    targets = np.array([[1, 2, 3], [3, -1, 0.3], [5, 5, 5]], dtype)
    result = jax.vmap(lambda y: optx.minimize(lambda x: squares(x - y), y * 0 + 1, tx))(targets)
    assert result.converged.all()
    assert_close(result.params, targets / np.linalg.norm(targets, axis=1, keepdims=True), 1e-5)


@pytest.mark.full  # it takes a program of its own
def test_a_tolerance_is_met_in_a_curved_valley():
    """With this bound the valley falls for ever, and ever more gently."""
    loss, start = problems.STANDARD["powell_badly_scaled"]
    tx = optx.lbfgs(bounds=(-np.inf, [6.3e-6, np.inf]))
    result = optx.minimize(loss, start, tx, max_steps=5000, tolerance=1e-8)
    assert result.converged and result.evaluations < 400
    assert abs(jax.grad(loss)(result.params)).max() <= 1e-8
