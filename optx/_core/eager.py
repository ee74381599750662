"""A step, an `init` or a schedule without `jit`, as one compiled call.

`_arrays/compiled.py` has the cache of programs. This module makes a transformation fit its key:

- A transformation is taken apart into a key and its numbers, and is put together again inside the
  trace. So one that is built afresh with another rate compiles nothing.
- A user's schedules and masks are called here, on every step, and only their results go in. Any
  other code of theirs, such as a rule or a projection, is never compiled, so it is never stale.
"""

import math
import typing
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from optx._arrays.compiled import Arguments, NotCompiled
from optx._arrays.counters import LAST_COUNT, at_step, counter
from optx._arrays.sharding import colocate
from optx._config.arguments import Tree, is_traced, is_unchecked, may_be_input
from optx._config.base import Config, check_in
from optx._core.checker import Trait
from optx._core.link import Link
from optx._core.records import Record
from optx._core.state import check_structure, map_records
from optx._stored import is_builtin
from optx._trees.by_path import by_path
from optx._trees.layout import Layout
from optx._trees.leaves import is_array, is_trainable

# A compiled call that skips a window's step still copies all its state. With parameters of more
# elements than this, that costs more than the call saves.
_LARGEST_WINDOW = 2**18
_NO_STATE = object()  # for `init`; None is a state that a clip accepts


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
    arguments = Arguments(params, grads, state, numbers)
    if link._chain.having(Trait.WINDOWS):
        is_large = sum(map(np.size, jax.tree.leaves(grads))) > _LARGEST_WINDOW
        # A weight that makes no sense can be refused only while it is concrete.
        if is_large or not _is_weight(numbers.get("weight", 1.0)):
            raise NotCompiled
    key, inputs = _taken_apart(link, grads if params is None else params, state)
    return arguments.call(_call_rebuilt, (method, key, flags), inputs)


def init_compiled(link: Any, params: Tree) -> Tree:
    """`link._first_state(params)` as one compiled call, or `NotCompiled`."""
    if not link._chain.is_builtin:
        raise NotCompiled
    arguments = Arguments(params)
    (state,) = arguments.call(_init_rebuilt, *_taken_apart(link, params, _NO_STATE))
    # The program has dropped any parameters that it does not read, and with them their device.
    return colocate(state, (x for x in jax.tree.leaves(params) if isinstance(x, jax.Array)))


def schedule_compiled(schedule: Any, count: Any) -> Any:
    """`schedule._value(count)` as one compiled call, or `NotCompiled`."""
    is_small = type(count) is int and abs(count) <= LAST_COUNT
    if not is_small and not isinstance(count, jax.Array):  # it may need double precision
        raise NotCompiled
    arguments = Arguments(None, None if is_small else count)
    key, inputs = _taken_apart(schedule, None, None)
    return arguments.call(_schedule_rebuilt, key, (inputs, count))[0]


def _is_weight(x: Any) -> bool:
    is_number = isinstance(x, float) or (is_array(x) and not x.shape and x.dtype.kind != "c")
    return is_number and (is_unchecked(x) or 0 <= float(x) < math.inf)


def _call_rebuilt(
    static: Any, inputs: list[Any], params: Tree, grads: Tree, state: Tree, numbers: dict[str, Any]
) -> Tree:
    method, key, flags = static
    link = _rebuilt(key, iter(inputs))
    return method(link, grads, params, state, numbers | dict(flags), fuses=False)


def _schedule_rebuilt(key: Any, inputs: tuple[list[Any], Any], *_: Tree) -> tuple[Any]:
    return (_rebuilt(key, iter(inputs[0]))._value(inputs[1]),)


def _init_rebuilt(key: Any, inputs: list[Any], params: Tree) -> tuple[Tree]:
    return (_rebuilt(key, iter(inputs))._first_state(params),)


# Taking a transformation apart, and putting it together again


def _taken_apart(link: Any, params: Tree, state: Tree) -> tuple[Hashable, list[Any]]:
    """A key and the inputs that it leaves out."""
    return vars(link).get("_taken_apart") or _Splitter(link, params, state).parts()


