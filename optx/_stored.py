"""The names by which pickles find optx's classes and functions, wherever those are defined.

A pickle names what is public as `optx.adamw`, and the rest as `optx._stored.RuleState`. So a name
that has been marked `stored` must never change, although its definition may move.
"""

import sys
import types
from typing import Any, TypeVar

T = TypeVar("T", bound=type)

_BY_NAME: dict[str, Any] = {}
# Pickles from version 0.1 name the module of each definition, and these are all that they name.
_OLD_MODULES = """
    _compat _compat.composition _compat.helpers _compat.types
    _core.adapter _core.chain _core.flow _core.flow.boundary _core.norm _core.numerics
    _core.numerics.arithmetic _core.pair _core.rule _core.rule.hyper _core.rule.lift _core.state
    _core.storage _core.storage.slots _core.transformation _core.tree _core.tree.by_path
    _core.tree.rows
    _inspect.abstract _inspect.access _inspect.carry_over _inspect.post_hoc _inspect.set_step
    _inspect.summary
    _rules.adadelta _rules.adafactor _rules.adam _rules.adam_variants _rules.basic _rules.clipping
    _rules.filters _rules.layerwise _rules.lion _rules.muon _rules.prodigy _rules.radam
    _rules.rmsprop _rules.routes _rules.schedule_free _rules.sgd _rules.soap
    _schedules _schedules.decay _schedules.piecewise _schedules.power _schedules.warmup
    _training _training.marks _training.step
    _wrappers.accumulate _wrappers.ema _wrappers.fused _wrappers.guards _wrappers.inject
    _wrappers.lookahead _wrappers.masked _wrappers.noise _wrappers.norms _wrappers.offload
    _wrappers.partition _wrappers.plateau _wrappers.precision _wrappers.project _wrappers.spikes
"""


def stored(cls: T) -> T:
    """Marks a private class whose instances may be pickled."""
    cls.__module__, _BY_NAME[cls.__name__] = __name__, cls
    return cls


def __getattr__(name: str) -> Any:
    try:
        return _BY_NAME["Adapter" if name == "Pair" else name]
    except KeyError:
        raise AttributeError(f"optx stores nothing named {name!r}.") from None


def publish(public: dict[str, Any]) -> None:
    """Gives the public names their lasting module, and opens the old ones to `pickle`."""
    for name, item in public.items():
        if getattr(item, "__name__", None) == name and is_ours(item):
            item.__module__, _BY_NAME[name] = "optx", item
    for path in (f"optx.{name}" for name in _OLD_MODULES.split()):
        vars(sys.modules.setdefault(path, types.ModuleType(path)))["__getattr__"] = __getattr__


def is_ours(item: object) -> bool:
    """Whether a class or a function is defined by optx, and not by its user."""
    return getattr(item, "__module__", "").partition(".")[0] == "optx"
