"""Finds how many steps each optimizer needs to reach the loss of a tuned AdamW.

Every run has a complete schedule of its own, and only final losses are compared. Settings are
chosen on the first text, with one seed and one held-out split. Results come from the other split
and three other seeds. On the second text only the baseline is tuned again.

This counts steps, and writes them to `race.json`. `benchmarks.pace` turns them into seconds.
"""

import functools
import json
import math
import pathlib
from typing import NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np

import optx
from benchmarks.shared import transformer
from benchmarks.shared.entrants import BASELINE, ENTRANTS, LADDERS, RESULTS, clipped
from benchmarks.shared.journal import Journal

TUNING_SEED, SEEDS = 0, (1, 2, 3)
TUNING_TENTHS = 6  # the others are tuned on runs of this many tenths of the baseline's steps
SHORTEST_TENTHS = 2
# The baseline's runs on the second text, and the settings that they try first.
RETUNING_RUNS, RETUNED = 7, ("rate", "decay", "b2")

gradient = jax.jit(jax.grad(transformer.loss))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(5, 6))
def optimizer_step(make, switches, numbers, steps, grads, params, state):
    """Numeric settings are traced, so runs that differ only in them share one compiled step."""
    return clipped(make(dict(switches) | numbers, steps)).step(grads, params, state)


def train(make, settings, corpus, steps, seed):
    """The final loss on each held-out split."""
    switches = tuple(sorted((k, v) for k, v in settings.items() if isinstance(v, bool)))
    numbers = jax.device_put({k: v for k, v in settings.items() if not isinstance(v, bool)})
    params = transformer.init_params(seed, corpus.vocabulary)
    state = clipped(make(settings, steps)).init(params)
    for batch in transformer.batches(corpus, seed, steps):
        grads = gradient(params, batch)
        params, state = optimizer_step(make, switches, numbers, steps, grads, params, state)
    weights = optx.eval_params(state, params)
    return {
        split: float(transformer.held_out_loss(weights, getattr(corpus, split)))
        for split in ("tune", "test")
    }


class Tuned(NamedTuple):
    settings: dict
    loss: float
    runs: int


class Track:
    """One text, and the runs made on it."""

    def __init__(self, text, steps):
        self.corpus, self.steps = transformer.split(text), steps
        self._journal = Journal("race", self.corpus, steps)

    def loss(self, name, settings, tenths, seed, split):
        steps = self.steps * tenths // 10
        key = f"{name}, {steps} steps, seed {seed}, {describe(settings)}"
        run = (ENTRANTS[name].make, settings, self.corpus, steps, seed)
        loss = self._journal.run(key, train, *run)[split]
        return loss if math.isfinite(loss) else math.inf

    def tune(self, name, start, runs):
        return search(
            lambda s: self.loss(name, s, tuning_tenths(name), TUNING_SEED, "tune"), start, runs
        )

    def finals(self, name, settings, tenths):
        return np.array([self.loss(name, settings, tenths, seed, "test") for seed in SEEDS])

    def bracket(self, name, settings, target):
        """Final losses by length, at enough lengths to have one on each side of the target."""
        tenths, losses = TUNING_TENTHS, {}
        while tenths not in losses and SHORTEST_TENTHS <= tenths <= 10:
            losses[tenths] = self.finals(name, settings, tenths)
            tenths += -1 if losses[tenths].mean() <= target else 1
        return dict(sorted(losses.items()))


def tuning_tenths(name):
    return 10 if BASELINE in (name, ENTRANTS[name].parent) else TUNING_TENTHS


def describe(settings):
    return ", ".join(f"{name}={value}" for name, value in sorted(settings.items()))


