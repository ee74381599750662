"""The table's rows for Muon and SOAP, on one device and sharded over eight."""

import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import optx
from benchmarks.accelerators.chips import abstract, devices, step_of
from benchmarks.accelerators.table import Row
from benchmarks.shared import trees

RATE = 0.02
LAYERS = 8 * [(2048, 8192), (2048, 2048)]


def on_eight(tx, spec, through="step", axis_type=AxisType.Auto):
    """A step on `LAYERS`, with each matrix in the parameters and the state sharded by `spec`."""
    mesh = Mesh(np.array(devices("h100")), ("devices",), axis_types=(axis_type,))

    def place(x):
        sharding = NamedSharding(mesh, spec if x.ndim == 2 else PartitionSpec())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    params, state = jax.tree.map(
        place, (abstract(LAYERS), jax.eval_shape(tx.init, abstract(LAYERS)))
    )
    return step_of(tx, params, through, state)


def h100():
    params, work = abstract(trees.gpt2_small()), "Muon"
    matrix = optax.contrib.MuonDimensionNumbers()
    routes = [matrix if i > 1 and p.ndim == 2 else None for i, p in enumerate(params)]
    ours, theirs = (
        muon(RATE, muon_weight_dimension_numbers=routes) for muon in (optx.muon, optax.contrib.muon)
    )
    limits = {"bytes": 115, "kernels": 500, "branches": 0, "loops": 0, "scratch": 3}
    yield Row("h100", work, "optx", step_of(ours, params), **limits)
    yield Row("h100", work, "Optax", step_of(theirs, params, "update"))

    ours, theirs = optx.muon(RATE), optax.contrib.muon(RATE)
    work, rows = "Muon on 8, sharded by rows", PartitionSpec("devices")
    limits = {"bytes": 25, "collectives": 12}
    yield Row("h100", work, "optx", on_eight(ours, rows), **limits)
    explicit = on_eight(ours, rows, axis_type=AxisType.Explicit)
    yield Row("h100", work, "optx, explicit mesh", explicit, **limits)
    yield Row("h100", work, "Optax", on_eight(theirs, rows, "update"))

    work = "Muon on 8, replicated"
    yield Row("h100", work, "optx", on_eight(ours, PartitionSpec()))
    yield Row("h100", work, "Optax", on_eight(theirs, PartitionSpec(), "update"))


def v5e():
    """What matters in this row is the time to compile."""
    yield Row(
        "v5e",
        "SOAP, one leaf of side 768",
        "optx",
        step_of(optx.soap(RATE), abstract([(768, 768)])),
    )
