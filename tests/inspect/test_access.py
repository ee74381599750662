import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.helpers import (
    after_steps,
    assert_close,
    assert_same_bits,
    gradients,
    random_tree,
    recipe,
    stack,
    train,
)

PARAMS = random_tree()
GROUPS = optx.partition(
    {"w": optx.sgd(0.5), "b": optx.chain(optx.clip_by_global_norm(9.0), optx.sgd(0.25))},
    {"w": "w", "b": "b"},
)
ONE = jnp.ones(2)


def test_the_rate_last_used_pinned_and_released(compilations):
    tx, params = optx.sgd(lambda step: 1.0 + step), jnp.zeros(())
    step = jax.jit(tx.step)
    state, seen = tx.init(params), []
    for action in ("step", "step", 10.0, "step", "step", None, "step", 0.0, "step"):
        seen.append(float(optx.get_learning_rate(state)))
        if action == "step":
            params, state = step(-1.0, params, state)
        else:
            state = optx.set_learning_rate(state, action)
    assert seen == [1, 1, 2, 10, 10, 10, 10, 5, 0] and params == 28
    assert step._cache_size() == 1


def test_the_rate_inside_jit_and_on_replicated_state():
    state = optx.skip_nonfinite(recipe()).init(PARAMS)
    halve = jax.jit(lambda s: optx.set_learning_rate(s, optx.get_learning_rate(s) / 2))
    assert optx.get_learning_rate(halve(state)) == pytest.approx(0.005)
    replicated = jax.pmap(lambda s: s)(stack([state] * 4))
    for changed in (optx.set_learning_rate(replicated, 0.005), halve(replicated)):
        assert_close(jax.pmap(optx.get_learning_rate)(changed), np.full(4, 0.005))


def test_each_group_has_a_rate_of_its_own():
    state = optx.set_learning_rate(GROUPS.init(PARAMS), 2.0, name="b")
    assert [optx.get_learning_rate(state, name) for name in ("w", "b", "b/sgd")] == [0.5, 2, 2]
    assert_close(GROUPS.update(PARAMS, state)[0]["b"], -2 * PARAMS["b"])
    assert sorted(optx.metrics(state)) == [
        "b/clip_by_global_norm/count",
        "b/clip_by_global_norm/grad_norm",
        "b/sgd/count",
        "b/sgd/learning_rate",
        "w/count",
        "w/learning_rate",
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: optx.get_learning_rate(s), r"Several.*'b/sgd', 'w'"),
        (lambda s: optx.get_learning_rate(s, "typo"), "no link or group named 'typo'"),
        (lambda s: optx.get_learning_rate(s, "b/clip_by_global_norm"), "has a learning rate"),
        (lambda s: optx.set_learning_rate(s, -1.0, "w"), "value must be in"),
        (lambda s: optx.set_learning_rate(s, "1e-3", "w"), "string"),
        (lambda s: optx.eval_params(s, PARAMS, "w"), "keeps no weights"),
        (lambda s: optx.eval_params(PARAMS, s), r"\(state, params\)"),
        (lambda s: optx.set_step(flax.serialization.to_state_dict(s), 1), "plain dicts"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(GROUPS.init(PARAMS))


def test_metrics_outlive_donation():
    tx, grads = optx.loss_scale(recipe(), 4.0), {"w": jnp.full((4, 4), 3.0), "b": jnp.zeros(4)}
    step = jax.jit(tx.step, donate_argnums=(1, 2))
    params, state = step(grads, random_tree(), tx.init(PARAMS))
    log, weights = optx.metrics(state), optx.eval_params(state, params)
    step(grads, params, state)
    assert np.isfinite(weights["w"]).all()
    assert jax.tree.map(float, log) == pytest.approx(
        {f"{link}/count": 1 for link in ("clip_by_global_norm", "adamw", "lookahead", "ema")}
        | {f"loss_scale/{kind}skipped": 0 for kind in ("", "total_", "consecutive_")}
        | {
            "loss_scale/loss_scale": 4,
            "clip_by_global_norm/grad_norm": 3,
            "adamw/learning_rate": 0.01,
        }
    )


def test_access_reaches_into_other_libraries_state():
    state = optax.chain(optax.clip(1.0), optx.adamw(0.5)).init(PARAMS)
    assert optx.metrics(optx.set_learning_rate(state, 2.0))["adamw/learning_rate"] == 2


def test_which_weights_are_evaluated():
    tx = optx.chain(optx.schedule_free_adamw(0.1), optx.lookahead(sync_period=3), optx.ema(0.5))
    params, state = train(tx, PARAMS, gradients(4))
    assert_same_bits(optx.eval_params(state, params), state["ema"].average)
    assert_same_bits(optx.eval_params(state, params, "lookahead"), state["lookahead"].slow)
    del state["ema"]
    assert_same_bits(optx.eval_params(state, params), state["lookahead"].slow)
    del state["lookahead"]
    assert not np.allclose(optx.eval_params(state, params)["w"], params["w"])
    assert_same_bits(optx.eval_params(optx.sgd(0.1).init(params), params), params)


def test_rival_averages_need_a_name_but_groups_merge():
    params, state = train(
        optx.chain(optx.sgd(0.1), optx.ema(0.5), optx.ema(0.9)), PARAMS, gradients(3)
    )
    with pytest.raises(ValueError, match=r"\['ema', 'ema_2'\]"):
        optx.eval_params(state, params)
    assert_same_bits(optx.eval_params(state, params, "ema_2"), state["ema_2"].average)
    group = optx.chain(optx.sgd(0.1), optx.ema(0.5))
    split = train(
        optx.partition({"w": group, "b": group}, {"w": "w", "b": "b"}), PARAMS, gradients(3)
    )
    assert_close(optx.eval_params(split[1], split[0]), state["ema"].average)


def test_each_group_contributes_its_own_kind_of_weights():
    groups = {"w": optx.chain(optx.sgd(0.1), optx.ema(0.5)), "b": optx.schedule_free_adamw(0.1)}
    params, state = train(optx.partition(groups, {"w": "w", "b": "b"}), PARAMS, gradients(4))
    for name, tx in groups.items():
        alone = train(tx, PARAMS, gradients(4))
        assert_close(optx.eval_params(state, params)[name], optx.eval_params(*alone[::-1])[name])


def test_nested_groups_and_named_chains_keep_their_names_apart():
    inner = optx.partition({"x": optx.sgd(0.5)}, "x")
    tx = optx.partition(
        {"w": inner, "b": optx.chain(own=optx.chain(inner, optx.clip(1.0)))}, {"w": "w", "b": "b"}
    )
    state = optx.set_learning_rate(tx.init(PARAMS), 2.0, "w/x")
    log = optx.metrics(state)
    assert (log["w/x/learning_rate"], log["b/own/x/learning_rate"]) == (2, 0.5)
    with pytest.raises(ValueError, match="Several"):
        optx.get_learning_rate(state, "x")


@pytest.mark.parametrize("make", [optx.sgd, optx.inject_hyperparams(optx.sgd)])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_real_pin_at_zero_holds(make, steps):
    tx = make(optx.linear_schedule(0.0, 1.0, 2))
    state = optx.set_learning_rate(after_steps(tx, ONE, ONE, steps)[1], 0.0)
    assert (after_steps(tx, ONE, ONE, 3, state=state)[0] == 1).all()
