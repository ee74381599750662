"""What `minimize` returns, and how it tells its outcome in words."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from optx._config.arguments import Tree, is_traced
from optx._smooth.method import search_in
from optx._stored import stored

_CONVERGED = "the gradient vanishes"
_NOT_FINITE = "the loss is not finite"
_STALLED = "the search stalled, away from a smooth minimum or short of the tolerance"
_OUT_OF_STEPS = "it reached max_steps"


@stored
class Minimum(NamedTuple):
    params: Tree
    state: Tree
    value: Any  # with `has_aux`, the pair `(value, aux)`
    steps: Array
    evaluations: Array
    converged: Array

    def __repr__(self) -> str:
        shown = (f"{k}={'...' if k == 'state' else repr(x)}" for k, x in self._asdict().items())
        fields = f"Minimum({', '.join(shown)})"
        # Under `jit`, or after a `tree.map`, there may be no outcome to read.
        is_known = isinstance(self.converged, Array | np.ndarray | np.bool_)
        if (
            not is_known
            or self.converged.dtype != bool
            or any(map(is_traced, jax.tree.leaves(self)))
        ):
            return fields
        return f"{_outcome(self)}\n{fields}"


def _outcome(result: Minimum) -> str:
    """The result has no field for the reason, so this reads it from the others."""
    value = result.value[0] if isinstance(result.value, tuple) else result.value
    search, converged = search_in(result.state), np.asarray(result.converged)
    reasons = np.select(
        [converged, ~np.isfinite(value), np.asarray(search is not None and search.failed)],
        [_CONVERGED, _NOT_FINITE, _STALLED],
        _OUT_OF_STEPS + (", or a gradient that is not finite" if search is None else ""),
    )
    if not converged.ndim:
        verdict = "Converged" if converged else "Did not converge"
        return f"{verdict} after {result.steps} step{'s' * int(result.steps != 1)}: {reasons}."
    others = zip(*np.unique(reasons[~converged], return_counts=True))
    details = "".join(f" In {count}, {reason}." for reason, count in others)
    return f"Converged in {converged.sum()} of {converged.size} problems.{details}"
