"""Transforming some leaves, and freezing some."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.helpers import VIEWS, assert_close, assert_same_bits, gradients, random_tree, train

LORA = {"kernel": (6, 4), "lora_a": (6, 2), "lora_b": (2, 4)}
FROZEN = optx.by_path({"lora_*": False}, default=True)
FINE_TUNE = optx.chain(
    optx.freeze(FROZEN), optx.clip_by_global_norm(4.5), optx.adamw(0.1, eps=0.1, weight_decay=0.1)
)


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
