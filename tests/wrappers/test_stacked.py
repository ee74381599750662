"""An array for a stack of layers does what a value for each of the separate layers does."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import VIEWS, assert_close, assert_same_bits, gradients, random_tree, train
from tests.training.models import assert_ordinary, inputs, passes, small, small_loss
from tests.versions import IS_OLD, make_mesh, set_mesh

SHAPES = {"w": (3, 4, 5), "b": (3, 5)}
LOWER = np.array([True, True, False])
CLIP, ADAMW = optx.clip_by_global_norm(1.0), optx.adamw(0.1, weight_decay=0.5)


def by_layer(values):
    return {"w": values[:, None, None], "b": values[:, None]}


def apart(tree):
    return jax.tree.map(list, tree)


def both_ways(make, values, grads, view=VIEWS[0]):
    """The parameters and the state, stacked and as separate leaves."""
    params, separate = random_tree(shapes=SHAPES), dict.fromkeys(SHAPES, values.tolist())
    stacked = train(make(by_layer(values)), params, grads, view)
    return stacked, train(make(separate), apart(params), [*map(apart, grads)], view)


@pytest.mark.parametrize(
    "make, values",
    [
        (lambda x: optx.chain(ADAMW, optx.scale(x)), np.array([0.25, 0.5, 1])),
        (lambda x: optx.adamw(0.1, weight_decay=0.5, mask=x), LOWER),
        (lambda x: optx.adabelief(0.1, weight_decay=0.5, weight_decay_mask=x), LOWER),
        (lambda x: optx.add_decayed_weights(0.5, x), LOWER),
    ],
)
def test_factors_and_decay_masks(make, values):
    (stacked, _), (separate, _) = both_ways(make, values, gradients(3, shapes=SHAPES))
    assert_close(apart(stacked), separate)
    assert re.search(
        "decays|factors from 0.25 to 1", str(optx.summary(make(by_layer(values)), stacked))
    )


def shrink(params):
    return jax.tree.map(lambda p: p / 2, params)


AROUND = {
    "guard": lambda f: optx.skip_nonfinite(optx.chain(f, CLIP, ADAMW)),
    "spikes-window": lambda f: optx.skip_spikes(optx.accumulate(optx.chain(f, CLIP, ADAMW), 2)),
    "project": lambda f: optx.chain(f, ADAMW, optx.project(shrink), optx.ema(0.5)),
    "optax": lambda f: optx.chain(
        f, optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=1)
    ),
    "lookahead": lambda f: optx.lookahead(optx.chain(f, ADAMW), 2, 1.5),
    "group": lambda f: optx.chain(optx.masked(f, True), optx.sgd(0.1, 0.9)),
    "prodigy": lambda f: optx.chain(f, optx.prodigy(1.0, estim_lr0=0.1)),
    "schedule-free": lambda f: optx.chain(f, optx.schedule_free_adamw(0.1, weight_decay=0.5)),
    "fused": lambda f: optx.fused(optx.skip_nonfinite(optx.chain(f, CLIP, ADAMW))),
}


@pytest.mark.quick("guard-*", "project-*step", "optax-*step")
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", AROUND)
def test_frozen_layers_never_move_and_count_in_no_norm(name, view):
    grads = [
        g | {"w": g["w"].at[0].set(jnp.nan).at[1].set(1e9)} for g in gradients(4, shapes=SHAPES)
    ]
    (stacked, _), (separate, _) = both_ways(
        lambda x: AROUND[name](optx.freeze(x)), LOWER, grads, view
    )
    assert_close(apart(stacked), separate)
    assert_same_bits(stacked["w"][:2], random_tree(shapes=SHAPES)["w"][:2])


def test_frozen_layers_count_in_no_trust_ratio():
    params, grads = random_tree(shapes=(3, 5)), gradients(2, shapes=(3, 5))
    lamb = optx.lamb(0.1, weight_decay=0.5)
    whole = train(optx.chain(optx.freeze(LOWER[:, None]), lamb), params, grads)[0]
    assert_close(whole[2:], train(lamb, params[2:], [g[2:] for g in grads])[0])


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_a_traced_mask_freezes_a_layer_for_a_while_and_keeps_its_state(state_dtype):
    def make(frozen):
        inner = optx.adamw(0.1, state_dtype=state_dtype)
        averaged = optx.lookahead(inner, 1, state_dtype="bfloat16")
        return optx.chain(optx.freeze((jnp.arange(16) < frozen)[:, None]), averaged)

    step = jax.jit(lambda frozen, *args: make(frozen).step(*args))
    params, grads = random_tree(shapes=(16, 20)), gradients(2, shapes=(16, 20))
    before = step(0, grads[0], params, make(0).init(params))
    after = step(8, 1e-3 * grads[1], *before)
    old, new = ((p, s["lookahead"].inner["adamw"].mu) for p, s in (before, after))
    assert_same_bits([x[:8] for x in new], [x[:8] for x in old])
    assert_close(new[1][8:], 0.9 * old[1][8:].astype(float), 0.13, 1e-3)


@pytest.mark.parametrize("groups", [None, "all"])
def test_a_norm_for_each_layer(groups):
    tx = optx.record_norms(optx.sgd(0.5), groups, stacked=True)
    params, grads = (
        random_tree(shapes=SHAPES),
        jax.tree.map(np.float64, random_tree(1, shapes=SHAPES)),
    )
    grads["w"][1] *= 1e25  # whose squares overflow
    params, state = jax.jit(tx.step)(grads, params, tx.init(params))
    found = [
        optx.metrics(state)[f"record_norms/{groups or 'w'}/{x}_norm"]
        for x in ("grad", "update", "param")
    ]

    def norms(tree):
        leaves = jax.tree.leaves(tree if groups else tree["w"])
        return np.sqrt(sum(np.sum(np.float64(x).reshape(3, -1) ** 2, 1) for x in leaves))

    assert_close(found, [norms(grads), norms(grads) / 2, norms(params)])


def test_all_of_it_under_make_step():
    rule = optx.adamw(0.05, eps=1e-3, weight_decay=0.5, mask=by_layer(~LOWER))
    frozen = optx.freeze(lambda params: by_layer(jnp.arange(3) < 1))
    inner = optx.chain(frozen, CLIP, rule, optx.scale(by_layer(np.array([0.25, 0.5, 1]))))
    for tx in (
        optx.skip_nonfinite(optx.record_norms(inner, stacked=True)),
        optx.record_norms(inner, "all", True),
    ):
        assert not assert_ordinary(small_loss, tx, small(), inputs(2))
        assert IS_OLD or passes(small_loss, tx, small(), *inputs(1)) == 2


@pytest.mark.parametrize(
    "tx, message",
    [
        (optx.scale({"w": np.ones(3), "b": 1}), r"at 'w' has shape \(3,\).*shape \(3, 1, 1\)"),
        (optx.scale(np.ones((3, 1, 1))), r"at 'b' has shape \(3, 1, 1\).*shape \(3, 1\)"),
        (optx.freeze({"w": LOWER, "b": False}), r"freeze: mask at 'w' has shape \(3,\)"),
        (optx.adamw(0.1, mask=LOWER[:, None, None]), "adamw: mask at 'b' has shape"),
        (optx.freeze(by_layer(np.ones(3))), "or an array of booleans"),
        (optx.masked(ADAMW, by_layer(LOWER)), "one concrete True or False for each leaf, got"),
        (optx.record_norms(ADAMW, "all", {"w": True, "b": False}), "both must be stacked"),
    ],
)
def test_an_array_that_does_not_fit(tx, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tx.init(random_tree(shapes=SHAPES))


def test_an_array_is_part_of_the_value():
    factors = np.ones((3, 1))
    tx = optx.scale(factors)
    assert tx == optx.scale(np.ones((3, 1))) and hash(tx) == hash(optx.scale(np.ones((3, 1))))
    factors[0] = 2
    assert tx == optx.scale(np.ones((3, 1))) != optx.scale(factors)
    with pytest.raises(ValueError, match="finite"):
        optx.scale(np.array([1, np.nan]))


@pytest.mark.parametrize(
    "rule",
    [
        optx.adafactor(0.1, min_dim_size_to_factor=4, clipping_threshold=0.8),
        optx.chain(optx.clip_by_block_rms(0.5), optx.sgd(0.1)),
    ],
)
def test_frozen_layers_count_in_no_mean(rule):
    params, grads = random_tree(shapes=(3, 4, 5)), gradients(2, shapes=(3, 4, 5))
    whole = train(optx.chain(optx.freeze(LOWER[:, None, None]), rule), params, grads)[0]
    assert_close(whole[2:], train(rule, params[2:], [g[2:] for g in grads])[0])


def test_a_layer_that_froze_late_leaves_prodigy_its_estimate():
    rule, grads = optx.prodigy(1.0, estim_lr0=0.1), jnp.ones((3, 5))
    stacked = optx.chain(optx.freeze(LOWER[:, None]), rule)
    whole = optx.chain(optx.freeze(False), rule)
    start = train(whole, grads, [grads] * 3)
    found = train(stacked, start[0], [grads] * 9, state=start[1])[0]
    start = train(whole, [*grads], [[*grads]] * 3)
    expected = train(whole, start[0], [[None, None, grads[2]]] * 9, state=start[1])[0]
    assert_close([*found], expected)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("window", [lambda tx: tx, lambda tx: optx.accumulate(tx, 2)])
@pytest.mark.parametrize("rounding", [optx.kahan, optx.master_weights])
def test_no_projection_moves_or_counts_a_frozen_layer(rounding, window, view):
    frozen = optx.freeze(lambda _: jnp.asarray(LOWER)[:, None] | False)
    inner = optx.chain(frozen, ADAMW, optx.project(optax.projections.projection_l2_ball))
    params = jnp.full((3, 5), 2, jnp.bfloat16)
    new = train(rounding(window(inner)), params, [-params] * 2, view)[0]
    assert_same_bits(new[:2], params[:2])
    assert optx.global_norm(new[2]) == pytest.approx(1, 0.02)


@pytest.mark.parametrize(
    "around", [optx.skip_nonfinite, lambda tx: optx.accumulate(tx, lambda _: 1, noise_scale=True)]
)
def test_layers_thaw_on_an_injected_schedule(around):
    def make(frozen):
        return optx.chain(optx.freeze(jnp.arange(4) < frozen), optx.sgd(1.0))

    tx = around(optx.inject_hyperparams(make)(lambda step: 3 - step))
    assert train(tx, jnp.zeros(4), [jnp.ones(4)] * 3)[0].tolist() == [0, -1, -2, -3]


def test_a_group_of_stacks_that_are_sharded_differently():
    tx = optx.record_norms(optx.sgd(0.5), "all", stacked=True)
    with set_mesh(make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        params = jax.device_put([jnp.ones((4, 2))] * 2, [P("x"), P(None, "x")])
        state = jax.jit(tx.step)(params, params, tx.init(params))[1]
    assert_close(optx.metrics(state)["record_norms/all/grad_norm"], np.full(4, 2.0))


def test_a_frozen_layer_does_not_catch_up_with_its_master_copy():
    inner = optx.master_weights(optx.sgd(1.0))
    params = random_tree(shapes=(3, 200)).astype(jnp.bfloat16)
    grads, view = gradients(2, shapes=(3, 200)), VIEWS[1]
    before, state = train(optx.chain(optx.freeze(False), inner), params, grads, view)
    after = train(optx.chain(optx.freeze(LOWER[:, None]), inner), before, grads, view, state)[0]
    assert_same_bits(after[:2], before[:2])
