"""Without `jit`, a step is one compiled call, which is never stale and keeps nothing alive."""

import collections
import copy
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import optx
from optx._arrays import compiled
from tests.helpers import VIEWS, assert_close, gradients, random_tree, recipe, train
from tests.versions import enable_x64, needs_new_jax

PARAMS, ONES = random_tree(), jnp.ones(2)


def loop(tx, view, steps=3):
    params, state = PARAMS, tx.init(PARAMS)
    for grads in gradients(steps):
        params, state = view(tx, grads, params, state)
    return params, state


@pytest.mark.parametrize("view", VIEWS)
def test_it_gives_what_a_jitted_loop_gives(tx, tags, view):
    # Narrow state is rounded at random, and one last digit can change the way that it goes.
    tolerance = 0.05 if tags.narrow_state else 1e-4
    assert_close(loop(tx, view)[0], train(tx, PARAMS, gradients(3), view)[0], tolerance, tolerance)


def test_a_new_rate_in_an_array_compiles_nothing(compilations):
    params, rates = jnp.ones(3), [jnp.float32(x) for x in (0.5, 0.25, 0.0)]
    state = optx.sgd(rates[0]).init(params)
    optx.sgd(rates[0]).step(params, params, state)
    compilations.clear()
    moved = [optx.sgd(rate).step(params, params, state)[0] for rate in rates]
    assert not compilations
    assert_close(moved, [np.full(3, x) for x in (0.5, 0.75, 1)])


@pytest.mark.parametrize("view", VIEWS)
def test_a_step_is_one_program_and_new_numbers_compile_nothing(view, compilations):
    def build(x):
        rule = optx.adamw(x, b1=x, weight_decay=x)
        return optx.chain(optx.clip_by_global_norm(x), rule, optx.ema(x))

    params = random_tree(shapes=[(3, 7), (11,)])
    state = build(0.5).init(params)
    compilations.clear()
    view(build(0.1), params, params, state)
    assert len(compilations) == (1 if view is VIEWS[0] else 2)  # `apply_updates` is another
    compilations.clear()
    moved = [view(build(x), params, params, state)[0] for x in (0.2, 0.3)]
    assert not compilations
    assert_close(moved[1], jax.jit(view, static_argnums=0)(build(0.3), params, params, state)[0])


def test_a_number_that_changes_its_sign_is_checked_again():
    good, bad = (optx.chain(optx.scale_by_adam(), optx.scale(x)) for x in (-0.1, 0.1))
    assert (good.step(ONES, ONES, good.init(ONES))[0] < 1).all()
    with pytest.raises(ValueError, match="would climb"):
        bad.step(ONES, ONES, bad.init(ONES))


def test_the_users_code_is_read_afresh_on_every_call():
    now = {"x": 1.0}

    class scaled(optx.Rule):
        @staticmethod
        def apply(g, p, slots, h):
            return -now["x"] * g

    def is_on(params):
        return [now["x"] == 1]

    def moves(tx):
        now["x"] = 1.0
        state, found = tx.init([ONES]), []
        for now["x"] in (1.0, 2.0, 1.0):
            found.append(float(1 - tx.step([ONES], [ONES], state)[0][0][0]))
        return found

    joined = optx.join_schedules([lambda step: now["x"], optx.constant_schedule(0.0)], [5])
    lowest = optx.project(lambda p: [jnp.maximum(p[0], 1 - now["x"])])
    for tx in (
        optx.sgd(lambda step: now["x"] if step < 5 else 0.0),
        optx.sgd(joined),
        optx.sgd(Partial(lambda factor, step: factor * now["x"] if step < 5 else 0.0, 1.0)),
        optx.sgd(optx.join_schedules([Partial(lambda step: now["x"])], [])),
        optx.chain(optx.sgd(9.0), optx.project(Partial(lambda p: [0 * p[0] + 1 - now["x"]]))),
        optx.inject_hyperparams(optx.sgd)(lambda step: now["x"]),
        optx.inject_hyperparams(lambda rate: optx.sgd(rate * now["x"]))(1.0),
        optx.chain(optx.masked(optx.scale(0.5), is_on), optx.sgd(2.0)),
        optx.chain(optx.sgd(9.0), lowest),
        optx.chain(optax.sgd(lambda step: now["x"])),
        scaled(),
    ):
        assert moves(tx) == [1, 2, 1], tx


