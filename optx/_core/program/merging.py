"""Fewer kernels on a GPU, where each small leaf would otherwise cost a launch or several.

- XLA merges kernels of one shape if they share an operand that is not a scalar. So small leaves
  read the step's scalars from one vector.
- A function that sums, as for int8 state, takes several kernels, and merging those is very slow.
  Tiny leaves are stacked for it. That costs a kernel for each result, to cut it out again.
- A large leaf keeps its own kernel. A launch is a small part of its time, and a wide kernel needs
  many registers.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from optx._core.backend.sharding import is_on_host, is_placed_by_compiler
from optx._core.norm import NORM
from optx._core.program.jaxprs import is_array, name_of, type_of
from optx._core.program.stages import LeafFunction

_TINY, _LARGE = 2**14, 2**20  # in elements
_FEWEST_STACKED, _SHORTEST_STACKED = 4, 100  # leaves, and operations


def run_merged(
    leaves: list[LeafFunction],
    values: dict[Var, Array],
    call: Callable[[LeafFunction], Callable[..., list[Array]]],
    after_norm: bool,
) -> list[LeafFunction]:
    """Adds the results of the leaves that can share kernels to `values`, and returns the others."""
    alike = collections.defaultdict(list)
    for leaf in leaves:
        alike[leaf].append(leaf)
    uses = collections.Counter(x for leaf in leaves for x in leaf.inputs if _is_number(x))
    in_vector: dict[Var, Array] = {}
    for shared in _by_type(var for var, count in uses.items() if count > 1):
        with on_mesh_of(shared[0]):
            # A vector of one element would count as a scalar.
            vector = lax.optimization_barrier(jnp.stack([values[x] for x in (*shared, shared[0])]))
            in_vector.update(zip(shared, jnp.unstack(vector)))
            values.update(zip(shared, lax.optimization_barrier(_unstack(vector))))  # for the rest

    others, can_stack = [], functools.cache(lambda leaf: _can_stack(alike[leaf], values))
    for leaf in leaves:
        size = max(_size(var) for var in (*leaf.inputs, *leaf.outputs))
        if any(is_on_host(values[var]) for var in leaf.inputs):
            others.append(leaf)
        elif size < _TINY and _reduces(leaf) and can_stack(leaf):
            if leaf is alike[leaf][0]:
                with on_mesh_of(leaf.outputs[0]):
                    _run_stacked(alike[leaf], values, call(leaf))
        # Merging holds a gradient until the others exist. After a norm, they all do.
        elif size < (_LARGE if after_norm else _TINY) and not _reduces(leaf):
            inputs = [in_vector.get(var, values[var]) for var in leaf.inputs]
            values.update(zip(leaf.outputs, call(leaf)(*inputs)))
        else:
            others.append(leaf)
    return others


def _size(var: Var) -> float:
    size = type_of(var).size if is_array(var) else 1
    return math.inf if jax.export.is_symbolic_dim(size) else size


def _is_number(var: Var) -> bool:
    is_scalar = isinstance(var.aval, jax.core.ShapedArray) and not is_array(var)
    return is_scalar and not jax.dtypes.issubdtype(type_of(var).dtype, jax.dtypes.extended)


def _reduces(leaf: LeafFunction) -> bool:
    return any("axes" in eqn.params or name_of(eqn) == NORM for eqn in leaf.eqns)


def _can_stack(group: list[LeafFunction], values: dict[Var, Array]) -> bool:
    arrays = [values[var] for var in group[0].inputs if is_array(var)]
    is_worth_it = len(group) >= _FEWEST_STACKED and len(group[0].eqns) >= _SHORTEST_STACKED
    return (
        is_worth_it and _is_batchable(group[0].eqns) and not any(map(is_placed_by_compiler, arrays))
    )


def _is_batchable(eqns: list[JaxprEqn]) -> bool:
    """A callback or a custom call in a user's link may have no rule for `vmap`."""
    inside = (jaxpr for eqn in eqns for jaxpr in jaxprs_in_params(eqn.params))
    is_plain = not any(eqn.primitive.name.endswith(("callback", "ffi_call")) for eqn in eqns)
    return is_plain and all(_is_batchable(jaxpr.eqns) for jaxpr in inside)


def on_mesh_of(var: Var) -> AbstractContextManager[object]:
    mesh = type_of(var).sharding.mesh
    return nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh)


def _by_type(variables: Iterable[Var]) -> list[list[Var]]:
    groups = collections.defaultdict(list)
    for var in variables:
        groups[var.aval].append(var)
    return list(groups.values())


def _run_stacked(
    group: list[LeafFunction], values: dict[Var, Array], function: Callable[..., list[Array]]
) -> None:
    columns = list(zip(*(leaf.inputs for leaf in group)))
    axes = [0 if len(set(column)) > 1 else None for column in columns]
    inputs = [
        values[column[0]] if axis is None else jnp.stack([values[var] for var in column])
        for column, axis in zip(columns, axes)
    ]
    # The barriers keep XLA from splitting the work up again, leaf by leaf.
    stacked = jax.vmap(function, axes, axis_size=len(group))
    results = map(lax.optimization_barrier, stacked(*map(lax.optimization_barrier, inputs)))
    for column, result in zip(zip(*(leaf.outputs for leaf in group)), results):
        values.update(zip(column, _unstack(result)))


@jax.jit
def _unstack(stack: Array) -> list[Array]:
    """A bare slice gets a kernel of its own. Behind a select, those of one element share one."""
    always, zeros = lax.optimization_barrier(True), lax.full_like(stack[0], 0)
    return [jnp.where(always, row, zeros) for row in jnp.unstack(stack)]
