"""The types with which transformations and schedules annotate their arguments.

Each type carries a check, as in `Decay = Annotated[Scheduled, Within("[0, 1)")]`, and `Config` runs
it when the object is built. So a rule only has to write `b1: Decay = 0.9`. The checks come first in
this file, and the types at the end. A traced value cannot be read, so the range of a JAX array is
never checked, and a program does the same with and without `jit`.
"""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, Union

import jax
import jax.numpy as jnp
import numpy as np

Tree: TypeAlias = Any  # any pytree
Schedule = Callable[[Any], Any]
if TYPE_CHECKING:  # a checker cannot follow arithmetic on a union of numbers and arrays
    Scalar: TypeAlias = Any
else:
    Scalar = Union[jax.Array, np.ndarray, np.bool_, np.number, float, int]  # noqa: UP007
Scheduled: TypeAlias = Scalar | Schedule

# A check takes a label such as "adamw: b1" and a value, and returns the value to keep.
Check = Callable[[str, object], object]


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit`, and not run as they come."""
    return is_traced(jax.lax.neg(np.int32(0)))


def may_be_input(value: object) -> bool:
    """Whether a number may go into a compiled program as an input, and not as a constant.

    Zero may not, since it switches a term off. Nor may a decay near 1, whose complement has to be
    taken in double precision.
    """
    return type(value) is float and value != 0 and not 0.99 <= value < 1


def is_unchecked(value: object) -> bool:
    """Whether a number is one whose value no check may read."""
    return isinstance(value, jax.Array)


def _scalar(label: str, value: object) -> Scalar:
    """The Python number that `value` holds, or `value` itself if it is a JAX array."""
    if isinstance(value, str):
        raise TypeError(f"{label} must be a number, got the string {value!r}. {_yaml_hint(value)}")
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        if value.shape != ():
            by_element = "For a rate for each element, add scale(array) after the rule. "
            raise ValueError(
                f"{label} must be a scalar, got an array of shape {value.shape}. "
                f"{by_element * label.endswith('rate')}To try several values at once, use jax.vmap."
            )
        if not isinstance(value, jax.Array):
            value = value.item()
        elif any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.integer, jnp.floating)):
            return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{label} must be a real number, got {value!r}.")
    return value


def _yaml_hint(text: str) -> str:
    """Advice for a number that arrived as a string, which usually comes from a YAML file."""
    try:
        number = float(text)
    except ValueError:
        return "In YAML, None is written null." if text == "None" else "Convert it first."
    spelled = np.format_float_scientific(number, trim="0") if math.isfinite(number) else ".inf"
    return (
        "PyYAML reads a number as a string if it is quoted, or lacks a decimal point or the sign "
        f"of its exponent: write {spelled} there, or call float()."
    )


def check_broadcasts(value: object, shape: tuple[int, ...]) -> None:
    """Refuses an array that cannot give a value to each element of a leaf of this shape."""
    own = getattr(value, "shape", ())
    if len(own) > len(shape) or any(m not in (1, n) for m, n in zip(own[::-1], shape[::-1])):
        by_layer = (*shape[:1], *[1] * (len(shape) - 1))
        raise ValueError(
            f"has shape {own}, which does not broadcast to that leaf's {shape}. For a value for "
            f"each layer along its first axis, give it the shape {by_layer}."
        )


def check_schedule(label: str, value: object) -> Schedule:
    if isinstance(value, type):
        raise TypeError(f"{label} got {value.__name__} itself. Call it: {value.__name__}(...).")
    if getattr(value, "_is_by_leaf", False):
        raise TypeError(
            f"{label} is the same for all leaves, so it cannot be a by_path. To decay only some, "
            "pass a mask. For other values, use partition, or scale(by_path(...)) for the rate."
        )
    if not callable(value):
        raise TypeError(
            f"{label} must be a function of the step, got {value!r}. "
            "For a fixed value, write constant_schedule(value)."
        )
    return value


@dataclass(frozen=True)
class Within:
    """Accepts a number in an interval written as in mathematics, such as "[0, 1)"."""

    interval: str
    schedules: bool = False
    hint: str = ""  # what to write in place of a number that is too low

    def __call__(self, label: str, value: object) -> Any:
        if self.schedules and callable(value):
            return check_schedule(label, value)
        number = _scalar(label, value)
        if not is_unchecked(number) and not self._holds(number):
            hint = f" {self.hint}" if self.hint and number <= 0 else ""
            raise ValueError(f"{label} must be in {self.interval}, got {number!r}.{hint}")
        if isinstance(number, int) and abs(number) >= 2**31:  # JAX would make it an int32
            return float(number)
        return number

    def _holds(self, number: float) -> bool:
        low, high = map(float, self.interval[1:-1].split(","))
        above = number >= low if self.interval[0] == "[" else number > low
        below = number <= high if self.interval[-1] == "]" else number < high
        return above and below


@dataclass(frozen=True)
class Whole:
    """Accepts an integer from `low` to `high`. With `static`, it must not be traced."""

    low: int
    static: bool = False
    high: int = 2**31 - 1

    def __call__(self, label: str, value: object) -> Scalar:
        number = _scalar(label, value)
        if is_unchecked(number) and not self.static:
            return number.astype(jnp.int32)
        if is_traced(number):
            raise TypeError(
                f"{label} shapes the compiled program, so it cannot be traced. Pass a Python "
                "int; under inject_hyperparams, list it in static_args."
            )
        number = number.item() if isinstance(number, jax.Array) else number
        if not (self.low <= number <= self.high and number == math.floor(number)):
            raise ValueError(
                f"{label} must be a whole number from {self.low} to {self.high}, got {number!r}."
            )
        return int(number)


@dataclass(frozen=True)
class OneOf:
    choices: tuple[str, ...]

    def __call__(self, label: str, value: object) -> str:
        if value not in self.choices:
            raise ValueError(f"{label} must be one of {self.choices}, got {value!r}.")
        return value


def _flag(label: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{label} must be True or False, got {value!r}.")
    return bool(value)


def check_storage(label: str, value: Any) -> str | None:
    """Accepts any dtype in which optx can store an array, and returns its name."""
    if value is None:
        return None
    try:
        name = jnp.dtype(value).name
    except TypeError:
        name = value
    if name in ("complex64", "complex128"):  # the state of a complex parameter is so already
        return None
    return OneOf(("float64", "float32", "bfloat16", "float16", "int8"))(label, name)


def check_state_dtype(label: str, value: object) -> str | None:
    name = check_storage(label, value)
    if name == "float16":
        raise ValueError(
            f"{label} cannot be 'float16', in which squared gradients underflow. "
            "'bfloat16' is as small and has the range of float32."
        )
    return name


def _mesh(label: str, value: object) -> jax.sharding.AbstractMesh | None:
    """Accepts a mesh, and drops its devices so that it can be pickled."""
    if value is not None and not isinstance(value, jax.sharding.Mesh | jax.sharding.AbstractMesh):
        raise TypeError(f"{label} must be a jax.sharding.Mesh, got {value!r}.")
    return None if value is None else value.abstract_mesh


def check_weights_dtype(label: str, value: object) -> str | None:
    name = check_storage(label, value)
    if name in ("float16", "int8"):
        raise ValueError(
            f"{label} cannot be {name!r}, which lacks the range or the precision for a copy of "
            "the weights. The smallest choice is 'bfloat16'."
        )
    return name


_TO_CLIMB = "To climb, give adam or adamw maximize=True, or start the chain with scale(-1.0)."
_check_learning_rate = Within("[0, inf)", schedules=True, hint=_TO_CLIMB)


def check_learning_rate(label: str, value: object) -> Scheduled | None:
    return None if value is None else _check_learning_rate(label, value)


Rate = Annotated[Scheduled, Within("[0, inf)", schedules=True)]
# As in Optax, None means that the direction is neither scaled nor negated, like a rate of -1.
LearningRate = Annotated[Scheduled | None, check_learning_rate]
Decay = Annotated[Scheduled, Within("[0, 1)", schedules=True)]
Fraction = Annotated[Scheduled, Within("[0, 1]", schedules=True)]
# The decay of a sum of gradients, and of their mean. Games such as GANs use negative ones.
Momentum = Annotated[Scheduled, Within("[-1, 1]", schedules=True)]
SignedDecay = Annotated[Scheduled, Within("(-1, 1)", schedules=True)]
Bound = Annotated[Scheduled, Within("(0, inf]", True, "For no limit, pass float('inf').")]
Real = Annotated[Scalar, Within("(-inf, inf)")]
NonNegative = Annotated[Scalar, Within("[0, inf)")]
Positive = Annotated[Scalar, Within("(0, inf)")]
Period = Annotated[int, Whole(1)]
Steps = Annotated[int, Whole(0)]
Size = Annotated[int, Whole(0, static=True)]
Flag = Annotated[bool, _flag]
MomentDtype = Annotated[Any, check_storage]
StateDtype = Annotated[Any, check_state_dtype]
WeightsDtype = Annotated[Any, check_weights_dtype]
# A tree of booleans shaped like the parameters or a prefix of them, or a function that gives one.
Mask: TypeAlias = Tree
DeviceMesh = Annotated[Any, _mesh]
AxisName = Annotated[Any, lambda _, name: tuple(name) if isinstance(name, list) else name]
