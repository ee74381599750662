"""A model and its training steps in optx and Optax, for measuring memory.

The model is a stack of 24 layers of width 1,024, and a step takes 256 tokens.
"""

import jax
import jax.numpy as jnp
import optax

import optx

LAYERS, WIDTH, TOKENS = 24, 1024, 256


def shapes(dtype):
    return {
        "up": jax.ShapeDtypeStruct((LAYERS, WIDTH, 4 * WIDTH), dtype),
        "down": jax.ShapeDtypeStruct((LAYERS, 4 * WIDTH, WIDTH), dtype),
    }


def block(x, layer):
    up, down = layer["up"].astype(x.dtype), layer["down"].astype(x.dtype)
    return x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down, None


def loss(params, x):
    return jnp.mean(optx.scan_layers(block, x, params)[0].astype(jnp.float32) ** 2)


def _small():
    inner = optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(1e-3, state_dtype="int8"))
    return optx.skip_nonfinite(optx.stochastic_rounding(inner))


def _optax_guarded():
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    return optax.apply_if_finite(inner, 100)


# The weights' dtype, optx's optimizer, and Optax's nearest, whose moments have the weights' dtype.
SETUPS = {
    "float32 AdamW": (jnp.float32, optx.adamw(1e-3), optax.adamw(1e-3)),
    "bfloat16, int8 state, clip, guard": (jnp.bfloat16, _small(), _optax_guarded()),
    "the same, accumulated in bfloat16": (
        jnp.bfloat16,
        optx.accumulate(_small(), 4, state_dtype="bfloat16"),
        optax.MultiSteps(_optax_guarded(), 4),
    ),
}


def clipped(library):
    return library.chain(library.clip_by_global_norm(1.0), library.adamw(1e-3))


FLAX_SETUPS = {
    "Flax transformer, AdamW": (optx.adamw(1e-3), optax.adamw(1e-3)),
    "Flax transformer, clip + AdamW": (clipped(optx), clipped(optax)),
}


def steps(ours, theirs, loss=loss):
    """For each way to take a step, its optimizer and a function of `(x, (params, state))`."""

    def in_backward_pass(x, carry):
        return optx.make_step(loss, ours)(*carry, x)[:2]

    def ordinary(x, carry):
        return ours.step(jax.grad(loss)(carry[0], x), *carry)

    def with_optax(x, carry):
        updates, state = theirs.update(jax.grad(loss)(carry[0], x), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return {
        "make_step": (ours, in_backward_pass),
        "optx step": (ours, ordinary),
        "Optax": (theirs, with_optax),
    }


def peak(compiled):
    """The most memory that a compiled program holds, in bytes."""
    memory = compiled.memory_analysis()
    new = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + new + memory.temp_size_in_bytes
