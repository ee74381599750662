"""16-bit weights are rounded at random by default, so that small steps add up."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import after_steps, assert_close, assert_same_bits, random_tree
from tests.versions import IS_OLD, make_mesh, shard_map

ONES = jnp.ones(4096, jnp.bfloat16)
POSITIVE = optx.project(lambda p: jnp.maximum(p, 0))
RULES = {
    "adamw": optx.adamw(1e-3),
    "sgd": optx.sgd(1e-3),
    "parts": optx.chain(optx.scale_by_adam(), optx.scale(-1e-3)),
    "optax": optx.chain(optax.adam(1e-3)),
    "no-count": optx.chain(optax.sgd(1e-3)),
    "guarded": optx.skip_nonfinite(optx.chain(optx.adam(1e-3), optx.ema(0.9))),
    "accumulate": optx.accumulate(optx.adam(2e-3), 2),
    "lookahead": optx.lookahead(optx.adam(2e-3)),
    "project": optx.chain(optx.adam(1e-3), POSITIVE),
    "fused": optx.fused(optx.adam(1e-3)),
    "injected": optx.inject_hyperparams(optx.adam)(1e-3),
}


def mean(x):
    return np.asarray(x, np.float64).mean()


@pytest.mark.parametrize("through", ["step", "update"])
@pytest.mark.parametrize("name", RULES)
def test_bfloat16_weights_move_as_float32_ones_do(name, through):
    params, _ = after_steps(RULES[name], ONES, ONES, 250, through)
    assert params.dtype == jnp.bfloat16 and mean(params) == pytest.approx(0.75, abs=0.003)


@pytest.mark.parametrize("through", ["step", "update"])
def test_float16_weights_do_too(through):
    ones = ONES.astype(jnp.float16)
    assert mean(after_steps(optx.sgd(1e-4), ones, ones, 250, through)[0]) == pytest.approx(
        0.975, abs=5e-4
    )


def test_so_do_those_of_a_whole_step():
    def loss(layers):
        return optx.scan_layers(lambda x, w: (x + w.sum(dtype=float), None), 0.0, layers)[0]

    tx, params = optx.adamw(1e-3), ONES.reshape(4, -1)
    step, state = jax.jit(optx.make_step(loss, tx)), tx.init(params)
    for _ in range(250):
        params, state, _ = step(params, state)
    assert mean(params) == pytest.approx(0.75, abs=0.003)


@pytest.mark.parametrize("through", ["step", "update"])
def test_rounding_at_random_does_not_cross_a_bound(through):
    tx = optx.chain(optx.sgd(1e-3), optx.project(lambda p: jnp.minimum(p, 0.7)))
    assert after_steps(tx, 0.69 * ONES, -ONES, 40, through)[0].max() <= 0.7


@pytest.mark.parametrize(
    "tx",
    [
        optx.clip_by_global_norm(1e3),
        optx.clip(1.0),
        optx.scale(1.0),
        optx.scale_by_schedule(lambda step: 1.0),
        optx.chain(optx.zero_nans(), optax.clip_by_global_norm(1.0)),
        optx.skip_nonfinite(optx.chain(optax.trace(0.9), optax.clip(1.0))),
    ],
)
def test_what_is_still_a_gradient_is_not_rounded_to_the_weights(tx):
    grads = 1e-4 * ONES
    assert (tx.update(grads, tx.init(ONES), ONES)[0] == grads).all()


def test_replicas_stay_equal():
    tx = optx.adam(1e-3)
    params = jnp.stack([ONES, ONES])
    params, _ = jax.pmap(tx.step)(params, params, jax.pmap(tx.init)(params))
    assert (params[0] == params[1]).all() and (params[0] != 1).any()


def test_a_replica_stays_equal_beside_a_leaf_that_differs_between_devices():
    tx, shards = optx.sgd(1e-3), jnp.stack([ONES, 2 * ONES])

    def step(shard, replica):
        params = [shard, replica]
        return tx.step(params, params, tx.init(params))[0][1]

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    # JAX 0.5.3's check refuses branches of which only one gives a constant.
    typed = shard_map(step, mesh=mesh, in_specs=(P("x"), P()), out_specs=P(), check_vma=not IS_OLD)
    assert (jax.jit(typed)(shards, ONES) != 1).any()
    first, second = np.asarray(jax.pmap(step, in_axes=(0, None))(shards, ONES))
    assert (first == second).all() and (first != 1).any()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharding_changes_no_noise_and_collects_no_array(axis_type):
    tx, params = optx.sgd(1e-3), jnp.ones((4, 64, 256), jnp.bfloat16)
    mesh = make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)
    sharded = jax.device_put(params, jax.NamedSharding(mesh, P(None, "x", "y")))
    step = jax.jit(lambda p: tx.step(p, p, tx.init(p))[0])
    assert_same_bits(step(sharded), step(params))
    for shape in re.findall(r"\[([\d,]+)\]\S* all-gather", step.lower(sharded).compile().as_text()):
        assert np.prod([int(n) for n in shape.split(",")]) <= params.size / 8


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_with_no_parameters_a_step_is_float32(dtype):
    params, grads = jnp.ones(2), jnp.array([1e-3, -2.0], dtype)
    ours, theirs = (
        tx.update(grads, tx.init(params))[0] for tx in (optx.adam(0.1), optax.adam(0.1))
    )
    assert ours.dtype == theirs.dtype == jnp.float32
    assert_close(ours, np.array([-0.1, 0.1]), 1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_apply_updates_leaves_an_exact_sum_and_optxs_own_updates_as_they_are(dtype):
    params, others = (random_tree(seed, jnp.dtype(dtype), [(4096,)])[0] for seed in (0, 1))
    assert_same_bits(
        optx.apply_updates(params, others.astype(float) - params.astype(float)), others
    )
    for rate in (1e-3, 1.0):
        tx = optx.sgd(rate)
        updates, _ = tx.update(others, tx.init(params), params)
        assert_same_bits(optx.apply_updates(params, updates), optax.apply_updates(params, updates))


# Any loop: each chain below takes steps of about `rate` on a gradient of 1.

CHAINS = [
    optx.sgd,
    optx.adam,
    lambda rate: optx.chain(optax.apply_if_finite(optax.sgd(rate), 5)),
    lambda rate: optx.chain(optax.MultiSteps(optax.sgd(rate), 1)),
    lambda rate: optx.chain(optx.clip(1.0), optx.scale(-rate), optx.ema()),
    lambda rate: optx.lookahead(optx.sgd(2 * rate), sync_period=1),
    lambda rate: optx.stochastic_rounding(optx.sgd(rate)),
    lambda rate: optx.skip_nonfinite(optx.accumulate(optx.lion(rate, weight_decay=0), 1)),
]
SHAPES = [[(4096,)], [(4096, 1)], [(2, 2048, 2)], [(300, 70)], [(), (3,), (64, 64)], [(20_000,)]]


def by_step(tx, *args):
    return tx.step(*args)


def by_update(tx, grads, params, state, apply=optax.apply_updates):
    updates, state = tx.update(grads, state, params)
    return apply(params, updates), state


def scaled_by_hand(tx, grads, params, state):
    updates, state = tx.update(grads, state, params)
    return optx.apply_updates(params, jax.tree.map(lambda x: 0.5 * x, updates)), state


# From the step, the first state and the newest one, to the state that the loop goes on with.
RESETS = [
    lambda step, first, new: first,
    lambda step, first, new: jax.tree.map(lambda a, b: jnp.where(step % 3, b, a), first, new),
    lambda step, first, new: jax.tree.map(jnp.zeros_like, new),
    lambda step, first, new: new,
]


@pytest.mark.quick("0", "1", "2", "3", "4", "5", "6", "7")
@pytest.mark.parametrize("seed", range(48))
def test_steps_add_up_with_the_spread_of_independent_noise_in_any_loop(seed):
    rng, steps, spacing = np.random.default_rng(seed), 400, 2.0**-8
    shapes, reset, loop = (
        options[rng.integers(len(options))]
        for options in (SHAPES, RESETS, [by_step, by_update, scaled_by_hand])
    )
    make = CHAINS[seed % len(CHAINS)]
    if loop is scaled_by_hand and isinstance(make(1.0), optx.lookahead):
        loop = by_update  # its slow weights would make up for the scaling
    rate = float(rng.choice([1e-4, 2.5e-4]))
    tx = make(2 * rate if loop is scaled_by_hand else rate)
    start = [jnp.ones(shape, jnp.bfloat16) for shape in shapes]

    def advance(step, carry):
        params, state = loop(tx, start, *carry)
        return params, reset(step, tx.init(params), state)

    ends, _ = jax.jit(lambda: jax.lax.fori_loop(0, steps, advance, (start, tx.init(start))))()
    moves = 1 - np.concatenate([np.ravel(x) for x in ends]).astype(np.float64)
    # A weight moves by one spacing with the chance `rate / spacing`, afresh on each step.
    spread = np.sqrt(steps * rate * (spacing - rate))
    assert moves.mean() == pytest.approx(steps * rate, abs=4 * spread / np.sqrt(moves.size))
    assert 0.6 * spread < moves.std() < 1.1 * spread and moves.max() < steps * rate + 8 * spread


def test_a_few_weights_train_on_changing_gradients_with_a_fresh_state():
    tx, grads = optx.sgd(1e-4), np.random.default_rng(0).uniform(0, 2, (2000, 16)).astype("f4")

    def step(params, grad):
        return tx.step(grad, params, tx.init(params))[0], None

    assert_close(jax.lax.scan(step, ONES[:16], grads)[0], np.full(16, 0.8), 0, 0.1)


def test_adams_direction_can_be_scaled_by_hand():
    def step(carry, _):
        direction, state = tx.update(ONES, carry[1])
        return (optx.apply_updates(carry[0], -1e-3 * direction), state), None

    tx = optx.scale_by_adam()
    (params, _), _ = jax.lax.scan(step, (ONES, tx.init(ONES)), length=250)
    assert mean(params) == pytest.approx(0.75, abs=0.003)


@pytest.mark.parametrize("is_by_hand", [False, True])
def test_a_few_rows_train_while_all_else_stands_still(is_by_hand):
    tx, start = optx.sgd(1e-4), [jnp.ones((500, 64), jnp.bfloat16)] * 5

    def step(params, rows):
        grads = [jnp.zeros((500, 64))] * 4 + [jnp.zeros((500, 64)).at[1:3].set(rows)]
        if is_by_hand:
            return optx.apply_updates(params, [-1e-4 * g for g in grads]), None
        return tx.step(grads, params, tx.init(params))[0], None

    noise = np.random.default_rng(0).uniform(0, 2, (1000, 2, 64)).astype("f4")
    assert_close(jax.lax.scan(step, start, noise)[0][4][1:3], np.full((2, 64), 0.9), 0, 0.08)
