"""Regroups a traced step by leaf, for `offload` and `fused`.

A step is traced link by link, so the operations on one parameter are scattered through it.
`offload` wants to finish one parameter before it fetches the next, and `fused` wants one loop for
each. `split` therefore sorts the operations into one function for each leaf, and a `Scheduler` runs
those.

Arrays that meet in an operation belong to one leaf. Scalars, and operations on several leaves such
as a norm, belong to the tree as a whole. A new stage starts wherever the tree has to wait for the
leaves:

    chain(adamw, clip_by_global_norm)
    stage 0     tree: the rate and the bias corrections     each leaf: AdamW
    stage 1     tree: the norm and the clip's factor        each leaf: scale, and add to p
"""

import abc
import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from optx._arrays.scopes import Mark
from optx._compile.jaxprs import (
    Program,
    bind,
    compute,
    evaluate,
    has_axes,
    job_of,
    name_of,
    read,
    signature,
    variables,
)


@dataclasses.dataclass(frozen=True, eq=False)
class LeafFunction:
    """All that one stage does to one leaf.

    Two are equal if they do the same operations on the same types, so that a model's many similar
    leaves can share one trace or one native loop.
    """

    inputs: list[Var]
    eqns: list[JaxprEqn]
    outputs: list[Var]

    @functools.cached_property
    def _key(self) -> Hashable:
        """The function, with each variable replaced by its number in order of appearance."""
        numbers = {var: i for i, var in enumerate(self.inputs)}
        steps = []
        for eqn in self.eqns:
            operands = (numbers[x] if isinstance(x, Var) else x for x in eqn.invars)
            steps.append(signature(eqn, operands))
            numbers.update(zip(eqn.outvars, range(len(numbers), len(numbers) + len(eqn.outvars))))
        return *(var.aval for var in self.inputs), *steps, *(numbers[x] for x in self.outputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LeafFunction) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class Stage(NamedTuple):
    """Operations for the whole tree, and then leaf functions that are independent."""

    tree: list[JaxprEqn]  # these run first
    leaves: list[LeafFunction]


def split(
    program: Program, for_tree: Callable[[JaxprEqn], bool] = lambda eqn: False
) -> list[Stage]:
    """Sorts a program's operations into stages.

    Branches, and operations for which `for_tree` is true, go to the tree even if they touch only
    one leaf.
    """
    eqns = program.eqns
    leaf_of = _leaves(eqns, lambda eqn: name_of(eqn) == "cond" or for_tree(eqn))
    maker = {var: i for i, eqn in enumerate(eqns) for var in eqn.outvars}
    sources = [[maker[x] for x in variables(eqn.invars) if x in maker] for eqn in eqns]
    stage_of = _stage_numbers(eqns, sources, leaf_of)

    places = list(zip(stage_of, leaf_of))
    # A leaf function must return whatever is used outside it.
    exported = set(variables(program.outputs))
    parts = collections.defaultdict(list)
    for place, eqn in zip(places, eqns):
        parts[place].append(eqn)
        exported.update(
            x for x in variables(eqn.invars) if x in maker and places[maker[x]] != place
        )

    stages = [Stage([], []) for _ in range(max(stage_of, default=-1) + 1)]
    for (number, leaf), part in parts.items():
        if leaf is None:
            stages[number].tree.extend(part)
            continue
        made_here = dict.fromkeys(var for eqn in part for var in eqn.outvars)
        used = dict.fromkeys(x for eqn in part for x in variables(eqn.invars))
        inputs = [var for var in used if var not in made_here]
        outputs = [var for var in made_here if var in exported]
        stages[number].leaves.append(LeafFunction(inputs, part, outputs))
    return stages


