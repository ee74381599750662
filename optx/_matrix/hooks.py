"""What a rule defines to work on whole matrices."""

from typing import Any, ClassVar, TypeAlias

from jax import Array
from jax.typing import DTypeLike

from optx._arrays.slots import Slots
from optx._core.rule.hooks import RuleHooks
from optx._core.rule.hyper import Hyper

# An array whose last two axes are matrices, or a tuple of such arrays with the same other axes.
Matrices: TypeAlias = Array | tuple[Array, ...]


class MatrixHooks(RuleHooks):
    """The part of `Rule` for Muon, SOAP and their like."""

    refresh_slots_every: ClassVar[str | None] = None
    """The argument that says every how many steps, from the first, `refresh_slots` runs."""

    @staticmethod
    def matrices_for_apply(g: Array, p: Array, slots: Slots, h: Hyper) -> dict[str, Matrices]:
        """Runs before `apply`, and returns work for `map_matrix`, by name.

        Each value is an array whose last two axes are matrices, or a tuple of arrays with the same
        other axes. `apply` finds each result in `h` under its name. What this assigns to `slots` or
        sets on `h` is kept.
        """
        return {}

    @staticmethod
    def map_matrix(x: Any, h: Hyper) -> Array:
        """From one matrix, or a tuple of them, to a matrix shaped like the first.

        It runs once for each shape, on a stack from all the leaves, and on a mesh each device gets
        whole matrices. So `h` has only what the leaves share. It may also be given zeros, as
        padding. An argument named `mesh`, an `AbstractMesh`, serves where the arrays name none.
        """
        raise NotImplementedError("A Rule that hands over matrices must define map_matrix(x, h).")

    @staticmethod
    def matrix_dtype(h: Hyper) -> DTypeLike | None:
        """The dtype in which `map_matrix` gets its first matrix, if that is real; by default wide.

        `"fast"` is the one in which `muon` iterates by default.
        """
        return None

    @staticmethod
    def matrices_for_refresh(slots: Slots, h: Hyper) -> dict[str, Matrices]:
        """As `matrices_for_apply`, for `refresh_slots`."""
        return {}

    @staticmethod
    def refresh_slots(slots: Slots, h: Hyper) -> None:
        """Occasional, expensive work on one leaf's slots, after `apply`."""
