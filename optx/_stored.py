"""The names by which pickles find optx's classes and functions, wherever those are defined.

A pickle normally names the module that defines each class, so moving a private file would break it.
Here every class and function that can be pickled gets a lasting name, which is looked up in this
module or in `optx`. Such a name must never change, although its definition may move.
"""

import abc
import copyreg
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


class PickledByName(abc.ABCMeta):
    """The type of the public classes. They keep their real module, so `optx.adamw??` finds them.

    It derives from `ABCMeta` so that a user's subclass can be an abstract base class too.
    """

    def __repr__(cls) -> str:
        return f"<class 'optx.{cls.__name__}'>" if _is_stored(cls) else super().__repr__()


def _is_stored(cls: type) -> bool:
    return _BY_NAME.get(cls.__name__) is cls


def _reduce(cls: type) -> Any:
    # A plain name tells `pickle` to look in the class's own module, as for a user's subclass.
    return (lookup, (cls.__name__,)) if _is_stored(cls) else cls.__qualname__


copyreg.pickle(PickledByName, _reduce)


def lookup(name: str) -> Any:
    """What has been stored under a name. Pickles name this function, so it cannot move."""
    try:
        return _BY_NAME["Adapter" if name == "Pair" else name]
    except KeyError:
        raise AttributeError(f"optx stores nothing named {name!r}.") from None


__getattr__ = lookup


def stored(cls: T) -> T:
    """Marks a private class whose instances may be pickled."""
    _register(cls, __name__)
    return cls


def publish(public: dict[str, Any]) -> None:
    """Registers the public names, and lets `pickle` find them in the modules of version 0.1."""
    for name, item in public.items():
        if getattr(item, "__name__", None) == name and is_builtin(item):
            _register(item, "optx")
    for path in (f"optx.{name}" for name in _OLD_MODULES.split()):
        vars(sys.modules.setdefault(path, types.ModuleType(path)))["__getattr__"] = lookup


def _register(item: Any, module: str) -> None:
    _BY_NAME[item.__name__] = item
    if not isinstance(item, PickledByName):  # `pickle` then goes by its `__module__`
        item.__module__ = module


def is_builtin(item: object) -> bool:
    """Whether a class or a function is defined by optx, and not by its user."""
    return getattr(item, "__module__", "").partition(".")[0] == "optx"
