"""The base class of every rule."""

from optx._matrix.rule import MatrixRule
from optx._optax.manners import MappableSlots


class Rule(MatrixRule, MappableSlots):
    """The base class for an optimizer of your own: its arguments, slots and arithmetic.

    Annotated class attributes become the arguments. optx supplies the rest: trees, skipped leaves,
    wide arithmetic, sharding, checks, `step`, printing, hashing and pickling. The methods get the
    arguments as `h`, with `h.t` counting steps from 1. An argument that is callable is taken for a
    schedule, and replaced by its value.

    Three names have a meaning of their own. `learning_rate` can be read and set in the state.
    `state_dtype` chooses how moments are stored. `mask`, or any name that ends in `_mask`,
    arrives in `h` as this leaf's `True` or `False`. `mask` and `weight_decay_mask` may also be
    arrays of booleans that broadcast to the leaf, so read them with `jnp.where`.

    Examples:
        >>> class signum(optx.Rule):
        ...     learning_rate: float
        ...     decay: float = 0.9
        ...
        ...     @staticmethod
        ...     def slots(p, h):
        ...         return {"mu": 0.0}
        ...
        ...     @staticmethod
        ...     def apply(g, p, slots, h):
        ...         slots.mu = h.decay * slots.mu + (1 - h.decay) * g
        ...         return -h.learning_rate * jnp.sign(slots.mu)
        >>> tx, params = signum(0.25), jnp.zeros(2)
        >>> tx.step(jnp.array([3.0, -0.1]), params, tx.init(params))[0]
        Array([-0.25,  0.25], dtype=float32)
    """
