"""The table's rows for weight averaging.

They count the bytes that an average moves, and the communication between replicas that train apart
and sync through `lookahead`, as in DiLoCo.
"""

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from benchmarks.accelerators.chips import Program, abstract, count_parameters, devices, step_of
from benchmarks.accelerators.table import Row

# The counts for each parameter do not depend on the number of leaves, and few compile quickly.
SHAPES = [(8192, 1024), (1024, 4096), (4096, 1024), (1024,)]


def on_replicas(chip, tx, params, through):
    """Each device has its own parameters and state. The counts are those of one device."""
    mesh, one = Mesh(devices(chip), ("replica",)), step_of(tx, params, through)

    @jax.shard_map(mesh=mesh, in_specs=P("replica"), out_specs=P("replica"))
    def advance(*shards):
        carry = one.function(*jax.tree.map(lambda x: x[0], shards))
        return jax.tree.map(lambda x: x[None], carry)

    def stacked(x):
        sharding = NamedSharding(mesh, P("replica"))
        return jax.ShapeDtypeStruct((mesh.size, *x.shape), x.dtype, sharding=sharding)

    inputs, carry = jax.tree.map(stacked, (one.inputs, one.carry))
    return Program(advance, inputs, carry, count_parameters(params))


def diloco(chip, params):
    inner = optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(1e-3))
    tx = optx.skip_nonfinite(
        optx.lookahead(inner, 100, 0.7, momentum=0.9, nesterov=True, axis_name="replica")
    )
    step, update = (on_replicas(chip, tx, params, through) for through in ("step", "update"))
    yield Row(chip, "DiLoCo, between syncs", "optx step", step, bytes=32, collectives=0)
    yield Row(chip, "DiLoCo, between syncs", "optx update", update, collectives=0)
    yield Row(chip, "DiLoCo, at a sync", "optx step", step, choose=max)


def h100():
    params = abstract(SHAPES)
    yield from diloco("h100", params)
    for dtype, most in (("float32", 36), ("bfloat16", 32)):
        tx = optx.chain(optx.adamw(1e-3), optx.ema(optx.power_decay(0.1), state_dtype=dtype))
        yield Row("h100", f"AdamW + {dtype} average", "optx", step_of(tx, params), bytes=most)
    snoo = optx.lookahead(optx.adamw(1e-3), 50, 0.8, momentum=0.5, nesterov=True)
    yield Row("h100", "AdamW + SNOO", "optx", step_of(snoo, params))


def v5e():
    yield from diloco("v5e", abstract(SHAPES))
