"""Runs a traced step stage by stage, in the way that suits each platform."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from optx._core.backend.dispatch import PLATFORMS
from optx._core.backend.gpu import GPU
from optx._core.backend.sharding import is_on_host, wait_in_host_memory
from optx._core.program.jaxprs import (
    Traced,
    bind,
    bodies,
    flatten,
    is_array,
    is_staging,
    read,
)
from optx._core.program.merging import run_merged
from optx._core.program.skips import select_once
from optx._core.program.stages import LeafFunction, split

T = TypeVar("T")


def by_stages(function: Callable[[], T]) -> T:
    """`function()`. Under `jit` it is traced, and then run as one function for each leaf."""
    if not is_staging():
        return function()
    traced, groups = Traced(function), collections.defaultdict(list)
    for name in PLATFORMS:
        groups[name in GPU.platforms, bodies(traced.jaxpr, name)].append(name)
    # Leaves that are treated alike share one trace, on all platforms.
    jitted = functools.cache(lambda leaf: jax.jit(functools.partial(_leaf_step, leaf)))
    branches: dict[str, Callable[[], list[Array]]] = {}
    for names in groups.values():
        branches |= dict.fromkeys(names, functools.partial(_Runner(names[0], jitted), traced.jaxpr))
    return traced.result(lax.platform_dependent(**branches))


def _leaf_step(leaf: LeafFunction, *args: Array) -> list[Array]:
    values = dict(zip(leaf.inputs, args))
    for eqn in leaf.eqns:
        values.update(zip(eqn.outvars, bind(eqn, [read(values, x) for x in eqn.invars])))
    return [values[var] for var in leaf.outputs]


@dataclasses.dataclass(frozen=True)
class _Runner:
    platform: str
    jitted: Callable[[LeafFunction], Callable[..., list[Array]]]

    def __call__(self, jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
        is_gpu = self.platform in GPU.platforms
        program = select_once(flatten(jaxpr, self.platform, waits=not is_gpu))
        values, stored = program.constants | dict(zip(program.inputs, args)), list[Var]()
        after_norm = bool(args)  # or in a branch, which also waits for every gradient
        for stage in split(program):
            for eqn in stage.tree:
                results = self._tree_step(eqn, [read(values, x) for x in eqn.invars])
                values.update(zip(eqn.outvars, results))
                after_norm |= any(map(is_array, eqn.invars))
            leaves = stage.leaves
            if is_gpu and len(leaves) > 1:
                leaves = run_merged(leaves, values, self.jitted, after_norm)
            for leaf in leaves:
                inputs = [values[var] for var in leaf.inputs]
                if stored and any(map(is_on_host, inputs)):
                    # Else XLA may start every copy at once, and the device would hold them all.
                    done, inputs = wait_in_host_memory([values[var] for var in stored], inputs)
                    values.update(zip(stored, done))
                values.update(zip(leaf.outputs, self.jitted(leaf)(*inputs)))
                stored = [var for var in leaf.outputs if is_on_host(values[var])] or stored
        return [read(values, x) for x in program.outputs]

    def _tree_step(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        if eqn.primitive.name != "cond" or eqn.params.get("branches_platforms"):
            return bind(eqn, args)
        with eqn.ctx.manager:
            branches = [functools.partial(self, x, *args[1:]) for x in eqn.params["branches"]]
            return lax.switch(args[0], branches)
