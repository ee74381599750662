"""A rule's hooks for matrices on one leaf. Each is jitted, so it is traced once for each shape."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from optx._arrays.sharding import automatically_sharded
from optx._arrays.slots import Slots, Stored
from optx._core.rule.hyper import Hyper
from optx._core.rule.kernels import Leaf, jit_if_ours, widened
from optx._matrix.hooks import Matrices, MatrixHooks


class Selection(NamedTuple):
    """A leaf's work for `map_matrix`, its slots so far, and what it has set on `h`."""

    tasks: dict[str, Matrices]
    stored: Stored
    added: Hyper


@jit_if_ours
def refresh_leaf(rule: type[MatrixHooks], leaf: Leaf) -> Stored:
    def compute(leaf: Leaf) -> Stored:
        slots = leaf.slots()
        rule.refresh_slots(slots, leaf.h)
        return slots._stored

    return automatically_sharded(compute, leaf.stored, leaf)


@jit_if_ours
def select_for_apply(rule: type[MatrixHooks], leaf: Leaf) -> Selection:
    leaf = widened(rule, leaf)
    return _select(rule, functools.partial(rule.matrices_for_apply, leaf.g, leaf.p), leaf)


@jit_if_ours
def select_for_refresh(rule: type[MatrixHooks], leaf: Leaf) -> Selection:
    return _select(rule, rule.matrices_for_refresh, leaf)


def _select(
    rule: type[MatrixHooks], hook: Callable[[Slots, Hyper], object], leaf: Leaf
) -> Selection:
    slots, h = leaf.slots(), leaf.h
    before = dict(vars(h))
    tasks = hook(slots, h)
    if not isinstance(tasks, dict) or not all(map(_is_matrices, tasks.values())):
        raise ValueError(
            f"{rule.__name__} must hand over a dict in which each value is an array with at least "
            f"two axes, or a tuple of them that differ only in their last two; got {tasks!r}."
        )
    added = {k: v for k, v in vars(h).items() if k not in before or v is not before[k]}
    return Selection(tasks, slots._stored, Hyper(**added))


def _is_matrices(task: object) -> bool:
    arrays = task if isinstance(task, tuple) else (task,)
    are_matrices = all(isinstance(x, Array) and x.ndim >= 2 for x in arrays)
    return are_matrices and len({x.shape[:-2] for x in arrays}) == 1
