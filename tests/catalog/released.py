"""The catalogue's entries for the first release. Saved states and pickles depend on them."""

import jax.numpy as jnp

import optx

ONLY_W = optx.by_path({"*b": False}, default=True)


class signum(optx.Rule):
    """A user's rule, held to the same contract."""

    learning_rate: float
    decay: float = 0.9
    state_dtype: str | None = None

    @staticmethod
    def slots(p, h):
        return {"mu": 0.0}

    @staticmethod
    def apply(g, p, slots, h):
        slots.mu = h.decay * slots.mu + (1 - h.decay) * g
        return -h.learning_rate * jnp.sign(slots.mu)


def _recipe(x):
    return optx.chain(
        optx.clip_by_global_norm(1.0), optx.adamw(x), optx.lookahead(sync_period=2), optx.ema(0.9)
    )


PUBLIC = {
    "accumulate": lambda x: optx.accumulate(optx.adamw(x), 2),
    "adafactor": lambda x: optx.adafactor(x, 2, momentum=0.5, weight_decay_rate=0.01),
    "adagrad": lambda x: optx.adagrad(x, initial_accumulator_value=x),
    "adam": lambda x: optx.adam(0.1, b1=x, nesterov=True),
    "adamw": lambda x: optx.adamw(x, mask=ONLY_W, amsgrad=True),
    "adaptive_grad_clip": lambda x: optx.adaptive_grad_clip(x),
    "add_decayed_weights": lambda x: optx.add_decayed_weights(x, ONLY_W),
    "chain": _recipe,
    "clip": lambda x: optx.clip(x),
    "clip_by_global_norm": lambda x: optx.clip_by_global_norm(x),
    "ema": lambda x: optx.ema(x, debias=True, start_step=1, every=2),
    "identity": lambda x: optx.identity(),
    "kahan": lambda x: optx.kahan(_recipe(x)),
    "lamb": lambda x: optx.lamb(x, weight_decay=0.1),
    "lars": lambda x: optx.lars(x, 0.1, trust_ratio_mask=ONLY_W),
    "lion": lambda x: optx.lion(x),
    "lookahead": lambda x: optx.lookahead(optx.adam(0.1), 2, x, reset_state=True),
    "loss_scale": lambda x: optx.loss_scale(optx.sgd(x, 0.9), 2.0, growth_interval=2),
    "master_weights": lambda x: optx.master_weights(_recipe(x)),
    "momentum": lambda x: optx.momentum(optx.linear_schedule(x, 0.0, 10)),
    "muon": lambda x: optx.muon(x),
    "partition": lambda x: optx.partition(
        {"fit": optx.adamw(x), "fixed": optx.set_to_zero()}, optx.by_path({"*b": "fixed"}, "fit")
    ),
    "radam": lambda x: optx.radam(x, b2=0.9),
    "reduce_on_plateau": lambda x: optx.reduce_on_plateau(x, patience=1),
    "rmsprop": lambda x: optx.rmsprop(x, centered=True, momentum=0.5),
    "scale": lambda x: optx.scale(x),
    "scale_by_adam": lambda x: optx.chain(optx.scale_by_adam(b2=x), optx.scale(-0.1)),
    "scale_by_learning_rate": lambda x: optx.scale_by_learning_rate(x),
    "schedule_free_adamw": lambda x: optx.schedule_free_adamw(x, 2, weight_decay=0.1),
    "set_to_zero": lambda x: optx.set_to_zero(),
    "sgd": lambda x: optx.sgd(x, 0.9, nesterov=True),
    "skip_nonfinite": lambda x: optx.skip_nonfinite(_recipe(x)),
    "soap": lambda x: optx.soap(x, precondition_frequency=2),
    "stochastic_rounding": lambda x: optx.stochastic_rounding(optx.adamw(x)),
    "trace": lambda x: optx.trace(x),
}

# Each pair of wrappers that is allowed appears here in both orders.
VARIANTS = {
    "guard-accumulate-master": lambda x: optx.skip_nonfinite(
        optx.accumulate(optx.master_weights(optx.sgd(x, 0.9)), 2)
    ),
    "kahan-accumulate-scale": lambda x: optx.kahan(
        optx.accumulate(optx.loss_scale(optx.lookahead(optx.sgd(x), 2), 2.0), 2)
    ),
    "scale-rounding-accumulate": lambda x: optx.loss_scale(
        optx.stochastic_rounding(optx.accumulate(optx.sgd(x), 2)), 2.0
    ),
    "master-accumulate-guard": lambda x: optx.master_weights(
        optx.accumulate(optx.skip_nonfinite(optx.sgd(x)), 2)
    ),
    "bfloat16-state": lambda x: optx.adamw(x, state_dtype="bfloat16"),
    "int8-state": lambda x: optx.adamw(x, state_dtype="int8"),
    "user-rule": lambda x: signum(x),
}
