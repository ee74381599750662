"""Constraints on the parameters."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import difference
from optx._arrays.dtypes import is_narrow, widen
from optx._arrays.sharding import cast_like, shard_like
from optx._arrays.storage import narrowed
from optx._config.arguments import Tree
from optx._core.flow import Extension, Flow, add
from optx._core.link import Link, Sequential
from optx._core.order import Trait
from optx._core.rounding import RandomRounding
from optx._parts.frozen import unless_frozen, zero_frozen
from optx._trees.layout import Layout
from optx._trees.leaves import (
    Leaves,
    combine,
    is_array,
    is_trainable,
    map_leaves,
    mask_leaves,
    present,
)
from optx._trees.paths import show


def _check_function(label: str, value: object) -> Callable[[Tree], Tree]:
    if not callable(value):
        raise TypeError(f"{label} must be a function from parameters to parameters, got {value!r}.")
    return value


class project(Link):
    """Replaces the new parameters with `function(params)`, to keep them within a set.

    It follows the rule. Unlike an edit after the step, it reaches master weights, slow weights and
    averages. Only `lookahead`, `ema` and another `project` may change or follow what it gives.
    Where they or rounding could leave the set, `function` is called again on their result. That is
    not possible for one that an `inject_hyperparams` factory defines inside `accumulate`, with
    `kahan` or `master_weights` around both, so define it outside the factory.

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
        projection = Projection(self.function, flow.layout, present(flow.params), present(moved))
        given = zero_frozen(flow, combine(flow.params, moved))  # so that no norm counts them
        targets = map_leaves(cast_like, projection(given), moved)
        return flow.moved_to(targets).extended(projection), state

    def _roles(self, layout: Layout, params: Leaves) -> dict[str, Leaves]:
        return {"projects": params}


@dataclasses.dataclass(frozen=True, eq=False)
class Projection(Extension):
    """A `project` that has run. It holds no array of the step, so it can leave a branch."""

    function: Callable[[Tree], Tree]
    layout: Layout
    seen: list[bool]
    moved: list[bool]

    lasts = True

    def __call__(self, params: Leaves) -> Leaves:
        """The leaves that it moved, taken to its set, and None for the others."""
        layout, given = self.layout, map_leaves(widen, mask_leaves(params, self.seen))
        returned = layout.read(self.function(layout.build(given)), "results of project's function")
        for i, param in enumerate(mask_leaves(given, self.moved)):
            if param is not None and (fault := _fault_in(returned[i], param)):
                raise ValueError(
                    f"project: function returned {fault} for {show(layout.paths[i])}. It must "
                    "return all the parameters, each with its own shape."
                )
        return mask_leaves(returned, self.moved)

    def is_of(self, links: Sequential) -> bool:
        return any(isinstance(x, project) and x.function is self.function for x in links.all)

    @staticmethod
    def finish(flow: Flow, results: Leaves) -> Leaves:
        if not any(present(results)):
            return results
        is_random = bool(flow.find(RandomRounding))  # which may have crossed a bound
        if flow.returns_params:
            params = combine(flow.params, flow.results)
            return reprojected(flow, params, results) if is_random else results
        for correct in [_redirected, _nudged] if is_random else [_nudged]:
            new = map_leaves(_add_as_caller, flow.params, combine(results, flow.results))
            allowed = reprojected(flow, flow.params, new)
            results = combine(results, map_leaves(correct, results, new, allowed))
        return results


def reprojected(flow: Flow, params: Leaves, moved: Leaves) -> Leaves:
    """`moved`, which replace some of `params`, back in the set of every `project` so far."""
    params = combine(params, moved)
    for projection in flow.find(Projection):
        allowed = map_leaves(cast_like, projection(zero_frozen(flow, params)), params)
        params = combine(params, unless_frozen(flow, allowed, params))
    return mask_leaves(params, present(moved))


@jax.jit
def _add_as_caller(param: Array, update: Array) -> Array:
    return cast_like(add(param, narrowed(update, param.dtype)), param)


@jax.jit
def _redirected(update: Array, new: Array, allowed: Array) -> Array:
    return update + shard_like(difference(allowed, new), update) if is_narrow(new) else update


@jax.jit
def _nudged(update: Array, new: Array, allowed: Array) -> Array:
    """`update`, a last digit further where its rounding would leave the parameter out of bounds."""
    if jnp.iscomplexobj(update):
        return update
    rounded = widen(narrowed(update, new.dtype))
    inwards = jnp.sign(shard_like(difference(allowed, new), update))
    step = jax.lax.stop_gradient(inwards * abs(rounded) * float(jnp.finfo(new.dtype).eps))
    return jnp.where(abs(step) > 0, rounded + step, update)


def _fault_in(result: Any, param: Array) -> str | None:
    if not is_array(result) and not is_trainable(result):
        return repr(result)
    if jnp.shape(result) != param.shape:
        return f"shape {jnp.shape(result)} in place of {param.shape}"
    return "complex values" if jnp.iscomplexobj(result) and not jnp.iscomplexobj(param) else None
