"""The record that every rule has, and how to tell from one which rule made it."""

import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from optx._arrays.dtypes import cast
from optx._arrays.sharding import cast_like
from optx._arrays.slots import decode_tree
from optx._config.arguments import Tree
from optx._core.records import is_zeroed, record
from optx._trees.leaves import Path

NOT_PINNED = -1.0  # the `pinned_rate` of a rule that follows its own `learning_rate`

# Every subclass of `Rule`, by its module and name. A notebook may define one many times, and then
# the last definition counts.
RULES: "weakref.WeakValueDictionary[tuple[str, str], Any]" = weakref.WeakValueDictionary()


def rules_for(state: "RuleState") -> list[Any]:
    """The rules that could have made `state`. It names none, but its scalars narrow it down."""
    return [rule for rule in RULES.values() if rule._scalars.keys() == state.scalars.keys()]


def _weights_path(state: "RuleState") -> Path | None:
    rules = rules_for(state) if state.scalars else []
    return next((("slots", x._weights_slot) for x in rules if x._weights_slot in state.slots), None)


@jax.jit  # run eagerly, the 0 would be sent to the device, which a transfer guard forbids
def rate_in_force(rate: ArrayLike, pinned: Array) -> Array:
    return jnp.where(pinned < 0, cast(rate, pinned.dtype), pinned)


@jax.jit
def _pin_unless_zeroed(pinned: Array, *others: Array) -> Array:
    return jnp.where(is_zeroed(pinned, *others), NOT_PINNED, pinned)


@record(slots="slots", copy=_weights_path)
class RuleState(NamedTuple):
    steps: Array
    age: Array  # steps since the slots were last fresh
    learning_rate: Array | None  # the rate last used
    pinned_rate: Array | None  # from `set_learning_rate`, or negative
    slots: dict[str, Tree]
    scalars: dict[str, Array]

    def is_new(self) -> Array:
        return is_zeroed(self.age)

    def reset_to(self, fresh: "RuleState") -> "RuleState":
        """This record with the moments of a `fresh` one. Its schedules and its pin go on."""
        slots = {
            name: {i: fresh.slots[name].get(i, x) for i, x in column.items()}
            for name, column in self.slots.items()
        }
        reset = self._replace(age=fresh.age, slots=slots, scalars=fresh.scalars)
        return jax.tree.map(cast_like, reset, self)

    def repaired_after_zeroing(self) -> "RuleState":
        """After a reset with `zeros_like`, the rate is not pinned, although the pin reads 0."""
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
