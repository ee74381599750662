"""What works inside `optax.chain` works inside `optx.chain`, also after `freeze`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest

import optx
from tests.helpers import assert_close

RANDOM = np.random.default_rng(0)
PARAMS = {
    name: jnp.asarray(RANDOM.normal(size=shape), jnp.float32)
    for name, shape in {"a": (2,), "b": (3,), "w": (2, 3)}.items()
}
EXAMPLES = jnp.asarray(RANDOM.normal(size=(4, 2)), jnp.float32)
FROZEN = {"a": True, "b": False, "w": False}
INNER = optax.sgd(0.1, 0.9)


def loss(params, x=EXAMPLES):
    return jnp.mean(((x + params["a"]) @ params["w"] + params["b"]) ** 2)


def per_example(function, params):
    return jax.vmap(jax.grad(function), (None, 0))(params, EXAMPLES)


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def matrix_axes(params):
    return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(), params)


# A value for each argument that some factory requires, or that has no usable default.
REQUIRED = {
    "learning_rate": 0.1, "clipping": 0.1, "eta": 0.1, "gamma": 0.5, "max_delta": 0.1,
    "threshold": 0.1, "max_norm": 0.1, "decay": 0.9, "step_size": 0.5, "l2_norm_clip": 1.0,
    "noise_multiplier": 0.1, "max_consecutive_errors": 2, "max_backtracking_steps": 3,
    "max_linesearch_steps": 3, "key": 0, "mask": matrices, "freeze_mask": False,
    "inner": INNER, "tx": INNER, "optimizer": INNER, "base_optimizer": INNER,
    "adv_optimizer": optax.sgd(0.01), "should_transform_fn": lambda step, **_: step > 0,
    "step_size_fn": lambda step: 1 / (1 + step), "f": lambda updates, params: updates,
    "measure": optax.tree.norm, "measure_name": "norm",
    "transforms": {True: INNER, False: optax.adam(0.1)}, "param_labels": matrices,
}  # fmt: skip
SPECIAL = {
    "chain": lambda: optax.chain(optax.clip(1.0), INNER),
    "named_chain": lambda: optax.named_chain(("rule", INNER)),
    "freeze": lambda: optax.freeze(False),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.1),
    "MultiSteps": lambda: optax.MultiSteps(INNER, 2),
    "opaque_sam": lambda: optax.contrib.sam(INNER, optax.sgd(0.01), opaque_mode=True),
    "measure_with_ema": lambda: optax.monitor({"n": optax.measure_with_ema(optax.tree.norm, 0.9)}),
    "scale_by_muon": lambda: optax.masked(
        optax.contrib.scale_by_muon(weight_dimension_numbers=matrix_axes), matrices
    ),
    "dog": optax.contrib.dog,
    "dowg": optax.contrib.dowg,
}
# A deprecated alias, and one that takes parameters of its own class.
LEFT_OUT = ("inject_stateful_hyperparams", "optimistic_adam", "lookahead")
FACTORIES = {
    name: function
    for module in (optax, optax.contrib)
    for name, function in vars(module).items()
    if inspect.isfunction(function) and not name.startswith("_") and name not in LEFT_OUT
    if "GradientTransformation" in str(inspect.signature(function).return_annotation)
} | SPECIAL


def build(name):
    parameters = inspect.signature(FACTORIES[name]).parameters
    needed = [k for k, p in parameters.items() if p.default is p.empty or k == "key"]
    needed += ["learning_rate"] if name in ("adadelta", "adafactor") else []
    return FACTORIES[name](**{k: REQUIRED[k] for k in needed})


def train(tx, name, params, function):
    def step(params, state):
        value, grads = jax.value_and_grad(function)(params)
        extra = {"value": value}
        if "lbfgs" in name or "linesearch" in name:
            extra |= {"grad": grads, "value_fn": function}
        elif name == "sophia":
            extra = {"obj_fn": function}
        elif name == "opaque_sam":
            extra = {"grad_fn": lambda params, _: jax.grad(function)(params)}
        elif name in ("dpsgd", "differentially_private_aggregate"):
            grads, extra = per_example(function, params), {}
        elif not any(word in name for word in ("polyak", "momo", "plateau")):
            extra = {}
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    step = jax.jit(step)
    return step(*step(params, tx.init(params)))[0]


@pytest.mark.quick("scale_by_backtracking_linesearch", "dpsgd", "opaque_sam", "galore")
@pytest.mark.parametrize("name", FACTORIES)
def test_after_freeze_it_takes_optaxs_steps_on_the_other_leaves(name):
    frozen, rest = {"a": PARAMS["a"]}, {"b": PARAMS["b"], "w": PARAMS["w"]}
    theirs = train(optax.chain(build(name)), name, rest, lambda p, *x: loss(p | frozen, *x))
    ours = train(optx.chain(optx.freeze(FROZEN), build(name)), name, PARAMS, loss)
    assert_close(ours, theirs | frozen, rtol=1e-4)


@pytest.mark.full  # the test above takes the same path, with fewer leaves
@pytest.mark.parametrize("name", ["lbfgs", "sophia", "dpsgd", "momo", "reduce_on_plateau"])
def test_with_nothing_frozen(name):
    ours, theirs = (train(x.chain(build(name)), name, PARAMS, loss) for x in (optx, optax))
    assert_close(ours, theirs, rtol=1e-4)


@pytest.mark.parametrize(
    "link",
    [
        optax.add_decayed_weights(0.5, {"a": True, "b": False, "w": True}),
        optax.freeze({"a": False, "b": True, "w": False}),
        optax.partition({0: INNER, 1: optax.scale(2.0)}, {"a": 0, "b": 1, "w": 0}),
    ],
    ids=["decay", "freeze", "partition"],
)
def test_a_links_own_mask_may_name_frozen_leaves(link):
    tx = optx.chain(optx.freeze(FROZEN), link)
    expected = link.update(PARAMS, link.init(PARAMS), PARAMS)[0] | {"a": jnp.zeros(2)}
    assert_close(tx.update(PARAMS, tx.init(PARAMS), PARAMS)[0], expected)


def test_a_link_that_cannot_take_none_keeps_none_in_its_state():
    tx = optx.chain(optx.freeze(FROZEN), build("scale_by_galore"))
    state = jax.eval_shape(tx.step, PARAMS, PARAMS, jax.eval_shape(tx.init, PARAMS))[1]
    assert state["custom"].projector["a"] is None


def test_optaxs_lookahead_is_refused_with_the_replacement():
    tx, params = optx.chain(optax.lookahead(INNER, 2, 0.5)), optax.LookaheadParams(PARAMS, PARAMS)
    with pytest.raises(ValueError, match=r"optx\.lookahead"):
        tx.update(PARAMS, tx.init(params), params)


def probe(read):
    """A link whose updates are what `read` makes of the parameters and the keywords."""
    return optax.GradientTransformationExtraArgs(
        lambda params: (), lambda updates, state, params, **extra: (read(params, **extra), state)
    )


@pytest.mark.parametrize(
    "around",
    [
        lambda link: optx.chain(optx.freeze(FROZEN), link),
        lambda link: optx.partition(
            {True: optx.set_to_zero(), False: link}, FROZEN, mask_compatible_extra_args=True
        ),
    ],
    ids=["freeze", "partition"],
)
def test_any_keyword_is_fitted_to_the_leaves_that_a_link_sees(around):
    def read(params, hessian, slope):
        return jax.tree.map(jnp.divide, slope(params), hessian)

    tx, hessian = around(probe(read)), jax.tree.map(lambda _: 2.0, PARAMS)
    updates, _ = tx.update(PARAMS, tx.init(PARAMS), PARAMS, hessian=hessian, slope=jax.grad(loss))
    halved = jax.tree.map(lambda g: g / 2, jax.grad(loss)(PARAMS))
    assert_close(updates, halved | {"a": jnp.zeros(2)})


def test_a_keyword_that_is_passed_on_to_the_loss_arrives_whole():
    def read(params, value_fn, teacher):
        assert "teacher" in inspect.signature(value_fn).parameters
        return jax.tree.map(lambda p: p * 0 + value_fn(params, teacher=teacher), params)

    tx = optx.chain(optx.freeze(FROZEN), probe(read))
    extra = {"value_fn": lambda p, teacher: teacher["a"][0], "teacher": PARAMS | {"a": jnp.ones(2)}}
    assert tx.update(PARAMS, tx.init(PARAMS), PARAMS, **extra)[0]["b"][0] == 1


def private():
    return optax.contrib.differentially_private_aggregate(1.0, 0.1, 0)


@pytest.mark.quick("plain")
@pytest.mark.parametrize(
    "around",
    [lambda tx: tx, optx.skip_nonfinite, optx.master_weights, lambda tx: optx.masked(tx, True)],
    ids=["plain", "guard", "master_weights", "masked"],
)
def test_per_example_gradients_reach_the_link_that_reduces_them(around):
    ours, theirs = (x.chain(x.clip(2.0), private(), x.adamw(0.1)) for x in (optx, optax))
    ours, grads = around(ours), per_example(loss, PARAMS)
    expected = optax.apply_updates(PARAMS, theirs.update(grads, theirs.init(PARAMS), PARAMS)[0])
    assert_close(jax.jit(ours.step)(grads, PARAMS, ours.init(PARAMS))[0], expected)


def test_per_example_gradients_with_no_parameters_or_with_a_gap():
    tx = optx.chain(optx.freeze(FROZEN), private(), optx.adam(0.1))
    grads, state = per_example(loss, PARAMS), jax.eval_shape(tx.init, PARAMS)
    updates, _ = jax.eval_shape(tx.update, grads, state)
    assert jax.tree.map(jnp.shape, updates) == jax.tree.map(jnp.shape, PARAMS)
    assert jax.eval_shape(tx.step, grads | {"b": None}, PARAMS, state)[0]["w"].shape == (2, 3)


@pytest.mark.parametrize(
    "tx",
    [
        optx.chain(optax.clip(1.0), optx.sgd(0.1)),
        optx.chain(optx.adam(0.1), private()),
        optx.chain(optax.trace(0.9), private()),
        optx.accumulate(private(), 2),
    ],
    ids=["never", "late", "late-in-optax", "accumulate"],
)
def test_per_example_gradients_that_are_not_reduced_in_time_are_refused(tx):
    with pytest.raises(ValueError, match=r"'a' has shape \(4, 2\).*link that reduces them"):
        jax.eval_shape(tx.step, per_example(loss, PARAMS), PARAMS, tx.init(PARAMS))
