"""Runs a rule's hooks over the leaves of a tree, and keeps its counters."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from optx._arrays.arithmetic import is_zero
from optx._arrays.backends.dispatch import Serializer, leaf_keys, spread_scalar
from optx._arrays.counters import counter, next_age, safe_increment
from optx._arrays.dtypes import is_narrow, scalar_dtype
from optx._arrays.rounding import fold
from optx._arrays.sharding import cast_like, vary_like
from optx._arrays.slots import Stored
from optx._config.arguments import (
    Check,
    LearningRate,
    Tree,
    check_learning_rate,
    check_state_dtype,
    is_traced,
)
from optx._core.flow import REINITIALISE, Flow, params_needed
from optx._core.link import Link
from optx._core.order import TO_RESUME, Trait
from optx._core.rule import arguments, kernels
from optx._core.rule.hooks import RuleHooks
from optx._core.rule.hyper import Hyper
from optx._core.rule.kernels import Leaf
from optx._core.rule.state import NOT_PINNED, RuleState
from optx._core.shards import shard_axes
from optx._core.stale import check_not_stale
from optx._stored import is_ours
from optx._trees.boxes import refit_boxes
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves
from optx._trees.paths import show

T = TypeVar("T")


class LeafRule(RuleHooks, Link):
    """All that an element-wise rule needs. `optx.Rule` adds the rarer hooks."""

    _record = RuleState
    _default_checks: ClassVar[dict[str, Check]] = {
        "learning_rate": check_learning_rate,
        "state_dtype": check_state_dtype,
    }

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in ("slots", "prepare", "apply"):
            if name in vars(cls) and not isinstance(vars(cls)[name], staticmethod | classmethod):
                raise TypeError(
                    f"{cls.__name__}.{name} must be a @staticmethod. It gets the arguments in h, "
                    "with each schedule at its current value."
                )

    def __post_init__(self) -> None:
        super().__post_init__()
        for mistake in self._mistakes():
            raise TypeError(f"{self._name}: {mistake}")

    @functools.cached_property
    def _traits(self) -> Trait:  # type: ignore[override]
        is_rule = not self.only_rescales
        # A user's rule may call its rate anything.
        descends = self._has_rate or (is_rule and not is_ours(type(self)))
        traits = {
            Trait.MOVES if is_rule else Trait.RESCALES: True,
            Trait.TRACKS: self.tracks_params,
            Trait.DESCENDS: descends,
            Trait.HAS_RATE: self._has_rate and getattr(self, "flip_sign", True) is True,
            Trait.NEEDS_RATE: self._leaves_rate_to_others,
            Trait.NORMALIZES: is_rule and not self._is_linear,
            Trait.MAXIMIZES: getattr(self, "maximize", None) is True,
        }
        return functools.reduce(operator.or_, filter(traits.get, traits), self._own_traits())

    def _own_traits(self) -> Trait:
        return Trait.SELECTS

    def _mistakes(self) -> Iterator[str]:
        """What a subclass defines that would have no effect, or would hide something else."""
        for name in self._fields().keys() & {"t", *self._scalars()}:
            hidden = "the step count" if name == "t" else "the entry of initial_scalars"
            yield f"the argument {name!r} replaces {hidden} in h.{name}. Rename the argument."

    @classmethod
    def _scalars(cls) -> Mapping[str, float]:
        """The record's scalars. `eval_params` knows a user's rule by one that is named after it."""
        owner = next(base for base in cls.__mro__ if "eval_weights" in vars(base))
        mark = {} if is_ours(owner) else {f"eval_weights_of_{owner.__name__}": 0.0}
        return {**cls.initial_scalars, **mark}

    def hyperparameters(self) -> dict[str, Any]:
        """What goes into `h`: the arguments. Override it to change or add numbers and schedules."""
        return self._fields() | ({"learning_rate": -1.0} if self._leaves_rate_to_others else {})

    @property
    def _leaves_rate_to_others(self) -> bool:
        field = self._declared.get("learning_rate")
        return field is not None and field.type == LearningRate and not self._has_rate

    def _per_leaf(self, layout: Layout, leaves: Leaves) -> arguments.PerLeaf:
        return arguments.per_leaf_values(type(self), self.hyperparameters(), layout, leaves)

    @property
    def _has_rate(self) -> bool:
        return getattr(self, "learning_rate", None) is not None

    def _arguments_at(
        self, state: RuleState, layout: Layout, leaves: Leaves, dtype: DTypeLike
    ) -> tuple[Hyper, arguments.PerLeaf]:
        rule, values = type(self), self.hyperparameters()
        per_leaf = self._per_leaf(layout, leaves)
        shared = {name: value for name, value in values.items() if name not in per_leaf}
        h = arguments.shared_values(rule, shared, state, dtype)
        if not is_traced(h.t) and not any(map(is_traced, leaves)):
            arguments.as_inputs(rule, h, dtype)
        return h, per_leaf

    def _init(self, layout: Layout, params: Leaves) -> RuleState:
        dtype = scalar_dtype(params)
        state = RuleState(
            steps=counter(),
            age=counter(),
            learning_rate=None,
            pinned_rate=jnp.full((), NOT_PINNED, dtype) if self._has_rate else None,
            slots={},
            scalars={name: jnp.full((), x, dtype) for name, x in self._scalars().items()},
        )
        h, per_leaf = self._arguments_at(state, layout, params, dtype)
        hypers = arguments.for_each_leaf(h, per_leaf, params)
        if self._defines("check_leaves"):
            self.check_leaves(
                {"/".join(layout.paths[i]): (params[i].shape, x) for i, x in hypers.items()}
            )
        hypers = hypers if self._defines("slots") else {}
        rows = {i: kernels.init_leaf(type(self), params[i], hyper) for i, hyper in hypers.items()}
        names = {name for row in rows.values() for name in row}
        slots = {
            name: _slot_tree(layout, _column(rows, name, len(params))) for name in sorted(names)
        }
        if type(self).sum_over_leaves is not RuleHooks.sum_over_leaves:
            state = state._replace(scalars=vary_like(state.scalars, params, None))
        return state._replace(
            learning_rate=h.learning_rate if self._has_rate else None, slots=slots
        )

    def _run(self, flow: Flow, state: RuleState) -> tuple[Flow, RuleState]:
        layout, size, pinned = flow.layout, len(flow.updates), state.pinned_rate
        if self._has_rate == (pinned is None) or state.scalars.keys() != self._scalars().keys():
            raise ValueError(f"This is not the state of {self!r}. {REINITIALISE}")
        self._check_whole_leaves(flow, state)
        state, dtype = state.revived(), scalar_dtype([*flow.params, *flow.updates])
        h, per_leaf = self._arguments_at(state, layout, flow.updates, dtype)
        if flow.is_guarded:
            arguments.without_overflows(type(self), h)
        for kind in flow.kinds:
            per_leaf |= kind.leaf_arguments(flow)
        rows = self._slots_by_leaf(flow, state)
        stepped = state._replace(
            steps=safe_increment(state.steps),
            learning_rate=None if pinned is None else h.learning_rate,
        )
        if not rows:  # with no gradient, the slots grow no older
            return flow.replace(updates=[None] * size), stepped

        if self._defines("sum_over_leaves"):
            vars(h).update(self._sums(flow, _leaves(flow, rows, h, per_leaf, None)))
        self.prepare(h)
        arrays = [x for row in rows.values() for x in row.values()]
        key = fold(state.steps, state.age) if any(map(is_narrow, arrays)) else None
        # A leaf with sums to take needs several kernels, and merging those takes long to compile.
        if not self.has_temporaries and all(x.dtype.itemsize > 1 for x in arrays):
            for name in filter(vars(h).__contains__, ("t", "learning_rate")):
                per_leaf[name] = spread_scalar(vars(h)[name], flow.updates)
        results = self._apply(flow, _leaves(flow, rows, h, per_leaf, key), h, state)
        updates = [results[i][0] if i in results else None for i in range(size)]
        rows = {i: row for i, (_, row) in results.items()}
        return flow.replace(updates=updates), stepped._replace(
            age=next_age(state.age, self._period),
            slots=written(layout, state.slots, rows),
            scalars={k: _in_place_of(x, getattr(h, k)) for k, x in state.scalars.items()},
        )

    def _check_whole_leaves(self, flow: Flow, state: RuleState) -> None:
        if (axes := shard_axes(flow, flow.updates)) and self._mixes_elements(flow, state):
            raise ValueError(
                f"{self._name} needs whole leaves, but got gradients that differ along {axes} "
                "under shard_map. If they are shards, step outside shard_map, under jit. If the "
                "devices hold separate runs, say so with axis_name=() on a clip or a guard, such "
                "as clip_by_global_norm(float('inf'), axis_name=())." + TO_RESUME
            )

    def _mixes_elements(self, flow: Flow, state: RuleState) -> bool:
        if self._needs_whole_leaves is not None:
            return self._needs_whole_leaves
        if self.has_temporaries or self._defines("sum_over_leaves"):
            return True
        if is_ours(type(self)):
            return False
        from optx._compile.rows import steps_by_row

        shards = (i for i, g in enumerate(flow.updates) if shard_axes(flow, [g]))
        return not all(steps_by_row(self, flow, state, i) for i in shards)

    def _slots_by_leaf(self, flow: Flow, state: RuleState) -> dict[int, Stored]:
        """The slots of each leaf that has a gradient. `_column` turns them back into trees."""
        noun = f"state of {self._name}"
        columns = {name: flow.layout.read(tree, noun) for name, tree in state.slots.items()}
        if columns and self._defines("eval_weights"):
            check_not_stale(self._name, flow, next(iter(columns.values())))
        return {
            i: {name: column[i] for name, column in columns.items() if column[i] is not None}
            for i, g in enumerate(flow.updates)
            if g is not None
        }

    @property
    def _period(self) -> int:
        """The number of steps after which its work repeats."""
        return 1

    def _defines(self, hook: str) -> bool:
        return sum(hook in vars(base) for base in type(self).__mro__) > 1

    def _sums(self, flow: Flow, leaves: dict[int, Leaf]) -> dict[str, Array]:
        totals: dict[str, Array] = {}
        for i, leaf in leaves.items():
            for name, x in self._call(kernels.sum_leaf, flow, i, leaf).items():
                totals[name] = totals.get(name, 0.0) + x
        return totals

    def _apply(
        self, flow: Flow, leaves: dict[int, Leaf], shared: Hyper, state: RuleState
    ) -> dict[int, tuple[Array, Stored]]:
        """Each leaf's update and its new slots."""
        # Running leaves in order would hold up those whose gradients the backward pass makes first.
        # That costs nothing once a norm has waited for them all, and is worth it to save memory.
        is_rounded = any(leaf.key is not None for leaf in leaves.values())
        order = Serializer(flow.known_norm is not None or is_rounded or self.has_temporaries)
        results = {}
        for i, leaf in leaves.items():
            leaf = leaf._replace(g=order.wait(leaf.g))
            results[i] = self._call(kernels.apply_leaf, flow, i, leaf)
            order.done(leaf.g, list(results[i][1].values()))
        return results

    def _call(self, kernel: Callable[..., T], flow: Flow, index: int, leaf: Leaf) -> T:
        """Calls a kernel on one leaf, and says what the user can do if it fails."""
        try:
            return kernel(type(self), leaf)
        except kernels.SlotMismatchError as mismatch:
            hint = " If it is an integer, pass params to say so." * (not flow.has_params)
            raise ValueError(
                f"{self._name} got a gradient of shape {leaf.g.shape} for "
                f"{show(flow.layout.paths[index])}, but {mismatch}.{hint} {REINITIALISE}"
            ) from None
        except (TypeError, ValueError, AttributeError):
            if flow.has_params:
                raise
            # This fails again, unless all that the rule lacked was `p`.
            jax.eval_shape(functools.partial(kernel, type(self)), leaf._replace(p=leaf.g))
            raise params_needed(self._name) from None

    def _reset(self, layout: Layout, params: Leaves, state: RuleState) -> RuleState:
        fresh = self._init(layout, params)
        fresh = state._replace(age=fresh.age, slots=fresh.slots, scalars=fresh.scalars)
        leaves = map(cast_like, jax.tree.leaves(fresh), jax.tree.leaves(state))
        return jax.tree.unflatten(jax.tree.structure(state), leaves)

    def _roles(self, layout: Layout, params: Leaves) -> dict[str, Leaves]:
        values = self.hyperparameters()
        per_leaf = self._per_leaf(layout, params)
        roles: dict[str, Leaves] = collections.defaultdict(lambda: [None] * len(params))
        for i, param in enumerate(params):
            if param is not None:
                h = Hyper(**values | {name: column[i] for name, column in per_leaf.items()})
                described = self.describe_leaf(h)
                for role in _usual_roles(vars(h)) if described is None else described:
                    roles[role][i] = param
        return dict(sorted(roles.items(), key=lambda item: item[0] == "decays"))


