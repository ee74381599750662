"""Knows along which axes a primitive treats every index alike, and runs it on only some indices.

`cuts.py` needs this to compute one layer of a stack, or a few rows of a table, without the rest.

Axes get labels as in `einsum`. For a sum over the rows of a matrix, the operand has `(0, 1)` and
the result `(1,)`. Label 1 reaches the result, so the columns can be summed one at a time. Label 0
does not, so the rows cannot. An axis labelled None always has to stay whole.

A primitive that is not listed here is never guessed at. It just runs on whole arrays.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var
from jax.sharding import NamedSharding

from optx._arrays.sharding import whole_along
from optx._compile.jaxprs import Atom, bind, name_of, type_of

_Labels: TypeAlias = Sequence[int | None]

_ELEMENT_WISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bitcast_convert_type cbrt ceil clamp complex conj convert_element_type copy cos cosh cospi div
    eq erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt imag integer_pow is_finite le
    log log1p log2 log2p1 logistic lt max min mul ne neg nextafter not one_minus_square
    optimization_barrier optx_one_way or polynomial pow psum psum_invariant pvary real
    reduce_precision rem reshard round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan
    tanh tanpi xor
"""
ELEMENT_WISE = frozenset(_ELEMENT_WISE.split())
REDUCTIONS = frozenset(f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or"))


class Axes(NamedTuple):
    """The labels of each operand's axes, and of each result's."""

    operands: list[_Labels]
    results: list[_Labels]


def axes_of(eqn: JaxprEqn) -> Axes | None:
    """The labels of an operation's axes, if it is one that we know."""
    name, params = name_of(eqn), eqn.params
    operands, results = ([_shape(x) for x in atoms] for atoms in (eqn.invars, eqn.outvars))
    if name == "scan":
        return _mapped(eqn, operands, results)
    if not results or (len(results) > 1 and name != "split"):
        return None
    shape, own = results[0], range(len(results[0]))
    if name in ELEMENT_WISE or name == "iota":
        fits = all(len(x) in (0, len(shape)) for x in operands)
        # Under `vmap`, a `psum` may sum over an axis of the array, which it gives as an integer.
        fits &= not any(isinstance(x, int) for x in params.get("axes", ()))
        return Axes([_broadcast(x, shape, own) for x in operands], [own]) if fits else None
    if name == "broadcast_in_dim":
        return Axes([_broadcast(operands[0], shape, params["broadcast_dimensions"])], [own])
    if name in REDUCTIONS or name == "squeeze":
        gone, given = params["dimensions" if name == "squeeze" else "axes"], range(len(operands[0]))
        return Axes([given], [[axis for axis in given if axis not in gone]])
    if name == "transpose":
        return Axes([own], [params["permutation"]])
    if name == "stack":
        given, new = range(len(shape) - 1), params["axis"]
        return Axes([given] * len(operands), [[*given[:new], None, *given[new:]]])
    if name in ("concatenate", "slice", "split"):
        same = [d if len({x[d] for x in operands + results}) == 1 else None for d in own]
        # The axis that is joined or split stays whole, even if there is only one piece.
        same = [None if d == params.get("axis") else d for d in same]
        return Axes([same] * len(operands), [same] * len(results))
    if name == "reshape" and params["dimensions"] is None:
        return _reshaped(operands[0], shape)
    return _product(eqn, *operands) if name == "dot_general" else None


def _shape(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _broadcast(operand: tuple[int, ...], shape: tuple[int, ...], to: Sequence[int]) -> _Labels:
    """An axis takes the label of the axis that it maps `to`, unless it is stretched."""
    return [int(axis) if size == shape[axis] else None for size, axis in zip(operand, to)]


def _reshaped(before: tuple[int, ...], after: tuple[int, ...]) -> Axes:
    """An axis survives if it keeps its length, and as many elements come before it."""
    old, new = ([(math.prod(x[:d]), x[d]) for d in range(len(x))] for x in (before, after))
    return Axes(
        [[new.index(x) if x in new and x[1] > 1 else None for x in old]],
        [[d if x in old and x[1] > 1 else None for d, x in enumerate(new)]],
    )


def _product(eqn: JaxprEqn, *operands: tuple[int, ...]) -> Axes:
    """The axes of a `dot_general`, whose result has the batch axes and then the free ones."""
    summed, batched = eqn.params["dimension_numbers"]
    free = iter(range(len(batched[0]), len(_shape(eqn.outvars[0]))))
    labels: list[_Labels] = [
        [None if d in gone else batch.index(d) if d in batch else next(free) for d in range(len(x))]
        for x, gone, batch in zip(operands, summed, batched)
    ]
    return Axes(labels, [range(len(_shape(eqn.outvars[0])))])


def _mapped(
    eqn: JaxprEqn, operands: list[tuple[int, ...]], results: list[tuple[int, ...]]
) -> Axes | None:
    """The axes of a scan with no carry, as from `lax.map`, whose turns are independent.

    An array that is scanned or stacked is told by having one more axis outside the loop than
    inside.
    """
    body = eqn.params["jaxpr"]
    if eqn.effects or any(len(x) == y.ndim for x, y in zip(results, body.out_avals)):
        return None

    def labels(outside: tuple[int, ...], inside: Array) -> _Labels:
        return [0] * (len(outside) - inside.ndim) + [None] * inside.ndim

    return Axes([*map(labels, operands, body.in_avals)], [*map(labels, results, body.out_avals)])


def label_of(eqn: JaxprEqn, axes: Axes, axis_of: Mapping[Var, int]) -> int | None:
    """The label on the axes that `axis_of` gives for some operands, or None if they differ."""
    operands = zip(eqn.invars, axes.operands)
    found = {labels[axis_of[x]] for x, labels in operands if isinstance(x, Var) and x in axis_of}
    return found.pop() if len(found) == 1 else None


def position(labels: _Labels, label: int | None) -> int | None:
    """The axis that has `label`, or None if there is none."""
    return list(labels).index(label) if label is not None and label in labels else None


def bind_on_part(eqn: JaxprEqn, args: list[Array], axis: int | None, indices: Array) -> list[Array]:
    """Runs an operation on operands that hold only some `indices` of the whole arrays.

    `axis` is the axis of the result along which those indices lie, or None to run on whole arrays.
    Parameters that spell out the result's shape or sharding are adjusted to fit.
    """
    name, params = name_of(eqn), dict(eqn.params)
    if axis is None:
        return bind(eqn, args)
    for key, value in params.items():
        if key in ("shape", "new_sizes", "limit_indices"):
            params[key] = (*value[:axis], indices.size, *value[axis + 1 :])
        elif key == "length":
            params[key] = indices.size
        elif isinstance(value, NamedSharding):
            params[key] = whole_along(value, axis)
    results = bind(eqn.replace(params=params), args)
    # An iota must count positions in the whole array, so that rounding noise does not change.
    if name == "iota" and params["dimension"] == axis:
        positions = indices.astype(type_of(eqn.outvars[0]).dtype)
        others = [d for d in range(results[0].ndim) if d != axis]
        return [jnp.zeros_like(results[0]) + lax.expand_dims(positions, others)]
    return results