def test_a_users_schedule_is_read_at_its_own_links_count():
    tx = optx.chain(optx.clip(9.0), optx.accumulate(optx.sgd(lambda step: 10.0**step), 2))
    params, state = 0.0 * ONES, tx.init(ONES)
    for _ in range(6):
        params, state = tx.step(-ONES, params, state)
    assert_close(params, np.full(2, 111))


def test_what_does_not_move_comes_back_as_the_same_object():
    model = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    grads = eqx.tree_at(lambda m: m.layers[0].bias, eqx.filter(model, eqx.is_array), None)
    tx = optx.sgd(0.5)
    new, _ = tx.step(grads, model, tx.init(model))
    assert new.activation is model.activation and new.layers[0].bias is model.layers[0].bias
    assert_close(new.layers[0].weight, model.layers[0].weight / 2)


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optx.chain(optax.identity(), tx)])
def test_no_array_outlives_a_step_even_without_a_collection(wrap):
    mask, params = jnp.array([True, False]), jnp.ones(2)
    tx = wrap(optx.skip_nonfinite(optx.accumulate(optx.chain(optx.freeze(mask), recipe()), 1)))
    state = tx.step(params, params, tx.init(params))[1]
    gc.collect()
    gc.disable()
    try:
        old = [weakref.ref(x) for x in jax.tree.leaves(state) if x.ndim] + [weakref.ref(params)]
        tx.step(params, params, state)
        del state, params
        assert not any(ref() is not None for ref in old)
    finally:
        gc.enable()
    mask = weakref.ref(mask)
    del tx
    gc.collect()
    assert mask() is None


def test_the_cache_is_bounded_and_a_step_donates_nothing():
    assert compiled._program.cache_info().maxsize == 64
    tx, params = optx.adam(0.1), jnp.ones(2)
    state = tx.init(params)
    tx.step(params, params, state)
    assert not any(x.is_deleted() for x in jax.tree.leaves((params, state)))


def test_a_weight_that_makes_no_sense_is_still_refused():
    tx = optx.accumulate(optx.sgd(1.0), 2, weighted=True)
    with pytest.raises(ValueError, match=r"weight must be in \[0, inf\)"):
        tx.step(ONES, ONES, tx.init(ONES), weight=-1)
    with pytest.raises((TypeError, ValueError), match="weight"):
        tx.step(ONES, ONES, tx.init(ONES), weight={"a": 1.0})
    assert_close(
        tx.step(ONES, ONES, tx.init(ONES), weight=np.int64(2**33), flush=True)[0], 0 * ONES
    )


@jax.tree_util.register_pytree_node_class
class Noted:
    def __init__(self, w, note):
        self.w, self.note = w, note

    def tree_flatten(self):
        return (self.w,), self.note

    @classmethod
    def tree_unflatten(cls, note, leaves):
        return cls(*leaves, note)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("notes", [({"drop": 0.1}, {"drop": 0.1}), (1, True), (np.ones(2),) * 2])
def test_a_model_keeps_its_own_static_data(notes, view):
    tx = optx.sgd(0.1)
    for note in map(copy.copy, notes):
        model = Noted(ONES, note)
        assert view(tx, model, model, tx.init(model))[0].note is note


def test_a_python_number_promotes_no_state():
    with enable_x64():
        tx, params = optx.loss_scale(optx.sgd(0.1, 0.9), init_scale=4.0), jnp.ones(2, "float32")
        state = tx.init(params)
        new = tx.step(params, params, state)[1]
        assert jax.tree.map(jnp.result_type, new) == jax.tree.map(jnp.result_type, state)


