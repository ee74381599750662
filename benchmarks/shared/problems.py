"""Smooth problems on which `lbfgs` and `ssbroyden` are measured and tested.

Each is a loss and a starting point.

The sums of squares are those of Moré, Garbow and Hillstrom, ACM Transactions on Mathematical
Software 7 (1981), from their standard starts.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

STANDARD = {}


def problem(*start):
    def register(residuals):
        def loss(x):
            return jnp.sum(jnp.hstack(residuals(x)) ** 2)

        STANDARD[residuals.__name__] = loss, np.hstack(start).astype(float)
        return residuals

    return register


@problem(-1.2, 1)
def rosenbrock(x):
    return 10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]


@problem(0.5, -2)
def freudenstein_roth(x):
    a, b = x
    return a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b


@problem(0, 1)
def powell_badly_scaled(x):
    return 1e4 * x[0] * x[1] - 1, jnp.sum(jnp.exp(-x)) - 1.0001


@problem(1, 1)
def brown_badly_scaled(x):
    return x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2


@problem(1, 1)
def beale(x):
    return [y - x[0] * (1 - x[1] ** i) for i, y in enumerate((1.5, 2.25, 2.625), 1)]


@problem(0.3, 0.4)
def jennrich_sampson(x):
    i = np.arange(1, 11)
    return [2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1])]


@problem(-1, 0, 0)
def helical_valley(x):
    turns = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + 0.5 * (x[0] < 0)
    return 10 * (x[2] - 10 * turns), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2]


@problem(0, 10, 20)
def box_3d(x):
    t = 0.1 * np.arange(1, 11)
    return [jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))]


@problem(3, -1, 0, 1)
def powell_singular(x):
    a, b, c, d = x.reshape(-1, 4).T
    return a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2


@problem(-3, -1, -3, -1)
def wood(x):
    a, b, c, d = x
    valleys = 10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c
    return *valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5


@problem(25, 5, -5, -1)
def brown_dennis(x):
    t = np.arange(1, 21) / 5
    return [(x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2]


@problem(1, 2, 1, 1, 1, 1)
def biggs_exp6(x):
    t = 0.1 * np.arange(1, 14)
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return [x[2] * jnp.exp(-t * x[0]) - x[3] * jnp.exp(-t * x[1]) + x[5] * jnp.exp(-t * x[4]) - y]


@problem(np.tile([-1.2, 1], 50))
def extended_rosenbrock(x):
    return rosenbrock(x)


@problem(np.tile([3, -1, 0, 1], 25))
def extended_powell(x):
    return powell_singular(x)


@problem(np.arange(1, 11))
def penalty_1(x):
    return 1e-5**0.5 * (x - 1), jnp.sum(x**2) - 0.25


@problem(1 - np.arange(1, 31) / 30)
def variably_dimensioned(x):
    total = jnp.sum(np.arange(1, 31) * (x - 1))
    return x - 1, total, total**2


@problem(np.full(30, 1 / 30))
def trigonometric(x):
    return [30 - jnp.sum(jnp.cos(x)) + np.arange(1, 31) * (1 - jnp.cos(x)) - jnp.sin(x)]


@problem(np.full(100, -1))
def broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return [(3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1]


def halfway_bounds(start, minimum):
    """Bounds that stop every other element halfway from its start to its minimum."""
    middle, is_bound = (start + minimum) / 2, np.arange(len(start)) % 2 == 0
    lower = np.where(is_bound & (minimum < start), middle, -np.inf)
    return lower, np.where(is_bound & (minimum > start), middle, np.inf)


# A decay on a background, which is often 0, and so at its bound.
TIMES = np.linspace(0, 4, 32)
FIT_START, FIT_BOUNDS = np.array([1.0, 1.0, 0.5]), (np.zeros(3), np.full(3, 5.0))


def misfit(p, y):
    return jnp.mean((p[0] * jnp.exp(-p[1] * TIMES) + p[2] - y) ** 2)


def curves(count):
    rng = np.random.default_rng(0)
    height, rate, floor = rng.uniform([1, 0.5, -0.5], [3, 2, 0.5], (count, 3)).T[..., None]
    noise = rng.normal(0, 0.05, (count, len(TIMES)))
    return height * np.exp(-rate * TIMES) + np.maximum(floor, 0) + noise


def network(sizes, seed):
    rng = np.random.default_rng(seed)
    return [(rng.normal(0, m**-0.5, (m, n)), np.zeros(n)) for m, n in itertools.pairwise(sizes)]


def _output(params, x):
    h = 2 * x - 1
    for w, b in params[:-1]:
        h = jnp.tanh(h @ w + b)
    return (h @ params[-1][0] + params[-1][1])[0]


def _equation(solution, residual, exact):
    """A loss on 512 points of the unit square, and the relative error on 2,000 others."""
    points, others = np.split(np.random.default_rng(0).random((2512, 2)), [512])

    def loss(params):
        return jnp.mean(jax.vmap(lambda x: residual(lambda x: solution(params, x), x))(points) ** 2)

    def error(params):
        truth = jax.vmap(exact)(others)
        found = jax.vmap(lambda x: solution(params, x))(others)
        return float(jnp.linalg.norm(found - truth) / jnp.linalg.norm(truth))

    return loss, error


def poisson():
    """`Δu = -5π² sin(πx) sin(2πy)`, with `u = 0` on the edges."""

    def exact(x):
        return jnp.sin(np.pi * x[0]) * jnp.sin(2 * np.pi * x[1])

    return _equation(
        lambda params, x: 16 * jnp.prod(x * (1 - x)) * _output(params, x),
        lambda u, x: jnp.trace(jax.jacfwd(jax.jacfwd(u))(x)) + 5 * np.pi**2 * exact(x),
        exact,
    )


def burgers(viscosity=0.05):
    """`u_t + u u_x = v u_xx`, with `u = 0` at both ends. Cole's transformation solves it."""

    def exact(x):
        wave = jnp.exp(-(np.pi**2) * viscosity * x[1])
        top = 2 * viscosity * np.pi * wave * jnp.sin(np.pi * x[0])
        return top / (1.1 + wave * jnp.cos(np.pi * x[0]))

    def solution(params, x):
        return exact(x.at[1].set(0)) + 4 * x[0] * (1 - x[0]) * x[1] * _output(params, x)

    def residual(u, x):
        u_x, u_t = jax.jacfwd(u)(x)
        return u_t + u(x) * u_x - viscosity * jax.jacfwd(jax.jacfwd(u))(x)[0, 0]

    return _equation(solution, residual, exact)
