"""`Rule`, and how its hooks are run over the leaves of a step.

`Rule` itself only checks its definition and declares its effect. `_BoundRule` does the work: once a
step it evaluates the schedules, and then it calls a kernel on each leaf.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from optx._arrays.arithmetic import is_zero, selects_any, zero_unless
from optx._arrays.backends.dispatch import Serializer, leaf_keys, spread_scalar
from optx._arrays.counters import counter, next_age, safe_increment
from optx._arrays.dtypes import is_narrow, scalar_dtype
from optx._arrays.rounding import fold
from optx._arrays.sharding import cast_like, on_device, vary_like
from optx._arrays.slots import Stored, slot_names
from optx._config.arguments import (
    Check,
    LearningRate,
    check_learning_rate,
    check_state_dtype,
    is_traced,
)
from optx._core import rows
from optx._core.checker import TO_RESUME, Effect, Trait
from optx._core.flow import STEP, Flow
from optx._core.link import Node
from optx._core.plan import REINITIALISE, Plan, params_needed
from optx._core.rule import arguments, kernels
from optx._core.rule.hooks import Hyper, RuleHooks
from optx._core.rule.kernels import Leaf
from optx._core.rule.state import NOT_PINNED, RULES, RuleState
from optx._core.transformation import Transformation
from optx._stored import is_builtin
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, pick
from optx._versions import require_rewriting

T = TypeVar("T")
_Results = dict[int, tuple[Array, Stored]]  # each leaf's update, and its new slots


class Rule(RuleHooks, Transformation):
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
    _scalars: ClassVar[Mapping[str, float]] = {}  # the first values of the record's scalars

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in ("slots", "prepare", "apply"):
            if name in vars(cls) and not isinstance(vars(cls)[name], staticmethod | classmethod):
                raise TypeError(
                    f"{cls.__name__}.{name} must be a @staticmethod. It gets the arguments in h, "
                    "with each schedule at its current value."
                )
        # `eval_params` has only a state, so it knows a user's rule by a scalar named after it.
        owner = cls._owner_of("eval_weights")
        mark = {} if is_builtin(owner) else {f"eval_weights_of_{owner.__name__}": 0.0}
        cls._scalars = {**cls.initial_scalars, **mark}
        RULES.pop((cls.__module__, cls.__qualname__), None)  # so that the newest comes last
        RULES[cls.__module__, cls.__qualname__] = cls

    def __post_init__(self) -> None:
        super().__post_init__()
        for mistake in self._mistakes():
            raise TypeError(f"{self._name}: {mistake}")

    def hyperparameters(self) -> dict[str, Any]:
        """What goes into `h`: the arguments. Override it to change or add numbers and schedules."""
        return self._fields() | ({"learning_rate": -1.0} if self._lacks_rate else {})

    def _bind(self, plan: Plan, leaves: Arrays) -> Node:
        bound = _BoundRule(self, plan, leaves)
        return Node(leaves, bound.run, bound.init, bound.check, bound.roles)

    def _per_leaf(self, layout: Layout, leaves: Arrays) -> arguments.PerLeaf:
        return arguments.per_leaf_values(type(self), self.hyperparameters(), layout, leaves)

    def _advice_on_slots(self, found: Mapping[str, tuple[int, ...]], h: Hyper) -> str:
        """What to do when the state holds slots of these shapes for a leaf that needs others."""
        return REINITIALISE

    @functools.cached_property
    def _effect(self) -> Effect:  # type: ignore[override]
        if self._has_rate:
            return Effect.RATE if getattr(self, "flip_sign", True) is True else Effect.CHOOSES
        if self._lacks_rate:
            return Effect.LACKS_RATE
        if is_builtin(type(self)):
            return Effect.RESIZES
        # A user's rule may call its rate anything.
        return Effect.MAY_NEGATE if self.only_rescales else Effect.CHOOSES

    @property
    def _traits(self) -> list[Trait]:  # type: ignore[override]
        traits = {
            Trait.MOVES: not self.only_rescales,
            Trait.NORMALIZES: not self.only_rescales and not self._is_linear,
            Trait.TRACKS: self.tracks_params,
            Trait.MAXIMIZES: getattr(self, "maximize", None) is True,
        }
        return [trait for trait, holds in traits.items() if holds]

    @property
    def _has_rate(self) -> bool:
        return getattr(self, "learning_rate", None) is not None

    @property
    def _lacks_rate(self) -> bool:
        """Whether it was given `learning_rate=None`, and so leaves the rate to a later link."""
        field = self._declared.get("learning_rate")
        return field is not None and field.type == LearningRate and not self._has_rate

    @classmethod
    def _owner_of(cls, hook: str) -> type:
        return next(base for base in cls.__mro__ if hook in vars(base))

    @classmethod
    def _defines(cls, hook: str) -> bool:
        return cls._owner_of(hook) is not RuleHooks

    def _mistakes(self) -> Iterator[str]:
        """What a subclass defines that would have no effect, or would hide something else."""
        for name in self._declared.keys() & {"t", *self._scalars}:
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


class _BoundRule:
    """A rule with its leaves. Its methods are those of a `Node`."""

    def __init__(self, rule: Rule, plan: Plan, leaves: Arrays) -> None:
        self.rule, self.kind, self.plan, self.leaves = rule, type(rule), plan, leaves
        self.per_leaf = rule._per_leaf(plan.layout, leaves)
        self.shared = {k: x for k, x in rule.hyperparameters().items() if k not in self.per_leaf}
        # The step at the end of a window runs on whole arrays.
        self.by_layer = None if plan.is_inside(Trait.WINDOWS) else plan.by_layer

    def init(self, params: Arrays) -> RuleState:
        rule, layout, dtype = self.rule, self.plan.layout, scalar_dtype(params.values())
        pinned = jnp.full((), NOT_PINNED, dtype) if rule._has_rate else None
        scalars = {name: jnp.full((), x, dtype) for name, x in rule._scalars.items()}
        state = RuleState(counter(), counter(), None, pinned, {}, scalars)
        h = self._shared_now(state, params, dtype)
        hypers = {i: arguments.for_leaf(h, self.per_leaf, i) for i in params}
        if rule._defines("check_leaves"):
            described = {"/".join(layout.paths[i]): (params[i].shape, x) for i, x in hypers.items()}
            rule.check_leaves(described)
        slots: dict[str, Arrays] = {}
        if not layout.leaves and not isinstance(layout.tree, Mapping | Sequence):
            slots = {name: {} for name in self._usual_slots(h)}
        for i, hyper in hypers.items() if rule._defines("slots") else ():
            for name, x in kernels.init_leaf(self.kind, params[i], hyper).items():
                slots.setdefault(name, {})[i] = x
        return state._replace(
            learning_rate=h.learning_rate if rule._has_rate else None,
            slots=dict(sorted(slots.items())),
            scalars=vary_like(scalars, params.values() if rule._defines("sum_over_leaves") else ()),
        )

    def run(self, flow: Flow, state: RuleState) -> tuple[Flow, RuleState]:
        rule, state = self.rule, state.repaired_after_zeroing()
        dtype = scalar_dtype([*flow.params.values(), *flow.updates.values()])
        h = self._shared_now(state, flow.updates, dtype)
        if flow.step_ok is not None:
            arguments.without_overflows(self.kind, h)
        rate = h.learning_rate if rule._has_rate else None
        stepped = state._replace(steps=safe_increment(state.steps), learning_rate=rate)
        if not flow.updates:  # with no gradients, the count for bias correction does not advance
            return flow.with_updates({}), stepped

        old = {i: _slots_of(state, i) for i in flow.updates}
        parts = self._parts_that_step(flow)
        stored = dict(old)
        if rule._defines("sum_over_leaves"):
            # What a part gathered before it was left out no longer fades, so it must not count.
            for i, mask, by_row in parts:
                zeros = jax.tree.map(jnp.zeros_like, old[i])
                stored[i] = kernels.slots_where(mask, stored[i], zeros, by_row)
            vars(h).update(self._sums(self._leaves(flow, stored, h, None)))
        rule.prepare(h)
        is_rounded = any(is_narrow(x) for slots in old.values() for x in slots.values())
        key = fold(state.steps, state.age) if is_rounded else None
        results = self._apply(flow, self._leaves(flow, stored, h, key), h, state)

        updates = {i: results[i][0] for i in flow.updates}
        new = {i: results[i][1] for i in flow.updates}
        for i, mask, by_row in parts:
            updates[i] = zero_unless(mask, updates[i])
            if rule.refresh_slots_every is None:  # else the old slots may be in another basis
                new[i] = kernels.slots_where(mask, new[i], old[i], by_row)
        return flow.with_updates(updates), stepped._replace(
            age=next_age(state.age, self._period),
            slots={
                name: column | {i: x[name] for i, x in new.items() if name in x}
                for name, column in state.slots.items()
            },
            scalars={k: _in_place_of(x, getattr(h, k)) for k, x in state.scalars.items()},
        )

    def check(self, state: RuleState) -> None:
        rule, plan, grads = self.rule, self.plan, pick(self.plan.live, self.leaves)
        is_ours = rule._has_rate != (state.pinned_rate is None)
        if not is_ours or state.scalars.keys() != rule._scalars.keys():
            raise ValueError(f"This is not the state of {rule!r}. {REINITIALISE}")
        self._check_slots(state, grads)
        if state.slots and rule._defines("eval_weights"):
            plan.check_not_stale(rule, next(iter(state.slots.values())), self.leaves)
        if grads and not plan.has_params and self._surely_reads_params(grads):
            raise params_needed(rule._name)
        if (axes := plan.shard_axes(grads)) and self._mixes_elements(state, grads):
            raise ValueError(
                f"{rule._name} needs whole leaves, but got gradients that differ along {axes} "
                "under shard_map. If they are shards, step outside shard_map, under jit. If the "
                "devices hold separate runs, say so with axis_name=() on a clip or a guard, such "
                "as clip_by_global_norm(float('inf'), axis_name=())." + TO_RESUME
            )
        for i in pick(grads, plan.tables):
            if rule._defines("sum_over_leaves") or not self._steps_by_row(state, i):
                why = "the step of each row depends on the others"
                raise rows.refusal(rule._name, plan.layout.show(i), why)

    def roles(self) -> dict[str, list[int]]:
        roles = collections.defaultdict(list)
        for i in self.leaves:
            for role in self._roles_for(i):
                roles[role].append(i)
        return dict(sorted(roles.items(), key=lambda item: item[0] == "decays"))

    # The parts of a step

    def _shared_now(self, state: RuleState, leaves: Arrays, dtype: DTypeLike) -> Hyper:
        h = arguments.shared_values(self.kind, self.shared, state, dtype)
        if not is_traced(h.t) and not any(map(is_traced, leaves.values())):
            arguments.as_inputs(self.kind, h, dtype)
        return h

    def _parts_that_step(self, flow: Flow) -> list[tuple[int, Array, bool]]:
        """Each leaf that steps only in part, with a mask of that part and whether it is by row."""
        frozen = pick(self.plan.frozen_parts, flow.updates)
        unfrozen = [(i, _unfrozen(x, flow.updates[i]), False) for i, x in frozen.items()]
        return unfrozen + [(i, x, True) for i, x in pick(flow.rows, flow.updates).items()]

    def _leaves(
        self, flow: Flow, stored: dict[int, Stored], h: Hyper, key: Array | None
    ) -> dict[int, Leaf]:
        """All that the kernels need for each leaf that has an update."""
        plan, grads, per_leaf = self.plan, flow.updates, dict(self.per_leaf)
        keys = {} if key is None else leaf_keys(key, grads)
        # A frozen part is shown as zeros, so that it counts in no norm.
        params = plan.unless_frozen(flow.params, lambda i: -0.0) if plan.has_params else {}
        if frozen := pick(plan.frozen_parts, grads):
            masks = {i: _unfrozen(mask, grads[i]) for i, mask in frozen.items()}
            per_leaf["_unfrozen"] = dict.fromkeys(grads) | masks
        if flow.is_squarable():
            per_leaf["_is_squarable"] = dict.fromkeys(grads, True)
        # A leaf with sums to take needs several kernels, and merging those takes long to compile.
        is_coded = any(x.dtype.itemsize == 1 for slots in stored.values() for x in slots.values())
        if not self.rule.has_temporaries and not is_coded:
            for name in ("t", "learning_rate"):
                if name in vars(h):
                    per_leaf[name] = spread_scalar(vars(h)[name], grads)
        hypers = {i: arguments.for_leaf(h, per_leaf, i) for i in grads}
        return {
            i: Leaf(g, params.get(i), stored[i], hypers[i], keys.get(i), flow.step_ok)
            for i, g in grads.items()
        }

    def _sums(self, leaves: dict[int, Leaf]) -> dict[str, Array]:
        totals: dict[str, Array] = {}
        for leaf in leaves.values():
            for name, x in self._call(kernels.sum_leaf, leaf).items():
                totals[name] = totals.get(name, 0.0) + x
        return totals

    def _apply(self, flow: Flow, leaves: dict[int, Leaf], h: Hyper, state: RuleState) -> _Results:
        """Runs `apply` on every leaf, with the matrix stages around it if the rule has any."""
        rule, apply = self.rule, functools.partial(self._apply_in_turn, flow)
        if not rule._defines("matrices_for_apply") and rule.refresh_slots_every is None:
            return apply(leaves)
        from optx._core.rule.matrices import applied, refreshed, select_for_apply

        if rule._defines("matrices_for_apply"):
            select = functools.partial(self._call, select_for_apply)
            results = applied(self.kind, select, apply, flow, leaves, h, self.by_layer)
        else:
            results = apply(leaves)
        if rule.refresh_slots_every is None:
            return results
        slots = {i: stored for i, (_, stored) in results.items()}
        slots = refreshed(self.kind, state.age % self._period == 0, flow, leaves, slots, h)
        return {i: (update, slots[i]) for i, (update, _) in results.items()}

    def _apply_in_turn(self, flow: Flow, leaves: dict[int, Leaf]) -> _Results:
        # Running leaves in order would hold up those whose gradients the backward pass makes first.
        # That costs nothing once a norm has waited for them all, and is worth it to save memory.
        is_rounded = any(leaf.key is not None for leaf in leaves.values())
        order = Serializer(flow.known_norm is not None or is_rounded or self.rule.has_temporaries)
        results = {}
        for i, leaf in leaves.items():
            leaf = leaf._replace(g=order.wait(leaf.g))
            results[i] = self._call(kernels.apply_leaf, leaf)
            order.done(leaf.g, list(results[i][1].values()))
        return results

    def _call(self, kernel: Callable[..., T], leaf: Leaf) -> T:
        """Calls a kernel. Only running a user's rule shows whether it needs the parameters."""
        try:
            return kernel(self.kind, leaf)
        except (TypeError, ValueError, AttributeError):
            if self.plan.has_params:
                raise
            # This fails again, unless all that the rule lacked was `p`.
            jax.eval_shape(functools.partial(kernel, self.kind), leaf._replace(p=leaf.g))
            raise params_needed(self.rule._name) from None

    @property
    def _period(self) -> Any:
        """The number of steps after which its work repeats."""
        name = self.rule.refresh_slots_every
        return 1 if name is None else getattr(self.rule, name)

    # The checks

    def _check_slots(self, state: RuleState, grads: Arrays) -> None:
        plan, expected = self.plan, {}
        # No shape depends on the value of a schedule, so any number can stand for one.
        numbers = {name: 1.0 if callable(x) else x for name, x in self.shared.items()}
        h = Hyper(**{"t": np.ones((), np.float32), **state.scalars} | numbers)

        def shapes_for(i: int, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
            alike = shape, *(id(values[i]) for values in self.per_leaf.values())
            if alike not in expected:
                p = self.leaves[i] if shape == self.leaves[i].shape else self.leaves[i][0]
                own = arguments.for_leaf(h, self.per_leaf, i)
                expected[alike] = kernels.slot_shapes(self.kind, p, own)
            return expected[alike]

        for i in grads:
            stored = _slots_of(state, i)
            found = {name: stored[name].shape for name in slot_names(stored)}
            if not plan.fits(i, lambda shape, i=i, found=found: shapes_for(i, shape) == found):  # type: ignore[misc]
                shape = self.leaves[i].shape
                hint = "" if plan.has_params else " If it is an integer, pass params to say so."
                advice = self.rule._advice_on_slots(found, arguments.for_leaf(h, self.per_leaf, i))
                raise ValueError(
                    f"{self.rule._name} got a gradient of shape {shape} for {plan.layout.show(i)}, "
                    f"but its state holds {found or 'nothing'} there, not "
                    f"{shapes_for(i, shape) or 'nothing'}.{hint} {advice}"
                )

    def _surely_reads_params(self, grads: Arrays) -> bool:
        if not is_builtin(self.kind):
            return False
        may_decay = any("weight_decay" in name for name in self.shared)
        return self.rule._reads_params or (
            may_decay and any("decays" in self._roles_for(i) for i in grads)
        )

    def _mixes_elements(self, state: RuleState, grads: Arrays) -> bool:
        rule = self.rule
        if rule._defines("map_matrix"):
            return True
        if rule._needs_whole_leaves is not None:
            return rule._needs_whole_leaves
        if rule.has_temporaries or rule._defines("sum_over_leaves"):
            return True
        shards = [] if is_builtin(self.kind) else [i for i in grads if self.plan.shard_axes([i])]
        return not all(self._steps_by_row(state, i) for i in shards)

    def _steps_by_row(self, state: RuleState, i: int) -> bool:
        """Traces the rule on one leaf, to see that no row's step depends on another's gradient."""
        require_rewriting(f"{self.rule._name}, on shards under shard_map,")
        from optx._compile.rows import is_row_wise

        leaf = pick(self.leaves, [i])
        plan = Plan(self.plan.layout, leaf, has_params=self.plan.has_params, by_layer=())

        def step(grad: Array) -> tuple[Arrays, RuleState]:
            own = state._replace(slots={k: pick(x, leaf) for k, x in state.slots.items()})
            flow = Flow(plan, STEP, leaf, {i: grad}, {}, {})
            end, new = _BoundRule(self.rule, plan, leaf).run(flow, jax.tree.map(_fetched, own))
            return end.updates, new

        return is_row_wise(step, self.plan.grads[i])

    def _roles_for(self, i: int) -> list[str]:
        h = arguments.for_leaf(Hyper(**self.shared), self.per_leaf, i)
        if (described := self.rule.describe_leaf(h)) is not None:
            return described
        values = vars(h)
        decay = values.get("weight_decay", values.get("weight_decay_rate"))
        mask = values.get("weight_decay_mask", values.get("mask", True))
        roles = {
            "trains": "learning_rate" in values,
            "decays": not is_zero(decay) and selects_any(mask),
        }
        return [role for role, holds in roles.items() if holds]

    def _usual_slots(self, h: Hyper) -> list[str]:
        """The slots for a model that has vectors and matrices.

        To find the parts of a state that are shaped like the parameters, `optax.tree_map_params`
        calls `init` on an object that has no leaves, and looks for that object in the result.
        """
        names: set[str] = set()
        for shape in ((512,), (512, 512)):
            values = vars(h) | dict.fromkeys(self.per_leaf, True)
            for name in self.per_leaf.keys() & self.rule.leaf_arguments.keys():
                spec = self.rule.hyperparameters()[name]
                shared = spec if isinstance(spec, str | int | float) else None
                values[name] = self.rule.leaf_arguments[name](shared, shape)
            init = functools.partial(kernels.init_leaf, self.kind)
            p = jax.ShapeDtypeStruct(shape, np.float32)
            names.update(jax.eval_shape(init, p, Hyper(**values)))
        return sorted(names)


def _slots_of(state: RuleState, i: int) -> Stored:
    return {name: column[i] for name, column in state.slots.items() if i in column}


def _unfrozen(frozen: Array, leaf: Array) -> Array:
    """The opposite of a frozen part's mask, with as many axes as its leaf."""
    return jnp.ones((1,) * leaf.ndim, bool) & ~frozen


def _fetched(x: Any) -> Array:
    return on_device(jnp.asarray(x))


def _in_place_of(old: Array, new: Array) -> Array:
    """`new` in a buffer of its own, and with the type of `old`, under `shard_map` too."""
    return vary_like(cast_like(jnp.copy(new), old), [old])
