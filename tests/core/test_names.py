"""Names and paths are read, and never guessed."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.helpers import assert_close, assert_same_bits, gradients, random_tree, train


def test_a_name_means_the_outermost_average_stored_under_it():
    inner = optx.accumulate(optx.chain(optx.sgd(0.1), optx.ema(0.5)), 1)
    params, state = train(optx.chain(inner, optx.ema(0.9)), random_tree(), gradients(3))
    assert_same_bits(optx.eval_params(state, params, "ema"), state["ema"].average)
    assert not np.allclose(state["ema"].average["w"], state["accumulate"].inner["ema"].average["w"])


def test_a_name_means_the_outermost_clip_stored_under_it():
    inner = optx.accumulate(optx.clip_by_global_norm(0.5), 1)
    _, state = train(optx.chain(optx.clip_by_global_norm(1.0), inner), jnp.zeros(()), [5.0])
    norms = {key: float(x) for key, x in optx.metrics(state).items() if key.endswith("grad_norm")}
    assert norms.pop("clip_by_global_norm/grad_norm") == 5
    assert list(norms.values()) == [pytest.approx(1)]


def test_labels_that_are_stored_alike_are_refused():
    with pytest.raises(ValueError, match=r"read the same.*1, '1'.*rename"):
        optx.partition({1: optx.sgd(1.0), "1": optx.sgd(2.0)}, [1, "1"]).init([0.0, 0.0])


@pytest.mark.parametrize("method", ["get_metadata", "unbox"])
def test_a_module_with_a_method_of_flaxs_boxes_is_no_box(method):
    body = {"__annotations__": {"first": jax.Array, "second": jax.Array}, method: lambda self: {}}
    module = type(eqx.Module)("Layer", (eqx.Module,), body)
    tx, params = optx.add_decayed_weights(1.0, module(True, False)), module(*[jnp.ones(2)] * 2)
    updates, _ = tx.update(params, tx.init(params), params)
    assert_close((updates.first, updates.second), (np.full(2, 2), np.ones(2)))


@jax.tree_util.register_pytree_node_class
class Bag:
    """Flattens in the order of insertion, and tells JAX no keys."""

    def __init__(self, **entries):
        self.entries = entries

    def tree_flatten(self):
        return tuple(self.entries.values()), tuple(self.entries)

    @classmethod
    def tree_unflatten(cls, names, values):
        return cls(**dict(zip(names, values)))


@pytest.mark.parametrize("tx", [optx.sgd(1.0), optx.adam(1.0)], ids=["stateless", "slots"])
def test_a_keyless_tree_in_another_order_is_refused(tx):
    params, swapped = Bag(a=jnp.zeros(2), b=jnp.zeros(2)), Bag(b=jnp.ones(2), a=-jnp.ones(2))
    state = tx.init(params)
    assert_close(
        tx.step(Bag(a=-jnp.ones(2), b=jnp.ones(2)), params, state)[0].entries["a"], 1, 1e-4
    )
    for call in (
        lambda: tx.step(swapped, params, state),
        lambda: tx.update(swapped, state, params),
        lambda: optx.apply_updates(params, swapped),
    ):
        with pytest.raises(ValueError, match="structure"):
            call()


@pytest.mark.parametrize("empty", [{}, [], ()], ids=repr)
def test_lars_on_no_parameters(empty):
    tx = optx.lars(0.1)
    params, state = tx.step(empty, empty, tx.init(empty))
    assert params == empty and not jax.tree.leaves(state["lars"].slots)


def test_keys_that_read_the_same_are_refused_where_paths_decide():
    params = collections.OrderedDict({1: jnp.ones(2), "1": jnp.ones(2)})
    assert_close(train(optx.sgd(1.0), params, [params])[0], [np.zeros(2)] * 2)
    with pytest.raises(ValueError, match="Two leaves have the path '1'"):
        optx.add_decayed_weights(1.0, collections.OrderedDict({1: True, "1": False})).init(params)
