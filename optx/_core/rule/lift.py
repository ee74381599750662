"""Runs a rule's hooks over the leaves of a tree, and keeps its counters."""

import collections
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from optx._core.backend.dispatch import Serializer, leaf_keys
from optx._core.backend.propagation import placed_like
from optx._core.backend.sharding import cast_like, is_explicit, is_placed_by_compiler, vary_like
from optx._core.config.arguments import (
    Check,
    LearningRate,
    Tree,
    check_learning_rate,
    check_state_dtype,
    is_traced,
)
from optx._core.flow import REINITIALISE, Flow, params_needed
from optx._core.flow.sparse import is_row_wise, rows_refused
from optx._core.flow.stale import warn_if_stale
from optx._core.link import Link
from optx._core.numerics.arithmetic import is_zero, zero_unless
from optx._core.numerics.counters import counter, next_age, safe_increment
from optx._core.numerics.dtypes import is_narrow, scalar_dtype
from optx._core.numerics.rounding import fold
from optx._core.order import Trait
from optx._core.rule import arguments, evaluation, kernels
from optx._core.rule.hooks import RuleHooks
from optx._core.rule.hyper import Hyper, extended
from optx._core.rule.kernels import Leaf
from optx._core.rule.matrices import in_stages
from optx._core.state import NOT_PINNED, RuleState
from optx._core.storage.slots import Stored, kept_unless
from optx._core.tree.boxes import refit_boxes
from optx._core.tree.layout import Layout
from optx._core.tree.leaves import Leaves
from optx._core.tree.paths import is_none, show

T = TypeVar("T")


