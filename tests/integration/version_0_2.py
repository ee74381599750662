"""Lists what is saved in `release_0_2/`, so that tests can rebuild it and compare.

Commit 576d821 wrote the files with `save`, and none may change.
"""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import optx
from tests.integration import additions, last_of_0_1, release

FOLDER = pathlib.Path(__file__).parent / "release_0_2"

OPTIONS = {
    "separate-runs": lambda: optx.skip_nonfinite(
        optx.chain(optx.clip_by_global_norm(1.0, axis_name=()), optx.sgd(0.1)), axis_name=()
    ),
    "injected-projection": lambda: optx.inject_hyperparams(projected_sgd)(0.1, 1.5),
    "frozen-in-a-window": lambda: optx.accumulate(
        optx.chain(optx.freeze({"w": False, "b": True}), optx.prodigy(), optx.ema(0.5)), 2
    ),
}
TRANSFORMATIONS = last_of_0_1.TRANSFORMATIONS | OPTIONS
SCHEDULES, METHODS = last_of_0_1.SCHEDULES, last_of_0_1.METHODS

SOLVERS = {
    "lbfgs": lambda: optx.lbfgs(0.5, 3, scale_init_precond=False),
    "bounded-lbfgs": lambda: optx.lbfgs(bounds=(-1.0, np.array([0.5, 2.0, 2.0], np.float32))),
    "ssbroyden": lambda: optx.ssbroyden(max_size=10),
}


def projected_sgd(learning_rate, radius):
    def clip(params):
        return jax.tree.map(lambda p: jnp.clip(p, -radius, radius), params)

    return optx.chain(optx.sgd(learning_rate, 0.9), optx.project(clip))


def rosenbrock(x):
    return jnp.sum(10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def solve_on(tx, result):
    """The parameters after two more steps from what `minimize` returned."""
    params, state, step = result.params, result.state, jax.jit(optx.make_step(rosenbrock, tx))
    for _ in range(2):
        params, state, _ = step(params, state)
    return np.asarray(params)


def moved_before_its_first_step():
    """`set_step` marks such a `lookahead` with a phase of -1, which is new in this release."""
    tx = optx.lookahead(optx.sgd(0.1), 2)
    return tx, optx.set_step(tx.init(jax.tree.map(jnp.zeros_like, release.first_params())), 7)


def save():
    FOLDER.mkdir()
    public = {k: x for k, x in release.public_objects().items() if k not in additions.TYPE_ALIASES}
    others = {f"public/{name}": item for name, item in public.items()} | release.results()
    others["names"] = sorted(release.public_objects())
    others["rows"] = optx.Rows(jnp.array([2, 0]), jnp.ones((2, 4)))
    for name, make in OPTIONS.items():
        others[f"later/{name}"] = additions.go_on(make(), release.trained_state(make()))
    for name, make in SOLVERS.items():
        result = jax.device_get(optx.minimize(rosenbrock, jnp.zeros(3), make(), max_steps=3))
        others[f"solver/{name}"] = make(), result, solve_on(make(), result)
    tx, state = jax.device_get(moved_before_its_first_step())
    others["moved"] = tx, state, additions.go_on(tx, state)
    release.save_pickles(FOLDER, TRANSFORMATIONS, SCHEDULES, others)
    release.save_signatures(FOLDER, release.signatures(public | METHODS, METHODS))
