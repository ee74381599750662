"""Lookahead across replicas that train apart: DiLoCo."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx
from tests import versions
from tests.helpers import (
    VIEWS,
    after_steps,
    assert_close,
    assert_same_bits,
    on_devices,
    random_tree,
    stack,
    through_step,
    through_update,
)
from tests.versions import IS_OLD, make_mesh, needs_new_jax

REPLICAS, STEPS, PERIOD = 4, 9, 3
START = random_tree(shapes=(5,))
GRADS = np.random.default_rng(1).standard_normal((REPLICAS, STEPS, 5), np.float32)
# One replica's gradient fails between two syncs, and another's on the step of a sync.
SPOILT = GRADS.copy()
SPOILT[1, 1, 0], SPOILT[2, 5, 3] = np.nan, np.inf
CLIP = optx.clip_by_global_norm(1.0)


def diloco(inner=None, **keywords):
    keywords = {"momentum": 0.9, "nesterov": True, "axis_name": "replica"} | keywords
    return optx.lookahead(inner, PERIOD, 0.7, **keywords)


def fast():
    return optx.sgd(0.1, 0.5)


def reference(grads, start=START, momentum=0.9, start_step=0):
    """Each replica's parameters after each step, in float64."""
    slow, b, path = np.array(start, float), 0, []
    p, trace = np.tile(slow, (REPLICAS, 1)), np.zeros((REPLICAS, 5))
    for t, g in enumerate(np.swapaxes(grads, 0, 1), 1):
        counts = np.isfinite(g).all(1)
        trace[counts] = 0.5 * trace[counts] + g[counts]
        p[counts] -= 0.1 * trace[counts]
        if t <= start_step:
            p[:] = slow = p.mean(0)
        elif t % PERIOD == 0:
            d = (p - slow).mean(0)
            b = momentum * b + d
            p[:] = slow = slow + 0.7 * (momentum * b + d)
        path.append(p.copy())
    return np.swapaxes(path, 0, 1)


def pmap(function):
    return jax.pmap(function, "replica")


def vmap(function):
    return jax.jit(jax.vmap(function, axis_name="replica"))


# JAX 0.5.3 cannot check a scan whose carry starts as a scalar constant.
def shard_map(function, check_vma=not IS_OLD):
    def on_one(*shards):
        results = function(*jax.tree.map(lambda x: x[0], shards))
        return jax.tree.map(lambda x: x[None], results)

    mesh, spec = make_mesh((REPLICAS,), ("replica",), (AxisType.Auto,)), P("replica")
    return jax.jit(
        versions.shard_map(on_one, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)
    )


def unchecked_shard_map(function):
    return shard_map(function, check_vma=False)


def run(tx, grads, view=through_step, spread=shard_map, start=START):
    """Each replica's parameters after each step, and its last state."""

    def replica(params, grads):
        def step(carry, g):
            carry = view(tx, g, *carry)
            return carry, carry[0]

        (_, state), path = jax.lax.scan(step, (params, tx.init(params)), grads)
        return path, state

    return jax.device_get(spread(replica)(stack([start] * REPLICAS), grads))


def assert_agree(tree):
    for replica in range(1, REPLICAS):
        assert_same_bits(*(jax.tree.map(lambda x, i=i: x[i], tree) for i in (0, replica)))


@pytest.mark.parametrize(
    ("spread", "view"),
    [(pmap, through_step), (shard_map, through_update), (unchecked_shard_map, through_step)],
)
def test_against_numpy(spread, view):
    path, state = run(diloco(fast()), GRADS, view, spread)
    assert_close(path, reference(GRADS))
    assert_agree((state["lookahead"].slow, state["lookahead"].velocity))


@pytest.mark.parametrize("keywords", [{"momentum": 0}, {"start_step": 4}], ids=str)
def test_options_against_numpy(keywords):
    assert_close(run(diloco(fast(), **keywords), GRADS)[0], reference(GRADS, **keywords))


GUARDED = {
    "outside": lambda: optx.skip_nonfinite(diloco(fast())),
    "twice": lambda: optx.loss_scale(
        optx.skip_spikes(optx.chain(fast(), diloco(), optx.ema())), 1.0, dynamic=False
    ),
    "accumulated": lambda: optx.accumulate(optx.skip_nonfinite(diloco(fast())), 1),
}


@pytest.mark.parametrize(
    ("name", "view"),
    [("outside", through_update), ("twice", through_step), ("accumulated", through_update)],
)
def test_replicas_meet_although_one_skips(name, view):
    # Under vmap, replicas that had lost step would give a wrong answer and not hang the suite.
    assert_close(run(GUARDED[name](), SPOILT, view, vmap)[0], reference(SPOILT))


