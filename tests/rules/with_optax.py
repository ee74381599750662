"""Runs a rule of optx and the rule of the same name in Optax on one problem, to compare them."""

import jax
import numpy as np
import optax
import optax.contrib

from tests.helpers import stack

SHAPES = {"w": (6, 4), "wide": (3, 5), "b": (4,), "conv": (2, 2, 3, 4)}
MASK = {"w": True, "wide": False, "b": False, "conv": True}
RATE = optax.linear_schedule(0.1, 0.01, 10)


def twin(name):
    return getattr(optax, name, None) or getattr(optax.contrib, name)


def run(tx, params, grads):
    update = optax.with_extra_args_support(tx).update if isinstance(tx, tuple) else tx.update
    losses = 1 + np.abs(np.sin(np.arange(len(grads))))

    def step(carry, inputs):
        updates, state = update(inputs[0], carry[1], carry[0], value=inputs[1])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), (stack(grads), losses))[0]
