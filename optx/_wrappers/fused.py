"""One native loop for a step."""

from collections.abc import Callable
from typing import TypeVar

from optx._core.chain import Inner
from optx._core.config.arguments import Tree
from optx._core.link import Entry, Link
from optx._core.order import Trait
from optx._core.transformation import Runner
from optx._native.primitive import natively

T = TypeVar("T")


class fused(Link):
    """On a CPU, runs the element-wise work of a step as one native loop, in one pass over memory.

    The state is that of `inner`, so a checkpoint moves between the two, and the numbers agree up
    to rounding. The loop is written from the traced step, so it serves for your own rules too. It
    is built on first use with the C++ compiler that `CXX` names, or `c++`, and then cached.

    It needs `step` under `jit`, and pays only if the parameters and the state are donated. Through
    `update`, without a compiler, under `vmap`, `grad` and `jax.export`, on a mesh and on other
    platforms, it is simply `inner`.

    Wherever it stands in a chain, it covers the whole step. `summary` says what runs natively.

    Examples:
        >>> tx, params = optx.fused(optx.adamw(0.1, weight_decay=0.5)), jnp.ones(2)
        >>> step = jax.jit(tx.step, donate_argnums=(1, 2))
        >>> print(step(jnp.array([3.0, -0.2]), params, tx.init(params))[0])
        [0.85 1.05]
    """

    inner: Inner

    _traits = Trait.STEPS

    def _entries(self) -> list[Entry]:
        return [(name, fused(link)) for name, link in self.inner._entries()]

    @property
    def _runner(self) -> Runner:
        return self.inner._runner

    def _check_order(self, order: str, state: Tree, **trees: Tree) -> None:
        self.inner._check_order(order, state, **trees)

    @staticmethod
    def _run_step(function: Callable[[], T], old: Tree) -> T:
        return natively(function, old)
