"""Transforming some leaves, and freezing some."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.helpers import (
    VIEWS,
    assert_close,
    assert_same_bits,
    gradients,
    random_tree,
    train,
)

LORA = {"kernel": (6, 4), "lora_a": (6, 2), "lora_b": (2, 4)}
FROZEN = optx.by_path({"lora_*": False}, default=True)
FINE_TUNE = optx.chain(
    optx.freeze(FROZEN), optx.clip_by_global_norm(4.5), optx.adamw(0.1, eps=0.1, weight_decay=0.1)
)
ONE = jnp.ones(2)
SGD = optx.sgd(1e-4)
CLIP = optx.clip_by_global_norm(1.0)


def test_freezing_first_is_torchs_requires_grad_false():
    torch = pytest.importorskip("torch")
    params, grads = random_tree(shapes=LORA), gradients(6, shapes=LORA)
    tensors = {name: torch.tensor(np.array(x)) for name, x in params.items()}
    optimizer = torch.optim.AdamW(tensors.values(), 0.1, eps=0.1, weight_decay=0.1)
    for step in grads:
        for name in ("lora_a", "lora_b"):
            tensors[name].grad = torch.tensor(np.array(step[name]))
        norm = torch.nn.utils.clip_grad_norm_(tensors.values(), 4.5)
        optimizer.step()
    ours, state = train(FINE_TUNE, params, grads)
    assert_close(ours, {name: x.numpy() for name, x in tensors.items()})
    assert_close(optx.metrics(state)["clip_by_global_norm/grad_norm"], norm.numpy())


@pytest.mark.quick("spikes-*")
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "wrap",
    [
        optx.skip_spikes,
        lambda tx: optx.loss_scale(optx.accumulate(optx.chain(tx, optx.ema()), 1), 1.0),
        lambda tx: optx.master_weights(optx.lookahead(tx, 1)),
    ],
    ids=["spikes", "scaled", "copies"],
)
def test_a_frozen_leaf_costs_no_state_and_its_gradient_is_never_read(wrap, view):
    tx, params = wrap(FINE_TUNE), random_tree(dtype=jnp.bfloat16, shapes=LORA)
    grads = params | {"kernel": params["kernel"] * np.nan}
    new, state = jax.jit(view, static_argnums=0)(tx, grads, params, tx.init(params))
    assert LORA["kernel"] not in [x.shape for x in jax.tree.leaves(state)]
    assert_same_bits(new["kernel"], params["kernel"])
    assert (abs(new["lora_a"] - params["lora_a"]) > 0).any()


def test_masked_passes_the_other_gradients_on_as_optax_does():
    mask = {"w": True, "b": False}
    ours = optx.masked(optx.accumulate(optx.adam(0.1), 2), mask)
    theirs = optax.masked(optax.MultiSteps(optax.adam(0.1), 2), mask)
    expected, _ = train(theirs, random_tree(), gradients(4), VIEWS[1])
    assert_close(train(ours, random_tree(), gradients(4), VIEWS[1])[0], expected)


def test_mistakes():
    with pytest.raises(ValueError, match=r"loss_scale\(masked\(\.\.\.\)\)"):
        optx.masked(optx.loss_scale(optx.sgd(0.1)), True)
    with pytest.raises(TypeError, match="freeze: mask is None"):
        optx.freeze(None)
    with pytest.raises(ValueError, match="freeze: mask has no entry for 'b'"):
        optx.freeze({"w": True}).init(random_tree())
    with pytest.raises(ValueError, match="two links are named 'a'"):
        optx.named_chain(("a", optx.identity()), ("a", optx.identity()))
    with pytest.raises(TypeError, match="takes pairs"):
        optx.named_chain(optx.identity())


@pytest.mark.parametrize("link", [optx.ema(0.9), optx.lookahead()])
def test_a_leaf_that_is_frozen_after_init_is_refused(link):
    state = optx.chain(optx.freeze(False), SGD, link).init([ONE, ONE])
    with pytest.raises(ValueError, match="carry_over"):
        optx.chain(optx.freeze([True, False]), SGD, link).step([ONE, ONE], [ONE, ONE], state)


FREEZERS = {
    "partition": optx.partition({"on": optx.sgd(1.0), "off": optx.set_to_zero()}, ["on", "off"]),
    "freeze": optx.chain(optx.freeze([False, True]), optx.sgd(1.0)),
    "last": optx.chain(optx.sgd(1.0), optx.freeze([False, True])),
    "masked": optx.chain(optx.sgd(1.0), optx.masked(optx.set_to_zero(), [False, True])),
    "part": optx.chain(optx.freeze([False, np.array([True])]), optx.sgd(1.0)),
}


@pytest.mark.parametrize("name", FREEZERS)
@pytest.mark.parametrize(
    ("around", "frozen"),
    [
        (lambda tx: optx.chain(CLIP, tx), 100.0),
        (lambda tx: optx.chain(optax.clip_by_global_norm(1.0), tx), 100.0),
        (lambda tx: optx.skip_nonfinite(optx.accumulate(optx.chain(CLIP, tx), 1)), np.nan),
    ],
    ids=["clip", "optax", "guard"],
)
def test_frozen_leaves_count_in_no_norm_or_guard(name, around, frozen):
    tx, params, grads = (
        around(FREEZERS[name]),
        [jnp.zeros(1)] * 2,
        [jnp.ones(1), jnp.full(1, frozen)],
    )
    assert np.ravel(tx.step(grads, params, tx.init(params))[0]).tolist() == [-1, 0]
    assert np.ravel(tx.update(grads, tx.init(params), params)[0]).tolist() == [-1, 0]
