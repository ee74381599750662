"""Optax's names keep Optax's signatures and results."""

import inspect

import numpy as np
import optax
import optax.contrib
import pytest

import optx
from tests.helpers import ALIASES, assert_close, gradients, random_tree
from tests.rules.with_optax import MASK, RATE, SHAPES, run, twin

CONV = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
ROUTES = {"w": optax.contrib.MuonDimensionNumbers(), "wide": None, "b": None, "conv": CONV}
# Those whose result for one element depends on other elements.
SHAPED = {"lamb", "lars", "adafactor", "muon", "adaptive_grad_clip", "clip_by_global_norm"}

CASES = [
    ("sgd", (RATE,), {}),
    ("sgd", (RATE, 0.9, True), {}),
    ("adam", (RATE,), {}),
    ("adam", (0.1, 0.8, 0.9, 1e-3, 1e-4), {"nesterov": True}),
    ("adamw", (RATE,), {}),
    ("adamw", (0.1,), {"weight_decay": RATE, "mask": MASK}),
    ("rmsprop", (RATE,), {}),
    ("rmsprop", (RATE, 0.8, 1e-2, 0.5, False), {"momentum": 0.9, "nesterov": True}),
    ("rmsprop", (RATE,), {"centered": True, "initial_scale": 0.3}),
    ("rmsprop", (RATE,), {"centered": True, "bias_correction": True, "eps": 0.1}),
    ("rmsprop", (RATE,), {"bias_correction": True}),
    ("adagrad", (RATE,), {}),
    ("adagrad", (RATE, 0.0, 1e-2), {}),
    ("radam", (RATE,), {}),
    ("radam", (RATE, 0.8, 0.9, 1e-3, 1e-4, 6.0), {"nesterov": True}),
    ("lamb", (RATE,), {}),
    ("lamb", (RATE,), {"weight_decay": 0.1, "mask": MASK, "eps_root": 1e-3}),
    ("lars", (RATE,), {}),
    ("lars", (RATE, 0.1, MASK, 0.5, 1e-2, MASK, 0.8, True), {}),
    ("lion", (RATE,), {}),
    ("lion", (RATE, 0.9, 0.0), {}),
    ("lion", (RATE, 0.5, 0.8), {"weight_decay": 0.1, "mask": MASK}),
    *[(name, (None,), {}) for name in ("sgd", "adam", "rmsprop", "adagrad", "radam", "lion")],
    *[(name, (None,), {}) for name in ("lamb", "lars")],
    ("adafactor", (), {}),
    (
        "adafactor",
        (RATE, 3),
        {"momentum": 0.9, "weight_decay_rate": 0.01, "weight_decay_mask": MASK},
    ),
    ("adafactor", (RATE, 2, 0.6, -3, False, None), {}),
    ("adafactor", (RATE, 2), {"factored": False, "clipping_threshold": 0.5}),
    ("muon", (RATE,), {}),
    ("muon", (RATE, "dion"), {"nesterov": False, "adaptive": True, "adam_learning_rate": 0.3}),
    ("muon", (RATE,), {"weight_decay": 0.1, "adam_weight_decay": 0.2, "consistent_rms": 0.2}),
    ("muon", (RATE,), {"muon_weight_dimension_numbers": ROUTES, "ns_steps": 3}),
    *[("muon", (RATE,), {"preconditioning": kind}) for kind in ("spectral", "aol", "schatten")],
    ("schedule_free_adamw", (), {}),
    ("schedule_free_adamw", (0.1, 4, 0.8, 0.9, 1e-3, 0.1, 1.0), {}),
    ("adaptive_grad_clip", (0.5,), {}),
    ("adaptive_grad_clip", (0.5, 2.0, -1), {}),
    ("clip", (0.5,), {}),
    ("clip_by_global_norm", (9.5,), {}),
    ("scale", (-0.3,), {}),
    ("identity", (), {}),
    ("set_to_zero", (), {}),
    ("add_decayed_weights", (0.1, MASK), {}),
    ("trace", (0.9, True), {}),
    ("scale_by_adam", (), {}),
    ("scale_by_learning_rate", (), {}),
    ("scale_by_learning_rate", (RATE,), {"flip_sign": False}),
    ("reduce_on_plateau", (0.5, 2), {}),
    ("reduce_on_plateau", (0.5, 1, 0.1, 0.1, 2, 2, 0.3), {}),
]


