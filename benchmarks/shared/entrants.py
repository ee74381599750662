"""The optimizers that `benchmarks.race` compares, and the settings over which each is tuned."""

import pathlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

import optx

RESULTS = pathlib.Path(__file__).parents[1] / "race.json"
# The values that each setting may take, in order. Tuning moves one place at a time.
LADDERS = {
    "rate": (0.0025, 0.0035, 0.005, 0.007, 0.01, 0.014, 0.02, 0.028, 0.04, 0.056, 0.08),
    "decay": (0.0, 0.01, 0.03, 0.1, 0.2, 0.4, 0.8),
    "b1": (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98),
    "b2": (0.8, 0.9, 0.95, 0.99, 0.999),
    "warmup": (0.0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.45),  # a share of the run
    "cooldown": (0.2, 0.4, 0.6, 0.8, 1.0),  # a share of what follows the warm-up
    "adam_rate": (0.25, 0.5, 1.0, 2.0, 4.0),  # Muon's AdamW, as a multiple of `rate`
    "adam_b1": (0.5, 0.7, 0.8, 0.9, 0.95),
    "normalize_neurons": (False, True),
    "polar_express": (False, True),
    "cautious_decay": (False, True),
    "sync_period": (2, 5, 10, 20, 40),
    "slow_step_size": (0.35, 0.5, 0.65, 0.8, 1.0, 1.25),
    "slow_momentum": (0.1, 0.25, 0.5, 0.75),
    "ema_decay": (0.6, 0.8, 0.9, 0.95, 0.98),
}
HIDDEN_MATRICES = optx.by_path({"*_embedding": "adamw"}, default="auto")


def schedule(s, steps, multiple=1.0):
    """A straight rise, a plateau, and a straight fall that reaches zero as the run ends."""
    warmup = s["warmup"] * steps
    cooldown = s["cooldown"] * (steps - warmup)

    def rate(step):
        rise, fall = (step + 1) / (warmup + 1), (steps - step) / cooldown
        return multiple * s["rate"] * jnp.minimum(1, jnp.minimum(rise, fall))

    return rate


def matrices(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


def clipped(tx, library=optx):
    return library.chain(library.clip_by_global_norm(1.0), tx)


def adamw(s, steps, library=optx):
    rate = schedule(s, steps)
    return library.adamw(rate, s["b1"], s["b2"], weight_decay=s["decay"], mask=matrices)


def muon(s, steps):
    return optx.muon(
        schedule(s, steps),
        ns_coeffs="polar_express" if s.get("polar_express") else "standard",
        beta=s["b1"],
        weight_decay=s["decay"],
        adam_learning_rate=schedule(s, steps, s["adam_rate"]),
        adam_b1=s["adam_b1"],
        adam_b2=s["b2"],
        muon_weight_dimension_numbers=HIDDEN_MATRICES,
        consistent_rms=0.2,
        normalize_neurons=s.get("normalize_neurons", False),
        cautious_decay=s.get("cautious_decay", False),
    )


def soap(s, steps):
    return optx.soap(schedule(s, steps), s["b1"], s["b2"], weight_decay=s["decay"], mask=matrices)


def with_snoo(make):
    return lambda s, steps: optx.lookahead(
        make(s, steps),
        s["sync_period"],
        s["slow_step_size"],
        momentum=s["slow_momentum"],
        nesterov=True,
    )


def with_ema(make):
    return lambda s, steps: optx.chain(make(s, steps), optx.ema(s["ema_decay"], debias=True))


class Entrant(NamedTuple):
    make: Callable  # from the settings and the run's length to an optimizer
    runs: int  # the most that tuning may take
    start: dict  # first guesses, in the order in which they are tuned
    parent: str | None = None  # the entrant whose tuned settings supply the rest


BASELINE = "AdamW"
_SNOO = {"slow_momentum": 0.5, "slow_step_size": 0.8, "sync_period": 10}
ENTRANTS = {
    # To be fair, it gets as many runs as any entrant below has together with its parents.
    BASELINE: Entrant(
        adamw,
        30,
        {"rate": 0.01, "b1": 0.8, "warmup": 0.2, "decay": 0.1, "b2": 0.99, "cooldown": 0.6},
    ),
    "Muon": Entrant(
        muon,
        20,
        {"rate": 0.02, "b1": 0.9, "adam_rate": 1.0, "adam_b1": 0.9, "decay": 0.1, "b2": 0.99}
        | {"cooldown": 0.6, "warmup": 0.05},
    ),
    "Muon with options": Entrant(
        muon,
        4,
        {"normalize_neurons": True, "polar_express": False, "cautious_decay": False},
        "Muon",
    ),
    "SOAP": Entrant(
        soap,
        8,
        {"rate": 0.02, "b1": 0.8, "b2": 0.99, "warmup": 0.05, "cooldown": 0.6, "decay": 0.1},
    ),
    "Muon with options + EMA": Entrant(
        with_ema(muon), 3, {"ema_decay": 0.9, "cooldown": 0.2}, "Muon with options"
    ),
    "Muon with options + SNOO": Entrant(with_snoo(muon), 6, _SNOO, "Muon with options"),
    "AdamW + SNOO": Entrant(with_snoo(adamw), 4, _SNOO, BASELINE),
}
