"""What every transformation promises, checked on each of them."""

import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from tests import catalog
from tests.helpers import (
    VIEWS,
    assert_close,
    assert_same_bits,
    compiled_step,
    gradients,
    is_finite,
    mixed,
    random_tree,
    stack,
    through_step,
    through_update,
    train,
    types,
)
from tests.versions import IS_OLD, enable_x64, make_mesh, shard_map

RATE, STEPS = catalog.RATE, 4
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


donating_step = jax.jit(through_step, static_argnums=0, donate_argnums=(2, 3))


def run_steps(tx, params, grads):
    carry = (params, tx.init(params))
    for g in grads:
        carry = donating_step(tx, g, *carry)
    return carry


@functools.cache
def plain_run(tx):
    return run_steps(tx, random_tree(), gradients(STEPS))


@pytest.fixture
def expected(tx):
    return plain_run(tx)


def agree(actual, expected):
    """The parameters closely. Bases and rounded moments may differ more than they do."""
    assert_close(actual[0], expected[0], rtol=2e-3, atol=2e-4)
    logs = [optx.metrics(state) for _, state in (actual, expected)]
    assert logs[0].keys() == logs[1].keys()
    for key in logs[0]:
        assert_close(logs[0][key], logs[1][key])
    assert_close(optx.eval_params(*actual[::-1]), optx.eval_params(*expected[::-1]), 2e-3, 2e-4)


@pytest.mark.catalog(cheap=True)
def test_is_a_value(make, tx):
    assert isinstance(tx, optx.GradientTransformation)
    assert tx == make(RATE) and hash(tx) == hash(make(RATE))
    takes_no_number = (optx.freeze, optx.identity, optx.set_to_zero, optx.zero_nans)
    assert tx != make(0.2) or isinstance(tx, takes_no_number)
    assert pickle.loads(pickle.dumps(tx)) == tx
    assert eval(repr(tx), vars(optx) | vars(catalog)) == tx
    with pytest.raises(dataclasses.FrozenInstanceError):
        tx.learning_rate = 1.0


def test_update_without_jit_equals_step(tx, expected):
    init, update = tx
    params = random_tree()
    state = init(params)
    for grads in gradients(STEPS):
        updates, state = update(grads, state, params, value=1.0, unused="anything")
        params = optx.apply_updates(params, updates)
    agree((params, state), expected)


def test_shares_no_buffer_and_can_be_donated(tx, expected):
    def assert_distinct(tree):
        pointers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves(tree)]
        assert len(set(pointers)) == len(pointers)

    params = random_tree()
    carry = (params, tx.init(params))
    assert_distinct(carry)
    for index, grads in enumerate(gradients(STEPS)):
        carry = (through_step if index % 2 else donating_step)(tx, grads, *carry)
        assert_distinct(carry)
    agree(carry, expected)


@pytest.mark.parametrize("view", VIEWS)
def test_types_are_fixed_by_init_under_strict_promotion(tx, tags, view):
    dtypes = [jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64, jnp.complex64]
    with enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        params = [jax.eval_shape(lambda d=d: random_tree(dtype=d)) for d in dtypes]
        grads = [params[2], params[0], params[1], params[2], params[4]]
        state = jax.eval_shape(tx.init, params)
        assert types(jax.eval_shape(lambda *a: view(tx, *a), grads, params, state)) == types(
            (params, state)
        )
        updates, _ = jax.eval_shape(lambda *a: tx.update(*a, value=1.0), grads, state, params)
    assert types(updates) == types(params)
    assert not any(x.weak_type for x in jax.tree.leaves(state))
    if not (tags.narrow_state or tags.kahan):
        assert all(x.dtype.itemsize >= 4 for x in jax.tree.leaves(state) if x.dtype != bool)


def test_bfloat16_follows_float32(tx):
    params, grads = random_tree(dtype=jnp.bfloat16), gradients(STEPS, jnp.bfloat16)
    with jax.debug_nans():
        narrow = train(tx, params, grads, through_update)[0]
    wide = run_steps(tx, *jax.tree.map(lambda x: x.astype(jnp.float32), (params, grads)))[0]
    assert_close(narrow, wide, rtol=0.03, atol=0.03)


def test_leaves_that_do_not_train_come_back_untouched(tx):
    others = {"int": jnp.array(10), "flag": jnp.array(True), "key": jax.random.key(0), "f": len}
    params = random_tree() | others | {"none": None, "skipped": jnp.ones(4), "zero": jnp.ones(4)}
    grads = dict.fromkeys(params) | random_tree(1)
    grads |= {"int": jnp.array(0.0), "zero": np.zeros(4, jax.dtypes.float0)}
    state = tx.init(params)
    assert not [
        path
        for path, _ in jax.tree.leaves_with_path(state)
        if getattr(path[-1], "key", "") in others
    ]
    for view in VIEWS:
        new, new_state = view(tx, grads, params, state)
        assert new["f"] is len and new["none"] is None and new["key"] is params["key"]
        for name in ("int", "flag", "skipped", "zero"):
            assert_same_bits(new[name], params[name])
        assert types(new_state) == types(state)


