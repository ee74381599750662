"""`make_step` with `scan_layers` gives the ordinary step's numbers and state."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx
from optx import make_step, scan_layers
from tests.helpers import (
    DEFAULT_FUSIONS,
    assert_close,
    needs_weight,
    random_tree,
    stack,
)
from tests.training.models import (
    LAYERS,
    TOKENS,
    WIDTH,
    assert_ordinary,
    block,
    inputs,
    language_loss,
    language_model,
    ordinary_step,
    passes,
    run,
    small,
    small_loss,
)
from tests.versions import IS_OLD, make_mesh, needs_new_jax, set_mesh, shard_map
from tests.wrappers import nestings

ADAMW = optx.adamw(0.05, eps=1e-3)
CLIPPED = optx.chain(optx.clip_by_global_norm(0.1), ADAMW)
INT8 = optx.adamw(0.05, state_dtype="int8")
STACKED = optx.by_path({"*w": "stacked"}, default="adamw")
MUON = optx.muon(0.05, muon_weight_dimension_numbers=STACKED, normalize_neurons=True)
BATCHES = [TOKENS, TOKENS[::-1], (TOKENS + 1) % 7]


@pytest.mark.quick("kahan-accumulate-scale", "partition", "prodigy", "skip_nonfinite")
def test_the_catalogue(tx, entry):
    if entry in ("muon", "muon-options"):  # they refuse a stack that has no route
        tx = optx.muon(**tx._fields() | {"muon_weight_dimension_numbers": STACKED})
    extra = {"weight": 2.0} if needs_weight(tx) else {}
    assert_ordinary(small_loss, tx, small(), inputs(4), value=1.0, **extra)


@pytest.mark.quick("0", "1")
@pytest.mark.parametrize("seed", range(16))
def test_a_random_nesting(seed):
    def loss(p, x):
        return small_loss({"w": p["a"], "b": p["b"]}, x * p["c"])

    params = dict(zip("ba", small().values()), c=jnp.ones(WIDTH))
    assert_ordinary(loss, nestings.draw(np.random.default_rng(seed), 3).tx, params, inputs(6))


CHAINS = {
    "adamw": (ADAMW, 1),
    "muon": (MUON, 1),
    "norms": (optx.record_norms(ADAMW), 1),
    "averages": (optx.chain(ADAMW, optx.lookahead(sync_period=2), optx.ema(0.5)), 1),
    "optax": (optax.adam(0.05, eps=1e-3), 1),
    "window": (optx.accumulate(optx.skip_nonfinite(CLIPPED), 2), 1),
    "lamb-in-window": (optx.accumulate(optx.lamb(0.05), 2), 1),
    "clip": (CLIPPED, 2),
    "guard-and-clip": (optx.loss_scale(optx.chain(optx.clip_by_global_norm(0.1), MUON)), 2),
    "clipped-updates": (optx.chain(ADAMW, optx.clip_by_global_norm(0.1)), 2),
    "guarded-window": (optx.skip_spikes(optx.accumulate(CLIPPED, 2)), 2),
}


@pytest.mark.quick("adamw", "muon", "window", "clip")
@pytest.mark.parametrize("name", CHAINS)
def test_tied_embeddings_around_a_stack_in_the_fewest_passes(name):
    (tx, expected), params = CHAINS[name], language_model()
    assert not assert_ordinary(language_loss, tx, params, BATCHES, tolerance=2e-4)
    assert IS_OLD or passes(language_loss, tx, params, TOKENS) == expected


def test_scan_layers_alone_is_a_scan():
    def loss(scan, params, x):
        x, sizes = scan(lambda x, w: (block(x, w)[0], x.sum()), x, params)
        return x.sum() + sizes @ jnp.arange(LAYERS)

    both = (
        jax.value_and_grad(loss, 1)(f, small(), *inputs(1)) for f in (scan_layers, jax.lax.scan)
    )
    assert_close(*both, 1e-4, 1e-4)


@pytest.mark.quick("16-True")
@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("layers", [2, 16])  # from 16, one 8-bit scale serves all the layers
def test_narrow_state_gets_the_ordinary_steps_noise_and_blocks(layers, is_guarded):
    """The gradients here are exact, so that no rounding can go the other way."""

    def loss(params, grads):
        def layer(total, pair):
            return total + jnp.sum(pair[0].astype(jnp.float32) * pair[1]), None

        return scan_layers(layer, 0.0, (params, grads))[0]

    tx = optx.stochastic_rounding(optx.chain(optx.clip(1.5), INT8))
    if is_guarded:
        tx = optx.skip_nonfinite(optx.chain(optx.clip_by_global_norm(1e9), tx))
    params = jnp.ones((layers, 20), jnp.bfloat16)
    grads = [random_tree(seed, shapes=params.shape) for seed in range(3)]
    grads[1] = grads[1].at[1, 1].set(jnp.inf if is_guarded else 0)
    ours, plain = (
        run(f(loss, tx), params, tx.init(params), grads) for f in (make_step, ordinary_step)
    )
    assert_close(ours[:2], plain[:2])  # which leaves no room for a code or a weight to differ
    assert IS_OLD or passes(loss, tx, params, grads[0]) == (2 if is_guarded or layers == 16 else 1)


def test_several_stacks_with_keys_outputs_shared_weights_and_aux():
    def loss(p, batch):
        x, key = batch

        def encode(carry, layer):
            (x, depth), (weights, key) = carry, layer
            x = block(x * jax.random.bernoulli(key, 0.8, x.shape), weights)[0] * p["shared"]
            return (x, depth + 1), x

        keys = jax.random.split(key, LAYERS)
        (_, depth), memory = scan_layers(encode, (x, 0), (p["encoder"], keys))
        y, _ = scan_layers(lambda y, z: block(y + z[1], z[0]), x, (p["decoder"], memory))
        return jnp.mean(y**2), {"depth": depth, "size": optx.global_norm(p)}

    params = {"encoder": small(), "decoder": small(), "shared": jnp.ones(WIDTH)}
    batches = [(x, jax.random.key(i)) for i, x in enumerate(inputs(3))]
    assert not assert_ordinary(loss, CLIPPED, params, batches, has_aux=True)


def test_a_frozen_stack_with_lora_under_vmap_and_jit():
    @jax.jit
    def model(p, x):
        def layer(x, w):
            return block(x, {"w": w["w"] + w["down"] @ w["up"], "b": w["b"]})

        return scan_layers(layer, x, p)[0]

    def loss(p, x):
        frozen = {name: p[name].astype(jnp.float32) for name in "wb"}
        return jnp.mean(jax.vmap(model, (None, 0))(p | frozen, x) ** 2)

    params = small(jnp.bfloat16) | random_tree(
        shapes={"down": (LAYERS, WIDTH, 2), "up": (LAYERS, 2, WIDTH)}
    )
    tx = optx.chain(optx.freeze(optx.by_path({"w": True, "b": True}, False)), ADAMW)
    assert not assert_ordinary(loss, tx, params, inputs(2))
    assert passes(loss, tx, params, *inputs(1)) == 1


@pytest.mark.parametrize("depth", [1, 2])
@needs_new_jax  # on JAX 0.5.3, `jax.grad` itself gives NaN here
def test_a_statistic_in_the_carry_is_not_differentiated(depth):
    """The norm of zero has no derivative, and every layer adds zero here."""

    def layer(carry, weights):
        x, _ = block(carry[0], weights)
        return (x, carry[1] + jnp.linalg.norm(x - carry[0])), None

    def loss(params, x):
        carry = x, jnp.linalg.norm(params["gain"])
        for layers in params["stacks"]:
            carry, _ = scan_layers(layer, carry, layers)
        return jnp.mean(carry[0] ** 2), carry[1]

    params = jax.tree.map(jnp.zeros_like, {"stacks": [small()] * depth, "gain": jnp.ones(2)})
    assert not assert_ordinary(loss, ADAMW, params, inputs(1), has_aux=True)


def test_a_carry_that_no_parameter_changes_needs_no_derivative():
    def layer(carry, weights):
        size = jax.lax.while_loop(lambda x: x < 2, lambda x: 1.5 * x, carry[1]) / 2
        return (block(carry[0] * size, weights)[0], size), None

    def loss(params, x):
        return jnp.mean(scan_layers(layer, (x, jnp.ones(())), params)[0][0] ** 2)

    assert not assert_ordinary(loss, ADAMW, small(), inputs(1))


def test_a_custom_derivative_reaches_a_carry_that_the_value_ignores():
    """As a mixture of experts attaches its balancing loss."""
    attach = jax.custom_vjp(lambda x, penalty: x)
    attach.defvjp(lambda x, penalty: (x, None), lambda _, grad: (grad, jnp.ones(())))

    def layer(carry, weights):
        return (block(carry[0], weights)[0], carry[1] + jnp.sum(weights["b"] ** 2)), None

    def loss(params, x):
        return jnp.mean(attach(*scan_layers(layer, (x, 0.0), params)[0]) ** 2)

    assert not assert_ordinary(loss, ADAMW, small(), inputs(1))


def test_layers_with_static_leaves_and_gates_too_small_for_a_warning():
    def loss(params, x):
        layers = params["layers"], jax.nn.softmax(params["gates"]), jnp.sin
        return jnp.mean(scan_layers(lambda x, z: block(z[2](x) * z[1], z[0]), x, layers)[0] ** 2)

    params = {"layers": small(), "gates": jnp.ones(LAYERS)}
    assert not assert_ordinary(loss, ADAMW, params, inputs(1))


@needs_new_jax
def test_a_loss_with_a_mutable_array_of_its_own():
    def loss(params, x):
        log, value = jax.new_ref(jnp.zeros(())), small_loss(params, x)
        log[...] = jax.lax.stop_gradient(value)
        return value, log[...]

    (warning,) = assert_ordinary(loss, ADAMW, small(), inputs(1), has_aux=True)
    assert "side effects" in warning


def scaled_first(p, x):
    return small_loss(p | {"w": 2 * p["w"]}, x)


WHOLE = {
    "lamb": (small_loss, optx.lamb(0.05), "lamb needs all the layers"),
    "optax": (small_loss, optax.lamb(0.05), "another library"),
    "penalty": (
        lambda p, x: small_loss(p, x) + jnp.sum(p["w"] ** 2),
        CLIPPED,
        "'w', since.*outside",
    ),
    "twice": (lambda p, x: small_loss(p, x) + small_loss(p, -x), ADAMW, "scans it twice"),
    "changed": (scaled_first, CLIPPED, "'w', since the loss changes it"),
    "checkpoint": (jax.checkpoint(small_loss), ADAMW, "inside a checkpoint"),
    "nested": (
        lambda p, x: jax.lax.map(functools.partial(small_loss, p), x).sum(),
        ADAMW,
        "a scan",
    ),
}


@pytest.mark.quick("lamb", "penalty", "changed")
@pytest.mark.parametrize("name", WHOLE)
def test_a_leaf_that_needs_its_whole_gradient_takes_the_ordinary_route(name):
    loss, tx, reason = WHOLE[name]
    warned = assert_ordinary(loss, tx, small(), inputs(2))
    assert bool(warned) != IS_OLD  # an old JAX has no other route
    if warned:
        with pytest.warns(UserWarning, match=reason):
            jax.eval_shape(make_step(loss, tx), small(), tx.init(small()), *inputs(1))


def test_a_weight_and_a_flush_reach_the_links():
    tx = optx.accumulate(CLIPPED, 5, weighted=True, state_dtype="bfloat16")
    assert_ordinary(small_loss, tx, small(), inputs(1), tolerance=1e-2, weight=3.0, flush=True)


@pytest.mark.quick("clip-*")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("name", ["clip", "muon", "window"])
def test_on_a_mesh(name, axis_type):
    def loss(params, x):
        def layer(x, w):  # gathers one layer at a time
            if axis_type == AxisType.Explicit:
                w = jax.sharding.reshard(w, P())
            return block(x, w)

        return jnp.mean(scan_layers(layer, x, params)[0] ** 2)

    tx, batches = CHAINS[name][0], [x[:4] for x in inputs(2)]
    expected = run(ordinary_step(small_loss, tx), small(), tx.init(small()), batches)
    with set_mesh(make_mesh((2,), ("data",), (axis_type,))):
        params = jax.device_put(small(), P(None, "data"))
        actual = run(
            make_step(loss, tx), params, tx.init(params), jax.device_put(batches, P("data"))
        )
    assert_close(actual, expected, 2e-4, 2e-4)
    assert actual[0]["w"].sharding.is_equivalent_to(params["w"].sharding, 3)


def test_under_shard_map():
    def loss(params, x):
        return jax.lax.pmean(small_loss(params, x), "data")

    mesh, batches = make_mesh((2,), ("data",), (AxisType.Auto,)), [x[:4] for x in inputs(2)]
    # An old `shard_map` does not sum the gradients of shared parameters, so the step must.
    step = make_step(small_loss, CLIPPED, axis_name="data") if IS_OLD else make_step(loss, CLIPPED)
    step = shard_map(step, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
    start = small(), CLIPPED.init(small())
    assert_close(
        run(step, *start, batches), run(ordinary_step(small_loss, CLIPPED), *start, batches), 1e-4
    )


@pytest.mark.full  # test_rows.py differentiates a step that is cut into parts too
def test_under_vmap_scan_and_grad():
    def final_loss(make, rate):
        tx = optx.chain(optx.clip_by_global_norm(0.1), optx.adam(rate, eps=1e-3))

        def step(carry, x):
            *carry, value = make(small_loss, tx)(*carry, x)
            return carry, value

        return jax.lax.scan(step, [small(), tx.init(small())], stack(inputs(3)))[1][-1]

    def sweep(make):
        loss, rates = functools.partial(final_loss, make), jnp.array([0.01, 0.05])
        return jax.vmap(loss)(rates), jax.grad(loss)(0.05)

    assert_close(sweep(make_step), sweep(ordinary_step), 1e-3)


def test_without_jit_and_without_a_stack():
    step = make_step(lambda p, x: (p["w"] * x + p["b"]) ** 2, optx.sgd(0.25))
    params = {"w": jnp.ones(()), "b": 1.0, "name": "line"}
    params, _, value = step(params, optx.sgd(0.25).init(params), 2.0)
    assert (params, value) == ({"w": -2, "b": -0.5, "name": "line"}, 9)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@needs_new_jax
def test_no_array_as_large_as_the_stack_is_held(dtype):
    params, tx = small(dtype, layers=32, width=64), optx.skip_nonfinite(CLIPPED)
    step = jax.jit(make_step(small_loss, tx), donate_argnums=(0, 1))
    compiled = step.lower(params, tx.init(params), *inputs(1, 64)).compile(DEFAULT_FUSIONS)
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * params["w"].size


def test_mistakes():
    params, state = small(), ADAMW.init(small())
    with pytest.raises(TypeError, match=r"takes \(loss, tx\)"):
        make_step(ADAMW, small_loss)
    with pytest.raises(TypeError, match="state was passed as params"):
        make_step(small_loss, ADAMW)(state, params, *inputs(1))
    with pytest.raises(TypeError, match="pass has_aux=True"):
        make_step(lambda p: (1.0, {}), ADAMW)(params, state)
    with pytest.raises(TypeError, match=r"must return \(loss, aux\)"):
        make_step(lambda p: 1.0, ADAMW, has_aux=True)(params, state)
    with pytest.raises(TypeError, match=r"return \(carry, None\)"):
        scan_layers(lambda x, w: x, jnp.ones(2), params)
    with pytest.raises(ValueError, match="layers has no arrays"):
        scan_layers(block, jnp.ones(2), [1.0, 2.0])


def test_a_whole_step_on_float16_weights_needs_a_loss_scale():
    tx, params = optx.sgd(0.1), jnp.ones(2, jnp.float16)
    with pytest.raises(ValueError, match=r"optx\.loss_scale"):
        optx.make_step(jnp.sum, tx)(params, tx.init(params))


def test_a_python_number_trains_even_if_jit_did_not_trace_it():
    def fit():
        params = {"w": jnp.ones(()), "bias": 0.0}
        return optx.make_step(lambda p: p["w"] + p["bias"], tx)(params, tx.init(params))[0]

    tx = optx.sgd(0.5)
    assert fit() == jax.jit(fit)() == {"w": 0.5, "bias": -0.5}