def subclasses(base: type[LeafRule]) -> Iterator[type[LeafRule]]:
    for cls in base.__subclasses__():
        yield cls
        yield from subclasses(cls)


def _usual_roles(h: Mapping[str, object]) -> Iterable[str]:
    if "learning_rate" in h:
        yield "trains"
    is_selected = h.get("weight_decay_mask", h.get("mask", True))
    if np.any(np.asarray(is_selected)) and not is_zero(
        h.get("weight_decay", h.get("weight_decay_rate"))
    ):
        yield "decays"


def _in_place_of(old: Array, new: Array) -> Array:
    """`new` in a buffer of its own, and with the type of `old`, under `shard_map` too."""
    return vary_like(cast_like(jnp.copy(new), old), [old], None)


def _leaves(
    flow: Flow, rows: dict[int, Stored], h: Hyper, per_leaf: arguments.PerLeaf, key: Array | None
) -> dict[int, Leaf]:
    grads, keys = flow.updates, leaf_keys(key, flow.updates)
    hypers = arguments.for_each_leaf(h, per_leaf, grads)
    return {i: Leaf(grads[i], flow.params[i], rows[i], hypers[i], keys[i], flow.gate) for i in rows}


def written(layout: Layout, slots: dict[str, Tree], rows: dict[int, Stored]) -> dict[str, Tree]:
    return {k: layout.write(x, _column(rows, k, len(layout.leaves))) for k, x in slots.items()}


def _column(rows: dict[int, Stored], name: str, size: int) -> Leaves:
    return [rows[i].get(name) if i in rows else None for i in range(size)]


def _slot_tree(layout: Layout, column: Leaves) -> Tree:
    tree = layout.build(column)
    is_odd = (x is not None and x.shape != jnp.shape(p) for x, p in zip(column, layout.leaves))
    return refit_boxes(tree, layout.tree) if any(is_odd) else tree
