"""Tells `summary` which leaves `fused` steps natively, and why the others are left to XLA.

It arranges a traced step as `runner.py` would, but builds no loops. It then follows the arrays from
the inputs, to learn which parameter each leaf's function belongs to.
"""

import collections
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import jax
from jax.extend.core import ClosedJaxpr, Var

from optx._compile.jaxprs import Atom, Traced, has_axes, passed_through
from optx._compile.native import build
from optx._compile.native.runner import LoopLayout, NativeCall, obstacle
from optx._config.arguments import Tree
from optx._trees.leaves import Arrays

_Owners = frozenset[int]  # the positions of the leaves that an array was computed from
_NATIVE = "runs natively on a CPU for"


def roles(
    step: Callable[[Arrays, Arrays, Tree], Tree], params: Arrays, state: Tree
) -> Mapping[str, Collection[int]]:
    """What `fused` would do for which leaves. `step(grads, params, state)` is the ordinary one."""
    found: dict[str, set[int]] = collections.defaultdict(set)

    def trace(grads: Arrays, params: Arrays, state: Tree) -> None:
        traced = Traced(lambda: step(grads, params, state))
        if reason := obstacle(traced.jaxpr):
            raise build.BuildError(reason)
        build.identify(build.compiler())
        owner = {id(x): i for arrays in (grads, params) for i, x in arrays.items()}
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
    return found


def _left(reason: str) -> str:
    return f"leaves work to XLA, since {reason}, for"


def _verdicts(jaxpr: ClosedJaxpr, given: Sequence[_Owners]) -> Iterator[tuple[str | None, _Owners]]:
    """For each leaf's function, why it is not native, or None if it is."""
    plan = LoopLayout(jaxpr, {})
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
            if isinstance(call, NativeCall) or str(call):
                yield None if isinstance(call, NativeCall) else str(call), leaves
