"""The caller's keywords, for a foreign link that sees only some of the parameters.

After `freeze({"a": True, "b": False})`, L-BFGS gets the parameters `{"a": None, "b": b}`. So its
`grad=` has to lose `"a"` too, and its `value_fn=` has to get `"a"` back before it runs the model.
"""

import functools
import inspect
from collections.abc import Callable, Mapping

import jax

from optx._config.arguments import Tree
from optx._core.flow import Extension, Flow
from optx._trees.layout import Layout
from optx._trees.leaves import combine, is_trainable, mask_leaves, present


class Routed(Extension):
    """Says that `masked` or `partition` chose these leaves, and has dealt with the keywords."""


def flow_for_part(flow: Flow, own: list[bool], masks_extra: bool) -> Flow:
    """`flow` cut down to some leaves; with `masks_extra`, in its parameter-shaped keywords too."""
    extra = flow.extra
    if masks_extra:
        extra = {name: _cut_down(value, flow.layout, own) for name, value in extra.items()}
    return flow.restricted(own).replace(extra=extra).extended(Routed())


def _cut_down(tree: Tree, layout: Layout, keep: list[bool]) -> Tree:
    """`tree` with only some leaves if it is laid out like the parameters, else `tree` itself."""
    own = Layout(tree)
    return own.build(mask_leaves(own.leaves, keep)) if own.paths == layout.paths else tree


def keywords_for(flow: Flow, seen: list[bool]) -> Mapping[str, object]:
    """`flow.extra` for a link that gets None in place of the leaves that are not `seen`."""
    layout = flow.layout
    if seen == present(layout.leaves) or layout.paths == [()]:
        return flow.extra  # with one bare array, any scalar would pass for a parameter-shaped tree

    def cut(value: object) -> object:
        # Under `masked` and `partition`, `mask_compatible_extra_args` has decided, as in Optax.
        is_whole = flow.find(Routed) and not _lacks_leaves(value, layout)
        return value if is_whole else _cut_down(value, layout, seen)

    def on_all_params(function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function, updated=())  # Optax reads the signature, to pass keywords on
        def call(*args: object, **kwargs: object) -> object:
            if not args or (given := Layout(args[0])).paths != layout.paths:
                return function(*args, **kwargs)
            whole = {k: flow.extra[k] for k in kwargs if extra.get(k) is not flow.extra.get(k)}
            params = layout.build(combine(layout.leaves, given.leaves))
            return _cut_down(function(params, *args[1:], **kwargs | whole), layout, seen)

        return call

    extra = {
        name: on_all_params(value) if flow.has_params and _is_function(name, value) else cut(value)
        for name, value in flow.extra.items()
    }
    return extra


def _lacks_leaves(tree: Tree, layout: Layout) -> bool:
    leaves = jax.tree.leaves(tree, lambda x: x is None)
    return any(x is None and is_trainable(p) for x, p in zip(leaves, layout.leaves))


def _is_function(name: str, value: object) -> bool:
    """Not any callable: a model is one too, and its attributes have to stay within reach."""
    is_plain = inspect.isroutine(inspect.unwrap(value)) if callable(value) else False
    return is_plain or isinstance(value, functools.partial) or (callable(value) and "_fn" in name)