class Rule(RuleHooks, Link):
    """The base class for an optimizer of your own: its arguments, slots and arithmetic.

    Annotated class attributes become the arguments. optx supplies the rest: trees, skipped leaves,
    wide arithmetic, sharding, checks, `step`, printing, hashing and pickling. The methods get the
    arguments as `h`, with `h.t` counting steps from 1. An argument that is callable is taken for a
    schedule, and replaced by its value.

    Three names have a meaning of their own. `learning_rate` can be read and set in the state.
    `state_dtype` chooses how moments are stored. `mask`, or any name that ends in `_mask`,
    arrives in `h` as this leaf's `True` or `False`. `mask` and `weight_decay_mask` may also be
    arrays of booleans that broadcast to the leaf, so read them with `jnp.where`.

    Examples:
        >>> class signum(optx.Rule):
        ...     learning_rate: float
        ...     decay: float = 0.9
        ...
        ...     @staticmethod
        ...     def slots(p, h):
        ...         return {"mu": 0.0}
        ...
        ...     @staticmethod
        ...     def apply(g, p, slots, h):
        ...         slots.mu = h.decay * slots.mu + (1 - h.decay) * g
        ...         return -h.learning_rate * jnp.sign(slots.mu)
        >>> tx, params = signum(0.25), jnp.zeros(2)
        >>> tx.step(jnp.array([3.0, -0.1]), params, tx.init(params))[0]
        Array([-0.25,  0.25], dtype=float32)
    """

    _record = RuleState
    _default_checks: ClassVar[dict[str, Check]] = {
        "learning_rate": check_learning_rate,
        "state_dtype": check_state_dtype,
    }

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._traits = Trait.RESCALES if cls.only_rescales else Trait.MOVES
        cls._traits |= Trait.TRACKS if cls.tracks_params else Trait.NONE
        evaluation.register(cls)
        for name in ("slots", "prepare", "apply"):
            if name in vars(cls) and not isinstance(vars(cls)[name], staticmethod | classmethod):
                raise TypeError(
                    f"{cls.__name__}.{name} must be a @staticmethod. It gets the arguments in h, "
                    "with each schedule at its current value."
                )

    def __post_init__(self) -> None:
        super().__post_init__()
        for mistake in self._mistakes():
            warnings.warn(f"{self._name}: {mistake}", stacklevel=3)

    def _mistakes(self) -> Iterator[str]:
        """What a subclass defines that would have no effect, or would hide something else."""
        for name in self._fields().keys() & {"t", *self.initial_scalars}:
            hidden = "the step count" if name == "t" else "the entry of initial_scalars"
            yield f"the argument {name!r} replaces {hidden} in h.{name}. Rename the argument."
        for hook in filter(self._defines, ("refresh_slots", "matrices_for_refresh")):
            if self.refresh_slots_every is None:
                yield (
                    f"{hook} never runs. Set refresh_slots_every to the name of the argument that "
                    "says every how many steps it should."
                )
        hands_over = any(map(self._defines, ("matrices_for_apply", "matrices_for_refresh")))
        if self._defines("map_matrix") and not hands_over:
            yield "map_matrix never runs. Hand it matrices from matrices_for_apply."

    def hyperparameters(self) -> dict[str, Any]:
        """What goes into `h`: the arguments. Override it to change or add numbers and schedules."""
        values = self._fields()
        field = self.__dataclass_fields__.get("learning_rate")
        if field is not None and field.type == LearningRate and not self._has_rate:
            values["learning_rate"] = -1.0
        return values

    @property
    def _has_rate(self) -> bool:
        return getattr(self, "learning_rate", None) is not None

    def _arguments_at(
        self, state: RuleState, layout: Layout, leaves: Leaves, dtype: DTypeLike
    ) -> tuple[Hyper, arguments.PerLeaf]:
        rule, values = type(self), self.hyperparameters()
        per_leaf = arguments.per_leaf_values(rule, values, layout, leaves)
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
            scalars={name: jnp.full((), x, dtype) for name, x in self.initial_scalars.items()},
        )
        h, per_leaf = self._arguments_at(state, layout, params, dtype)
        hypers = arguments.for_each_leaf(h, per_leaf, params)
        if self._defines("check_leaves"):
            holders = _holders(layout)
            checked = {i: extended(x, {"_holder": holders[i]}) for i, x in hypers.items()}
            self.check_leaves(
                {"/".join(layout.paths[i]): (params[i].shape, x) for i, x in checked.items()}
            )
        rows = {i: kernels.init_leaf(type(self), params[i], hyper) for i, hyper in hypers.items()}
        names = frozenset(name for row in rows.values() for name in row)
        if _is_placeholder(layout):
            # This state must have the keys of a real one, which can depend on the model's shapes.
            usual, seen = self._usual_slot_names(state, dtype), self._slot_names_seen
            names = usual if usual in seen or not seen else next(reversed(seen))
        elif rows:
            self._slot_names_seen.pop(names, None)
            self._slot_names_seen[names] = None
        slots = {
            name: _slot_tree(layout, _column(rows, name, len(params))) for name in sorted(names)
        }
        if type(self).sum_over_leaves is not RuleHooks.sum_over_leaves:
            state = state._replace(scalars=vary_like(state.scalars, params, None))
        return state._replace(
            learning_rate=h.learning_rate if self._has_rate else None, slots=slots
        )

    @functools.cached_property
    def _slot_names_seen(self) -> dict[frozenset[str], None]:
        """The keys of the states that `init` has made, oldest first. No real state reads it."""
        return {}

    def _usual_slot_names(self, state: RuleState, dtype: DTypeLike) -> frozenset[str]:
        """The names in the state of a model that has both vectors and large matrices."""
        h, per_leaf = self._arguments_at(state, Layout(()), [], dtype)
        names: set[str] = set()
        for shape in ((512,), (512, 512)):
            values = vars(h) | dict.fromkeys(per_leaf, True)
            for name in per_leaf.keys() & self.leaf_arguments.keys():
                spec = self.hyperparameters()[name]
                shared = spec if isinstance(spec, str | int | float) else None
                values[name] = self.leaf_arguments[name](shared, shape)
            p, hyper = jax.ShapeDtypeStruct(shape, dtype), Hyper(**values)
            names.update(kernels.init_leaf.eval_shape(type(self), p, hyper))
        return frozenset(names)

    def _run(self, flow: Flow, state: RuleState) -> tuple[Flow, RuleState]:
        layout, size, pinned = flow.layout, len(flow.updates), state.pinned_rate
        if (
            self._has_rate == (pinned is None)
            or state.scalars.keys() != self.initial_scalars.keys()
        ):
            raise ValueError(f"This is not the state of {self!r}. {REINITIALISE}")
        dtype = scalar_dtype([*flow.params, *flow.updates])
        h, per_leaf = self._arguments_at(state, layout, flow.updates, dtype)
        rows = before = self._rows(flow, state)
        stepped = state._replace(
            steps=safe_increment(state.steps),
            learning_rate=None if pinned is None else h.learning_rate,
        )
        if not rows:  # with no gradient, the slots grow no older
            return flow.replace(updates=[None] * size), stepped

        grads = flow.updates
        if self._defines("sum_over_leaves"):
            hypers = arguments.for_each_leaf(h, per_leaf, grads)
            vars(h).update(self._sums(flow, _leaves(flow, rows, hypers, None)))
        self.prepare(h)
        hypers = arguments.for_each_leaf(h, per_leaf, grads)
        is_rounded = any(is_narrow(x) for row in rows.values() for x in row.values())
        key = fold(state.steps, state.age) if is_rounded else None
        leaves = _leaves(flow, rows, hypers, key)
        for index in flow.rows.keys() & leaves.keys():
            self._check_takes_rows(flow, index, leaves[index], h)
        updates, rows = self._apply(flow, leaves, h, is_rounded)
        for i in leaves:
            if (active := flow.stepping(i)) is not None:
                updates[i] = zero_unless(active, updates[i])
                if self.refresh_slots_every is None:  # else a slot may be in another basis
                    rows[i] = kept_unless(active, rows[i], before[i])

        period = 1 if self.refresh_slots_every is None else getattr(self, self.refresh_slots_every)
        if self.refresh_slots_every is not None:
            rows = self._refresh_if(state.age % period == 0, flow, rows, hypers, h, key)
            rows = _placed(rows, before, h)
        return flow.replace(updates=updates), stepped._replace(
            age=next_age(state.age, period),
            slots={k: layout.write(x, _column(rows, k, size)) for k, x in state.slots.items()},
            scalars={k: _in_place_of(x, getattr(h, k)) for k, x in state.scalars.items()},
        )

    def _rows(self, flow: Flow, state: RuleState) -> dict[int, Stored]:
        """The slots of each leaf that has a gradient. `_column` turns them back into trees."""
        noun = f"state of {self._name}"
        columns = {name: flow.layout.read(tree, noun) for name, tree in state.slots.items()}
        if columns and self._defines("eval_weights"):
            warn_if_stale(self._name, flow, next(iter(columns.values())))
        return {
            i: {name: column[i] for name, column in columns.items() if column[i] is not None}
            for i, g in enumerate(flow.updates)
            if g is not None
        }

    def _check_takes_rows(self, flow: Flow, index: int, leaf: Leaf, shared: Hyper) -> None:
        def apply(g: Array) -> Tree:
            alone = flow.replace(in_parts=frozenset())
            return self._apply(alone, {index: replace(leaf, g=g)}, shared, False)

        if self._defines("sum_over_leaves") or not is_row_wise(apply, leaf.g):
            raise rows_refused(
                self._name, flow, index, "the step of each row depends on the others"
            )

    def _defines(self, hook: str) -> bool:
        return getattr(self, hook) is not getattr(RuleHooks, hook)

    def _sums(self, flow: Flow, leaves: dict[int, Leaf]) -> dict[str, Array]:
        totals: dict[str, Array] = {}
        for i, leaf in leaves.items():
            if (active := flow.stepping(i, rows=False)) is not None:
                # What a part had gathered before it was frozen no longer fades, so must not count.
                zeros = jax.tree.map(jnp.zeros_like, leaf.stored)
                leaf = replace(leaf, stored=kept_unless(active, leaf.stored, zeros))
            for name, x in (self._call(kernels.sum_leaf, flow, i, leaf) or {}).items():
                totals[name] = totals.get(name, 0.0) + x
        return totals

    def _apply(
        self, flow: Flow, leaves: dict[int, Leaf], shared: Hyper, is_rounded: bool
    ) -> tuple[Leaves, dict[int, Stored]]:
        def apply(leaves: dict[int, Leaf]) -> dict[int, tuple[Array | None, Stored]]:
            # Running leaves in order would hold up those whose gradients the backward pass makes
            # first. That costs nothing once a norm has waited for them all, and is worth it to save
            # memory.
            order = Serializer(flow.known_norm is not None or is_rounded or self.has_temporaries)
            results = {}
            for i, leaf in leaves.items():
                leaf = replace(leaf, g=order.wait(leaf.g))
                results[i] = self._call(kernels.apply_leaf, flow, i, leaf) or (None, leaf.stored)
                order.done(leaf.g, list(results[i][1].values()))
            return results

        if self._defines("matrices_for_apply"):
            select = functools.partial(self._call, kernels.select_for_apply, flow)
            templates = {i: (leaf.g, leaf.stored) for i, leaf in leaves.items()}
            results = in_stages(type(self), select, apply, leaves, templates, shared, flow.in_parts)
            if not flow.applies:  # under `step`, adding an update to its parameter places it
                like = {i: (x.g if x.p is None else x.p, results[i][1]) for i, x in leaves.items()}
                results = _placed(results, like, shared)
        else:
            results = apply(leaves)
        rows = {i: results[i][1] for i in leaves}
        return [results[i][0] if i in leaves else None for i in range(len(flow.updates))], rows

    def _refresh_if(
        self,
        is_due: Array,
        flow: Flow,
        rows: dict[int, Stored],
        hypers: dict[int, Hyper],
        shared: Hyper,
        key: Array | None,
    ) -> dict[int, Stored]:
        rule = type(self)

        def finish(leaves: dict[int, Leaf]) -> dict[int, Stored]:
            return {i: kernels.refresh_leaf(rule, leaf) for i, leaf in leaves.items()}

        def select(_: int, leaf: Leaf) -> kernels.Selection:
            return kernels.select_for_refresh(rule, leaf)

        def refresh() -> dict[int, Stored]:
            keys = _keys(None if key is None else fold(key, 1), flow)
            leaves = {i: Leaf(None, None, row, hypers[i], keys[i]) for i, row in rows.items()}
            if self._defines("matrices_for_refresh"):
                return in_stages(rule, select, finish, leaves, rows, shared)
            return finish(leaves)

        return flow.when(is_due, refresh, rows, costly=True)

    def _call(self, kernel: Callable[..., T], flow: Flow, index: int, leaf: Leaf) -> T | None:
        """Calls a kernel on one leaf, and says what the user can do if it fails."""
        try:
            return kernel(type(self), leaf)
        except kernels.SlotMismatchError as mismatch:
            if not leaf.stored and not flow.has_params and not flow.is_routed:
                warnings.warn(
                    f"{self._name} has no state for {show(flow.layout.paths[index])}, and leaves "
                    "it as it is. That is right if it is an integer: pass params to say so. "
                    f"Otherwise: {REINITIALISE}",
                    stacklevel=2,
                )
                return None
            raise ValueError(
                f"{self._name} got a gradient of shape {leaf.g.shape} for "
                f"{show(flow.layout.paths[index])}, but {mismatch}. {REINITIALISE}"
            ) from None
        except (TypeError, ValueError, AttributeError):
            if flow.has_params:
                raise
            # This fails again, unless all that the rule lacked was `p`.
            jax.eval_shape(functools.partial(kernel, type(self)), replace(leaf, p=leaf.g))
            raise params_needed(self._name) from None

    def _reset(self, layout: Layout, params: Leaves, state: RuleState) -> RuleState:
        fresh = self._init(layout, params)
        fresh = state._replace(age=fresh.age, slots=fresh.slots, scalars=fresh.scalars)
        leaves = map(cast_like, jax.tree.leaves(fresh), jax.tree.leaves(state))
        return jax.tree.unflatten(jax.tree.structure(state), leaves)

    def _roles(self, layout: Layout, params: Leaves) -> dict[str, Leaves]:
        values = self.hyperparameters()
        per_leaf = arguments.per_leaf_values(type(self), values, layout, params)
        roles: dict[str, Leaves] = collections.defaultdict(lambda: [None] * len(params))
        for i, param in enumerate(params):
            if param is not None:
                h = Hyper(**values | {name: column[i] for name, column in per_leaf.items()})
                described = self.describe_leaf(h)
                for role in _usual_roles(vars(h)) if described is None else described:
                    roles[role][i] = param
        return dict(sorted(roles.items(), key=lambda item: item[0] == "decays"))


