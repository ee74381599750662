"""Times optx, Optax and fused torch.optim, interleaved in one process, and prints Markdown tables.

python -m benchmarks.speed [SECTION ...]
"""

import argparse
import functools
import gc
import math
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import torch
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optx
from benchmarks import calls as every_call
from benchmarks.shared import smooth, transformer, trees
from benchmarks.shared.peers import Torch, entrants
from benchmarks.shared.recipes import Jax, OptaxRecipe, adamw, clipped, recipe, schedule
from optx._check.timing import PASSES, STREAMING_PASSES, sample, streaming

CALLS = 5  # steps in a timed sample, so that it holds one lookahead sync or one accumulated update


def averaged(guarded):
    fused = {"clip": True, "averages": True, "guarded": guarded}
    return entrants(recipe(guarded), functools.partial(OptaxRecipe, guarded), fused)


# For each kind of work: who runs it, and the fewest parameter-sized reads and writes that it needs.
WORK = {
    "AdamW": (entrants(adamw(optx), adamw(optax), {}), PASSES["AdamW"]),
    "clip + AdamW": (
        entrants(clipped(optx), clipped(optax), {"clip": True}),
        PASSES["clip + AdamW"],
    ),
    "recipe": (averaged(guarded=False), PASSES["guarded recipe"]),
    "guarded recipe": (averaged(guarded=True), PASSES["guarded recipe"]),
    "accumulate 5": (
        entrants(optx.accumulate(adamw(optx), 5), optax.MultiSteps(adamw(optax), 5)),
        (2 + 3 * 3 + 8) / 5,
    ),
}


def without(field, *names):
    return {name: make for name, make in field.items() if name not in names}


def runnable(field):
    return field if Torch.is_available() else without(field, "torch")


def check_agreement(field):
    """Every entrant must move a small model alike, on gradients that change in size."""
    shapes = [(8, 8), (8,)]
    start = jax.device_put(trees.random_arrays(shapes, 0))
    start, moves = [1e-3 * p for p in start], {}
    for name, make in runnable(field).items():
        entrant = make(start)
        for step in range(1, 31):
            entrant.load(
                jax.device_put(
                    [g * 3.0 ** (step % 4 - 2) for g in trees.random_arrays(shapes, step)]
                )
            )
            entrant.step()
        moves[name] = [np.asarray(tree[0]) - np.asarray(start[0]) for tree in entrant.weights()]
    for name, move in moves.items():
        for ours, theirs in zip(move, moves["Optax"]):
            error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
            assert error < 5e-3, f"{name} differs from Optax by {error:.1e}"


def ready(make, params, data, **keywords):
    runner = make(params, **keywords)
    runner.load(data)
    runner.compile()
    return runner


def compare(title, field, params, data, passes=None, calls=CALLS, tenth=None, **keywords):
    """Prints one row for each entrant. Ratios are medians over rounds of same-round ratios.

    `tenth` is a problem a tenth the size, which optx steps in the same rounds.
    """
    gc.collect()
    runners = {
        name: ready(make, params, data, **keywords) for name, make in runnable(field).items()
    }
    steps = {name: runner.step for name, runner in runners.items()}
    if passes:
        steps["limit"] = streaming(params)
    if tenth:
        steps["tenth"] = ready(field["optx step"], *tenth).step
    times, busy = sample(steps, calls)
    size = sum(p.nbytes for p in jax.tree.leaves(params))
    for name, runner in runners.items():
        against = {peer: np.median(theirs / times[name]) for peer, theirs in times.items()}
        cells = [
            title,
            name,
            f"{1e3 * np.median(times[name]):.1f}",
            *(f"{against[peer]:.2f}" if peer in times else "" for peer in ("Optax", "torch")),
            f"{passes / STREAMING_PASSES * against['limit']:.0%}" if passes else "",
            "" if runner.scratch is None else f"{runner.scratch / size:.1%}",
            "" if runner.first_call is None else f"{runner.first_call:.1f}",
            f"{np.median(busy[name]):.1f}",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)
    if tenth:
        growth = np.median(times["optx step"] / times["tenth"])
        print(f"\nThat optx step takes {growth:.1f} times as long as at a tenth the size.")
    return STREAMING_PASSES * size / np.median(times["limit"]) if passes else None


