"""What Optax takes from JAX and Flax, optx takes. Most of these need only trace."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import (
    apart,
    assert_close,
    assert_same_bits,
    random_tree,
    recipe,
    stack,
    through_step,
    through_update,
    train,
    types,
)
from tests.versions import IS_OLD, make_mesh, needs_new_jax, set_mesh, shard_map

ORDERS = list(itertools.permutations(["vmap", "scan", "shard_map"]))
orders = pytest.mark.parametrize("order", ORDERS, ids="-".join)


def mesh_of(axis_type=AxisType.Auto):
    return make_mesh((4,), ("data",), (axis_type,))


def test_init_takes_abstract_parameters(tx):
    assert types(tx.init(jax.eval_shape(random_tree))) == types(tx.init(random_tree()))


@needs_new_jax  # for both
def test_init_takes_refs_and_host_memory(tx):
    params = random_tree()
    expected = tx.init(params)
    host = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    for other in (jax.tree.map(jax.new_ref, params), jax.device_put(params, host)):
        assert_same_bits((tx.init(other), 0), (expected, 0))


@pytest.mark.quick("adamw", "partition", "muon")
def test_refs_and_boxes_get_the_updates_of_plain_arrays(tx):
    params, grads = random_tree(), random_tree(1)

    def updates(wrap_params, wrap_grads=lambda x: x):
        boxed = jax.tree.map(wrap_params, params)
        return tx.update(jax.tree.map(wrap_grads, grads), tx.init(boxed), boxed, value=1.0)[0]

    def partitioned(x):
        return nn.Partitioned(x, ("data", None)[: x.ndim])

    def variable(x):
        return nnx.state([nnx.Param(x)])[0]  # until Flax 0.11, a `Param` itself is no pytree

    expected = updates(lambda x: x)
    for boxes in ([variable], [partitioned, partitioned]):
        assert_same_bits(updates(*boxes), expected)
    if not IS_OLD:
        assert_same_bits(updates(jax.new_ref), expected)


def test_symbolic_shapes(tx):
    (rows,) = jax.export.symbolic_shape("rows", constraints=["rows >= 5000"])
    params = {
        k: jax.ShapeDtypeStruct(s, jnp.float32) for k, s in [("w", (rows, 4)), ("b", (rows,))]
    }
    new = jax.eval_shape(lambda p: through_step(tx, p, p, tx.init(p))[0], params)
    assert types(new) == types(params)


# The names of these norms follow from the parameters, which Optax's function does not pass.
@pytest.mark.catalog(skip="record_norms")
def test_optax_finds_every_tree_that_is_shaped_like_the_parameters(tx):
    state = tx.init(random_tree())
    marked = optax.tree_map_params(tx, lambda _: "mapped", state)
    for path, x in jax.tree.leaves_with_path(marked):
        assert isinstance(x, str) == (getattr(path[-1], "key", None) in ("w", "b")), path


def nested(order, tx, params, grads):
    """A step for each of 2 models, on each of 4 devices, for each of 3 batches, in any nesting.

    Each of the three takes the leading axis of its arguments, and every model has its own data.
    """

    def apply(order):
        if not order:
            return lambda g, carry: through_update(tx, g, *carry)
        inner = apply(order[1:])
        if order[0] == "vmap":
            return jax.vmap(inner)
        if order[0] == "scan":
            return lambda g, carry: jax.lax.scan(lambda c, g: (inner(g, c), None), carry, g)[0]

        # JAX 0.5.3's check loses track of what is replicated when a `vmap` is around it.
        @shard_map(mesh=mesh_of(), in_specs=P("data"), out_specs=P("data"), check_vma=not IS_OLD)
        def on_each_device(*args):
            return jax.tree.map(lambda x: x[None], inner(*jax.tree.map(lambda x: x[0], args)))

        return on_each_device

    def spread(tree, order):
        sizes = [{"vmap": 2, "scan": 3, "shard_map": 4}[name] for name in order]
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (*sizes, *x.shape)), tree)

    carry = spread((params, tx.init(params)), [name for name in order if name != "scan"])
    return apply(order)(spread(grads, order), carry)


@pytest.mark.quick("*-vmap-scan-shard_map", "*-shard_map-scan-vmap")
@orders
def test_vmap_scan_and_shard_map_trace_in_any_order(tx, order):
    params = random_tree()
    new, _ = jax.eval_shape(lambda p: nested(order, apart(tx), p, p), params)
    assert new["w"].shape[2:] == params["w"].shape


@pytest.mark.quick("vmap-scan-shard_map", "shard_map-scan-vmap")
@orders
def test_vmap_scan_and_shard_map_give_the_same_numbers_in_any_order(order):
    tx, params, grads = optx.skip_nonfinite(recipe()), random_tree(), random_tree(1)
    new, _ = jax.jit(lambda *a: nested(order, apart(tx), *a))(params, grads)
    last = jax.tree.map(lambda x: jax.device_get(x)[-1, -1], new)
    assert_close(last, train(tx, params, [grads] * 3)[0])


def test_a_state_made_on_each_device_can_be_a_scans_carry(tx):
    # JAX 0.5.3's check refuses any scan whose carry starts with a constant, such as Optax's state.
    @shard_map(mesh=mesh_of(), in_specs=P("data"), out_specs=P("data"), check_vma=not IS_OLD)
    def run(params):
        return train(apart(tx), params, [params])[0]

    params = random_tree(shapes={"w": (16, 4), "b": (16,)})
    assert types(jax.eval_shape(run, params)) == types(params)


@pytest.mark.quick("guard-accumulate-master", "muon")
def test_vmap_over_an_explicit_mesh(tx):
    params, mesh = stack([random_tree()] * 4), mesh_of(AxisType.Explicit)
    for spec in [P("data"), P(None, "data")]:
        sharded = jax.device_put(params, NamedSharding(mesh, spec))
        with set_mesh(mesh):
            new = jax.eval_shape(jax.vmap(lambda p: through_step(tx, p, p, tx.init(p))[0]), sharded)
        assert new["w"].sharding.spec[: len(spec)] == tuple(spec)
