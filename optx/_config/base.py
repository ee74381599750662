"""Objects that are fully described by their arguments."""

import dataclasses
import functools
import typing
from collections.abc import Hashable, Iterator
from typing import Annotated, Any, ClassVar, dataclass_transform

import jax
import numpy as np

from optx._config.arguments import Check, Tree, is_traced
from optx._config.signature import PlainSignature


@dataclass_transform(frozen_default=True)
class Config:
    """Makes each subclass a frozen dataclass whose fields are its checked arguments.

    Equality, hashing, pickling and printing all follow from those arguments.
    """

    # Checks that go by an argument's name, for fields whose annotation carries none.
    _default_checks: ClassVar[dict[str, Check]] = {}
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[object]]]
    # Whether a display may lay the arguments out itself, in place of `repr`.
    _shows_arguments: ClassVar[bool] = True

    __signature__ = PlainSignature()

    if typing.TYPE_CHECKING:  # mypy writes no `__init__` for a subclass that has no fields

        def __init__(self) -> None: ...

    def __init_subclass__(cls) -> None:
        has_own_init = "__init__" in vars(cls)
        dataclasses.dataclass(cls, frozen=True, eq=False, repr=False, init=not has_own_init)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            check = check_in(field.type, value) or self._default_checks.get(field.name)
            if check is not None:
                value = check(f"{type(self).__name__}: {field.name}", value)
            elif isinstance(value, dict | list | np.ndarray):
                value = unshared(value)
            object.__setattr__(self, field.name, value)
        self._validate()

    def _validate(self) -> None:
        """Refuses arguments that are each valid but do not fit together."""

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _arguments(self) -> Iterator[tuple[str | None, object]]:
        """The (keyword, value) pairs that rebuild this object; defaults are left out."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if by_value(value) != by_value(field.default):
                yield None if field.name == "inner" else field.name, value

    @functools.cached_property
    def _key(self) -> object:
        return type(self), tuple((name, by_value(value)) for name, value in self._arguments())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __getstate__(self) -> dict[str, object]:
        return self._fields()

    def __repr__(self) -> str:
        arguments = (f"{name}={v!r}" if name else repr(v) for name, v in self._arguments())
        return f"{type(self).__name__}({', '.join(arguments)})"


def check_in(annotation: object, value: object) -> Check | None:
    """The check that an annotation carries. In `X | None`, the value None needs none."""
    options = typing.get_args(annotation)
    if typing.get_origin(annotation) is Annotated:
        return options[1] if callable(options[1]) else None
    if type(None) in options and value is not None:
        return check_in(options[0], value)
    return None


def unshared(tree: Tree) -> Tree:
    """A copy that later edits to `tree`, or to its NumPy arrays, do not reach."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)


def by_value(tree: Tree) -> Hashable:
    """A hashable stand-in that is equal for equal trees."""

    def freeze(leaf: object) -> Hashable:
        if isinstance(leaf, jax.Array | np.ndarray) and not is_traced(leaf):
            return (
                leaf.item()
                if leaf.ndim == 0
                else (leaf.shape, leaf.dtype, np.asarray(leaf).tobytes())
            )
        return leaf if isinstance(leaf, Hashable) and not is_traced(leaf) else ("id", id(leaf))

    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(freeze, leaves))
