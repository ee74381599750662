import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import optx
from tests.helpers import (
    after_steps,
    assert_same_bits,
    gradients,
    random_tree,
    recipe,
    train,
    types,
)

ADAMW = optx.adamw(0.1)
ADAM = optx.adam(0.1)
PARAMS = {"a": jnp.ones(2), "b": jnp.ones(3)}


def carried(old_state, tx, params, **options):
    fresh = tx.init(params)
    state, report = optx.carry_over(old_state, fresh, **options)
    assert types(state) == types(fresh)
    assert len(report.kept) + len(report.fresh) == len(jax.tree.leaves(fresh))
    return state, report


@pytest.mark.parametrize(
    "changed",
    [
        optx.chain(optx.clip(100.0), ADAMW, optx.ema()),
        optx.skip_nonfinite(optx.master_weights(ADAMW)),
        optx.lookahead(ADAMW),
        optx.partition({"a": ADAMW, "b": ADAMW}, {"w": "a", "b": "b"}),
    ],
    ids=lambda tx: type(tx).__name__,
)
def test_training_goes_on_after_adding_or_wrapping(changed):
    params, old = train(ADAMW, random_tree(), gradients(3))
    state, report = carried(old, changed, params)
    assert not report.dropped
    assert_same_bits(changed.step(params, params, state)[0], ADAMW.step(params, params, old)[0])


def test_removing_links_reports_them():
    params, old = train(optx.skip_nonfinite(recipe()), random_tree(), gradients(3))
    state, report = carried(old, ADAMW, params)
    (note,) = report.notes
    assert "takes what 'skip_nonfinite/inner/ema' held" in note and note in str(report)
    assert_same_bits(state["adamw"], old["skip_nonfinite"].inner["adamw"])
    assert not report.fresh and "skip_nonfinite/inner/ema/average/w" in report.dropped
    assert "dropped  skip_nonfinite/total_skipped" in str(report)


def test_a_new_layer_and_a_new_shape():
    params, old = train(ADAMW, random_tree(), gradients(3))
    params |= {"b": jnp.ones(5), "inner": {"w": params["w"]}}
    with pytest.raises(ValueError, match="bias correction"):
        carried(old, ADAMW, params)
    state, report = carried(old, ADAMW, params, strict=False)
    assert_same_bits(state["adamw"].slots["nu"]["w"], old["adamw"].slots["nu"]["w"])
    assert report.dropped == ["adamw/slots/mu/b", "adamw/slots/nu/b"]
    assert report.fresh == [f"adamw/slots/{s}/{p}" for s in ("mu", "nu") for p in ("b", "inner/w")]


def test_a_change_of_storage():
    params, old = train(ADAMW, random_tree(), gradients(3))
    assert not carried(old, optx.adamw(0.1, state_dtype="bfloat16"), params)[1].fresh
    coded, report = carried(old, optx.adamw(0.1, state_dtype="int8"), params)
    assert not report.dropped and (coded["adamw"].steps, coded["adamw"].age) == (3, 3)
    tx, grown = optx.adamw(0.1, state_dtype="int8"), params | {"b": jnp.ones(9)}
    with pytest.raises(ValueError, match="resize=True"):
        carried(coded, tx, grown)
    _, report = carried(coded, tx, grown, strict=False)
    assert "adamw/slots/mu_scale/b" in report.fresh and "adamw/slots/mu_scale/w" in report.kept


def test_from_orbax_without_a_target(tmp_path):
    shapes = {"layers": [(2, 2), (2,)]}
    params, old = train(recipe(), random_tree(shapes=shapes), gradients(4, shapes=shapes))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", old)
        checkpointer.wait_until_finished()
        plain = checkpointer.restore(tmp_path / "state")
    state, report = carried(plain, optx.skip_nonfinite(recipe()), params)
    assert not report.dropped
    assert_same_bits(state["skip_nonfinite"].inner, old)


def test_groups_merge_into_one_link():
    params, old = train(
        optx.partition({"a": ADAMW, "b": ADAMW}, {"w": "a", "b": "b"}), random_tree(), gradients(3)
    )
    state, report = carried(old, ADAMW, params)
    assert not report.dropped
    assert_same_bits(state, train(ADAMW, random_tree(), gradients(3))[1])


def trained(tx, params=PARAMS, steps=3):
    return after_steps(tx, params, params, steps, "update")[1]


@pytest.mark.parametrize(
    ("old", "new", "hint"),
    [
        (ADAM, ADAM.init({"model": PARAMS}), "starts afresh"),
        (ADAM, ADAM.init(PARAMS | {"c": jnp.ones(4)}), "partition group"),
        (
            optax.MultiSteps(optax.adam(0.1), 4, use_grad_mean=False),
            optx.accumulate(ADAM, 4, mean=False).init(PARAMS),
            "mean or a sum",
        ),
    ],
)
def test_losing_state_raises_unless_told_to_go_on(old, new, hint):
    with pytest.raises(ValueError, match=f"{hint}.*strict=False"):
        optx.carry_over(trained(old), new)
    assert hint in str(optx.carry_over(trained(old), new, strict=False)[1])


@pytest.mark.parametrize("new", [ADAM.init(PARAMS), ADAM.init({"a": PARAMS["a"]})])
def test_removing_a_link_or_a_leaf_is_no_error(new):
    state, report = optx.carry_over(trained(optx.chain(ADAM, optx.ema())), new)
    assert state["adam"].age == 3 and "'ema'" in report.notes[0]


def test_nor_is_replacing_a_rule_by_another():
    assert optx.carry_over(trained(ADAM), optx.lion(0.1).init(PARAMS))[1].kept == ["lion/steps"]


def test_the_factors_of_optax_s_adafactor_do_not_change_places():
    tx = optx.chain(optax.adafactor(0.1, min_dim_size_to_factor=2))
    old, new = trained(tx, jnp.ones((2, 3))), tx.init(jnp.ones((4, 3)))
    with pytest.raises(ValueError, match="changed places"):
        optx.carry_over(old, new, resize=True)
    state, _ = optx.carry_over(old, tx.init(jnp.ones((2, 5))), resize=True)
    assert (state["custom"][0].v_col > 0).tolist() == [True] * 3 + [False] * 2
