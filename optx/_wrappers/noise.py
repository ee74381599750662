"""The simple gradient noise scale, from the micro-batches of each step.

See McCandlish et al. 2018, arXiv:1812.06162, appendix A. Let `G` be the true gradient, and `S` the
variance of the gradient of one unit of weight, summed over the parameters. For `n` micro-batches of
weights `w` that add up to `W`, and their mean gradient `m`:

    E[sum(w*|g|^2)] = W*|G|^2 + n*S        E[|m|^2] = |G|^2 + S/W

Each step solves these for `S` and `|G|^2`. Both answers are unbiased and noisy, so the scale
`S/|G|^2` is a ratio of their running means.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from optx._arrays.sharding import cast_like
from optx._stored import stored

_DECAY = 0.99  # of the running means, for each step


@stored
class Noise(NamedTuple):
    # Over the calls of the open window that had data.
    calls: Array
    weight: Array
    squares: Array
    # The running means. Their ratio needs no correction for the start at zero.
    variance: Array
    signal: Array

    @classmethod
    def zeros(cls, dtype: DTypeLike) -> "Noise":
        return cls(*(jnp.zeros((), dtype) for _ in cls._fields))

    @jax.jit  # so that reading it sends no constant to the device
    def scale(self) -> Array:
        """NaN before the first estimate, and infinite while no gradient stands out of the noise."""
        is_known = (self.variance != 0) | (self.signal != 0)
        ratio = jnp.maximum(self.variance, 0) / jnp.where(self.signal > 0, self.signal, 1)
        return jnp.where(self.signal > 0, ratio, jnp.where(is_known, jnp.inf, jnp.nan))

    def with_call(self, opens: Array, weight: Array, norm: Array) -> "Noise":
        square = weight * lax.stop_gradient(norm) ** 2
        # A call that is not finite is left out, and then so is its window, whose weight differs.
        counts = (weight > 0) & jnp.isfinite(square)
        own = {"calls": jnp.ones_like(weight), "weight": weight, "squares": square}
        sums = {
            name: cast_like(jnp.where(opens, 0, old) + jnp.where(counts, own[name], 0), old)
            for name, old in zip(own, self)
        }
        return self._replace(**sums)

    def with_step(self, is_taken: Array, weight: Array, norm_of_mean: Array) -> "Noise":
        """`weight` is the window's own, which is more than ours if we have missed a call."""
        square = lax.stop_gradient(norm_of_mean) ** 2
        variance = (self.squares - self.weight * square) / jnp.maximum(self.calls - 1, 1)
        signal = square - variance / jnp.where(self.weight > 0, self.weight, 1)
        counts = is_taken & (self.calls > 1) & (self.weight == weight) & jnp.isfinite(signal)

        def blend(mean: Array, x: Array) -> Array:
            return cast_like(jnp.where(counts, _DECAY * mean + (1 - _DECAY) * x, mean), mean)

        return self._replace(
            variance=blend(self.variance, variance), signal=blend(self.signal, signal)
        )
