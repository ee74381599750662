"""What to write in place of an Optax name that optx lacks."""

from optx._optax.hints import MANUAL

_METRIC = 'optx.metrics(state)["{}"], with the name of your link'
_INJECTED = 'state["inject_hyperparams"].hyperparams, or read them all with optx.metrics(state)'

# Code that names these usually reaches into Optax's state or classes.
_INSIDE = {
    "MultiSteps": "optx.accumulate(tx, k), with every= and mean= for its keywords",
    "MultiStepsState": 'state["accumulate"], whose phase is mini_step',
    "ScaleByScheduleState": _METRIC.format("adamw/count") + ", for the step",
    "InjectHyperparamsState": _INJECTED,
    "InjectStatefulHyperparamsState": _INJECTED,
    "MaskedNode": (
        "optax.MaskedNode, and keep optax.partition or optax.masked around a link that tests for "
        "it: optx's own put None in its place"
    ),
}

_REPLACEMENTS = {
    "apply_if_finite": "optx.skip_nonfinite(tx)",
    "skip_not_finite": "optx.accumulate(optx.skip_nonfinite(tx), k)",
    "skip_large_updates": "optx.skip_spikes(tx)",
    "amsgrad": "optax.amsgrad, or optx.adam(lr, amsgrad=True) for torch's form of it",
    "selective_transform": "optx.chain(optx.freeze(freeze_mask), tx)",
    "keep_params_nonnegative": "optx.project(lambda p: jax.tree.map(jax.nn.relu, p))",
    "inject_stateful_hyperparams": "optx.inject_hyperparams",
    "LookaheadParams": "plain parameters, and optx.eval_params(state, params) for the slow ones",
    "schedule_free_eval_params": "optx.eval_params(state, params)",
    "safe_int32_increment": "optx.safe_increment",
    "init_empty_state": "lambda params: optx.EmptyState()",
    "with_extra_args_support": "tx itself: in optx, every transformation takes extra keywords",
    "ArrayTree": "optx.Params",
}

_MODULES = {
    "contrib": (
        "muon, ademamix, prodigy, schedule_free_adamw and reduce_on_plateau are at the top level, "
        "as in optx.muon. For the rest, write optax.contrib."
    ),
    "schedules": "The schedules are at the top level, as in optx.linear_schedule.",
    "transforms": (
        "Transformations are at the top level, as in optx.partition. For those that optx lacks, "
        "write optax.transforms."
    ),
}

# These work beside optx as they are.
_IN_OPTAX = """
    losses projections tree tree_utils assignment perturbations second_order microbatching
    experimental
    convex_kl_divergence cosine_distance cosine_similarity ctc_loss ctc_loss_with_forward_probs
    generalized_kl_divergence hinge_loss huber_loss kl_divergence l2_loss log_cosh ntxent
    safe_softmax_cross_entropy sigmoid_binary_cross_entropy sigmoid_focal_loss smooth_labels
    softmax_cross_entropy softmax_cross_entropy_with_integer_labels squared_error
    adamaxw adan fromage noisy_sgd novograd optimistic_adam optimistic_adam_v2
    optimistic_gradient_descent polyak_sgd rprop sign_sgd signum sm3 yogi
    add_noise apply_every centralize conditionally_mask conditionally_transform flatten
    measure_with_ema monitor normalize_by_update_norm snapshot stateless stateless_with_tree_map
    scale_by_adadelta scale_by_adamax scale_by_adan scale_by_amsgrad scale_by_belief
    scale_by_backtracking_linesearch scale_by_distance_over_gradients scale_by_factored_rms
    scale_by_lbfgs scale_by_lion scale_by_novograd scale_by_optimistic_gradient
    scale_by_param_block_norm scale_by_param_block_rms scale_by_polyak scale_by_radam scale_by_rms
    scale_by_rprop scale_by_rss scale_by_sign scale_by_sm3 scale_by_stddev scale_by_trust_ratio
    scale_by_yogi scale_by_zoom_linesearch
    bias_correction matrix_inverse_pth_root microbatch multi_normal nnls periodic_update
    per_example_global_norm_clip per_example_layer_norm_clip power_iteration safe_norm
    safe_root_mean_squares scale_gradient tree_map_params update_infinity_moment update_moment
    update_moment_per_elem_norm value_and_grad_from_state
    ApplyEvery MaskOrFn ShouldSkipUpdateFunction TransformInitFn TransformUpdateFn
    TransformUpdateExtraArgsFn WrappedSchedule ZoomLinesearchInfo
"""
_IN_CONTRIB = """
    acprop adopt cocob dadapt_adamw differentially_private_aggregate dog dowg dpsgd galore madgrad
    mechanize momo momo_adam sam schedule_free schedule_free_sgd simplified_ademamix sophia
    split_real_and_imaginary hutchinson_estimator_diag_hessian normalize
    scale_by_acprop scale_by_ademamix scale_by_adopt scale_by_cocob scale_by_galore scale_by_madgrad
    scale_by_muon scale_by_simplified_ademamix GaLoreDimensionNumbers MuonDimensionNumbers
"""


def missing_name(name: str) -> AttributeError:
    return AttributeError(f"module 'optx' has no attribute {name!r}{_hint(name)}", name=name)


def _hint(name: str) -> str:
    if name in _INSIDE:
        return f". Write {_INSIDE[name]}. {MANUAL}"
    if name in _REPLACEMENTS:
        return f". Write {_REPLACEMENTS[name]}."
    if name in _MODULES:
        return f". {_MODULES[name]}"
    for module, names in (("optax", _IN_OPTAX), ("optax.contrib", _IN_CONTRIB)):
        if name in names.split():
            return f". Write {module}.{name}, which works beside optx."
    if name.endswith("State"):
        return (
            ". A state is a dict keyed by link name: read it with optx.metrics(state), annotate it "
            "as optx.OptState, shard it with optx.state_shardings, and convert one of Optax's with "
            f"optx.carry_over. {MANUAL}"
        )
    return ""
