"""`weight=`, `value=`, `flush=` and `sync=` reach the links that they are meant for."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import assert_close, assert_same_bits, gradients, random_tree
from tests.versions import IS_OLD, make_mesh
from tests.wrappers import nestings
from tests.wrappers.windows import run, weighted

NAN = np.nan
ONE = jnp.ones(2)
SGD = optx.sgd(1.0)
PLATEAU = optx.reduce_on_plateau()


def assert_empty_calls_leave_no_trace(build, params, grads, through="step"):
    """Windows of two calls, against windows of three with an empty one before the last."""
    values = np.linspace(3, 2, len(grads))
    expected = run(build(2), grads, params, through, weight=[2.0] * len(grads), value=values)
    calls = [(g, 2.0, value) for g, value in zip(grads, values)]
    for start in reversed(range(0, len(grads), 2)):
        junk = (NAN, 1e30, 0.0)[start // 2 % 3]
        calls.insert(
            start + start // 2 % 2,
            (jax.tree.map(lambda g, junk=junk: g + junk, grads[0]), 0.0, junk),
        )
    grads, weights, values = zip(*calls)
    assert_close(run(build(3), grads, params, through, weight=weights, value=values), expected)


AROUND = {
    "loss_scale": lambda x: optx.loss_scale(x, 4.0, growth_interval=3),
    "spikes": lambda x: optx.skip_spikes(x, window=4),
    "before": lambda x: optx.chain(optx.clip_by_global_norm(1.0), optx.trace(0.5), x),
    "after": lambda x: optx.chain(
        x, optx.reduce_on_plateau(patience=1, accumulation_size=3), optx.ema(0.5, every=6)
    ),
    "after-offloaded": lambda x: optx.chain(x, optx.offload(optx.ema(0.5, every=6))),
    "beside": lambda x: optx.partition({"w": x, "b": optx.adam(0.1)}, {"w": "w", "b": "b"}),
    "rounding": lambda x: optx.skip_nonfinite(optx.record_norms(optx.stochastic_rounding(x))),
    "offload": lambda x: optx.offload(optx.chain(optx.trace(0.5), x)),
}


@pytest.mark.quick("*-step")
@pytest.mark.parametrize("through", ["step", "update"])
@pytest.mark.parametrize("around", AROUND)
def test_an_empty_call_leaves_no_trace_outside_the_window(around, through):
    def build(every):
        return AROUND[around](weighted(optx.sgd(0.1, 0.5), every))

    assert_empty_calls_leave_no_trace(build, random_tree(), gradients(6), through)


@pytest.mark.full  # the test above has the links around a window, and those below the ones inside
def test_an_empty_call_leaves_no_trace_in_any_transformation(tx, tags):
    if isinstance(tx, optx.skip_spikes):  # inside a window, it has to say what it watches
        tx = optx.skip_spikes(tx.inner, tx.sigmas, window=tx.window, watch="value")

    def build(every):
        if tags.loss_scale:
            return weighted(tx, every)
        return optx.skip_nonfinite(weighted(tx, every))

    assert_empty_calls_leave_no_trace(build, random_tree(), gradients(6))


@pytest.mark.quick("0")
@pytest.mark.parametrize("seed", range(8))
def test_an_empty_call_leaves_no_trace_in_a_random_nesting(seed):
    inner, shapes = nestings.draw(np.random.default_rng(seed), 2).tx, dict.fromkeys("abc", (2,))
    assert_empty_calls_leave_no_trace(
        lambda every: AROUND["spikes"](weighted(inner, every)),
        random_tree(shapes=shapes),
        gradients(6, shapes=shapes),
    )


@pytest.mark.parametrize(
    "inner",
    [
        optx.skip_spikes(optx.sgd(1.0), watch="value"),
        optx.chain(optx.sgd(1.0), optx.reduce_on_plateau(patience=1)),
    ],
)
def test_an_empty_call_that_closes_a_window_brings_no_value(inner):
    assert run(weighted(inner), [1, 1], weight=[10, 0], value=[3.0, NAN])[0] == -1


def test_empty_calls_do_not_blind_skip_spikes():
    weights = np.tile([1] * 7 + [0], 8)
    values = np.where(weights, 3 + 0.01 * np.sin(np.arange(64)), 0)
    tx = optx.skip_spikes(weighted(optx.sgd(1.0)))
    _, state = run(tx, [1] * 65, weight=[*weights, 1], value=[*values, 8])
    assert state["skip_spikes"].skipped and state["skip_spikes"].total_skipped == 1


def test_a_replica_with_an_empty_window_stays_in_step():
    tx = weighted(optx.lookahead(optx.sgd(1.0), 1, 1.0, axis_name="i"), 1)

    def step(grad, weight):
        return tx.step(grad, jnp.zeros(()), tx.init(0.0), weight=weight)[0]

    assert_close(jax.pmap(step, "i")(jnp.array([4, NAN]), jnp.array([3, 0])), np.full(2, -2))


@pytest.mark.parametrize("guard", [optx.skip_nonfinite, optx.skip_spikes])
@pytest.mark.parametrize("bad", [NAN, -1.0, np.inf])
def test_a_guard_skips_a_traced_weight_that_makes_no_sense(guard, bad):
    assert run(guard(weighted(optx.sgd(1.0))), [1, 9, 3], weight=[1, bad, 1])[0] == -2


@pytest.mark.parametrize("through", ["step", "update"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_flush_that_is_skipped_closes_the_window_on_the_good_calls(is_weighted, through):
    window = optx.accumulate(optx.sgd(1.0), 4, weighted=is_weighted)
    tx = optx.skip_nonfinite(optx.chain(optx.trace(0.0), optx.master_weights(window)))
    extra = {"flush": [0, 0, 1, 1]} | ({"weight": [1] * 4} if is_weighted else {})
    params, state = run(tx, [1, 3, NAN, NAN], through=through, **extra)
    log = optx.metrics(state)
    assert (params, log["sgd/count"], log["trace/count"]) == (-2, 1, 2)
    assert log["skip_nonfinite/total_skipped"] == 2


def test_a_scheduled_window_is_not_lengthened_by_rounding():
    tx = optx.accumulate(optx.sgd(1.0), optx.linear_schedule(1, 8, 7))
    assert run(tx, [1] * sum(range(1, 8)))[0] == -7


@pytest.mark.parametrize(
    ("watch", "skipped"), [("value", [0, 1]), ("norm", [1, 0]), ("both", [1, 1])]
)
def test_watch_chooses_what_is_judged(watch, skipped):
    tx = optx.skip_spikes(
        optx.chain(optx.sgd(1.0), optx.reduce_on_plateau()), window=8, watch=watch
    )
    calm = [1.0, 1.1] * 4
    runs = [run(tx, [*calm, g], value=[*calm, x]) for g, x in ((1e6, 1), (1, 1e6))]
    assert [state["skip_spikes"].skipped for _, state in runs] == skipped


def test_watching_a_value_needs_one():
    with pytest.raises(TypeError, match="needs value="):
        run(optx.skip_spikes(optx.sgd(1.0), watch="both"), [1])


@pytest.mark.parametrize("through", ["step", "update"])
def test_lookahead_syncs_on_request_and_may_overshoot(through):
    tx = optx.lookahead(optx.sgd(1.0), 4, 1.5)
    params, state = run(tx, [-1] * 4, through=through, sync=[False, True, False, False])
    assert params == optx.eval_params(state, params) == 6
    assert tx.step(-1.0, 0.0, tx.init(0.0), sync=True)[0] == 1.5


def test_lookahead_resets_around_a_python_number():
    tx, params = (
        optx.lookahead(optx.adam(0.5), 1, reset_state=True),
        {"w": jnp.zeros(2), "rate": 0.1},
    )
    new, state = tx.step({"w": jnp.ones(2), "rate": None}, params, tx.init(params))
    assert new["rate"] == 0.1 and not state["lookahead"].inner["adam"].slots["mu"]["w"].any()
    assert_close(new["w"], np.full(2, -0.25))


def test_a_guard_keeps_zero_over_zero_from_the_parameters():
    assert_same_bits(run(optx.skip_nonfinite(optx.adam(0.1, eps=0)), [0], 1.0)[0], jnp.float32(1))


@pytest.mark.parametrize("axes", [0, None])
def test_diloco_warns_if_vmap_over_a_mesh_batches_its_counters(axes):
    tx, mesh = (
        optx.lookahead(optx.sgd(1.0), axis_name="i"),
        make_mesh((4,), ("x",), (AxisType.Auto,)),
    )
    params = jax.device_put(jnp.ones((4, 2)), NamedSharding(mesh, P("x")))
    state_axes = jax.tree.map(lambda x: 0 if x.ndim else axes, tx.init(jnp.ones(2)))
    state = jax.vmap(tx.init, out_axes=state_axes)(params)
    step = jax.vmap(tx.step, (0, 0, state_axes), (0, state_axes), "i", spmd_axis_name="x")
    with warnings.catch_warnings(record=True, action="always") as caught:
        text = jax.jit(step).lower(params, params, state).compile().as_text()
    assert (text.count(" conditional(") > 1) == (axes is None)
    assert bool(caught) == (axes is not None and not IS_OLD)  # the warning needs a new JAX


@pytest.mark.parametrize(
    ("tx", "keywords", "hint"),
    [
        (optx.accumulate(SGD, 2), {"flsh": True}, "Did you mean flush="),
        (optx.accumulate(optax.adam(0.1), 2), {"flsh": True}, "Did you mean flush="),
        (SGD, {"learning_rate": 0.1}, "set_learning_rate"),
        (SGD, {"temperature": 1.0}, "no link"),
        (optx.accumulate(SGD, 2), {"weight": 2.0}, "weighted=True"),
        (optx.accumulate(optax.adam(0.1), 2), {"weight": 2.0}, "weighted=True"),
        (optx.skip_spikes(optx.chain(SGD, PLATEAU)), {"value": 1.0}, "watch="),
        (optx.skip_spikes(optax.contrib.reduce_on_plateau()), {"value": 1.0}, "watch="),
        (optx.accumulate(optx.skip_spikes(SGD), 2), {"value": 1.0}, "watch="),
    ],
)
def test_a_keyword_that_would_be_ignored_or_misread(tx, keywords, hint):
    with pytest.raises((TypeError, ValueError), match=hint):
        tx.step(ONE, ONE, tx.init(ONE), **keywords)


def test_known_keywords_are_harmless_and_update_takes_any():
    state = SGD.init(ONE)
    assert (SGD.step(ONE, ONE, state, value=1.0, weight=2, flush=True, sync=True)[0] == 0).all()
    assert (SGD.update(ONE, state, ONE, temperature=1.0)[0] == -1).all()
