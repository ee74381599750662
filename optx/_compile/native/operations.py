"""The primitives and dtypes that a loop can hold, in C++. `loop.h` has the functions."""

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from optx._compile.jaxprs import type_of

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
_LIBRARY = "sqrt floor ceil exp exp2 expm1 log1p tanh sin cos erf"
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
    "pow": "__builtin_pow{f}({0}, {1})",
    "logistic": "1 / (1 + __builtin_exp{f}(-{0}))",
}


def expression(eqn: JaxprEqn, operands: list[str], literals: list[Literal | None]) -> str | None:
    """One element of the result of `eqn`, if a loop can compute it."""
    source, result = (type_of(x).dtype for x in (eqn.invars[-1], eqn.outvars[0]))
    name, is_float = eqn.primitive.name, jnp.issubdtype(source, jnp.floating)
    form = _special_form(eqn, source, result, literals)
    if name == "select_n":  # which keeps every bit
        is_binary = len(operands) == 3 and type_of(eqn.invars[0]).dtype == bool
        return "{0} ? {2} : {1}".format(*operands) if is_binary else None
    if name == "mul" and any(type_of(x).dtype != result for x in eqn.invars):
        return None  # with `out_dtype`, where C++ would multiply in the operands' type
    form = form or _ANY_TYPE.get(name) or (_FLOATS if is_float else _INTEGERS).get(name)
    if form is None:
        return None
    text = form.format(*operands, f="" if result == np.float64 else "f")
    return f"round_mantissa<7>({text})" if result == BFLOAT16 else text


def _special_form(
    eqn: JaxprEqn, source: np.dtype, result: np.dtype, literals: list[Literal | None]
) -> str | None:
    """For the primitives whose form depends on their parameters, dtypes or constants."""
    known = [None if x is None else np.asarray(x.val).item() for x in literals]
    match eqn.primitive.name:
        case "not":
            return "!{0}" if source == np.bool_ else "~{0}"
        case "convert_element_type":  # C++ leaves undefined a float that an integer cannot hold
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
        case "shift_left" | "shift_right_logical" if source == np.uint32 and known[1] in range(32):
            return "{0} << {1}" if eqn.primitive.name == "shift_left" else "{0} >> {1}"
        case "shift_right_arithmetic" if source.kind == "i" and known[1] in range(
            8 * source.itemsize
        ):
            return "{0} >> {1}"
        case "max" | "min":
            function = "at_least" if eqn.primitive.name == "max" else "at_most"
            limit = next((i for i, x in enumerate(known) if x is not None and abs(x) > 0), None)
            return None if limit is None else f"{function}({{{1 - limit}}}, {{{limit}}})"
    return None
