"""Between any two chains, `carry_over` keeps the rates, moments and averages, or it says so."""

import functools

import jax
import numpy as np
import pytest

import optx
from tests.catalog import ALL, RATE
from tests.helpers import random_tree, train
from tests.wrappers import nestings

STEP, PIN = 40, 0.03125
WRAPPERS = {
    "skip_nonfinite": optx.skip_nonfinite,
    "skip_spikes": optx.skip_spikes,
    "loss_scale": optx.loss_scale,
    "master_weights": optx.master_weights,
    "record_norms": optx.record_norms,
    "offload": optx.offload,
    "accumulate": lambda tx: optx.accumulate(tx, 1),
    "masked": lambda tx: optx.masked(tx, True),
    "partition": lambda tx: optx.partition({"all": tx}, "all"),
    "named": lambda tx: optx.chain(everything=optx.chain(optx.identity(), tx)),
    "inject_hyperparams": lambda tx: optx.inject_hyperparams(lambda: tx)(),
}


def carried(old, tx, params):
    """The state, and the notes on what it lost."""
    state, report = optx.carry_over(old, tx.init(params), strict=False)
    return state, report.notes


def records(state, field):
    """Every named tuple in `state` that has `field`."""

    def has_field(node):
        return field in getattr(node, "_fields", ())

    return list(filter(has_field, jax.tree.leaves(state, has_field)))


@functools.cache
def made_up(name):
    """A state in mid-run, without the cost of compiling one. Moments differ from leaf to leaf."""
    rng = np.random.default_rng(0)

    def fill(path, x):
        field = jax.tree_util.keystr(path[-1:], simple=True)
        if field in ("steps", "age"):
            return np.int32(STEP)
        if field == "pinned_rate":
            return np.float32(PIN)
        return rng.uniform(1, 2, x.shape).astype(x.dtype) if x.ndim else np.asarray(x)

    return jax.tree.map_with_path(fill, ALL[name](RATE).init(random_tree()))


def memory(state):
    """The moments of each rule and each average, as lists of float arrays."""
    trees = [record.average for record in records(state, "average")]
    for rule in records(state, "slots"):
        trees.append([getattr(rule, name) for name in rule.slots if not name.endswith("_scale")])
    return [[np.asarray(x, np.float32) for x in jax.tree.leaves(tree)] for tree in trees]


def assert_goes_on(old, state):
    kept = [x for arrays in memory(state) for x in arrays]
    for arrays in filter(None, memory(old)):
        # A new option may have no use for a slot, and a new mask none for a leaf.
        assert any(x.shape == y.shape and np.allclose(x, y, 0.13, 0) for x in arrays for y in kept)
    if any(rule.pinned_rate is not None for rule in records(old, "slots")):
        logs = optx.metrics(state)
        rated = [key.removesuffix("learning_rate") for key in logs if key.endswith("learning_rate")]
        assert any(logs[f"{x}learning_rate"] == PIN and logs[f"{x}count"] == STEP for x in rated)


@pytest.mark.quick("0")
@pytest.mark.parametrize("seed", range(8))
def test_between_two_entries_of_the_catalogue(seed):
    rng, quiet = np.random.default_rng(seed), 0
    names = rng.permutation(sorted(ALL))[:14]
    for before, after in rng.choice(names, (60, 2)):
        state, notes = carried(made_up(before), ALL[after](RATE), random_tree())
        assert before != after or not notes
        if not notes:
            assert_goes_on(made_up(before), state)
            quiet += 1
    assert quiet


def wrapped_versions(tx):
    for name, wrap in WRAPPERS.items():
        try:
            yield name, wrap(tx)
        except ValueError:  # an order that optx refuses
            continue


def assert_wrapping_goes_on(tx, params, old):
    for name, wrapped in wrapped_versions(tx):
        there, notes = carried(old, wrapped, params)
        assert not notes, name
        np.testing.assert_equal(memory(there), memory(old))
        back, notes = carried(there, tx, params)
        assert not notes, name
        np.testing.assert_equal(*(jax.tree.leaves(jax.device_get(x)) for x in (back, old)))


@pytest.mark.quick("chain", "partition", "inject_hyperparams", "scheduled-window")
@pytest.mark.parametrize("name", ALL)
def test_wrapping_and_unwrapping_an_entry(name):
    assert_wrapping_goes_on(ALL[name](RATE), random_tree(), made_up(name))


@pytest.mark.quick("0", "1")
@pytest.mark.parametrize("seed", range(16))
def test_wrapping_and_unwrapping_a_random_nesting(seed):
    rng = np.random.default_rng(seed)
    tx = nestings.draw(rng, 3).tx
    start = {key: x.astype(np.float32) for key, x in nestings.START.items()}
    grads = [{key: rng.standard_normal(2, np.float32) for key in start} for _ in range(5)]
    assert_wrapping_goes_on(tx, *train(tx, start, grads))


@pytest.mark.parametrize("change", [{"watch": "both"}, {"window": 64}])
def test_a_lost_history_of_spikes_is_refused(change):
    params = random_tree()
    old, new = (optx.skip_spikes(optx.sgd(0.1), **keywords) for keywords in ({}, change))
    with pytest.raises(ValueError, match="no history"):
        optx.carry_over(train(old, params, [params])[1], new.init(params))
