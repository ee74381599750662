"""Leaves that share a stack of matrices keep their own places on a mesh."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import assert_close, random_tree
from tests.versions import IS_OLD, make_mesh

SPECS = {"replicated": P(), "rows": P("x"), "columns": P(None, "x")}
SHAPES = dict.fromkeys(SPECS, (8, 8))
RULES = {
    "muon": lambda **options: optx.muon(0.1, ns_steps=1, **options),
    "normuon": lambda **options: optx.lookahead(
        optx.muon(0.1, ns_steps=1, normalize_neurons=True, state_dtype="int8", **options)
    ),
    "soap": lambda **options: optx.soap(0.1, **options),
}


def mesh_of(kind):
    return make_mesh((4,), ("x",), (AxisType[kind],))


@pytest.mark.quick("muon-Auto-step", "soap-Auto-step")
@pytest.mark.parametrize("view", ["step", "update", "eager"])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("rule", RULES)
def test_matrices_of_one_shape_keep_their_shardings(rule, kind, view):
    tx, plain = RULES[rule](), random_tree(shapes=SHAPES)
    params = jax.device_put(plain, {k: NamedSharding(mesh_of(kind), x) for k, x in SPECS.items()})
    state = tx.init(params)
    if view == "update":
        results = jax.jit(tx.update)(params, state, params)
    else:
        results = (jax.jit(tx.step) if view == "step" else tx.step)(params, params, state)
    for new, old in zip(jax.tree.leaves(results), jax.tree.leaves((params, state))):
        # An older JAX may choose to shard what was replicated, as it does for Optax's Muon.
        is_free = not old.ndim or (IS_OLD and old.sharding.is_fully_replicated)
        assert is_free or new.sharding.is_equivalent_to(old.sharding, old.ndim)


@pytest.mark.quick("muon-Auto-jit")
@pytest.mark.parametrize("view", ["jit", "eager"])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("rule", RULES)
def test_a_mesh_is_harmless_to_arrays_that_were_never_placed(rule, kind, view):
    def stepped(tx, wrap):
        return wrap(tx.step)(params, params, tx.init(params))[0]

    params = random_tree(shapes=SHAPES)
    new = stepped(RULES[rule](mesh=mesh_of(kind)), jax.jit if view == "jit" else lambda f: f)
    assert_close(new, stepped(RULES[rule](), jax.jit), 1e-4, 1e-5)
    assert not np.allclose(new["rows"], params["rows"])
