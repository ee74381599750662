"""The optimizers that are timed, written once in optx and once in Optax.

The "recipe" is a clip, AdamW, lookahead and an EMA. Steps are jitted, and donate their buffers in
order.
"""

import time

import jax
import jax.numpy as jnp
import optax

import optx

SYNC_PERIOD, EMA_DECAY = 5, 0.999


def schedule(library):
    return library.warmup_cosine_decay_schedule(0.0, 3e-4, 100, 10_000)


def adamw(library, **keywords):
    return library.adamw(schedule(library), weight_decay=0.1, **keywords)


def clipped(library, **keywords):
    return library.chain(library.clip_by_global_norm(1.0), adamw(library, **keywords))


def recipe(guarded):
    tx = optx.chain(clipped(optx), optx.lookahead(sync_period=SYNC_PERIOD), optx.ema(EMA_DECAY))
    return optx.skip_nonfinite(tx) if guarded else tx


class Jax:
    """Runs `tx` through `update` and `apply_updates`, or through `step`."""

    def __init__(self, tx, params, through="update", jit=True, gradient=None, donate=True):
        self.tx, self.through = tx, through
        self.carry = self.start(jax.tree.map(jnp.copy, params))
        self.gradient = gradient or (lambda params, grads: grads)
        donated = (1,) if donate else ()
        self.function = jax.jit(self._advance, donate_argnums=donated) if jit else self._advance
        self.scratch = self.first_call = None

    def start(self, params):
        return params, self.tx.init(params)

    def _advance(self, data, carry):
        return self.advance(self.gradient(self.fast_weights(carry), data), *carry)

    def advance(self, grads, params, state):
        if self.through == "step":
            return self.tx.step(grads, params, state)
        updates, state = self.tx.update(grads, state, params)
        library = optx if isinstance(self.tx, optx.GradientTransformation) else optax
        return library.apply_updates(params, updates), state

    def fast_weights(self, carry):
        return carry[0]

    def load(self, data):
        self.data = data

    def compile(self):
        jax.clear_caches()
        began = time.perf_counter()
        self.function = self.function.lower(self.data, self.carry).compile()
        self.first_call = time.perf_counter() - began
        self.scratch = self.function.memory_analysis().temp_size_in_bytes

    def step(self):
        self.carry = self.function(self.data, self.carry)
        return self.carry

    def weights(self):
        params, state = self.carry
        has_average = isinstance(state, dict) and "ema/count" in optx.metrics(state)
        return params, optx.eval_params(state, params) if has_average else params


class OptaxRecipe(Jax):
    """Optax's lookahead cannot sit inside its guard, and its average is kept by hand."""

    def __init__(self, guarded, params, **keywords):
        fast = optax.apply_if_finite(clipped(optax), 100) if guarded else clipped(optax)
        super().__init__(optax.lookahead(fast, SYNC_PERIOD, 0.5), params, **keywords)

    def start(self, params):
        pair = optax.LookaheadParams(params, jax.tree.map(jnp.copy, params))
        return pair, self.tx.init(pair), jax.tree.map(jnp.copy, params)

    def advance(self, grads, pair, state, average):
        pair, state = super().advance(grads, pair, state)
        return pair, state, optax.incremental_update(pair.fast, average, 1 - EMA_DECAY)

    def fast_weights(self, carry):
        return carry[0].fast

    def weights(self):
        return self.carry[0].fast, self.carry[2]
