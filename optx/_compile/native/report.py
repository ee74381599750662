"""For `summary`: which leaves `fused` steps natively, and why the others are left to XLA."""

import collections
import warnings
from collections.abc import Iterator, Sequence

import jax
from jax.extend.core import ClosedJaxpr, Var

from optx._compile.jaxprs import Atom, Traced, has_axes, passed_through
from optx._compile.native import build
from optx._compile.native.runner import LoopLayout as Plan
from optx._compile.native.runner import NativeCall as Call
from optx._compile.native.runner import obstacle
from optx._config.arguments import Tree
from optx._core.boundary import enter
from optx._core.link import Link
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves, mask_leaves
from optx._wrappers.fused import NativeLoops

_Owners = frozenset[int]  # the positions of the leaves that an array was computed from
_NATIVE = "runs natively on a CPU for"


def roles(tx: Link, layout: Layout, params: Leaves, state: Tree) -> dict[str, Leaves]:
    found: dict[str, set[int]] = collections.defaultdict(set)

    def trace(grads: Leaves, params: Leaves, state: Tree) -> None:
        extra = dict.fromkeys(tx._sequential.keywords & {"value", "weight"}, 1.0)
        start = enter(layout.build(grads), layout.build(params), extra, True)
        links = [x for x in tx._sequential.extensions if not isinstance(x, NativeLoops)]
        traced = Traced(lambda: tx._results(start.extended(*links), state))
        if reason := obstacle(traced.jaxpr):
            raise build.BuildError(reason)
        build.identify(build.compiler())
        owner = {id(x): i for column in (grads, params) for i, x in enumerate(column)}
        owners = [frozenset([owner[id(x)]] if id(x) in owner else []) for x in traced.args]
        for reason, leaves in _verdicts(traced.jaxpr, owners):
            found[_NATIVE if reason is None else _left(reason)] |= leaves

    try:
        with warnings.catch_warnings(action="ignore"):
            jax.eval_shape(trace, params, params, state)
    except build.BuildError as error:
        return {_left(str(error)): params}
    except (NameError, TypeError):
        return {"cannot tell, without the step's axis names and keywords, how it runs for": params}
    found[_NATIVE] -= set().union(*(x for role, x in found.items() if role != _NATIVE))
    return {k: mask_leaves(params, (i in x for i in range(len(params)))) for k, x in found.items()}


def _left(reason: str) -> str:
    return f"leaves work to XLA, since {reason}, for"


def _verdicts(jaxpr: ClosedJaxpr, given: Sequence[_Owners]) -> Iterator[tuple[str | None, _Owners]]:
    """For each leaf's function, why it is not native, or None if it is."""
    plan = Plan(jaxpr, {})
    owners = dict(zip(plan.program.inputs, given))

    def of(*atoms: Atom) -> _Owners:
        arrays = (x for x in atoms if isinstance(x, Var) and has_axes(x))
        return frozenset[int]().union(*(owners.get(x, ()) for x in arrays))

    for stage in plan.stages:
        for eqn in stage.tree:
            operands, passed = eqn.invars[1:], passed_through(eqn)
            for branch in eqn.params.get("branches", ()):
                yield from _verdicts(branch, [of(x) for x in operands])
            owners |= {x: of(operands[passed[i]]) for i, x in enumerate(eqn.outvars) if i in passed}
        for leaf in stage.leaves:
            call, leaves = plan.call_for(leaf), of(*leaf.inputs)
            owners |= dict.fromkeys(leaf.outputs, leaves)
            if isinstance(call, Call) or str(call):
                yield None if isinstance(call, Call) else str(call), leaves
