"""Decides which leaves Muon trains, and how to read each of them as a stack of matrices.

The user gives each leaf a name such as `"auto"`, or a `MatrixAxes`. `route_for` turns that into a
`Route` from the leaf's shape, and `for_layer` corrects it by what `layers.py` knows of the model. A
route reshapes the leaf into matrices and back for `muon.py`.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._config.base import Config
from optx._rules.layers import Reading, Shape


def _integers(label: str, value: object) -> tuple[int, ...]:
    array = np.asarray(value)
    if array.dtype.kind not in "iu" or array.ndim > 1 or not array.size:
        raise TypeError(f"{label} must be an integer or a sequence of them, got {value!r}.")
    return tuple(array.ravel().tolist())


class MatrixAxes(Config):
    """A route for `muon` that says how to read a leaf as matrices.

    Args:
        inputs: The axis or axes that the layer sums over. Negative ones count from the end.
        outputs: The axis or axes of its outputs. All other axes index a stack of matrices.
        split: The sizes of blocks along the outputs, as in a fused QKV. Each block takes the step
            that it would as a leaf of its own. Several output axes count as one, flattened.

    Examples:
        >>> routes = {
        ...     "linear": optx.MatrixAxes(inputs=1, outputs=0),  # as Equinox stores a weight
        ...     "qkv": optx.MatrixAxes(0, 1, split=(16, 4, 4)),
        ... }
        >>> tx = optx.muon(0.02, muon_weight_dimension_numbers=routes)
        >>> state = tx.init({"linear": jnp.ones((32, 8)), "qkv": jnp.ones((16, 24))})
    """

    inputs: Annotated[int | Sequence[int], _integers]
    outputs: Annotated[int | Sequence[int], _integers]
    split: Annotated[Sequence[int], _integers] | None = None

    def _validate(self) -> None:
        axes = np.append(self.inputs, self.outputs).tolist()
        if len(set(axes)) < len(axes):
            raise ValueError(f"{self!r} names an axis twice.")
        if self.split is not None and min(self.split) < 1:
            raise ValueError(f"MatrixAxes: split must hold positive sizes, got {self.split}.")


class Route(NamedTuple):
    """How to read one leaf as matrices. A leaf with no `inputs` is trained by AdamW instead.

    The `inputs` axes are flattened into the rows, and the `outputs` axes into the columns. Any
    other axes make a stack of such matrices.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    shape: Shape
    name: str | None  # such as "auto"; None if the user gave the axes
    split: tuple[int, ...] = ()  # empty if the outputs are one block
    is_guess: bool = False  # whether "auto" chose it without knowing all that the axes mean

    @property
    def is_muon(self) -> bool:
        return bool(self.inputs)

    def sides(self, shape: Shape) -> tuple[int, int]:
        """The number of inputs and of outputs."""
        return math.prod(shape[a] for a in self.inputs), math.prod(shape[a] for a in self.outputs)

    def describe(self) -> str:
        """Such as "3 matrices of 24x10", with the inputs first."""
        count = math.prod(self.shape[axis] for axis in self._others(len(self.shape)))
        inputs, outputs = self.sides(self.shape)
        if not self.split:
            return f"{count} {'matrix' if count == 1 else 'matrices'} of {inputs}x{outputs}"
        blocks = ", ".join(f"{inputs}x{size}" for size in self.split)
        return f"{count * len(self.split)} matrices of {blocks}"

    def blocks(self, matrices: Array) -> list[Array]:
        """The parts of `matrices` along their outputs."""
        if not self.split:
            return [matrices]
        return jnp.split(matrices, list(itertools.accumulate(self.split[:-1])), axis=-1)

    def from_blocks(self, blocks: list[Array], shape: Shape) -> Array:
        """Undoes `blocks` and `to_matrices`, to give an array of this `shape`."""
        matrices = jnp.concatenate(blocks, -1) if self.split else blocks[0]
        order = self._order(len(shape))
        return matrices.reshape([shape[a] for a in order]).transpose(np.argsort(order).tolist())

    def to_matrices(self, x: Array) -> Array:
        """`x`, shaped `(*others, inputs, outputs)`."""
        others = (x.shape[axis] for axis in self._others(x.ndim))
        return x.transpose(self._order(x.ndim)).reshape(*others, *self.sides(x.shape))

    def _others(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis not in (*self.inputs, *self.outputs)]

    def _order(self, rank: int) -> tuple[int, ...]:
        return (*self._others(rank), *self.inputs, *self.outputs)


