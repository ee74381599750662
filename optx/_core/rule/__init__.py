"""Rules: arithmetic on one array, lifted to a whole transformation."""

from optx._core.rule.hooks import InitialSlots
from optx._core.rule.hyper import Hyper
from optx._core.rule.kernels import param_norm, trained_size
from optx._core.rule.lift import Rule
from optx._core.storage.slots import Slots

__all__ = ["Hyper", "InitialSlots", "Rule", "Slots", "param_norm", "trained_size"]
