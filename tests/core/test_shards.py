"""Inside `shard_map`, a link that needs a whole leaf or a global norm is told how, or refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import on_devices
from tests.versions import IS_OLD, needs_new_jax, shard_map

SGD = optx.sgd(1.0)
CLIP = optx.clip_by_global_norm(1.0)


def updates_on_shards(tx, grads):
    return on_devices(lambda g: tx.update(g, tx.init(g), g)[0], grads)


@needs_new_jax  # whose types tell a shard from a replica
def test_a_clip_on_shards_must_say_what_they_are():
    grads = jnp.array([1.0, 2, 2, 4])
    for tx in (CLIP, optx.skip_nonfinite(SGD), optx.skip_spikes(SGD), optx.loss_scale(SGD)):
        with pytest.raises(ValueError, match=r"axis_name=\(\)"):
            updates_on_shards(tx, grads)


def test_a_clip_on_shards_takes_the_norm_that_it_is_told_to():
    grads = jnp.array([1.0, 2, 2, 4])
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
    if not IS_OLD:  # there, no type tells a shard from a replica
        with pytest.raises(ValueError, match="needs whole leaves"):
            updates_on_shards(tx, grads)
    apart = updates_on_shards(optx.skip_nonfinite(tx, axis_name=()), grads)
    alone = tx.update(grads[:2], tx.init(grads[:2]), grads[:2])[0]
    np.testing.assert_allclose(apart[:2], alone, rtol=1e-4)


@pytest.mark.parametrize("tx", [optx.adam(0.5), optx.lookahead(optx.sgd(0.5))], ids=["adam", "sgd"])
def test_init_and_a_step_in_one_shard_map(tx):
    """Unlike `on_devices`, this leaves JAX's check of replication on in every version."""
    specs = {"mesh": jax.sharding.Mesh(jax.devices()[:4], ("x",)), "in_specs": P("x")}
    step = shard_map(lambda p: tx.step(p, p, tx.init(p))[0], **specs, out_specs=P("x"))
    np.testing.assert_allclose(jax.jit(step)(jnp.ones(4)), 0.5, rtol=1e-5)
