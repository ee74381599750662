"""Three things that code written for Optax expects of a state, as mixins for links."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from optx._config.arguments import Tree
from optx._core.flow import Flow
from optx._core.link import Link
from optx._core.records import Record, is_state
from optx._core.rule import kernels
from optx._core.rule.hyper import Hyper
from optx._core.rule.rule import LeafRule
from optx._core.rule.state import RuleState
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves, combine


class BareState(Link):
    """Outside a chain, its state is its record, and not a dict around that."""

    def _init_alone(self, layout: Layout, params: Leaves) -> Record:
        return super()._init_alone(layout, params)[self._name]

    def _run_alone(self, flow: Flow, state: Record) -> tuple[Flow, Record]:
        flow, new_state = super()._run_alone(flow, {self._name: state})
        return flow, new_state[self._name]


class Memoryless(Link):
    """Without a schedule it takes any state, since trainers call `clip.update(g, None)`."""

    def _run_alone(self, flow: Flow, state: Tree) -> tuple[Flow, Tree]:
        has_schedule = any(map(callable, self._fields().values()))
        if has_schedule or self._sequential.matches(state) or is_state(state):
            return super()._run_alone(flow, state)
        fresh = self._init_alone(flow.layout, combine(flow.updates, flow.params))
        return super()._run_alone(flow, fresh)[0], state


class MappableSlots(LeafRule):
    """Shows `optax.tree_map_params` which parts of the state are shaped like the parameters.

    That function calls `init` on an object with no leaves, and looks for it in the result.
    """

    def _init(self, layout: Layout, params: Leaves) -> RuleState:
        state = super()._init(layout, params)
        if layout.leaves or isinstance(layout.tree, Mapping | Sequence):
            return state
        # The slots can depend on the shapes. These are a model's that has vectors and matrices.
        h, per_leaf = self._arguments_at(state, layout, params, jnp.float32)
        names: set[str] = set()
        for shape in ((512,), (512, 512)):
            values = vars(h) | dict.fromkeys(per_leaf, True)
            for name in per_leaf.keys() & self.leaf_arguments.keys():
                spec = self.hyperparameters()[name]
                shared = spec if isinstance(spec, str | int | float) else None
                values[name] = self.leaf_arguments[name](shared, shape)
            p = jax.ShapeDtypeStruct(shape, jnp.float32)
            names.update(
                jax.eval_shape(functools.partial(kernels.init_leaf, type(self)), p, Hyper(**values))
            )
        return state._replace(slots=dict.fromkeys(sorted(names), layout.tree))