def _leaves(eqns: list[JaxprEqn], for_tree: Callable[[JaxprEqn], bool]) -> list[Var | None]:
    """For each operation, an array that stands for its leaf, or None if it belongs to the tree.

    This is a union-find over the arrays. An operation with one array as its result joins that array
    and its operands into one leaf.
    """
    parent: dict[Var, Var] = {}

    def find(var: Var) -> Var:
        while var in parent:
            parent[var] = parent.get(parent[var], parent[var])  # halves the path for next time
            var = parent[var]
        return var

    arrays = [
        [x for x in (*e.invars, *e.outvars) if isinstance(x, Var) and has_axes(x)] for e in eqns
    ]
    for eqn, group in zip(eqns, arrays):
        if len(eqn.outvars) == 1 and has_axes(eqn.outvars[0]) and job_of(eqn) != Mark.WAIT:
            first, *others = dict.fromkeys(map(find, group))
            parent.update(dict.fromkeys(others, first))
    leaves = [set(map(find, group)) for group in arrays]
    return [
        found.pop() if len(found) == 1 and not eqn.effects and not for_tree(eqn) else None
        for eqn, found in zip(eqns, leaves)
    ]


def _stage_numbers(
    eqns: list[JaxprEqn], sources: list[list[int]], leaf_of: list[Var | None]
) -> list[int]:
    """The stage of each operation. `sources` lists the operations whose results each one uses.

    The tree's operations run as early as they can, and a leaf's as late as they can. That gathers a
    leaf's work into few functions, so that few arrays are kept between stages.
    """

    def wait(source: int, user: int) -> bool:
        """Whether `user` must be in a later stage than `source`."""
        return leaf_of[source] is not None and leaf_of[source] is not leaf_of[user]

    stages: list[int] = []
    last_effect = 0  # effects, such as prints and collectives, keep their order
    for i, eqn in enumerate(eqns):
        stage = max([stages[source] + wait(source, i) for source in sources[i]], default=0)
        if eqn.effects:
            stage = last_effect = max(stage, last_effect)
        stages.append(stage)

    latest: dict[int, int] = {}
    for i in reversed(range(len(eqns))):
        if leaf_of[i] is not None:
            stages[i] = latest.get(i, stages[i])
        for source in sources[i]:
            limit = stages[i] - wait(source, i)
            latest[source] = min(limit, latest.get(source, limit))
    return stages


class Scheduler(abc.ABC):
    """Runs the stages of one jaxpr in order. A subclass decides how the leaves are run."""

    def __init__(self) -> None:
        # Leaves that are treated alike share one trace.
        self._jitted = functools.cache(_jitted)

    @abc.abstractmethod
    def __call__(self, jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
        """Arranges `jaxpr` in stages, and runs them."""

    @abc.abstractmethod
    def for_branches(self, cond: JaxprEqn) -> "Scheduler":
        """A new scheduler for the jaxprs inside `cond`."""

    @abc.abstractmethod
    def run_leaves(self, leaves: list[LeafFunction], values: dict[Var, Array]) -> None:
        """Adds the results of one stage's leaves to `values`."""

    def run(self, program: Program, stages: list[Stage], args: Sequence[Array]) -> list[Array]:
        values = program.constants | dict(zip(program.inputs, args))
        for stage in stages:
            evaluate(stage.tree, values, self.tree_step)
            self.run_leaves(stage.leaves, values)
        return [read(values, x) for x in program.outputs]

    def tree_step(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        """Runs one of the tree's operations. Each side of a branch is scheduled in its turn."""
        if eqn.primitive.name != "cond" or eqn.params.get("branches_platforms"):
            return bind(eqn, args)
        # The branches close over their arrays. Under `shard_map`, a replicated array that was
        # passed as an operand would be typed as varying wherever the index does.
        scheduler = self.for_branches(eqn)
        branches = [functools.partial(scheduler, x, *args[1:]) for x in eqn.params["branches"]]
        with eqn.ctx.manager:
            return lax.switch(args[0], branches)


def _jitted(leaf: LeafFunction) -> Callable[..., list[Array]]:
    @jax.jit
    def step(*inputs: Array) -> list[Array]:
        return compute(leaf.eqns, dict(zip(leaf.inputs, inputs)), leaf.outputs)

    return step
