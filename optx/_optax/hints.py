"""What to write in place of the parts of Optax's classes that optx's lack."""

from collections.abc import Iterable

MANUAL = 'See "Code that reaches inside" on the manual\'s page "Moving from Optax or torch".'

_ATTRIBUTES = {
    "has_updated": "state['accumulate'].phase == 0, which holds after a call that closed a window",
    "gradient_transformation": "the transformation itself, with no call",
    "inner_opt": ".inner",
    "_replace": "optx.GradientTransformation(tx.init, new_update)",
}

_KEYWORDS = {
    "accumulate": {
        "opt": "inner=",
        "every_k_schedule": "every=",
        "use_grad_mean": "mean=",
        "should_skip_update_fn": "skip_nonfinite(accumulate(...)), or skip_spikes in the same way",
        "accumulator_dtype": 'state_dtype="bfloat16", or nothing for a float32 sum',
    },
    "lookahead": {"fast_optimizer": "inner="},
}


def check_attribute(owner: str, name: str) -> None:
    if name in _ATTRIBUTES:
        raise AttributeError(
            f"{owner} has no attribute {name!r}, which is Optax's. "
            f"Write {_ATTRIBUTES[name]}. {MANUAL}"
        )


def check_keywords(owner: str, names: Iterable[str]) -> None:
    for name in names:
        if hint := _KEYWORDS.get(owner, {}).get(name):
            raise TypeError(
                f"{owner} got an unexpected keyword argument {name!r}, which is Optax's. "
                f"Write {hint}. {MANUAL}"
            )


def for_params(params: object) -> str:
    """What to add to the error for gradients that do not match `params`."""
    if type(params).__name__ != "LookaheadParams":
        return ""
    return " Optax's lookahead needs optax.chain. optx.lookahead takes plain parameters."
