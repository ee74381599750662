import pickle

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import assert_close, assert_same_bits, gradients, random_tree, recipe, train
from tests.versions import make_mesh

GROUPS = optx.partition(
    {"fit": optx.adamw(0.1, state_dtype="int8"), "fixed": optx.set_to_zero()},
    {"w": "fit", "b": "fixed"},
)
CHAIN = optx.chain(
    optx.clip_by_global_norm(1.0), GROUPS, optx.lookahead(sync_period=3), optx.ema(0.9)
)
TX = optx.loss_scale(optx.accumulate(optx.stochastic_rounding(CHAIN), 2), 2.0, growth_interval=4)


def through_orbax(state, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", target)


def through_flax(state, target, folder):
    return flax.serialization.from_bytes(target, flax.serialization.to_bytes(state))


def through_equinox(state, target, folder):
    eqx.tree_serialise_leaves(folder / "state.eqx", state)
    return eqx.tree_deserialise_leaves(folder / "state.eqx", target)


def through_pickle(state, target, folder):
    return pickle.loads(pickle.dumps(state))


@pytest.fixture(scope="module")
def interrupted():
    """A run stopped inside a window and between syncs, with a pinned rate; and its way on."""
    step = jax.jit(TX.step)

    def go_on(carry, grads):
        for g in grads:
            carry = step(g, *carry)
        return carry

    start, grads = random_tree(dtype=jnp.bfloat16), gradients(16)
    params, state = go_on((start, TX.init(start)), grads[:9])
    return params, optx.set_learning_rate(state, 0.03), lambda carry: go_on(carry, grads[9:])


@pytest.mark.parametrize("save", [through_orbax, through_flax, through_equinox, through_pickle])
def test_resuming_is_bit_exact(save, interrupted, tmp_path):
    params, state, go_on = interrupted
    restored = save(state, TX.init(params), tmp_path)
    assert_same_bits(restored, state)
    assert_same_bits(go_on((params, restored)), go_on((params, state)))


def test_orbax_restores_onto_fewer_devices(tmp_path):
    def split_over(count):
        mesh = make_mesh((count,), ("data",), (AxisType.Auto,), devices=jax.devices()[:count])
        return NamedSharding(mesh, P("data"))

    tx, grads = recipe(), gradients(8)
    params, state = train(tx, jax.device_put(random_tree(), split_over(4)), grads[:4])
    target = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(tx.init, random_tree()),
        optx.state_shardings(tx, params, split_over(2)),
    )
    restored = through_orbax(state, target, tmp_path)
    assert_same_bits(restored, state)
    assert restored["ema"].average["w"].sharding == split_over(2)
    resumed = train(tx, jax.device_put(params, split_over(2)), grads[4:], state=restored)
    assert_close(resumed, train(tx, random_tree(), grads))
