"""All that a rule can define, and the `h` through which its hooks get their arguments.

`optx.Rule` inherits these hooks, so their docstrings are the manual's reference.
"""

import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from optx._arrays.slots import Slots
from optx._stored import PickledByName

# For each slot: a number or an array, or either with a dtype.
InitialSlots: TypeAlias = Mapping[str, object]
# An array whose last two axes are matrices, or a tuple of such arrays with the same other axes.
Matrices: TypeAlias = Array | tuple[Array, ...]
# The names of the arrays, and the other attributes.
_Static: TypeAlias = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]


class Hyper(types.SimpleNamespace, metaclass=PickledByName):
    """The type of the `h` that a `Rule`'s methods get: its arguments, as attributes.

    Each schedule is at its current value, and `h.t` counts steps from 1. Each mask is this leaf's
    `True` or `False`; `mask` and `weight_decay_mask` may also be arrays that broadcast to it.

    Examples:
        >>> class descent(optx.Rule):
        ...     learning_rate: float
        ...
        ...     @staticmethod
        ...     def apply(g: jax.Array, p: jax.Array, slots: optx.Slots, h: optx.Hyper):
        ...         return -h.learning_rate / h.t * g
    """

    # As a pytree, its arrays are the leaves. JAX may put other things in their place for a while.
    __slots__ = ("_leaves",)

    def __init__(self, /, **values: object) -> None:
        super().__init__(**values)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"h has no {name!r}. An argument needs an annotation: {name}: float.")


def _flatten(h: Hyper) -> tuple[list[object], _Static]:
    values, known = vars(h), getattr(h, "_leaves", ())
    names = [k for k, x in values.items() if k in known or isinstance(x, Array | np.ndarray)]
    static = tuple((k, x) for k, x in values.items() if k not in names)
    return [values[name] for name in names], (tuple(names), static)


def _unflatten(static: _Static, leaves: Iterable[object]) -> Hyper:
    h = Hyper(**dict(zip(static[0], leaves)), **dict(static[1]))
    h._leaves = static[0]
    return h


jax.tree_util.register_pytree_node(Hyper, _flatten, _unflatten)


def extended(h: Hyper, values: Mapping[str, object]) -> Hyper:
    return Hyper(**{**vars(h), **values})


class RuleHooks:
    """The part of `Rule` that subclasses fill in. Only `apply` is required."""

    squares: ClassVar[tuple[str, ...]] = ("nu",)
    """The slots that hold squared magnitudes; by default, one named `nu`. They are real for complex
    parameters. In 8 bits they have no sign, and twice the range."""

    initial_scalars: ClassVar[Mapping[str, float]] = {}
    """Numbers that `prepare` carries from step to step in `h`, with their first values."""

    leaf_arguments: ClassVar[Mapping[str, Callable[[Any, tuple[int, ...]], Any]]] = {}
    """Arguments that take a value for each leaf, as a tree or a function such as `by_path`. Each
    has a function of one leaf's value and shape, whose result is what that leaf finds in `h`."""

    only_rescales: ClassVar[bool] = False
    """Whether a zero gradient always gives a zero update. Such a rule may follow a guard or
    `accumulate` in a chain."""

    tracks_params: ClassVar[bool] = False
    """Whether the slots assume that the updates are applied as they are. A later link that changes
    them is then refused."""

    has_temporaries: ClassVar[bool] = False
    """Whether `apply` needs scratch memory the size of a leaf, as for a norm of its own update.
    Large leaves then run one at a time, on hardware where that saves memory."""

    refresh_slots_every: ClassVar[str | None] = None
    """The argument that says every how many steps, from the first, `refresh_slots` runs."""

    # The rest of these attributes are for optx's own rules.

    # The arguments, beside `learning_rate`, that `set_learning_rate` scales.
    _other_rates: ClassVar[tuple[str, ...]] = ()
    # The slot that the first step fills with the parameters.
    _weights_slot: ClassVar[str | None] = None
    # Whether its step is in proportion to the gradients.
    _is_linear: ClassVar[bool] = False
    # Whether it reads the parameters even with no weight decay.
    _reads_params: ClassVar[bool] = False
    # Whether an element's step depends on the rest of its leaf. None leaves it to the other hooks.
    _needs_whole_leaves: ClassVar[bool | None] = None
    # Whether `apply` reads `g` again after a moment. An infinite `g` must show in the update, but
    # sparing it from the clamp would make the compiler write the clamped gradient out.
    _rereads_gradient: ClassVar[bool] = False

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        """The initial state for parameter `p`, by name.

        A number, or one of the arguments, stands for a moment: an array like `p` filled with it,
        stored in `state_dtype`. An array keeps its own shape, and is widened if it is narrow.
        `(initial, dtype)` stores either in `dtype`, unless that is `None`.
        """
        return {}

    @staticmethod
    def sum_over_leaves(g: Array, p: Array, slots: Slots, h: Hyper) -> dict[str, Array]:
        """Runs first. The scalars that it returns are summed over the leaves, and set on `h`.

        What it assigns to `slots` is not kept.
        """
        return {}

    @staticmethod
    def prepare(h: Hyper) -> None:
        """Runs once a step. Scalars that it sets on `h` are there for every leaf's `apply`."""

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        """Returns what to add to `p`, and assigns new values to the attributes of `slots`.

        `slots.update_moment(name, x, decay)` assigns `decay*slot + (1-decay)*x` and returns it,
        and in 8 bits is faster than an assignment. With `squared=True` it averages `|x|²`.
        An infinite element of `p` arrives as 0.
        """
        raise NotImplementedError("A Rule must define the static method apply(g, p, slots, h).")

    @staticmethod
    def eval_weights(p: Array, slots: Slots, h: Hyper) -> Array:
        """The weights that `eval_params` gives for one leaf, such as an average in the slots.

        Here `h` holds only the `initial_scalars`, at their current values.
        """
        return p

    @staticmethod
    def check_leaves(leaves: Mapping[str, tuple[tuple[int, ...], Hyper]]) -> None:
        """Runs in `init`, and may raise. `leaves` has each leaf's shape and `h`, by path."""

    @staticmethod
    def describe_leaf(h: Hyper) -> list[str] | None:
        """What `summary` says that the rule does to a leaf, such as `["trains", "decays"]`.

        By default that follows from `learning_rate`, `weight_decay` and `mask`.
        """
        return None

    # For rules that work on whole matrices, such as Muon and SOAP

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
