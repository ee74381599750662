"""Leaves that join late or miss steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.helpers import VIEWS, assert_close, repeat

views = pytest.mark.parametrize("view", VIEWS)
ZEROS = {"a": jnp.zeros(2), "b": jnp.zeros(2)}
ONES = {"a": jnp.ones(2), "b": jnp.ones(2)}


@views
def test_a_leaf_with_no_gradient_at_a_sync_still_syncs(view):
    tx, step = optx.lookahead(optx.sgd(0.1), 6), jax.jit(view, static_argnums=0)
    params, state = ZEROS, tx.init(ZEROS)
    for index in range(24):
        params, state = step(tx, ONES | {"b": None} if index % 2 else ONES, params, state)
    # Four syncs, each half of the way along six steps of 0.1, or along three.
    expected = {"a": np.full(2, -1.2), "b": np.full(2, -0.6)}
    assert_close((params, optx.eval_params(state, params)), (expected, expected))


@views
def test_a_late_leaf_in_a_group_of_its_own_takes_adams_ordinary_steps(view):
    tx = optx.partition({"a": optx.adam(1.0), "b": optx.adam(1.0)}, {"a": "a", "b": "b"})
    params, state = repeat(tx, ZEROS, ONES | {"b": None}, 5000, view)
    step = jax.jit(view, static_argnums=0)
    for count in range(1, 31):
        params, state = step(tx, ONES, params, state)
        assert_close(params["b"], np.full(2, -count), 1e-4)


@pytest.mark.parametrize("params", [ZEROS, None], ids=["with-params", "without"])
def test_a_leaf_relabelled_after_init_is_refused(params):
    groups = {"fit": optx.adam(0.1), "fixed": optx.set_to_zero()}
    state = optx.partition(groups, {"a": "fit", "b": "fixed"}).init(ZEROS)
    with pytest.raises(ValueError, match=r"(?s)'b'.*carry_over"):
        optx.partition(groups, {"a": "fit", "b": "fit"}).update(ONES, state, params)