@pytest.mark.quick("*[!1-9]")  # the first case of each name
@pytest.mark.parametrize(("name", "args", "keywords"), CASES, ids=[case[0] for case in CASES])
def test_same_result(name, args, keywords, x64):
    shapes = SHAPES
    if name not in SHAPED and not any(x is MASK for x in (*args, *keywords.values())):
        shapes = {"w": SHAPES["w"]}
    params, grads = random_tree(0, np.float64, shapes), gradients(16, np.float64, shapes)
    ours = run(getattr(optx, name)(*args, **keywords), params, grads)
    theirs = run(twin(name)(*args, **keywords), params, grads)
    assert_close(ours[0], theirs[0], 2e-6, 2e-6)  # Optax works out some scalars in float32
    if name == "schedule_free_adamw":
        average = optax.contrib.schedule_free_eval_params(*theirs[::-1])
        assert_close(optx.eval_params(*ours[::-1]), average, 2e-6, 2e-6)


SHARED_NAMES = [
    name
    for name in optx.__all__
    if (hasattr(optax, name) or hasattr(optax.contrib, name))
    and name not in ("ema", "lookahead", "chain", "GradientTransformation", *ALIASES)
]


@pytest.mark.parametrize("name", SHARED_NAMES)
def test_same_signature(name):
    ours = inspect.signature(getattr(optx, name)).parameters
    for position, theirs in enumerate(inspect.signature(twin(name)).parameters.values()):
        if theirs.name == "linesearch":  # `lbfgs` has one search, as the table of differences says
            continue
        if theirs.kind == theirs.POSITIONAL_OR_KEYWORD:
            assert list(ours)[position] == theirs.name
            assert ours[theirs.name].kind == theirs.kind
        if theirs.name != "dtype_momentum":  # float32 there; here, float32 or wider
            assert ours[theirs.name].default == theirs.default


@pytest.mark.quick("adam", "lamb")
@pytest.mark.parametrize("name", ["sgd", "adam", "rmsprop", "adagrad", "radam", "lamb", "lars"])
def test_inside_lookahead(name, x64):
    params, grads = random_tree(0, np.float64), gradients(11, np.float64)
    ours, state = run(optx.lookahead(getattr(optx, name)(0.1), 3, 0.4), params, grads)
    theirs = optax.lookahead(twin(name)(0.1), 3, 0.4)
    pair, _ = run(theirs, optax.LookaheadParams.init_synced(params), grads)
    assert_close((ours, optx.eval_params(state, ours)), pair)


def test_muon_routes_by_path():
    shapes = {"conv": (2, 2, 3, 4), "layers": (3, 4, 5), "embed": (6, 4)}
    numbers = {"conv": CONV, "layers": optax.contrib.MuonDimensionNumbers(1, 2), "embed": None}
    routes = optx.by_path({"conv": "muon", "layers": "stacked"}, default="adamw")
    problem = (random_tree(shapes=shapes), gradients(3, shapes=shapes))
    ours = run(optx.muon(0.1, muon_weight_dimension_numbers=routes), *problem)
    theirs = run(optax.contrib.muon(0.1, muon_weight_dimension_numbers=numbers), *problem)
    assert_close(ours[0], theirs[0], 1e-4, 1e-4)
    with pytest.raises(ValueError, match=r"'b'.*no matrix of shape \(4,\)"):
        optx.muon(0.1, muon_weight_dimension_numbers="muon").init(random_tree())
