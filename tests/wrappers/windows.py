"""Builds and runs `accumulate` windows, with keywords such as `weight=` that differ by call."""

import jax
import jax.numpy as jnp

import optx
from tests.helpers import stack


def run(tx, grads, params=0.0, through="step", **columns):
    """The last parameters and state. Each keyword has a value for each call."""

    def step(carry, call):
        grads, extra = call
        if through == "step":
            return tx.step(grads, *carry, **extra), None
        updates, state = tx.update(grads, carry[1], carry[0], **extra)
        return (optx.apply_updates(carry[0], updates), state), None

    params = jax.tree.map(jnp.float32, params)
    grads = stack(grads) if isinstance(grads[0], dict) else jnp.array(grads, float)
    calls = grads, {name: jnp.array(x) for name, x in columns.items()}
    return jax.lax.scan(step, (params, tx.init(params)), calls)[0]


def weighted(inner, every=2):
    return optx.accumulate(inner, every, weighted=True)
