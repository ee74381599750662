"""A leaf that joins late or misses steps gets steps of an ordinary size, or the user is told."""

import jax
import numpy as np
import pytest

import optx
from tests.contract.shared import guarded, largest_move, steps
from tests.helpers import compiled_step, contains, mixed

GRADS = jax.tree.map(lambda x: x / 16, mixed(1))
# From zero, where bfloat16 shows small steps.
START = mixed() | {"b": mixed()["b"] / 64}


def without_b(state):
    """The state as it would be for a model that has no "b"."""

    def has_b(node):
        return isinstance(node, dict) and "b" in node

    return jax.tree.map(lambda x: {"w": x["w"]} if has_b(x) else x, state, is_leaf=has_b)


def has_an_old_second_moment(tx):
    if contains(tx, optx.lookahead, reset_state=True):  # step 500 is a sync, which resets them
        return False
    tx = tx.inner if isinstance(tx, optx.offload) else tx  # which an old JAX cannot initialise
    paths = jax.tree.leaves_with_path(jax.eval_shape(tx.init, START))
    keys = [{getattr(key, "key", None) for key in path} for path, _ in paths]
    return any("b" in x and x & {"nu", "nu_row"} for x in keys)


def after_500_steps(tx):
    state = tx.init(START)
    for _ in range(500):
        state = compiled_step(tx, GRADS, START, state)[1]
    return state


def largest_step_of_b(tx, state):
    return largest_move(steps(tx, [GRADS] * 20, START, state)[0]["b"])


@pytest.mark.catalog(where=lambda tx: not has_an_old_second_moment(tx))
def test_a_leaf_that_carry_over_adds_steps_as_at_the_start(tx, tags):
    tx = guarded(tx, tags)
    fresh, aged = tx.init(START), after_500_steps(tx)
    if tags.ema:
        with pytest.raises(ValueError, match="its own ema"):
            optx.carry_over(without_b(aged), fresh)
    state, _ = optx.carry_over(without_b(aged), fresh, strict=not tags.ema)
    late, new, old = (largest_step_of_b(tx, s) for s in (state, fresh, aged))
    assert late <= 1.5 * max(new, old)


@pytest.mark.catalog(where=has_an_old_second_moment)
def test_a_leaf_that_would_miss_its_bias_correction_is_an_error_whose_advice_works(tx, tags):
    whole = guarded(tx, tags)
    aged = after_500_steps(whole)
    with pytest.raises(ValueError, match=r"'b' are 0 steps old.*partition group of their own"):
        optx.carry_over(without_b(aged), whole.init(START))

    grouped = guarded(optx.partition({"old": tx, "late": tx}, {"w": "old", "b": "late"}), tags)
    fresh = grouped.init(START)
    state, report = optx.carry_over(without_b(aged), fresh)
    assert not [path for path in report.fresh if path.endswith("/w")]
    late, new = (largest_step_of_b(grouped, s) for s in (state, fresh))
    assert late <= 1.5 * max(new, largest_step_of_b(whole, aged))


def test_a_leaf_that_misses_steps_takes_ordinary_ones_in_between(tx, tags):
    tx, missing = guarded(tx, tags), GRADS | {"b": None}
    always, _ = steps(tx, [GRADS] * 24, START)
    for pattern in ([GRADS, missing], [missing, GRADS], [missing, missing, GRADS]):
        path, (params, state) = steps(tx, (pattern * 12)[:24], START)
        assert largest_move(path["b"]) <= 2 * largest_move(always["b"])
        if largest_move(always["b"]):
            assert (params["b"] != START["b"]).any(), "it never trains"
            assert (np.asarray(optx.eval_params(state, params)["b"]) != START["b"]).any()
