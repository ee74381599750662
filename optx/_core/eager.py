"""A step without `jit`, as one compiled call.

Run operation by operation, a step spends its time in Python. So when every argument is concrete,
optx compiles the step itself. The cache of those programs is keyed on structure alone:

- A transformation is taken apart into a key and its numbers, and is put together again inside the
  trace. So one that is built afresh with another rate compiles nothing.
- A user's schedules and masks are called here, on every step, and only their results go in. Any
  other code of theirs, such as a rule or a projection, is never compiled, so it is never stale.

The cache holds no array and no function of the user's, and nothing is donated.
"""

import dataclasses
import functools
import math
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optx._arrays.counters import at_step
from optx._config.arguments import Tree, is_traced, may_be_input
from optx._config.base import Config, check_in
from optx._core.checker import Trait
from optx._core.link import Link
from optx._core.records import Record
from optx._core.state import check_structure, map_records
from optx._stored import is_builtin
from optx._trees.layout import Layout
from optx._trees.leaves import is_array

_MOST_PROGRAMS = 64
# The time to compile grows with the number of arrays. Beyond this many, the leaves run one by one,
# which compiles once for each shape.
_MOST_ARRAYS = 512
# A compiled call that skips a window's step still copies all its state. With parameters of more
# elements than this, that costs more than the call saves.
_LARGEST_WINDOW = 2**18
# What a model may hold beside its arrays. The last is the class of a jitted function.
_PASSED_THROUGH = (str, types.FunctionType, functools.partial, jax.custom_jvp, type(jax.jit(abs)))


class NotCompiled(Exception):
    """The call has to run operation by operation."""


def call_compiled(
    method: Callable[..., Tree],
    link: Any,
    grads: Tree,
    params: Tree,
    state: Tree,
    extra: Mapping[str, Any],
) -> Tree:
    """`method(link, grads, params, state, extra)` as one compiled call, or `NotCompiled`."""
    if not link._chain.is_builtin:
        raise NotCompiled
    flags = tuple((k, x) for k, x in extra.items() if isinstance(x, bool))
    numbers = {
        k: float(x) if type(x) is int else x for k, x in extra.items() if not isinstance(x, bool)
    }
    arguments = Arguments(params, (grads, state, numbers))
    weight = numbers.get("weight")
    if weight is not None and not (np.ndim(weight) == 0 and 0 <= weight < math.inf):
        raise NotCompiled  # so that a link which reads it can refuse it
    if (
        link._chain.having(Trait.WINDOWS)
        and sum(map(np.size, jax.tree.leaves(grads))) > _LARGEST_WINDOW
    ):
        raise NotCompiled
    key, inputs = (
        vars(link).get("_taken_apart")
        or _Splitter(link, grads if params is None else params, state).parts()
    )
    return arguments.call(_call_rebuilt, (method, key, flags), inputs)


def _call_rebuilt(static: Any, inputs: Tree, params: Tree, others: Tree) -> Tree:
    (method, key, flags), (grads, state, numbers) = static, others
    link = _rebuilt(key, iter(() if inputs[0] is None else inputs[0]), iter(inputs[1]))
    return method(link, grads, params, state, numbers | dict(flags), fuses=False)


# Taking a transformation apart, and putting it together again


class _Splitter:
    """Makes a hashable key from a transformation, and collects the inputs that it leaves out."""

    def __init__(self, root: Any, params: Tree, state: Tree) -> None:
        self._root, self._params, self._state = root, params, state
        self._numbers: list[float] = []
        self._arrays: list[Any] = []
        self._has_called_user = False

    def parts(self) -> tuple[Hashable, Tree]:
        key = self._key(self._root)
        parts = key, (np.array(self._numbers) if self._numbers else None, self._arrays)
        if not self._has_called_user:  # a transformation is immutable, so these serve every call
            vars(self._root)["_taken_apart"] = parts
        return parts

    def _key(self, x: Any) -> tuple[Any, ...]:
        if x is None or isinstance(x, bool | int | float | str | jax.sharding.AbstractMesh):
            return "fixed", type(x), x
        if isinstance(x, Config) and is_builtin(type(x)):
            given = (k for k, field in x._declared.items() if getattr(x, k) is not field.default)
            # A number that becomes an input loses its sign, so the effect goes into the key.
            effect = x._effect if isinstance(x, Link) else None
            return "config", type(x), effect, tuple((k, self._field(x, k)) for k in given)
        if isinstance(x, type) and is_builtin(x):  # the factory of an `inject_hyperparams`
            return "fixed", type, x
        if is_array(x) and not is_traced(x):
            if not x.shape and x.dtype.kind in "biu":  # a mask or a label
                return self._key(x.item())
            if x.dtype.kind not in "iu":  # an integer may not survive the cut to 32 bits
                self._arrays.append(x)
                return ("array",)
        if type(x) is dict:  # the order of a `by_path` counts
            return "dict", tuple((k, self._key(value)) for k, value in x.items())
        if jax.tree_util.all_leaves([x]):
            raise NotCompiled
        leaves, structure = jax.tree.flatten(x)
        return "tree", structure, tuple(map(self._key, leaves))

    def _field(self, owner: Config, name: str) -> Hashable:
        value = getattr(owner, name)
        if not isinstance(owner, Link):
            return self._key(value)
        if may_be_input(value):
            self._numbers.append(value)
            return ("number",)
        counts = len(self._numbers), len(self._arrays)
        try:
            return self._key(value)
        except NotCompiled:
            if not callable(value) or not jax.tree_util.all_leaves([value]):
                raise
        del self._numbers[counts[0] :], self._arrays[counts[1] :]
        self._has_called_user = True
        return "returns", self._key(self._result_of(owner, name, value))

    def _result_of(self, link: Link, name: str, function: Callable[..., Any]) -> Tree:
        """What a user's function gives on this step."""
        annotation = link._declared[name].type
        if annotation is Any:  # a mask, labels or routes
            return Layout(self._params).given_to(function)
        # A schedule stands where a number is checked. An injected factory, say, is no schedule.
        record = self._record_of(link) if check_in(annotation, function) else None
        steps = getattr(record, "steps", None)
        if steps is None or not link._reads_schedules_once:
            raise NotCompiled
        dtype = jax.dtypes.canonicalize_dtype(float)
        return at_step(f"{link._name}: {name}", function, steps, dtype)

    def _record_of(self, link: Link) -> Record:
        """Its record, or None if it has none or stands in the chain twice."""
        links, state, found = self._root._chain, self._root._by_name(self._state), []

        def note(other: Link, record: Record) -> Record:
            found.extend([record] if other is link else [])
            return record

        check_structure(links, state)
        map_records(links, note, state)
        return found[0] if len(found) == 1 else None


