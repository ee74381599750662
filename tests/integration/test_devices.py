import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import (
    VIEWS,
    assert_close,
    gradients,
    random_tree,
    recipe,
    stack,
    through_step,
    train,
)
from tests.versions import make_mesh, shard_map

SHAPES = {"rows": (64, 32), "columns": (32, 64), "copied": (32,)}
SPECS = {"rows": P("data"), "columns": P(None, "data"), "copied": P()}
PARAMS, GRADS = random_tree(shapes=SHAPES), gradients(7, shapes=SHAPES)
RECIPE = optx.skip_nonfinite(recipe())
meshes = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


def on_mesh(axis_type, specs):
    mesh = make_mesh((4,), ("data",), (axis_type,))
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def assert_matches_one_device(tx, params, state, tolerance=1e-5):
    expected, expected_state = train(tx, PARAMS, GRADS)
    actual = jax.device_get((params, optx.eval_params(state, params)))
    assert_close(
        actual, (expected, optx.eval_params(expected_state, expected)), tolerance, tolerance
    )


@pytest.mark.quick("recipe-*-AxisType.Auto")  # the contract shards the others
@meshes
@pytest.mark.parametrize("jit_init", [False, True])
@pytest.mark.parametrize(
    ("tx", "tolerance"),
    [(RECIPE, 1e-5), (optx.adamw(0.01, state_dtype="int8"), 2e-3), (optx.adafactor(0.01, 8), 1e-5)],
    ids=["recipe", "int8", "adafactor"],
)
def test_sharded_parameters(axis_type, jit_init, tx, tolerance, compilations):
    shardings = on_mesh(axis_type, SPECS)
    params, *grads = (
        jax.device_put(tree, shardings) for tree in (random_tree(shapes=SHAPES), *GRADS)
    )
    state = (jax.jit(tx.init) if jit_init else tx.init)(params)
    planned = optx.state_shardings(tx, params, shardings)
    for x, sharding in zip(jax.tree.leaves(state), jax.tree.leaves(planned), strict=True):
        assert x.sharding.is_equivalent_to(sharding, x.ndim)
    step = jax.jit(lambda *a: tx.step(*a), donate_argnums=(1, 2))
    compilations.clear()
    for g in grads:
        params, state = step(g, params, state)
    assert len(compilations) == 1
    text = step.lower(g, params, state).compile().as_text()
    assert "num_partitions=4" in text and not re.search("all-gather|all-to-all", text)
    assert_matches_one_device(tx, params, state, tolerance)


@pytest.mark.quick("through_step-AxisType.Explicit")
@meshes
@pytest.mark.parametrize("view", VIEWS)
def test_split_state_with_replicated_parameters(axis_type, view):
    replicated, split = on_mesh(axis_type, (P(), P("data")))
    tx = optx.accumulate(RECIPE, 2)
    params, shardings = jax.device_put(PARAMS, replicated), optx.state_shardings(tx, PARAMS, split)
    state = jax.jit(tx.init, out_shardings=shardings)(params)
    step = jax.jit(functools.partial(view, tx), out_shardings=(replicated, shardings))
    for g in GRADS:
        params, state = step(jax.device_put(g, replicated), params, state)
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state))
    assert held / sum(x.nbytes for x in jax.tree.leaves(state)) == pytest.approx(0.25, abs=0.01)
    assert_matches_one_device(tx, params, state)


def test_shard_map_clips_by_the_global_norm():
    tx = optx.skip_nonfinite(recipe(axis_name="data"), axis_name="data")
    shardings, specs = on_mesh(AxisType.Auto, SPECS), optx.state_shardings(tx, PARAMS, SPECS)
    step = shard_map(
        tx.step,
        mesh=shardings["rows"].mesh,
        in_specs=(SPECS, SPECS, specs),
        out_specs=(SPECS, specs),
    )
    params, step = jax.device_put(PARAMS, shardings), jax.jit(step)
    state, bad = tx.init(params), GRADS[0] | {"rows": GRADS[0]["rows"].at[-1, 0].set(jnp.nan)}
    for g in [bad, *GRADS]:
        params, state = step(g, params, state)
    assert_close(optx.metrics(state)["clip_by_global_norm/grad_norm"], optax.tree.norm(GRADS[-1]))
    assert_matches_one_device(RECIPE, params, state)


def test_pmap_clips_by_the_global_norm():
    tx = optx.clip_by_global_norm(1.0, axis_name="i")
    clipped = jax.pmap(lambda g: tx.update(g, tx.init(g))[0], "i")(jnp.ones((4, 4)))
    assert_close(clipped, np.full((4, 4), 0.25))


def test_pmap_with_averaged_gradients():
    step = jax.pmap(lambda g, *carry: through_step(RECIPE, jax.lax.pmean(g, "i"), *carry), "i")
    params = stack([PARAMS] * 4)
    carry = (params, jax.pmap(RECIPE.init)(params))
    for g in GRADS:
        carry = step(
            stack([jax.tree.map(lambda x, k=k: k * x, g) for k in (0.5, 1.5, 0, 2)]), *carry
        )
    assert_matches_one_device(RECIPE, *jax.tree.map(lambda x: np.asarray(x)[1], carry))


def test_state_lives_on_the_parameters_device():
    params = jax.device_put(PARAMS, jax.devices()[2])
    assert {x.device for x in jax.tree.leaves(RECIPE.init(params))} == {jax.devices()[2]}


def test_shardings_for_an_optax_link():
    (adam, _) = optx.state_shardings(optx.chain(optax.adam(0.1)), PARAMS, SPECS)["custom"]
    assert (adam.count, adam.nu) == (P(), SPECS)


def test_a_parameter_named_like_a_slot():
    params, specs = {"w": jnp.ones(4), "mu": {"w": jnp.ones(4)}}, {"w": P(), "mu": {"w": P("data")}}
    assert optx.state_shardings(optx.adam(0.1), params, specs)["adam"].slots["mu"] == specs
