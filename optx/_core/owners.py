"""Which parameter each array of a state belongs to."""

from collections.abc import Mapping

import jax.numpy as jnp

from optx._config.arguments import Tree
from optx._core.records import DECLARATIONS, param_paths, records_with_paths
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves
from optx._trees.paths import Path, flatten_with_paths


def owners(state: Tree, layout: Layout, params: Leaves) -> list[int | None]:
    """For each of `jax.tree.leaves(state)`, the position of its parameter, if it has one."""
    positions = {path: i for i, path in enumerate(layout.paths) if params[i] is not None}
    declared, fields = param_paths(state), bookkeeping(state)

    def owner(path: Path, shape: tuple[int, ...]) -> int | None:
        if path in declared:
            return positions.get(declared[path])
        if path in fields:
            return None
        return _guess(path, shape, positions, params)

    return [owner(path, jnp.shape(x)) for path, x in flatten_with_paths(state) if x is not None]


def bookkeeping(state: Tree) -> set[Path]:
    """The paths of what optx's records hold for no one parameter: counters, rates and histories."""
    return {
        (*root, field, *path)
        for root, node in records_with_paths(state)
        for field, value in node._asdict().items()
        if field not in DECLARATIONS[type(node)].fields
        for path, _ in flatten_with_paths(value)
    }


def _guess(
    path: Path, shape: tuple[int, ...], positions: Mapping[Path, int], params: Leaves
) -> int | None:
    """Another library's state declares nothing, so take the longest ending of `path` that fits."""
    endings = (path[start:] for start in range(len(path) + 1))
    candidates = (positions[ending] for ending in endings if ending in positions)
    return next((i for i in candidates if is_reduction(shape, params[i].shape)), None)


def is_reduction(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    """Whether `shape` is `full`, perhaps summed over some axes."""
    return len(shape) == len(full) and all(n in (1, whole) for n, whole in zip(shape, full))
