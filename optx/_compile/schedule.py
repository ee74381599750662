"""Runs a traced step stage by stage, for a feature that treats each leaf's function as one."""

import abc
import functools
from collections.abc import Callable, Sequence

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from optx._compile.jaxprs import Program, bind, compute, read
from optx._compile.stages import LeafFunction, Stage


class Scheduler(abc.ABC):
    """Runs the stages of one jaxpr in order."""

    def __init__(self) -> None:
        self._jitted = functools.cache(_jitted)  # leaves that are treated alike share one trace

    @abc.abstractmethod
    def __call__(self, jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
        """Arranges `jaxpr` in stages, and runs them."""

    @abc.abstractmethod
    def for_branches(self, cond: JaxprEqn) -> "Scheduler": ...

    @abc.abstractmethod
    def run_leaves(self, leaves: list[LeafFunction], values: dict[Var, Array]) -> None:
        """Adds the results of one stage's leaves to `values`."""

    def run(self, program: Program, stages: list[Stage], args: Sequence[Array]) -> list[Array]:
        values = program.constants | dict(zip(program.inputs, args))
        for stage in stages:
            for eqn in stage.tree:
                results = self.tree_step(eqn, [read(values, x) for x in eqn.invars])
                values.update(zip(eqn.outvars, results))
            self.run_leaves(stage.leaves, values)
        return [read(values, x) for x in program.outputs]

    def tree_step(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        if eqn.primitive.name != "cond" or eqn.params.get("branches_platforms"):
            return bind(eqn, args)
        # As operands, replicated arrays would come to vary with the index under `shard_map`.
        scheduler = self.for_branches(eqn)
        branches = [functools.partial(scheduler, x, *args[1:]) for x in eqn.params["branches"]]
        with eqn.ctx.manager:
            return lax.switch(args[0], branches)


def _jitted(leaf: LeafFunction) -> Callable[..., list[Array]]:
    @jax.jit
    def step(*inputs: Array) -> list[Array]:
        return compute(leaf.eqns, dict(zip(leaf.inputs, inputs)), leaf.outputs)

    return step
