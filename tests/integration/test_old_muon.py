"""A run of `muon` that began under the routes of 0.2 goes on by the step that the error names."""

import pickle

import flax.serialization
import jax
import orbax.checkpoint as ocp
import pytest

import optx
from tests.helpers import assert_close, assert_same_bits, random_tree, train
from tests.integration import old_muon

PARAMS = random_tree(shapes=old_muon.SHAPES)
UPGRADES = {
    "default": ("muon_weight_dimension_numbers='2d'", "2d"),
    "neurons": (
        r"optx.MatrixAxes\(inputs=\(0, 1\), outputs=-1\)",
        old_muon.by_name(optx.MatrixAxes(inputs=(0, 1), outputs=-1)),
    ),
}
each_run = pytest.mark.parametrize("name", old_muon.RUNS)


def upgraded(name):
    routes = {"muon_weight_dimension_numbers": UPGRADES[name][1]}
    return optx.muon(**old_muon.RUNS[name]()._fields() | routes)


def restored(name, tx):
    target = {"params": PARAMS, "state": jax.eval_shape(tx.init, PARAMS), "later": PARAMS}
    return flax.serialization.from_bytes(target, (old_muon.FOLDER / f"{name}.msgpack").read_bytes())


def unpickled(name):
    return pickle.loads((old_muon.FOLDER / f"{name}.pickle").read_bytes())


@each_run
def test_the_error_names_the_upgrade(name):
    tx, state = unpickled(name)
    assert tx == old_muon.RUNS[name]()
    for old in (state, restored(name, tx)["state"]):
        with pytest.raises(ValueError, match=UPGRADES[name][0]):
            tx.step(PARAMS, PARAMS, old)


@each_run
def test_after_the_upgrade_it_restores_whole_and_goes_on_as_it_did(name):
    tx = upgraded(name)
    run, fresh = restored(name, tx), jax.eval_shape(tx.init, PARAMS)
    assert jax.tree.structure(run["state"]) == jax.tree.structure(fresh)
    assert_same_bits(run["state"], unpickled(name)[1])
    later, _ = train(tx, run["params"], old_muon.later_gradients(), state=run["state"])
    assert_close(later, run["later"], 1e-4, 1e-5)


@pytest.mark.full  # the test above restores it through Flax
def test_so_it_does_through_orbax_and_carry_over(tmp_path):
    state, fresh = unpickled("default")[1], upgraded("default").init(PARAMS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        assert_same_bits(checkpointer.restore(tmp_path / "state", fresh), state)
    carried, report = optx.carry_over(state, fresh)
    assert not report.fresh and not report.dropped
    assert_same_bits(carried, state)
    with pytest.raises(ValueError, match="muon_weight_dimension_numbers='2d'"):
        optx.carry_over(state, optx.muon(0.02).init(PARAMS))


def test_a_state_that_is_wrong_for_another_reason_gets_the_usual_advice():
    state = jax.eval_shape(optx.muon(0.1).init, {"embedding": random_tree(shapes=(5, 6))})
    params = {"embedding": PARAMS["embed"]["embedding"]}
    with pytest.raises(ValueError, match="carry_over"):
        jax.eval_shape(optx.muon(0.1).step, params, params, state)