def _rebuilt(key: Any, numbers: Iterator[Any], arrays: Iterator[Any]) -> Any:
    def inside(key: Any) -> Any:
        return _rebuilt(key, numbers, arrays)

    match key:
        case "fixed", _, value:
            return value
        case "config", cls, effect, fields:  # its arguments have been checked already
            config = object.__new__(cls)
            vars(config).update({k: field.default for k, field in cls._declared.items()})
            vars(config).update({k: inside(x) for k, x in fields}, _effect=effect)
            return config
        case "dict", items:
            return {k: inside(x) for k, x in items}
        case "tree", structure, leaves:
            return jax.tree.unflatten(structure, map(inside, leaves))
        case "returns", result:
            value = inside(result)
            return lambda _: value
    return next(numbers if key == ("number",) else arrays)


# Compiling a function of the caller's trees


class Arguments:
    """The parameters and the other trees of a call, if all can go into one compiled program."""

    def __init__(self, params: Tree, others: Tree) -> None:
        own, self._own_structure = jax.tree.flatten(params)
        rest, self._other_structure = jax.tree.flatten(others)
        self._leaves = leaves = own + rest
        self._kinds = tuple(map(type, leaves))
        positions = _positions(self._kinds, len(own)) if len(leaves) <= _MOST_ARRAYS else None
        if positions is None:
            raise NotCompiled
        # Arrays on different devices cannot meet in one program, and a sharded step may be large.
        places = {leaves[i].sharding for i in positions.on_device}
        if len(places) > 1 or any(
            not isinstance(x, jax.sharding.SingleDeviceSharding) for x in places
        ):
            raise NotCompiled
        self._inputs = positions.inputs

    def call(self, function: Callable[..., Tree], static: Hashable, inputs: Tree = None) -> Tree:
        """`function(static, inputs, params, others)`. What it passes on stays the same object."""
        structures = self._own_structure, self._other_structure
        program = _program(function, static, *structures, self._inputs)
        computed, outputs = program(inputs, [self._leaves[i] for i in self._inputs])
        values = self._leaves + computed
        return outputs.structure.unflatten([values[i] for i in outputs.sources])


class _Positions(NamedTuple):
    inputs: tuple[int, ...]  # the leaves that the program takes
    on_device: tuple[int, ...]  # those of them that are JAX arrays


@functools.lru_cache(_MOST_PROGRAMS)
def _positions(kinds: tuple[type, ...], param_count: int) -> _Positions | None:
    """None if a leaf of one of these types has to be looked at in Python."""
    inputs, on_device = [], []
    for i, kind in enumerate(kinds):
        is_param = i < param_count
        if issubclass(kind, jax.core.Tracer):
            return None
        if issubclass(kind, jax.Array):
            on_device.append(i)
        elif is_param and issubclass(kind, _PASSED_THROUGH):
            continue  # such as an activation function, which only passes through
        # A Python number among the parameters may be a setting, which must not become an array.
        elif not issubclass(kind, np.ndarray | np.generic | jax.Ref) and (
            is_param or kind is not float
        ):
            return None
        inputs.append(i)
    return _Positions(tuple(inputs), tuple(on_device))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Outputs:
    """The structure of a result, and where its leaves are among the arguments and the outputs."""

    structure: Any
    sources: tuple[int, ...]


@functools.lru_cache(_MOST_PROGRAMS)
def _program(
    function: Callable[..., Tree], static: Hashable, own: Any, others: Any, taken: tuple[int, ...]
) -> Callable[..., tuple[list[Any], _Outputs]]:
    def optx_call(inputs: Tree, arrays: list[Any]) -> tuple[list[Any], _Outputs]:
        given = dict(zip(taken, arrays))
        leaves = [given.get(i, object()) for i in range(own.num_leaves + others.num_leaves)]
        trees = own.unflatten(leaves[: own.num_leaves]), others.unflatten(leaves[own.num_leaves :])
        results, structure = jax.tree.flatten(function(static, inputs, *trees))
        position, computed, sources = {id(x): i for i, x in enumerate(leaves)}, list[Any](), []
        # An array that stands twice is an output twice, so that it can be donated.
        for x in results:
            sources.append(position.get(id(x), len(leaves) + len(computed)))
            computed += [] if id(x) in position else [x]
        return computed, _Outputs(structure, tuple(sources))

    return jax.jit(optx_call)
