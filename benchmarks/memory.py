"""Measures the time and peak memory of training steps that never hold the whole gradient.

It runs on the device that JAX finds.

python -m benchmarks.memory [layers | flax | tracing | rows]
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import optx
from benchmarks.shared import flax_model, layers
from optx._check.timing import sample

ROWS, WIDTH = 1024, 64


def repeating(function, inputs, carry):
    """`function` compiled, and a call that advances `carry` with it."""
    compiled, held = jax.jit(function, donate_argnums=1).lower(inputs, carry).compile(), [carry]
    return compiled, lambda: held.append(jax.block_until_ready(compiled(inputs, held.pop())))


def compare(name, steps, x, init):
    """Prints the peak and the time of `make_step` and of the ordinary step."""
    memory, calls = {}, {}
    for way, (tx, step) in list(steps.items())[:2]:
        params = init()
        leaves = jax.tree.leaves(params)
        count, size = sum(p.size for p in leaves), sum(p.nbytes for p in leaves)
        compiled, calls[way] = repeating(step, x, (params, jax.jit(tx.init)(params)))
        scratch = compiled.memory_analysis().temp_size_in_bytes / size
        memory[way] = f"{layers.peak(compiled) / count:.2f} | {scratch:.0%}"
    every = getattr(tx, "every", 1)
    times, _ = sample(calls, every, least_rounds=2 if every > 1 else 5)
    for way, own in times.items():
        ratio = np.median(own / times["optx step"])
        print(
            f"| {name} | {way} | {memory[way]} | {np.median(own):.2f} | {ratio:.2f} |", flush=True
        )


HEADER = "| Set-up | Step | Peak bytes a parameter | Scratch | Seconds | Against optx step |\n"
HEADER += "|---" * 6 + "|"


def stack_of_layers():
    def init(dtype):
        def stack(like):
            layer = 0.01 * jax.random.normal(jax.random.key(1), like.shape[1:], dtype)
            return jnp.tile(layer, (layers.LAYERS, 1, 1))

        return jax.tree.map(stack, layers.shapes(dtype))

    print(HEADER)
    x = jax.random.normal(jax.random.key(0), (layers.TOKENS, layers.WIDTH))
    setups = layers.SETUPS | {"float32 clip + AdamW": (jnp.float32, layers.clipped(optx), None)}
    for name, (dtype, *optimizers) in setups.items():
        compare(name, layers.steps(*optimizers), x, functools.partial(init, dtype))


def flax_transformer():
    print(HEADER)
    for name, optimizers in layers.FLAX_SETUPS.items():
        steps = layers.steps(*optimizers, flax_model.loss)
        compare(name, steps, flax_model.tokens(), jax.jit(flax_model.init))


def tracing():
    """The time to trace and lower a step for 100 stacked leaves."""

    def loss(params, x):
        def block(x, weights):
            return functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x), None

        return optx.scan_layers(block, x, params)[0].sum()

    params, x = [jnp.ones((4, 32, 32)) for _ in range(100)], jnp.ones((2, 32))
    print("| Optimizer | make_step, s | jax.grad and Optax, s |\n|---|---|---|")
    for name, optimizers in layers.FLAX_SETUPS.items():
        steps, seconds = layers.steps(*optimizers, loss), {"make_step": [], "Optax": []}
        for way in 3 * list(seconds):
            tx, step = steps[way]
            state = tx.init(params)
            jax.clear_caches()
            began = time.process_time()
            jax.jit(step).lower(x, (params, state))
            seconds[way].append(time.process_time() - began)
        print("|", name.split(", ")[1], *(f"| {min(x):.2f}" for x in seconds.values()), "|")


def sparse_adam(length, indices, values):
    table = torch.zeros(length, WIDTH, requires_grad=True)
    optimizer = torch.optim.SparseAdam([table], 1e-3)
    indices, values = (
        torch.tensor(np.asarray(indices))[None].long(),
        torch.tensor(np.asarray(values)),
    )

    def step():  # a new gradient each time, whose repeated rows are still to be added up
        table.grad = torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False)
        optimizer.step()

    return step


def rows_of_a_table():
    print("| Rows in the table | Library | ms | Time against optx | Scratch |\n" + "|---" * 5 + "|")
    values, ours, theirs = (
        jax.random.normal(jax.random.key(0), (ROWS, WIDTH)),
        optx.adam(1e-3),
        optax.adam(1e-3),
    )

    def with_optx(rows, carry):
        return ours.step(rows, *carry)

    def with_optax(rows, carry):
        grad = jnp.zeros_like(carry[0]).at[rows.indices].add(rows.values)
        updates, state = theirs.update(grad, carry[1])
        return optax.apply_updates(carry[0], updates), state

    calls, scratch = {}, {}
    for length, name, tx, step in [
        (10**6, "optx", ours, with_optx),
        (10**6, "Optax", theirs, with_optax),
        (10**7, "optx", ours, with_optx),
    ]:
        rows = optx.Rows(jax.random.randint(jax.random.key(1), (ROWS,), 0, length), values)
        table = jnp.zeros((length, WIDTH))
        size = table.nbytes
        compiled, calls[length, name] = repeating(step, rows, (table, jax.jit(tx.init)(table)))
        scratch[length, name] = f"{compiled.memory_analysis().temp_size_in_bytes / size:.1%}"
        if name == "Optax" and jax.default_backend() == "cpu":
            calls[length, "torch SparseAdam"] = sparse_adam(length, *rows)
    times, _ = sample(calls, 5)
    for key, own in times.items():
        ratio = np.median(own / times[10**6, "optx"])
        cells = f"{key[0]:,}", key[1], f"{1e3 * np.median(own):.2f}", f"{ratio:.2f}"
        print("|", " | ".join([*cells, scratch.get(key, "")]), "|")


def main():
    sections = {
        "layers": stack_of_layers,
        "flax": flax_transformer,
        "tracing": tracing,
        "rows": rows_of_a_table,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="?", choices=sections)
    chosen = parser.parse_args().section
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, torch {torch.__version__}")
    for name in [chosen] if chosen else sections:
        print()
        sections[name]()


if __name__ == "__main__":
    main()
