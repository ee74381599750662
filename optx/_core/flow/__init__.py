"""What passes from link to link, and how it enters from and returns to the user's trees."""

from optx._core.flow.boundary import (
    apply_updates,
    enter,
    params_after,
    trainable,
    updates_after,
)
from optx._core.flow.flow import REINITIALISE, Flow, add, params_needed

__all__ = [
    "REINITIALISE",
    "Flow",
    "add",
    "apply_updates",
    "enter",
    "params_after",
    "params_needed",
    "trainable",
    "updates_after",
]