class _Splitter:
    """Makes a hashable key from a transformation, and collects the inputs that it leaves out."""

    def __init__(self, root: Any, params: Tree, state: Tree) -> None:
        self._root, self._params, self._state = root, params, state
        self._inputs: list[Any] = []
        self._has_called_user = False

    def parts(self) -> tuple[Hashable, list[Any]]:
        parts = self._key(self._root), self._inputs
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
        if is_array(x) and not is_traced(x):
            if not x.shape:  # such as a mask or a label
                return self._key(x.item())
            if x.dtype.kind in "bf":  # an integer may not survive the cut to 32 bits
                return self._input(x)
        if type(x) is dict:  # the order of a `by_path` counts
            return "dict", tuple((k, self._key(value)) for k, value in x.items())
        # A function may be a pytree too, as a `jax.tree_util.Partial` is.
        if callable(x) or jax.tree_util.all_leaves([x]):
            raise NotCompiled
        return self._tree(x, is_leaf=callable)

    def _tree(self, tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(tree, is_leaf)
        return "tree", structure, tuple(map(self._key, leaves))

    def _input(self, x: Any) -> tuple[Any, ...]:
        self._inputs.append(x)
        return ("input",)

    def _field(self, owner: Config, name: str) -> Hashable:
        value = getattr(owner, name)
        if not isinstance(owner, Link):  # a schedule's lengths must stay exact, unlike its values
            is_input = name.endswith("value") and _is_input(value)
            return self._input(value) if is_input else self._key(value)
        is_per_leaf = owner._declared[name].type is Any  # a mask, labels or routes
        if _is_input(value) and not is_per_leaf:
            return self._input(value)
        count = len(self._inputs)
        try:
            return self._per_leaf(value) if is_per_leaf else self._key(value)
        except NotCompiled:
            is_data = isinstance(value, by_path) or (is_per_leaf and _is_module(value))
            if is_data or not callable(value):
                raise
        del self._inputs[count:]
        self._has_called_user = True
        if is_per_leaf:
            layout = Layout(self._params)
            return "returns", self._per_leaf(layout.given_to(value) if layout.leaves else None)
        return "returns", self._input(self._scheduled(owner, name, value))

    def _per_leaf(self, tree: Tree) -> tuple[Any, ...]:
        return self._tree(tree) if _is_module(tree) else self._key(tree)

    def _scheduled(self, link: Link, name: str, function: Callable[..., Any]) -> Tree:
        """What a user's schedule gives on this step."""
        # A schedule is a checked argument of a link that counts steps. A projection, say, is none.
        annotation = link._declared[name].type
        kinds = typing.get_args(link._record) or [link._record]
        counts = all("steps" in getattr(kind, "_fields", ()) for kind in kinds)
        if not (counts and link._reads_schedules_once and check_in(annotation, function)):
            raise NotCompiled
        steps = counter() if self._state is _NO_STATE else self._steps_of(link)
        dtype = jax.dtypes.canonicalize_dtype(float)
        return at_step(f"{link._name}: {name}", function, steps, dtype)

    def _steps_of(self, link: Link) -> Any:
        """The count in its record. It may have none, or stand in the chain twice."""
        links, state, found = self._root._chain, self._root._by_name(self._state), []

        def note(other: Link, record: Record) -> Record:
            found.extend([record] if other is link else [])
            return record

        check_structure(links, state)
        map_records(links, note, state)
        if len(found) != 1 or found[0].steps is None:
            raise NotCompiled
        return found[0].steps


def _is_input(value: Any) -> bool:
    """Whether it is a number that need not be in the key, such as a rate that a schedule gave."""
    is_concrete = isinstance(value, jax.Array) and not is_traced(value)
    return may_be_input(value) or (is_concrete and np.ndim(value) == 0 and is_trainable(value))


def _is_module(mask: Tree) -> bool:
    """An Equinox module that serves as a mask is callable, but nothing will call it."""
    return callable(mask) and not jax.tree_util.all_leaves([mask])


def _rebuilt(key: Any, inputs: Iterator[Any]) -> Any:
    def inside(key: Any) -> Any:
        return _rebuilt(key, inputs)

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
    return next(inputs)
