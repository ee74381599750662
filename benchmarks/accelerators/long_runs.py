"""The table's rows for what long training runs add to a step, such as state in host memory."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import optx
from benchmarks.accelerators.chips import Program, abstract, devices, step_of
from benchmarks.accelerators.table import Row
from benchmarks.shared import trees
from benchmarks.shared.recipes import adamw, clipped, recipe


class HostSharding(NamedSharding):
    """Places an array in host memory.

    A GPU that is compiled for but absent lists no kinds of memory, so a plain `NamedSharding` would
    drop `memory_kind`.
    """

    memory_kind = "pinned_host"
    __eq__, __hash__ = object.__eq__, object.__hash__  # or JAX's caches take it for the device's


class HostProgram(Program):
    """A program with results in host memory, which their types place there.

    It passes no `out_shardings`, which JAX cannot check against an absent GPU's memories.
    """

    def compile(self, chip):
        return jax.jit(self.function, donate_argnums=1).lower(self.inputs, self.carry).compile()


def placed_step(chip, tx, params):
    """A step whose state lies where `init` puts it, in host memory or on the device."""
    mesh = Mesh(devices(chip)[:1], "device")
    device, host = NamedSharding(mesh, PartitionSpec()), HostSharding(mesh, PartitionSpec())

    def placed(x):
        sharding = host if x.memory_space == jax.memory.Space.Host else device
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    traced, state = jax.make_jaxpr(tx.init, return_shape=True)(params)
    state = jax.tree.unflatten(jax.tree.structure(state), map(placed, traced.out_avals))
    return HostProgram(*step_of(tx, params, state=state))


def h100():
    params = abstract(trees.gpt2_small())
    tx = optx.skip_spikes(recipe(False))
    yield Row("h100", "skip_spikes, recipe", "optx", step_of(tx, params), bytes=48, branches=0)

    tx = optx.record_norms(clipped(optx))
    yield Row(
        "h100", "record_norms, clip + AdamW", "optx", step_of(tx, params), bytes=39, branches=0
    )

    tx, count = optx.accumulate(adamw(optx), 5, weighted=True), abstract([()], jnp.int32)[0]
    work = "weighted accumulate, a waiting call"
    yield Row("h100", work, "optx", step_of(tx, params, weight=count), bytes=12)

    yield from offloaded("h100")


def v5e():
    yield from offloaded("v5e")


def offloaded(chip):
    """32 equal leaves. The limit on scratch is an eighth of the state that is in host memory."""
    params = abstract(32 * [(2048, 2048)])
    for work, tx, state_bytes in [
        ("clip + AdamW", optx.chain(optx.clip_by_global_norm(1.0), optx.offload(adamw(optx))), 8),
        ("guarded recipe", optx.skip_nonfinite(optx.offload(recipe(False))), 16),
        ("accumulate, a closing call", optx.accumulate(optx.offload(adamw(optx)), 5), 8),
    ]:
        program = placed_step(chip, tx, params)
        yield Row(chip, f"offload, {work}", "optx", program, choose=max, scratch=state_bytes / 8)
