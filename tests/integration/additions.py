"""Lists what is saved in `release_0_1_additions/`. Commit 143edb7 wrote it with `save`.

No file there may change. They repeat what `release.py` lists, since a pickle names the module and
the fields of its class, and both had changed by then.
"""

import functools
import pathlib

import jax

import optx
from tests import catalog
from tests.helpers import gradients, train
from tests.integration import release

FOLDER = pathlib.Path(__file__).parent / "release_0_1_additions"

ENTRIES = [
    "adabelief",
    "adadelta",
    "adamax",
    "ademamix",
    "averages-bfloat16",
    "clip_by_block_rms",
    "factor-by-leaf",
    "freeze",
    "inject_hyperparams",
    "lookahead-momentum",
    "masked",
    "muon-options",
    "nadam",
    "nadamw",
    "offload",
    "prodigy",
    "project",
    "record_norms",
    "scale_by_schedule",
    "scheduled-window",
    "skip_spikes",
    "zero_nans",
]


def start_empty(params):
    return optx.EmptyState()


def negate(grads, state, params=None):
    return jax.tree.map(lambda g: -g, grads), state


def clipped_sgd(learning_rate, max_norm):
    return optx.chain(optx.clip_by_global_norm(max_norm), optx.sgd(learning_rate, 0.9))


# New options and names that no entry of the catalogue has.
OPTIONS = {
    "cautious-adamw": lambda: optx.adamw(0.1, weight_decay=0.1, cautious_decay=True),
    "cautious-lion": lambda: optx.lion(0.1, weight_decay=0.1, cautious_decay=True),
    "cautious-soap": lambda: optx.soap(0.1, weight_decay=0.1, cautious_decay=True),
    "empty-state": lambda: optx.GradientTransformationExtraArgs(start_empty, negate),
    "grouped-norms": lambda: optx.record_norms(optx.sgd(0.1), optx.by_path({"b": None}, "all")),
    "injected-function": lambda: optx.inject_hyperparams(clipped_sgd, "max_norm", "float32")(
        0.1, 1.0
    ),
    "multi_transform": lambda: optx.multi_transform(
        {"a": optx.sgd(0.1), "b": optx.adam(0.1)}, {"w": "a", "b": "b"}
    ),
    "muon-dtype": lambda: optx.muon(0.1, ns_dtype="float32"),
    "named_chain": lambda: optx.named_chain(("clip", optx.clip(1.0)), ("rule", optx.adam(0.1))),
    "plateau-max": lambda: optx.reduce_on_plateau(0.5, patience=1, mode="max"),
    "weighted-window": lambda: optx.accumulate(optx.sgd(0.1, 0.9), 2, weighted=True),
}
TRANSFORMATIONS = release.TRANSFORMATIONS | OPTIONS
TRANSFORMATIONS |= {
    name: functools.partial((catalog.ALL | release.RETIRED)[name], 0.1) for name in ENTRIES
}

SCHEDULES = release.SCHEDULES | {
    "interpolated": lambda: optx.piecewise_interpolate_schedule("cosine", 1.0, {3: 0.5, 7: 0.1}),
    "linear-onecycle": lambda: optx.linear_onecycle_schedule(10, 1.0),
    "power": lambda: optx.power_decay(0.1),
    "warmup-constant": lambda: optx.warmup_constant_schedule(0.0, 1.0, 4),
    "warmup-exponential": lambda: optx.warmup_exponential_decay_schedule(0.0, 1.0, 2, 3, 0.5),
}

# These need a mesh to step, so they have no saved state.
ON_A_MESH = {
    "lookahead": lambda: optx.lookahead(optx.sgd(0.1), 2, axis_name="data"),
    "skip_spikes": lambda: optx.skip_spikes(optx.sgd(0.1), axis_name="data"),
}

HOOKS = ["sum_over_leaves", "matrices_for_apply", "map_matrix", "matrix_dtype"]
HOOKS += ["matrices_for_refresh", "refresh_slots", "check_leaves", "describe_leaf"]
METHODS = release.METHODS | {f"Rule.{name}": getattr(optx.Rule, name) for name in HOOKS}

# Only the names of these are promised: they stand for types, and are neither called nor pickled.
TYPE_ALIASES = {"OptState", "Params", "ScalarOrSchedule", "Schedule", "Updates"}


def go_on(tx, state):
    """What two more steps from a saved state give."""
    params, state = train(tx, release.first_params(), gradients(5)[3:], release.step, state)
    weights = optx.eval_params(state, params)
    return jax.device_get({"params": params, "weights": weights, "metrics": optx.metrics(state)})


def save():
    FOLDER.mkdir()
    public = {k: x for k, x in release.public_objects().items() if k not in TYPE_ALIASES}
    others = {f"public/{name}": item for name, item in public.items()} | release.results()
    others["names"] = sorted(release.public_objects())
    others |= {f"on-a-mesh/{name}": make() for name, make in ON_A_MESH.items()}
    for name, make in OPTIONS.items():
        others[f"later/{name}"] = go_on(make(), release.trained_state(make()))
    release.save_pickles(FOLDER, TRANSFORMATIONS, SCHEDULES, others)
    release.save_signatures(FOLDER, release.signatures(public | METHODS, METHODS))
