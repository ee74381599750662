"""The matrix stage of a rule such as Muon or SOAP.

Each leaf hands over some matrices, `map_matrix` runs on stacks of them, and each leaf then goes on
with the results in its `h`. A step can have that stage twice: before `apply`, and in the occasional
`refresh_slots` after it.
"""

import collections
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

import jax
from jax import Array, lax

from optx._arrays.backends.dispatch import Serializer, dispatch
from optx._arrays.rounding import fold
from optx._arrays.sharding import automatically_sharded, is_explicit, is_placed_by_compiler
from optx._arrays.slots import Slots, Stored
from optx._compile.meshes import placed_like
from optx._core.flow import Flow
from optx._core.rule.hooks import Hyper, Matrices, RuleHooks, extended
from optx._core.rule.kernels import Leaf, jit_if_builtin, widened
from optx._core.rule.stacks import map_matrices, mesh_of, usable_mesh
from optx._trees.leaves import is_none

T = TypeVar("T")


class Selection(NamedTuple):
    """A leaf's work for `map_matrix`, its slots so far, and what it has set on `h`."""

    tasks: dict[str, Matrices]
    stored: Stored
    added: Hyper


def applied(
    rule: type[RuleHooks],
    select: Callable[[Leaf], Selection],
    apply: Callable[[dict[int, Leaf]], dict[int, tuple[Array, Stored]]],
    flow: Flow,
    leaves: dict[int, Leaf],
    shared: Hyper,
    by_layer: Collection[int] | None,
) -> dict[int, tuple[Array, Stored]]:
    """Each leaf's update and its new slots."""
    templates = {i: (leaf.g, leaf.stored) for i, leaf in leaves.items()}
    results = _in_stages(rule, select, apply, leaves, templates, shared, by_layer)
    if flow.exit.is_exact:  # adding an update to its parameter will place it
        return results
    like = {i: (x.g if x.p is None else x.p, results[i][1]) for i, x in leaves.items()}
    return _placed(results, like, shared)


def refreshed(
    rule: type[RuleHooks],
    is_due: Array,
    flow: Flow,
    leaves: dict[int, Leaf],
    rows: dict[int, Stored],
    shared: Hyper,
) -> dict[int, Stored]:
    """The new slots in `rows`, after `refresh_slots` if that is due."""

    def finish(leaves: dict[int, Leaf]) -> dict[int, Stored]:
        return {i: refresh_leaf(rule, leaf) for i, leaf in leaves.items()}

    def refresh() -> dict[int, Stored]:
        # On a skipped step this is not run at all, so it has nothing to undo.
        given = {
            i: Leaf(None, None, rows[i], x.h, None if x.key is None else fold(x.key, 1), None)
            for i, x in leaves.items()
        }
        return _in_stages(
            rule, functools.partial(select_for_refresh, rule), finish, given, rows, shared
        )

    before = {i: leaf.stored for i, leaf in leaves.items()}
    return _placed(flow.when(is_due, refresh, rows, costly=True), before, shared)


def _placed(x: T, templates: T, shared: Hyper) -> T:
    """Results of matrix products, sharded as `templates` are where the compiler would choose."""

    def place(x: Array | None, template: Array) -> Array | None:
        is_free = is_placed_by_compiler(template) or getattr(shared, "mesh", None) is not None
        if (
            x is None
            or not isinstance(template, Array)
            or not is_free
            or is_explicit((x, template))
        ):
            return x
        return placed_like(x, template)

    return jax.tree.map(place, x, templates, is_leaf=is_none)


def _in_stages(
    rule: type[RuleHooks],
    select: Callable[[Leaf], Selection],
    finish: Callable[[dict[int, Leaf]], dict[int, T]],
    leaves: dict[int, Leaf],
    templates: dict[int, T],
    shared: Hyper,
    by_layer: Collection[int] | None = None,
) -> dict[int, T]:
    """`finish(leaves)`, once each leaf's `h` holds the results for the matrices that it selected.

    Its results are sharded like `templates`. The stages are one region for the compiler to shard,
    since on an explicit mesh all that passed between two regions would need a sharding of its own.

    `by_layer` is the plan's: if it is not None, the step will be cut along those leaves' first
    axes.
    """

    def run(leaves: dict[int, Leaf], shared: Hyper) -> dict[int, T]:
        tasks: dict[tuple[int, str], Matrices] = {}
        ready = {}
        for i, leaf in leaves.items():
            selected, stored, added = select(leaf)
            ready[i] = leaf._replace(stored=stored, h=extended(leaf.h, vars(added)))
            tasks |= {(i, name): task for name, task in selected.items()}
        # A loop over the first axis says that a leaf's layers do not depend on each other.
        looped = [
            k
            for k, x in tasks.items()
            if k[0] in (by_layer or ()) and jax.tree.leaves(x)[0].ndim > 2
        ]
        results = map_matrices(rule, {k: x for k, x in tasks.items() if k not in looped}, shared)
        for key in looped:
            results |= lax.map(lambda task: map_matrices(rule, task, shared), {key: tasks[key]})
        for (i, name), result in results.items():
            ready[i] = ready[i]._replace(h=extended(ready[i].h, {name: result}))
        return finish(ready)

    def one_by_one(leaves: dict[int, Leaf], shared: Hyper) -> dict[int, T]:
        results = run({i: leaf for i, leaf in leaves.items() if i not in large}, shared)
        for i in large:
            results |= run({i: leaves[i]._replace(g=order.wait(leaves[i].g))}, shared)
            order.done(leaves[i].g, jax.tree.leaves(results[i])[::-1])  # the update comes last
        return results

    order, mesh = Serializer(enabled=True), getattr(shared, "mesh", None)
    large = [i for i, leaf in leaves.items() if leaf.g is not None and order.covers(leaf.g)]
    if (
        large
        and by_layer is None
        and not any(usable_mesh(leaf.g, mesh) or is_explicit(leaf) for leaf in leaves.values())
    ):
        return dispatch(lambda end: run if end.stacks_large_leaves else one_by_one, leaves, shared)

    by_mesh: dict[object, dict[int, Leaf]] = collections.defaultdict(dict)
    for i, leaf in leaves.items():
        by_mesh[next(map(mesh_of, jax.tree.leaves(templates[i])), None)][i] = leaf
    results: dict[int, T] = {}
    for group in by_mesh.values():
        results |= automatically_sharded(run, {i: templates[i] for i in group}, group, shared)
    return results


@jit_if_builtin
def refresh_leaf(rule: type[RuleHooks], leaf: Leaf) -> Stored:
    def compute(leaf: Leaf) -> Stored:
        slots = leaf.slots()
        rule.refresh_slots(slots, leaf.h)
        return slots._stored

    return automatically_sharded(compute, leaf.stored, leaf)


@jit_if_builtin
def select_for_apply(rule: type[RuleHooks], leaf: Leaf) -> Selection:
    leaf = widened(rule, leaf)
    return _select(rule, functools.partial(rule.matrices_for_apply, leaf.g, leaf.p), leaf)


@jit_if_builtin
def select_for_refresh(rule: type[RuleHooks], leaf: Leaf) -> Selection:
    return _select(rule, rule.matrices_for_refresh, leaf)


def _select(rule: type[RuleHooks], hook: Callable[[Slots, Hyper], object], leaf: Leaf) -> Selection:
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
