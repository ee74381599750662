"""A rule's slots as other code reads them, and the mistakes that a rule of your own can make."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.helpers import assert_close, assert_same_bits, is_finite, random_tree, train


@pytest.mark.parametrize(("state_dtype", "rtol"), [(None, 1e-5), ("int8", 2**-3)])
def test_a_slot_is_an_attribute_of_the_record(state_dtype, rtol):
    grads = random_tree() | {"frozen": None}
    record = train(optx.adam(0.1, state_dtype=state_dtype), grads, [grads])[1]["adam"]
    assert record.mu["frozen"] is None
    assert_close(record.mu, jax.tree.map(lambda g: 0.1 * np.array(g), grads), rtol)
    assert_close(record.nu, jax.tree.map(lambda g: 0.001 * np.array(g) ** 2, grads), rtol, 1e-9)
    assert "mu" not in record._fields
    for same in (copy.deepcopy(record), pickle.loads(pickle.dumps(record))):
        assert_same_bits(same.mu, record.mu)
    with pytest.raises(AttributeError, match=r"no 'trace'.*'mu'"):
        _ = record.trace


def test_a_slot_can_be_read_from_a_tree_of_shapes_or_of_anything_else():
    shapes = jax.eval_shape(optx.adam(0.1, state_dtype="int8").init, random_tree())
    assert shapes["adam"].mu["w"].shape == (4, 4)
    assert jax.tree.map(lambda _: "spec", shapes)["adam"].nu == {"w": "spec", "b": "spec"}


def _by_rank(params):
    return jax.tree.map(lambda x: "muon" if x.ndim > 1 else "adamw", params)


MUONS = {
    "plain": lambda: optx.muon(0.1),
    "neurons": lambda: optx.muon(0.1, normalize_neurons=True),
    "routed": lambda: optx.muon(0.1, muon_weight_dimension_numbers=_by_rank),
    "wrapped": lambda: optx.skip_nonfinite(optx.chain(optx.clip(1.0), optx.muon(0.1))),
}


@pytest.mark.parametrize("name", MUONS)
def test_optax_maps_over_the_parameters_in_muons_state(name):
    tx, params = MUONS[name](), random_tree()
    state = jax.eval_shape(tx.init, params)
    marked = optax.tree_map_params(tx, lambda _: "mapped", state)
    for mark, leaf in zip(jax.tree.leaves(marked), jax.tree.leaves(state), strict=True):
        assert (mark == "mapped") == bool(leaf.shape)


def test_optax_maps_over_muons_state_beside_a_tree_of_specs():
    tx, params = optx.muon(0.1), random_tree()
    specs = {"w": "rows", "b": "whole"}
    state, choose = tx.init(params), lambda x, spec: None if x is None else spec
    marked = optax.tree_map_params(tx, choose, state, specs, is_leaf=lambda x: x is None)["muon"]
    assert (marked.mu, marked.nu) == (specs, specs | {"w": None})


class descent(optx.Rule):
    learning_rate: float

    @staticmethod
    def apply(g, p, slots, h):
        return -h.learning_rate * g


def test_an_argument_that_hides_the_step_count_is_refused():
    class tempered(descent):
        t: float = 2.0

    with pytest.raises(TypeError, match=r"'t' replaces the step count.*Rename"):
        tempered(0.1)


def test_a_refresh_that_never_runs_is_refused():
    class forgetful(descent):
        @staticmethod
        def refresh_slots(slots, h):
            pass

    class mended(forgetful):
        period: int = 2
        refresh_slots_every = "period"

    with pytest.raises(TypeError, match=r"refresh_slots never runs\. Set refresh_slots_every"):
        forgetful(0.1)
    mended(0.1)


WITHOUT_EPS = {
    "adam": lambda: optx.adam(0.1, eps=0),
    "averaged": lambda: optx.chain(
        optx.adamw(0.1, eps=0), optx.lookahead(sync_period=1), optx.ema(0.9)
    ),
    "momentum": lambda: optx.chain(optx.scale_by_adam(eps=0), optx.sgd(0.1, 0.9)),
    "clipped": lambda: optx.chain(optx.adam(0.1, eps=0), optx.clip_by_global_norm(1.0)),
    "master": lambda: optx.master_weights(optx.adam(0.1, eps=0)),
    "rmsprop": lambda: optx.rmsprop(0.1, eps=0, momentum=0.9),
    "lamb": lambda: optx.lamb(0.1, eps=0),
    "adafactor": lambda: optx.adafactor(0.1, min_dim_size_to_factor=2, eps=0, momentum=0.5),
    "adamax": lambda: optx.chain(optx.adamax(0.1, eps=0), optx.trace(0.9)),
    "injected": lambda: optx.chain(
        optx.inject_hyperparams(optx.adam)(0.1, eps=0.0), optx.trace(0.9)
    ),
    "muon": lambda: optx.chain(optx.muon(0.1, eps=0), optx.trace(0.9)),
    "soap": lambda: optx.soap(0.1, eps=0),
    "schedule_free": lambda: optx.schedule_free_adamw(0.1, eps=0),
}


@pytest.mark.quick("adam", "momentum")
@pytest.mark.parametrize("name", WITHOUT_EPS)
def test_a_guard_keeps_zero_over_zero_out_of_the_run(name):
    tx, params = optx.skip_nonfinite(WITHOUT_EPS[name]()), jnp.ones((2, 2))
    grads = [jnp.zeros((2, 2)), jnp.array([[1.0, 0], [0, 0]])]
    new, state = train(tx, params, grads)
    assert is_finite((new, state))
    assert new[0, 0] < 1
