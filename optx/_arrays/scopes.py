"""The names that optx gives to parts of a traced step.

Every name is a `jax.named_scope` spelled `optx.<name>`, so a profiler shows it. A link runs under
its own name, such as `optx.adamw`. The upper-case names in `Mark` label pieces of work that
`optx._compile` has to recognise when it rewrites a step.
"""

import enum
from contextlib import AbstractContextManager

import jax


class Mark(enum.StrEnum):
    # Each of these three labels one operation, which a rewrite may do in another way.
    COND = "COND"  # a choice that a back end makes by a branch or by a select
    NORM = "NORM"  # the joint norm of some arrays
    WAIT = "WAIT"  # an ordering that only saves memory, and gives its last operand back

    PEAK = "PEAK"  # the search for the largest magnitude in each 8-bit block
    MONOTONE = "MONOTONE"  # work that keeps the order of the values that it is given
    SCALE_LOSS = "SCALE_LOSS"  # a call of `optx.scale_loss`
    TAKE_ROWS = "TAKE_ROWS"  # a call of `optx.take_rows`


def scope(name: str) -> AbstractContextManager[object]:
    """Labels the operations that are traced inside it with a link's name or a `Mark`."""
    return jax.named_scope(f"optx.{name}")
