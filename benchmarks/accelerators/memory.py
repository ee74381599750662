"""The table's rows for the peak memory of a whole training step on a stack of layers."""

import jax
import jax.numpy as jnp

from benchmarks.accelerators.chips import Program, count_parameters
from benchmarks.accelerators.table import Row
from benchmarks.shared import flax_model, layers

LIMITS = {
    "make_step": dict(zip(layers.SETUPS, (13, 4.6, 6.6))),
    "optx step": dict(zip(layers.SETUPS, (16.3, 6.5, 8.5))),
}


def rows(chip, limits):
    x = jax.ShapeDtypeStruct((layers.TOKENS, layers.WIDTH), jnp.bfloat16)
    for work, (dtype, *optimizers) in layers.SETUPS.items():
        params = layers.shapes(dtype)
        for way, (tx, step) in layers.steps(*optimizers).items():
            carry = params, jax.eval_shape(tx.init, params)
            limit = {"peak": limits[way][work]} if way in limits else {}
            program = Program(step, x, carry, count_parameters(params))
            # No bytes are shown: a kernel that reads one layer would count as reading them all.
            yield Row(chip, f"24 layers, {work}", way, program, blank=["bytes"], **limit)
    x, params = jax.eval_shape(flax_model.tokens), jax.eval_shape(flax_model.init)
    for work, optimizers in layers.FLAX_SETUPS.items():
        for way, (tx, step) in layers.steps(*optimizers, flax_model.loss).items():
            carry = params, jax.eval_shape(tx.init, params)
            limit = {"scratch": 2} if way == "make_step" and limits else {}
            program = Program(step, x, carry, count_parameters(params))
            yield Row(chip, work, way, program, blank=["bytes"], **limit)


def h100():
    return rows("h100", LIMITS)


def v5e():
    return rows("v5e", {})
