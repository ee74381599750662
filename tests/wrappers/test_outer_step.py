"""Lookahead with momentum, and with narrow state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import (
    VIEWS,
    assert_close,
    assert_same_bits,
    gradients,
    random_tree,
    repeat,
    train,
)
from tests.versions import IS_OLD, make_mesh

GRADS = gradients(14, shapes=(3,))
START = random_tree(shapes=(3,))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("nesterov", "start_step"), [(False, 0), (True, 0), (True, 4)])
def test_momentum_against_numpy(view, nesterov, start_step):
    def momentum(step):
        return 0.9 - 1 / (step + 2)

    p = slow = np.array(START, float)
    b = 0
    for t, g in enumerate(GRADS, 1):
        p = p - 0.1 * np.array(g, float)
        if t <= start_step:
            slow = p
        elif t % 3 == 0:
            d, mu = p - slow, momentum(t - 1)
            b = mu * b + d
            p = slow = slow + 0.7 * (mu * b + d if nesterov else b)
    tx = optx.lookahead(
        optx.sgd(0.1), 3, 0.7, start_step=start_step, momentum=momentum, nesterov=nesterov
    )
    params, state = train(tx, START, GRADS, view)
    assert_close((params, optx.eval_params(state, params)), (p, slow))
    assert_close(state["lookahead"].velocity, b)


def test_a_sync_on_every_step_is_nesterov_sgd():
    tx = optx.lookahead(optx.sgd(0.2), 1, 0.5, momentum=0.9, nesterov=True)
    theirs = optx.chain(optax.sgd(0.1, 0.9, nesterov=True))
    assert_close(train(tx, START, GRADS)[0], train(theirs, START, GRADS)[0])


def test_no_momentum_costs_no_state():
    assert optx.lookahead(momentum=0.0) == optx.lookahead()
    injected = optax.inject_hyperparams(optx.lookahead)(slow_step_size=0.5).init(START)
    assert "momentum" not in injected.hyperparams
    assert injected.inner_state["lookahead"]._fields == ("steps", "phase", "slow", "inner")


def test_momentum_can_be_switched_on_during_a_run():
    old = train(optx.lookahead(optx.adam(0.1)), START, GRADS)[1]
    tx = optx.lookahead(optx.adam(0.1), momentum=0.5)
    with pytest.raises(ValueError, match="carry_over"):
        tx.step(GRADS[0], START, old)
    state, report = optx.carry_over(old, tx.init(START))
    assert (report.fresh, report.dropped) == (["lookahead/velocity"], [])
    assert_same_bits(state["lookahead"].slow, old["lookahead"].slow)


@pytest.mark.parametrize(("view", "momentum"), list(zip(VIEWS, [0.0, 0.5])))
def test_narrow_state_is_right_on_average(view, momentum):
    def make(dtype):  # a sync moves the slow weights by a tenth of bfloat16's spacing
        inner = optx.sgd(2e-4)
        return optx.lookahead(inner, 4, 0.5, start_step=2, momentum=momentum, state_dtype=dtype)

    ones = jnp.ones(10_000)
    params, state = repeat(make("bfloat16"), ones, ones, 200, view)
    exact = repeat(make(None), ones[:1], ones[:1], 200, view)[0]
    assert 1 - float(params.mean()) == pytest.approx(1 - float(exact[0]), rel=0.02)
    assert {x.dtype.name for x in jax.tree.leaves(state) if x.ndim} == {"bfloat16"}
    assert_close(params, state["lookahead"].slow)


@pytest.mark.parametrize("view", VIEWS)
def test_narrow_state_rounds_no_parameter_before_its_first_sync_or_if_it_is_idle(view):
    tx = optx.lookahead(optx.sgd(0.1), 3, start_step=4, momentum=0.9, state_dtype="bfloat16")
    start, grads = {"w": START, "angles": START}, [{"w": g, "angles": None} for g in GRADS]
    assert_close(train(tx, start, grads[:5], view)[0], train(optx.sgd(0.1), start, grads[:5])[0])
    assert_same_bits(train(tx, start, grads, view)[0]["angles"], START)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_under_a_guard_momentum_overflows_nothing_and_spares_a_mask(view, state_dtype):
    inner = optx.lookahead(optx.sgd(1.0), 1, 1.0, momentum=0.9, state_dtype=state_dtype)
    params = [jnp.array([6e4, -jnp.inf], jnp.float16), jnp.array([3e38, -jnp.inf])]
    grads = [jnp.array([-1e3, 0.0]), jnp.array([-1e37, 0.0])]
    params, state = repeat(optx.skip_nonfinite(inner), params, grads, 12, view)
    for x in (*params, *optx.eval_params(state, params)):
        assert 6e4 < x[0] < np.inf and x[1] == -np.inf


@pytest.mark.parametrize("view", VIEWS)
def test_split_state_with_replicated_parameters(view):
    tx = optx.lookahead(optx.sgd(0.1), 2, momentum=0.5, state_dtype="bfloat16")
    # On a CPU, JAX 0.5.3 compiles a tiny loop as one kernel, which crashes if a branch in it needs
    # the device's index, as a sharded `iota` does. These leaves are too large for that.
    shapes = {"w": (16, 16), "b": (16,)}
    params = random_tree(shapes=shapes)
    grads = [g | {"b": None} for g in gradients(4, shapes=shapes)]
    expected = train(tx, params, grads, view)[0]
    mesh = make_mesh((4,), ("data",), (AxisType.Auto if IS_OLD else AxisType.Explicit,))
    params, grads = jax.device_put((params, grads), NamedSharding(mesh, P()))
    shardings = optx.state_shardings(tx, params, NamedSharding(mesh, P("data")))
    state = jax.device_put(tx.init(params), shardings)
    assert_close(train(tx, params, grads, view, state)[0], expected)
