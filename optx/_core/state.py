"""The state as a step sees it.

The caller holds trees shaped like the parameters, perhaps inside Flax's boxes. At the edge of a
step they are checked and unpacked into `Arrays`, and afterwards they are packed as they came. Every
walk here follows the links, and so never enters another library's state, which may hold optx's
records.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._arrays.arithmetic import zero_infinities
from optx._arrays.backends.dispatch import after, cond
from optx._arrays.sharding import cast_like, in_order, on_device, vary_like
from optx._config.arguments import Tree
from optx._core.branches import collective_cond
from optx._core.flow import Flow
from optx._core.link import Link, Sequential
from optx._core.plan import REINITIALISE
from optx._core.records import (
    DECLARATIONS,
    Record,
    State,
    is_record,
    nested_states,
    param_trees,
    walk,
    with_trees,
)
from optx._trees.boxes import refit_boxes
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, map_leaves


def map_records(
    links: Sequential,
    edit: Callable[..., Record],
    *states: State,
    on_foreign: Callable[..., Record] = lambda link, record, *others: record,
    enter_closed: bool = True,
) -> State:
    """Calls `edit(link, *records)` on each of optx's records, and `on_foreign` on other state."""

    def inside(part: Sequential, *nested: State) -> State:
        return map_records(part, edit, *nested, on_foreign=on_foreign, enter_closed=enter_closed)

    def visit(link: Link, *records: Record) -> Record:
        parts, first = link._parts(), records[0]
        if link._record is object:
            return on_foreign(link, *records)
        if not is_record(first):  # a named chain's dict, or None
            return inside(parts[None], *records) if parts else first
        declared = DECLARATIONS[type(first)]
        if declared.closed and not enter_closed:
            return first
        new = {k: inside(x, *(nested_states(r)[k] for r in records)) for k, x in parts.items()}
        if declared.inner is not None:
            return edit(link, *records)._replace(**{declared.inner: new[None]})
        return edit(link, *records)._replace(**{declared.groups: new} if declared.groups else {})

    return {k: visit(link, *(state[k] for state in states)) for k, link in links.by_name.items()}


def unpack(links: Sequential, layout: Layout, state: State) -> State:
    """The caller's state, checked against the links, with `Arrays` in place of its trees."""

    def read(link: Link, record: Record) -> Record:
        noun = f"state of {link._name}"
        return with_trees(record, {k: layout.read(x, noun) for k, x in param_trees(record).items()})

    check_structure(links, state)
    return map_records(links, read, state)


def pack(links: Sequential, layout: Layout, new: State, given: State) -> State:
    """The state after a step, with the structure of the one that the caller gave."""

    def write(link: Link, record: Record, old: Record) -> Record:
        trees, arrays = param_trees(old), param_trees(record)
        return with_trees(record, {k: layout.write(x, arrays[k]) for k, x in trees.items()})

    return map_records(links, write, new, given)


def pack_first(links: Sequential, layout: Layout, state: State) -> State:
    """The state that `init` returns, with trees like the parameters."""

    def tree(arrays: Arrays) -> Tree:
        if all(x.shape == jnp.shape(layout.leaves[i]) for i, x in arrays.items()):
            return layout.build(arrays)
        return refit_boxes(layout.build(arrays), layout.tree)

    def build(link: Link, record: Record) -> Record:
        return with_trees(record, {k: tree(x) for k, x in param_trees(record).items()})

    return map_records(links, build, state)


def check_structure(links: Sequential, state: State) -> None:
    if not links.matches(state):
        found = f"keys {list(state)[:8]}" if isinstance(state, dict) else type(state).__name__
        raise ValueError(
            f"Expected the state of {list(links.by_name)}, a dict with those keys, "
            f"but got {found}. {REINITIALISE}"
        )
    for name, link in links.by_name.items():
        if not isinstance(state[name], link._record):
            raise ValueError(
                f"Expected the state of {link._name} under {name!r}, but got a "
                f"{type(state[name]).__name__}. {REINITIALISE}"
            )
        if parts := link._parts():
            nested = nested_states(state[name])
            if nested.keys() != parts.keys():
                raise ValueError(
                    f"Expected the state of groups {list(parts)}, but got that of "
                    f"{list(nested)}. {REINITIALISE}"
                )
            for label, part in parts.items():
                check_structure(part, nested[label])


def clock_of(state: Tree) -> Array | None:
    """The sum of the counters of the rules and of other libraries' links, for rounding noise.

    A guard's counters are left out, since they may differ between replicas, which must all round
    alike.
    """
    counts = [x.astype(jnp.uint32) for x in _counts(state)]
    return sum(counts[1:], counts[0]) if counts else None


def _counts(state: Tree) -> Iterator[Array]:
    for _, node in walk(state):
        is_rule = is_record(node) and "age" in node._fields
        for x in jax.tree.leaves((node.steps, node.age)) if is_rule else [node]:
            if isinstance(x, Array | np.ndarray) and not x.ndim and x.dtype in (np.int32, np.int64):
                yield on_device(jnp.asarray(x))


def with_first_weights(links: Sequential, state: State, flow: Flow, syncs: bool = False) -> State:
    """On the first step, fills each copy of the weights, such as an average, with the parameters.

    The copies that `init` made will not do, because the weights may have been loaded since. The
    frozen part of a leaf is filled on every step, because the user may have set it, as in pruning.

    This runs ahead of every link, and makes the links wait for it. A link that read the old
    parameters for itself would force a copy of them on every step, since the new ones are written
    in their place.

    A wrapper whose record is `closed` calls this for the state inside it.
    """
    params, done = flow.params, list[Array]()
    # A sync between replicas is a real branch, for which a select's result would be written out.
    choose = collective_cond if syncs else cond

    def fill(link: Link, record: Record) -> Record:
        if (path := DECLARATIONS[type(record)].copy(record)) is None:
            return record
        kept = param_trees(record)[path]
        old = {i: x for i, x in kept.items() if i in params and x.shape == params[i].shape}

        def take() -> tuple[Arrays, Array]:
            return map_leaves(lambda x, p: as_copy(record, x, p), old, params), record.steps * 0

        new, steps = choose(record.is_new(), take, lambda: (old, record.steps))
        done.append(steps)
        new = flow.plan.unless_frozen(new, lambda i: as_copy(record, old[i], params[i]))
        return with_trees(record, {path: kept | new})

    def wait(x: Array | None) -> Array | None:
        return in_order(done, [x])[1][0] if syncs and x is not None else after(done, x)

    def waiting(link: Link, record: Record) -> Record:
        fields = (k for k in ("steps", "age", "pinned_rate") if k in record._fields)
        return record._replace(**{k: wait(getattr(record, k)) for k in fields})

    state = map_records(links, fill, state, enter_closed=False)
    return map_records(links, waiting, state, enter_closed=False) if done else state


def as_copy(record: Record, old: Array, param: Array) -> Array:
    """A parameter in the form in which `record` keeps `old`. A rule sees an infinite one as 0."""
    return _copy(old, param, hasattr(record, "slots"))


@functools.partial(jax.jit, static_argnums=2)
def _copy(old: Array, param: Array, is_finite: bool) -> Array:
    param = zero_infinities(param) if is_finite else param
    return jnp.copy(vary_like(cast_like(param, old), [old]))
