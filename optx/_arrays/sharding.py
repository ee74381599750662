"""Where arrays are placed: on a mesh, under `shard_map`, or in host memory.

A state must keep the placement that `init` gave it, or the second step compiles again. On an
explicit mesh and under `shard_map` the placement is even part of an array's type, so both sides of
a branch must agree on it. These helpers let the rest of optx ignore which case it is in.
"""

from collections.abc import Callable, Hashable, Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from optx._arrays.dtypes import cast
from optx._config.arguments import AxisName, Tree, is_traced
from optx._trees.leaves import map_paired
from optx._versions import (
    as_varying,
    auto_axes,
    explicit_axes,
    is_host_type,
    optimization_barrier,
    varying_axes,
)


def full_like(x: Array, fill: ArrayLike) -> Array:
    # Unlike `jnp.full_like`, this keeps the sharding of `x` under jit on an automatic mesh.
    return jnp.where(False, x, jnp.asarray(fill, x.dtype))


def _explicit_sharding(x: Array) -> NamedSharding | None:
    sharding = jax.typeof(x).sharding
    return sharding if explicit_axes(sharding.mesh) else None


def is_explicit(tree: Tree) -> bool:
    """Whether any array is on a mesh whose shardings are part of the arrays' types."""
    return any(map(_explicit_sharding, jax.tree.leaves(tree)))


def is_placed_by_compiler(x: Array) -> bool:
    """Whether `x` may be sharded in a way that its type does not show.

    Combining two such arrays of one shape might move one of them between devices.
    """
    meshes = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
    return any(mesh.shape[axis] > 1 for mesh in meshes for axis in auto_axes(mesh))


def shard_like(x: Array, template: Array) -> Array:
    """On an explicit mesh the sharding is part of the type, so it too has to be cast."""
    sharding = _explicit_sharding(template)
    if sharding is None or jax.typeof(x).sharding == sharding:
        return x
    if not is_traced(x) and not is_traced(template):
        return jax.device_put(x, template.sharding)
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return jax.sharding.reshard(x, sharding.spec)


def whole_along(sharding: NamedSharding, axis: int) -> NamedSharding:
    spec = [None if i == axis else names for i, names in enumerate(sharding.spec)]
    return sharding.update(spec=sharding.spec.update(partitions=spec))


def cast_like(x: ArrayLike, template: Array) -> Array:
    return shard_like(cast(x, template.dtype), template)


def keep_meshes(new: Tree, old: Tree, leaves: Iterable[Array]) -> Tree:
    """Where `leaves` lie on several meshes, types each array of `new` with its mesh in `old`.

    An array that has met a scalar from another mesh has no mesh in its type. `jit` would describe
    that result on the mesh of its first argument, whose axes may not fit.
    """

    def mesh(x: Array) -> AbstractMesh:
        return jax.typeof(x).sharding.mesh

    def retype(x: Array, template: Tree) -> Array:
        if not (is_traced(x) and is_traced(template)) or x.shape != template.shape:
            return x
        for _ in range(2):  # from another mesh to none, and from none to this one
            x = x if mesh(x) == mesh(template) else jnp.where(False, template.astype(x.dtype), x)
        return x

    meshes = {mesh(x) for x in leaves if is_traced(x)}
    if sum(not m.empty for m in meshes) < 2:
        return new
    return map_paired(retype, new, old)


def automatically_sharded(function: Callable[..., Tree], templates: Tree, *args: Tree) -> Tree:
    """Calls `function`, whose results are sharded like `templates`, with the compiler in charge.

    On an explicit mesh, a matrix product or reshape would otherwise have to name its sharding.
    """
    explicit = next(filter(None, map(_explicit_sharding, jax.tree.leaves(templates))), None)
    if explicit is None:
        return function(*args)
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, templates)
    with jax.sharding.use_abstract_mesh(explicit.mesh.abstract_mesh):
        axes = explicit.mesh.explicit_axes
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=specs)(*args)


