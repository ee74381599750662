"""States saved in a released format restore whole, and step as they did then.

`python -m tests.integration.test_stored_format` saves one for each transformation that has none.
A saved file is never rewritten: users hold checkpoints like it.
"""

import pathlib

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests import catalog
from tests.helpers import assert_close, assert_same_bits, gradients, random_tree, train, types
from tests.integration import release

FOLDER = pathlib.Path(__file__).parent / "format_1"
STATEFUL = [name for name in catalog.ALL if name not in ("freeze", "identity", "set_to_zero")]
GRADS = gradients(5)


def first_params():
    return random_tree() | {"b": random_tree(dtype=jnp.bfloat16)["b"]}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_saved_state_restores_and_steps(name):
    tx, saved = (
        (catalog.ALL | release.RETIRED)[name](0.1),
        flax.serialization.msgpack_restore((FOLDER / f"{name}.msgpack").read_bytes()),
    )
    fresh = tx.init(first_params())
    state = jax.tree.map(jnp.asarray, flax.serialization.from_state_dict(fresh, saved["state"]))
    assert types(state) == types(fresh)
    if name == "offload":  # Flax restores no placement
        state = jax.device_put(state, jax.tree.map(lambda x: x.sharding, fresh))
    restored = flax.serialization.to_state_dict(state)
    assert jax.tree.structure(restored) == jax.tree.structure(saved["state"])
    assert_same_bits(restored, saved["state"])
    params, state = train(tx, saved["params"], GRADS[3:], release.step, state)
    for actual, key in ((params, "later"), (optx.eval_params(state, params), "weights")):
        # Each of the two steps may round the bfloat16 leaf either way.
        for leaf, rtol, atol in (("w", 1e-3, 1e-4), ("b", 2**-6, 2**-6)):
            before, expected = (np.asarray(saved[k][leaf], float) for k in ("params", key))
            noise = rounding_noise(tx, catalog.tags_of(name), before, expected)
            assert_close(actual[leaf], expected, rtol, atol + noise)


def rounding_noise(tx, tags, before, after):
    """Which way narrow state is rounded at random is no part of the format. How far it is, is."""
    if not tags.narrow_state:
        return 0
    if not isinstance(tx, optx.Rule):  # one spacing of the weights that it keeps
        return 2**-7 * np.abs(after).max()
    spacing = 2**-3 if tx.state_dtype == "int8" else 2**-7
    return 2 * spacing * np.abs(after - before).max()  # one for each of two steps


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in STATEFUL:
        if not (file := FOLDER / f"{name}.msgpack").exists():
            tx = catalog.ALL[name](0.1)
            params, state = train(tx, first_params(), GRADS[:3])
            later, later_state = train(tx, params, GRADS[3:], state=state)
            weights = optx.eval_params(later_state, later)
            saved = {"params": params, "state": state, "later": later, "weights": weights}
            file.write_bytes(flax.serialization.to_bytes(saved))
