"""Spreads a stack of matrices over a mesh, so that each device works on whole ones.

Twelve matrices, sharded by rows over eight devices, go like this:

    concatenate, and pad with zeros     [16, rows/8, columns] on each device
    one all-to-all                      [2, rows, columns]
    the function                        with no communication
    one all-to-all back, and split      twelve of [rows/8, columns]

If they are replicated, each device takes its share of the stack, and an all-gather follows.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from optx._config.arguments import Tree

# Padding is multiplied like any matrix, and sent back to every replica, so it has a limit.
_MAX_DEVICES_PER_MATRIX = 8


def mesh_of(x: Array) -> AbstractMesh:
    return jax.typeof(x).sharding.mesh


def usable_mesh(x: Array, given: AbstractMesh | None) -> AbstractMesh | None:
    """The mesh of `x`, else that of `jax.set_mesh`, else `given`, if the compiler controls it."""
    for mesh in (mesh_of(x), jax.sharding.get_abstract_mesh()):
        if not mesh.empty:
            return mesh if mesh.are_all_axes_auto and mesh.size > 1 and _is_free(mesh) else None
    if given is None or given.size == 1:
        return None
    return given.update_axis_types(dict.fromkeys(given.axis_names, AxisType.Auto))


def names_a_mesh(x: Array) -> bool:
    return not (mesh_of(x).empty and jax.sharding.get_abstract_mesh().empty)


def _is_free(mesh: AbstractMesh) -> bool:
    """Whether `shard_map` may have every axis. It refuses those that a `vmap` runs along."""
    axes = set(mesh.axis_names)
    probe = jax.shard_map(lambda: None, mesh=mesh, in_specs=(), out_specs=None, axis_names=axes)
    try:
        jax.make_jaxpr(probe)()
    except ValueError:
        return False
    return True


@dataclasses.dataclass(frozen=True)
class Spread:
    """The mesh axes along which a stack is split. With none, the compiler places the work."""

    mesh: AbstractMesh | None = None
    axes: tuple[str, ...] = ()

    @classmethod
    def of(cls, count: int, mesh: AbstractMesh | None) -> "Spread":
        """The fewest devices that leave each with the fewest of `count` matrices."""
        if mesh is None:
            return cls()
        # The last axes come first, since their devices are the closest together.
        names = [name for name in reversed(mesh.axis_names) if mesh.shape[name] > 1]
        subsets = (s for n in range(len(names) + 1) for s in itertools.combinations(names, n))
        spreads = (cls(mesh, axes) for axes in subsets)
        allowed = (s for s in spreads if s.devices <= _MAX_DEVICES_PER_MATRIX * count)
        return min(allowed, key=lambda s: (math.ceil(count / s.devices), s.devices))

    @property
    def devices(self) -> int:
        return 1 if self.mesh is None else math.prod(self.mesh.shape[axis] for axis in self.axes)

    def run(self, function: Callable[[Tree, Tree], Array], stacks: Tree, shared: Tree) -> Array:
        """`function(stacks, shared)`, with each device given its part of the stacks."""
        if not self.axes:
            return function(stacks, shared)
        # Asked to move two mesh axes at once, XLA gathers the whole stack on every device, so they
        # move one at a time. The first stop, with none moved, keeps the split from the state.
        route = [self.axes[:n] for n in range(len(self.axes))]

        def send(stack: Array) -> Array:
            padded = jnp.pad(stack, ((0, -len(stack) % self.devices), (0, 0), (0, 0)))
            return functools.reduce(self._constrain, route, padded)

        split, whole = PartitionSpec(self.axes), PartitionSpec()
        local = jax.shard_map(function, mesh=self.mesh, in_specs=(split, whole), out_specs=split)
        result = local(jax.tree.map(send, stacks), shared)
        return functools.reduce(self._constrain, reversed(route), result)

    def _constrain(self, stack: Array, moved: tuple[str, ...]) -> Array:
        assert self.mesh is not None
        free = PartitionSpec.UNCONSTRAINED
        spec = PartitionSpec(moved or None, free, free)
        return lax.with_sharding_constraint(stack, NamedSharding(self.mesh, spec))
