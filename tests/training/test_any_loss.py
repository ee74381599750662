"""`make_step` on losses as people write them: its derivatives and effects are JAX's."""

import functools
import warnings

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import io_callback
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx
from optx import make_step
from tests.helpers import DEFAULT_FUSIONS, assert_close, random_tree
from tests.training.models import (
    LAYERS,
    WIDTH,
    assert_ordinary,
    block,
    inputs,
    ordinary_step,
    passes,
    run,
    small,
    small_loss,
)
from tests.versions import IS_OLD, make_mesh, needs_new_jax, set_mesh, shard_map

ADAMW = optx.adamw(0.05, eps=1e-3)
CLIPPED = optx.chain(optx.clip_by_global_norm(0.1), ADAMW)
SGD = optx.sgd(1.0)


def with_backward(rule):
    """The identity, whose cotangent goes through `rule`."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, grad: (rule(grad),))
    return identity


clip_backward = with_backward(lambda grad: jnp.clip(grad, -0.01, 0.01))
straight_through = jax.custom_jvp(lambda x: jnp.round(4 * x) / 4)
straight_through.defjvp(lambda x, dx: (straight_through(*x), *dx))


def random_loss(rng, log):
    """Two scans in a row, each with random twists inside the block and around the loop."""

    def some(options, count):
        return [options[i] for i in rng.choice(len(options), count)]

    def logged(grad):
        io_callback(lambda: log.append(1), None)
        return grad

    inside = [
        lambda x, p, w: clip_backward(x),
        lambda x, p, w: x + straight_through(w["b"]),
        lambda x, p, w: x * lax.stop_gradient(w["b"]),
        lambda x, p, w: x + lax.stop_gradient(jnp.linalg.norm(p["zero"])),
        lambda x, p, w: x * p["gain"],
        lambda x, p, w: x + p["first"]["b"][0],
        lambda x, p, w: jax.checkpoint(jnp.sin)(x),
        lambda x, p, w: lax.scan(lambda x, _: (x + w["b"] / 2, None), x, length=2)[0],
        lambda x, p, w: lax.cond(w["b"][0] > 0, jnp.sin, jnp.cos, x),
    ]
    before = [
        lambda w: w,
        lambda w: w,
        lambda w: jax.tree.map(lambda x: x.astype(jnp.bfloat16), w),
        lambda w: w | {"w": w["w"].mT},
        lambda w: w | {"w": lax.stop_gradient(w["w"])},
        lambda w: w | {"b": 2 * w["b"]},
    ]

    def stage(name):
        twists, (prepare,) = some(inside, 2), some(before, 1)
        (around,) = some([lambda f: f, jax.jit, jax.jit, jax.checkpoint], 1)
        (keep,) = some([lambda f: f, jax.checkpoint], 1)
        reverse, unroll, has_effect = (
            rng.random() < 0.5,
            int(rng.integers(1, 3)),
            rng.random() < 0.15,
        )
        if has_effect:  # JAX cannot redo an effect in a checkpoint
            around, keep, twists = jax.jit, lambda f: f, [lambda x, p, w: with_backward(logged)(x)]

        def apply(p, x):
            def layer(x, w):
                for twist in twists:
                    x = twist(x, p, jax.tree.map(lambda x: x.astype(jnp.float32), w))
                return block(x, w)[0], x.mean()

            x, means = lax.scan(keep(layer), x, prepare(p[name]), reverse=reverse, unroll=unroll)
            return x + means @ jnp.arange(LAYERS) / 10

        return around(apply)

    stages = [stage(name) for name in ("first", *some(["first", "second", "second", "second"], 1))]
    return lambda p, x: jnp.mean(functools.reduce(lambda x, f: f(p, x), stages, x) ** 2)


@pytest.mark.quick("0")
@pytest.mark.parametrize("seed", range(30))
def test_a_random_loss(seed):
    log, tx = [], [ADAMW, CLIPPED, optx.accumulate(CLIPPED, 2)][seed % 3]
    loss = random_loss(np.random.default_rng(seed), log)
    params = {"first": small(), "second": small(), "gain": jnp.ones(WIDTH), "zero": jnp.zeros(2)}
    results = []
    for make in (make_step, ordinary_step):
        with warnings.catch_warnings(), jax.checking_leaks():
            warnings.filterwarnings("ignore", "make_step holds")
            results.append(run(make(loss, tx), params, tx.init(params), inputs(2)))
        jax.effects_barrier()
        results[-1] = results[-1], len(log)
        log.clear()
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results[0][0][0]))
    assert_close(*results, 2e-3, 2e-4)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        y = nn.BatchNorm(use_running_average=False)(nn.Dense(x.shape[-1])(x))
        return x + nn.Dropout(0.1, deterministic=False)(jnp.tanh(y)), None


def linen(layer, axis, x):
    axes, rngs = {"params": axis, "batch_stats": 0}, {"params": True, "dropout": True}
    model = nn.scan(layer, variable_axes=axes, split_rngs=rngs, length=16)()
    variables = jax.jit(model.init)(jax.random.key(0), x, None)

    def loss(params, x):
        (y, _), stats = model.apply(
            variables | {"params": params},
            x,
            None,
            rngs={"dropout": jax.random.key(1)},
            mutable="batch_stats",
        )
        return jnp.mean(y**2), stats

    return variables["params"], loss


def with_nnx(x):
    def layer(rngs):
        width = x.shape[-1]
        parts = nnx.Linear(width, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs)
        return nnx.Sequential(*parts, nnx.Dropout(0.1, rngs=rngs))

    graph, params, rest = nnx.split(nnx.vmap(layer)(nnx.Rngs(0).split(16)), nnx.Param, ...)
    forward = nnx.scan(lambda x, f: x + jnp.tanh(f(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)

    def loss(params, x):
        model = nnx.merge(graph, params, rest, copy=True)
        return jnp.mean(forward(x, model) ** 2), nnx.state(model, (nnx.BatchStat, nnx.RngCount))

    return params, loss


MODELS = {
    "linen": functools.partial(linen, Block, 0),
    "linen-remat": functools.partial(linen, nn.remat(Block), 0),
    "linen-second-axis": functools.partial(linen, nn.remat(Block), 1),
    "nnx": with_nnx,
}


@pytest.mark.quick("linen-second-axis-clip", "nnx-adamw")
@pytest.mark.parametrize("tx", [ADAMW, CLIPPED], ids=["adamw", "clip"])
@pytest.mark.parametrize("name", MODELS)
@needs_new_jax
def test_an_unchanged_flax_model_saves_memory(name, tx):
    x = random_tree(shapes=(4, 256))
    params, loss = MODELS[name](x)
    steps = jax.jit(make_step(loss, tx, has_aux=True), donate_argnums=(0, 1))
    compiled = steps.lower(params, tx.init(params), x).compile(DEFAULT_FUSIONS)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    assert compiled.memory_analysis().temp_size_in_bytes < 0.5 * size
    expected = jax.jit(ordinary_step(loss, tx, True))(params, tx.init(params), x)
    assert_close(compiled(params, tx.init(params), x), expected, 1e-3, 1e-3)


def test_8_bit_state_finds_its_scales_with_the_norm_on_any_axis():
    def loss(w, x):
        return lax.scan(lambda total, z: (total + jnp.sum(z[0] * z[1]), None), 0.0, (w.T, x))[0]

    tx = optx.chain(optx.clip_by_global_norm(1e9), optx.adam(0.1, state_dtype="int8"))
    grads = [random_tree(seed, shapes=(16, 20)) for seed in range(2)]
    assert not assert_ordinary(loss, tx, jnp.ones((20, 16)), grads)
    assert IS_OLD or passes(loss, tx, jnp.ones((20, 16)), grads[0]) == 2


def test_a_long_scan_over_tiny_parameters_is_left_alone():
    def loss(controls):
        return lax.scan(lambda x, u: (jnp.sin(x + u), None), jnp.zeros(20), controls)[0].sum()

    assert passes(loss, CLIPPED, jnp.ones((500, 20))) == 1


def test_custom_derivatives_are_those_of_jax():
    helper = jax.jit(with_backward(lambda grad: jnp.clip(grad, -1, 1)))
    step = make_step(lambda p: 5 * helper(p) + 5 * helper(p), SGD)
    assert jax.jit(step)(jnp.zeros(()), SGD.init(jnp.zeros(())))[0] == -2

    def closing_over(p, x):
        size = jnp.abs(x).max()
        return with_backward(lambda grad: grad * size)(small_loss(p, x))

    assert not assert_ordinary(closing_over, ADAMW, small(), inputs(1))


@needs_new_jax  # the XLA of JAX 0.5.3 merges the two draws under any `jit`
def test_two_random_numbers_differ():
    def loss(p):
        return p, [lax.rng_uniform(0.0, 1.0, ()) for _ in range(2)]

    step = jax.jit(make_step(loss, SGD, has_aux=True))
    first, second = step(jnp.zeros(()), SGD.init(jnp.zeros(())))[2][1]
    assert first != second


def keeping(statistic):
    def update(grads, state, params=None):
        return jax.tree.map(jnp.negative, grads), statistic(grads["w"])

    return optx.GradientTransformation(lambda params: statistic(params["w"]), update)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda g: (abs(g) > 1000).max(),
        lambda g: (abs(1e4 * g).astype(jnp.int32).astype(jnp.int8)).max(),
        lambda g: abs(1e4 * g).astype(jnp.int8).max(0),
        lambda g: jnp.split(g, 1)[0],
    ],
)
def test_a_statistic_of_a_stack(statistic):
    assert_ordinary(small_loss, keeping(statistic), small(), inputs(1))


@pytest.mark.quick("float8_e4m3fn")
@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fn", "float8_e5m2fnuz", "float8_e5m2", "float4_e2m1fn", "int4"]
)
def test_a_maximum_in_a_dtype_that_may_have_no_infinity(dtype):
    """Every value is negative, so a maximum that starts from zero is wrong too."""

    def loss(w):
        return lax.scan(lambda total, layer: (total - 3 * layer.sum(), None), 0.0, w["w"])[0]

    tx, params = keeping(lambda g: g.astype(dtype).max().astype(float)), small()
    assert jax.jit(make_step(loss, tx))(params, tx.init(params))[1] == -3


def test_keywords_go_where_they_are_named():
    def loss(p, train=False, weight=1.0):
        return p * weight * (3 if train else 1)

    p, window = jnp.zeros(()), optx.accumulate(SGD, 2, weighted=True)
    for tx in (SGD, optax.chain(optax.sgd(1.0))):
        assert make_step(loss, tx)(p, tx.init(p), train=True)[0] == -3
    assert make_step(loss, window)(p, window.init(p), weight=2.0, flush=True)[0] == -2
    assert make_step(lambda p, **k: p * k["gain"], SGD)(p, SGD.init(p), gain=2.0)[0] == -2
    with pytest.raises(TypeError, match="trian="):
        make_step(loss, SGD)(p, SGD.init(p), trian=True)


@pytest.mark.parametrize(
    "tx",
    [optx.skip_spikes(ADAMW, watch="value"), optx.chain(ADAMW, optx.reduce_on_plateau())],
    ids=["spikes", "plateau"],
)
def test_the_step_supplies_its_own_loss(tx):
    start = small(), tx.init(small()), *inputs(1)
    expected = ordinary_step(small_loss, tx)(*start, value=small_loss(start[0], start[2]))
    assert_close(jax.jit(make_step(small_loss, tx))(*start), expected, 1e-4)


def test_a_supplied_loss_does_not_change_what_a_guard_watches():
    tx, p = optx.skip_spikes(optx.chain(SGD, optx.reduce_on_plateau())), jnp.ones(())
    assert not make_step(jnp.square, tx)(p, tx.init(p))[1]["skip_spikes"].watches_value


def test_a_line_search_from_optax():
    tx, p = optax.lbfgs(), jnp.zeros(2)
    p, _, _ = run(make_step(lambda p, x: jnp.sum((p - x) ** 2), tx), p, tx.init(p), [3.0] * 3)
    assert_close(p, np.full(2, 3.0))


def test_a_loss_that_scales_itself():
    tx, p = optx.loss_scale(SGD), jnp.ones(())
    with pytest.raises(ValueError, match="scales the loss itself"):
        make_step(lambda p, s: optx.scale_loss(p, s), tx)(p, tx.init(p), tx.init(p))


def test_a_rate_of_dropout_does_not_train():
    model = eqx.nn.Dropout(0.5), jnp.ones(8)
    step = make_step(lambda m: m[0](m[1], key=jax.random.key(0)).sum(), SGD)
    assert step(model, SGD.init(model))[0][0].p == 0.5


def rows_and_layers(params, ids):
    return small_loss(params["layers"], optx.take_rows(params["table"], ids))


@pytest.mark.quick("pmap", "shard_map")
@pytest.mark.parametrize("kind", ["pmap", "vmap", "shard_map", "unchecked"])
def test_axis_name_averages(kind):
    params = {"layers": small(), "table": random_tree(shapes=(9, WIDTH))}
    start, ids = (params, CLIPPED.init(params)), jnp.array([1, 4, 4, 7])
    expected = jax.jit(make_step(rows_and_layers, CLIPPED))(*start, ids)
    step = make_step(rows_and_layers, CLIPPED, axis_name="data")
    if kind in ("pmap", "vmap"):
        both = getattr(jax, kind)(step, axis_name="data", in_axes=(None, None, 0))
        actual = jax.tree.map(lambda x: np.asarray(x)[1], both(*start, ids.reshape(2, 2)))
    else:
        mesh = make_mesh((2,), ("data",), (AxisType.Auto,))
        specs = {"in_specs": (P(), P(), P("data")), "out_specs": P()}
        both = shard_map(step, mesh=mesh, check_vma=kind == "shard_map", **specs)
        actual = jax.jit(both)(*start, ids)
    assert_close(actual, expected, 1e-4, 1e-5)


def test_replicas_do_not_drift_apart():
    def replicated(**axis):
        step = make_step(jnp.multiply, SGD, **axis)
        return jax.pmap(lambda p, x: step(p, SGD.init(p), x)[0], "i")(jnp.zeros(2), jnp.arange(2.0))

    with pytest.raises(ValueError, match=r"under pmap.*axis_name"):
        replicated()
    assert replicated(axis_name=()).tolist() == [0, -1]
    assert replicated(axis_name="i").tolist() == [-0.5, -0.5]


@needs_new_jax  # only the types of `shard_map` tell shards from replicas
def test_shards_are_not_averaged():
    step = make_step(lambda p: lax.all_gather(p, "i").prod(), SGD, axis_name="i")
    mesh = make_mesh((2,), ("i",), (AxisType.Auto,))
    specs = {"mesh": mesh, "in_specs": P("i"), "out_specs": P("i")}
    with pytest.raises(ValueError, match="may be shards"):
        shard_map(lambda p: step(p, SGD.init(p))[0], **specs)(jnp.ones(2))


def test_a_stack_that_is_split_by_layer():
    def loss(params, x):
        return small_loss(jax.sharding.reshard(params, P()), x)

    params, x = small(layers=4), *inputs(1)
    expected = ordinary_step(small_loss, SGD)(params, SGD.init(params), x)
    with set_mesh(make_mesh((2,), ("layers",))), pytest.warns(UserWarning, match="whole"):
        params = jax.device_put(params, P("layers"))
        assert_close(jax.jit(make_step(loss, SGD))(params, SGD.init(params), x), expected, 1e-4)
