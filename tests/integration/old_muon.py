"""Runs of `muon` whose routes have changed since 0.2, so that tests can rebuild and resume them.

Commit 576d821 wrote `muon_0_2/` with `save`, and nothing in it may change.
"""

import pathlib
import pickle

import flax.serialization
import jax

import optx
from tests.helpers import gradients, random_tree, train

FOLDER = pathlib.Path(__file__).parent / "muon_0_2"

# As Flax's `Embed`, `MultiHeadDotProductAttention` with no biases, and `Dense` store them.
ATTENTION = {name: {"kernel": (6, 2, 3)} for name in ("query", "key", "value")}
SHAPES = {
    "embed": {"embedding": (7, 6)},
    "attention": ATTENTION | {"out": {"kernel": (2, 3, 6)}},
    "dense": {"kernel": (6, 4), "bias": (4,)},
}


def by_name(route):
    return optx.by_path({"attention/*": route}, default="adamw")


RUNS = {
    "default": lambda: optx.muon(0.02),
    "neurons": lambda: optx.muon(
        0.02, muon_weight_dimension_numbers=by_name("muon"), normalize_neurons=True
    ),
}


def later_gradients():
    return gradients(4, shapes=SHAPES)[2:]


def save():
    for name, make in RUNS.items():
        tx = make()
        params, state = train(tx, random_tree(shapes=SHAPES), gradients(2, shapes=SHAPES))
        later, _ = train(tx, params, later_gradients(), state=state)
        run = jax.device_get({"params": params, "state": state, "later": later})
        with open(FOLDER / f"{name}.msgpack", "xb") as file:  # never over a saved one
            file.write(flax.serialization.to_bytes(run))
        with open(FOLDER / f"{name}.pickle", "xb") as file:
            pickle.dump((tx, run["state"]), file)
