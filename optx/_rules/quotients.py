"""Division by a size that `eps` keeps from zero, unless `eps` is zero too."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from optx._arrays.arithmetic import safe_divide

_SMALLEST = float(np.finfo(np.float32).tiny)


def is_floor(eps: ArrayLike) -> bool:
    """Whether `eps` is known, while tracing, to be above zero in float32."""
    return isinstance(eps, int | float) and eps >= _SMALLEST


def divide_with_eps(x: Array | float, size: Array, eps: ArrayLike) -> Array:
    """`x / size`, where `size` includes `eps`. An element with no size takes no step.

    A NaN there would stay in the state of every later link, even under a guard.
    """
    return x / size if is_floor(eps) else safe_divide(x, size, 0)
