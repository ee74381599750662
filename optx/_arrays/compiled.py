"""Calls a function of the caller's trees as one compiled program, where no `jit` surrounds it.

Run operation by operation, even a little work spends its time in Python. So where every array is
concrete, optx compiles the work itself. The result must be the one that the operations would give,
and where that is in doubt `NotCompiled` sends the call back to them.

The cache is bounded, it is keyed on structure alone, and it holds no array. Nothing is donated.
"""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from optx._config.arguments import Tree
from optx._versions import Ref, is_single_device

MOST_PROGRAMS = 64
# The time to compile grows with the number of arrays. Beyond this many, the leaves run one by one,
# which compiles once for each shape.
_MOST_ARRAYS = 512
# What a model may hold beside its arrays. The last is the class of a jitted function.
_PASSED_THROUGH = (str, types.FunctionType, functools.partial, jax.custom_jvp, type(jax.jit(abs)))

# Takes a hashable value, a tree of further inputs, and the caller's trees. Returns a tuple of
# trees.
_Function: TypeAlias = Callable[..., tuple[Tree, ...]]


class NotCompiled(Exception):
    """The call has to run operation by operation."""


def compiled_if_possible(function: _Function, static: Hashable, *trees: Tree) -> tuple[Tree, ...]:
    """`function(static, None, *trees)`, where the first tree is the parameters or None."""
    with contextlib.suppress(NotCompiled):
        return Arguments(*trees).call(function, static)
    return function(static, None, *trees)


class Arguments:
    """The parameters and the other trees of a call, if all can go into one compiled program."""

    def __init__(self, params: Tree, *others: Tree) -> None:
        own, rest = zip(*map(jax.tree_util.tree_flatten, (params, *others)))
        self._structures: tuple[PyTreeDef, ...] = rest
        self._leaves = leaves = [x for part in own for x in part]
        if len(leaves) > _MOST_ARRAYS:
            raise NotCompiled
        self._positions = positions = _positions(tuple(map(type, leaves)), len(own[0]))
        if positions is None or any(leaves[i].dtype.kind != "f" for i in positions.in_numpy):
            raise NotCompiled
        # Arrays on different devices cannot meet in one program, and a sharded step may be large.
        # Shardings are slow to compare, and JAX is free to move arrays that are not committed.
        arrays = [leaves[i] for i in positions.on_device]
        if any(x.committed for x in arrays):
            places = {x.sharding for x in arrays}
            if len(places) > 1 or not all(map(is_single_device, places)):
                raise NotCompiled

    def call(self, function: _Function, static: Hashable, inputs: Tree = None) -> tuple[Tree, ...]:
        """`function(static, inputs, params, *others)`. What it passes on stays the same object."""
        assert self._positions is not None
        try:
            program = _program(function, static, self._structures, self._positions)
            computed, outputs = program(inputs, [self._leaves[i] for i in self._positions.inputs])
        except ValueError:
            # `jit` refuses a node whose auxiliary data has no `==`, and a `Ref` that stands twice.
            # If the error is optx's own, the operations raise it again.
            raise NotCompiled from None
        values = self._leaves + computed
        return tuple(
            (self._structures[x] if isinstance(x, int) else x).unflatten([values[i] for i in where])
            for x, where in outputs.trees
        )


class _Positions(NamedTuple):
    """Where the leaves of each kind are, among those of all the trees."""

    inputs: tuple[int, ...]  # those that the program takes
    on_device: tuple[int, ...]
    in_numpy: tuple[int, ...]
    passed_on: tuple[int, ...]  # those that may come back as they are


@functools.lru_cache(MOST_PROGRAMS)
def _positions(kinds: tuple[type, ...], param_count: int) -> _Positions | None:
    """None if a leaf of one of these types has to be looked at in Python."""

    def of(kind: Any, among: range = range(len(kinds))) -> set[int]:
        return {i for i in among if issubclass(kinds[i], kind)}

    params, others = range(param_count), range(param_count, len(kinds))
    on_device = of(jax.Array) - of(jax.core.Tracer)
    in_numpy = of(np.ndarray | np.floating) - of(np.ma.MaskedArray)
    # A Python number among the parameters may be a setting, which must not become an array.
    inputs = on_device | in_numpy | of(Ref, params) | of(float, others)
    if len(inputs | of(_PASSED_THROUGH, params)) < len(kinds):
        return None
    found = inputs, on_device, in_numpy, on_device.union(params)
    return _Positions(*(tuple(sorted(x)) for x in found))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Outputs:
    """For each result, its structure and where its leaves are among the arguments and the outputs.

    A structure that one of the arguments has is given as that argument's position. Structures can
    be equal and yet hold different objects, and the caller must get its own back.
    """

    trees: tuple[tuple[int | PyTreeDef, tuple[int, ...]], ...]


@functools.lru_cache(MOST_PROGRAMS)
def _program(
    function: _Function, static: Hashable, structures: tuple[PyTreeDef, ...], positions: _Positions
) -> Callable[..., tuple[list[Any], _Outputs]]:
    def optx_call(inputs: Tree, arrays: list[Any]) -> tuple[list[Any], _Outputs]:
        given, count = dict(zip(positions.inputs, arrays)), sum(x.num_leaves for x in structures)
        leaves = [given.get(i, object()) for i in range(count)]
        remaining = iter(leaves)
        trees = [x.unflatten([next(remaining) for _ in range(x.num_leaves)]) for x in structures]
        passed_on, computed = {id(leaves[i]): i for i in positions.passed_on}, list[Any]()

        def source(x: Any) -> int:
            if id(x) in passed_on:
                return passed_on[id(x)]
            computed.append(x)  # even if it is there already, so that each can be donated
            return count + len(computed) - 1

        def described(result: Tree) -> tuple[int | PyTreeDef, tuple[int, ...]]:
            own, structure = jax.tree.flatten(result)
            known = structures.index(structure) if structure in structures else structure
            return known, tuple(map(source, own))

        return computed, _Outputs(tuple(map(described, function(static, inputs, *trees))))

    return jax.jit(optx_call)
