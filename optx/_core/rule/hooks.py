"""All that a rule can define. The built-in rules use nothing else."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

from jax import Array

from optx._arrays.slots import Slots
from optx._core.rule.hyper import Hyper

# For each slot: a number or an array, or either with a dtype.
InitialSlots: TypeAlias = Mapping[str, object]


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

    _other_rates: ClassVar[tuple[str, ...]] = ()  # the arguments that a pinned rate scales too
    _needs_whole_leaves: ClassVar[bool | None] = None  # by default, as its other hooks suggest
    _weights_slot: ClassVar[str | None] = None  # the one that starts as a copy of the weights
    _is_linear: ClassVar[bool] = False  # whether its step is in proportion to the gradients
    # Whether `apply` reads `g` again after a moment. An infinite one then shows in the update,
    # since a `g` that was clamped everywhere else would be written out.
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
