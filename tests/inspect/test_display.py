import jax
import jax.numpy as jnp
import optax
import pytest
from IPython.lib.pretty import pretty

import optx
from tests import catalog
from tests.helpers import random_tree, recipe

ONES = jnp.ones(4096, jnp.bfloat16)


@pytest.mark.parametrize("name", catalog.ALL)
def test_everything_displays(name):
    tx, params = catalog.ALL[name](0.1), random_tree()
    assert eval(pretty(tx), vars(optx) | vars(catalog)) == tx
    assert repr(tx).partition("(")[0] in tx._repr_html_()
    table = optx.summary(tx, params)
    state_bytes = sum(x.nbytes for x in jax.tree.leaves(tx.init(params)))
    assert f"{state_bytes / 20:.2f} bytes a parameter" in str(table)
    assert sum(row.state_bytes or 0 for row in table._rows) == state_bytes


def test_a_long_chain_is_broken_over_lines():
    lines = pretty(optx.skip_nonfinite(recipe())).splitlines()
    assert lines[:3] == [
        "skip_nonfinite(",
        "    chain(",
        "        clip_by_global_norm(max_norm=1.0),",
    ]


def test_the_summary_says_what_happens_to_which_leaf():
    params = {"embed": jnp.ones((9, 4)), "w": jnp.ones((4, 4)), "b": jnp.ones(4), "n": 3, "f": len}
    groups = {"fit": optx.muon(0.1, weight_decay=0.1), "fixed": optx.set_to_zero()}
    tx = optx.chain(
        optax.clip(1.0), optx.partition(groups, optx.by_path({"embed": "fixed"}, "fit"))
    )
    text = str(optx.summary(tx, params))
    for line in (
        "56 parameters in 3 leaves",
        "group fit",
        "trains with Muon 1 leaf (16): w",
        "trains with AdamW 1 leaf (4): b",
        "decays 1 leaf (16): w",
        "freezes 1 leaf (36): embed",
    ):
        assert line in text


def test_names_are_escaped():
    name = "<script>"
    tx = optx.partition({name: optx.adamw(0.1, mask=optx.by_path({name: True}, False))}, name)
    for page in (tx._repr_html_(), optx.summary(tx, {name: 1.0, "b": 1.0})._repr_html_()):
        assert name not in page and "&lt;script&gt;" in page


def test_ten_thousand_huge_leaves_stay_short_and_unallocated():
    params = {f"layer_{i}": jax.ShapeDtypeStruct((4096, 4096), jnp.float32) for i in range(10_000)}
    tx = optx.adamw(0.1, mask={key: key < "layer_5" for key in params})
    table = optx.summary(tx, params)
    assert "1.34 TB" in str(table)
    assert max(map(len, (str(table), table._repr_html_(), pretty(tx), tx._repr_html_()))) < 3000


def test_the_summary_names_as_many_leaves_as_it_is_asked_to():
    tables = ["a", "b", "c", "d" * 60]
    params = {name: jnp.ones((2, 2)) for name in tables} | {"bias": jnp.ones(2)}
    tx = optx.adamw(0.1, mask=optx.by_path({"bias": False}, default=True))
    assert str(optx.summary(tx, params)).endswith("(16): a, b, c and 1 more")
    assert str(optx.summary(tx, params, max_names=1)).endswith("(16): a and 3 more")
    assert str(optx.summary(tx, params, max_names=None)).endswith(f"(16): {', '.join(tables)}")
    with pytest.raises(ValueError, match="max_names must be a whole number"):
        optx.summary(tx, params, max_names=-1)


def test_the_summary_says_how_each_leaf_is_rounded():
    tx = optx.partition({"a": optx.sgd(0.1), "b": optx.kahan(optx.sgd(0.1))}, {"a": "a", "b": "b"})
    text = str(optx.summary(tx, {"a": ONES, "b": ONES}))
    assert "at random 1 leaf (4,096): a" in text and "compensation 1 leaf (4,096): b" in text
