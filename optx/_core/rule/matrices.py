"""A step in three stages: each leaf hands over matrices, they are mapped, and each leaf goes on."""

import collections
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TypeVar

import jax
from jax import lax

from optx._core.backend.dispatch import Serializer, dispatch
from optx._core.backend.sharding import automatically_sharded, is_explicit
from optx._core.backend.spread import mesh_of, usable_mesh
from optx._core.rule.hooks import Matrices, RuleHooks
from optx._core.rule.hyper import Hyper, extended
from optx._core.rule.kernels import Leaf, Selection
from optx._core.rule.stacks import map_matrices

T = TypeVar("T")


def in_stages(
    rule: type[RuleHooks],
    select: Callable[[int, Leaf], Selection | None],
    finish: Callable[[dict[int, Leaf]], dict[int, T]],
    leaves: dict[int, Leaf],
    templates: dict[int, T],
    shared: Hyper,
    in_parts: Collection[int] = (),
) -> dict[int, T]:
    """`finish(leaves)`, once each leaf's `h` holds the results for the matrices that it selected.

    Its results are sharded like `templates`. The stages are one region for the compiler to shard,
    since on an explicit mesh all that passed between two regions would need a sharding of its own.
    """

    def run(leaves: dict[int, Leaf], shared: Hyper) -> dict[int, T]:
        tasks: dict[tuple[int, str], Matrices] = {}
        ready = {}
        for i, leaf in leaves.items():
            selected, stored, added = select(i, leaf) or Selection({}, leaf.stored, Hyper())
            ready[i] = replace(leaf, stored=stored, h=extended(leaf.h, vars(added)))
            tasks |= {(i, name): task for name, task in selected.items()}
        # A loop over the first axis says that a leaf's layers do not depend on each other.
        looped = [
            k for k, x in tasks.items() if k[0] in in_parts and jax.tree.leaves(x)[0].ndim > 2
        ]
        results = map_matrices(rule, {k: x for k, x in tasks.items() if k not in looped}, shared)
        for key in looped:
            results |= lax.map(lambda task: map_matrices(rule, task, shared), {key: tasks[key]})
        for (i, name), result in results.items():
            ready[i] = replace(ready[i], h=extended(ready[i].h, {name: result}))
        return finish(ready)

    def one_by_one(leaves: dict[int, Leaf], shared: Hyper) -> dict[int, T]:
        results = run({i: leaf for i, leaf in leaves.items() if i not in large}, shared)
        for i in large:
            results |= run({i: replace(leaves[i], g=order.wait(leaves[i].g))}, shared)
            order.done(leaves[i].g, jax.tree.leaves(results[i]))
        return results

    order, mesh = Serializer(enabled=True), getattr(shared, "mesh", None)
    large = [i for i, leaf in leaves.items() if leaf.g is not None and order.covers(leaf.g)]
    if (
        large
        and not in_parts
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