def search(loss, start, runs):
    """Coordinate descent: each setting in turn moves along `LADDERS` while the loss falls."""
    best, tried = start, {describe(start): loss(start)}
    while True:
        before = best
        for name in start:
            for direction in (1, -1):
                ladder, origin = LADDERS[name], best
                while 0 <= (rung := ladder.index(best[name]) + direction) < len(ladder):
                    candidate = best | {name: ladder[rung]}
                    if describe(candidate) not in tried and len(tried) < runs:
                        tried[describe(candidate)] = loss(candidate)
                    if tried.get(describe(candidate), math.inf) >= tried[describe(best)]:
                        break
                    best = candidate
                if best is not origin:
                    break
        if best is before:
            return Tuned(best, tried[describe(best)], len(tried))


def tenths_needed(losses, target):
    """The run length at which the loss meets the target, by interpolation; else infinity."""
    reached = [tenths for tenths, loss in losses.items() if loss <= target]
    if not reached or (first := min(reached)) - 1 not in losses:
        return min(reached, default=math.inf)
    return first - (target - losses[first]) / (losses[first - 1] - losses[first])


def summarize(targets, losses):
    """One entrant's result on one text: the share of the baseline's steps that it needs."""
    tenths = tenths_needed({k: v.mean() for k, v in losses.items()}, targets.mean())
    return {
        "share": round(tenths / 10, 3) if math.isfinite(tenths) else None,
        "losses": {f"{10 * k}%": v.round(4).tolist() for k, v in losses.items()},
    }


def draw(outcomes, path):
    figure, axes = plt.subplots(1, len(outcomes), figsize=(10, 4), layout="constrained")
    for ax, (text, (targets, results)) in zip(axes, outcomes.items()):
        for name, losses in results.items():
            means = [loss.mean() for loss in losses.values()]
            errors = [loss.std(ddof=1) for loss in losses.values()]
            ax.errorbar([10 * k for k in losses], means, errors, fmt="o-", capsize=3, label=name)
        ax.axhline(targets.mean(), color="black", linestyle="--", label=f"{BASELINE}, at 100%")
        ax.set(title=text, xlabel=f"length of the run, % of {BASELINE}'s")
    axes[0].set_ylabel("final held-out loss (nats per character)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = transformer.argument_parser(__doc__)
    parser.add_argument("--plot", type=pathlib.Path, default="docs/images/race.png")
    parser.add_argument("--finalists", type=int, default=2, help="how many go on to other seeds")
    parser.set_defaults(steps=400)
    args = parser.parse_args()
    second = args.text.read_text(encoding="utf-8") if args.text else transformer.source_code()
    tracks = {
        "Prose": Track(transformer.reference_manual(), args.steps),
        args.text.name if args.text else "Code": Track(second, args.steps),
    }
    first = tracks["Prose"]

    tuned = {}
    for name, entrant in ENTRANTS.items():
        inherited = tuned[entrant.parent].settings if entrant.parent else {}
        start = entrant.start | {k: v for k, v in inherited.items() if k not in entrant.start}
        tuned[name] = first.tune(name, start, entrant.runs)
    rivals = (name for name in ENTRANTS if tuning_tenths(name) == TUNING_TENTHS)
    finalists = sorted(rivals, key=lambda name: tuned[name].loss)[: args.finalists]

    outcomes, texts = {}, {}
    for text, track in tracks.items():
        baseline = tuned[BASELINE].settings
        if track is not first:
            start = {name: baseline[name] for name in RETUNED} | baseline
            baseline = track.tune(BASELINE, start, RETUNING_RUNS).settings
        targets = track.finals(BASELINE, baseline, 10)
        results = {n: track.bracket(n, tuned[n].settings, targets.mean()) for n in finalists}
        outcomes[text] = targets, results
        texts[text] = {
            "baseline": {"settings": baseline, "losses": targets.round(4).tolist()},
            "finalists": {name: summarize(targets, losses) for name, losses in results.items()},
        }
    entrants = {
        name: {"steps": args.steps * tuning_tenths(name) // 10, **result._asdict()}
        for name, result in tuned.items()
    }
    record = {"steps": args.steps, "entrants": entrants, "texts": texts}
    RESULTS.write_text(json.dumps(record, indent=1) + "\n")
    draw(outcomes, args.plot)
    print(f"Wrote {RESULTS} and {args.plot}.")


if __name__ == "__main__":
    main()
