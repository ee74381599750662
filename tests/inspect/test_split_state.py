"""`state_shardings(split=)`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import (
    assert_close,
    assert_offloaded,
    gradients,
    random_tree,
    train,
)
from tests.versions import make_mesh, set_mesh


def mesh_of(kind=AxisType.Auto, **sizes):
    return make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


SPLIT = {
    "adamw": optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(0.1), optx.ema()),
    "int8": optx.adamw(0.1, state_dtype="int8"),
    "adafactor": optx.adafactor(0.1, 16, momentum=0.9),
    "offload": optx.offload(optx.adamw(0.1)),
    "optax": optx.chain(optax.adamw(0.1)),
    "soap": optx.soap(0.1),
}


@pytest.mark.parametrize("name", SPLIT)
def test_each_of_four_devices_holds_a_quarter_of_gpt2s_state(name):
    shapes = {"wte": (50257, 768), "fc": (768, 3072), "proj": (768, 768), "b": (768,), "odd": (3,)}
    params = {k: jax.ShapeDtypeStruct(shape, jnp.float32) for k, shape in shapes.items()}
    tx, replicated = SPLIT[name], NamedSharding(mesh_of(data=4), P())
    shardings = jax.tree.leaves(optx.state_shardings(tx, params, replicated, split="data"))
    arrays = jax.tree.leaves(jax.eval_shape(tx.init, params))
    held = sum(
        np.prod(s.shard_shape(x.shape)) * x.dtype.itemsize for s, x in zip(shardings, arrays)
    )
    assert 0.25 <= held / sum(x.size * x.dtype.itemsize for x in arrays) < 0.255


@pytest.mark.quick("int8-*")
@pytest.mark.parametrize(
    "name, kind",
    [("int8", AxisType.Explicit), ("adafactor", AxisType.Auto), ("offload", AxisType.Auto)],
)
def test_split_state_trains_as_whole_state_does(name, kind):
    tx, shapes = SPLIT[name], {"wte": (37, 16), "odd": (3,)}
    replicated = NamedSharding(mesh_of(kind, data=4), P())
    start, grads = random_tree(shapes=shapes), gradients(2, shapes=shapes)
    shardings = optx.state_shardings(tx, start, replicated, split="data")
    params = jax.device_put(start, replicated)
    state = jax.jit(tx.init, out_shardings=shardings)(params)
    step = jax.jit(tx.step, out_shardings=(replicated, shardings))
    for g in grads:
        params, state = step(jax.device_put(g, replicated), params, state)
    assert_close(params, train(tx, start, grads)[0])
    wide = [x for x in jax.tree.leaves(state) if x.shape == (37, 16)]
    assert {x.addressable_shards[0].data.shape for x in wide} == {(37, 4)}
    if name == "offload":
        assert_offloaded(state)


@pytest.mark.parametrize(
    "shape, given, split, expected",
    [
        ((8, 6), P("model"), "data", P("model", "data")),
        ((8, 3), P("model"), "data", P(("model", "data"), None)),
        ((6, 3), P("model"), "data", P("model")),
        ((8, 8), P(None, "data"), "data", P(None, "data")),
        ((6, 4), P(), ("data", "model"), P(None, ("data", "model"))),
        ((8, 6), P("model"), ("data", "model"), P("model", "data")),
        ((), P(), "data", P()),
    ],
)
def test_a_split_adds_to_the_parameters_own_sharding(shape, given, split, expected):
    mesh, tx, params = mesh_of(data=2, model=2), optx.adam(0.1), np.ones(shape, np.float32)
    shardings = optx.state_shardings(tx, params, NamedSharding(mesh, given), split=split)
    assert shardings["adam"].slots["mu"] == NamedSharding(mesh, expected)
    with set_mesh(mesh):
        assert optx.state_shardings(tx, params, given, split=split)["adam"].slots["mu"] == expected


def test_specs_under_a_mesh_keep_offloaded_state_on_the_host():
    tx, params = optx.offload(optx.adam(0.1)), np.ones(4, np.float32)
    with set_mesh(mesh_of(data=4)):
        shardings = optx.state_shardings(tx, params, P(), split="data")
        assert_offloaded(jax.jit(tx.init, out_shardings=shardings)(params))


def test_a_guards_history_is_not_split():
    tx, replicated = optx.skip_spikes(optx.sgd(0.1)), NamedSharding(mesh_of(data=4), P())
    shardings = optx.state_shardings(tx, np.ones(128, np.float32), replicated, split="data")
    assert set(jax.tree.leaves(shardings)) == {replicated}


def test_bad_splits():
    tx, params, replicated = optx.adam(0.1), jnp.ones(4), NamedSharding(mesh_of(data=4), P())
    for sharding, split, message in [
        (replicated, "batch", r"'batch'.*\['data'\]"),
        (replicated, 0, "split must be"),
        (P(), "data", "NamedSharding"),
        (params.sharding, "data", "NamedSharding"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            optx.state_shardings(tx, params, sharding, split=split)
