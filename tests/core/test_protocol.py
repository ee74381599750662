import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.catalog import signum
from tests.helpers import (
    VIEWS,
    after_steps,
    assert_close,
    assert_same_bits,
    gradients,
    random_tree,
    recipe,
    train,
)

ONE = jnp.ones(2)
ADAM = optx.adam(0.1)


def test_link_names():
    inner = optx.chain(optx.clip(1.0), optx.clip(2.0))
    tx = optx.chain(inner, optax.scale(2.0), optx.ema(), optx.ema(), clip=optx.identity())
    assert list(tx.init(random_tree())) == ["clip_2", "clip_3", "custom", "ema", "ema_2", "clip"]


def test_rebuilding_a_transformation_compiles_nothing(compilations):
    params = random_tree()
    step = jax.jit(lambda tx, *a: tx.step(*a), static_argnums=0)

    def cell():
        tx = optx.skip_nonfinite(recipe())
        carry = step(tx, params, params, tx.init(params))
        for _ in range(3):
            carry = tx.step(params, *carry)

    cell()
    assert compilations
    compilations.clear()
    cell()
    assert not compilations


def test_values_compare_across_number_types_and_containers():
    assert optx.sgd(np.float32(0.5)) == optx.sgd(jnp.array(0.5)) == optx.sgd(0.5)
    mask = {"w": True, "b": False}
    tx = optx.adamw(0.1, mask=mask)
    mask["b"] = True
    assert tx == optx.adamw(0.1, mask={"b": False, "w": True}) != optx.adamw(0.1, mask=mask)
    assert optx.by_path({"a": 1, "*": 2}, 0) != optx.by_path({"*": 2, "a": 1}, 0)


def test_the_values_in_the_code_rule_on_resuming():
    params, state = optx.sgd(1.0).step(1.0, jnp.zeros(()), optx.sgd(1.0).init(0.0))
    assert optx.sgd(lambda step: 10.0 * step).step(1.0, params, state)[0] == -11


def test_a_python_float_trains_and_numpy_arrays_work():
    tx, params = optx.adamw(0.1, weight_decay=0), {"x": 1.0, "y": np.ones(2), "n": 10}
    params, _ = tx.step({"x": 2.0, "y": np.ones(2), "n": 0}, params, tx.init(params))
    assert_close([params["x"], params["y"]], [0.9, np.full(2, 0.9)])
    assert params["n"] == 10


@pytest.mark.parametrize("with_params", [True, False])
def test_a_missing_gradient_skips_its_whole_subtree(with_params):
    tx, params = optx.adam(0.1), {"head": random_tree(), "body": random_tree(1)}
    _, state = train(tx, params, [params])
    updates, new = tx.update(params | {"body": None}, state, params if with_params else None)
    assert not jax.tree.leaves(updates["body"])
    assert_same_bits(new["adam"].slots["mu"]["body"], state["adam"].slots["mu"]["body"])
    assert not np.array_equal(
        new["adam"].slots["mu"]["head"]["w"], state["adam"].slots["mu"]["head"]["w"]
    )


def test_without_parameters_updates_have_the_gradients_dtype():
    tx = optx.scale_by_adam()
    assert tx.update(jnp.ones(2, jnp.float16), tx.init(jnp.ones(2)))[0].dtype == jnp.float16


def test_without_parameters_a_gradient_for_a_leaf_with_no_state_is_refused():
    tx, params = optx.adam(0.1), {"w": jnp.ones(2), "n": jnp.array(3)}
    with pytest.raises(ValueError, match="If it is an integer, pass params"):
        tx.update({"w": jnp.ones(2), "n": jnp.array(5.0)}, tx.init(params))


@pytest.mark.parametrize("params", [{}, None, {"n": 3}, {"empty": jnp.zeros((0, 3))}])
def test_nothing_to_train(params):
    tx = optx.skip_nonfinite(recipe())
    updates, state = tx.update({"p": params}, tx.init({"p": params}), {"p": params})
    assert jax.tree.structure(updates["p"]) == jax.tree.structure(params)
    assert optx.metrics(state)["adamw/count"] == 1


def test_values_stay_wide_between_links():
    tx, params = optx.chain(optx.scale(1e-10), optx.scale(1e10)), jnp.zeros(1, jnp.float16)
    assert tx.step(jnp.ones(1, jnp.float16), params, tx.init(params))[0] == 1


def test_apply_updates_rounds_once():
    # Rounded first, the update would make a tie, and the sum would round down.
    assert optx.apply_updates(jnp.ones((), jnp.bfloat16), jnp.array(2**-8 + 2**-18)) == 1 + 2**-7


@pytest.mark.parametrize("view", VIEWS)
def test_a_pair_of_functions(view):
    def update(grads, count):
        return jax.tree.map(lambda g: -0.1 * g, grads), count + 1

    tx = optx.GradientTransformation(init=lambda params: jnp.zeros((), int), update=update)
    params, count = train(tx, random_tree(), gradients(3), view)
    assert count == 3
    assert_close(params, train(optx.sgd(0.1), random_tree(), gradients(3))[0])