@pytest.mark.parametrize("spread", [pmap, shard_map])
def test_a_skip_on_one_device_leaves_none_waiting(spread):
    path, state = run(GUARDED["outside"](), SPOILT, spread=spread)
    assert_close(path, reference(SPOILT))
    assert_agree(path[:, PERIOD - 1 :: PERIOD])
    assert_same_bits(path[1, 1], path[1, 0])
    metrics = optx.metrics(state)
    assert metrics["lookahead/count"].tolist() == [9, 9, 9, 9]
    assert metrics["sgd/count"].tolist() == [9, 8, 8, 9]


@pytest.mark.parametrize(
    ("wrapper", "view"), [(optx.master_weights, through_update), (optx.kahan, through_step)]
)
def test_wide_copies_follow_a_sync_on_a_skipped_step(wrapper, view):
    start = (100 * START).astype(jnp.bfloat16)  # whose spacing is about the size of a step
    tx = optx.skip_nonfinite(wrapper(diloco(fast())))
    path, state = run(tx, SPOILT[:, :6], view, vmap, start)
    record = state["skip_nonfinite"].inner[wrapper.__name__]
    is_kahan = wrapper is optx.kahan
    wide = path[:, -1].astype(float) + record.compensation if is_kahan else record.master
    assert_close(wide, reference(SPOILT, start)[:, 5], atol=0.02 if is_kahan else 1e-4)


@pytest.mark.parametrize("view", VIEWS)
def test_the_guard_still_holds_the_other_groups(view):
    groups = optx.partition({0: diloco(fast()), 1: optx.adamw(0.1)}, [0, 1])
    (shared, own), _ = run(optx.skip_nonfinite(groups), [SPOILT, GRADS], view, vmap, [START] * 2)
    assert_close(shared, reference(SPOILT))
    assert_same_bits(own[2, 5], own[2, 4])


def test_a_guard_that_would_stop_the_clock_is_refused():
    tx = optx.skip_nonfinite(optx.accumulate(optx.skip_nonfinite(diloco(fast())), 2))
    with pytest.raises(ValueError, match="Put the guard inside"):
        run(tx, GRADS)


@needs_new_jax
def test_one_copy_of_the_parameters_is_refused():
    mesh, tx = make_mesh((REPLICAS,), ("replica",), (AxisType.Auto,)), diloco(fast())

    @versions.shard_map(mesh=mesh, in_specs=(P(), P("replica")), out_specs=P())
    def step(params, batch):
        grads = jax.grad(lambda p: jnp.sum(p * batch))(params)
        return tx.step(grads, params, tx.init(params))[0]

    with pytest.raises(ValueError, match="cannot train apart"):
        jax.eval_shape(step, START, GRADS)


COLLECTIVE = re.compile(r" (all-\w+|reduce-scatter|collective-\w+)(-start)?\(")


def collectives_outside_branches(hlo):
    """Those that a compiled program reaches from its entry without passing a conditional."""
    bodies = dict(re.findall(r"^(ENTRY|%\S+) .*?\{\n(.*?)^\}", hlo, re.DOTALL | re.MULTILINE))

    def count(name):
        lines = [line for line in bodies[name].splitlines() if " conditional(" not in line]
        called = {word for line in lines for word in re.findall(r"%[\w.-]+", line)} & bodies.keys()
        return sum(len(COLLECTIVE.findall(line)) for line in lines) + sum(map(count, called))

    return count("ENTRY")


@pytest.mark.quick("shard_map-*")
@pytest.mark.parametrize(("spread", "view"), [(pmap, through_update), (shard_map, through_step)])
def test_the_compiled_step_communicates_only_in_a_branch(spread, view):
    def compiled(axis_name):
        inner = optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(0.1), diloco(), optx.ema())
        tx, params = optx.skip_nonfinite(inner, axis_name=axis_name), random_tree()
        args = stack([(params, params, tx.init(params))] * REPLICAS)
        return spread(lambda *args: view(tx, *args)).lower(*args).compile().as_text()

    apart = compiled(None)
    assert COLLECTIVE.search(apart) and collectives_outside_branches(apart) == 0
    assert collectives_outside_branches(compiled("replica")) == 1  # a guard that votes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_replicas_are_whole_and_agree_after_a_sync_wherever_they_started(dtype):
    tx = optx.lookahead(optx.chain(CLIP, optx.lamb(0.1)), 2, 0.7, momentum=0.9, axis_name="x")
    start = jnp.arange(1.0, 9, dtype=dtype)
    params = on_devices(lambda p: after_steps(tx, p, p, 2)[0], start).reshape(4, 2)
    assert (params == params[0]).all() and (params[0] < jnp.array([4, 5])).all()
