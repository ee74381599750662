"""Fine-tunes a pretrained GPT-2 on a text, with bfloat16 weights and 8-bit moments.

After an interruption, the same command resumes from the last checkpoint, to the same result.
"""

import argparse
import functools
import hashlib
import itertools
import math
import pathlib
import pydoc_data.topics

import gpt2
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

import optx

PADDING = -1
HELD_OUT = 32  # passages, at most
# A resumed run must keep these.
SETTINGS = ("model", "batches", "accumulate", "learning_rate", "offload")


def parse(argv):
    def positive(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
        return int(text)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--text", help="a UTF-8 file; if none, the language reference that comes with Python")
    add("--output", default="build/finetune", help="the folder for checkpoints and the plot")
    add("--batches", type=positive, default=60, help="micro-batches to train on")
    add("--accumulate", type=positive, default=2, help="micro-batches in a step")
    add("--batch-size", type=positive, default=2, help="passages in a micro-batch, per device")
    add("--length", type=positive, default=96, help="the most tokens in a passage")
    add("--learning-rate", type=float, default=3e-4, help="the top layer's peak rate")
    add("--offload", action="store_true", help="keep the moments in host memory, beside a GPU")
    add("--save-every", type=positive, default=20, help="micro-batches between checkpoints")
    return parser.parse_args(argv)


def make_optimizer(args, layers, stack):
    steps = math.ceil(args.batches / args.accumulate)
    rate = optx.warmup_cosine_decay_schedule(0.0, args.learning_rate, steps // 10 + 1, steps + 2)
    decay = 0.9 ** np.arange(layers)[::-1]
    by_depth = {f"h/{name}": decay.reshape(-1, *[1] * (w.ndim - 1)) for name, w in stack.items()}
    adamw = optx.adamw(rate, b2=0.99, state_dtype="int8")
    tx = optx.chain(
        optx.clip_by_global_norm(1.0),
        optx.offload(adamw) if args.offload else adamw,
        optx.scale(optx.by_path({**by_depth, "ln_f/*": 1.0}, default=0.9**layers)),
        optx.project(keep_gains_positive),
    )
    tx = optx.skip_spikes(optx.stochastic_rounding(optx.record_norms(tx)), window=32)
    return optx.accumulate(tx, args.accumulate, weighted=True, state_dtype="bfloat16")


def keep_gains_positive(params):
    """Some layer norms start with a gain near zero. This stops one from changing its sign."""
    is_gain = optx.by_path({"*ln_?/weight": True}, default=False)(params)
    return jax.tree.map(lambda p, gain: jnp.maximum(p, 0) if gain else p, params, is_gain)


def read_text(path):
    if path is None:
        return "\n\n".join(pydoc_data.topics.topics.values())
    try:
        return pathlib.Path(path).read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from None


def make_passages(text, tokenizer, length):
    """Shuffled rows of `length + 1` tokens, each padded after its last whole paragraph."""
    # A repeated paragraph is dropped, or the held-out ones could be trained on.
    paragraphs = dict.fromkeys(p.strip("\n") + "\n\n" for p in text.split("\n\n") if p.strip())
    passages = []
    for paragraph in paragraphs:
        tokens = tokenizer.encode(paragraph).ids
        for start in range(0, len(tokens), length + 1):
            piece = tokens[start : start + length + 1]
            if passages and len(passages[-1]) + len(piece) <= length + 1:
                passages[-1] += piece
            else:
                passages.append(piece)
    rows = [row + [PADDING] * (length + 1 - len(row)) for row in passages if len(row) > 1]
    if len(rows) < 2:
        raise SystemExit(
            f"The text is {'too short' if paragraphs else 'empty'}. It must fill two passages "
            f"of {length} tokens: one to train on, and one to hold out."
        )
    return np.random.default_rng(0).permutation(np.array(rows, np.int32))


@functools.partial(jax.jit, static_argnums=0)
def mean_loss(config, params, batch):
    inputs, targets = batch[:, :-1], batch[:, 1:]
    log_probabilities = jax.nn.log_softmax(gpt2.logits(config, params, inputs))
    losses = -jnp.take_along_axis(log_probabilities, targets[..., None], axis=-1)[..., 0]
    return losses.mean(where=targets != PADDING)


def count_tokens(batch):
    return (batch[:, 1:] != PADDING).sum()


def train_step(config, tx, params, state, batch, is_last):
    step = optx.make_step(functools.partial(mean_loss, config), tx)
    params, state, loss = step(params, state, batch, weight=count_tokens(batch), flush=is_last)
    return params, state, {"loss": loss, **optx.metrics(state)}


def ordinary_step(config, tx, params, state, batch, is_last):
    """The same step with the whole gradient in memory. It is only compiled, to compare the two."""
    loss, grads = jax.value_and_grad(mean_loss, 1)(config, params, batch)
    params, state = tx.step(grads, params, state, weight=count_tokens(batch), flush=is_last)
    return params, state, {"loss": loss, **optx.metrics(state)}


def held_out_loss(config, params, passages):
    losses = [mean_loss(config, params, row[None]) for row in passages]
    return float(np.average(losses, weights=[count_tokens(row[None]) for row in passages]))


@functools.partial(jax.jit, static_argnums=0)
def next_token(config, params, tokens, position):
    scores = gpt2.logits(config, params, tokens[None], position - 1)[0]
    best, candidates = jax.lax.top_k(scores, min(40, scores.size))
    return candidates[jax.random.categorical(jax.random.key(position), best / 0.7)]


def continue_text(config, params, tokenizer, prompt, length):
    tokens = np.zeros(length, np.int32)
    tokens[: len(prompt)] = prompt
    for position in range(len(prompt), length):
        tokens[position] = next_token(config, params, tokens, position)
    return tokenizer.decode(tokens.tolist())


def describe_memory(params, state, step, ordinary):
    """What is held between steps, and the most that each compiled step holds on one device."""
    arrays, count = jax.tree.leaves((params, state)), sum(p.size for p in jax.tree.leaves(params))
    on_host = sum(x.nbytes for x in arrays if x.sharding.memory_kind == "pinned_host")

    def peak(compiled):
        memory = compiled.memory_analysis()
        new = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return (memory.argument_size_in_bytes + new + memory.temp_size_in_bytes) / count

    return (
        f"{sum(x.nbytes for x in arrays) / count:.2f} bytes per parameter between steps, "
        f"{on_host / count:.2f} of them in host memory\n"
        f"{peak(step):.2f} at the peak of a step, against {peak(ordinary):.2f} without make_step"
    )


def save_plot(log, path):
    _, axes = plt.subplots(1, 3, figsize=(16, 11), sharey=True, layout="constrained")
    for ax, norm in zip(axes, ["grad_norm", "update_norm", "param_norm"]):
        optx.plot.history(log, f"record_norms/*/{norm}", ax=ax)
    plt.savefig(path)
    plt.close()


def main(argv=None):
    args = parse(argv)
    output, text = pathlib.Path(args.output).absolute(), read_text(args.text)
    config, params, tokenizer = gpt2.load(args.model, jnp.bfloat16)
    length = min(args.length, config.n_positions)
    passages = make_passages(text, tokenizer, length)
    held_out, training = np.split(passages, [min(HELD_OUT, math.ceil(len(passages) / 10))])

    # Every device holds the whole model, and its share of each batch and of the state.
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    replicated, by_row = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    tx = make_optimizer(args, config.n_layer, params["h"])
    shardings = optx.state_shardings(tx, params, replicated, split="data")
    params = jax.device_put(params, replicated)
    state = jax.jit(tx.init, out_shardings=shardings)(params)
    rows, log = args.batch_size * mesh.size, []

    def compiled(function):
        batch = jax.ShapeDtypeStruct((rows, length + 1), jnp.int32, sharding=by_row)
        jitted = jax.jit(
            functools.partial(function, config, tx),
            donate_argnums=(0, 1),
            out_shardings=(replicated, shardings, replicated),
        )
        return jitted.lower(params, state, batch, False).compile()

    step = compiled(train_step)
    print(describe_memory(params, state, step, compiled(ordinary_step)))
    print(f"held-out loss before: {held_out_loss(config, params, held_out):.4f}")

    settings = {name: vars(args)[name] for name in SETTINGS}
    settings |= {
        "layers": "stacked",
        "rows": rows,
        "text": hashlib.sha256(passages.tobytes()).hexdigest(),
    }
    options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(output / "checkpoints", options=options) as checkpoints:
        if done := checkpoints.latest_step() or 0:
            run = checkpoints.restore(done, args=ocp.args.Composite(run=ocp.args.JsonRestore())).run
            if run["settings"] != settings:
                raise SystemExit(
                    f"{output} holds a run with other settings. Delete it, or change --output."
                )
            arrays = ocp.args.Composite(arrays=ocp.args.StandardRestore([params, state]))
            (params, state), log = checkpoints.restore(done, args=arrays).arrays, run["log"]
            print(f"resuming after micro-batch {done}")

        bar = tqdm(range(done + 1, args.batches + 1), "training", args.batches, initial=done)
        for done in bar:
            batch = training.take(range((done - 1) * rows, done * rows), axis=0, mode="wrap")
            is_last = done == args.batches
            params, state, metrics = step(params, state, jax.device_put(batch, by_row), is_last)
            bar.set_postfix(loss=float(metrics["loss"]), refresh=False)
            if done % args.accumulate == 0 or is_last:
                log.append({key: float(value) for key, value in metrics.items()})
            if done % args.save_every == 0 or is_last:
                arrays = ocp.args.StandardSave([params, state])
                run = ocp.args.JsonSave({"settings": settings, "log": log})
                checkpoints.save(done, args=ocp.args.Composite(arrays=arrays, run=run))

    print(f"held-out loss after: {held_out_loss(config, params, held_out):.4f}")
    prompt = list(itertools.takewhile(lambda token: token != PADDING, held_out[0, :8]))[:length]
    print(f"sample:\n{continue_text(config, params, tokenizer, prompt, min(length, 48))}")
    save_plot(log, output / "norms.png")
    print(f"saved {output / 'norms.png'}")
    return params


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. Run the same command to resume.") from None
