"""Constructing a `GradientTransformation` as one constructs Optax's, which is a named tuple."""

from collections.abc import Mapping
from typing import Any

from optx._core.link import Link
from optx._core.transformation import GradientTransformation
from optx._optax import hints
from optx._optax.adapter import Adapter
from optx._stored import is_ours


def allocate(
    cls: type[GradientTransformation], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> GradientTransformation:
    """The object for `cls(*args, **kwargs)`, before its `__init__`."""
    if is_ours(cls):
        hints.check_keywords(cls.__name__, kwargs)
    self = object.__new__(Adapter if cls is GradientTransformation else cls)
    # A subclass of a named tuple hands its two functions to `__new__`.
    pair = [*args, *(kwargs[name] for name in ("init", "update") if name in kwargs)]
    if not isinstance(self, Link) and len(pair) == 2 and all(map(callable, pair)):
        object.__setattr__(self, "_pair", Adapter(*pair))
    return self


def given_pair(subclass: GradientTransformation, method: str) -> GradientTransformation:
    if "_pair" not in vars(subclass):
        raise TypeError(
            f"{type(subclass).__name__} has no {method}. Define it as a method, or return "
            f"super().__new__(cls, init, update) from __new__. {hints.MANUAL}"
        )
    return vars(subclass)["_pair"]
