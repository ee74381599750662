"""The weights that `eval_params` gives are the model's, whatever has been done to it."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import optx
from tests.helpers import assert_close, assert_same_bits, gradients, random_tree, train

KEEPERS = {
    "ema": optx.chain(optx.sgd(0.1), optx.ema(0.9)),
    "lookahead": optx.lookahead(optx.sgd(0.1), 3),
    "schedule-free": optx.schedule_free_adamw(0.1),
    "nested": optx.skip_nonfinite(optx.accumulate(optx.chain(optx.adam(0.1), optx.ema(0.9)), 1)),
    "groups": optx.partition(
        {"w": optx.chain(optx.sgd(0.1), optx.ema(0.9)), "b": optx.lookahead(optx.sgd(0.1), 3)},
        {"w": "w", "b": "b"},
    ),
}
keepers = pytest.mark.parametrize("keeper", KEEPERS.values(), ids=KEEPERS)


def test_before_the_first_step_they_are_the_loaded_ones(tx):
    loaded = random_tree(1)
    assert_same_bits(optx.eval_params(tx.init(random_tree()), loaded), loaded)


def test_each_member_of_a_stack_says_whether_it_has_stepped():
    tx, start = KEEPERS["ema"], jnp.zeros(3)
    states = tx.init(start), tx.step(-jnp.ones(3), start, tx.init(start))[1]
    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *states)
    assert_close(optx.eval_params(stacked, jnp.ones((2, 3))), np.array([[1] * 3, [0.01] * 3]))


@keepers
def test_an_element_that_is_pruned_and_frozen_is_zero(keeper):
    def frozen(mask):
        return optx.chain(optx.freeze({"w": False, "b": mask}), keeper)

    pruned = np.array([True, False, False, False])
    params, state = train(frozen(pruned & False), random_tree(), gradients(3))
    params["b"] = params["b"].at[0].set(0)
    params, state = train(frozen(pruned), params, gradients(1), state=state)
    weights = optx.eval_params(state, params)["b"]
    assert weights[0] == 0 and (weights[1:] != params["b"][1:]).all()


@keepers
def test_a_checkpoint_needs_no_target(keeper, tmp_path):
    params, state = train(keeper, random_tree(), gradients(2))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "state")
    from_flax = flax.serialization.msgpack_restore(flax.serialization.to_bytes(state))
    for restored in (from_orbax, from_flax):
        assert_close(optx.eval_params(restored, params), optx.eval_params(state, params))
        assert optx.metrics(restored) == optx.metrics(state)


def test_a_checkpoint_that_lacks_fields_is_refused():
    state = KEEPERS["ema"].init(jnp.ones(2))
    bare = {name: record._asdict() for name, record in state.items()}
    del bare["ema"]["phase"]
    with pytest.raises(TypeError, match="plain dicts"):
        optx.eval_params(bare, jnp.ones(2))


def test_optaxs_way_to_average_is_refused_with_both_ways_out():
    tx, params = optx.ema(0.9), jnp.ones(2)
    with pytest.raises(ValueError, match=r"chain\(rule, ema.*optax\.ema"):
        tx.update(params, tx.init(params))
