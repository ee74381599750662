"""Constraints on the parameters.

`project` lands the parameters at their projection. It also lists that projection in the plan, so
that whatever moves them afterwards, such as a rounding or a sync of `lookahead`, stays in the set.
"""

from collections.abc import Callable
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from optx._arrays.dtypes import largest, widen
from optx._config.arguments import Tree
from optx._core.checker import Effect, Trait
from optx._core.flow import Flow, add
from optx._core.link import Node
from optx._core.plan import Plan, Projection
from optx._core.transformation import Transformation
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, is_array, is_trainable, map_leaves, pick


def _check_function(label: str, value: object) -> Callable[[Tree], Tree]:
    if not callable(value):
        raise TypeError(f"{label} must be a function from parameters to parameters, got {value!r}.")
    return value


class project(Transformation):
    """Replaces the new parameters with `function(params)`, to keep them within a set.

    It follows the rule. Unlike an edit after the step, it reaches master weights, slow weights and
    averages. Only `lookahead`, `ema` and another `project` may change or follow what it gives.
    Where they or rounding could leave the set, `function` is called again on their result.

    So `function` should not move a point that is already inside. The parameters must start inside
    the set, and averages stay inside only if it is convex.

    Args:
        function: From parameters to parameters, such as one of Optax's projections. It sees float32
            or wider arrays, and `None` for leaves that do not train or are in another group. A leaf
            whose gradient is `None` stays as it is. So does a frozen part, which it sees as zeros.

    Examples:
        >>> tx = optx.chain(optx.sgd(1.0), optx.project(lambda p: jnp.maximum(p, 0)))
        >>> print(tx.step(jnp.array([0.5, 3.0]), jnp.ones(2), tx.init(jnp.ones(2)))[0])
        [0.5 0. ]
    """

    function: Annotated[Callable[[Tree], Tree], _check_function]

    _effect = Effect.LANDS
    _traits = (Trait.MOVES, Trait.PROJECTS)

    def _bind(self, plan: Plan, leaves: Arrays) -> Node:
        earlier, with_gradient = plan.projections_of(leaves), pick(leaves, plan.grads)
        function = _on_arrays(self.function, plan.layout, with_gradient)
        plan.projections.append(Projection(function, leaves, with_gradient))
        plan.on_all_rows.add(self._name)

        def run(flow: Flow, state: None) -> tuple[Flow, None]:
            moved = map_leaves(add, flow.params, flow.updates)
            moved |= map_leaves(widen, flow.held(flow.landed))  # by an earlier `project`
            own = Projection(function, leaves, moved)
            targets = flow.projected(moved, [own])
            # A guard promises that no step takes a parameter out of range.
            where = None if flow.step_ok is None else map_leaves(_fits, targets, flow.params)
            keys = flow.rounding_keys(moved)
            return flow.with_results(flow.results_at(targets, [*earlier, own], keys, where)), state

        def check(state: None) -> None:
            plan.require_params(self)

        return Node(leaves, run, check=check, roles=lambda: {"projects": leaves})


def _fits(target: Array, param: Array) -> Array:
    return abs(target) <= largest(param.dtype)


def _on_arrays(
    function: Callable[[Tree], Tree], layout: Layout, required: Arrays
) -> Callable[[Arrays], Arrays]:
    """The user's function, which takes a tree, with a check of what it returns."""

    def projected(params: Arrays) -> Arrays:
        returned = layout.read(function(layout.build(params)), "results of project's function")
        for i, param in pick(params, required).items():
            if fault := _fault_in(returned.get(i), param):
                raise ValueError(
                    f"project: function returned {fault} for {layout.show(i)}. It must "
                    "return all the parameters, each with its own shape."
                )
        return returned

    return projected


def _fault_in(result: Any, param: Array) -> str | None:
    if not is_array(result) and not is_trainable(result):
        return repr(result)
    if jnp.shape(result) != param.shape:
        return f"shape {jnp.shape(result)} in place of {param.shape}"
    return "complex values" if jnp.iscomplexobj(result) and not jnp.iscomplexobj(param) else None
