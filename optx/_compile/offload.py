"""Orders the copies that `offload` makes, so that the device holds one leaf's state at a time.

As traced, the step fetches all of the state from host memory, updates it, and sends it all back.
Here it is regrouped by leaf, using `stages.py`, and each leaf's fetch is made to wait until the
leaf before it has been stored.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun

from optx._arrays.scopes import Mark
from optx._arrays.sharding import in_order, is_on_host, on_host
from optx._compile.jaxprs import (
    Traced,
    branchless,
    flatten,
    has_side_effects,
    job_of,
    name_of,
    without,
)
from optx._compile.stages import LeafFunction, Scheduler, split
from optx._config.arguments import Tree

T = TypeVar("T")


def leaf_by_leaf(function: Callable[[], T]) -> T:
    """Computes `function()` one leaf at a time, unless side effects forbid reordering it."""
    traced = Traced(function)
    if has_side_effects(traced.jaxpr):
        return traced.result(jaxpr_as_fun(traced.jaxpr)(*traced.args))
    return traced.result(_InTurn()(traced.jaxpr, *traced.args))


class _InTurn(Scheduler):
    """Runs each leaf only once the state of the one before is back in host memory."""

    def __call__(self, jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
        program = flatten(jaxpr, branchless)
        # Each leaf already waits for its state, so the back end's own ordering is not needed.
        program = without(program, [x for x in program.eqns if job_of(x) == Mark.WAIT])
        if jaxpr.effects and any(map(is_on_host, args)):
            program = program._replace(eqns=[*map(_unordered, program.eqns)])
        self._stored: list[Var] = []
        return self.run(program, split(program), args)

    def for_branches(self, cond: JaxprEqn) -> Scheduler:
        return _InTurn()

    def run_leaves(self, leaves: list[LeafFunction], values: dict[Var, Array]) -> None:
        for leaf in leaves:
            inputs = [values[var] for var in leaf.inputs]
            if self._stored and any(map(is_on_host, inputs)):
                # Without this wait, XLA may start every copy at once, and fill the device.
                done, inputs = _wait_in_host_memory([values[var] for var in self._stored], inputs)
                values.update(zip(self._stored, done))
            values.update(zip(leaf.outputs, self._jitted(leaf)(*inputs)))
            self._stored = [var for var in leaf.outputs if is_on_host(values[var])] or self._stored


def _wait_in_host_memory(done: list[Array], due: list[Array]) -> tuple[list[Array], list[Array]]:
    """Makes those arrays of `due` that are on the host wait for `done`.

    The caller must go on with both of the returned lists, or XLA may drop the wait.
    """
    waiting = {i: x for i, x in enumerate(due) if is_on_host(x)}
    done, ready = in_order(done, [*waiting.values()], _barrier)
    return done, [ready.pop(0) if i in waiting else x for i, x in enumerate(due)]


@jax.custom_jvp
def _barrier(arrays: Tree) -> Tree:
    return lax.optimization_barrier(arrays)


@_barrier.defjvp
def _barrier_jvp(primals: Tree, tangents: Tree) -> Tree:
    """Derivatives bypass the barrier.

    JAX 0.10.2 and 0.11.2 fail to transpose a barrier on arrays in host memory.
    """
    placed = jax.tree.map(lambda t: t if t.dtype == jax.dtypes.float0 else on_host(t), *tangents)
    return _barrier(*primals), placed


def _unordered(eqn: JaxprEqn) -> JaxprEqn:
    """Makes an ordered print or debug callback unordered, and leaves other operations alone.

    JAX 0.10.2 and 0.11.2 fail to lower a program that has both an ordering token and arrays in host
    memory.
    """
    if name_of(eqn) == "debug_callback":
        (plain,) = jax.make_jaxpr(lambda: jax.debug.callback(print))().effects
        return eqn.replace(params=eqn.params | {"effect": plain})
    is_print = name_of(eqn) == "debug_print"
    return eqn.replace(params=eqn.params | {"ordered": False}) if is_print else eqn
