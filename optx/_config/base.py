"""Objects that are fully described by their arguments: transformations, schedules and masks.

A subclass of `Config` lists its arguments as annotated attributes. The checks come from those
annotations, and equality, hashing, pickling and printing from the values.
"""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Hashable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from optx._config.arguments import Check, Tree, is_traced
from optx._stored import PickledByName, is_builtin


class PlainSignature:
    """A class's signature for `help`, with `float` in place of `Annotated[..., Within(...)]`."""

    def __get__(self, instance: object, owner: type) -> inspect.Signature:
        if instance is not None:  # an instance's signature is that of its `__call__`
            raise AttributeError("__signature__")
        init = inspect.getattr_static(owner, "__init__")
        _, *parameters = inspect.signature(init).parameters.values()
        kinds = [_plain_type(x.annotation) for x in parameters]
        return inspect.Signature(
            [x.replace(annotation=x.empty if t is Any else t) for x, t in zip(parameters, kinds)]
        )


def _plain_type(annotation: object) -> Any:
    """The type that `help` shows for an annotation."""
    options = typing.get_args(annotation)
    if typing.get_origin(annotation) is Annotated:
        return _plain_type(options[0])
    if typing.get_origin(annotation) is not typing.Union:
        return annotation
    # Arrays and schedules may stand for a number anywhere, so they are not spelled out.
    kind = float if float in options else _plain_type(options[0])
    return kind | None if type(None) in options and kind is not Any else kind


@dataclass_transform(frozen_default=True)
class Config(metaclass=PickledByName):
    """Makes each subclass like a frozen dataclass whose fields are its checked arguments.

    Equality, hashing, pickling and printing all follow from those arguments. It is not a real
    dataclass, since OmegaConf, and so Hydra, would take one apart as a structured config.
    """

    # Checks that go by an argument's name, for fields whose annotation carries none.
    _default_checks: ClassVar[dict[str, Check]] = {}
    _declared: ClassVar[dict[str, dataclasses.Field[object]]] = {}
    _twin: ClassVar[type]  # a real dataclass with the same fields
    # Whether a display may lay the arguments out itself, in place of `repr`.
    _shows_arguments: ClassVar[bool] = True

    __signature__ = PlainSignature()

    if typing.TYPE_CHECKING:  # mypy writes no `__init__` for a subclass that has no fields

        def __init__(self) -> None: ...

    def __init_subclass__(cls) -> None:
        # `dataclasses` orders the fields and writes `__init__` for a twin, and we borrow both.
        own = inspect.get_annotations(cls)
        body = {name: getattr(cls, name) for name in own if hasattr(cls, name)}
        body |= {"__annotations__": own, "__module__": cls.__module__, "__post_init__": None}
        bases = tuple(base._twin for base in cls.__bases__ if hasattr(base, "_twin"))
        twin: Any = dataclasses.dataclass(
            type(cls.__name__, bases, body), frozen=True, eq=False, repr=False
        )
        cls._twin, cls._declared = twin, {field.name: field for field in dataclasses.fields(twin)}
        for name in own.keys() & cls._declared.keys() & vars(twin).keys():
            setattr(cls, name, getattr(twin, name))  # the default itself, in place of a `field`
        if "__init__" not in vars(cls):
            cls.__init__ = twin.__init__  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: object = None) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    __delattr__ = __setattr__

    def __post_init__(self) -> None:
        for field in self._declared.values():
            value = plain(getattr(self, field.name))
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
        return {name: getattr(self, name) for name in self._declared}

    def _arguments(self) -> Iterator[tuple[str | None, object]]:
        """The (keyword, value) pairs that rebuild this object; defaults are left out."""
        for field in self._declared.values():
            value = getattr(self, field.name)
            if by_value(value) != by_value(field.default):
                yield None if field.name == "inner" else field.name, value

    @functools.cached_property
    def _key(self) -> object:
        values = tuple((name, by_value(value)) for name, value in self._arguments())
        # 1, 1.0 and True compare equal, but a user's own class may treat them differently.
        leaves = () if is_builtin(type(self)) else jax.tree.leaves(self._fields())
        return type(self), values, tuple(map(type, leaves))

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


def plain(value: Any) -> Any:
    """`value` with dicts and lists in place of the containers of OmegaConf and ml_collections."""
    is_config = type(value).__module__.startswith(("omegaconf.", "ml_collections."))
    if type(value) is dict or (is_config and hasattr(type(value), "items")):
        # A ConfigDict lists its keys sorted, but `by_path` needs them as they were written.
        keys = vars(value).get("_fields", value) if is_config else value
        return {key: plain(value[key]) for key in keys}
    if type(value) in (list, tuple) or (is_config and isinstance(value, Sequence)):
        return (tuple if type(value) is tuple else list)(map(plain, value))
    return value


def unshared(tree: Tree) -> Tree:
    """A copy that later edits to `tree`, or to its NumPy arrays, do not reach."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)


def by_value(tree: Tree) -> Hashable:
    """A hashable stand-in that is equal for equal trees."""

    def freeze(leaf: object) -> Hashable:
        if isinstance(leaf, jax.Array | np.ndarray) and not is_traced(leaf):
            if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return leaf.dtype, freeze(jax.random.key_data(leaf))
            return (
                leaf.item()
                if leaf.ndim == 0
                else (leaf.shape, leaf.dtype, np.asarray(leaf).tobytes())
            )
        return leaf if isinstance(leaf, Hashable) and not is_traced(leaf) else ("id", id(leaf))

    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(freeze, leaves))
