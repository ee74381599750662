"""Recognises Optax's states for the code that converts, edits or wraps them, such as `carry_over`.

For a conversion, a state is known by the names of its fields and not by its class. That needs no
import of Optax, and still works after a checkpoint has turned the named tuple into a dict.
"""

from collections.abc import Collection, Mapping

# The fields of each of Optax's named tuples, and our name for its kind. The fields after a bar are
# optional, since they may hold no array, and Flax NNX then leaves them out.
OPTAX_KINDS = {
    "count": "schedule",
    "trace": "trace",
    "count ema": "ema",
    "count mu nu": "adam",  # AdaBelief, AdaMax and centered RMSProp with bias correction too
    "count mu": "lion",
    "count mu ns_coeffs": "muon",
    "nu | count": "rms",
    "mu nu": "centered",
    "sum_of_squares": "adagrad",
    "e_g e_x": "adadelta",
    "count v v_row v_col": "factored",
    "count count_m2 m1 m2 nu": "ademamix",
    "count estim_lr numerator_weighted exp_avg exp_avg_sq grad_sum params0": "prodigy",
    "found_nan": "zero_nans",
    "scale best_value plateau_count cooldown_count count avg_value": "plateau",
    "b1 weight_sum step_count max_lr z | base_optimizer_state": "schedule_free",
    "inner_state": "masked",
    "inner_states": "partition",
    "count hyperparams | hyperparams_states inner_state": "inject",
    "mini_step gradient_step acc_grads | inner_opt_state skip_state": "multi_steps",
    "notfinite_count last_finite total_notfinite | inner_state": "if_finite",
    "steps_since_sync | fast_state": "lookahead",
}

# Those that depend on the weights, with the field that holds them or the loss there. None stands
# for a state that cannot follow an edit of the weights.
WITH_WEIGHTS = {
    "ScheduleFreeState": "z",
    "ProdigyState": "params0",
    "DoGState": "init_params",
    "DoWGState": "init_params",
    "ScaleByDistanceOverGradientsState": "init_params",
    "MechanicState": "x0",
    "ScaleByBacktrackingLinesearchState": "value",
    "ScaleByZoomLinesearchState": "value",
    "COCOBState": None,
    "MadgradState": None,
    "SAMState": None,
}


def kind_with(fields: Collection[str], kinds: Mapping[str, str] = OPTAX_KINDS) -> str | None:
    """The kind of state that has exactly these fields, or None if there is none."""
    for names, kind in kinds.items():
        required, _, optional = (set(words.split()) for words in names.partition("|"))
        if required <= set(fields) <= required | optional:
            return kind
    return None


def optax_kind(node: object) -> str | None:
    return kind_with(getattr(type(node), "_fields", ()))


def counts_for_schedule(node: object) -> bool:
    """Whether its count drives a schedule. In Optax's other states, `count` is the moments' age."""
    return optax_kind(node) in ("schedule", "inject", "multi_steps")
