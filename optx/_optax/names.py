"""Optax's names: the types and the helper that optx has too, and what to write for the rest.

The tables at the end become the errors for a name, an attribute or a keyword that only Optax has.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from optx._config import arguments
from optx._config.arguments import Scalar, Tree
from optx._stored import PickledByName

Params: TypeAlias = arguments.Tree
"""A tree of parameters. Any class can be a pytree, so no narrower type would be true."""

Updates: TypeAlias = arguments.Tree
"""Gradients or updates: a tree like the parameters."""

OptState: TypeAlias = arguments.Tree
"""What a transformation's `init` returns."""

Schedule: TypeAlias = arguments.Schedule
"""A function from the step, counted from 0, to a number."""

ScalarOrSchedule: TypeAlias = arguments.Scheduled
"""A number, or a function from the step to a number."""


class _NoFields(NamedTuple):
    pass


class EmptyState(_NoFields, metaclass=PickledByName):
    """The state for an `(init, update)` pair of your own that remembers nothing.

    Examples:
        >>> negate = optx.GradientTransformation(
        ...     lambda params: optx.EmptyState(),
        ...     lambda grads, state, params=None: (jax.tree.map(jnp.negative, grads), state),
        ... )
        >>> negate.init(jnp.zeros(2))
        EmptyState()
    """

    __slots__ = ()


def incremental_update(new_tensors: Tree, old_tensors: Tree, step_size: "Scalar") -> Tree:
    """Moves each old leaf the share `step_size` of the way to the new, as for a target network.

    It computes in float32 or wider, and rounds once to the dtype that holds both leaves. So keep
    `old_tensors` in float32: in bfloat16, a `step_size` below 0.004 may not move them at all. For
    an average of the parameters, `ema` sees to that. Leaves that are not numbers, such as `None`,
    come from `new_tensors`.

    Examples:
        >>> print(optx.incremental_update(jnp.array([4.0, 8.0]), jnp.zeros(2), 0.25))
        [1. 2.]
    """

    def move(new: object, old: ArrayLike) -> object:
        if not isinstance(new, Array | np.ndarray | np.generic | int | float | complex):
            return new
        dtype = jnp.result_type(new, old, float)
        wide = dtype if dtype.itemsize >= 4 else jnp.float32
        new, old = jnp.asarray(new, wide), jnp.asarray(old, wide)
        moved = step_size * new + (1 - step_size) * old
        # A constant infinity, as in an attention mask, would be NaN at a step_size of 0 or 1.
        return jnp.where(jnp.isinf(new) & (new == old), new, moved).astype(dtype)

    with jax.numpy_dtype_promotion("standard"):
        return jax.tree.map(move, new_tensors, old_tensors, is_leaf=lambda node: node is None)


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
    """Raises an error that says what to write, if only Optax's objects have this attribute."""
    if name in _ATTRIBUTES:
        raise AttributeError(
            f"{owner} has no attribute {name!r}, which is Optax's. "
            f"Write {_ATTRIBUTES[name]}. {MANUAL}"
        )


def check_keywords(owner: str, names: Iterable[str]) -> None:
    """Raises an error that says what to write, if only Optax's function takes one of `names`."""
    for name in names:
        if hint := _KEYWORDS.get(owner, {}).get(name):
            raise TypeError(
                f"{owner} got an unexpected keyword argument {name!r}, which is Optax's. "
                f"Write {hint}. {MANUAL}"
            )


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
    """The error for `optx.<name>`, with what to write instead if Optax has that name."""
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
