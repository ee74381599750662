"""The rules and wrappers that take their names from Optax give its results."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest

import optx
from tests.helpers import assert_close, gradients, random_tree
from tests.rules.with_optax import MASK, RATE, SHAPES, run, twin

CASES = [
    ("nadam", (RATE,), {}),
    ("nadamw", (RATE, 0.8, 0.9), {"weight_decay": 0.1, "mask": MASK}),
    ("adamax", (RATE,), {}),
    ("adamax", (None, 0.8, 0.5, 0.1), {}),
    ("adabelief", (RATE,), {}),
    ("adabelief", (RATE, 0.8, 0.9, 1e-2, 1e-3), {"nesterov": True}),
    ("adadelta", (), {}),
    ("adadelta", (RATE, 0.8, 1e-2, 0.1, MASK), {}),
    ("ademamix", (RATE,), {}),
    ("ademamix", (RATE, 0.8, 0.9, RATE, RATE, 1e-2, 1e-3), {"weight_decay": 0.1, "mask": MASK}),
    ("prodigy", (), {"estim_lr0": 0.01, "estim_lr_coef": 3.0}),
    ("prodigy", (RATE, (0.8, 0.9), 0.7, 1e-2, 0.1, 300.0, 0.1, True), {}),
    ("clip_by_block_rms", (1.0,), {}),
    ("scale_by_schedule", (RATE,), {}),
]


@pytest.mark.quick("*[!1-9]")  # the first case of each name
@pytest.mark.parametrize(("name", "args", "keywords"), CASES, ids=[case[0] for case in CASES])
def test_same_result(name, args, keywords, x64):
    params, grads = random_tree(0, np.float64, SHAPES), gradients(16, np.float64, SHAPES)
    grads = jax.tree.map(lambda g: np.asarray(g) + 0.5, grads)  # a slope, for Prodigy to find
    ours, state = run(getattr(optx, name)(*args, **keywords), params, grads)
    theirs, their_state = run(twin(name)(*args, **keywords), params, grads)
    assert_close(ours, theirs, 2e-6, 2e-6)  # Optax works out some scalars in float32
    if name == "prodigy":  # the estimate has grown, so that it was put to the test
        assert their_state.estim_lr > 1.5 * getattr(optx, name)(*args, **keywords).estim_lr0
        assert_close(state["prodigy"].scalars["estim_lr"], their_state.estim_lr)


def test_zero_nans():
    grads = {"a": jnp.array([1.0, jnp.nan, jnp.inf]), "b": jnp.ones(2)}
    ours, theirs = (
        tx.update(grads, tx.init(grads)) for tx in (optx.zero_nans(), optax.zero_nans())
    )
    assert_close((ours[0], ours[1]["zero_nans"].slots["found_nan"]), theirs)


@pytest.mark.parametrize(
    "name",
    [
        "clip",
        "clip_by_global_norm",
        "clip_by_block_rms",
        "adaptive_grad_clip",
        "scale",
        "add_decayed_weights",
    ],
)
def test_what_is_stateless_in_optax_needs_no_state_unless_it_has_a_schedule(name):
    grads, params, link = random_tree(1), random_tree(), getattr(optx, name)
    updates, state = link(0.5).update(grads, None, params)
    assert state is None
    assert_close(updates, twin(name)(0.5).update(grads, None, params)[0])
    with pytest.raises(ValueError, match="Expected the state"):
        link(RATE).update(grads, None, params)


def test_clip_by_block_rms_where_the_squares_overflow():
    grads = [jnp.array([1e30, 7e30]), jnp.zeros(0)]
    assert_close(
        optx.clip_by_block_rms(1.0).update(grads, None)[0], [np.array([0.2, 1.4]), grads[1]]
    )
