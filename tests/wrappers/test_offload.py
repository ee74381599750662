"""State that is kept in host memory."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optx
from tests.helpers import (
    VIEWS,
    assert_close,
    assert_offloaded,
    assert_same_bits,
    gradients,
    operations,
    random_tree,
    recipe,
    train,
)
from tests.versions import needs_new_jax

INNER = {
    "recipe": recipe(),
    "int8": optx.stochastic_rounding(optx.adamw(0.1, state_dtype="int8")),
    "norm-after-state": optx.chain(optx.adam(0.1), optx.clip_by_global_norm(0.1)),
    "guarded-window": optx.skip_nonfinite(optx.accumulate(optx.master_weights(optx.lion(0.1)), 2)),
    "optax": optax.adam(0.1),
}


@pytest.mark.quick("recipe-through_step", "int8-through_update", "optax-*")
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", INNER)
def test_the_numbers_are_those_without_offload(name, view):
    dtype = jnp.bfloat16 if name in ("int8", "guarded-window") else np.float32
    params, grads = random_tree(0, dtype), gradients(5, dtype)
    actual = train(optx.offload(INNER[name]), params, grads, view)
    assert_close(actual, train(optx.chain(INNER[name]), params, grads, view), 1e-6, 1e-7)
    assert_offloaded(actual[1])


def test_state_stays_on_the_host_through_init_donation_and_a_restore(tmp_path, compilations):
    tx, params, grads = optx.skip_nonfinite(optx.offload(recipe())), random_tree(), random_tree(1)
    params = jax.device_put(params, jax.devices()[0])
    assert_offloaded(jax.jit(tx.init)(params))
    assert_offloaded(tx.step(grads, params, tx.init(params))[1])
    step, first = jax.jit(tx.step, donate_argnums=(1, 2)), tx.init(params)
    assert_offloaded(first)
    params, state = step(grads, params, first)
    assert all(x.is_deleted() for x in jax.tree.leaves(first) if x.ndim)
    compilations.clear()
    params, state = step(grads, params, state)
    assert not compilations

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", tx.init(params))
    assert_offloaded(restored)
    assert_same_bits(restored, state)


def test_a_skipped_step_leaves_offloaded_state_as_it_was():
    tx, grads = optx.skip_nonfinite(optx.offload(optx.adam(0.1))), gradients(2)
    bad = jax.tree.map(lambda g: g * np.nan, grads[0])
    params, state = train(tx, random_tree(), [grads[0], bad, grads[1]])
    assert_close(params, train(optx.adam(0.1), random_tree(), grads)[0])
    assert_offloaded(state)


def test_the_accessors_reach_offloaded_state():
    tx = optx.offload(recipe())
    params, state = train(tx, random_tree(), gradients(4))
    plain_params, plain = train(recipe(), random_tree(), gradients(4))
    weights = optx.eval_params(state, params)
    assert_close(weights, optx.eval_params(plain, plain_params))
    assert weights["w"].sharding.memory_kind == "device"
    assert optx.metrics(state).keys() == optx.metrics(plain).keys()
    assert_offloaded(optx.set_learning_rate(state, 0.5))
    moved, report = optx.carry_over(plain, tx.init(params))
    assert_offloaded(moved)
    assert not report.fresh
    assert_same_bits(optx.carry_over(moved, recipe().init(params))[0], plain)


def test_each_leaf_is_fetched_after_the_one_before_is_stored():
    tx = optx.offload(optx.chain(optx.clip_by_global_norm(1.0), optx.adam(0.1), optx.ema()))
    params = [jnp.ones(n) for n in (5, 6, 7)]
    equations = operations(jax.make_jaxpr(tx.step)(params, params, tx.init(params)), "cuda")
    moves = [
        (var.aval.size, var.aval.memory_space.name)
        for equation in equations
        for var in equation.outvars
        if equation.primitive.name == "device_put"
    ]
    assert moves == [(n, place) for n in (5, 6, 7) for place in 3 * ["Device"] + 3 * ["Host"]]


def test_norms_that_are_taken_inside_offload_can_be_taken_again_outside():
    groups = optx.partition(
        {"w": optx.clip_by_global_norm(1.0), "b": optx.adam(0.1)}, {"w": "w", "b": "b"}
    )
    tx, params = optx.skip_nonfinite(optx.record_norms(optx.offload(groups))), random_tree()
    log = optx.metrics(jax.jit(tx.step)(params, params, tx.init(params))[1])
    assert_close(log["record_norms/w/grad_norm"], np.linalg.norm(params["w"]))


def test_a_state_that_was_restored_onto_the_device_goes_back():
    tx, params = optx.accumulate(optx.offload(optx.adam(0.1)), 2), random_tree()
    state = jax.jit(tx.step)(params, params, jax.device_get(tx.init(params)))[1]
    assert_offloaded(state["accumulate"].inner)


def test_lookahead_must_reset_inside_offload():
    tx = optx.lookahead(optx.offload(optx.adam(0.1)), 2, reset_state=True)
    with pytest.raises(ValueError, match=r"offload\(lookahead\("):
        jax.eval_shape(tx.step, jnp.ones(2), jnp.ones(2), tx.init(jnp.ones(2)))


def test_offload_around_offload_is_refused():
    with pytest.raises(ValueError, match="offload around offload"):
        optx.offload(optx.chain(optx.offload(optx.adam(0.1)), optx.ema()))


@needs_new_jax
def test_pmap_cannot_keep_the_state_on_the_host_and_says_so():
    tx, params = optx.offload(optx.adam(0.1)), jnp.ones((4, 2))
    with pytest.warns(UserWarning, match="pmap"):
        jax.pmap(tx.step)(params, params, jax.pmap(tx.init)(params))


def test_an_ordered_callback_in_a_schedule():
    def rate(step):
        jax.debug.callback(seen.append, step, ordered=True)
        jax.debug.print("{}", step, ordered=True)
        return 0.5

    seen, tx, params = [], optx.offload(optx.sgd(rate, 0.9)), [jnp.ones(2), jnp.ones(3)]
    assert_close(jax.jit(tx.step)(params, params, tx.init(params))[0][0], np.full(2, 0.5))
    jax.effects_barrier()
    assert len(seen) == 2  # one from init
