"""Runs a traced step with native loops wherever its plan has them."""

import collections
import functools
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from optx._arrays.scopes import Mark
from optx._arrays.squares import far_from_one, from_three_scales
from optx._compile.jaxprs import job_of, passed_through, type_of
from optx._compile.native import build
from optx._compile.native.emit import UnknownPrimitiveError, norm_source
from optx._compile.native.plan import Call, Pairs, Plan
from optx._compile.schedule import Scheduler
from optx._compile.stages import LeafFunction

# Leaves in one call. XLA's compile time grows about sixfold each time that a call's leaves double.
_BATCH = 16
_NORM_BATCH = 128  # a norm writes over none of its operands, so it can have more


class NativeScheduler(Scheduler):
    def __init__(self, pairs: Pairs) -> None:
        super().__init__()
        self._pairs = pairs

    def __call__(self, jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
        self._plan = Plan(jaxpr, self._pairs)
        return self.run(self._plan.program, self._plan.stages, args)

    def for_branches(self, cond: JaxprEqn) -> Scheduler:
        return NativeScheduler(passed_through(cond))

    def tree_step(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        is_norm = job_of(eqn) == Mark.NORM and args and all(norm_source(x.dtype) for x in args)
        if not is_norm:
            return super().tree_step(eqn, args)
        return [*_norm(args, type_of(eqn.outvars[0]).dtype)[: len(eqn.outvars)]]

    def run_leaves(self, leaves: list[LeafFunction], values: dict[Var, Array]) -> None:
        others, groups = [], collections.defaultdict(list)
        for leaf in leaves:
            call = self._plan.call_for(leaf)
            if isinstance(call, Call):
                groups[call.loop.source].append((leaf, call))
                continue
            others.append(leaf)
            if isinstance(call, UnknownPrimitiveError):
                warn_once(str(call))
        for name, group in zip(map(build.load_loop, groups), groups.values()):
            for start in range(0, len(group), _BATCH):
                _step(name, group[start : start + _BATCH], values)
        for leaf in others:
            values.update(zip(leaf.outputs, self._jitted(leaf)(*map(values.get, leaf.inputs))))


@functools.cache
def warn_once(cause: str) -> None:
    warnings.warn(f"fused leaves this step's work to XLA, since {cause}.", stacklevel=2)


def _step(name: str, batch: list[tuple[LeafFunction, Call]], values: dict[Var, Array]) -> None:
    position: dict[Var, int] = {}
    operands, constants, outputs, aliases = [], list[float](), list[Var](), {}
    for leaf, (loop, replaces) in batch:
        operands += [position.setdefault(leaf.inputs[i], len(position)) for i in loop.order]
        constants += loop.constants
        for var, old in zip(leaf.outputs, replaces):
            if old is not None:
                aliases[position[leaf.inputs[old]]] = len(outputs)
            outputs.append(var)
    types = [jax.ShapeDtypeStruct(type_of(x).shape, type_of(x).dtype) for x in outputs]
    call = jax.ffi.ffi_call(build.TARGET, types, input_output_aliases=aliases)
    attributes = _attributes(name, len(batch), operands, constants)
    values.update(zip(outputs, call(*(values[var] for var in position), **attributes, sums=False)))


def _norm(arrays: list[Array], dtype: np.dtype) -> tuple[Array, Array]:
    by_source = collections.defaultdict(list)
    for x in arrays:
        by_source[norm_source(x.dtype)].append(x)
    call, sums = jax.ffi.ffi_call(build.TARGET, jax.ShapeDtypeStruct((3,), dtype)), []
    for source, group in by_source.items():
        for start in range(0, len(group), _NORM_BATCH):
            count = len(batch := group[start : start + _NORM_BATCH])
            constants = [far_from_one(dtype)] * count
            attributes = _attributes(build.load_loop(source), count, range(count), constants)
            sums.append(call(*batch, **attributes, sums=True))
    return from_three_scales(*functools.reduce(jnp.add, sums))


def _attributes(
    name: str, leaves: int, operands: Sequence[int], constants: Sequence[float]
) -> dict[str, object]:
    return {
        "loop": name,
        "leaves": np.int64(leaves),
        "operands": np.array(operands, np.int64),
        "constants": np.array(constants, np.float64),
    }
