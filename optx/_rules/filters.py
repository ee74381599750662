"""Links that scale, limit or clean each leaf's update, and keep no moments."""

from typing import Annotated

import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import rms, safe_divide
from optx._arrays.norm import branchless_norm
from optx._arrays.slots import Slots
from optx._config.arguments import Bound, Schedule, check_schedule
from optx._core.order import Trait
from optx._core.rule.hooks import InitialSlots
from optx._core.rule.hyper import Hyper
from optx._optax.manners import Memoryless
from optx._parts.frozen import trained_size
from optx._rules.base import Rule


class scale_by_schedule(Rule):
    """Multiplies the updates by `step_size_fn(step)`, which is negative for descent.

    For a rate that `metrics` reports and `set_learning_rate` sets, use `scale_by_learning_rate`.

    Examples:
        >>> tx, grads = optx.scale_by_schedule(lambda step: -1 / (step + 2)), jnp.ones(2)
        >>> print(tx.update(grads, tx.init(grads))[0])
        [-0.5 -0.5]
    """

    step_size_fn: Annotated[Schedule, check_schedule]

    only_rescales = True

    def _own_traits(self) -> Trait:
        return Trait.SELECTS | Trait.DESCENDS

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        return h.step_size_fn * g


class clip_by_block_rms(Memoryless, Rule):
    """Scales each leaf down until its root mean square is at most `threshold`.

    Examples:
        >>> tx, grads = optx.clip_by_block_rms(1.0), jnp.array([1.0, 7.0])
        >>> print(tx.update(grads, tx.init(grads))[0])
        [0.2 1.4]
    """

    threshold: Bound

    only_rescales = True
    has_temporaries = True

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        norm = branchless_norm(g)  # of gradients whose squares overflow, too
        size = norm._replace(scaled=rms(norm.scaled, trained_size(g, h))).value
        within = size <= h.threshold
        return g * safe_divide(jnp.where(within, 1, h.threshold), jnp.where(within, 1, size), 1)


class zero_nans(Rule):
    """Replaces each NaN with zero. The slot `found_nan` says which leaves had one in this step.

    An infinity passes, and the step goes ahead on the other elements. `skip_nonfinite` is safer: it
    drops the whole step.

    Examples:
        >>> tx, grads = optx.zero_nans(), jnp.array([1.0, jnp.nan])
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> print(updates, state["zero_nans"].slots["found_nan"])
        [1. 0.] True
    """

    only_rescales = True

    @staticmethod
    def slots(p: Array, h: Hyper) -> InitialSlots:
        return {"found_nan": jnp.any(jnp.isnan(p) & False)}  # typed as `apply` will leave it

    @staticmethod
    def apply(g: Array, p: Array, slots: Slots, h: Hyper) -> Array:
        slots.found_nan = jnp.any(jnp.isnan(g))
        return jnp.where(jnp.isnan(g), 0, g)
