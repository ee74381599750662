"""Runs a traced step stage by stage, in the way that suits each platform."""

import abc
import collections
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun

from optx._core.backend.dispatch import PLATFORMS
from optx._core.backend.gpu import GPU
from optx._core.backend.sharding import is_on_host, switch, wait_in_host_memory
from optx._core.program.jaxprs import (
    Program,
    Traced,
    bind,
    bodies,
    evaluate,
    flatten,
    has_side_effects,
    is_array,
    is_staging,
    read,
    type_of,
    unordered,
)
from optx._core.program.merging import run_merged
from optx._core.program.skips import select_once
from optx._core.program.stages import LeafFunction, Stage, split

T = TypeVar("T")
_Jitted = Callable[[LeafFunction], Callable[..., list[Array]]]


def by_stages(function: Callable[[], T]) -> T:
    """`function()`. Under `jit` it is traced, and then run as one function for each leaf."""
    if not is_staging():
        return function()
    traced = Traced(function)
    return traced.result(on_any_platform(traced.jaxpr, traced.args))


def on_any_platform(jaxpr: ClosedJaxpr, args: Sequence[Array]) -> list[Array]:
    # JAX cannot `vmap` the choice of a platform around an `io_callback` or a mutable array.
    if has_side_effects(jaxpr):
        return jaxpr_as_fun(jaxpr)(*args)
    groups, jitted = collections.defaultdict(list), jitted_leaves()
    for name in PLATFORMS:
        groups[name in GPU.platforms, bodies(jaxpr, name)].append(name)
    branches: dict[str, Callable[[], list[Array]]] = {}
    for names in groups.values():
        branches |= dict.fromkeys(
            names, functools.partial(_XlaRunner(jitted, names[0]), jaxpr, *args)
        )
    return lax.platform_dependent(**branches)


def jitted_leaves() -> _Jitted:
    """Leaves that are treated alike share one trace, on all platforms."""

    def step(leaf: LeafFunction, *args: Array) -> list[Array]:
        values = dict(zip(leaf.inputs, args))
        evaluate(leaf.eqns, values)
        return [values[var] for var in leaf.outputs]

    return functools.cache(lambda leaf: jax.jit(functools.partial(step, leaf)))


class Runner(abc.ABC):
    """Calls the stages of one jaxpr in order."""

    def __init__(self, jitted: _Jitted) -> None:
        self.jitted = jitted

    @abc.abstractmethod
    def __call__(self, jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
        """Arranges `jaxpr` in stages, and runs them."""

    @abc.abstractmethod
    def for_branches(self, cond: JaxprEqn) -> "Runner": ...

    @abc.abstractmethod
    def run_together(
        self, leaves: list[LeafFunction], values: dict[Var, Array]
    ) -> list[LeafFunction]:
        """Adds the results of some leaves to `values`, and returns those to be run one by one."""

    def run(self, program: Program, stages: list[Stage], args: Sequence[Array]) -> list[Array]:
        values, stored = program.constants | dict(zip(program.inputs, args)), list[Var]()
        for stage in stages:
            for eqn in stage.tree:
                results = self.tree_step(eqn, [read(values, x) for x in eqn.invars])
                values.update(zip(eqn.outvars, results))
            for leaf in self.run_together(stage.leaves, values):
                inputs = [values[var] for var in leaf.inputs]
                if stored and any(map(is_on_host, inputs)):
                    # Else XLA may start every copy at once, and the device would hold them all.
                    done, inputs = wait_in_host_memory([values[var] for var in stored], inputs)
                    values.update(zip(stored, done))
                values.update(zip(leaf.outputs, self.jitted(leaf)(*inputs)))
                stored = [var for var in leaf.outputs if is_on_host(values[var])] or stored
        return [read(values, x) for x in program.outputs]

    def tree_step(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        if eqn.primitive.name != "cond" or eqn.params.get("branches_platforms"):
            return bind(eqn, args)
        branches = [functools.partial(self.for_branches(eqn), x) for x in eqn.params["branches"]]
        with eqn.ctx.manager:
            return switch(args[0], branches, args[1:], [type_of(x) for x in eqn.outvars])


class _XlaRunner(Runner):
    def __init__(self, jitted: _Jitted, platform: str, after_norm: bool = False) -> None:
        super().__init__(jitted)
        self._platform, self._is_gpu = platform, platform in GPU.platforms
        self._after_norm = after_norm  # or after anything else that has waited for every gradient

    def __call__(self, jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
        program = select_once(flatten(jaxpr, self._platform, waits=not self._is_gpu))
        if jaxpr.effects and any(map(is_on_host, args)):
            program = program._replace(eqns=[*map(unordered, program.eqns)])
        return self.run(program, split(program), args)

    def for_branches(self, cond: JaxprEqn) -> Runner:
        return _XlaRunner(self.jitted, self._platform, after_norm=True)

    def tree_step(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        self._after_norm |= any(map(is_array, eqn.invars))
        return super().tree_step(eqn, args)

    def run_together(
        self, leaves: list[LeafFunction], values: dict[Var, Array]
    ) -> list[LeafFunction]:
        if not self._is_gpu or len(leaves) < 2:
            return leaves
        return run_merged(leaves, values, self.jitted, self._after_norm)