@pytest.mark.quick("adamw", "muon", "skip_nonfinite")
@pytest.mark.catalog(skip="has_no_derivative")
def test_vmap_and_grad_over_a_hyperparameter(make, tx, tags, expected):
    def outcome(x, scale):
        grads = jax.tree.map(lambda g: scale * g, stack(gradients(STEPS)))
        carry = (random_tree(), make(x).init(random_tree()))
        # For a rule on its own, `step` runs the very code of `update` and `apply_updates`.
        view = through_update if isinstance(tx, optx.Rule) else through_step
        if tags.offload:  # JAX cannot transpose a `scan` whose carry is in host memory
            steps = (jax.tree.map(lambda g, i=i: g[i], grads) for i in range(STEPS))
            result = functools.reduce(lambda c, g: view(make(x), g, *c), steps, carry)
        else:
            result = jax.lax.scan(lambda c, g: (view(make(x), g, *c), None), carry, grads)[0]
        total = jnp.sum(result[0]["w"] ** 2)
        if not tags.narrow_state:  # rounded at random, which a difference would magnify
            total += jnp.sum(optx.eval_params(*result[::-1])["w"])
        if view is through_step:
            first = jax.tree.map(lambda g: g[0], grads)
            total += jnp.sum(through_update(make(x), first, *carry)[0]["w"])
        return total, result

    step = 2e-3
    xs = np.float32([RATE, RATE - step, RATE + step, RATE])
    scales = np.float32([1, 1, 1, 0])  # the last run has gradients that are exactly zero
    run = jax.vmap(jax.value_and_grad(outcome, (0, 1), has_aux=True))
    (values, results), slopes = jax.device_get(jax.jit(run)(xs, scales))
    agree(jax.tree.map(lambda x: x[0], results), expected)
    assert is_finite(slopes)
    np.testing.assert_allclose(slopes[0][0], (values[2] - values[1]) / (2 * step), 0.03, 0.01)


def test_pmap(tx, expected):
    replicated = stack([random_tree()] * 4)
    grads = gradients(STEPS)
    run = jax.pmap(lambda params: train(tx, params, grads, through_update))
    agree(jax.tree.map(lambda x: np.asarray(x)[3], run(replicated)), expected)


def test_shard_map(tx, expected):
    mesh = make_mesh((4,), ("data",), (AxisType.Auto,))

    # JAX 0.5.3's check refuses any scan whose carry starts with a constant, such as Optax's state.
    @jax.jit
    @shard_map(mesh=mesh, in_specs=P("data"), out_specs=P(), check_vma=not IS_OLD)
    def run(shards):
        def step(carry, g):
            return through_step(tx, jax.lax.pmean(g, "data"), *carry), None

        start = (random_tree(), tx.init(random_tree()))
        return jax.lax.scan(step, start, jax.tree.map(lambda x: x[0], shards))[0]

    agree(jax.device_get(run(stack([stack(gradients(STEPS))] * 4))), expected)


@pytest.mark.quick("adamw-*", "adafactor-*", "int8-state-*", "muon-*")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_state_is_sharded_like_the_parameters(tx, expected, axis_type):
    sharding = NamedSharding(make_mesh((4,), ("data",), (axis_type,)), P("data"))
    params, grads = jax.device_put((random_tree(), gradients(STEPS)), sharding)
    state = tx.init(params)
    carry = (params, state)
    for g in grads:
        carry = compiled_step(tx, g, *carry)
    agree(jax.device_get(carry), expected)
    for tree in (state, jax.jit(tx.init)(params), carry):
        for path, x in jax.tree.leaves_with_path(tree):
            is_square_matrix = any(word in str(path) for word in ("gram", "basis"))
            if x.shape in ((4,), (4, 4)) and not is_square_matrix:
                on_device = x.sharding.with_memory_kind(sharding.memory_kind)
                assert on_device.is_equivalent_to(sharding, x.ndim), path


def test_lowers_for_accelerators_without_callbacks(tx):
    params = random_tree(dtype=jnp.bfloat16)
    export = jax.export.export(jax.jit(lambda *a: through_step(tx, *a)), platforms=PLATFORMS)
    assert export(params, params, tx.init(params)).platforms == PLATFORMS


def test_an_export_refuses_a_callback():
    """Which is what the test above relies on."""
    calls_back = jax.jit(lambda x: jax.pure_callback(np.sin, x, x))
    with pytest.raises((NotImplementedError, ValueError), match="callback"):
        jax.export.export(calls_back, platforms=PLATFORMS)(jnp.ones(2))


def test_counters_saturate(tx, tags):
    params, last = random_tree(), np.iinfo(np.int32).max
    state = jax.tree.map(lambda x: x * 0 + last if x.dtype == jnp.int32 else x, tx.init(params))
    for grads in gradients(2):
        params, state = through_step(tx, grads, params, state)
    assert is_finite(params)
    assert all(x >= 0 for x in jax.tree.leaves(state) if x.dtype == jnp.int32)
    counts = [x for key, x in optx.metrics(state).items() if key.endswith("/count")]
    is_rule = isinstance(tx, optx.Rule) or tags.given_a_rate
    assert all(x == last for x in counts) and (counts or not is_rule)


@pytest.mark.parametrize("view", VIEWS)
def test_a_guard_holds_it_back_bit_for_bit(tx, tags, view):
    if tags.loss_scale:
        with pytest.raises(ValueError, match="loss_scale"):
            optx.skip_nonfinite(tx)
        return
    guarded, params = optx.skip_nonfinite(tx), mixed()
    params["w"][0, 0] = -0.0
    bad = mixed() | {"b": np.array([1, np.nan, -np.inf, 0], jnp.bfloat16)}
    if tags.freezes_b:  # a guard ignores frozen leaves
        bad["w"][1, 2] = np.nan
    step = compiled_step if view is through_step else jax.jit(view, static_argnums=0)
    carry = (params, guarded.init(params))
    for grads in map(mixed, range(1, STEPS + 1)):  # a skip falls on every phase of a period
        params, state = step(guarded, bad, *carry)
        assert_same_bits(
            (params, state["skip_nonfinite"].inner), (carry[0], carry[1]["skip_nonfinite"].inner)
        )
        carry = step(guarded, grads, params, state)
    assert carry[1]["skip_nonfinite"].total_skipped == STEPS  # and not the good steps too
