"""Which leaves Muon trains, and how each is read as matrices."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from jax import Array

Shape: TypeAlias = tuple[int, ...]


class Route(NamedTuple):
    """A leaf's input axes and output axes; any others index matrices. With none, it is AdamW's."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    is_auto: bool

    @property
    def is_muon(self) -> bool:
        return bool(self.inputs)

    def sides(self, shape: Shape) -> tuple[int, int]:
        """The number of inputs and of outputs."""
        return math.prod(shape[a] for a in self.inputs), math.prod(shape[a] for a in self.outputs)

    def to_matrices(self, x: Array) -> Array:
        """`x`, shaped `(*others, inputs, outputs)`."""
        others = (x.shape[axis] for axis in self._others(x.ndim))
        return x.transpose(self._order(x.ndim)).reshape(*others, *self.sides(x.shape))

    def from_matrices(self, matrices: Array, shape: Shape) -> Array:
        order = self._order(len(shape))
        return matrices.reshape([shape[a] for a in order]).transpose(np.argsort(order).tolist())

    def _others(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis not in (*self.inputs, *self.outputs)]

    def _order(self, rank: int) -> tuple[int, ...]:
        return (*self._others(rank), *self.inputs, *self.outputs)


def route_for(value: object, shape: Shape) -> Route:
    rank = len(shape)
    if value in (None, False, "adamw", "adam") or (value == "auto" and rank != 2):
        return Route((), (), value == "auto")
    if value in (True, "muon", "auto", "stacked"):
        inputs, outputs = tuple(range(1 if value == "stacked" else 0, rank - 1)), (rank - 1,)
    elif hasattr(value, "reduction_axis") and hasattr(value, "output_axis"):
        inputs, outputs = (
            tuple(axis + rank if axis < 0 else axis for axis in np.ravel(axes).tolist())
            for axes in (value.reduction_axis, value.output_axis)
        )
    else:
        raise ValueError(f"must be 'auto', 'muon', 'stacked' or 'adamw', got {value!r}.")
    named = (*inputs, *outputs)
    if not inputs or len(set(named) & set(range(rank))) != len(named):
        raise ValueError(
            f"is {value!r}, which makes no matrix of shape {shape}. Route it to 'adamw'."
        )
    return Route(inputs, outputs, value == "auto")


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
