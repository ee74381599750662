"""A norm or a matrix covers the elements that it should."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.defaults.shared import run

SGD, CLIP = optx.sgd(1.0), optx.clip_by_global_norm(1.0)
FREEZERS = {
    "partition": optx.partition({"on": SGD, "off": optx.set_to_zero()}, ["on", "off"]),
    "freeze": optx.chain(optx.freeze([False, True]), SGD),
    "last": optx.chain(SGD, optx.freeze([False, True])),
    "masked": optx.chain(SGD, optx.masked(optx.set_to_zero(), [False, True])),
    "part": optx.chain(optx.freeze([False, np.array([True])]), SGD),
}


@pytest.mark.parametrize("name", FREEZERS)
@pytest.mark.parametrize(
    ("around", "frozen"),
    [
        (lambda tx: optx.chain(CLIP, tx), 100.0),
        (lambda tx: optx.chain(optax.clip_by_global_norm(1.0), tx), 100.0),
        (lambda tx: optx.skip_nonfinite(optx.accumulate(optx.chain(CLIP, tx), 1)), np.nan),
    ],
    ids=["clip", "optax", "guard"],
)
def test_frozen_leaves_count_in_no_norm_or_guard(name, around, frozen):
    tx, params, grads = (
        around(FREEZERS[name]),
        [jnp.zeros(1)] * 2,
        [jnp.ones(1), jnp.full(1, frozen)],
    )
    assert np.ravel(tx.step(grads, params, tx.init(params))[0]).tolist() == [-1, 0]
    assert np.ravel(tx.update(grads, tx.init(params), params)[0]).tolist() == [-1, 0]


def on_devices(function, *arrays):
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("x",))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")))(
        *arrays
    )


def updates_on_shards(tx, grads):
    return on_devices(lambda g: tx.update(g, tx.init(g), g)[0], grads)


def test_a_clip_on_shards_must_say_what_they_are():
    grads = jnp.array([1.0, 2, 2, 4])
    for tx in (CLIP, optx.skip_nonfinite(SGD), optx.skip_spikes(SGD), optx.loss_scale(SGD)):
        with pytest.raises(ValueError, match=r"axis_name=\(\)"):
            updates_on_shards(tx, grads)
    for axis_name, expected in (("x", grads / 5), ((), np.ones(4))):
        tx = optx.clip_by_global_norm(1.0, axis_name=axis_name)
        np.testing.assert_allclose(updates_on_shards(tx, grads), expected, rtol=1e-6)


class normalised(optx.Rule):
    @staticmethod
    def apply(g, p, slots, h):
        return -g / jnp.linalg.norm(g)


@pytest.mark.parametrize(
    "tx",
    [f(0.1) for f in (optx.lamb, optx.lars, optx.muon, optx.adaptive_grad_clip, optx.adafactor)]
    + [normalised()],
    ids=lambda tx: type(tx).__name__,
)
def test_a_rule_that_needs_whole_leaves_refuses_shards(tx):
    grads = jnp.arange(1.0, 17).reshape(8, 2)
    with pytest.raises(ValueError, match="needs whole leaves"):
        updates_on_shards(tx, grads)
    apart = updates_on_shards(optx.skip_nonfinite(tx, axis_name=()), grads)
    alone = tx.update(grads[:2], tx.init(grads[:2]), grads[:2])[0]
    np.testing.assert_allclose(apart[:2], alone, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_replicas_are_whole_and_agree_after_a_sync_wherever_they_started(dtype):
    tx = optx.lookahead(optx.chain(CLIP, optx.lamb(0.1)), 2, 0.7, momentum=0.9, axis_name="x")
    start = jnp.arange(1.0, 9, dtype=dtype)
    params = on_devices(lambda p: run(tx, p, p, 2)[0], start).reshape(4, 2)
    assert (params == params[0]).all() and (params[0] < jnp.array([4, 5])).all()


@pytest.mark.parametrize("through", ["step", "update"])
def test_muon_reads_an_equinox_weight_with_its_outputs_first(through):
    layer = eqx.nn.Linear(2, 8, use_bias=False, key=jax.random.key(0))
    ours = run(optx.muon(0.1), layer, layer, 1, through)[0].weight
    np.testing.assert_allclose(ours.T, run(optx.muon(0.1), *[layer.weight.T] * 2, 1)[0], atol=1e-5)


@pytest.mark.parametrize("through", ["step", "update"])
def test_a_sync_ends_in_a_set_that_is_not_convex(through):
    sphere = optx.project(lambda p: p / jnp.linalg.norm(p))
    tx = optx.chain(SGD, sphere, optx.lookahead(sync_period=2))
    params, _ = run(tx, jnp.array([1.0, 0]), jnp.array([0, 5.0]), 2, through)
    assert jnp.linalg.norm(params) == pytest.approx(1, abs=1e-6)
