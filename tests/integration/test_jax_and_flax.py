"""What Optax takes from JAX and Flax, optx takes."""

import contextlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import (
    VIEWS,
    assert_close,
    gradients,
    random_tree,
    recipe,
    through_step,
    train,
    types,
)
from tests.versions import IS_OLD, make_mesh, needs_new_jax, nnx_update, set_mesh, shard_map

meshes = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
OTHER_SHAPES = {
    "int8": (optx.adamw(0.01, state_dtype="int8"), (32, 16), ("a", "b")),
    "adafactor": (optx.adafactor(0.01, 8), (32, 16), ("a", "b")),
    "soap": (optx.soap(0.01), (3, 3, 4, 8), (None, None, "a", "b")),
}


@pytest.mark.quick("int8-AxisType.Explicit", "adafactor-*")
@meshes
@pytest.mark.parametrize(("tx", "shape", "names"), OTHER_SHAPES.values(), ids=OTHER_SHAPES)
def test_a_sharded_nnx_kernel_with_slots_of_another_shape(tx, shape, names, axis_type):
    class Model(nnx.Module):
        def __init__(self):
            init = nnx.with_partitioning(lambda: random_tree(shapes=shape), names)
            self.kernel = nnx.Param(init())

    @nnx.jit
    def step(model, optimizer):
        nnx_update(optimizer, model, nnx.grad(lambda model: model.kernel[...].sum())(model))

    mesh = make_mesh((2, 2), ("a", "b"), (axis_type,) * 2)
    # Under a mesh that is set, the `nnx.jit` of Flax 0.10 takes only replicated arguments.
    with contextlib.nullcontext() if IS_OLD else set_mesh(mesh):
        model = Model()
        if IS_OLD:  # until Flax 0.12, a variable only carries the names
            model.kernel.value = jax.device_put(model.kernel.value, NamedSharding(mesh, P(*names)))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        step(model, optimizer)
        kernel = model.kernel[...]
    assert kernel.sharding.is_equivalent_to(NamedSharding(mesh, P(*names)), len(shape))
    expected, _ = train(tx, random_tree(shapes=shape), [jnp.ones(shape)])
    assert_close(kernel, expected, 0, 2e-3)


@pytest.mark.parametrize(("tx", "shape", "names"), OTHER_SHAPES.values(), ids=OTHER_SHAPES)
def test_linen_reads_a_spec_that_fits_from_each_slot(tx, shape, names):
    state = jax.eval_shape(tx.init, {"kernel": nn.Partitioned(jnp.ones(shape), names)})
    mesh = make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
    specs = jax.tree.leaves(nn.get_partition_spec(state))
    for x, spec in zip(jax.tree.leaves(state), specs, strict=True):
        assert len(spec) <= x.ndim
        NamedSharding(mesh, spec).shard_shape(x.shape)  # raises unless each axis divides


@pytest.mark.parametrize("jit", [False, True])
@needs_new_jax
def test_a_ref_trains_as_under_optax(jit):
    def run(tx):
        params = {"w": jax.new_ref(jnp.ones(3))}

        def step(state):
            updates, state = tx.update({"w": jnp.ones(3)}, state, params)
            params["w"][...] += updates["w"]
            return state

        state = tx.init(params)
        for _ in range(2):
            state = (jax.jit(step) if jit else step)(state)
        return params["w"][...]

    assert_close(run(optx.adam(0.1)), np.full(3, 0.8), 1e-4)
    assert_close(run(optx.adamw(0.1, weight_decay=1.0)), np.full(3, 0.62), 1e-4)


@needs_new_jax
def test_nnx_variables_that_hold_refs():
    def run(library):
        with nnx.var_defaults(ref=True):
            model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
            optimizer = nnx.Optimizer(model, library.adam(0.1), wrt=nnx.Param)
        grads = nnx.State({"kernel": nnx.Param(jnp.ones((2, 2))), "bias": nnx.Param(jnp.ones(2))})
        for _ in range(2):
            optimizer.update(model, grads)
        return model.kernel[...], model.bias[...]

    ours = run(optx)
    assert_close(ours[1], np.full(2, -0.2), 1e-4)
    assert_close(ours, run(optax), 1e-4, 1e-5)


def test_an_unknown_kind_of_array_is_refused_and_not_frozen():
    class Tensor:
        shape, dtype = (2,), np.dtype("float32")

    with pytest.raises(TypeError, match=r"(?s)'layer/w'.*Tensor|Tensor.*'layer/w'"):
        optx.adam(0.1).init({"layer": {"w": Tensor()}})


