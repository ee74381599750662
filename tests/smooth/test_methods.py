"""The iterates and the minima, against SciPy and against float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import optx
from benchmarks.shared import problems
from tests.helpers import assert_close
from tests.smooth.shared import every_method, watched
from tests.versions import enable_x64

rosenbrock = problems.STANDARD["rosenbrock"][0]


def with_scipy(loss, start, bounds=None, callback=None, **options):
    return scipy.optimize.minimize(
        jax.jit(jax.value_and_grad(loss)),
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds and scipy.optimize.Bounds(*bounds),
        callback=callback,
        options={"ftol": 0, "gtol": 1e-8} | options,
    )


def path(loss, x, tx, steps):
    step, state, points = jax.jit(optx.make_step(loss, tx)), tx.init(x), [np.asarray(x)]
    for _ in range(steps):
        x, state, _ = step(x, state)
        points.append(np.asarray(x))
    return np.array(points), state


@pytest.mark.quick("wood", "brown_badly_scaled")
@pytest.mark.parametrize("name", ["wood", "brown_badly_scaled", "helical_valley", "penalty_1"])
def test_the_iterates_are_scipys(name):
    (loss, start), theirs = problems.STANDARD[name], []
    result = with_scipy(loss, start, callback=lambda x: theirs.append(x), maxiter=8, maxcor=3)
    ours, state = path(loss, start, optx.lbfgs(memory_size=3), 8)
    assert_close(ours[1:], np.array(theirs), 1e-6, 1e-9)
    assert optx.metrics(state)["lbfgs/evaluations"] == result.nfev - 1


@pytest.mark.quick("wood", "broyden_tridiagonal")
@pytest.mark.parametrize("name", problems.STANDARD)
def test_a_bounded_minimum_is_as_low_as_scipys(name):
    loss, start = problems.STANDARD[name]
    bounds = problems.halfway_bounds(start, with_scipy(loss, start).x)
    watching, points = watched(loss)
    result = optx.minimize(watching, start, optx.lbfgs(bounds=bounds), tolerance=1e-8)
    assert result.value <= with_scipy(loss, start, bounds).fun * (1 + 1e-7) + 1e-8
    assert np.all((bounds[0] <= points) & (points <= bounds[1]))
    assert len(points) == len(set(points)) == result.evaluations


@pytest.mark.parametrize("size", [5, 40])
def test_random_bounded_least_squares(size):
    rng = np.random.default_rng(size)
    a, b = rng.normal(size=(20, 2 * size, size)), rng.normal(size=(20, 2 * size))
    lower, upper = (sign * rng.choice([0.01, 0.1, np.inf], (20, size)) for sign in (-1, 1))

    def solve(a, b, *bounds):
        tx = optx.lbfgs(bounds=bounds)
        return optx.minimize(
            lambda x: jnp.sum((a @ x - b) ** 2), jnp.ones(size), tx, tolerance=1e-5
        )

    result = jax.vmap(solve)(a, b, lower, upper)
    exact = [scipy.optimize.lsq_linear(*x[:2], x[2:], "bvls").x for x in zip(a, b, lower, upper)]
    assert_close(result.params, np.array(exact), 0, 1e-5)
    assert result.converged.all() and len(set(result.steps.tolist())) > 1


def test_ssbroyden_follows_its_equations():
    loss, start = problems.STANDARD["wood"]
    points, state = path(loss, start, optx.ssbroyden(), 12)
    grads = np.asarray(jax.vmap(jax.grad(loss))(points))
    inverse = None
    for s, y, g in zip(np.diff(points, axis=0), np.diff(grads, axis=0), grads):
        inverse = np.eye(4) * (s @ y) / (y @ y) if inverse is None else inverse
        down, hy = -inverse @ g, inverse @ y
        assert_close(s / np.linalg.norm(s), down / np.linalg.norm(down), 0, 1e-7)
        h, b = y @ hy / (s @ y), s @ np.linalg.solve(inverse, s) / (s @ y)
        a = b * h - 1
        rho = min(1, h * (1 - np.sqrt(a / (1 + a))))
        theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
        sigma = 1 + a * theta
        root, most = abs(sigma) ** (-1 / 3), min(1, 1 / b)
        tau = most * min(root, 1 / theta) if theta > 0 else min(most * root, sigma)
        w = s / (s @ y) - hy / (y @ hy)
        inverse -= np.outer(hy, hy) / (y @ hy) - (1 - theta) / sigma * (y @ hy) * np.outer(w, w)
        inverse = inverse / tau + np.outer(s, s) / (s @ y)
    assert_close(state["ssbroyden"].curvature, inverse, 1e-6, 1e-10)


@every_method
@pytest.mark.parametrize("wall", [jnp.nan, -jnp.inf])
def test_it_steps_back_from_a_wall(tx, wall):
    def loss(x):
        return jnp.where(x[0] > 0, x[0] - 0.01 * jnp.log(x[0]) + x[1] ** 2, wall)

    points, _ = path(loss, jnp.array([0.5, 0.1]), tx, 40)
    assert np.all(np.diff(jax.vmap(loss)(points)) <= 0)
    assert_close(points[-1], np.array([0.01, 0]), 0, 1e-7)


@every_method
def test_a_failed_search_moves_nothing(tx):
    def lying(x):  # its gradient points the wrong way
        return jnp.sum(2 * jax.lax.stop_gradient(x**2) - x**2)

    watching, points = watched(lying)
    result = optx.minimize(watching, jnp.ones(2), tx)
    assert result.params.tolist() == [1, 1] and not result.converged and result.steps == 1
    assert optx.metrics(result.state)[f"{type(tx).__name__}/failed"]
    assert len(points) == len(set(points))


@every_method
def test_float32_ends_by_itself(tx):
    with enable_x64(False), jax.numpy_dtype_promotion("strict"):
        result = optx.minimize(lambda x: 1 + rosenbrock(x), jnp.zeros(30), tx, tolerance=0)
    assert result.steps < 300 and result.params.dtype == jnp.float32
    assert_close(result.params, np.ones(30), 0, 3e-3)


def test_a_start_outside_and_equal_bounds():
    tx = optx.lbfgs(bounds=(np.array([0.5, -1]), np.array([0.5, 1])))
    (watching, points), start = watched(rosenbrock), jnp.array([3.0, -4])
    assert_close(optx.minimize(watching, start, tx).params, np.array([0.5, 0.25]), 0, 1e-8)
    assert_close(path(watching, start, tx, 5)[0][-1], np.array([0.5, 0.25]), 0, 1e-8)
    assert all(x == 0.5 and abs(y) <= 1 for x, y in points)
    extra = {"value": rosenbrock(start), "value_fn": rosenbrock}
    assert tx.step(start, start, tx.init(start), **extra)[0].tolist() == [0.5, -1]


def test_memory():
    def scratch(tx, size):
        x = jax.ShapeDtypeStruct((size,), float)
        step = jax.jit(optx.make_step(rosenbrock, tx), donate_argnums=(0, 1))
        compiled = step.lower(x, jax.eval_shape(tx.init, x)).compile()
        return compiled.memory_analysis().temp_size_in_bytes / (8 * size)

    assert scratch(optx.ssbroyden(), 2000) < 100  # the matrix would be 2,000
    assert scratch(optx.lbfgs(), 10**6) < 15  # its pairs would be 20
