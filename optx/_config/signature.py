"""The signature that `help` and a notebook's `?` show."""

import inspect
import typing
from typing import Annotated, Any


class PlainSignature:
    """A class's `__signature__`, with `float` in place of `Annotated[..., Within("[0, 1)")]`."""

    def __get__(self, instance: object, owner: type) -> inspect.Signature:
        if instance is not None:  # a schedule is called with a step, not with its arguments
            raise AttributeError("__signature__")
        init = inspect.getattr_static(owner, "__init__")
        _, *parameters = inspect.signature(init).parameters.values()
        return inspect.Signature([_plain(parameter) for parameter in parameters])


def _plain(parameter: inspect.Parameter) -> inspect.Parameter:
    kind = _plain_type(parameter.annotation)
    return parameter.replace(annotation=parameter.empty if kind is Any else kind)


def _plain_type(annotation: object) -> Any:
    options = typing.get_args(annotation)
    if typing.get_origin(annotation) is Annotated:
        return _plain_type(options[0])
    if typing.get_origin(annotation) is not typing.Union:
        return annotation
    # Arrays and schedules may stand for a number anywhere, so they are not spelled out.
    kind = float if float in options else _plain_type(options[0])
    return kind | None if type(None) in options and kind is not Any else kind
