"""A small character-level transformer: the real work that the other benchmarks train.

`python -m benchmarks.shared.transformer [--text FILE]` trains it once and prints the held-out loss.
"""

import argparse
import functools
import pathlib
import sysconfig
from pydoc_data import topics
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import optx

WIDTH, LAYERS, HEADS, CONTEXT, BATCH = 64, 2, 2, 32, 48
HELD_OUT_WINDOWS = 384
CHUNK = 1024


class Corpus(NamedTuple):
    train: np.ndarray
    tune: np.ndarray  # held-out windows for choosing hyperparameters
    test: np.ndarray  # held-out windows for reporting
    vocabulary: int


def reference_manual() -> str:
    """English prose: the language reference that comes with Python."""
    # Topics quote each other, so repeats go: they would leak into the held-out sets.
    paragraphs = (" ".join(p.split()) for t in topics.topics.values() for p in t.split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs))


def source_code() -> str:
    """Python source: four packages of the standard library."""
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    packages = ("asyncio", "email", "logging", "multiprocessing")
    files = (file for package in packages for file in sorted((root / package).glob("*.py")))
    return "".join(file.read_text(encoding="utf-8") for file in files)


def load_corpus(path: pathlib.Path | None = None) -> Corpus:
    """The text in a file, or by default the reference manual."""
    return split(reference_manual() if path is None else path.read_text(encoding="utf-8"))


def split(text: str) -> Corpus:
    """Splits a text 90:5:5 by chunks."""
    if len(text) < 20 * CHUNK:
        raise SystemExit(f"The text needs at least {20 * CHUNK} characters, and has {len(text)}.")
    alphabet, codes = np.unique(list(text), return_inverse=True)
    chunks = codes[: len(codes) // CHUNK * CHUNK].astype(np.int32).reshape(-1, CHUNK)
    place = np.arange(len(chunks)) % 20

    def windows(held_out: np.ndarray) -> np.ndarray:
        rows = held_out[:, : CHUNK // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
        return np.random.default_rng(0).permutation(rows)[:HELD_OUT_WINDOWS]

    train = chunks[(place != 9) & (place != 19)].ravel()
    return Corpus(train, windows(chunks[place == 9]), windows(chunks[place == 19]), len(alphabet))


def batches(corpus: Corpus, seed: int, steps: int) -> np.ndarray:
    starts = np.random.default_rng(seed).integers(len(corpus.train) - CONTEXT, size=(steps, BATCH))
    return corpus.train[starts[..., None] + np.arange(CONTEXT + 1)]


def init_params(seed, vocabulary, dtype=jnp.float32, width=WIDTH, layers=LAYERS, context=CONTEXT):
    rng = np.random.default_rng(seed)

    def normal(rows, columns, std):
        return jnp.asarray(std * rng.standard_normal((rows, columns), np.float32), dtype)

    def dense(inputs, outputs, gain=1.0):
        return {
            "kernel": normal(inputs, outputs, gain / inputs**0.5),
            "bias": jnp.zeros(outputs, dtype),
        }

    def norm():
        return {"scale": jnp.ones(width, dtype), "bias": jnp.zeros(width, dtype)}

    def block():
        damped = (2 * layers) ** -0.5
        return {
            "attention_norm": norm(),
            "qkv": dense(width, 3 * width),
            "mix": dense(width, width, damped),
            "mlp_norm": norm(),
            "up": dense(width, 4 * width),
            "down": dense(4 * width, width, damped),
        }

    return {
        "token_embedding": normal(vocabulary, width, width**-0.5),
        "position_embedding": normal(context, width, width**-0.5),
        "blocks": [block() for _ in range(layers)],
        "final_norm": norm(),
    }


def loss(params, windows):
    """Cross-entropy in nats per character. Norms and softmaxes are float32, as is usual."""

    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    def norm(layer, x):
        unit = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5)
        return unit.astype(x.dtype) * layer["scale"] + layer["bias"]

    def attend(qkv):
        heads = qkv.reshape(batch, length, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        q, k, v = heads.reshape(3, batch * HEADS, length, -1)
        scores = (q @ k.mT).astype(jnp.float32) / q.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(np.tri(length, dtype=bool), scores, -1e9))
        mixed = (weights.astype(v.dtype) @ v).reshape(batch, HEADS, length, -1)
        return mixed.transpose(0, 2, 1, 3).reshape(batch * length, -1)

    inputs, targets = windows[:, :-1], windows[:, 1:].ravel()
    batch, length = inputs.shape
    x = params["token_embedding"][inputs] + params["position_embedding"][:length]
    x = x.reshape(batch * length, -1)  # a CPU multiplies plain matrices faster
    for block in params["blocks"]:
        x += dense(block["mix"], attend(dense(block["qkv"], norm(block["attention_norm"], x))))
        x += dense(block["down"], jax.nn.gelu(dense(block["up"], norm(block["mlp_norm"], x))))
    logits = norm(params["final_norm"], x) @ params["token_embedding"].T
    log_probabilities = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -jnp.take_along_axis(log_probabilities, targets[..., None], axis=-1).mean()


@jax.jit
def held_out_loss(params, windows):
    return loss(jax.tree.map(lambda p: p.astype(jnp.float32), params), windows)


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--text", type=pathlib.Path, help="a UTF-8 file to train on")
    parser.add_argument("--steps", type=int, default=500)
    return parser


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    corpus = load_corpus(args.text)
    tx = optx.adamw(optx.warmup_cosine_decay_schedule(0.0, 1e-2, args.steps // 10, args.steps))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params, state, batch):
        return tx.step(jax.grad(loss)(params, batch), params, state)

    params = init_params(0, corpus.vocabulary)
    state = tx.init(params)
    for batch in batches(corpus, 0, args.steps):
        params, state = train_step(params, state, batch)
    print(f"held-out loss {held_out_loss(params, corpus.test):.4f} nats per character")


if __name__ == "__main__":
    main()
