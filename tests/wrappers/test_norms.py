import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import optx
from tests.helpers import VIEWS, assert_close, assert_same_bits, random_tree
from tests.versions import nnx_update

SHAPES = {"layers": [{"w": (4, 3), "b": (3,)}, {"w": (3, 3)}], "head": (3,)}
PARAMS, GRADS = random_tree(0, shapes=SHAPES), random_tree(1, shapes=SHAPES)
NORMS = ("grad_norm", "update_norm", "param_norm")


def norm(tree):
    return np.sqrt(sum((np.abs(np.complex128(x)) ** 2).sum() for x in jax.tree.leaves(tree)))


def step(tx, grads=GRADS, params=PARAMS, view=VIEWS[0]):
    params, state = jax.jit(view, static_argnums=0)(tx, grads, params, tx.init(params))
    return params, optx.metrics(state)


def norms_of(log, group):
    return [log[f"record_norms/{group}/{name}"] for name in NORMS]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "inner", [optx.adamw(0.1), optx.lookahead(optx.sgd(0.1), 1)], ids=["rule", "in-place"]
)
def test_each_leaf_has_its_norms_and_the_step_is_unchanged(inner, view):
    new, log = step(optx.record_norms(inner), view=view)
    assert_close(new, step(inner, view=view)[0])
    assert sum(key.endswith("_norm") for key in log) == 4 * 3
    grad, old, new = (tree["layers"][0]["w"] for tree in (GRADS, PARAMS, new))
    assert_close(norms_of(log, "layers/0/w"), [norm(grad), norm(new - old), norm(new)])


def test_groups_pool_their_leaves_and_none_leaves_one_out():
    groups = optx.by_path({"*/b": None, "layers/*": "body"}, default="head")
    _, log = step(optx.record_norms(optx.sgd(0.5), groups))
    assert {key.split("/")[1] for key in log if key.endswith("_norm")} == {"body", "head"}
    size = norm([layer["w"] for layer in GRADS["layers"]])
    assert_close(norms_of(log, "body")[:2], [size, size / 2])


@pytest.mark.parametrize(
    "size, dtype", [(1e30, np.float32), (1e-30, np.float32), (3e4, np.float16), (1j, np.complex64)]
)
def test_norms_neither_overflow_nor_underflow(size, dtype):
    grads = jnp.full(9, size, dtype)
    _, log = step(optx.record_norms(optx.sgd(1.0)), grads, 0 * grads)
    np.testing.assert_allclose(norms_of(log, "params"), 3 * abs(size), rtol=1e-5)


def test_a_leaf_that_does_not_move_has_an_update_norm_of_zero():
    frozen = optx.by_path({"head": "frozen"}, default="train")
    tx = optx.record_norms(
        optx.partition({"train": optx.sgd(0.1), "frozen": optx.set_to_zero()}, frozen)
    )
    log = step(tx, {**GRADS, "layers": [GRADS["layers"][0], {"w": None}]})[1]
    assert_close(norms_of(log, "head"), [norm(GRADS["head"]), 0, norm(PARAMS["head"])])
    assert_close(norms_of(log, "layers/1/w"), [0, 0, norm(PARAMS["layers"][1])])


def test_around_a_guard_it_shows_which_leaf_was_not_finite():
    tx = optx.record_norms(optx.skip_nonfinite(optx.adam(0.1)))
    new, log = step(tx, {**GRADS, "head": jnp.full(3, np.nan)})
    assert_same_bits(new, PARAMS)
    assert [key for key, x in log.items() if np.isnan(x)] == ["record_norms/head/grad_norm"]
    assert not any(x for key, x in log.items() if key.endswith("update_norm"))


def test_the_names_are_the_same_under_nnx():
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optx.record_norms(optx.sgd(0.1)), wrt=nnx.Param)
    nnx_update(optimizer, model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert_close(
        norms_of(optx.metrics(optimizer.opt_state), "bias"), np.sqrt([3, 0.03, 0.03]).tolist()
    )


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: optx.record_norms(optx.sgd(0.1), {"layers": "a"}), "groups"),
        (lambda: optx.record_norms(optx.sgd(0.1), {"layers": 1, "head": "1"}), "1.*'1'|'1'.*1"),
        (lambda: optx.record_norms(optx.sgd(0.1), {"layers": 0.5, "head": "a"}), "groups.*layers"),
        (lambda: optx.record_norms(optx.loss_scale(optx.sgd(0.1))), r"loss_scale\(record_norms\("),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make().init(PARAMS)


def test_a_state_with_other_groups_is_refused():
    state = optx.record_norms(optx.sgd(0.1)).init(PARAMS)
    with pytest.raises(ValueError, match="carry_over"):
        optx.record_norms(optx.sgd(0.1), "all").step(GRADS, PARAMS, state)
