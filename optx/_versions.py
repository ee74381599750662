"""Every difference between the versions of JAX that optx runs on, which start at 0.5.3.

Each is marked with the version that ends it, so that it can go when that becomes the oldest. The
rest of optx is written for the newest JAX, and takes from here what an older one spells in another
way. Nothing here changes JAX itself.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType

_VERSION = jax.__version_info__
_OLD: Any = jax  # for the names that the newest JAX no longer has


class NeedsNewerJax(NotImplementedError):
    """A feature that this version of JAX cannot give."""


def _require(version: tuple[int, ...], feature: str) -> None:
    if version > _VERSION:
        wanted = ".".join(map(str, version))
        raise NeedsNewerJax(
            f"{feature} needs JAX {wanted} or later, and this is {jax.__version__}."
        )


# Until 0.12.2

# Whether XLA takes a subnormal base of a power for zero, as the loops of `fused` then must.
POWER_FLUSHES_BASE = _VERSION >= (0, 12, 2)


def is_single_device(sharding: jax.sharding.Sharding) -> bool:
    """Whether `sharding` puts an array on one device, with no mesh.

    JAX 0.12.2 has a function for this, and warns at any use of `SingleDeviceSharding`.
    """
    if hasattr(jax.sharding, "is_single_device_sharding"):
        return jax.sharding.is_single_device_sharding(sharding)
    return isinstance(sharding, _OLD.sharding.SingleDeviceSharding)


# Until 0.10.2

# `_compile` knows the primitives and the jaxprs of this version and later ones. Before it,
# `make_step` and `fused` take the ordinary route, and the compiler alone spreads Muon's matrices.
_REWRITING = (0, 10, 2)
CAN_REWRITE = _VERSION >= _REWRITING


def require_rewriting(feature: str) -> None:
    _require(_REWRITING, feature)


# Until 0.10


def varying_axes(x: Array) -> frozenset[Hashable]:
    """The `shard_map` axes along which devices are known to hold different values of `x`.

    Until 0.6 nothing is known, as under `pmap`.
    """
    kind: Any = jax.typeof(x)
    return (
        kind.manual_axis_type.varying if _VERSION >= (0, 10) else getattr(kind, "vma", frozenset())
    )


def jaxprs_in_params(params: dict[str, Any]) -> Iterator[Any]:
    from jax.extend import core

    return (core if _VERSION >= (0, 10) else _OLD.core).jaxprs_in_params(params)


# Until 0.8.2


def as_varying(x: Array, axes: tuple[Hashable, ...]) -> Array:
    return lax.pcast(x, axes, to="varying") if _VERSION >= (0, 8, 2) else _OLD.lax.pvary(x, axes)


def explicit_axes(mesh: AbstractMesh) -> tuple[Hashable, ...]:
    """The axes whose shardings are part of an array's type. optx needs more of JAX for those."""
    if axes := _axes_of_type(mesh, AxisType.Explicit):
        _require((0, 8, 2), "A mesh with explicit axes")
    return axes


def current_mesh() -> Any:
    """The mesh that is in force. Before JAX 0.8.2, only its abstract form can be had."""
    return jax.sharding.get_mesh() if _VERSION >= (0, 8, 2) else jax.sharding.get_abstract_mesh()


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """A context with no mesh in force. Before JAX 0.8.2 a mesh cannot be lifted, so it stays."""
    return jax.set_mesh(None) if _VERSION >= (0, 8, 2) else contextlib.nullcontext()


def within_reach(x: Array, like: Array) -> Array:
    """Returns `x`, on devices where it can be computed with.

    Before JAX 0.8.2 `without_mesh` does nothing, so under a mesh `x` moves to where `like` is.
    """
    if _VERSION >= (0, 8, 2) or any(isinstance(y, jax.core.Tracer) for y in (x, like)):
        return x
    return x if current_mesh().empty else jax.device_put(x, like.sharding)


# Until 0.8


def manual_axes() -> tuple[Hashable, ...]:
    """The axes of any `pmap` or `shard_map` around the caller.

    Before JAX 0.8 `pmap` has no mesh, and its axes cannot be told from a `vmap`'s named ones.
    """
    if _VERSION >= (0, 8):
        return jax.sharding.get_abstract_mesh().manual_axes
    return tuple(_OLD.core.unsafe_get_axis_names_DO_NOT_USE())


# Until 0.7.2


class _NoRef:
    """Stands for `jax.Ref`, and has no instances."""


Ref: Any = jax.Ref if _VERSION >= (0, 7, 2) else _NoRef


def is_host_type(kind: Any) -> bool:
    """Whether the type of an array says that it is in host memory. Before JAX 0.7.2, none does."""
    return _VERSION >= (0, 7, 2) and getattr(kind, "memory_space", None) == jax.memory.Space.Host


# Until 0.6.2


def _axes_of_type(mesh: AbstractMesh, wanted: AxisType) -> tuple[Hashable, ...]:
    return tuple(name for name, kind in zip(mesh.axis_names, mesh.axis_types) if kind == wanted)


def auto_axes(mesh: AbstractMesh) -> tuple[Hashable, ...]:
    return _axes_of_type(mesh, AxisType.Auto)


def axis_size(name: Hashable) -> int:
    return lax.axis_size(name) if _VERSION >= (0, 6, 2) else lax.psum(1, name)


def optimization_barrier(tree: Any) -> Any:
    """`lax.optimization_barrier`, made safe under `shard_map`.

    Before JAX 0.6.2 that may fail on a barrier of scalar constants alone, so a vector joins them.
    """
    if _VERSION >= (0, 6, 2) or not manual_axes():
        return lax.optimization_barrier(tree)
    return lax.optimization_barrier((tree, np.zeros(2, np.int32)))[0]


def visit_nodes(tree: Any, visit: Callable[[jax.tree_util.KeyPath, Any], bool]) -> None:
    """Calls `visit(keys, node)` from the root down, and enters each node for which it is false."""
    if _VERSION >= (0, 6, 2):
        jax.tree.leaves_with_path(tree, visit, is_leaf_takes_path=True)
        return

    def enter(keys: jax.tree_util.KeyPath, node: Any) -> None:
        if not visit(keys, node):
            for own, child in jax.tree.leaves_with_path(node, lambda x: x is not node):
                if own:
                    enter((*keys, *own), child)

    enter((), tree)


# Until 0.6


def untyped_shard_axes() -> set[Hashable]:
    """The axes of any `shard_map` around the caller, if JAX cannot tell a shard from a copy."""
    mesh = jax.sharding.get_abstract_mesh()
    return set() if _VERSION >= (0, 6) else set(_axes_of_type(mesh, AxisType.Manual))


def require_known_shards(axes: tuple[Hashable, ...], feature: str) -> None:
    if untyped_shard_axes().intersection(axes):
        _require((0, 6), feature)
