"""The stored format, version 1.

A state is a dict from link name to one of these records. Checkpoints hold the field names, and
pickles this module's name too, so neither may change. `records.py` explains the declarations.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from optx._core.config.arguments import Tree
from optx._core.numerics.dtypes import cast
from optx._core.records import EvalWeights, Rank, Record, State, record
from optx._core.storage.slots import decode_tree

NOT_PINNED = -1.0


@jax.jit  # run eagerly, the 0 would be sent to the device, which a transfer guard forbids
def rate_in_force(rate: ArrayLike, pinned: Array) -> Array:
    return jnp.where(pinned < 0, cast(rate, pinned.dtype), pinned)


@record(slots="slots")
class RuleState(NamedTuple):
    steps: Array
    age: Array  # steps since the slots were last fresh
    learning_rate: Array | None  # the rate last used
    pinned_rate: Array | None
    slots: dict[str, Tree]
    scalars: dict[str, Array]

    def metrics(self) -> dict[str, Array]:
        if self.pinned_rate is None or self.learning_rate is None:
            return {"count": self.steps}
        rate = rate_in_force(self.learning_rate, self.pinned_rate)
        return {"count": self.steps, "learning_rate": rate}

    def __getattr__(self, name: str) -> Tree:
        """A slot by its name, as in Optax's `state.mu`. For 8-bit codes, the values they hold."""
        slots = self.slots if isinstance(self.slots, dict) else {}
        if name not in slots:
            raise AttributeError(
                f"RuleState has no {name!r}. Its fields are {self._fields}, and its slots "
                f"{tuple(slots)}. optx.metrics(state) has the count and the learning rate."
            )
        return decode_tree(name, slots)


@record()
class ClipState(NamedTuple):
    steps: Array
    grad_norm: Array

    def metrics(self) -> dict[str, Array]:
        return {"count": self.steps, "grad_norm": self.grad_norm}


@record(trees=("slow",), inner="inner")
class LookaheadState(NamedTuple):
    steps: Array
    phase: Array
    slow: Tree
    inner: State

    def metrics(self) -> dict[str, Array]:
        return {"count": self.steps}

    def eval_weights(self) -> EvalWeights:
        return EvalWeights(Rank.SLOW_WEIGHTS, {"slow": self.slow})


@record(trees=("slow", "velocity"), inner="inner")
class LookaheadMomentumState(NamedTuple):
    steps: Array
    phase: Array
    slow: Tree
    velocity: Tree
    inner: State

    def metrics(self) -> dict[str, Array]:
        return {"count": self.steps}

    def eval_weights(self) -> EvalWeights:
        return EvalWeights(Rank.SLOW_WEIGHTS, {"slow": self.slow})


@record(trees=("average",))
class EmaState(NamedTuple):
    steps: Array
    phase: Array
    mass: Array  # the average's share that is not the initial copy
    average: Tree

    def metrics(self) -> dict[str, Array]:
        return {"count": self.steps}

    def eval_weights(self) -> EvalWeights:
        return EvalWeights(Rank.AVERAGE, {"average": self.average})


def skip_metrics(guard: Record) -> dict[str, Array]:
    names = ("skipped", "total_skipped", "consecutive_skipped")
    return {name: getattr(guard, name) for name in names}


@record(inner="inner")
class GuardState(NamedTuple):
    skipped: Array
    total_skipped: Array
    consecutive_skipped: Array
    inner: State

    def metrics(self) -> dict[str, Array]:
        return skip_metrics(self)


@record(inner="inner")
class LossScaleState(NamedTuple):
    loss_scale: Array
    good_steps: Array  # since the scale last changed
    skipped: Array
    total_skipped: Array
    consecutive_skipped: Array
    inner: State

    def metrics(self) -> dict[str, Array]:
        return {"loss_scale": self.loss_scale} | skip_metrics(self)


@record(trees=("total",), inner="inner")
class AccumulateState(NamedTuple):
    phase: Array  # calls in the open window; at 0, `total` is spent
    total: Tree
    inner: State


@record(trees=("master",), inner="inner")
class MasterState(NamedTuple):
    master: Tree
    inner: State


@record(trees=("compensation",), inner="inner")
class KahanState(NamedTuple):
    compensation: Tree
    inner: State


@record(inner="inner")
class RoundingState(NamedTuple):
    draws: Array  # wraps round, so that the noise never stands still
    inner: State


@record()
class PlateauState(NamedTuple):
    scale: Array
    best: Array
    bad_windows: Array
    cooldown: Array
    phase: Array
    value_sum: Array

    def metrics(self) -> dict[str, Array]:
        return {"scale": self.scale}


@record(groups="groups")
class PartitionState(NamedTuple):
    groups: dict[str, State]


@record(inner="inner")
class MaskedState(NamedTuple):
    inner: State


@record(inner="inner")
class InjectState(NamedTuple):
    steps: Array
    hyperparams: dict[str, Array]  # the values last used, or assigned since
    hyperparams_states: dict[str, Tree]  # of the schedules that keep any
    own_rate: Array | None  # the `learning_rate` to go back to when it is unpinned
    pinned_rate: Array
    inner: State

    def metrics(self) -> dict[str, Array]:
        values = {name: jnp.asarray(x) for name, x in self.hyperparams.items()}
        scalars = {name: x for name, x in values.items() if x.ndim <= jnp.ndim(self.steps)}
        return {"count": self.steps} | scalars

    # Optax's names for the fields

    @property
    def count(self) -> Array:  # type: ignore[override]
        return self.steps

    @property
    def inner_state(self) -> State:
        return self.inner
