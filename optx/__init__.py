"""Fast, composable optimizers for JAX that are right in low precision."""

import typing as _typing

from optx import plot
from optx._arrays.arithmetic import safe_sqrt
from optx._arrays.counters import safe_increment
from optx._arrays.slots import Slots
from optx._carry_over.carry_over import carry_over
from optx._core.apply import apply_updates
from optx._core.chain import chain, fused, named_chain
from optx._core.rows import Rows
from optx._core.rule.hooks import Hyper
from optx._core.rule.rule import Rule
from optx._core.transformation import (
    GradientTransformation,
    GradientTransformationExtraArgs,
)
from optx._inspect.abstract import state_shardings
from optx._inspect.access import (
    get_learning_rate,
    metrics,
    scale_loss,
    set_learning_rate,
)
from optx._inspect.edits import set_params, set_step
from optx._inspect.evaluation import eval_params
from optx._inspect.post_hoc import post_hoc_ema
from optx._inspect.summary import summary
from optx._optax.names import (
    EmptyState,
    OptState,
    Params,
    ScalarOrSchedule,
    Schedule,
    Updates,
    incremental_update,
)
from optx._rules.adafactor import adafactor
from optx._rules.adam import adam, adamw, scale_by_adam
from optx._rules.adam_variants import adabelief, adamax, ademamix, nadam, nadamw, radam
from optx._rules.basic import (
    add_decayed_weights,
    identity,
    scale,
    scale_by_learning_rate,
    scale_by_schedule,
    set_to_zero,
    zero_nans,
)
from optx._rules.clipping import (
    adaptive_grad_clip,
    clip,
    clip_by_block_rms,
    clip_by_global_norm,
    global_norm,
)
from optx._rules.layerwise import lamb, lars
from optx._rules.muon import muon
from optx._rules.rmsprop import adadelta, adagrad, rmsprop
from optx._rules.routes import MatrixAxes
from optx._rules.self_tuning import prodigy, schedule_free_adamw
from optx._rules.sgd import lion, momentum, sgd, trace
from optx._rules.soap import soap
from optx._schedules import (
    constant_schedule,
    cosine_decay_schedule,
    cosine_onecycle_schedule,
    exponential_decay,
    join_schedules,
    linear_onecycle_schedule,
    linear_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    polynomial_schedule,
    power_decay,
    sgdr_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
    warmup_stable_decay_schedule,
)
from optx._smooth.lbfgs import lbfgs
from optx._smooth.minimize import minimize
from optx._smooth.ssbroyden import ssbroyden
from optx._stored import publish as _publish
from optx._training import make_step, scan_layers, take_rows
from optx._trees.by_path import by_path
from optx._wrappers.accumulate import accumulate
from optx._wrappers.ema import ema
from optx._wrappers.groups import freeze, masked, multi_transform, partition
from optx._wrappers.guards import loss_scale, skip_nonfinite
from optx._wrappers.inject import inject_hyperparams
from optx._wrappers.lookahead import lookahead
from optx._wrappers.norms import record_norms
from optx._wrappers.offload import offload
from optx._wrappers.plateau import reduce_on_plateau
from optx._wrappers.precision import kahan, master_weights, stochastic_rounding
from optx._wrappers.project import project
from optx._wrappers.spikes import skip_spikes

__version__ = "0.3.0"

__all__ = [
    "EmptyState",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "Hyper",
    "MatrixAxes",
    "OptState",
    "Params",
    "Rows",
    "Rule",
    "ScalarOrSchedule",
    "Schedule",
    "Slots",
    "Updates",
    "accumulate",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "ademamix",
    "apply_updates",
    "by_path",
    "carry_over",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "ema",
    "eval_params",
    "exponential_decay",
    "freeze",
    "fused",
    "get_learning_rate",
    "global_norm",
    "identity",
    "incremental_update",
    "inject_hyperparams",
    "join_schedules",
    "kahan",
    "lamb",
    "lars",
    "lbfgs",
    "linear_onecycle_schedule",
    "linear_schedule",
    "lion",
    "lookahead",
    "loss_scale",
    "make_step",
    "masked",
    "master_weights",
    "metrics",
    "minimize",
    "momentum",
    "multi_transform",
    "muon",
    "nadam",
    "nadamw",
    "named_chain",
    "offload",
    "partition",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "plot",
    "polynomial_schedule",
    "post_hoc_ema",
    "power_decay",
    "prodigy",
    "project",
    "radam",
    "record_norms",
    "reduce_on_plateau",
    "rmsprop",
    "safe_increment",
    "safe_sqrt",
    "scale",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_schedule",
    "scale_loss",
    "scan_layers",
    "schedule_free_adamw",
    "set_learning_rate",
    "set_params",
    "set_step",
    "set_to_zero",
    "sgd",
    "sgdr_schedule",
    "skip_nonfinite",
    "skip_spikes",
    "soap",
    "ssbroyden",
    "state_shardings",
    "stochastic_rounding",
    "summary",
    "take_rows",
    "trace",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_stable_decay_schedule",
    "zero_nans",
]

_publish({name: globals()[name] for name in __all__})

if not _typing.TYPE_CHECKING:  # a type checker would take it to mean that every name exists

    def __getattr__(name):
        hint = "For all of Optax's names, write: from optx import compat as optax"
        raise AttributeError(f"module 'optx' has no attribute {name!r}. {hint}", name=name)