def problem(shapes, dtype=jnp.float32, sharding=None):
    return [
        [jax.device_put(x.astype(dtype), sharding) for x in trees.random_arrays(shapes, seed)]
        for seed in (0, 1)
    ]


def core():
    params, grads = problem(trees.gpt())
    bandwidths = []
    for title, (field, passes) in WORK.items():
        check_agreement(field)
        bandwidths.append(compare(title, field, params, grads, passes))
    print(f"\nIn-place streaming moved {np.median(bandwidths) / 1e9:.0f} GB/s.")


def with_fused(field, *others):
    """The entrants of `field` that `others` names, and optx's step under `optx.fused`."""
    tx = optx.fused(field["optx step"].args[0])
    ours = {f"fused {x}": functools.partial(Jax, tx, through=x) for x in ("step", "update")}
    return {name: (ours | field)[name] for name in ("fused step", *others) if name in ours | field}


def fused():
    params, grads = problem(trees.gpt())
    sgd = entrants(*(x.sgd(schedule(x), 0.9) for x in (optx, optax)), {"momentum": 0.9})
    works = {"SGD with momentum": (sgd, 5)} | without(WORK, "recipe")
    for title, (field, passes) in works.items():
        field = with_fused(field, "optx step", "Optax", "torch")
        check_agreement(field)
        compare(title, field, params, grads, passes)


def fused_elsewhere():
    """Times `fused` on the kinds of work where it has less to gain."""
    field = with_fused(WORK["clip + AdamW"][0], "optx step", "Optax")
    updates = without(with_fused(WORK["clip + AdamW"][0], "fused update", "Optax"), "fused step")
    compare("clip + AdamW, through update", updates, *problem(trees.gpt()))
    compare("clip + AdamW, not donated", field, *problem(trees.gpt()), donate=False)
    compare("clip + AdamW, 1,000 leaves", field, *problem(trees.small_leaves(1000)))
    scanned = {
        name: functools.partial(Scanned, x.args[0], **x.keywords) for name, x in field.items()
    }
    compare(
        "clip + AdamW, 1,000 steps of an MLP", scanned, *problem([(64, 64), (64,)] * 6), calls=1
    )
    params = transformer.init_params(0, 16_384, width=384, layers=12, context=1024)
    batch = jnp.asarray(np.random.default_rng(0).integers(16_384, size=(1, 129)))
    gradient = jax.grad(transformer.loss)
    compare(
        "clip + AdamW, whole step, 128 tokens", field, params, batch, calls=1, gradient=gradient
    )


class Scanned(Jax):
    """A thousand steps in one `lax.scan`."""

    def advance(self, grads, *carry):
        step = functools.partial(Jax.advance, self, grads)
        return jax.lax.scan(lambda carry, _: (step(*carry), None), carry, length=1000)[0]


def family():
    params, grads = problem(trees.gpt())
    names = "sgd adam rmsprop adagrad radam lamb lars lion adafactor muon schedule_free_adamw"
    for name in [*names.split(), "adaptive_grad_clip", "reduce_on_plateau"]:

        def build(library, name=name):
            make = getattr(library, name, None) or getattr(optax.contrib, name)
            if name == "reduce_on_plateau":
                tx = library.chain(library.adam(schedule(library)), make())
                return library.GradientTransformation(
                    tx.init, functools.partial(tx.update, value=1.0)
                )
            if name == "adaptive_grad_clip":
                return library.chain(make(0.01), library.adam(schedule(library)))
            return make(schedule(library), **({"momentum": 0.9} if name == "sgd" else {}))

        field = without(entrants(build(optx), build(optax)), "optx step")
        check_agreement(field)
        compare(name, field, params, grads, calls=1)
    compare(
        "soap",
        {"optx update": functools.partial(Jax, optx.soap(1e-3))},
        *problem(trees.gpt(layers=1)),
        calls=10,
    )


