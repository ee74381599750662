"""Constraints on the parameters."""

import functools
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from optx._core.backend.sharding import cast_like
from optx._core.config.arguments import Tree
from optx._core.flow import Flow, add
from optx._core.link import Link, Sequential
from optx._core.numerics.dtypes import widen
from optx._core.order import Trait
from optx._core.tree.layout import Layout
from optx._core.tree.leaves import (
    Leaves,
    combine,
    is_array,
    is_trainable,
    map_leaves,
    mask_leaves,
    present,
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
    Where they or rounding could leave the set, `function` is called again on their result.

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

    _traits = Trait.MOVES | Trait.PROJECTS | Trait.ALL_ROWS

    def _run(self, flow: Flow, state: None) -> tuple[Flow, None]:
        flow.require_params(self._name)
        moved = map_leaves(add, flow.params, flow.updates)
        # It holds none of this step's arrays, so that it can serve wherever the flow gets to.
        projection = functools.partial(
            self._project, flow.layout, present(flow.params), present(moved)
        )
        given = flow.zero_frozen(combine(flow.params, moved))  # so that no norm counts them
        targets = map_leaves(cast_like, projection(given), moved)
        end = flow.moved_to(targets)
        return end.replace(projections=(*end.projections, projection)), state

    def _project(
        self, layout: Layout, seen: list[bool], moved: list[bool], params: Leaves
    ) -> Leaves:
        given = map_leaves(widen, mask_leaves(params, seen))
        returned = layout.read(self.function(layout.build(given)), "results of project's function")
        for i, param in enumerate(mask_leaves(given, moved)):
            if param is not None and (fault := _fault_in(returned[i], param)):
                raise ValueError(
                    f"project: function returned {fault} for {show(layout.paths[i])}. It must "
                    "return all the parameters, each with its own shape."
                )
        return mask_leaves(returned, moved)

    def _roles(self, layout: Layout, params: Leaves) -> dict[str, Leaves]:
        return {"projects": params}


def projections_of(
    links: Sequential, projections: Iterable[Any]
) -> list[Callable[[Leaves], Leaves]]:
    """Those of a flow's `projections` whose function one of `links` was built with."""
    functions = [link.function for link in links.all() if isinstance(link, project)]
    return [x for x in projections if any(x.func.__self__.function is f for f in functions)]


def _fault_in(result: Any, param: Array) -> str | None:
    if not is_array(result) and not is_trainable(result):
        return repr(result)
    if jnp.shape(result) != param.shape:
        return f"shape {jnp.shape(result)} in place of {param.shape}"
    return "complex values" if jnp.iscomplexobj(result) and not jnp.iscomplexobj(param) else None
