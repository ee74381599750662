"""Any nesting that optx accepts does what its parts say, with skipped steps and missing leaves."""

import os

import jax
import numpy as np
import pytest

from optx._core.records import records_with_paths
from optx._wrappers.ema import EmaState
from tests.helpers import VIEWS, assert_close
from tests.wrappers import nestings
from tests.wrappers.nestings import LEAVES, START

STEPS = 12


def modelled(pair, grads):
    params, state = START, {}
    with np.errstate(invalid="ignore"):
        for g in grads:
            params = nestings.moved(params, pair.model(g, params, state))
    return params, state


def averages(state):
    for key, value in state.items():
        if key == "average":
            yield value
        elif isinstance(value, dict):
            yield from averages(value)


@pytest.mark.quick("[0-9]")
@pytest.mark.parametrize("seed", range(int(os.environ.get("OPTX_TEST_NESTINGS", 24))))
def test_a_random_nesting_against_numpy(seed):
    rng = np.random.default_rng(seed)
    pair, view = nestings.draw(rng, 2 + seed % 3), VIEWS[seed // 3 % 2]
    grads = [{k: rng.normal(size=2) for k in LEAVES} for _ in range(STEPS)]
    for g in grads:
        if rng.random() < 0.3:
            del g["c"]
    bad = [{k: x * np.nan for k, x in g.items()} if rng.random() < 0.25 else g for g in grads]
    if all(np.isfinite(x).all() for x in modelled(pair, bad)[0].values()):
        grads = bad
    expected, model_state = modelled(pair, grads)

    step = jax.jit(view, static_argnums=0) if seed % 7 == 0 else view
    params = jax.tree.map(np.float32, START)
    state = pair.tx.init(params)
    for g in grads:
        g = dict.fromkeys(LEAVES) | jax.tree.map(np.float32, g)
        params, state = step(pair.tx, g, params, state)
    print(pair.tx)
    assert_close(params, expected, 1e-4, 1e-5)
    kept = [x.average for _, x in records_with_paths(state) if isinstance(x, EmaState)]
    if len(kept) == 1 and (average := next(averages(model_state), None)):
        for k, x in average.items():  # a frozen leaf has no average, and needs none
            assert_close(START[k] if kept[0][k] is None else kept[0][k], x, 1e-4, 1e-5)
