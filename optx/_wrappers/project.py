"""Constraints on the parameters."""

from collections.abc import Callable
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from optx._core.backend.sharding import cast_like
from optx._core.config.arguments import Tree
from optx._core.flow import Flow, add
from optx._core.link import Link
from optx._core.numerics.dtypes import widen
from optx._core.order import Trait
from optx._core.tree.layout import Layout
from optx._core.tree.leaves import (
    Leaves,
    combine,
    is_array,
    is_trainable,
    map_leaves,
)
from optx._core.tree.paths import show


def _check_function(label: str, value: object) -> Callable[[Tree], Tree]:
    if not callable(value):
        raise TypeError(f"{label} must be a function from parameters to parameters, got {value!r}.")
    return value


class project(Link):
    """Replaces the new parameters with `function(params)`, to keep them within a set.

    It follows the rule. Unlike an edit after the step, it reaches master weights, slow weights and
    averages. Only `lookahead`, `ema` and another `project` may change or follow what it gives.

    Args:
        function: From parameters to parameters, such as one of Optax's projections. It sees float32
            or wider arrays, and `None` for leaves that do not train or are in another group. A leaf
            whose gradient is `None` stays as it is.

    Examples:
        >>> tx = optx.chain(optx.sgd(1.0), optx.project(lambda p: jnp.maximum(p, 0)))
        >>> print(tx.step(jnp.array([0.5, 3.0]), jnp.ones(2), tx.init(jnp.ones(2)))[0])
        [0.5 0. ]
    """

    function: Annotated[Callable[[Tree], Tree], _check_function]

    _traits = Trait.MOVES | Trait.PROJECTS

    def _run(self, flow: Flow, state: None) -> tuple[Flow, None]:
        flow.require_params(self._name)
        layout, moved = flow.layout, map_leaves(add, flow.params, flow.updates)
        given = combine(map_leaves(widen, flow.params), moved)
        returned = layout.read(self.function(layout.build(given)), "results of project's function")
        for i, update in enumerate(flow.updates):
            if update is not None and (fault := _fault_in(returned[i], given[i])):
                raise ValueError(
                    f"project: function returned {fault} for {show(layout.paths[i])}. It must "
                    "return all the parameters, each with its own shape."
                )
        return flow.moved_to(map_leaves(cast_like, returned, moved)), state

    def _roles(self, layout: Layout, params: Leaves) -> dict[str, Leaves]:
        return {"projects": params}


def _fault_in(result: Any, param: Array) -> str | None:
    if not is_array(result) and not is_trainable(result):
        return repr(result)
    if jnp.shape(result) != param.shape:
        return f"shape {jnp.shape(result)} in place of {param.shape}"
    return "complex values" if jnp.iscomplexobj(result) and not jnp.iscomplexobj(param) else None
