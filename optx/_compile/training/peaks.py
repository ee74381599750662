"""Saves `make_step` a pass, by finding a clipped gradient's peak in the same pass as its norm.

8-bit state may have one scale for all the layers of a stack, which needs `max|clip(g)|` over them
all. The clip needs the norm, and the step needs the scale, so that would take three passes. But
clipping keeps the order of its inputs, so the largest magnitude comes from the highest or the
lowest `g`, and those can be found along with the norm:

    max|f(g)|  =  max|f([max(g), min(g)])|

Only optx's own search for that magnitude is rewritten. `rough_peak` labels it with `Mark.PEAK`.
"""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var

from optx._arrays.scopes import Mark
from optx._compile.axes import bind_on_part
from optx._compile.jaxprs import (
    Program,
    bind,
    evaluate,
    flatten,
    has_axes,
    name_of,
    read,
    scopes_of,
    type_of,
    variables,
)

# With floats, and scalars for the other operands, these keep or reverse the order of one array.
_MONOTONE = (
    "clamp",
    "convert_element_type",
    "copy",
    "max",
    "min",
    "mul",
    "neg",
    "select_n",
    "stop_gradient",
)


def with_early_peaks(program: Program, layer_axes: Mapping[tuple[int, ...], int]) -> Program:
    """Rewrites each search for a peak across layers to start from the gradient's extremes.

    `layer_axes` maps the shape of each stack to the axis of its layers.
    """
    makers = {var: (i, eqn) for i, eqn in enumerate(program.eqns) for var in eqn.outvars}
    eqns, extremes = list[JaxprEqn](), dict[Var, list[Var]]()
    for eqn in program.eqns:
        is_peak = name_of(eqn) == "reduce_max" and Mark.PEAK in scopes_of(eqn)
        if (
            is_peak
            and (axis := layer_axes.get(type_of(eqn.invars[0]).shape, -1)) in eqn.params["axes"]
        ):
            source, steps = _steps_to(variables(eqn.invars)[0], makers)
            if _is_float(source):
                if source not in extremes:
                    extremes[source] = _append(eqns, functools.partial(_extremes, axis), [source])
                scalars = [x for step in steps for x in variables(step.invars) if not has_axes(x)]
                peak_of = _peak_from(source, axis, steps, eqn, scalars)
                _append(eqns, peak_of, extremes[source] + scalars)
                eqn = eqns.pop().replace(outvars=eqn.outvars)
        eqns.append(eqn)
    return program._replace(eqns=eqns)


def _steps_to(var: Var, makers: dict[Var, tuple[int, JaxprEqn]]) -> tuple[Var, list[JaxprEqn]]:
    """Finds the earliest `g` for which `var` is the magnitude of a monotone `f(g)`.

    It returns `g`, and the operations that lead from there to `var`.
    """
    pending, steps = {var}, dict[int, JaxprEqn]()
    # Always undo the latest operation next, so that paths which forked from `g` meet again.
    while (var := max(pending, key=lambda x: makers.get(x, (-1,))[0])) in makers:
        position, eqn = makers[var]
        operands = [x for x in variables(eqn.invars) if has_axes(x)]
        fills = dict(makers[x] for x in operands if x in makers and _is_fill(makers[x][1]))
        operands = [x for x in operands if x not in makers or makers[x][0] not in fills]
        is_plain = name_of(eqn) in _MONOTONE and len(operands) == 1
        is_marked = any(x in (Mark.PEAK, Mark.MONOTONE) for x in scopes_of(eqn))
        if not is_marked and not (is_plain and _is_float(var, *operands)):
            break
        pending, steps = pending - {var} | {*operands}, steps | fills | {position: eqn}
    return var, [steps[i] for i in sorted(steps)]


def _is_float(*values: Var) -> bool:
    return all(jnp.issubdtype(type_of(x).dtype, jnp.floating) for x in values)


def _is_fill(eqn: JaxprEqn) -> bool:
    """Whether `eqn` fills an array with one scalar."""
    return name_of(eqn) == "broadcast_in_dim" and not has_axes(eqn.invars[0])


def _extremes(axis: int, x: Array) -> list[Array]:
    """Gives the maximum and minus the minimum, since a pass can carry only running maxima."""
    return [jnp.max(x, axis), jnp.max(-x, axis)]


def _peak_from(
    source: Var, axis: int, steps: list[JaxprEqn], peak: JaxprEqn, scalars: list[Var]
) -> Callable[..., list[Array]]:
    """A function that runs `steps` and `peak` on the two extremes, in place of all the layers."""

    @jax.jit  # as one operation, it runs once between the passes
    def peak_of(high: Array, minus_low: Array, *numbers: Array) -> list[Array]:
        values = dict(zip(scalars, numbers)) | {source: jnp.stack([high, -minus_low], axis)}
        evaluate(steps, values, lambda eqn, args: bind_on_part(eqn, args, axis, jnp.arange(2)))
        return bind(peak, [read(values, x) for x in peak.invars])

    return peak_of


def _append(
    eqns: list[JaxprEqn], function: Callable[..., list[Array]], operands: list[Var]
) -> list[Var]:
    """Adds the operations of `function(*operands)` to `eqns`, and returns its results."""
    program = flatten(jax.make_jaxpr(function)(*(x.aval for x in operands)), lambda eqn: None)
    own = dict(zip(program.inputs, operands))
    for eqn in program.eqns:
        eqns.append(
            eqn.replace([x if isinstance(x, Literal) else own.get(x, x) for x in eqn.invars])
        )
    return variables(program.outputs)