def test_an_update_is_never_the_callers_numpy_array():
    tx, grads = optx.identity(), np.ones(2, np.float32)
    assert isinstance(tx.update(grads, tx.init(grads))[0], jax.Array)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("odd", [np.array(["a"]), np.datetime64("2020"), np.ma.array([1])])
def test_a_leaf_that_jax_cannot_take_passes_through(odd, view):
    tx, params = optx.sgd(0.5), {"w": ONES, "x": odd}
    assert view(tx, {"w": ONES, "x": None}, params, tx.init(params))[0]["x"] is odd


@needs_new_jax  # for Refs
def test_a_ref_may_stand_twice():
    tx, params = optx.sgd(0.5), [jax.new_ref(ONES)] * 2
    assert_close(tx.update([ONES] * 2, tx.init(params), params)[0], [-ONES / 2] * 2)


@pytest.mark.parametrize("mask", [1.0, [np.float32(1)], [jnp.ones(())]])
def test_a_mask_may_be_a_float(mask):
    tx = optx.adamw(1.0, weight_decay=0.5, mask=mask)
    assert_close(tx.step([0 * ONES], [ONES], tx.init([ONES]))[0], [ONES / 2])


def test_a_mask_is_not_called_on_an_empty_tree():
    tx = optx.adamw(0.1, mask=lambda p: {"w": p["w"].ndim > 1})
    assert tx.step({}, {}, tx.init({}))[0] == {}


def test_init_is_one_program_and_gives_what_the_operations_give(compilations):
    params = random_tree(shapes=[(5, 3), (13,), (2, 2, 2)])
    compilations.clear()
    states = [optx.chain(optx.adagrad(x, x), optx.ema(x)).init(params) for x in (0.1, 0.2)]
    assert len(compilations) == 1
    assert_close(states[1], optx.chain(optx.adagrad(0.2, 0.2), optx.ema(0.2))._first_state(params))


def test_init_reads_a_users_schedule_afresh():
    now = {}
    tx = optx.sgd(lambda step: now["x"] + step)
    for now["x"] in (1.0, 2.0):
        assert optx.get_learning_rate(tx.init(ONES)) == now["x"]


def test_a_schedule_with_a_new_peak_compiles_nothing(compilations):
    def rates(peak):
        schedule = optx.warmup_cosine_decay_schedule(0.0, peak, 4, 12)
        tx = optx.sgd(schedule)
        moved = tx.update(ONES, optx.set_step(tx.init(ONES), 2))[0]
        return schedule(2), schedule(jnp.asarray(8)), -np.asarray(moved)[0]

    rates(0.25)
    compilations.clear()
    found = rates(0.5)
    assert not compilations
    np.testing.assert_allclose(found, 0.25, rtol=1e-6)


def test_each_helper_of_a_loop_is_one_program(compilations):
    tx, params = recipe(), random_tree(shapes=[(5, 4), (17,)])
    state = tx.step(params, params, tx.init(params))[1]
    compilations.clear()
    for rate in (0.25, 0.5):
        pinned = optx.set_learning_rate(state, rate)
        assert float(optx.metrics(pinned)["adamw/learning_rate"]) == rate
        optx.eval_params(pinned, params)
    assert len(compilations) == 3
    in_order = jax.jit(lambda state: collections.OrderedDict(optx.metrics(state)))(state)
    assert list(optx.metrics(state)) == list(in_order)
    with pytest.raises(ValueError, match=r"value must be in \[0, inf\)"):
        optx.set_learning_rate(state, -1.0)


def test_a_users_eval_weights_is_read_afresh():
    now = {}

    class shifted(optx.Rule):
        slots = staticmethod(lambda p, h: {"mu": 0.0})
        apply = staticmethod(lambda g, p, slots, h: -g)
        eval_weights = staticmethod(lambda p, slots, h: p + now["x"])

    _, state = shifted().step(ONES, ONES, shifted().init(ONES))
    for now["x"] in (1.0, 2.0):
        assert_close(optx.eval_params(state, ONES), ONES + now["x"])
