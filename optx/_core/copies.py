"""Copies of the weights in a state, such as an average or slow weights.

The first step fills them with the parameters that it is given, which may have been loaded after
`init`. It does so ahead of every link, and makes them wait. A link that read the old parameters
for itself would force a copy of them on every step, since the new ones are written in their place.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import zero_infinities
from optx._arrays.backends.dispatch import after, collective_cond, cond
from optx._arrays.sharding import cast_like, in_order, vary_like
from optx._config.arguments import Tree
from optx._core.flow import Extension, Flow, RunStep
from optx._core.link import Sequential
from optx._core.order import Trait
from optx._core.records import DECLARATIONS, Record, is_record
from optx._core.rule.rule import LeafRule, subclasses
from optx._core.rule.state import RuleState
from optx._trees.leaves import Leaves, map_leaves, mask_leaves


def copy_in(node: Record) -> Tree:
    """The record's copy of the weights, or None."""
    if isinstance(node, RuleState):
        return node.slots.get(_slot_of(node))
    field = DECLARATIONS[type(node)].copy
    return None if field is None else getattr(node, field)


def with_copy(node: Record, tree: Tree) -> Record:
    if isinstance(node, RuleState):
        return node._replace(slots=node.slots | {_slot_of(node): tree})
    return node._replace(**{str(DECLARATIONS[type(node)].copy): tree})


def _slot_of(state: RuleState) -> str:
    """A state does not say which rule made it, but the names of its scalars do."""
    rules = (x for x in subclasses(LeafRule) if x._scalars().keys() == state.scalars.keys())
    return next(filter(None, (x._weights_slot for x in rules)), "")


def in_place_of(node: Record, old: Array, param: Array) -> Array:
    """A parameter as the record keeps it. A rule sees an infinite one as 0."""
    return _copy(old, param, isinstance(node, RuleState))


class FirstStep(Extension):
    @staticmethod
    def around_step(
        run: RunStep, links: Sequential, flow: Flow, state: Tree
    ) -> tuple[Leaves, Tree]:
        return run(flow, with_first_weights(flow, state, links.having(Trait.SYNCS)))


FIRST_STEP = FirstStep()


def with_first_weights(flow: Flow, state: Tree, syncs: bool = False) -> Tree:
    """A wrapper whose record is `closed` calls this for the state inside it."""
    done: list[Array] = []
    # A sync between replicas is a real branch, for which a select's result would be written out.
    choose = collective_cond if syncs else cond

    def wait(x: Array | None) -> Array | None:
        return in_order(done, [x])[1][0] if syncs and x is not None else after(done, x)

    def taken(node: Record) -> Record:
        if (tree := copy_in(node)) is None:
            return node
        old = flow.layout.read(tree, "weights in the state")
        old = mask_leaves(old, map_leaves(lambda x, p: x.shape == p.shape, old, flow.params))

        def take() -> tuple[Leaves, Array]:
            return map_leaves(
                functools.partial(in_place_of, node), old, flow.params
            ), node.steps * 0

        new, steps = choose(node.is_new(), take, lambda: (old, node.steps))
        done.append(steps)
        return with_copy(node, flow.layout.write(tree, new))

    def waiting(node: Record) -> Record:
        fields = (k for k in ("steps", "age", "pinned_rate") if k in node._fields)
        return node._replace(**{k: wait(getattr(node, k)) for k in fields})

    state = _for_each_record(taken, state)
    return _for_each_record(waiting, state) if done else state


def _for_each_record(edit: Callable[[Record], Record], state: Tree) -> Tree:
    def visit(node: Tree) -> Tree:
        if not is_record(node) or (declared := DECLARATIONS[type(node)]).closed:
            return node
        fields = filter(None, (declared.inner, declared.groups))
        return edit(node)._replace(**{k: _for_each_record(edit, getattr(node, k)) for k in fields})

    return jax.tree.map(visit, state, is_leaf=is_record)


@jax.jit(static_argnums=2)
def _copy(old: Array, param: Array, is_finite: bool) -> Array:
    param = zero_infinities(param) if is_finite else param
    return jnp.copy(vary_like(cast_like(param, old), [old], None))
