"""Times and peaks of steps that never hold the whole gradient, on the device that JAX finds.

python -m benchmarks.memory [layers | rows]
"""

import argparse
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import optx
from benchmarks import layers
from benchmarks.speed import sample

ROWS, WIDTH = 1024, 64


def repeating(function, inputs, carry):
    """`function` compiled, and a call that advances `carry` with it."""
    compiled, held = jax.jit(function, donate_argnums=1).lower(inputs, carry).compile(), [carry]
    return compiled, lambda: held.append(jax.block_until_ready(compiled(inputs, held.pop())))


def stack_of_layers():
    print(
        "| Set-up | Step | Peak bytes a parameter | Seconds | Against optx step |\n"
        + "|---" * 5
        + "|"
    )
    x = jax.random.normal(jax.random.key(0), (layers.TOKENS, layers.WIDTH))
    clipped = optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(1e-3))
    setups = layers.SETUPS | {"float32 clip + AdamW": (jnp.float32, clipped, None)}
    for name, (dtype, ours, theirs) in setups.items():
        shapes, peaks, calls = layers.shapes(dtype), {}, {}
        count = sum(math.prod(shape.shape) for shape in shapes.values())
        for way, (tx, step) in list(layers.steps(ours, theirs).items())[:2]:
            layer = {
                k: 0.01 * jax.random.normal(jax.random.key(1), s.shape[1:], dtype)
                for k, s in shapes.items()
            }
            params = {k: jnp.tile(w, (layers.LAYERS, 1, 1)) for k, w in layer.items()}
            compiled, calls[way] = repeating(step, x, (params, jax.jit(tx.init)(params)))
            peaks[way] = layers.peak(compiled) / count
        times, _ = sample(
            calls, getattr(ours, "every", 1), least_rounds=2 if hasattr(ours, "every") else 5
        )
        for way, own in times.items():
            ratio = np.median(own / times["optx step"])
            print(
                f"| {name} | {way} | {peaks[way]:.2f} | {np.median(own):.2f} | {ratio:.2f} |",
                flush=True,
            )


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
    sections = {"layers": stack_of_layers, "rows": rows_of_a_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="?", choices=sections)
    chosen = parser.parse_args().section
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, torch {torch.__version__}")
    for name in [chosen] if chosen else sections:
        print()
        sections[name]()


if __name__ == "__main__":
    main()
