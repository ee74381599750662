"""Which way a number, a schedule or another library's link turns the updates, before any step.

Code of the user's can only be tried on an example. It may not run outside a real step, since it
needs an axis of `pmap` or the real parameters. Its sign is then unknown, and any error that matters
is raised by the step itself.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx._config.arguments import Tree, is_traced

_TRIED_STEPS = (1, 100, 10_000)  # a schedule may be 0 for a while


def sign_of(factors: Tree) -> int:
    """1 if each of some factors has a positive entry, -1 if all are negative, and else 0.

    A schedule has the sign of its first value that is not 0. That of a traced value is unknown.
    """
    signs = set(map(_sign, jax.tree.leaves(factors, callable)))
    return 1 if signs <= {1} else -1 if signs == {-1} else 0


def _sign(factor: Any) -> int:
    if callable(factor):
        signs = (sign_of_trial(lambda n=n: factor(jnp.int32(n))) for n in _TRIED_STEPS)  # type: ignore[misc]
        return next(filter(None, signs), 0)
    if is_traced(factor):
        return 0
    greatest = np.max(np.asarray(factor))
    return int(greatest > 0) - int(greatest < 0)


def sign_of_trial(trial: Callable[[], Any]) -> int:
    """The sign of the array that `trial` returns, or 0 if it cannot be had."""
    with contextlib.suppress(Exception), jax.ensure_compile_time_eval():
        return _sign(jnp.asarray(trial()))
    return 0
