"""Times a training step of the best optimizers that `benchmarks.race` found.

The race counts steps. This reads its `race.json`, and compares the optimizers in seconds.
"""

import argparse
import functools
import json
import time

import jax
import numpy as np
import optax

from benchmarks.shared import transformer
from benchmarks.shared.entrants import BASELINE, ENTRANTS, RESULTS, adamw, clipped

OPTAX = "Optax AdamW"  # timed only: its losses are those of the baseline, up to rounding
ROUNDS, LENGTH = 20, 10  # a round is long enough to hold one sync, or one change of basis


def through_update(tx, grads, params, state):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def seconds_per_step(field, corpus):
    """Each round's time for each optimizer. They take turns, so that a busy machine slows all."""

    def compiled(step):
        def train_step(params, state, batch):
            return step(jax.grad(transformer.loss)(params, batch), params, state)

        return jax.jit(train_step, donate_argnums=(0, 1))

    train_steps, carries = {}, {}
    for name, tx in field.items():
        params = transformer.init_params(0, corpus.vocabulary)
        step = functools.partial(through_update, tx) if name == OPTAX else tx.step
        train_steps[name], carries[name] = compiled(step), (params, tx.init(params))
    batches, samples = transformer.batches(corpus, 0, LENGTH), {name: [] for name in field}
    for _ in range(ROUNDS + 1):
        for name, train_step in train_steps.items():
            began = time.perf_counter()
            for batch in batches:
                carries[name] = train_step(*carries[name], batch)
            jax.block_until_ready(carries[name])
            samples[name].append((time.perf_counter() - began) / LENGTH)
    return {name: np.array(times[1:]) for name, times in samples.items()}  # round 0 compiles


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    race = json.loads(RESULTS.read_text())
    settings = {name: entrant["settings"] for name, entrant in race["entrants"].items()}
    finalists = {text: result["finalists"] for text, result in race["texts"].items()}
    field = {OPTAX: clipped(adamw(settings[BASELINE], race["steps"], optax), optax)} | {
        name: clipped(ENTRANTS[name].make(settings[name], race["steps"]))
        for name in (BASELINE, *next(iter(finalists.values())))
    }
    times = seconds_per_step(field, transformer.load_corpus())
    base = min(times[BASELINE], times[OPTAX], key=np.median)

    columns = [f"{text}, {unit}" for text in finalists for unit in ("steps", "seconds")]
    print("| Optimizer | ms a step | Against the faster AdamW |", " | ".join(columns), "|")
    print("|---" * (3 + len(columns)) + "|")
    for name, samples in times.items():
        ratio = np.median(samples / base)
        cells = [name, f"{1e3 * np.median(samples):.1f}", f"{ratio:.2f}"]
        for results in finalists.values():
            share = results[name]["share"] if name in results else 1.0
            cells += ["not reached" if share is None else f"{share * x:.0%}" for x in (1, ratio)]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
