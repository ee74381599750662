"""Renaming links, labels or keys changes no number."""

import jax
import pytest

import optx
from tests.helpers import assert_same_bits, gradients, random_tree, through_step

# The fields and slots of optx's own state, its links' default names, and Flax's key for an array.
RESERVED = ["inner", "groups", "slots", "slow", "average", "value", "mu", "mu_scale", "age", "ema"]


def outcome(tx, tags, word):
    """Two steps with `word` as a key of the parameters, the name of a link and a group's label."""
    named = optx.chain(**{word: tx})
    if not tags.loss_scale:  # which cannot be in a group
        named = optx.partition({word: named}, word)
    params = {word: {word: random_tree()}}
    fresh = state = named.init(params)
    for grads in gradients(2):
        params, state = through_step(named, {word: {word: grads}}, params, state)
    restored, report = optx.carry_over(state, fresh)
    assert not report.fresh and not report.dropped
    unwrapped, report = optx.carry_over(state, optx.chain(**{word: tx}).init(params))
    assert not report.fresh
    logs = sorted(float(x) for x in optx.metrics(state).values())
    return params, optx.eval_params(state, params), logs, restored, unwrapped


@pytest.mark.quick("adamw", "partition", "muon")
def test_no_name_has_a_meaning_of_its_own(tx, tags):
    expected = outcome(tx, tags, "plain")
    for word in RESERVED:
        actual = outcome(tx, tags, word)
        assert len(jax.tree.leaves(actual)) == len(jax.tree.leaves(expected)), word
        assert_same_bits(actual, expected)