@pytest.mark.parametrize(
    "foreign", [optax.trace(0.5), optax.masked(optax.trace(0.5), {"w": False, "b": True})]
)
def test_a_foreign_moment_waits_while_its_leaf_has_no_gradient(foreign):
    tx, ones = optx.chain(foreign), {"w": jnp.ones(2), "b": jnp.ones(2)}
    state = tx.init(ones)
    for grads in (ones, ones | {"b": None}, ones | {"b": None}, ones):
        updates, state = tx.update(grads, state, ones)
    assert_close(updates["b"], np.full(2, 1.5))


def test_a_foreign_state_keeps_the_dtype_that_init_gave_it():
    tx = optx.GradientTransformation(
        lambda params: jnp.zeros((), jnp.bfloat16), lambda g, total: (g, total + g)
    )
    _, total = train(tx, jnp.zeros(()), [jnp.float32(1)] * 3)
    assert_same_bits(total, np.array(3, jnp.bfloat16))


def test_a_reset_clears_a_foreign_moment_and_lets_its_schedule_go_on():
    tx = optx.lookahead(optax.sgd(lambda step: 10.0**step, 0.5), 2, 1.0, reset_state=True)
    assert_close(train(tx, jnp.zeros(()), [-1.0] * 4)[0], 1 + 15 + 100 + 1500)


def test_update_takes_optaxs_keywords():
    tx, params, grads = optx.adamw(0.1), random_tree(), random_tree(1)
    state = tx.init(params)
    expected = tx.update(grads, state, params)
    assert_same_bits(tx.update(updates=grads, state=state, params=params), expected)
    assert_same_bits(tx.update(grads=grads, state=state, params=params), expected)
    with pytest.raises(TypeError, match="grads is missing"):
        tx.update(state=state, params=params)
    with pytest.raises(TypeError, match="state is missing"):
        tx.update(updates=grads)


def test_keywords_reach_the_links_that_take_them():
    seen = {}

    def named(grads, state, params=None, *, value):
        seen["named"] = value
        return grads, state

    def open_ended(grads, state, params=None, **extra):
        seen["open"] = extra
        return grads, state

    tx = optx.skip_nonfinite(optx.chain((len, named), optax.scale(1.0), (len, open_ended)))
    tx.update([1.0], tx.init([1.0]), [1.0], value=3, other=4)
    assert seen == {"named": 3, "open": {"value": 3, "other": 4}}


def test_a_users_rule_gets_storage_and_a_settable_rate():
    tx, params = signum(0.1, state_dtype="int8"), jnp.zeros((32, 32))
    state = optx.set_learning_rate(tx.init(params), 0.5)
    params, state = tx.step(jnp.ones((32, 32)), params, state)
    assert state["signum"].slots["mu"].dtype == jnp.int8 and (params == -0.5).all()
    with pytest.raises(ValueError, match="signum: learning_rate"):
        signum(-1.0)


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda g, p, slots, h: None, "must return an array"),
        (lambda g, p, slots, h: slots.typo, "no slot 'typo'"),
        (lambda g, p, slots, h: setattr(slots, "mu", g.sum()), "Slot 'mu' has shape"),
    ],
)
def test_mistakes_in_a_users_rule(apply, message):
    tx = type("broken", (signum,), {"apply": staticmethod(apply)})(0.1)
    with pytest.raises((ValueError, AttributeError), match=message):
        tx.update(jnp.ones(2), tx.init(jnp.ones(2)))


def test_a_rule_with_an_integer_slot_on_some_leaves_only():
    class every_other(optx.Rule):
        @staticmethod
        def slots(p, h):
            return {"calls": jnp.zeros((), jnp.int32)} if p.ndim == 2 else {}

        @staticmethod
        def apply(g, p, slots, h):
            if g.ndim < 2:
                return -g
            slots.calls += 1
            return -g * (slots.calls % 2)

    tx, grads = every_other(), random_tree()
    updates, state = tx.update(grads, tx.init(grads))
    assert_close(updates, jax.tree.map(jnp.negative, grads))
    assert_same_bits(state["every_other"].slots["calls"], np.int32(1))


def test_a_rule_whose_methods_take_self():
    with pytest.raises(TypeError, match="staticmethod"):
        type("broken", (optx.Rule,), {"apply": lambda self, g, p, slots, h: g})


def test_constants_are_checked_inside_jit():
    scale = jnp.float32(4.0)
    state = jax.jit(lambda: optx.loss_scale(optx.identity(), scale).init(0.0))()
    assert optx.scale_loss(1.0, state) == 4


def zeroed(state):
    return jax.tree.map(jnp.zeros_like, state)


@pytest.mark.parametrize(
    "tx",
    [
        ADAM,
        optx.inject_hyperparams(optx.adam)(0.1),
        optx.inject_hyperparams(optx.adam)(optx.linear_schedule(0.0, 0.1, 2)),
        optx.chain(ADAM, optx.reduce_on_plateau(), optx.lookahead(None, 2), optx.ema(0.5)),
        optx.loss_scale(ADAM),
        optx.schedule_free_adamw(0.1),
    ],
)
def test_a_zeroed_state_trains_as_a_fresh_one(tx):
    params, state = after_steps(tx, ONE, ONE, 3, value=1.0)
    ours, fresh = (
        after_steps(tx, params, ONE, 4, state=x, value=1.0)[0] for x in (zeroed(state), None)
    )
    np.testing.assert_allclose(ours, fresh, atol=0.2 if isinstance(tx, optx.loss_scale) else 1e-6)
    assert (ours < params - 0.1).all()
