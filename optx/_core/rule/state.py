"""A rule's record."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from optx._arrays.dtypes import cast
from optx._arrays.slots import decode_tree
from optx._config.arguments import Tree
from optx._core.records import record

NOT_PINNED = -1.0


@jax.jit  # run eagerly, the 0 would be sent to the device, which a transfer guard forbids
def rate_in_force(rate: ArrayLike, pinned: Array) -> Array:
    return jnp.where(pinned < 0, cast(rate, pinned.dtype), pinned)


@jax.jit
def is_zeroed(*scalars: Array) -> Array:
    """Whether a record was reset with `zeros_like`, judging by scalars that are never all 0."""
    return functools.reduce(jnp.logical_and, (x == 0 for x in scalars))


@jax.jit
def _pin_unless_zeroed(pinned: Array, *others: Array) -> Array:
    return jnp.where(is_zeroed(pinned, *others), NOT_PINNED, pinned)


@record(slots="slots")
class RuleState(NamedTuple):
    steps: Array
    age: Array  # steps since the slots were last fresh
    learning_rate: Array | None  # the rate last used
    pinned_rate: Array | None
    slots: dict[str, Tree]
    scalars: dict[str, Array]

    def is_new(self) -> Array:
        return is_zeroed(self.age)

    def revived(self) -> "RuleState":
        """This record, in which a reset with `zeros_like` does not pass for a pin at 0."""
        if self.pinned_rate is None:
            return self
        pin = _pin_unless_zeroed(self.pinned_rate, self.steps, self.age, self.learning_rate)
        return self._replace(pinned_rate=pin)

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
