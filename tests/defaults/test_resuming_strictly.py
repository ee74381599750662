"""`carry_over` refuses to lose state for a link and a leaf that are still there."""

import jax.numpy as jnp
import optax
import pytest

import optx
from tests.defaults.shared import run

ADAM, PARAMS = optx.adam(0.1), {"a": jnp.ones(2), "b": jnp.ones(3)}


def trained(tx, params=PARAMS, steps=3):
    return run(tx, params, params, steps, "update")[1]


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
def test_it_raises_unless_told_to_go_on(old, new, hint):
    with pytest.raises(ValueError, match=f"{hint}.*strict=False"):
        optx.carry_over(trained(old), new)
    assert hint in str(optx.carry_over(trained(old), new, strict=False)[1])


@pytest.mark.parametrize("new", [ADAM.init(PARAMS), ADAM.init({"a": PARAMS["a"]})])
def test_removing_a_link_or_a_leaf_is_no_error(new):
    state, report = optx.carry_over(trained(optx.chain(ADAM, optx.ema())), new)
    assert state["adam"].age == 3 and "'ema'" in report.notes[0]


def test_nor_is_replacing_a_rule_by_another():
    assert optx.carry_over(trained(ADAM), optx.lion(0.1).init(PARAMS))[1].kept == []


def test_the_factors_of_optax_s_adafactor_do_not_change_places():
    tx = optx.chain(optax.adafactor(0.1, min_dim_size_to_factor=2))
    old, new = trained(tx, jnp.ones((2, 3))), tx.init(jnp.ones((4, 3)))
    with pytest.raises(ValueError, match="changed places"):
        optx.carry_over(old, new, resize=True)
    state, _ = optx.carry_over(old, tx.init(jnp.ones((2, 5))), resize=True)
    assert (state["custom"][0].v_col > 0).tolist() == [True] * 3 + [False] * 2
