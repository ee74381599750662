"""The decay of an average whose length grows with the run."""

from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._arrays.dtypes import standard_promotion
from optx._config.arguments import Scalar, Within
from optx._schedules.base import BaseSchedule, Step, as_float, as_step

# No power-function profile is wider than 0.3003.
check_sigma_rel = Within("(0, 0.3]")


def power_exponent(sigma_rel: Scalar) -> Scalar:
    """The `gamma` for which weights that grow as `t**gamma` have the width `sigma_rel`.

    With `x = gamma + 2` and `s = sigma_rel**-2`, the width's equation is the cubic
    `x**3 + x**2 - s*x + s = 0`. This is its largest root, by Viete's formula. A Python number
    gives a result in float64.
    """
    xp = jnp if isinstance(sigma_rel, Array) else np
    s = sigma_rel**-2
    radius = xp.sqrt(3 * s + 1) / 3
    angle = xp.arccos(-(1 + 18 * s) / 27 / radius**3)
    return 2 * radius * xp.cos(angle / 3) - 1 / 3 - 2


class power_decay(BaseSchedule):
    """A `decay` for `ema` that makes the average's length grow with the run.

        decay = (1 - 1/t)^(gamma+1)       sigma_rel^2 = (gamma+1) / ((gamma+2)^2 * (gamma+3))

    Step `t` gets a weight that grows as `t^gamma`, and the initial parameters get none. See Karras
    et al. 2024, arXiv:2312.02696.

    Args:
        sigma_rel: The standard deviation of those weights, as a share of the run so far: 0.05 to
            0.15 is usual, and 0.289 gives the plain mean.

    Examples:
        >>> print(optx.power_decay(0.1)(jnp.array([0, 9, 99, 999])))
        [0.    0.433 0.923 0.992]
    """

    sigma_rel: Annotated[Scalar, check_sigma_rel]

    def _at(self, step: Step) -> Array:
        return jnp.where(step == 0, 0, jnp.exp(self._log_decay(step)))

    def _complement(self, count: Scalar) -> Array:
        """`1 - decay`, of which a decay in float32 keeps few digits late in a run."""
        with standard_promotion():
            step = as_step(count)
            return jnp.where(step == 0, 1, -jnp.expm1(self._log_decay(step)))

    def _log_decay(self, step: Step) -> Array:
        """Finite at step 0 too, where it is not used, so that derivatives stay finite."""
        log_ratio = -jnp.log1p(1 / as_float(step + (step == 0)))
        return as_float(power_exponent(self.sigma_rel) + 1) * log_ratio
