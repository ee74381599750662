"""Moving a state gives steps of an ordinary size, whatever its links are called."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from jax.sharding import NamedSharding, PartitionSpec

import optx
from tests.helpers import assert_close, assert_same_bits, gradients, random_tree, repeat, train
from tests.versions import make_mesh, set_mesh

ADAM = optx.adam(1.0)
ONES = {"w": jnp.ones((4, 4)), "b": jnp.ones(4)}
ZEROS = jax.tree.map(jnp.zeros_like, ONES)


def test_a_leafs_slots_move_together_or_not_at_all():
    _, old = repeat(optx.muon(1.0), ZEROS, ONES, 3000)
    tx = optx.muon(1.0, muon_weight_dimension_numbers="adamw")
    with pytest.raises(ValueError, match=r"'w'.*partition group"):
        optx.carry_over(old, tx.init(ZEROS))
    state, report = optx.carry_over(old, tx.init(ZEROS), strict=False)
    assert "muon/slots/mu/w" in report.fresh and "muon/slots/mu/b" in report.kept
    assert np.abs(tx.step(ONES, ZEROS, state)[0]["w"]).max() < 7


def test_a_layer_unfrozen_into_an_old_group_is_an_error_that_names_the_way():
    def groups(label, **more):
        return optx.partition({"fit": ADAM} | more, {"w": "fit", "b": label})

    _, old = repeat(groups("fixed", fixed=optx.set_to_zero()), ZEROS, ONES, 5000)
    with pytest.raises(ValueError, match=r"5000 steps old.*'b' are 0.*group of their own"):
        optx.carry_over(old, groups("fit").init(ZEROS))

    tx = groups("late", late=ADAM)
    state, _ = optx.carry_over(old, tx.init(ZEROS))
    params, state = train(tx, ZEROS, [ONES] * 30, state=state)
    assert_close(params, jax.tree.map(lambda x: -30 * x, ONES), 1e-4)


def test_groups_of_different_ages_do_not_merge_in_silence():
    tx = optx.partition({"w": ADAM, "b": ADAM}, {"w": "w", "b": "b"})
    _, old = train(tx, ZEROS, [ONES], state=repeat(tx, ZEROS, ONES | {"b": None}, 100)[1])
    with pytest.raises(ValueError, match="bias correction"):
        optx.carry_over(old, ADAM.init(ZEROS))


NAMES = ["other", "slow", "slots", "inner", "groups", "total", "steps", "value", "count", "0"]


@pytest.mark.parametrize("restore", [lambda x: x, serialization.to_state_dict], ids=["", "dicts"])
def test_no_name_of_a_link_or_a_label_changes_what_is_kept(restore):
    _, trained = train(ADAM, random_tree(), gradients(2))
    for name in NAMES:
        wrapped = optx.partition({name: optx.chain(**{name: optx.lookahead(ADAM)})}, name)
        there, _ = optx.carry_over(restore(trained), wrapped.init(ZEROS))
        back, _ = optx.carry_over(restore(there), optx.partition({name: ADAM}, name).init(ZEROS))
        assert_same_bits(back, trained)


@pytest.mark.parametrize("restore", [lambda x: x, serialization.to_state_dict], ids=["", "dicts"])
def test_no_key_of_a_parameter_changes_what_is_kept(restore):
    shapes = {name: {"value": (2,), name: (2,)} for name in NAMES} | {"x": {"value": (2,)}}
    params, old = train(ADAM, random_tree(shapes=shapes), gradients(1, shapes=shapes))
    state, _ = optx.carry_over(restore(old), optx.skip_nonfinite(ADAM).init(params))
    assert_same_bits(state["skip_nonfinite"].inner, old)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_state_on_other_devices_is_moved_under_set_mesh(axis_type):
    here, there = (
        make_mesh((2,), ("x",), (axis_type,), devices=jax.devices()[i : i + 2]) for i in (0, 2)
    )
    params, trained = train(ADAM, random_tree(), gradients(2))
    old = jax.device_put(trained, NamedSharding(there, PartitionSpec()))
    with set_mesh(here):
        fresh = ADAM.init(jax.device_put(params, NamedSharding(here, PartitionSpec("x"))))
        state, report = optx.carry_over(old, fresh)
    assert not report.fresh
    assert_same_bits(state, trained)
    assert jax.tree.all(jax.tree.map(lambda a, b: a.sharding == b.sharding, state, fresh))


@pytest.mark.catalog(cheap=True)
def test_any_state_comes_back_whole_from_plain_dicts_and_into_a_group(tx, tags):
    rng, params = np.random.default_rng(0), random_tree()
    shapes = jax.eval_shape(tx.init, params)
    old = jax.tree.map(lambda x: rng.integers(1, 100, x.shape).astype(x.dtype), shapes)
    saved = serialization.to_state_dict(old)
    for link in (tx, *([] if tags.loss_scale else [optx.partition({"g": tx}, "g")])):
        state, report = optx.carry_over(saved, jax.eval_shape(link.init, params))
        assert not report.fresh and not report.dropped
        assert list(map(id, jax.tree.leaves(state))) == list(map(id, jax.tree.leaves(old)))


@pytest.mark.parametrize("was_weighted", [False, True])
def test_a_sum_is_not_taken_for_a_weighted_mean(was_weighted):
    before, tx = (optx.accumulate(ADAM, 3, weighted=x) for x in (was_weighted, not was_weighted))
    _, old = before.step(ONES, ZEROS, before.init(ZEROS), **({"weight": 5} if was_weighted else {}))
    with pytest.raises(ValueError, match="drops the gradients of its open window"):
        optx.carry_over(old, tx.init(ZEROS))
    state, report = optx.carry_over(old, tx.init(ZEROS), strict=False)
    assert state["accumulate"].phase == 0 and "accumulate/total/w" in report.dropped
