"""The table's rows for AdamW, alone and with links such as clipping, guards and averages."""

import jax
import jax.numpy as jnp
import optax

import optx
from benchmarks.accelerators.chips import Program, abstract, count_parameters, step_of
from benchmarks.accelerators.table import Row
from benchmarks.shared import transformer, trees
from benchmarks.shared.recipes import OptaxRecipe, adamw, clipped, recipe

NO_SCRATCH = 0.04  # 1% of float32 parameters


def optax_recipe(params):
    peer = OptaxRecipe(True, [jnp.zeros(())])
    carry = jax.eval_shape(peer.start, params)
    return Program(
        lambda g, carry: peer.advance(g, *carry), params, carry, count_parameters(params)
    )


def training_step(tx):
    """The forward and backward passes too, on 1,024 tokens."""
    params = jax.eval_shape(
        lambda: transformer.init_params(0, 50_257, width=768, layers=4, context=1024)
    )

    def advance(tokens, carry):
        return tx.step(jax.grad(transformer.loss)(carry[0], tokens), *carry)

    tokens, carry = abstract([(8, 129)], jnp.int32)[0], (params, jax.eval_shape(tx.init, params))
    return Program(advance, tokens, carry, count_parameters(params))


def h100():
    params = abstract(trees.gpt2_small())
    work = "clip + AdamW"
    yield Row(
        "h100", work, "optx", step_of(clipped(optx), params), bytes=32, kernels=100, branches=0
    )
    yield Row("h100", work, "Optax", step_of(clipped(optax), params, "update"))

    work = "guarded recipe"
    limits = {"bytes": 48, "kernels": 120, "branches": 0, "scratch": NO_SCRATCH}
    for through in ("step", "update"):
        yield Row("h100", work, f"optx {through}", step_of(recipe(True), params, through), **limits)
    yield Row("h100", work, "Optax", optax_recipe(params))

    work = "accumulate, a waiting call"
    yield Row("h100", work, "optx", step_of(optx.accumulate(adamw(optx), 5), params), bytes=12)
    yield Row("h100", work, "Optax", step_of(optax.MultiSteps(adamw(optax), 5), params, "update"))

    narrow = abstract(trees.gpt2_small(), jnp.bfloat16)
    smallest = optx.stochastic_rounding(clipped(optx, state_dtype="int8"))
    work = "bfloat16 weights, int8 state"
    yield Row("h100", work, "optx", step_of(smallest, narrow), bytes=16, kernels=1050, scratch=0.1)

    yield Row("h100", "training step, AdamW", "optx", training_step(adamw(optx)))
    yield Row("h100", "training step, clip + AdamW", "optx", training_step(clipped(optx)))


def v5e():
    params, work = abstract(3 * [(4096, 16384)]), "guarded recipe, large leaves"
    yield Row("v5e", work, "optx", step_of(recipe(True), params), bytes=48, scratch=NO_SCRATCH)
    yield Row("v5e", work, "Optax", optax_recipe(params))
