"""What holds on a CPU holds with an accelerator's removed casts and rounded products."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import optx
from tests.helpers import (
    VIEWS,
    assert_close,
    assert_same_bits,
    gradients,
    is_finite,
    random_tree,
    stack,
    through_step,
)
from tests.platforms import on
from tests.rules.references import least_squares
from tests.wrappers import nestings


def test_the_evaluator_takes_both_liberties():
    def program(x):
        half = x.astype(jnp.float16)
        in_a_loop = lax.fori_loop(0, 1, lambda _, y: y @ jnp.eye(2), x)
        exact = jnp.matmul(x, jnp.eye(2), precision="highest")
        return half.astype(jnp.float32), jnp.isinf(half), in_a_loop, exact

    x = np.array([2.0**17, 1 + 2.0**-9], np.float32)
    for platform, kept in [("cuda", x[1]), ("tpu", 1)]:
        round_trip, overflows, product, exact = on(platform, program)(x)
        assert_same_bits((round_trip, exact), (x, x))
        assert overflows[0] and product[1] == kept


@pytest.mark.full  # the tests below run the guards and SOAP through the evaluator
def test_every_transformation_steps_as_on_a_cpu(tx, tags):
    """A bfloat16 leaf whose gradient is cast from float32, as in a backward pass."""
    params = random_tree()
    params["b"] = params["b"].astype(jnp.bfloat16)
    # Exact in bfloat16, so that a removed cast of the gradient changes nothing.
    grads = stack(jax.tree.map(lambda g: np.round(16 * np.array(g)) / 16, gradients(4)))

    def run(params, grads):
        def step(carry, g):
            return through_step(tx, g | {"b": g["b"].astype(jnp.bfloat16)}, *carry), None

        new, state = lax.scan(step, (params, tx.init(params)), grads)[0]
        return new, optx.eval_params(state, new)

    expected = jax.jit(run)(params, grads)
    for platform in ("cuda", "tpu"):
        for ours, theirs in zip(expected, on(platform, run)(params, grads)):
            # Only Muon's iteration is meant to be narrower there.
            assert_close(theirs["w"], ours["w"], atol=0.02 if tags.muon else 1e-4)
            assert_close(theirs["b"], ours["b"], 2.0**-7, 1e-4)


@pytest.mark.full  # as above
def test_no_transformation_lets_an_overflow_past_a_guard(tx, tags):
    """The float16 gradient is infinite to some readers and 2**17 to others, but never both."""
    guard = "loss_scale" if tags.loss_scale else "skip_nonfinite"
    guarded = tx if guard == "loss_scale" else optx.skip_nonfinite(tx)
    params = random_tree(dtype=np.float16)
    grads = random_tree(1) | {"b": np.float32([2**17, 1, 1, 1])}

    def step(params, state, grads):
        return through_step(guarded, jax.tree.map(jnp.float16, grads), params, state)

    state = guarded.init(params)
    new, after = on("cuda", step)(params, state, grads)
    assert is_finite((new, optx.eval_params(after, new)))
    if optx.metrics(after)[f"{guard}/skipped"]:
        assert_same_bits(new, params)
    # An infinity that a rule clamped would be 2**50 or more.
    assert all(np.abs(np.float64(x)).max() < 2.0**45 for x in jax.tree.leaves(after) if x.ndim)


@pytest.mark.quick("0", "1", "2")
@pytest.mark.parametrize("seed", range(int(os.environ.get("OPTX_TEST_NESTINGS", 24))))
def test_a_random_nesting_follows_numpy_through_float16_overflows(seed):
    """The guard may skip an overflow or take it at its true size, and the model does likewise."""
    rng = np.random.default_rng(seed)
    pair, view = nestings.draw(rng, 1 + seed % 3), VIEWS[seed % 2]
    tx = optx.skip_nonfinite(pair.tx)

    def half_step(grads, params, state):
        return view(tx, jax.tree.map(jnp.float16, grads), params, state)

    step = on(("cuda", "tpu")[seed // 2 % 2], half_step)
    params, expected, model = jax.tree.map(np.float32, nestings.START), nestings.START, {}
    state = tx.init(params)
    for i in range(8):
        g = {k: np.round(16 * rng.normal(size=2)) / 16 for k in nestings.LEAVES}
        for x in g.values():
            x[0] = {2: np.nan, 5: 2.0**17}.get(i, x[0])
        params, state = step(jax.tree.map(np.float32, g), params, state)
        if not optx.metrics(state)["skip_nonfinite/skipped"]:
            expected = nestings.moved(expected, pair.model(g, expected, model))
    assert_close(params, expected, 1e-3, 1e-4)


@pytest.mark.quick("kahan-through_step")
@pytest.mark.parametrize("view", VIEWS, ids=lambda view: view.__name__)
@pytest.mark.parametrize("remedy", ["kahan", "master_weights", "stochastic_rounding"])
def test_steps_below_the_spacing_still_add_up(remedy, view):
    """With its casts removed, a remedy could believe that nothing was lost to rounding."""
    tx = getattr(optx, remedy)(optx.sgd(2.0**-11))

    def run(params):
        grads = -jnp.ones(params.shape)
        return lax.fori_loop(0, 512, lambda _, c: view(tx, grads, *c), (params, tx.init(params)))[0]

    new = on("cuda", run)(jnp.ones(256, jnp.bfloat16))
    assert np.mean(np.float32(new)) == pytest.approx(1.25, abs=0.01)


GUARDS = {
    "loss_scale": optx.loss_scale,
    "skip_nonfinite": optx.skip_nonfinite,
    "skip_spikes": optx.skip_spikes,
}
INNER = {
    "master": lambda: optx.master_weights(
        optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(0.1))
    ),
    "plain": lambda: optx.adamw(0.1),
}


@pytest.mark.quick("loss_scale-master")
@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize("guard", GUARDS)
def test_a_float16_overflow_is_skipped_or_taken_at_its_true_size(guard, inner):
    tx, params = GUARDS[guard](INNER[inner]()), jnp.ones(2, jnp.float16)
    scale, slope = 2.0**15, np.array([4, 1], np.float32)

    def step(params, state, slope):
        grads = jax.grad(lambda p: jnp.sum(scale * slope * p.astype(jnp.float32)))(params)
        return tx.step(grads, params, state)

    new, state = on("cuda", step)(params, tx.init(params), slope)
    (nu,) = (x for path, x in jax.tree.leaves_with_path(state) if "'nu'" in str(path))
    assert is_finite((new, nu))
    if optx.metrics(state)[f"{guard}/skipped"]:
        assert_same_bits((new, nu), (params, np.zeros(2, np.float32)))
    else:
        g = slope * (1 if guard == "loss_scale" else scale)
        g = g / np.linalg.norm(g) if inner == "master" else g
        assert_close(nu, 0.001 * g**2, 1e-4, 0)


@pytest.mark.full  # the catalogue's SOAP and tests/rules/test_soap.py cover its products
def test_soap_solves_badly_scaled_least_squares_with_a_tpus_products():
    hessian, truth = (x.astype(np.float32) for x in least_squares(32, 1e-3))
    tx = optx.soap(optx.cosine_decay_schedule(1e-2, 1000), weight_decay=0.0)

    def solve(w):
        def step(_, carry):
            return tx.step(jnp.matmul(hessian, carry[0] - truth, precision="highest"), *carry)

        return lax.fori_loop(0, 1000, step, (w, tx.init(w)))[0]

    assert np.abs(on("tpu", solve)(jnp.zeros((32, 32))) - truth).max() < 1e-4
