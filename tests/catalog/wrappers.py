"""The catalogue's entries for wrappers and their options, beside those in `released.py`.

Saved pickles name `within`, so it must stay in this module.
"""

import dataclasses

import jax
import jax.numpy as jnp

import optx
from tests.catalog.released import ONLY_W


@dataclasses.dataclass(frozen=True)
class within:
    """A projection that, unlike a function, prints as its source."""

    radius: float

    def __call__(self, params):
        return jax.tree.map(lambda p: p / jnp.maximum(abs(p) / self.radius, 1), params)


PUBLIC = {
    "freeze": lambda x: optx.freeze(optx.by_path({"*b": True}, False)),
    "fused": lambda x: optx.fused(optx.skip_nonfinite(optx.chain(optx.adamw(x), optx.ema(0.9)))),
    "masked": lambda x: optx.masked(optx.trace(x), ONLY_W),
    "offload": lambda x: optx.offload(optx.chain(optx.adam(x), optx.lookahead(sync_period=2))),
    "project": lambda x: optx.chain(optx.sgd(x), optx.project(within(1.5))),
    "record_norms": lambda x: optx.record_norms(optx.chain(optx.sgd(x, 0.9), optx.ema(0.9))),
    "skip_spikes": lambda x: optx.skip_spikes(optx.sgd(x, 0.9), 60 * x, window=3),
}

VARIANTS = {
    "averages-bfloat16": lambda x: optx.chain(
        optx.sgd(0.1),
        optx.lookahead(sync_period=2, momentum=0.5, state_dtype="bfloat16"),
        optx.ema(optx.power_decay(x), every=2, state_dtype="bfloat16"),
    ),
    "bfloat16-sum": lambda x: optx.accumulate(optx.sgd(x, 0.9), 2, state_dtype="bfloat16"),
    "inject_hyperparams": lambda x: optx.inject_hyperparams(optx.adamw)(
        optx.linear_schedule(x, 0.0, 10), b1=x
    ),
    "lookahead-momentum": lambda x: optx.lookahead(
        optx.sgd(0.1), 2, 0.7, start_step=1, momentum=x, nesterov=True
    ),
    "noise-scale": lambda x: optx.accumulate(optx.sgd(x, 0.9), 2, noise_scale=True),
    "scheduled-window": lambda x: optx.accumulate(
        optx.sgd(x, 0.9), optx.linear_schedule(1.0, 3.0, 2)
    ),
}