def precision():
    tx = clipped(optx)
    scaled = optx.loss_scale(optx.master_weights(tx))
    for title, dtype, ours in [
        ("bfloat16", jnp.bfloat16, tx),
        ("bfloat16, master_weights", jnp.bfloat16, optx.master_weights(tx)),
        ("bfloat16, kahan", jnp.bfloat16, optx.kahan(tx)),
        ("bfloat16, stochastic_rounding", jnp.bfloat16, optx.stochastic_rounding(tx)),
        ("float16, loss_scale + master_weights", jnp.float16, scaled),
        ("bfloat16 state", jnp.float32, clipped(optx, state_dtype="bfloat16")),
        ("int8 state", jnp.float32, clipped(optx, state_dtype="int8")),
    ]:
        # Optax has none of these remedies. Its row is the plain chain on the same parameters,
        # with an eps that it accepts for float16.
        theirs = clipped(optax, eps=1e-4)
        compare(title, entrants(ours, theirs), *problem(trees.gpt(), dtype), calls=2)


def shapes():
    guarded, passes = WORK["guarded recipe"]
    compare("ResNet-50, guarded recipe", guarded, *problem(trees.resnet50()), passes)
    pair = without(guarded, "optx update", "torch")  # so that the large model fits in 24 GiB
    tenth = problem(trees.gpt())
    compare("GPT x 10, guarded recipe", pair, *problem(trees.gpt_times_ten()), tenth=tenth)


def leaves():
    plain, guarded = (without(WORK[w][0], "optx update") for w in ("AdamW", "guarded recipe"))
    thousand = problem(trees.small_leaves(1000))
    compare("1,000 leaves, AdamW", plain, *thousand)
    compare("1,000 leaves, guarded recipe", guarded, *thousand)


def many_leaves():
    """Each library takes minutes to compile this."""
    plain, thousand = without(WORK["AdamW"][0], "optx update"), problem(trees.small_leaves(1000))
    compare("10,000 leaves, AdamW", plain, *problem(trees.small_leaves(10_000)), tenth=thousand)


def devices():
    count = math.gcd(jax.device_count(), 4)
    split = NamedSharding(
        jax.make_mesh((count,), ("data",), (AxisType.Auto,)), PartitionSpec("data")
    )
    field = without(WORK["guarded recipe"][0], "torch")
    compare(f"{count} devices, guarded recipe", field, *problem(trees.gpt(), sharding=split))


def training():
    params = transformer.init_params(0, 16_384, width=384, layers=12, context=1024)
    for work, rows in (("AdamW", 1), ("guarded recipe", 1), ("guarded recipe", 8)):
        batch = jnp.asarray(np.random.default_rng(0).integers(16_384, size=(rows, 129)))
        title, field = f"whole step, {128 * rows:,} tokens, {work}", without(WORK[work][0], "torch")
        compare(title, field, params, batch, calls=1, gradient=jax.grad(transformer.loss))


SECTIONS = {
    f.__name__: f
    for f in (
        core,
        fused,
        fused_elsewhere,
        family,
        precision,
        shapes,
        leaves,
        many_leaves,
        devices,
        training,
    )
} | {"smooth": smooth.main, "calls": functools.partial(every_call.main, [])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default all")
    names = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()!r}")
    if len(names) > 1:  # a process each, so that one section's memory and devices are its own
        for name in names:
            subprocess.run([sys.executable, "-m", "benchmarks.speed", name], check=True)
        return
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves torch room on a GPU
    if names == ["devices"]:
        jax.config.update("jax_num_cpu_devices", 4)
    print(
        f"\n## {names[0]}: {jax.devices()[0].device_kind}, {os.cpu_count()} cores, "
        f"jax {jax.__version__}, optax {optax.__version__}, torch {torch.__version__}\n"
    )
    if names[0] not in ("smooth", "calls"):
        print(
            "| Work | Library | ms | Speed against Optax | Against torch | Share of limit "
            "| Scratch | First call, s | Cores busy |\n|---|---|---|---|---|---|---|---|---|"
        )
    SECTIONS[names[0]]()


if __name__ == "__main__":
    main()
