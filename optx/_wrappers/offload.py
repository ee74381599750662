"""State in host memory.

The link fetches its state, runs the links inside, and sends the state back. Under `jit`, `execute`
then has `_compile/offload.py` reorder those copies, so that the device holds one leaf's at a time.
"""

import warnings
from typing import NamedTuple, TypeVar

import jax
from jax import Array

from optx._arrays.sharding import is_on_host, on_device, on_host
from optx._config.arguments import Tree, is_traced
from optx._core.chain import Inner, Wrapper
from optx._core.checker import Trait
from optx._core.flow import Flow
from optx._core.link import Node
from optx._core.plan import Plan
from optx._core.records import State, record, rewritten
from optx._core.state import with_first_weights
from optx._trees.leaves import Arrays, is_array, map_paired
from optx._versions import manual_axes, require_rewriting

T = TypeVar("T")


@record(inner="inner", closed=True)
class OffloadState(NamedTuple):
    inner: State


class offload(Wrapper):
    """Keeps the arrays in the state of `inner` in pinned host memory. The numbers do not change.

    Under `jit`, the step fetches one parameter's state, updates it, and sends it back before it
    fetches the next. Counters and other scalars stay on the device.

    All of that state crosses over and back on each call, so put `accumulate` outside. A link that
    needs every leaf at once, such as a global norm after the rule, keeps more on the device.
    Ordered prints and callbacks in a step keep their order between steps, but not within one.

    A state that was restored onto the device goes back on its first step, so before a `lax.scan`,
    place it with `jax.device_put`. JAX has no reverse-mode derivative of such a scan. `pmap` keeps
    all state on the device, which draws a warning. `lookahead(reset_state=True)` goes inside.

    `jax.jit(tx.init)` holds about one array on the device at a time. Without `jit`, a call holds
    them all while it lasts, and so may a step with `muon`, `soap` or `accumulate` inside. Place the
    parameters with `jax.device_put` before `init`, or the second step compiles again. Orbax
    restores into host memory, given `tx.init(params)` as its target.

    Examples:
        >>> tx, params = optx.offload(optx.adamw(1e-3)), jnp.ones(4)
        >>> params, state = jax.jit(tx.step)(params, params, tx.init(params))
        >>> state["offload"].inner["adamw"].slots["mu"].sharding.memory_kind
        'pinned_host'
    """

    inner: Inner

    _record = OffloadState
    _traits = (Trait.OFFLOADS,)

    def _bind(self, plan: Plan, leaves: Arrays) -> Node:
        require_rewriting("offload")
        inner = self._inside.bind(plan, leaves)
        plan.on_all_rows.add(self._name)

        def init(params: Arrays) -> OffloadState:
            return in_host_memory(OffloadState(inner.init(params)))

        def run(flow: Flow, state: OffloadState) -> tuple[Flow, OffloadState]:
            stored = in_host_memory(state).inner
            fetched = jax.tree.map(lambda x: on_device(x) if _is_moved(x) else x, stored)
            flow, new = inner.run(flow, with_first_weights(self._inside, fetched, flow))
            # An array that the step has not touched need not be sent back.
            new = map_paired(lambda x, old, home: home if x is old else x, new, fetched, stored)
            return flow, in_host_memory(OffloadState(new))

        return Node(inner.leaves, run, init, _warn_if_on_device)


def _warn_if_on_device(state: OffloadState) -> None:
    is_here = (not is_on_host(x) for x in jax.tree.leaves(state) if is_traced(x) and x.ndim)
    if manual_axes() and any(is_here):
        warnings.warn(
            "offload got its state in device memory, where pmap always keeps it, so it saves "
            "nothing. Use jit or shard_map on a mesh, with the state from init.",
            stacklevel=2,
        )


def in_host_memory(state: T) -> T:
    """`state` with all that `offload` holds on the host, where a restore may not have put it."""

    def move(_: Tree, node: Tree) -> Tree:
        if not isinstance(node, OffloadState):
            return node
        return jax.tree.map(lambda x: on_host(_as_array(x)) if _is_moved(x) else x, node)

    return rewritten(state, move)


def _as_array(leaf: object) -> Array:
    return leaf if isinstance(leaf, Array) else jax.device_put(leaf)


def _is_moved(leaf: object) -> bool:
    return is_array(leaf) and bool(getattr(leaf, "shape", ()))
