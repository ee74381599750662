"""Bad input is refused, by a message that names the culprit and the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx import accumulate, adamw, chain, ema, lookahead, loss_scale, sgd, skip_nonfinite

AT_CONSTRUCTION = {
    "adamw(-1.0)": r"adamw: learning_rate must be in \[0, inf\), got -1.0",
    "adamw(float('nan'))": "learning_rate.*nan",
    "adamw(np.array(-1.0))": "learning_rate.*-1",
    "adamw(np.ones(2))": "learning_rate must be a scalar.*vmap",
    "optx.momentum(None)": "learning_rate must be a real number, got None",
    "adamw('1e-3')": "string '1e-3'.*PyYAML",
    "adamw(optx.linear_schedule)": r"Call it: linear_schedule\(",
    "adamw(0.1, b1=1)": r"b1 must be in \(-1, 1\), got 1",
    "adamw(0.1, b2=1.5)": "b2.*1.5",
    "adamw(0.1, (0.9, 0.999))": "b1 must be a real number",
    "adamw(0.1, eps=-1e-8)": "eps.*-1e-08",
    "adamw(0.1, weight_decay=-1)": "weight_decay.*-1",
    "adamw(0.1, amsgrad='no')": "amsgrad must be True or False",
    "adamw(0.1, state_dtype='int4')": "state_dtype must be one of.*int8",
    "adamw(0.1, state_dtype=jnp.float16)": "underflow.*bfloat16",
    "sgd(0.1, 1.5)": "momentum.*1.5",
    "sgd(0.1, True)": "momentum must be a real number",
    "optx.momentum(0.1, 1.5)": "decay.*1.5",
    "optx.clip_by_global_norm(-1)": "max_norm.*-1",
    "optx.clip(-1)": "max_delta.*-1",
    "optx.muon(0.1, ns_coeffs=(1, 2))": "three numbers",
    "optx.muon(0.1, preconditioning='x')": "one of.*frobenius",
    "optx.soap(0.1, precondition_frequency=0)": "precondition_frequency",
    "optx.schedule_free_adamw(b1=0)": "b1",
    "optx.reduce_on_plateau(rtol=0)": "rtol and atol",
    "ema(1.5)": "ema: decay.*1.5",
    "lookahead(sync_period=0)": "sync_period must be a whole number from 1",
    "lookahead(sync_period=2.5)": "sync_period.*2.5",
    "lookahead(slow_step_size=-1.5)": "slow_step_size.*-1.5",
    "lookahead(5, 0.5)": r"lookahead: inner.*got 5.*sync_period=5",
    "lookahead(reset_state=True)": r"lookahead\(opt, reset_state=True\)",
    "accumulate(sgd(0.1), 0)": "every",
    "loss_scale(sgd(0.1), 0.5)": "between min_scale",
    "loss_scale(sgd(0.1), factor=1)": "factor",
    "chain(adamw)": r"link 1 is adamw itself.*adamw\(\.\.\.\)",
    "chain(sgd(0.1), optax.adamw)": "link 2 is adamw itself",
    "chain([sgd(0.1), ema()])": r"list.*chain\(\*links\)",
    "chain(chain(a=ema()), a=ema())": "two links are named 'a'",
    "chain(lookahead(sgd(0.1)), optx.scale(0.5))": "scale changes the updates after lookahead",
    "chain(ema(), adamw(0.1))": "adamw changes the updates after ema",
    "chain(ema(), optax.scale(2))": "after ema",
    "chain(skip_nonfinite(chain(sgd(0.1), ema())), lookahead())": "after",
    "chain(optx.kahan(sgd(0.1)), lookahead())": "after kahan",
    "lookahead(chain(sgd(0.1), ema()))": "lookahead changes the updates after ema",
    "lookahead(accumulate(sgd(0.1), 2))": r"Put it inside: accumulate\(chain",
    "lookahead(skip_nonfinite(sgd(0.1)))": r"Put it inside: skip_nonfinite\(chain",
    "chain(optx.clip(1), loss_scale(sgd(0.1)))": "still scaled",
    "skip_nonfinite(loss_scale(sgd(0.1)))": "hide the overflows",
    "loss_scale(loss_scale(sgd(0.1)))": "one loss_scale",
    "optx.kahan(optx.master_weights(sgd(0.1)))": "Use one of them",
    "optx.partition({'a': loss_scale(sgd(0.1))}, 'a')": "Put it outside",
    "optx.partition([sgd(0.1)], 'a')": "dict from label",
    "optx.by_path(['bias'], True)": "rules must be a dict",
    "optx.GradientTransformation(1, 2)": "init must be a function",
    "optx.warmup_cosine_decay_schedule(0, 1, 100, 50)": "whole length",
    "optx.join_schedules([0.1, 0.2], [5])": "constant_schedule",
    "optx.join_schedules([abs, abs], [])": "one boundary between",
    "optx.join_schedules([abs, abs, abs], [5, 2])": "must rise",
    "optx.piecewise_constant_schedule(1, {5: -1})": "-1",
}
PAIR = [jnp.ones(2), jnp.ones(2)]
ADAM = optx.adam(0.1)


@pytest.mark.parametrize(("code", "message"), AT_CONSTRUCTION.items(), ids=AT_CONSTRUCTION)
def test_refused_at_construction(code, message):
    names = {f.__name__: f for f in (accumulate, loss_scale, skip_nonfinite)}
    with pytest.raises((ValueError, TypeError), match=message):
        eval(code, globals() | names | {"np": np, "optax": optax})


PARAMS = {"layer": {"w": jnp.ones(3), "b": jnp.ones(2)}}


def with_w(w):
    return {"layer": {"w": w, "b": jnp.ones(2)}}


@pytest.mark.parametrize("wrong", [jnp.ones((3, 1)), jnp.ones(())])
@pytest.mark.parametrize("tx", [optx.adam(0.1), sgd(0.1, 0.9), accumulate(sgd(0.1), 2)], ids=repr)
def test_a_gradient_of_the_wrong_shape(tx, wrong):
    for params in (PARAMS, None):
        with pytest.raises(ValueError, match="layer/w") as error:
            jax.jit(tx.update)(with_w(wrong), tx.init(PARAMS), params)
        assert "(3,)" in str(error.value) and str(wrong.shape) in str(error.value)


def test_an_update_that_does_not_fit():
    with pytest.raises(ValueError, match=r"update for 'layer/w' has shape \(3, 1\)"):
        optx.apply_updates(PARAMS, with_w(jnp.ones((3, 1))))
    with pytest.raises(ValueError, match="complex"):
        optx.apply_updates(PARAMS, with_w(jnp.ones(3, complex)))


@pytest.mark.parametrize("params", [PARAMS, None])
@pytest.mark.parametrize(
    ("layer", "path"),
    [
        ({"w": 3}, "layer/b"),
        ({"w": 3, "bias": 2}, "layer/bias"),
        ({"w": 3, "b": 2, "c": 1}, "layer/c"),
    ],
)
def test_a_different_structure(layer, path, params):
    tx, grads = optx.adam(0.1), {"layer": {key: jnp.ones(n) for key, n in layer.items()}}
    with pytest.raises(ValueError, match=f"'{path}' is in the"):
        tx.update(grads, tx.init(PARAMS), params)


@pytest.mark.parametrize("tx", [adamw(0.1), chain(optax.adam(0.1))], ids=["own", "optax"])
def test_arguments_in_the_wrong_order(tx):
    state = tx.init(PARAMS)
    with pytest.raises(TypeError, match=r"passed as grads: update takes \(grads, state, params\)"):
        tx.update(state, PARAMS, PARAMS)
    with pytest.raises(TypeError, match="passed as params: update takes"):
        tx.update(PARAMS, PARAMS, state)
    with pytest.raises(TypeError, match=r"step takes \(grads, params, state\)"):
        tx.step(PARAMS, state, PARAMS)


@pytest.mark.parametrize(
    ("tx", "other"),
    [
        (adamw(0.1), sgd(0.1, 0.9)),
        (adamw(0.1), optax.adamw(0.1)),
        (adamw(0.1, amsgrad=True), adamw(0.1)),
        (sgd(0.1, 0.9), sgd(0.1)),
        (chain(a=ema()), chain(a=sgd(0.1))),
        (ema(), ema(mask=False)),
    ],
)
def test_the_state_of_another_transformation(tx, other):
    with pytest.raises(ValueError, match="carry_over"):
        tx.update(PARAMS, other.init(PARAMS), PARAMS)


@pytest.mark.parametrize("tx", [adamw(0.1), optx.lamb(0.1), lookahead(), ema(), optx.kahan(sgd(1))])
def test_a_link_that_needs_the_parameters(tx):
    with pytest.raises(ValueError, match=f"{type(tx).__name__} needs the parameters"):
        tx.update(PARAMS, tx.init(PARAMS))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"layer": {"w": True}}, "no entry for 'layer/b'"),
        ({"layer": True, "other": False}, "entry 'other'"),
        (PARAMS, "one concrete True or False"),
        (optx.by_path({"layer/bias": False}, True), "matches no leaf.*'layer/b'"),
        (optx.by_path({"layer": False}, True), r"write 'layer/\*' for everything under 'layer'"),
    ],
)
def test_a_mask_that_does_not_fit(mask, message):
    with pytest.raises((ValueError, TypeError), match=message):
        adamw(0.1, mask=mask).init(PARAMS)


def test_a_schedule_that_returns_no_scalar():
    with pytest.raises(ValueError, match="must return a scalar"):
        sgd(lambda step: jnp.ones(3)).init(PARAMS)


def test_a_size_that_is_traced():
    with pytest.raises(TypeError, match="static_args"):
        jax.jit(lambda n: optx.muon(0.1, ns_steps=n).init(PARAMS))(5)


@pytest.mark.parametrize(
    ("build", "hint"),
    [
        (
            lambda: optx.chain(optx.add_decayed_weights(0.1), optx.adam(0.1, maximize=True)),
            "Negate",
        ),
        (lambda: optx.chain(optx.reduce_on_plateau(), ADAM), "after the rule"),
        (lambda: optx.chain(optx.reduce_on_plateau(), optax.adam(0.1)), "after the rule"),
        (lambda: optx.clip_by_global_norm(0), "For no limit"),
        (lambda: optx.clip(0.0), "For no limit"),
        (lambda: optx.warmup_constant_schedule(0.0, 0.1, -5), "warmup_steps"),
        (lambda: optx.warmup_exponential_decay_schedule(0.0, 0.1, -5, 5, 0.5), "warmup_steps"),
        (lambda: optx.adamw(0.1, mask=[0.1, True]).init(PAIR), "True or False"),
    ],
)
def test_arguments_that_would_not_train_are_refused(build, hint):
    with pytest.raises((TypeError, ValueError), match=hint):
        build()


def test_a_by_path_is_no_schedule():
    with pytest.raises(TypeError, match=r"mask.*partition"):
        optx.adamw(1.0, weight_decay=optx.by_path({"w": 0.1}, 0.0))
