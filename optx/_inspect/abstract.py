"""`state_shardings`: works out where each array of a state belongs, without allocating any.

It traces `init` for the shapes, finds the parameter that each array belongs to, and adapts that
parameter's sharding. `summary` uses the same trace to count bytes.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from optx._arrays.sharding import axis_names
from optx._config.arguments import Tree
from optx._core.chain import as_link
from optx._core.records import bookkeeping, is_reduction, owners
from optx._core.transformation import Transformation
from optx._trees.layout import Layout
from optx._trees.leaves import flatten_with_paths, is_array
from optx._versions import current_mesh, is_host_type

# Where an array goes. None leaves that to `jit`.
Placement: TypeAlias = Sharding | PartitionSpec | None


def trace_init(tx: Transformation, params: Tree) -> tuple[list[jax.core.ShapedArray], Tree]:
    """The types of the state's arrays, which include their memory, and the state as shapes."""
    layout = Layout(params)
    trace = jax.make_jaxpr(lambda arrays: tx.init(layout.replace(arrays)), return_shape=True)
    traced, state = trace(layout.select(is_array))
    return traced.out_avals, state


def state_shardings(
    tx: Any, params: Tree, param_shardings: Tree, *, split: str | tuple[str, ...] | None = None
) -> Tree:
    """A sharding for each array of `tx.init(params)`, for `out_shardings` or an Orbax restore.

    State that is shaped like a parameter gets that parameter's sharding, less any axes that it is
    summed over. The rest is replicated. What `offload` holds stays in host memory.

    Args:
        tx: The transformation.
        params: The parameters, or `jax.ShapeDtypeStruct`s in their place.
        param_shardings: A `Sharding` or `PartitionSpec` for each parameter, or a prefix of that
            tree. It need not be how the parameters are really placed.
        split: A mesh axis, or several, to spread each array over as well, along the first of its
            axes that divides. An array with none stays as it was.

    Examples:
        >>> from jax.sharding import PartitionSpec as P
        >>> specs = optx.state_shardings(optx.adamw(1e-3), jnp.zeros((8, 4)), P("data"))
        >>> specs["adamw"].slots["mu"] == P("data"), specs["adamw"].steps == P()
        (True, True)
    """
    layout = Layout(params)
    arrays = layout.select(is_array)
    given = layout.spread(param_shardings, "state_shardings: param_shardings", arrays)
    for i, sharding in given.items():
        if sharding is not None and not isinstance(sharding, Sharding | PartitionSpec):
            raise TypeError(
                f"state_shardings: param_shardings must hold a Sharding or PartitionSpec at "
                f"{layout.show(i)}, got {type(sharding).__name__}. For an array, pass its "
                ".sharding."
            )
    sharded = {i: arrays[i] for i, sharding in given.items() if sharding is not None}
    replicated = next((_with_spec(s, ()) for s in given.values() if s is not None), None)
    if split is not None:
        _check_split(split, replicated)

    types, state = trace_init(as_link("state_shardings: tx", tx), params)
    paths = [path for path, x in flatten_with_paths(state) if x is not None]
    unsplit, shardings = bookkeeping(state), []
    for path, x, owner in zip(paths, types, owners(state, layout, sharded)):
        sharding = replicated
        if owner is not None and is_reduction(x.shape, arrays[owner].shape):
            sharding = _reduced(given[owner], x.shape, arrays[owner].shape)
        elif owner is not None and x.shape[1:] == arrays[owner].shape:  # a stack of past values
            sharding = _with_spec(given[owner], (None, *_axes_of(given[owner])))
        if split is not None and path not in unsplit:
            sharding = _split(sharding, x.shape, axis_names(split))
        if is_host_type(x):
            sharding = _on_host(sharding)
        shardings.append(sharding)
    return jax.tree.unflatten(jax.tree.structure(state), shardings)


def _on_host(sharding: Placement) -> Placement:
    # A bare spec cannot name host memory, so join it to the current mesh if there is one.
    if isinstance(sharding, PartitionSpec) and not jax.sharding.get_abstract_mesh().empty:
        sharding = NamedSharding(current_mesh(), sharding)
    return sharding.with_memory_kind("pinned_host") if isinstance(sharding, Sharding) else sharding


def _check_split(split: str | tuple[str, ...], sharding: Placement) -> None:
    if not all(isinstance(name, str) for name in axis_names(split)):
        raise TypeError(
            f"state_shardings: split must be a mesh axis's name, or a tuple of them, got {split!r}."
        )
    known = list(_axis_sizes(sharding))
    if unknown := [name for name in axis_names(split) if name not in known]:
        raise ValueError(f"state_shardings: split={unknown[0]!r} is not among the axes {known}.")


def _axis_sizes(sharding: Placement) -> dict[Hashable, int]:
    if isinstance(sharding, NamedSharding):
        return dict(sharding.mesh.shape)
    if isinstance(sharding, PartitionSpec) and not jax.sharding.get_abstract_mesh().empty:
        return dict(jax.sharding.get_abstract_mesh().shape)
    raise ValueError(
        "state_shardings: split needs a mesh. Pass NamedShardings as param_shardings, or "
        "PartitionSpecs under jax.set_mesh."
    )


def _axes_of(sharding: Placement) -> tuple[Hashable, ...]:
    return tuple(sharding if isinstance(sharding, PartitionSpec) else getattr(sharding, "spec", ()))


def _reduced(sharding: Placement, shape: tuple[int, ...], full: tuple[int, ...]) -> Placement:
    """A parameter's sharding, adapted to an array that is its sum over some axes."""
    if shape == full:
        return sharding
    return _with_spec(sharding, [a if n > 1 else None for a, n in zip(_axes_of(sharding), shape)])


def _split(sharding: Placement, shape: tuple[int, ...], names: tuple[Hashable, ...]) -> Placement:
    """`sharding`, with one axis of `shape` spread over those of `names` that it does not use."""
    sizes = _axis_sizes(sharding)
    axes = [
        axis_names(entry) for entry in (*_axes_of(sharding), *[None] * len(shape))[: len(shape)]
    ]
    unused = tuple(name for name in names if not any(name in entry for entry in axes))
    # Prefer an axis that is not split yet. Among those, prefer the first, which keeps each row of
    # 8-bit codes on the same device as its scale.
    for i in sorted(range(len(shape)), key=lambda i: bool(axes[i])):
        if unused and shape[i] % math.prod(sizes[name] for name in axes[i] + unused) == 0:
            axes[i] += unused
            return _with_spec(sharding, [entry or None for entry in axes])
    return sharding


def _with_spec(sharding: Placement, axes: Sequence[Hashable]) -> Placement:
    """A placement of the same kind as `sharding`, with these mesh axes."""
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec(*axes), memory_kind=sharding.memory_kind)
    return PartitionSpec(*axes) if isinstance(sharding, PartitionSpec) else sharding
