"""Runs a rule's `map_matrix` once for each shape, on stacks of matrices from many leaves.

Only that stage is stacked. The state stays with its leaf, and so does the element-wise work, which
the compiler fuses into the copies to and from a stack.

On a mesh, `Spread` gives each device whole matrices. Twelve matrices, sharded by rows over eight
devices, go like this:

    concatenate, and pad with zeros     [16, rows/8, columns] on each device
    one all-to-all                      [2, rows, columns]
    the function                        with no communication
    one all-to-all back, and split      twelve of [rows/8, columns]

If they are replicated, each device takes its share of the stack, and an all-gather follows.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from optx._arrays.backends.base import Backend
from optx._arrays.backends.dispatch import dispatch
from optx._arrays.dtypes import cast
from optx._compile.meshes import if_compiled_for, propagate_backward, propagate_forward
from optx._config.arguments import Tree
from optx._core.rule.hooks import Hyper, Matrices, RuleHooks
from optx._core.rule.kernels import jit_if_builtin
from optx._versions import CAN_REWRITE, varying_axes

# Padding is multiplied like any matrix, and sent back to every replica, so it has a limit.
_MAX_DEVICES_PER_MATRIX = 8


def mesh_of(x: Array) -> AbstractMesh:
    return jax.typeof(x).sharding.mesh


def usable_mesh(x: Array, given: AbstractMesh | None) -> AbstractMesh | None:
    """The mesh of `x`, else that of `jax.set_mesh`, else `given`, if the compiler controls it."""
    if not CAN_REWRITE:
        return None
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


Key = TypeVar("Key", bound=Hashable)
# Part of a stack: an index into its group, and a range of that member's matrices.
_Span: TypeAlias = tuple[int, int, int]
_Mapper: TypeAlias = Callable[..., list[Array]]


def map_matrices(
    rule: type[RuleHooks], tasks: dict[Key, Matrices], shared: Hyper
) -> dict[Key, Array]:
    """For each task, `rule.map_matrix` of every matrix in it."""
    groups, results = collections.defaultdict(list), {}
    for key, task in tasks.items():
        arrays, structure = jax.tree.flatten(task)
        # Under shard_map, a replicated matrix stacked with a varying one would come back varying.
        types = tuple((x.shape[-2:], x.dtype, varying_axes(x), mesh_of(x)) for x in arrays)
        if arrays[0].size:
            groups[structure, types].append(key)
        else:
            results[key] = arrays[0]
    for keys in groups.values():
        results.update(zip(keys, _map_group(rule, [tasks[key] for key in keys], shared)))
    return results


def _first(task: Matrices) -> Array:
    return jax.tree.leaves(task)[0]


@jit_if_builtin
def _map_group(rule: type[RuleHooks], group: list[Matrices], shared: Hyper) -> list[Array]:
    mesh = usable_mesh(_first(group[0]), getattr(shared, "mesh", None))

    def run(mesh: AbstractMesh | None, dtype: DTypeLike | None, *args: Tree) -> list[Array]:
        job = functools.cache(lambda end: functools.partial(_in_stacks, rule, end, mesh, dtype))
        return dispatch(job, *args)

    dtype = rule.matrix_dtype(shared)
    local: _Mapper = functools.partial(run, None, dtype)
    spread: _Mapper = functools.partial(run, mesh, dtype)
    if mesh is not None and not names_a_mesh(_first(group[0])):  # it may never have been placed
        spread = functools.partial(if_compiled_for, mesh, spread, local)
    # The axis of a `vmap` may be using the mesh out of our sight.
    usual = local if mesh is None else _unless_batched(spread, local)
    # Derivatives come in any size, and would underflow in float16.
    differentiable = jax.custom_jvp(lambda *args: usual(*args))
    differentiable.defjvp(functools.partial(jax.jvp, functools.partial(run, None, None)))
    return differentiable(group, shared)


def _unless_batched(usual: _Mapper, batched: _Mapper) -> _Mapper:
    function = jax.custom_batching.custom_vmap(usual)

    @function.def_vmap
    def _(size: int, is_batched: list[Tree], *args: Tree) -> tuple[list[Array], list[bool]]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        results = jax.vmap(batched, axes, axis_size=size)(*args)
        return results, jax.tree.map(lambda _: True, results)

    return function


def _in_stacks(
    rule: type[RuleHooks],
    backend: Backend,
    mesh: AbstractMesh | None,
    chosen: DTypeLike | None,
    group: list[Matrices],
    shared: Hyper,
) -> list[Array]:
    structure, firsts = jax.tree.structure(group[0]), list(map(_first, group))
    if mesh is not None:  # the leaves in a stack may be sharded in different ways, and stay so
        group = jax.tree.map(propagate_forward, group)
    members = [[x.reshape(-1, *x.shape[-2:]) for x in jax.tree.leaves(task)] for task in group]
    counts, size = [len(first) for first, *_ in members], math.prod(firsts[0].shape[-2:])
    spread, dtype = Spread.of(sum(counts), mesh), _dtype_for(firsts[0], chosen, backend)
    limit = max(1, backend.stack_size // size) if isinstance(size, int) else 1  # if symbolic
    height = _height(sum(counts), spread.devices, limit)
    pieces, earlier = collections.defaultdict(list), list[Array]()
    for spans in _spans(counts, height):
        parts = [[x[start:stop] for x in members[i]] for i, start, stop in spans]
        stack = jnp.concatenate([cast(first, dtype) for first, *_ in parts])
        others = map(jnp.concatenate, zip(*(rest for _, *rest in parts)))
        if not spread.axes:  # on a mesh, each wait would be a collective
            stack = backend.add_dependency(earlier, stack)
        result = _map_stack(rule, spread, jax.tree.unflatten(structure, [stack, *others]), shared)
        earlier, offset = [result], 0
        for i, start, stop in spans:
            pieces[i].append(result[offset : offset + stop - start])
            offset += stop - start
    results = [
        cast(jnp.concatenate(pieces[i]).reshape(x.shape), x.dtype) for i, x in enumerate(firsts)
    ]
    return results if mesh is None else list(map(propagate_backward, results))


def _dtype_for(x: Array, chosen: DTypeLike | None, backend: Backend) -> DTypeLike:
    if chosen is None or jnp.iscomplexobj(x):
        return x.dtype
    if chosen != "fast":
        return jax.dtypes.canonicalize_dtype(jnp.dtype(chosen))
    is_default = jax.default_matmul_precision.value in (None, "default")
    return backend.matmul_dtype if is_default and x.dtype == jnp.float32 else x.dtype


def _height(count: int, devices: int, limit: int) -> int:
    """The height of the fewest and most even stacks that give no device over `limit` matrices."""
    each = math.ceil(count / devices)
    return devices * math.ceil(each / math.ceil(each / limit))


def _spans(counts: list[int], height: int) -> Iterator[list[_Span]]:
    """The parts of each stack, when members with these counts of matrices are laid end to end."""
    offsets = list(itertools.accumulate(counts, initial=0))
    for bottom in range(0, offsets[-1], height):
        top = bottom + height
        yield [
            (i, max(bottom, start) - start, min(top, stop) - start)
            for i, (start, stop) in enumerate(itertools.pairwise(offsets))
            if start < top and stop > bottom
        ]


@functools.partial(jit_if_builtin, static=2)
def _map_stack(rule: type[RuleHooks], spread: Spread, stacks: Matrices, shared: Hyper) -> Array:
    def one(task: Matrices, shared: Hyper) -> Array:
        result, first = rule.map_matrix(task, shared), _first(task)
        if not isinstance(result, Array) or result.shape != first.shape:
            raise ValueError(
                f"{rule.__name__}.map_matrix must return an array of shape {first.shape}, "
                f"got {result!r}."
            )
        return cast(result, first.dtype)

    def local(stacks: Matrices, shared: Hyper) -> Array:
        if len(_first(stacks)) == 1:  # a CPU's plain products are faster than its batched ones
            return one(jax.tree.map(lambda x: x[0], stacks), shared)[None]
        return jax.vmap(one, (0, None))(stacks, shared)

    return spread.run(local, stacks, shared)