def _usual_roles(h: Mapping[str, object]) -> Iterable[str]:
    if "learning_rate" in h:
        yield "trains"
    is_selected = h.get("weight_decay_mask", h.get("mask", True))
    if np.any(np.asarray(is_selected)) and not is_zero(
        h.get("weight_decay", h.get("weight_decay_rate"))
    ):
        yield "decays"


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


def _holders(layout: Layout) -> list[type]:
    """For each leaf, the class of the node that holds it, such as a library's layer."""
    nodes: dict[jax.tree_util.KeyPath, type] = {}

    def visit(keys: jax.tree_util.KeyPath, node: object) -> bool:
        nodes[keys] = type(node)
        return node is None

    leaves = jax.tree.leaves_with_path(layout.tree, visit, is_leaf_takes_path=True)
    return [nodes[keys[:-1]] for keys, _ in leaves]


def _in_place_of(old: Array, new: Array) -> Array:
    """`new` in a buffer of its own, and with the type of `old`, under `shard_map` too."""
    return vary_like(cast_like(jnp.copy(new), old), [old], None)


def _keys(key: Array | None, flow: Flow) -> Leaves:
    return [None] * len(flow.updates) if key is None else leaf_keys(key, flow.updates)


def _leaves(
    flow: Flow, rows: dict[int, Stored], hypers: dict[int, Hyper], key: Array | None
) -> dict[int, Leaf]:
    keys, params = _keys(key, flow), flow.zero_frozen(flow.params)  # so that no norm counts them
    hypers = hypers | {
        i: extended(hypers[i], {"_unfrozen": flow.stepping(i, rows=False)})
        for _, i, _ in flow.frozen
        if i in rows
    }
    return {
        i: Leaf(flow.updates[i], params[i], row, hypers[i], keys[i], flow.is_guarded)
        for i, row in rows.items()
    }


def _column(rows: dict[int, Stored], name: str, size: int) -> Leaves:
    return [rows[i].get(name) if i in rows else None for i in range(size)]


def _slot_tree(layout: Layout, column: Leaves) -> Tree:
    tree = layout.build(column)
    is_odd = (x is not None and x.shape != jnp.shape(p) for x, p in zip(column, layout.leaves))
    return refit_boxes(tree, layout.tree) if any(is_odd) else tree


def _is_placeholder(layout: Layout) -> bool:
    """Whether the parameters are an object with no leaves, there only to be found in the state.

    That is how `optax.tree_map_params` learns which parts of a state are shaped like them.
    """
    return not layout.leaves and not isinstance(layout.tree, Mapping | Sequence)