def in_order(
    done: list[Array], due: list[Array], barrier: Callable[[Tree], Tree] = optimization_barrier
) -> tuple[list[Array], list[Array]]:
    """Makes whatever uses `due` wait for `done`."""
    # Under `shard_map`, a barrier would make a replicated array vary with the others.
    is_alike = len(set(map(varying_axes, done + due))) == 1
    return barrier((done, due)) if done and due and is_alike else (done, due)


def axis_names(axis_name: AxisName) -> tuple[Hashable, ...]:
    return () if axis_name is None else axis_name if isinstance(axis_name, tuple) else (axis_name,)


def untracked(axes: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
    """Those along which JAX does not sum the gradient of a shared parameter, as under `pmap`."""
    return tuple(x for x in axes if x not in varying_axes(lax.axis_index(x)))


def split_axes(x: Array, axis_name: AxisName) -> tuple[Hashable, ...]:
    """The axes, less those along which `shard_map` knows that `x` is one replicated value."""
    # Under pmap and vmap nothing is marked as varying, not even the index along the axis.
    return tuple(
        name
        for name in axis_names(axis_name)
        if name in varying_axes(x) or name not in varying_axes(lax.axis_index(name))
    )


def sum_over_shards(x: Array, axis_name: AxisName) -> Array:
    split = split_axes(x, axis_name)
    return lax.psum(x, split) if split else x


def replicated_axes(arrays: list[Array], axis_name: AxisName) -> tuple[Hashable, ...]:
    """Those of the axes along which `shard_map` knows that every leaf is one replicated value."""
    varying = _union(map(varying_axes, arrays))
    tracked = (name for name in axis_names(axis_name) if name in varying_axes(lax.axis_index(name)))
    return tuple(name for name in tracked if arrays and name not in varying)


def vary_like(tree: Tree, params: Iterable[Array], agreed: AxisName = None) -> Tree:
    """Types `tree` as differing between `shard_map`'s devices wherever `params` do.

    State that depends on a device's own gradients gets that type from its first step, and `scan`
    needs it from the start. Devices exchange what they see along the `agreed` axes.
    """
    axes = _union(map(varying_axes, params)) - set(axis_names(agreed))

    def vary(x: Tree) -> Tree:
        missing = isinstance(x, Array) and sorted(axes - varying_axes(x), key=str)
        return as_varying(x, tuple(missing)) if missing else x

    return jax.tree.map(vary, tree) if axes else tree


def _union(sets: Iterable[frozenset[Hashable]]) -> frozenset[Hashable]:
    return frozenset[Hashable]().union(*sets)


def colocate(state: Tree, params: Iterable[Array]) -> Tree:
    """Puts the state's counters on the parameters' devices, where a step would leave them.

    Otherwise the second step would see other input types than the first, and compile again.
    """
    anchor = next(iter(params), None)
    if anchor is None:
        return state
    if is_traced(anchor):
        if (explicit := _explicit_sharding(anchor)) is None:
            return state
        # XLA drops the sum, but jit still takes the mesh from it.
        on_mesh = jnp.sum(anchor) == 0
        with jax.sharding.use_abstract_mesh(explicit.mesh.abstract_mesh):  # for their types
            return jax.tree.map(lambda x: jnp.where(on_mesh, x, x) if _is_scalar(x) else x, state)
    sharding = anchor.sharding
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, PartitionSpec())
    elif not anchor.committed or len(sharding.device_set) > 1:
        return state

    def place(x: object) -> object:
        loose = isinstance(x, Array) and not is_traced(x) and not x.committed
        return jax.device_put(x, sharding) if loose else x

    return jax.tree.map(place, state)


def _is_scalar(x: object) -> bool:
    return isinstance(x, Array) and x.ndim == 0


def is_on_host(x: Array) -> bool:
    return is_host_type(jax.typeof(x))


def on_device(x: Array) -> Array:
    """`x`, brought over if it is in host memory, where nothing can be computed."""
    return _moved(x, jax.memory.Space.Device) if is_on_host(x) else x


def on_host(x: Array) -> Array:
    return x if is_on_host(x) else _moved(x, jax.memory.Space.Host)


def _moved(x: Array, space: object) -> Array:
    # With `src`, a derivative knows the way back.
    return jax.device_put(x, space, src=jax.typeof(x).memory_space if is_traced(x) else None)
