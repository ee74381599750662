"""Trains a small transformer in each low-precision set-up, with three seeds.

It prints the held-out loss and the bytes per parameter of each.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx
from benchmarks.shared import transformer
from benchmarks.shared.journal import Journal

SEEDS = (1, 2, 3)


def setups(steps, rate):
    """For each name, the dtype of the parameters and activations, and the optimizer."""

    def adamw(library=optx, **keywords):
        schedule = library.warmup_cosine_decay_schedule(0.0, rate, steps // 10, steps)
        return library.chain(
            library.clip_by_global_norm(1.0), library.adamw(schedule, weight_decay=0.01, **keywords)
        )

    return {
        "float32": (jnp.float32, adamw()),
        "bfloat16, Optax": (jnp.bfloat16, adamw(optax)),
        "bfloat16": (jnp.bfloat16, adamw()),
        "bfloat16, `master_weights`": (jnp.bfloat16, optx.master_weights(adamw())),
        "bfloat16, `kahan`": (jnp.bfloat16, optx.kahan(adamw())),
        "bfloat16, `stochastic_rounding`": (jnp.bfloat16, optx.stochastic_rounding(adamw())),
        "float16, `loss_scale` + `master_weights`": (
            jnp.float16,
            optx.loss_scale(optx.master_weights(adamw())),
        ),
        "float32, bfloat16 state": (jnp.float32, adamw(state_dtype="bfloat16")),
        "float32, int8 state": (jnp.float32, adamw(state_dtype="int8")),
        "bfloat16, `stochastic_rounding`, int8 state": (
            jnp.bfloat16,
            optx.stochastic_rounding(adamw(state_dtype="int8")),
        ),
        "float32, 8 micro-batches": (jnp.float32, optx.accumulate(adamw(), 8)),
        "float32, 8 micro-batches, bfloat16 sum": (
            jnp.float32,
            optx.accumulate(adamw(), 8, state_dtype="bfloat16"),
        ),
    }


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def train_step(tx, params, state, batch):
    def objective(params):
        value = transformer.loss(params, batch)
        return optx.scale_loss(value, state) if isinstance(tx, optx.loss_scale) else value

    grads = jax.grad(objective)(params)
    if isinstance(tx, optx.GradientTransformation):
        return tx.step(grads, params, state)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def train(dtype, tx, corpus, steps, seed):
    params = transformer.init_params(seed, corpus.vocabulary, dtype)
    state = tx.init(params)
    for batch in transformer.batches(corpus, seed, steps):
        for part in np.split(batch, getattr(tx, "every", 1)):
            params, state = train_step(tx, params, state, part)
    count = sum(p.size for p in jax.tree.leaves(params))
    held = sum(x.nbytes for x in jax.tree.leaves((params, state)))
    return float(transformer.held_out_loss(params, corpus.test)), held / count


def main():
    parser = transformer.argument_parser(__doc__)
    parser.add_argument("--rate", type=float, default=1e-3)
    args = parser.parse_args()
    corpus = transformer.load_corpus(args.text)
    journal = Journal("precision", corpus, args.steps)
    results = {
        name: np.array(
            [
                journal.run(
                    f"{name}, {args.rate}, seed {seed}", train, *setup, corpus, args.steps, seed
                )
                for seed in SEEDS
            ]
        )
        for name, setup in setups(args.steps, args.rate).items()
    }
    print("\n| Set-up | Held-out loss | Against float32 | Bytes a parameter |\n|---|---|---|---|")
    for name, runs in results.items():
        losses = runs[:, 0]
        excess = losses.mean() / results["float32"][:, 0].mean() - 1
        spread = f"{losses.mean():.4f} ± {losses.std(ddof=1):.4f}"
        print(f"| {name} | {spread} | {excess:+.2%} | {runs[0, 1]:.2f} |")


if __name__ == "__main__":
    main()
