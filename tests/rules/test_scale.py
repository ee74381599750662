import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.helpers import assert_close, random_tree

SHAPES = {"layers": [{"w": (4, 3), "b": (3,)}, {"w": (3, 3)}], "head": (3,)}
PARAMS, GRADS = random_tree(0, shapes=SHAPES), random_tree(1, shapes=SHAPES)


def test_a_factor_for_each_layer():
    by_depth = optx.by_path({f"layers/{i}/*": 0.5 ** (2 - i) for i in range(2)}, default=1.0)
    factors = {"layers": [{"w": 0.25, "b": 0.25}, {"w": 0.5}], "head": 1}
    expected = jax.tree.map(lambda p, g, f: p - 0.1 * f * g, PARAMS, GRADS, factors)
    for given in (by_depth, factors, {"layers": [0.25, jnp.float32(0.5)], "head": 1}):
        tx = optx.chain(optx.sgd(0.1), optx.scale(given))
        assert_close(tx.step(GRADS, PARAMS, tx.init(PARAMS))[0], expected)
        assert "0.25 to 2 leaves (15): layers/0/b, layers/0/w" in str(optx.summary(tx, PARAMS))


def test_a_factor_may_be_traced_and_none_is_one():
    def scaled(factor):
        tx = optx.scale(optx.by_path({"layers/*": factor}, default=None))
        return tx.update(GRADS, tx.init(PARAMS))[0]

    updates = jax.jit(scaled)(3.0)
    assert_close(updates["head"], GRADS["head"])
    assert_close(updates["layers"], jax.tree.map(lambda g: 3 * g, GRADS["layers"]))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: optx.scale({"layers": 1.0, "head": np.nan}), "step_size.*head"),
        (lambda: optx.scale({"layers": 1.0, "head": np.ones(7)}), "head.*does not broadcast"),
        (lambda: optx.scale({"layers": 1.0, "head": lambda step: 1.0}), "head.*schedule"),
        (lambda: optx.scale({"layers": 1.0}), "scale: .*no entry for .head"),
        (lambda: optx.scale(optx.by_path({"head": "fast"}, 1.0)), "step_size.*head"),
        (lambda: optx.scale(optx.by_path({"haed": 2.0}, 1.0)), "matches no leaf"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make().init(PARAMS)
