"""A run that starts under Optax and goes on under optx matches one that never stopped."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest
from flax import nnx, serialization

import optx
from tests.helpers import assert_close, gradients, random_tree, stack, through_update
from tests.versions import needs_new_jax

# Optax, with optx's names for the two wrappers that are called otherwise.
OPTAX = types.SimpleNamespace(
    **vars(optax.contrib) | vars(optax),
    accumulate=lambda tx, k: optax.MultiSteps(tx, k).gradient_transformation(),
    skip_nonfinite=lambda tx: optax.apply_if_finite(tx, 100),
)
SHAPES, RATE = {"w": (4, 6), "b": (4,)}, optax.linear_schedule(0.1, 0.01, 10)
W, B = {"w": True, "b": False}, {"w": False, "b": True}

OPTIMIZERS = {
    "sgd": lambda o: o.sgd(RATE, 0.9),
    "adamw": lambda o: o.chain(o.zero_nans(), o.clip_by_global_norm(1.0), o.adamw(RATE)),
    "adadelta": lambda o: o.adadelta(RATE, eps=0.01),
    "adafactor": lambda o: o.adafactor(RATE, 2, momentum=0.9),
    "adagrad": lambda o: o.adagrad(RATE),
    "ademamix": lambda o: o.ademamix(RATE, b3=RATE),
    "lars": lambda o: o.lars(RATE, trust_coefficient=1.0),
    "muon": lambda o: o.muon(RATE),
    "prodigy": lambda o: o.prodigy(RATE, estim_lr0=0.1, estim_lr_coef=100.0),
    "rmsprop": lambda o: o.rmsprop(RATE, centered=True, momentum=0.9),
    "schedule_free": lambda o: o.schedule_free_adamw(0.1, 3),
    "plateau": lambda o: o.chain(o.sgd(RATE), o.reduce_on_plateau(0.5, 1, accumulation_size=2)),
    "masked": lambda o: o.chain(o.masked(o.adam(RATE), W), o.masked(o.adamax(0.3), B)),
    "misleading_names": lambda o: o.named_chain(
        ("adam", o.lion(RATE)), ("count", o.scale_by_schedule(RATE))
    ),
    "groups_with_their_own_clocks": lambda o: o.multi_transform(
        {0: o.accumulate(o.sgd(RATE), 2), 1: o.accumulate(o.sgd(RATE), 4)}, {"w": 0, "b": 1}
    ),
    "injected": lambda o: o.inject_hyperparams(o.adamw)(RATE, b1=RATE, eps_root=0),
    "guarded": lambda o: o.skip_nonfinite(o.accumulate(o.adam(RATE), 3)),
    "a_link_of_optaxs": lambda o: o.chain(optax.add_noise(0.1, 0.5, 0), o.adam(RATE)),
}


def train(tx, params, state, grads):
    tx = optax.with_extra_args_support(tx) if isinstance(tx, tuple) else tx

    def step(carry, g):
        carry = through_update(tx, g, *carry)
        return carry, carry

    return jax.device_get(jax.lax.scan(step, (params, state), stack(grads))[1])


def after(history, steps):
    return jax.tree.map(lambda x: x[steps - 1], history)


@pytest.mark.quick("adamw", "adafactor", "groups_*", "injected", "guarded")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_run_goes_on(name):
    theirs, ours = OPTIMIZERS[name](OPTAX), OPTIMIZERS[name](optx)
    params, grads = random_tree(shapes=SHAPES), gradients(10, shapes=SHAPES)
    if name == "guarded":
        grads[1]["b"] *= np.nan
    history = train(theirs, params, theirs.init(params), grads)
    params, old = after(history, 5)

    state, _ = optx.carry_over(old, ours.init(params))
    from_dicts, _ = optx.carry_over(serialization.to_state_dict(old), ours.init(params))
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), state, from_dicts))
    assert_close(after(train(ours, params, state, grads[5:]), 5)[0], after(history, 10)[0], 0, 1e-4)
    if name == "guarded":
        assert optx.metrics(state)["skip_nonfinite/total_skipped"] == 1


def stepped(tx, steps=2):
    params = random_tree()
    return after(train(tx, params, tx.init(params), gradients(steps)), steps)


def test_into_wrappers_that_the_run_did_not_have():
    params, old = stepped(optax.adam(RATE))
    tx = optx.skip_nonfinite(optx.accumulate(optx.chain(optx.adam(RATE), optx.ema()), 2))
    state, report = optx.carry_over(old, tx.init(params))
    rule = state["skip_nonfinite"].inner["accumulate"].inner["adam"]
    assert not report.dropped and rule.steps == rule.age == 2
    assert_close(rule.slots, (old[0].mu, old[0].nu))


def test_an_assigned_hyperparameter_comes_along():
    params, old = stepped(optax.inject_hyperparams(optax.sgd)(0.1))
    old.hyperparams["learning_rate"] = 0.5
    state, _ = optx.carry_over(old, optx.inject_hyperparams(optx.sgd)(0.1).init(params))
    assert optx.get_learning_rate(state) == 0.5 and state.count == 2


def test_an_injected_count_is_reported_as_kept():
    params, old = stepped(optax.inject_hyperparams(optax.adamw)(RATE))
    state, report = optx.carry_over(old, optx.inject_hyperparams(optx.adamw)(RATE).init(params))
    assert state.count == 2 and not report.dropped


def test_an_assigned_rate_is_not_lost_in_silence():
    params, old = stepped(optax.inject_hyperparams(optax.adam)(0.1))
    optx.carry_over(old, optx.adam(0.1).init(params))
    old.hyperparams["learning_rate"] = 0.5
    with pytest.raises(ValueError, match=r"rate of 0.5 .*set_learning_rate"):
        optx.carry_over(old, optx.adam(0.1).init(params))


def test_into_8_bit_moments():
    params, old = stepped(optax.adam(0.1))
    state, _ = optx.carry_over(old, optx.adam(0.1, state_dtype="int8").init(params))
    assert_close((state["adam"].mu, state["adam"].nu), (old[0].mu, old[0].nu), 0.13)


@needs_new_jax  # and its Flax, for `nnx.data` and an optimizer that holds no model
def test_from_one_nnx_optimizer_to_another():
    def optimizer(tx):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    (model, theirs), (twin, ours) = optimizer(optax.adam(RATE)), optimizer(optx.adam(RATE))
    grads = jax.tree.map(jnp.ones_like, nnx.state(model))
    theirs.update(model, grads)
    nnx.update(twin, nnx.state(model))
    saved = nnx.to_pure_dict(nnx.state(theirs))["opt_state"]
    ours.opt_state = nnx.data(optx.carry_over(saved, ours.opt_state)[0])
    for pair in ((model, theirs), (twin, ours)):
        pair[1].update(pair[0], jax.tree.map(jnp.negative, grads))
    assert_close(nnx.state(twin), nnx.state(model))


@pytest.mark.parametrize(
    ("theirs", "ours", "doubt"),
    [
        (optax.amsgrad(0.1), optx.adam(0.1, amsgrad=True), "Nothing in the old state fits 'adam'"),
        (optax.lion(0.1), optx.adam(0.1), "Nothing in the old state fits 'adam'"),
        (
            optax.chain(optax.trace(0.5), optax.sgd(0.1, 0.9)),
            optx.chain(optx.trace(0.5), optx.sgd(0.1, 0.9)),
            "Several of Optax's arrays.*named_chain",
        ),
        (optax.ema(0.5), optx.ema(0.5), "takes Optax's ema state.*optax.ema"),
        (OPTAX.accumulate(optax.sgd(RATE), 1), optx.sgd(RATE), "Nothing in the new state takes"),
    ],
    ids=["amsgrad", "another rule", "two traces", "ema", "a lost clock"],
)
def test_what_cannot_be_matched_is_refused_and_not_guessed(theirs, ours, doubt):
    params, old = stepped(theirs)
    with pytest.raises(ValueError, match=doubt):
        optx.carry_over(old, ours.init(params))
    _, report = optx.carry_over(old, ours.init(params), strict=False)
    assert any(re.search(doubt, note) for note in report.notes)
    assert report.dropped and not [path for path in report.kept if "slots" in path]


def test_a_window_that_may_hold_a_mean_or_a_sum_is_refused():
    params, old = stepped(OPTAX.accumulate(optax.sgd(1.0), 3))
    tx = optx.accumulate(optx.sgd(1.0), 3)
    with pytest.raises(ValueError, match="use_grad_mean=False"):
        optx.carry_over(old, tx.init(params))
    state, _ = optx.carry_over(old, tx.init(params), strict=False)
    mean = jax.tree.map(lambda g: g.mean(0), stack(gradients(3)))
    assert_close(
        tx.step(gradients(3)[2], params, state)[0], jax.tree.map(np.subtract, params, mean)
    )


def test_lookahead_goes_on_from_a_state_made_for_the_slow_weights():
    theirs, ours = (
        optax.lookahead(optax.adam(RATE), 3, 0.5),
        optx.lookahead(optx.adam(RATE), 3, 0.5),
    )
    pair, grads = optax.LookaheadParams.init_synced(random_tree()), gradients(8)

    def step(carry, g):
        updates, state = theirs.update(g, carry[1], carry[0])
        return ((optax.apply_updates(carry[0], updates), state),) * 2

    history = jax.lax.scan(step, (pair, theirs.init(pair)), stack(grads))[1]
    pair, old = after(jax.device_get(history), 4)
    state, _ = optx.carry_over(old, ours.init(pair.slow))
    params, state = after(train(ours, pair.fast, state, grads[4:]), 4)
    assert_close((params, optx.eval_params(state, params)), after(history, 8)[0], 0, 1e-4)
