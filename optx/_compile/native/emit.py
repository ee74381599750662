"""Writes one leaf's function out as the source of a C++ loop.

The first half of this file gives the C++ expression for each primitive, using the functions in
`loop.h`. The second half, `emit`, strings those together. SGD comes out roughly as

    const float s0 = *(const float*)chunk.inputs[2];    // minus the rate
    for (int64_t i = chunk.begin; i < chunk.end; ++i) {
      const float v1 = in0[i], v2 = in1[i];
      const float v3 = s0 * v1, v4 = v2 + v3;
      out0[i] = v4;
    }

Shapes and floating constants are passed in when the loop runs, so one build serves every leaf and
every learning rate. No text from the user reaches the source: only integers, and names that are
made here.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from optx._compile.jaxprs import Atom, has_axes, type_of
from optx._compile.stages import LeafFunction
from optx._versions import POWER_FLUSHES_BASE

BFLOAT16 = np.dtype(jnp.bfloat16)
# The type of a value in a loop. In memory it is the same, except for bfloat16.
TYPES = {
    np.dtype(bool): "bool",
    np.dtype("int32"): "int32_t",
    np.dtype("uint32"): "uint32_t",
    np.dtype("int64"): "int64_t",
    BFLOAT16: "float",
    np.dtype("float32"): "float",
    np.dtype("float64"): "double",
}

_ANY_TYPE = {
    "add": "{0} + {1}",
    "add_any": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "square": "{0} * {0}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "sign": "sign({0})",
}
_INTEGERS = {
    "abs": "{0} < 0 ? -{0} : {0}",
    "max": "at_least({0}, {1})",
    "min": "at_most({0}, {1})",
}
_LIBRARY = "sqrt floor ceil exp exp2 expm1 log1p log2 tanh sin cos erf"
# From JAX 0.12.2 on, XLA takes the subnormal base of a power for zero.
_BASE = "flushed({0})" if POWER_FLUSHES_BASE else "{0}"
# {f} is the suffix of a C function for this type.
_FLOATS = {name: f"__builtin_{name}{{f}}({{0}})" for name in _LIBRARY.split()} | {
    "abs": "__builtin_fabs{f}({0})",
    "div": "{0} / {1}",
    "is_finite": "{0} - {0} == 0",
    "max": "maximum({0}, {1})",
    "min": "minimum({0}, {1})",
    "clamp": "minimum(maximum({1}, {0}), {2})",
    "rsqrt": "1 / __builtin_sqrt{f}({0})",
    "log": "__builtin_log{f}(flushed({0}))",
    "pow": f"__builtin_pow{{f}}({_BASE}, {{1}})",
    "logistic": "1 / (1 + __builtin_exp{f}(-{0}))",
    "one_minus_square": "(1 + {0}) * (1 - {0})",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "fmuladd": "__builtin_fma{f}({0}, {1}, {2})",
}


def expression(eqn: JaxprEqn, operands: list[str], literals: list[Literal | None]) -> str | None:
    """The C++ for one element of the result of `eqn`, or None if a loop cannot compute it.

    `operands` are the C++ names of its operands, and `literals` the values of those that are
    constants.
    """
    source, result = (type_of(x).dtype for x in (eqn.invars[-1], eqn.outvars[0]))
    name, is_float = eqn.primitive.name, jnp.issubdtype(source, jnp.floating)
    # A select changes no bits, so its result needs no rounding to bfloat16.
    if name == "select_n":
        is_binary = len(operands) == 3 and type_of(eqn.invars[0]).dtype == bool
        return "{0} ? {2} : {1}".format(*operands) if is_binary else None
    # With `out_dtype` the result has another type, but C++ would multiply in that of the operands.
    if name == "mul" and any(type_of(x).dtype != result for x in eqn.invars):
        return None
    forms = _ANY_TYPE | (_FLOATS if is_float else _INTEGERS)
    form = _special_form(eqn, source, result, literals) or forms.get(name)
    if form is None:
        return None
    text = form.format(*operands, f="" if result == np.float64 else "f")
    return f"round_mantissa<7>({text})" if result == BFLOAT16 else text


def _special_form(
    eqn: JaxprEqn, source: np.dtype, result: np.dtype, literals: list[Literal | None]
) -> str | None:
    """The template for a primitive whose C++ depends on its parameters, dtypes or constants."""
    known = [None if x is None else np.asarray(x.val).item() for x in literals]
    match eqn.primitive.name:
        case "not":
            return "!{0}" if source == np.bool_ else "~{0}"
        # In C++ it is undefined to convert a float that the integer type cannot hold.
        case "convert_element_type":
            is_undefined = result.kind in "iu" and source.kind not in "biu"
            return None if is_undefined else f"{TYPES[result]}({{0}})"
        case "bitcast_convert_type" if source.itemsize == result.itemsize > 2:
            return f"bit_cast<{TYPES[result]}>({{0}})"
        case "reduce_precision" if source == np.float32 and eqn.params["exponent_bits"] == 8:
            kept = int(eqn.params["mantissa_bits"])
            rounded = f"round_mantissa<{kept}>({{0}})" if kept else None  # a NaN needs one bit
            return rounded if kept < 23 else "{0}"
        case "integer_pow" if abs(power := int(eqn.params["y"])) <= 8:
            product = " * ".join(["{0}"] * abs(power)) or "1"
            return product if power >= 0 else f"1 / ({product})"
        # The operands are x, and then the coefficients from the constant term up.
        case "polynomial" if jnp.issubdtype(source, jnp.floating):
            *lower, total = (f"{{{i}}}" for i in range(1, len(eqn.invars)))
            for coefficient in reversed(lower):
                total = f"__builtin_fma{{f}}({total}, {{0}}, {coefficient})"
            return total
        case "round":
            is_to_even = eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
            return "__builtin_rint{f}({0})" if is_to_even else "__builtin_round{f}({0})"
        case "shift_left" | "shift_right_logical" if source == np.uint32 and known[1] in range(32):
            return "{0} << {1}" if eqn.primitive.name == "shift_left" else "{0} >> {1}"
        case "shift_right_arithmetic" if source.kind == "i" and known[1] in range(
            8 * source.itemsize
        ):
            return "{0} >> {1}"
        case "clamp" if all(x is not None and abs(x) > 0 for x in (known[0], known[2])):
            return "at_most(at_least({1}, {0}), {2})"
        case "max" | "min":
            # Against a constant that is neither zero nor NaN, one instruction is enough.
            function = "at_least" if eqn.primitive.name == "max" else "at_most"
            limit = next((i for i, x in enumerate(known) if x is not None and abs(x) > 0), None)
            return None if limit is None else f"{function}({{{1 - limit}}}, {{{limit}}})"
    return None


# Primitives that only call a jaxpr, with the name of the parameter that holds it.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
# Primitives that leave each element as it is.
_UNCHANGED = ("broadcast_in_dim", "copy", "stop_gradient", "name")
# Prefixes of the primitives that are known not to be element-wise, and so deserve no warning.
_ACROSS = ("cum", "dot_general", "reduce", "rev", "sort", "transpose", "while", "scan", "cond")
# The most conditions for which a loop is specialised. Each doubles the size of the code.
_MOST_SPECIALISED = 2


class NotElementwiseError(Exception):
    """A function that is not meant for a loop. The message says why."""


class UnknownPrimitiveError(NotElementwiseError):
    """A function that may well be element-wise, but has an operation that we cannot write."""


class Loop(NamedTuple):
    """The source of a loop, and what to pass to it for one leaf."""

    source: str
    order: list[int]  # the function's inputs as the loop takes them, with the arrays first
    constants: list[float]


class _Value(NamedTuple):
    """A value in the loop: its C++ name, and the literal that it came from if it is a constant."""

    name: str
    literal: Literal | None = None


def norm_source(dtype: np.dtype) -> str | None:
    """The source of a loop that sums squares for a norm, or None if there is none for `dtype`."""
    if dtype not in (BFLOAT16, np.float32, np.float64):
        return None
    return _source([], [f"sum_squares<{_stored_type(dtype)}>(chunk);"])


def emit(leaf: LeafFunction, replaces: Sequence[int | None]) -> Loop:
    """Writes the loop for a leaf's function, or raises `NotElementwiseError`.

    `replaces` gives, for each output, the position of the input whose buffer it overwrites, or
    None.
    """
    order = sorted(range(len(leaf.inputs)), key=lambda i: not has_axes(leaf.inputs[i]))
    if not order or not has_axes(first := leaf.inputs[order[0]]):
        # The function only fills an array, which XLA need not even store. The message is empty so
        # that `summary` does not report it.
        raise NotElementwiseError("")
    writer = _Writer(type_of(first).shape)
    values = {leaf.inputs[i]: writer.load(leaf.inputs[i], slot) for slot, i in enumerate(order)}
    writer.run(leaf.eqns, values)
    for slot, (var, old) in enumerate(zip(leaf.outputs, replaces)):
        writer.store(var, slot, values[var], None if old is None else values[leaf.inputs[old]])
    if writer.unknown:
        raise UnknownPrimitiveError(f"the primitive {writer.unknown[0]!r} has no native form")
    return Loop(writer.source(), order, writer.constants)


class _Writer:
    """Collects the lines of one loop: those that run once, for each row, and for each element."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.constants: list[float] = []
        self.unknown: list[str] = []  # the primitives that it could not write
        self._shape = shape
        self._names = (f"v{i}" for i in itertools.count())
        self._once: list[str] = []
        self._each_row: list[str] = []
        self._each_element: list[str] = []
        # The operands of each select whose condition is a scalar, by the name of its result.
        self._selects: dict[str, list[_Value]] = {}
        self._scalars: list[str] = []
        self._conditions: set[str] = set()  # those on which a store depends

    def load(self, var: Var, slot: int) -> _Value:
        """Reads the input at position `slot`. A scalar is read once, before the loop."""
        self._check(var)
        dtype = type_of(var).dtype
        stored = _stored_type(dtype)
        self._once.append(f"const {stored}* in{slot} = (const {stored}*)chunk.inputs[{slot}];")
        text = f"in{slot}[{'i' if has_axes(var) else 0}]"
        text = f"from_bfloat16({text})" if dtype == BFLOAT16 else text
        value = self._define(self._each_element if has_axes(var) else self._once, dtype, text)
        self._scalars += [] if has_axes(var) else [value.name]
        return value

    def run(self, eqns: Sequence[JaxprEqn], values: dict[Var, _Value]) -> None:
        for eqn in eqns:
            operands = [self._read(x, values) for x in eqn.invars]
            values.update(zip(eqn.outvars, self._results(eqn, operands)))

    def store(self, var: Var, slot: int, value: _Value, old: _Value | None) -> None:
        """Writes the output at position `slot`. `old` is what that buffer held before, if known."""
        if not has_axes(var):
            raise NotElementwiseError("it is not element-wise")
        dtype = type_of(var).dtype
        stored = _stored_type(dtype)
        self._once.append(f"{stored}* out{slot} = ({stored}*)chunk.outputs[{slot}];")
        line = (
            f"out{slot}[i] = {f'to_bfloat16({value.name})' if dtype == BFLOAT16 else value.name};"
        )
        # If the value is `select(condition, new, old)`, store it only when the condition holds. An
        # array that most steps leave alone, such as lookahead's slow weights, is then neither read
        # nor written on those steps.
        condition, otherwise, _ = self._selects.get(value.name, (value, None, None))
        if old is not None and otherwise is old:
            self._conditions.add(condition.name)
            line = f"if ({condition.name}) {line}"
        self._each_element.append(line)

    def source(self) -> str:
        conditions = [x for x in self._scalars if x in self._conditions][-_MOST_SPECIALISED:]
        loop = ["#pragma omp simd", "for (int64_t i = begin; i < end; ++i) {"]
        loop += [*self._each_element, "}"]
        # Go row by row, so that a position along the last axis needs no division.
        if self._each_row:
            rank = len(self._shape)
            loop = [
                "for (int64_t begin = chunk.begin, end; begin < chunk.end; begin = end) {",
                f"const int64_t row = begin - begin % chunk.shape[{rank - 1}];",
                f"end = at_most(row + chunk.shape[{rank - 1}], chunk.end);",
                *self._each_row,
                *loop,
                "}",
            ]
        else:
            loop = ["const int64_t begin = chunk.begin, end = chunk.end;", *loop]
        return _source(self._once, [*_specialised(conditions, loop)])

    def _results(self, eqn: JaxprEqn, operands: list[_Value]) -> list[_Value]:
        """Writes one operation, and returns its results."""
        name = eqn.primitive.name
        if name in _CALLS and not (closed := eqn.params[_CALLS[name]]).consts:
            values = dict(zip(closed.jaxpr.invars, operands))
            self.run(closed.jaxpr.eqns, values)
            return [self._read(x, values) for x in closed.jaxpr.outvars]
        for var in eqn.outvars:
            self._check(var)
        if name in _UNCHANGED:
            return operands
        dtype = type_of(eqn.outvars[0]).dtype
        if name == "iota" and dtype.kind in "iu":
            return [self._iota(dtype, eqn.params["dimension"])]
        text = eqn.invars and expression(
            eqn, [x.name for x in operands], [x.literal for x in operands]
        )
        if not text:
            if name.startswith(_ACROSS) or name in ("device_put", "optimization_barrier"):
                raise NotElementwiseError("it is not element-wise")
            # Carry on, since this deserves a warning only if all the rest is element-wise.
            self.unknown.append(name)
            return [_Value(next(self._names)) for _ in eqn.outvars]
        if name != "select_n" or operands[0].name not in self._scalars or dtype.kind in "biu":
            return [self._define(self._each_element, dtype, text)]
        text = "choose({0}, {2}, {1})".format(*(x.name for x in operands))
        value = self._define(self._each_element, dtype, text)
        self._selects[value.name] = operands
        return [value]

    def _iota(self, dtype: np.dtype, axis: int) -> _Value:
        """The current element's position along `axis`."""
        rank = len(self._shape)
        start = f"coordinate(chunk.shape, {rank}, {int(axis)}, row)"
        value = self._define(self._each_row, dtype, start)
        return value if axis < rank - 1 else self._define(self._each_element, dtype, "i - row")

    def _read(self, atom: Atom, values: dict[Var, _Value]) -> _Value:
        """An operand's value. A floating literal becomes a constant that is passed at run time."""
        if isinstance(atom, Var):
            return values[atom]
        self._check(atom)
        dtype, number = type_of(atom).dtype, np.asarray(atom.val)
        if number.ndim:
            raise NotElementwiseError("it holds a constant array")
        if dtype.kind in "biu":
            return _Value(f"{TYPES[dtype]}({int(number)})", atom)
        self.constants.append(float(number.astype(dtype)))
        text = f"chunk.constants[{len(self.constants) - 1}]"
        return _Value(self._define(self._once, dtype, text).name, atom)

    def _define(self, lines: list[str], dtype: np.dtype, text: str) -> _Value:
        name = next(self._names)
        lines.append(f"const {TYPES[dtype]} {name} = {text};")
        return _Value(name)

    def _check(self, atom: Atom) -> None:
        dtype, shape = type_of(atom).dtype, type_of(atom).shape
        if dtype not in TYPES:
            raise NotElementwiseError(f"it has {dtype} values")
        if shape not in ((), self._shape):
            raise NotElementwiseError("it is not element-wise")


def _specialised(conditions: list[str], loop: list[str]) -> Iterator[str]:
    """Repeats `loop` for each outcome of the conditions, so that no copy has a branch inside."""
    if not conditions:
        yield from loop
        return
    for opening, outcome in ((f"if ({conditions[0]}) {{", "true"), ("} else {", "false")):
        yield from (opening, f"constexpr bool {conditions[0]} = {outcome};")
        yield from _specialised(conditions[1:], loop)
    yield "}"


def _stored_type(dtype: np.dtype) -> str:
    return "uint16_t" if dtype == BFLOAT16 else TYPES[dtype]


def _source(once: list[str], loop: list[str]) -> str:
    opening = ['#include "loop.h"', 'extern "C" void optx_loop(const Chunk& chunk) {']
    return "\n".join([*opening, *once, *loop, "}", ""])
