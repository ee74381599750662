"""Runs an entry of the catalogue on a test's own gradients, and records the parameters' path.

All tests share one compiled step for each transformation.
"""

import jax
import numpy as np

import optx
from tests.helpers import compiled_step


def guarded(tx, tags):
    """`tx` under a guard. `loss_scale` is one already, and refuses a second."""
    return tx if tags.loss_scale else optx.skip_nonfinite(tx)


def steps(tx, grads, params, state=None):
    """The parameters before the first of `grads` and after each, in float64, and the last carry."""
    carry, path = (params, tx.init(params) if state is None else state), [params]
    for g in grads:
        carry = compiled_step(tx, g, *carry)
        path.append(carry[0])
    return jax.tree.map(lambda *xs: np.stack(xs).astype(np.float64), *path), carry


def largest_move(path):
    return np.abs(np.diff(path, axis=0)).max()
