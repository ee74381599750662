"""optx inside the libraries that people train with."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import optimistix
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from numpyro.infer.autoguide import AutoDelta

import optx
from tests.helpers import (
    assert_close,
    assert_same_bits,
    gradients,
    random_tree,
    recipe,
    through_update,
    train,
)
from tests.versions import nnx_data, nnx_update

X = np.random.default_rng(0).standard_normal((32, 3), np.float32)
Y = X @ np.array([[1.0], [-2.0], [0.5]], np.float32)
STEPS = 150
RECIPE = optx.skip_nonfinite(recipe())
NO_BIAS = optx.by_path({"*/bias": False}, default=True)


def fine_tuning(frozen):
    groups = {"fit": optx.adamw(0.1, mask=NO_BIAS, state_dtype="int8"), "fixed": optx.set_to_zero()}
    tx = optx.partition(groups, optx.by_path({frozen: "fixed"}, default="fit"))
    return optx.skip_nonfinite(optx.accumulate(optx.chain(tx, optx.lookahead(), optx.ema(0.9)), 2))


def error(predictions):
    return jnp.mean((predictions - Y) ** 2)


@pytest.mark.quick("recipe")
@pytest.mark.parametrize("tx", [RECIPE, fine_tuning("layers_0/*")], ids=["recipe", "groups"])
def test_flax_train_state(tx):
    model = nn.Sequential([nn.Dense(8), nn.Dense(1)])
    state = TrainState.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), X)["params"], tx=tx
    )

    def loss(params):
        return error(model.apply({"params": params}, X))

    step = jax.jit(lambda state: state.apply_gradients(grads=jax.grad(loss)(state.params)))
    for _ in range(STEPS):
        state = step(state)
    weights = optx.eval_params(state.opt_state, state.params)
    assert loss(weights) < 0.05
    assert_same_bits(optx.eval_params(state, state.params), weights)


@pytest.mark.quick("groups")
@pytest.mark.parametrize("tx", [RECIPE, fine_tuning("layers/0/*")], ids=["recipe", "groups"])
def test_nnx_optimizer(tx):
    rngs, traces = nnx.Rngs(0), []
    model = nnx.Sequential(nnx.Linear(3, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs))
    first, optimizer = model.layers[0].kernel[...], nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        traces.append(1)
        nnx_update(optimizer, model, nnx.grad(lambda model: error(model(X)))(model))

    for index in range(STEPS):
        step(model, optimizer)
        if index == 100:
            optimizer.opt_state = nnx_data(optx.set_learning_rate(optimizer.opt_state, 0.015625))
    nnx.update(model, optx.eval_params(optimizer.opt_state, nnx.state(model, nnx.Param)))
    assert error(model(X)) < 0.05 and len(traces) == 1
    assert np.array_equal(model.layers[0].kernel[...], first) == (tx is not RECIPE)
    assert optx.get_learning_rate(optimizer.opt_state) == 0.015625
    assert optx.metrics(optimizer.opt_state)["ema/count"] in (STEPS, STEPS // 2)


@pytest.mark.quick("groups-*")
@pytest.mark.parametrize("apply", [eqx.apply_updates, optx.apply_updates])
@pytest.mark.parametrize(
    "tx", [RECIPE, fine_tuning("layers/0/*"), recipe(optax)], ids=["recipe", "groups", "optax"]
)
def test_equinox(tx, apply):
    layers = [eqx.nn.Linear(3, 8, key=jax.random.key(0)), eqx.nn.Lambda(jnp.positive)]
    layers += [eqx.nn.Dropout(0.5, inference=True), eqx.nn.Linear(8, 1, key=jax.random.key(1))]
    model = eqx.nn.Sequential(layers)
    state = tx.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(lambda model: error(jax.vmap(model)(X)))(model)
        updates, state = tx.update(grads, state, model)
        return apply(model, updates), state

    for _ in range(STEPS):
        model, state = step(model, state)
    model = optx.eval_params(state, model)
    assert error(jax.vmap(model)(X)) < 0.05 and type(model.layers[2].p) is float


def test_an_equinox_module_as_a_mask():
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    tx = optx.add_decayed_weights(1.0, jax.tree.map(lambda p: p.ndim > 1, model))
    updates, _ = tx.update(model, tx.init(model), model)
    assert_close((updates.weight, updates.bias), (2 * model.weight, model.bias))


def test_optimistix():
    solver = optimistix.OptaxMinimiser(RECIPE, rtol=0, atol=0)
    solution = optimistix.minimise(
        lambda w, _: error(X @ w), solver, jnp.zeros((3, 1)), max_steps=200, throw=False
    )
    assert error(X @ optx.eval_params(solution.state.opt_state, solution.value)) < 0.3


def test_numpyro():
    def model():
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 10)), 1), obs=jnp.ones(50)
        )

    optimizer = numpyro.optim.optax_to_numpyro(RECIPE)
    svi = numpyro.infer.SVI(model, AutoDelta(model), optimizer, numpyro.infer.Trace_ELBO())
    result = svi.run(jax.random.key(0), 200, progress_bar=False)
    params, state = result.state.optim_state[1]
    assert optx.eval_params(state, params)["mean_auto_loc"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "build",
    [
        lambda o: optax.chain(optax.clip(0.5), o.adamw(0.1), optax.scale(0.5)),
        lambda o: optax.masked(o.adamw(0.1), {"w": True, "b": False}),
        lambda o: optax.partition(
            {"w": o.adamw(0.1, mask={"w": True, "b": False}), "b": o.sgd(0.1)}, {"w": "w", "b": "b"}
        ),
        lambda o: optax.MultiSteps(o.adamw(0.1), 2),
        lambda o: optax.apply_if_finite(o.adamw(0.1), 2),
        lambda o: optax.inject_hyperparams(o.adamw)(optax.linear_schedule(0.1, 0.0, 9)),
        lambda o: optax.inject_hyperparams(o.sgd)(0.1, 0.9),
    ],
    ids=[
        "chain",
        "masked",
        "partition",
        "MultiSteps",
        "apply_if_finite",
        "inject-adamw",
        "inject-sgd",
    ],
)
def test_inside_optax(build):
    ours, theirs = (
        train(build(o), random_tree(), gradients(6), through_update)[0] for o in (optx, optax)
    )
    assert_close(ours, theirs, 1e-4, 1e-5)


def test_injected_periods():
    injected = optax.inject_hyperparams(optx.lookahead)(optx.sgd(0.1), 2)
    runs = (
        train(tx, random_tree(), gradients(5), through_update)
        for tx in (injected, optx.lookahead(optx.sgd(0.1), 2))
    )
    assert_close(*(run[0] for run in runs))


def test_optax_inside_with_keywords_and_wide_state():
    plateau = optax.contrib.reduce_on_plateau(0.5, 1)
    tx = optx.skip_nonfinite(optx.kahan(optx.chain(optax.adam(0.1), plateau, optx.ema())))
    _, state = train(tx, random_tree(dtype=jnp.bfloat16), gradients(3, jnp.bfloat16))
    inner = state["skip_nonfinite"].inner["kahan"].inner
    assert_same_bits(inner["custom_2"].scale, np.float32(0.25))
    assert inner["custom"][0].nu["w"].dtype == jnp.float32


def test_an_average_inside_optax_masked():
    tx = optx.chain(optx.sgd(0.1), optx.ema(0.5))
    params, state = train(
        optax.masked(tx, {"w": True, "b": False}), random_tree(), gradients(3), through_update
    )
    weights, alone = optx.eval_params(state, params), train(tx, random_tree(), gradients(3))
    assert_close((weights["w"], weights["b"]), (optx.eval_params(*alone[::-1])["w"], params["b"]))


def test_an_optax_link_skips_leaves_and_may_not_broadcast():
    tx = optx.chain(optax.adam(0.1))
    params, state = train(tx, random_tree(), gradients(1))
    _, new = tx.update(params | {"b": None}, state, params)
    assert_same_bits(new["custom"][0].mu["b"], state["custom"][0].mu["b"])
    assert new["custom"][0].count == 2
    with pytest.raises(ValueError, match=r"\(4, 1\) for 'b'.*\(4, 4\)"):
        tx.update(params | {"b": jnp.ones((4, 1))}, state)
