import jax
import jax.numpy as jnp
import optax
import pytest

import optx
from tests.helpers import VIEWS, assert_close, assert_same_bits, gradients, random_tree, train

SHAPES = {"body": {"w": (3, 3), "bias": (3,)}, "head": [(3, 2), (2,)]}
PARAMS, GRADS = random_tree(shapes=SHAPES), gradients(6, shapes=SHAPES)
FROZEN_BODY = optx.partition(
    {"fit": optx.adamw(0.1), "fixed": optx.set_to_zero()}, {"body": "fixed", "head": "fit"}
)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("inner", [optx, optax])
def test_matches_optax(view, inner):
    def groups(library):
        clipped = library.chain(library.clip_by_global_norm(0.5), library.sgd(0.1, 0.9))
        return {"a": library.adamw(0.1), "b": clipped, "unused": library.adam(1.0)}

    labels = optx.by_path({"*/bias": "a", "head/0": "a"}, default="b")
    expected = train(optx.chain(optax.partition(groups(optax), labels)), PARAMS, GRADS)[0]
    assert_close(
        train(optx.partition(groups(inner), labels), PARAMS, GRADS, view)[0], expected, atol=1e-5
    )


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "tx",
    [
        FROZEN_BODY,
        optx.chain(FROZEN_BODY, optx.add_decayed_weights(-0.1), optax.trace(0.5), optx.ema()),
        optx.lookahead(FROZEN_BODY, 2, reset_state=True),
        optx.chain(optx.accumulate(FROZEN_BODY, 2), optx.ema(every=2)),
        optx.skip_nonfinite(optx.master_weights(FROZEN_BODY)),
        optx.kahan(FROZEN_BODY),
        optx.stochastic_rounding(FROZEN_BODY),
    ],
    ids=lambda tx: type(tx).__name__,
)
def test_frozen_leaves_keep_their_bits_and_cost_no_state(tx, view):
    start = random_tree(0, jnp.bfloat16, SHAPES)
    start["body"]["bias"] = jnp.array([-0.0, 1, 2], jnp.bfloat16)
    params, state = train(tx, start, GRADS, view)
    assert_same_bits((params["body"], optx.eval_params(state, params)["body"]), [start["body"]] * 2)
    assert (params["head"][0] != start["head"][0]).any()
    assert "body" not in str([path for path, _ in jax.tree.leaves_with_path(state)])


def test_accumulation_keeps_the_frozen_gradients_that_a_clip_reads():
    tx = optx.chain(optx.clip_by_global_norm(1.0), FROZEN_BODY)
    states = [train(t, PARAMS, GRADS)[1] for t in (tx, optx.accumulate(tx, 1))]
    assert_close(*(optx.metrics(state)["clip_by_global_norm/grad_norm"] for state in states))


def test_a_label_without_a_transformation():
    with pytest.raises(ValueError, match=r"'head/0' has the label 'typo'.*\['a'\]"):
        optx.partition({"a": optx.sgd(0.1)}, {"body": "a", "head": "typo"}).init(PARAMS)


def test_the_first_matching_glob_wins():
    labels = optx.by_path({"body/w": 1, "body/*": 2, "*/1": 3}, default=4)(PARAMS)
    assert labels == {"body": {"w": 1, "bias": 2}, "head": [4, 3]}


def test_a_mask_inside_a_group_may_name_leaves_outside_it():
    mask = optx.by_path({"*/bias": False, "head/1": False}, default=True)
    tx = optx.partition(
        {0: optx.add_decayed_weights(1.0, mask), 1: optx.identity()}, {"body": 1, "head": 0}
    )
    updates, _ = tx.update(PARAMS, tx.init(PARAMS), PARAMS)
    assert_close(updates["head"], [2 * PARAMS["head"][0], PARAMS["head"][1]])


def test_extra_keywords_can_be_cut_down_to_the_group():
    def add(grads, state, params, *, shift):
        return jax.tree.map(jnp.add, grads, shift), state

    groups, labels = {"a": (lambda _: (), add), "b": optx.identity()}, {"body": "a", "head": "b"}
    tx = optx.partition(groups, labels, mask_compatible_extra_args=True)
    updates, _ = tx.update(PARAMS, tx.init(PARAMS), PARAMS, shift=PARAMS)
    assert_close((updates["body"]["w"], updates["head"]), (2 * PARAMS["body"]["w"], PARAMS["head"]))