def test_vmap_over_arrays_that_an_explicit_mesh_shards():
    tx = optx.skip_nonfinite(optx.chain(optx.clip_by_global_norm(1.0), optx.sgd(1.0)))
    rows = np.array([[1.0] * 4, [1e30] * 4, [np.nan] * 4, [0.25] * 4], np.float32)
    mesh = make_mesh((4,), ("data",), (AxisType.Explicit,))
    for spec in (P("data"), P(None, "data")):
        grads = jax.device_put(rows, NamedSharding(mesh, spec))
        norms = jax.jit(jax.vmap(optx.global_norm))(grads)
        np.testing.assert_allclose(norms, [2, 2e30, np.nan, 0.5], 1e-6)
        # With no mesh set, JAX 0.12 cannot map even `where(c, x, 0)` over an `x` sharded within.
        needs_mesh = spec[0] is None and jax.__version_info__ >= (0, 11)
        with set_mesh(mesh) if needs_mesh else contextlib.nullcontext():
            updates = jax.jit(jax.vmap(lambda g: tx.update(g, tx.init(g))[0]))(grads)
        assert_close(updates, np.repeat([[-0.5], [-0.5], [0], [-0.25]], 4, 1))


def test_init_on_an_abstract_nnx_model():
    def make():
        return nnx.Linear(2, 3, rngs=nnx.Rngs(0))

    abstract, real = (
        nnx.state(nnx.Optimizer(model, recipe(), wrt=nnx.Param))
        for model in (nnx.eval_shape(make), make())
    )
    assert jax.tree.leaves(types(abstract)) == jax.tree.leaves(types(real))


def test_optax_finds_the_parameter_shaped_trees():
    tx, params = optx.skip_nonfinite(recipe()), random_tree()
    names = {"w": "matrix", "b": "vector"}
    named = optax.tree_map_params(
        tx, lambda _, name: name, tx.init(params), names, transform_non_params=lambda _: "scalar"
    )
    inner = named["skip_nonfinite"].inner
    assert inner["adamw"].slots == {"mu": names, "nu": names}
    assert inner["lookahead"].slow == inner["ema"].average == names
    assert inner["adamw"].steps == named["skip_nonfinite"].skipped == "scalar"


@needs_new_jax
def test_init_on_parameters_in_host_memory():
    mesh = make_mesh((4,), ("data",), (AxisType.Auto,))
    host = NamedSharding(mesh, P("data"), memory_kind="pinned_host")
    tx = optx.skip_nonfinite(recipe())
    assert_close(tx.init(jax.device_put(random_tree(), host)), tx.init(random_tree()))


@pytest.mark.quick("all-through_step")
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("tx", [optx.adam(0.1), optx.skip_nonfinite(recipe())], ids=["adam", "all"])
def test_leaves_on_two_meshes_over_the_same_devices(tx, view):
    line = make_mesh((4,), ("x",), (AxisType.Auto,))
    square = make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
    shardings = {"w": NamedSharding(square, P("a", "b")), "b": NamedSharding(line, P("x"))}
    params, grads = random_tree(), gradients(3)
    carry = jax.device_put(params, shardings)
    carry, step = (carry, tx.init(carry)), jax.jit(lambda *a: view(tx, *a))
    for g in grads:
        carry = step(jax.device_put(g, shardings), *carry)
    assert_close(carry, train(tx, params, grads))
    assert {name: x.sharding.mesh for name, x in carry[0].items()} == {"w": square, "b": line}


def test_each_device_clips_its_own_part_in_a_scan():
    tx = optx.chain(optx.clip_by_global_norm(1.0, axis_name=()), optx.sgd(1.0))

    @jax.jit
    @shard_map(
        mesh=make_mesh((4,), ("data",), (AxisType.Auto,)),
        in_specs=P("data"),
        out_specs=P("data"),
    )
    def run(grads):
        return train(tx, 0 * grads, [grads] * 3)[0]

    assert_close(run(jnp.array([5, -7, 0.5, 0])), np.array([-3, 3, -1.5, 0]))


@needs_new_jax
def test_an_export_for_a_tpu_holds_none_of_the_cpus_waits():
    """On a CPU large leaves wait for each other after a norm, and small ones do not."""
    tx = optx.chain(optx.clip_by_global_norm(1.0), optx.lamb(0.1))

    def waits(platform, size):
        params = [jax.ShapeDtypeStruct((size + i, size), jnp.float32) for i in range(3)]
        export = jax.export.export(jax.jit(lambda *a: through_step(tx, *a)), platforms=[platform])
        text = export(params, params, jax.eval_shape(tx.init, params)).mlir_module()
        return text.count("[0:1, 0:1]")  # a wait reads one element of the leaf before

    assert waits("cpu", 1024) > waits("cpu", 8)
    assert waits("tpu", 1024) == 0


def test_an_eager_sweep_compiles_once(compilations):
    params = random_tree()

    def step(decay):
        tx = optx.adamw(0.1, weight_decay=decay)
        return tx.step(params, params, tx.init(params))[0]

    first = step(0.5)
    compilations.clear()
    results = [step(float(decay)) for decay in np.linspace(0.01, 1.5, 40)]
    assert not compilations
    assert_close(results[-1]["w"], np.asarray(first["w"]) - 0.1 * np.asarray(params["w"]), 1e-4)