def route_for(value: object, shape: Shape) -> Route:
    """The route that the user's `value` means for a leaf. The caller begins each error message."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    rank, name, split = len(shape), None, tuple[int, ...]()
    if value in (None, False, "adamw", "adam"):
        return Route((), (), shape, "adamw")
    if value in ("auto", "2d") and rank != 2:
        return Route((), (), shape, str(value))
    if value in (True, "muon", "auto", "2d", "stacked"):
        name = value if isinstance(value, str) else "muon"
        inputs, outputs = tuple(range(1 if value == "stacked" else 0, rank - 1)), (rank - 1,)
    elif isinstance(value, MatrixAxes):
        inputs, outputs = _from_start(value.inputs, rank), _from_start(value.outputs, rank)
        split = tuple(value.split or ())
    elif hasattr(value, "reduction_axis") and hasattr(value, "output_axis"):
        inputs, outputs = (_from_start(x, rank) for x in (value.reduction_axis, value.output_axis))
    else:
        raise ValueError(
            "must be 'auto', '2d', 'muon', 'stacked', 'adamw' or an optx.MatrixAxes, "
            f"got {value!r}."
        )
    named = (*inputs, *outputs)
    if not inputs or len(set(named) & set(range(rank))) != len(named):
        raise ValueError(
            f"is {value!r}, which makes no matrix of shape {shape}. Route it to 'adamw'."
        )
    route = Route(inputs, outputs, shape, name, split if len(split) > 1 else ())
    if split and sum(split) != route.sides(shape)[1]:
        raise ValueError(
            f"is {value!r}, whose split adds up to {sum(split)}, but shape {shape} has "
            f"{route.sides(shape)[1]} outputs."
        )
    return route


def _from_start(axes: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """`axes` as a tuple, with each negative one counted from the start instead."""
    return tuple(axis + rank if axis < 0 else axis for axis in np.ravel(axes).tolist())


def for_layer(route: Route, reading: Reading) -> Route:
    """`route`, corrected by what is known about its leaf. Axes that the user gave are kept."""
    rank = len(route.shape)
    if route.name == "auto":
        is_matrix = reading.kind == "dense" or (reading.kind is None and rank - reading.stack == 2)
        inputs, outputs = reading.axes(rank) if is_matrix else ((), ())
        is_guess = reading.kind in (None, "loose vector") and not reading.stack
        return route._replace(inputs=inputs, outputs=outputs, is_guess=is_guess)
    if route.name is None or not route.is_muon:
        return route
    # The other names say whether the leaf is a stack, and the layer only where its outputs are.
    stack = int(route.name == "stacked")
    if stack != reading.stack:
        reading = reading._replace(stack=stack, outputs=1)
    inputs, outputs = reading.axes(rank)
    return route._replace(inputs=inputs, outputs=outputs)


def scanned_layers(shapes: Mapping[str, Shape]) -> tuple[str, str] | None:
    """The paths of a kernel and a vector that look stacked along one first axis, if there are any.

    The vector, a bias or a norm's scale, is as long as a side of the kernel, and no shorter than
    the stack is high.
    """
    kernels: dict[Shape, str] = {
        (s[0], side): path for path, s in shapes.items() if len(s) > 2 for side in s[1:]
    }
    vectors = (path for path, s in shapes.items() if s in kernels and s[0] <= s[1])
    return next(((kernels[shapes[path]], path) for path in vectors), None)
