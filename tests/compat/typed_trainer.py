"""A user's annotated training script. `make lint` checks its types, and a test runs it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import optx


class Run(NamedTuple):
    params: optx.Params
    state: optx.OptState


class sign_descent(optx.Rule):
    learning_rate: optx.ScalarOrSchedule

    @staticmethod
    def apply(g: jax.Array, p: jax.Array, slots: Any, h: Any) -> jax.Array:
        return -h.learning_rate * jnp.sign(g)


def schedule(steps: int) -> optx.Schedule:
    warmup = optx.linear_schedule(0.0, 0.5, 2)
    return optx.join_schedules([warmup, optx.cosine_decay_schedule(0.5, steps)], [2])


def optimizer(rate: optx.ScalarOrSchedule) -> optx.GradientTransformationExtraArgs:
    groups: dict[str, optx.GradientTransformation] = {
        "matrix": optx.inject_hyperparams(optx.adamw)(learning_rate=rate, b1=0.5),
        "vector": sign_descent(rate),
    }
    links: list[optx.GradientTransformation] = [
        optx.freeze(optx.by_path({"frozen": True}, default=False)),
        optx.masked(optx.clip_by_global_norm(max_norm=1.0), True),
        optx.multi_transform(groups, optx.by_path({"w": "matrix"}, "vector")),
        optx.GradientTransformation(*optx.identity()),
    ]
    return optx.skip_nonfinite(optx.chain(*links, average=optx.ema(decay=0.5)))


def loss(params: optx.Params) -> jax.Array:
    return jnp.sum((params["w"] - 1) ** 2) + jnp.sum((params["b"] - 1) ** 2)


def main(steps: int = 20) -> float:
    tx = optimizer(schedule(steps))

    @jax.jit
    def step(run: Run) -> Run:
        grads: optx.Updates = jax.grad(loss)(run.params)
        updates, state = tx.update(updates=grads, state=run.state, params=run.params)
        return Run(optx.apply_updates(run.params, updates), state)

    params = {"w": jnp.zeros((2, 2)), "b": jnp.zeros(2), "frozen": jnp.zeros(2)}
    run = Run(params, tx.init(params))
    for _ in range(steps):
        run = step(run)
    state, report = optx.carry_over(run.state, tx.init(run.params))
    rate: jax.Array = optx.get_learning_rate(state, name="matrix")
    print(optx.__version__, len(report.kept), rate, optx.metrics(state))
    return float(loss(optx.eval_params(state, run.params)))
