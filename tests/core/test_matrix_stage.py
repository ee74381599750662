"""The stage that maps matrices in stacks, on one device and over a mesh."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from optx._core.rule.stacks import Spread
from tests.helpers import apart, assert_close, random_tree
from tests.versions import IS_OLD, make_mesh, shard_map

# Five of one shape, which no mesh here divides, and one of another.
SHAPES = {"same": 5 * [(8, 16)], "other": (16, 8), "vector": (8,)}
MUON = optx.muon(0.1, ns_steps=2)


class cube(optx.Rule):
    """A user's rule, whose update is `-G G' G`."""

    @staticmethod
    def matrices_for_apply(g, p, slots, h):
        return {"cubed": g} if g.ndim > 1 else {}

    @staticmethod
    def map_matrix(x, h):
        return x @ x.T @ x

    @staticmethod
    def apply(g, p, slots, h):
        return -h.cubed if g.ndim > 1 else -g


def first_step(tx):
    return lambda p: tx.step(p, p, tx.init(p))[0]


def products(compiled):
    """The shape of each matrix product that one device computes."""
    found = re.findall(r"= f32\[([\d,]+)\]\S* dot\(", compiled.as_text())
    return [tuple(map(int, shape.split(","))) for shape in found]


def test_a_users_rule_runs_once_for_each_shape():
    params = random_tree(
        shapes={"a": (3, 4), "b": (2, 2, 3, 4), "c": (4, 3), "d": (4,), "e": (0, 2)}
    )
    lowered = jax.jit(first_step(cube())).lower(params)
    if not IS_OLD:  # an older JAX lowers every platform's branch
        assert lowered.as_text().count("dot_general") == 4
    expected = {
        k: p - p @ p.mT @ p if p.ndim > 1 else 0 * p for k, p in jax.device_get(params).items()
    }
    assert_close(lowered.compile()(params), expected, 1e-4, 1e-5)


def test_stacks_are_bounded_and_may_split_a_leaf():
    params = random_tree(
        shapes=[(3, 128, 128), (2, 128, 128), (2, 128, 128)]
    )  # a CPU's stack holds four
    lowered = jax.jit(first_step(cube())).lower(params)
    if not IS_OLD:  # an older JAX lowers every platform's branch
        assert set(re.findall(r"dot_general.*-> tensor<(\d+)x", lowered.as_text())) == {"4", "3"}
    expected = [p - p @ p.mT @ p for p in jax.device_get(params)]
    assert_close(lowered.compile()(params), expected, 1e-4, 1e-2)


def test_scratch_does_not_grow_with_the_model():
    def scratch(count):
        params = count * [jax.ShapeDtypeStruct((256, 512), jnp.float32)]
        step = jax.jit(MUON.step, donate_argnums=(1, 2))
        compiled = step.lower(params, params, jax.eval_shape(MUON.init, params)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(16) < 1.5 * scratch(4)


@pytest.fixture(scope="module")
def expected():
    return jax.jit(first_step(MUON))(random_tree(shapes=SHAPES))


@pytest.mark.quick("(2, 2)-*")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("sizes", "spec"), [((4, 1), P("a")), ((4, 1), P()), ((2, 2), P("a", "b"))], ids=str
)
def test_each_device_gets_its_own_whole_matrices(sizes, spec, axis_type, expected):
    mesh = make_mesh(sizes, ("a", "b"), axis_types=(axis_type,) * 2)
    params = jax.tree.map(
        lambda p: jax.device_put(p, NamedSharding(mesh, P(*spec[: p.ndim]))),
        random_tree(shapes=SHAPES),
    )
    compiled = jax.jit(first_step(MUON)).lower(params).compile()
    new = compiled(params)
    assert_close(new, expected)
    assert new["same"][0].sharding.is_equivalent_to(params["same"][0].sharding, 2)
    if not IS_OLD:  # there, the compiler alone spreads the matrices
        assert {shape[0] for shape in products(compiled) if len(shape) == 3} == {2}


def test_the_mesh_argument_serves_where_arrays_name_none(expected):
    mesh = make_mesh((4,), ("a",), axis_types=(AxisType.Auto,))
    tx, params = optx.muon(0.1, ns_steps=2, mesh=mesh), jax.device_get(random_tree(shapes=SHAPES))
    step = jax.jit(first_step(tx), in_shardings=NamedSharding(mesh, P("a")))
    compiled = step.lower(params).compile()
    assert_close(compiled(params), expected)
    if not IS_OLD:  # there, the compiler alone spreads the matrices
        assert {shape[0] for shape in products(compiled) if len(shape) == 3} == {2}
    assert pickle.loads(pickle.dumps(tx)) == tx


@pytest.mark.quick("shard_map")
@pytest.mark.parametrize("how", ["pmap", "shard_map", "vmap"])
def test_a_model_on_each_device(how, expected):
    """Model `i` is the first one times `signs[i]`, and so is its result."""
    mesh = make_mesh((4,), ("a",), (AxisType.Auto if IS_OLD else AxisType.Explicit,))
    signs = np.array([1, -1, -1, 1], np.float32)

    def models(tree):
        return jax.tree.map(lambda p: np.multiply.outer(signs, np.array(p)), tree)

    params, step = models(random_tree(shapes=SHAPES)), first_step(apart(MUON))
    if how == "pmap":
        new = jax.pmap(step)(params)
    else:
        step = jax.vmap(step)
        if how == "shard_map":
            # JAX 0.5.3's check refuses branches of which only one gives a constant.
            specs = {"in_specs": P("a"), "out_specs": P("a")}
            step = shard_map(step, mesh=mesh, **specs, check_vma=not IS_OLD)
        new = jax.jit(step)(jax.device_put(params, NamedSharding(mesh, P("a"))))
    assert_close(new, models(expected))


def test_soap_changes_basis_on_a_mesh():
    tx, shapes = optx.soap(0.1, precondition_frequency=1), 3 * [(8, 8)]
    step, grads = jax.jit(tx.step), [random_tree(seed, shapes=shapes) for seed in range(3)]

    def run(grads):
        carry = grads[0], tx.init(grads[0])
        for g in grads:
            carry = step(g, *carry)
        return carry[0]

    rows = NamedSharding(make_mesh((4,), ("a",)), P("a"))
    assert_close(run(jax.device_put(grads, rows)), run(grads), 1e-3, 1e-3)


@pytest.mark.parametrize(
    ("count", "axes"), [(1, ()), (3, ("model",)), (20, ("data",)), (48, ("model", "data"))]
)
def test_no_more_devices_are_used_than_help(count, axes):
    mesh = jax.sharding.AbstractMesh((32, 4), ("data", "model"))
    assert Spread.of(count, mesh).axes == axes


def test_soap_exports_for_every_platform_at_once():
    """The long side is over 256, where JAX changes its method for a TPU's eigenvectors."""
    tx, params = optx.soap(0.1), jax.ShapeDtypeStruct((300, 8), jnp.float32)
    export = jax.export.export(jax.jit(tx.step), platforms=("cpu", "cuda", "tpu"))
    assert export(params, params, jax.eval_shape(tx.init, params)).platforms[-1] == "tpu"
