"""Counters and schedules are right at their edges."""

import jax
import numpy as np
import pytest

import optx
from tests.contract.shared import guarded, steps
from tests.helpers import assert_close, mixed, random_tree, through_step

LAST = 2**31 - 1
COMMON_PERIOD = 2**4 * 3**2 * 5 * 7


def aged(state, count):
    def is_count(path):
        return getattr(path[-1], "name", None) in ("steps", "age")

    return jax.tree.map_with_path(lambda p, x: np.int32(count) if is_count(p) else x, state)


@pytest.mark.catalog(skip="narrow_state")  # its noise follows the count
def test_a_run_goes_on_unchanged_when_its_counters_fill(tx, tags):
    """Against the same steps a billion earlier, at the same point of every period."""
    # So does the noise that rounds 16-bit parameters, unless a wrapper does that.
    draw = mixed if tags.remedy else random_tree
    tx, grads = guarded(tx, tags), [draw(seed) for seed in range(1, 13)]
    _, (params, state) = steps(tx, grads, draw())
    full, earlier = (
        steps(tx, grads, params, aged(state, LAST - 3 - back))[0]
        for back in (0, COMMON_PERIOD * 200_000)
    )
    assert_close(full, earlier, 1e-2, 1e-3)


@pytest.mark.parametrize("count", [0, 2**24 + 1, LAST - 1, LAST])
def test_a_users_schedule_sees_no_count_that_it_would_overflow(count):
    def rate(step):
        return 1 / (step + 1)

    tx, params = optx.chain(optx.clip_by_global_norm(rate), optx.sgd(rate)), np.float32(0)
    new, _ = tx.step(np.float32(-2), params, aged(tx.init(params), count))
    assert_close(new, rate(count) ** 2, 1e-3, 0)


@pytest.mark.catalog(cheap=True)
@pytest.mark.parametrize("value", [-1.0, np.nan, np.inf])
def test_a_value_out_of_range_is_refused_unless_it_has_a_meaning(make, value):
    try:
        tx = make(value)
    except ValueError as error:
        assert str(value) in str(error)
        return
    if not np.isnan(value):  # a negative factor or decay, or a limit that never binds
        params = random_tree()
        new, _ = through_step(tx, params, params, tx.init(params))
        assert all(np.isfinite(x).all() for x in new.values())
    else:
        assert tx == make(0.1), "a NaN was accepted"
