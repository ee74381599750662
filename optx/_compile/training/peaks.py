"""Finds a clipped gradient's largest magnitudes in the same pass as its norm.

8-bit state may have one scale for all the layers of a stack, which needs `max|clip(g)|` over them.
The clip needs the norm, so that would take a pass of its own. But clipping keeps the order of its
inputs, so the largest magnitude is that of the highest or the lowest `g`:

    max|f(g)|  =  max|f([max(g), min(g)])|
"""

from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var

from optx._compile.axes import bind_on_part
from optx._compile.jaxprs import Program, bind, flatten, has_axes, name_of, read, type_of, variables
from optx._compile.training.tape import zeros_for

# These keep the order of magnitudes. Those in `_MONOTONE` keep or reverse that of signed values.
_AFTER_ABS = ("convert_element_type", "bitcast_convert_type", "shift_right_logical")
_MONOTONE = (
    "convert_element_type",
    "copy",
    "max",
    "min",
    "mul",
    "neg",
    "select_n",
    "stop_gradient",
)


def with_early_peaks(program: Program, grads: Collection[Var]) -> Program:
    makers = {var: eqn for eqn in program.eqns for var in eqn.outvars}
    eqns, extremes = list[JaxprEqn](), dict[Var, list[Var]]()
    for eqn in program.eqns:
        is_peak = name_of(eqn) == "reduce_max" and 0 in eqn.params["axes"]
        found = _steps_to(variables(eqn.invars)[0], makers, grads) if is_peak else None
        if found is None:
            eqns.append(eqn)
            continue
        grad, steps = found
        if grad not in extremes:
            extremes[grad] = _append(eqns, _extremes, [grad])
        scalars = [x for step in steps for x in variables(step.invars) if not has_axes(x)]
        _append(eqns, _peak_from(grad, steps, eqn, scalars), extremes[grad] + scalars)
        eqns[-1] = eqns[-1].replace(outvars=eqn.outvars)
    return program._replace(eqns=eqns)


def _steps_to(
    var: Var, makers: dict[Var, JaxprEqn], grads: Collection[Var]
) -> tuple[Var, list[JaxprEqn]] | None:
    """The gradient and the operations that make `var`, if it is `abs(f(g))` for a monotone `f`."""
    steps, is_signed = list[JaxprEqn](), False
    while var not in grads:
        if (eqn := makers.get(var)) is None:
            return None
        operands = [x for x in variables(eqn.invars) if has_axes(x)]
        fills = [makers[x] for x in operands if x in makers and _is_fill(makers[x])]
        if len(operands) != len(fills) + 1 or name_of(eqn) not in (
            _MONOTONE if is_signed else (*_AFTER_ABS, "abs")
        ):
            return None
        (var,) = set(operands) - {fill.outvars[0] for fill in fills}
        is_signed |= name_of(eqn) == "abs"
        if is_signed and not jnp.issubdtype(type_of(var).dtype, jnp.floating):
            return None
        steps = [*fills, eqn, *steps]
    return (var, steps) if is_signed else None


def _is_fill(eqn: JaxprEqn) -> bool:
    return name_of(eqn) == "broadcast_in_dim" and not has_axes(eqn.invars[0])


def _extremes(grad: Array) -> list[Array]:
    return [jnp.max(grad, 0), jnp.max(-grad, 0)]


def _peak_from(
    grad: Var, steps: list[JaxprEqn], peak: JaxprEqn, scalars: list[Var]
) -> Callable[..., list[Array]]:
    @jax.jit  # as one operation, it runs once between the passes
    def peak_of(high: Array, minus_low: Array, *numbers: Array) -> list[Array]:
        values = dict(zip(scalars, numbers)) | {grad: jnp.stack([high, -minus_low])}
        for eqn in steps:
            operands = [read(values, x) for x in eqn.invars]
            values.update(zip(eqn.outvars, bind_on_part(eqn, operands, 0, jnp.arange(2))))
        return bind(peak, [read(values, x) for x in peak.invars])

    return peak_of


def _append(
    eqns: list[JaxprEqn], function: Callable[..., list[Array]], operands: list[Var]
) -> list[Var]:
    """Adds the operations of `function(*operands)` to `eqns`, and returns its results."""
    program = flatten(jax.make_jaxpr(function)(*map(zeros_for, operands)), lambda eqn: None)
    own = dict(zip(program.inputs, operands))
    for eqn in program.eqns:
        eqns.append(
            eqn.replace([x if isinstance(x, Literal) else own.get(x, x) for x in eqn.invars])
        )
    return variables(program.outputs)
