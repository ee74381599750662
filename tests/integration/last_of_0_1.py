"""Lists what is saved in `release_0_1_last/`, so that tests can rebuild it and compare.

Commit 1b78422 wrote the files with `save`, and none may change.
"""

import functools
import pathlib
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

import optx
from tests import catalog
from tests.integration import additions, release

FOLDER = pathlib.Path(__file__).parent / "release_0_1_last"
ROWS_OF_W = np.array([[True], [False], [False], [True]])


class averaged(optx.Rule):
    """A user's rule whose state carries the mark by which `eval_params` finds it."""

    learning_rate: float

    initial_scalars: ClassVar = {"count": 0.0}

    @staticmethod
    def slots(p, h):
        return {"total": 0.0}

    @staticmethod
    def prepare(h):
        h.count += 1

    @staticmethod
    def apply(g, p, slots, h):
        slots.total += p - h.learning_rate * g
        return -h.learning_rate * g

    @staticmethod
    def eval_weights(p, slots, h):
        return slots.total / h.count


def _muon(axes):
    return optx.muon(0.1, muon_weight_dimension_numbers={"w": axes, "b": "adamw"})


OPTIONS = {
    "decay-in-part": lambda: optx.adamw(0.1, weight_decay=0.5, mask={"w": ROWS_OF_W, "b": False}),
    "eval-weights": lambda: averaged(0.1),
    "factor-by-layer": lambda: optx.scale({"w": np.arange(4.0)[:, None] / -8, "b": -0.1}),
    "frozen-in-part": lambda: optx.chain(optx.freeze({"w": ROWS_OF_W, "b": False}), optx.adam(0.1)),
    "matrix-axes": lambda: _muon(optx.MatrixAxes(1, 0)),
    "matrix-blocks": lambda: _muon(optx.MatrixAxes(0, 1, split=(1, 3))),
    "neuron-decay": lambda: optx.muon(0.1, normalize_neurons=True, neuron_decay=0.5),
    "spikes-both": lambda: optx.skip_spikes(optx.sgd(0.1), window=4, watch="both"),
    "spikes-norm": lambda: optx.skip_spikes(optx.sgd(0.1), window=4, watch="norm"),
    "stacked-norms": lambda: optx.record_norms(optx.sgd(0.1), stacked={"w": True, "b": False}),
    "weighted-noise": lambda: optx.accumulate(optx.sgd(0.1), 2, weighted=True, noise_scale=True),
}
TRANSFORMATIONS = additions.TRANSFORMATIONS | OPTIONS
for name in ("bfloat16-sum", "fused", "noise-scale"):
    TRANSFORMATIONS[name] = functools.partial(catalog.ALL[name], 0.1)
SCHEDULES, METHODS = additions.SCHEDULES, additions.METHODS


def save():
    FOLDER.mkdir()
    public = {k: x for k, x in release.public_objects().items() if k not in additions.TYPE_ALIASES}
    others = {f"public/{name}": item for name, item in public.items()} | release.results()
    others["names"] = sorted(release.public_objects())
    others["rows"] = optx.Rows(jnp.array([2, 0]), jnp.ones((2, 4)))
    for name, make in OPTIONS.items():
        others[f"later/{name}"] = additions.go_on(make(), release.trained_state(make()))
    release.save_pickles(FOLDER, TRANSFORMATIONS, SCHEDULES, others)
    release.save_signatures(FOLDER, release.signatures(public | METHODS, METHODS))
