"""One native loop for a step."""

from optx._config.arguments import Tree, is_staging
from optx._core.chain import Transparent
from optx._core.flow import Extension, Flow, RunStep
from optx._core.link import Sequential
from optx._trees.leaves import Leaves


class NativeLoops(Extension):
    depth = -1

    @staticmethod
    def around_step(
        run: RunStep, links: Sequential, flow: Flow, state: Tree
    ) -> tuple[Leaves, Tree]:
        if not flow.returns_params or not is_staging():
            return run(flow, state)
        from optx._compile.native.runner import natively

        return natively(lambda: run(flow, state), (flow.params, state))


class fused(Transparent):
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

    _extensions = (NativeLoops(),)
