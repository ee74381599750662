"""Hyperparameters that live in the state.

`inject_hyperparams(factory)(**arguments)` keeps the numeric arguments in its record. Each time that
it is bound, it calls the factory again with those values, and binds the links that come out.
"""

import contextlib
import functools
import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from optx._arrays.counters import at_step, counter, safe_increment
from optx._arrays.dtypes import cast, scalar_dtype
from optx._arrays.sharding import on_device
from optx._config.arguments import Check, OneOf, Tree, Whole, is_traced
from optx._config.base import by_value, check_in, plain
from optx._core.chain import as_link
from optx._core.flow import Flow
from optx._core.link import Node, Sequential
from optx._core.plan import REINITIALISE, Plan
from optx._core.records import State, is_zeroed, record, walk
from optx._core.rule.state import NOT_PINNED
from optx._core.transformation import GradientTransformation, Transformation
from optx._schedules import power_decay
from optx._stored import is_builtin, stored
from optx._trees.by_path import by_path
from optx._trees.leaves import Arrays
from optx._wrappers.ema import EmaState, ema

RATE = "learning_rate"
# These pass for a number or, being callable, for a schedule.
_NEVER_INJECTED = bool | type | by_path | jax.sharding.Mesh


@record(inner="inner")
class InjectState(NamedTuple):
    steps: Array
    hyperparams: dict[str, Array]  # the values last used, or assigned since
    hyperparams_states: dict[str, Tree]  # of the schedules that keep any
    own_rate: Array | None  # the `learning_rate` to go back to when it is unpinned
    pinned_rate: Array
    inner: State

    def metrics(self) -> dict[str, Array]:
        values = {name: jnp.asarray(x) for name, x in self.hyperparams.items()}
        scalars = {name: x for name, x in values.items() if x.ndim <= jnp.ndim(self.steps)}
        return {"count": self.steps} | scalars

    @property
    def inner_state(self) -> Tree:
        """Optax's name for the field. For a factory of Optax's, this is that link's own state."""
        return self.inner["custom"] if [*self.inner] == ["custom"] else self.inner


def inject_hyperparams(
    inner_factory: Callable[..., Any],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: "DTypeLike | None" = None,
) -> Callable[..., GradientTransformation]:
    """Makes a factory keep its numeric arguments in the state, to be read and assigned there.

    `state.hyperparams` is a dict of them. An assigned value holds from the next step on, unless the
    argument is a schedule, whose own value replaces it. `metrics` reports them all, and
    `set_learning_rate` sets the one named `learning_rate`, even over a schedule. In a chain, the
    record is `state["inject_hyperparams"]`.

    To log or set only the rate, `metrics` and `set_learning_rate` need no wrapper.

    Args:
        inner_factory: A function that returns a transformation, such as `adamw`.
        static_args: The arguments to pass on as they are: integers that decide shapes, and
            functions that are not schedules. Masks, dtypes, meshes, `by_path`s, and such arguments
            of optx's own transformations need not be listed.
        hyperparam_dtype: The dtype to keep them in, if wider than float32. By default, float32
            unless the parameters are wider.

    Examples:
        >>> tx, params = optx.inject_hyperparams(optx.sgd)(learning_rate=0.5), jnp.zeros(())
        >>> state = tx.init(params)
        >>> state.hyperparams["learning_rate"] *= 0.5
        >>> print(tx.step(1.0, params, state)[0])
        -0.25
    """
    if not callable(inner_factory):
        raise TypeError(
            f"inject_hyperparams takes a function that builds a transformation, got "
            f"{inner_factory!r}. Write inject_hyperparams(adamw)(learning_rate=1e-3)."
        )
    static = (static_args,) if isinstance(static_args, str) else tuple(sorted(static_args))
    signature = inspect.signature(inner_factory)
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        for name in static:
            OneOf(tuple(signature.parameters))("inject_hyperparams: each of static_args", name)
    dtype = None if hyperparam_dtype is None else jnp.dtype(hyperparam_dtype).name
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"inject_hyperparams: hyperparam_dtype must be a float, got {dtype}.")

    @functools.wraps(inner_factory, updated=())
    def build(*args: Any, **kwargs: Any) -> GradientTransformation:
        bound = signature.bind(*plain(args), **plain(kwargs))
        bound.apply_defaults()
        return Injected(inner_factory, _by_name(bound), static, dtype)

    return build


def _by_name(bound: inspect.BoundArguments) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            arguments |= value
        elif kind is not inspect.Parameter.VAR_POSITIONAL:
            arguments[name] = value
        elif value:
            raise TypeError(f"inject_hyperparams: *{name} have no names. Pass them by keyword.")
    return arguments


@stored
class Injected(Transformation):
    """Builds `factory(**arguments)` anew at each step, from the values in its record."""

    factory: Callable[..., Any]
    arguments: Mapping[str, Any]
    static_args: tuple[str, ...]
    hyperparam_dtype: str | None

    _name = "inject_hyperparams"
    _record = InjectState
    _has_bare_state = True
    _shows_arguments = False

    @property
    def _keywords(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("*",) if any(map(_has_state, self._injected.values())) else ()

    def __repr__(self) -> str:
        options = {"static_args": self.static_args, "hyperparam_dtype": self.hyperparam_dtype}
        outer = [getattr(self.factory, "__name__", repr(self.factory))]
        outer += [f"{name}={value!r}" for name, value in options.items() if value]
        defaults = {k: p.default for k, p in inspect.signature(self.factory).parameters.items()}
        inner = [
            f"{name}={value!r}"
            for name, value in self.arguments.items()
            if name not in defaults or by_value(value) != by_value(defaults[name])
        ]
        return f"{self._name}({', '.join(outer)})({', '.join(inner)})"

    @functools.cached_property
    def _injected(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self.arguments.items()
            if name not in self.static_args
            and _is_hyperparameter(name, value)
            and not _is_static(self.factory, name, value)
        }

    @functools.cached_property
    def _inside(self) -> Sequential:
        """The links at step 0, for questions about their structure."""
        with jax.ensure_compile_time_eval():  # so that no tracer is cached
            states = self._schedule_states()
            values = {k: self._own_value(k, 0, states, float, {}) for k in self._injected}
            # The numbers go in as NumPy values, since a JAX array is not checked against its range.
            arrays = {k: x for k, x in self._injected.items() if isinstance(x, Array)}
            return self._build(jax.tree.map(_without_device, values) | arrays)

    def _build(self, hyperparams: Mapping[str, Any]) -> Sequential:
        built = self.factory(**{**self.arguments, **hyperparams})
        return as_link(f"{self._name}: what inner_factory returns", built)._chain

    def _schedule_states(self) -> dict[str, Any]:
        return {name: value.init() for name, value in self._injected.items() if _has_state(value)}

    def _own_value(
        self, name: str, steps: Any, states: Mapping[str, Any], dtype: Any, extra: Mapping[str, Any]
    ) -> Any:
        value = self._injected[name]
        if _has_state(value):
            return value(states[name], **extra)
        label = f"{self._name}: {name}, unless listed in static_args,"
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        return at_step(label, value, steps, dtype) if callable(value) else value

    def _bind(self, plan: Plan, leaves: Arrays) -> Node:
        # The links are built from this step's values, since even a mask may depend on them.
        given = None if plan.binding is None else plan.binding.record
        now = None if given is None else self._at_this_step(given, plan.extra)
        links = self._inside if now is None else self._build_like_inside(now.hyperparams)
        inner = links.bind(plan, leaves)

        def init(params: Arrays) -> InjectState:
            first = now or self._first_record(params)
            links = self._build(first.hyperparams)
            return first._replace(inner=links.bind(Plan(plan.layout, params), params).init(params))

        def run(flow: Flow, state: InjectState) -> tuple[Flow, InjectState]:
            assert now is not None
            old = state.hyperparams_states
            states = {name: self._injected[name].update(x, **flow.extra) for name, x in old.items()}
            flow, new = inner.run(flow, state.inner)
            steps = safe_increment(state.steps)
            return flow, now._replace(steps=steps, hyperparams_states=states, inner=new)

        return Node(inner.leaves, run, init)

    def _build_like_inside(self, hyperparams: Mapping[str, Any]) -> Sequential:
        """A traced number has no sign, so each link takes its effect from the one at step 0."""
        links = self._build(hyperparams)
        for link, first in zip(links.all, self._inside.all):
            if type(link) is type(first):
                vars(link)["_effect"] = first._effect
        return links

    def _first_record(self, params: Arrays) -> InjectState:
        dtype: DTypeLike = scalar_dtype(params.values())
        if self.hyperparam_dtype is not None:
            chosen = jnp.promote_types(self.hyperparam_dtype, jnp.float32)
            dtype = jax.dtypes.canonicalize_dtype(chosen)
        states = self._schedule_states()
        values = {
            name: _as_stored(name, self._own_value(name, counter(), states, dtype, {}), dtype)
            for name in self._injected
        }
        own_rate = jnp.copy(values[RATE]) if RATE in values else None
        return InjectState(counter(), values, states, own_rate, jnp.full((), NOT_PINNED, dtype), {})

    def _repaired_after_zeroing(self, state: InjectState) -> InjectState:
        """After a reset with `zeros_like`, the values are the code's again.

        Only `init` reads a traced argument, whose trace may have ended long before a step.
        """
        own_rate, dtype = state.own_rate, state.pinned_rate.dtype
        is_reset = is_zeroed(*jax.tree.leaves((state.steps, state.pinned_rate, own_rate)))
        values = dict(state.hyperparams)
        for name, given in self._injected.items():
            if name in values and not callable(given) and not is_traced(given):
                own, stored = (_as_stored(name, x, dtype) for x in (given, values[name]))
                values[name] = jnp.where(is_reset, own, stored)
        return state._replace(
            hyperparams=values,
            own_rate=None if own_rate is None else jnp.where(is_reset, values[RATE], own_rate),
            pinned_rate=jnp.where(is_reset, NOT_PINNED, state.pinned_rate),
        )

    def _at_this_step(self, state: InjectState, extra: Mapping[str, Any]) -> InjectState:
        """The record with this step's hyperparameters."""
        if state.hyperparams.keys() != self._injected.keys():
            raise ValueError(
                f"{self._name}: state.hyperparams must have the keys {sorted(self._injected)}, "
                f"but has {sorted(state.hyperparams)}. {REINITIALISE}"
            )
        state = self._repaired_after_zeroing(state)
        values, states, own_rate = dict(state.hyperparams), state.hyperparams_states, state.own_rate
        dtype = state.pinned_rate.dtype
        for name, given in self._injected.items():
            if callable(given):
                values[name] = self._own_value(name, state.steps, states, dtype, extra)
            values[name] = _as_stored(name, values[name], dtype)
        values |= self._power_decays(values, state)
        if callable(self._injected.get(RATE)):
            own_rate = values[RATE]
            values[RATE] = jnp.where(state.pinned_rate < 0, own_rate, state.pinned_rate)
        return state._replace(hyperparams=values, own_rate=own_rate)

    def _power_decays(self, values: Mapping[str, Array], state: InjectState) -> dict[str, Array]:
        """`ema` reads a `power_decay` at the number of its averages, but gets only a value here."""
        names = [name for name, given in self._injected.items() if isinstance(given, power_decay)]
        links = self._build(values).all if names else ()
        steps = next(
            (x.steps for _, x in walk(state.inner) if isinstance(x, EmaState)), state.steps
        )
        return {
            name: self._own_value(name, steps // link.every, {}, values[name].dtype, {})
            for link in links
            for name in names
            if isinstance(link, ema) and link.decay is values[name]
        }

    def _parts(self) -> dict[str | None, Sequential]:
        return {None: self._inside}


def _is_hyperparameter(name: str, value: Any) -> bool:
    if name == "mask" or name.endswith("_mask") or isinstance(value, _NEVER_INJECTED):
        return False
    if isinstance(value, Array | np.ndarray):
        return jnp.issubdtype(value.dtype, jnp.number)  # not a flag, or a random key
    return callable(value) or isinstance(value, numbers.Real)


def _is_static(factory: Callable[..., Any], name: str, value: Any) -> bool:
    """Whether one of our own factories declares that this argument is no traced number."""
    if isinstance(factory, functools.partial):
        return _is_static(factory.func, name, value)
    field = getattr(factory, "_declared", {}).get(name)
    check = None if field is None else check_in(field.type, value)
    if field is not None and callable(value):
        # A function is a schedule only where a number may stand. A user's rule may not say.
        return is_builtin(factory) if check is None else _refuses_numbers(check)
    return isinstance(check, Whole) and check.static


def _refuses_numbers(check: Check) -> bool:
    for number in (0.5, 1, 2**20):  # every range of ours holds one of these
        with contextlib.suppress(TypeError, ValueError):
            check("", number)
            return False
    return True


def _has_state(schedule: Any) -> bool:
    """Whether it follows Optax's `StatefulSchedule` protocol."""
    return callable(schedule) and hasattr(schedule, "init") and hasattr(schedule, "update")


def _without_device(value: Any) -> Any:
    return value if isinstance(value, jax.core.Tracer) else np.asarray(value)


def _as_stored(name: str, value: Any, dtype: DTypeLike) -> Array:
    """A value in a buffer of its own, and of one type however it was written or assigned."""
    value = on_device(value) if isinstance(value, Array) else value
    value = jnp.array(value, dtype if isinstance(value, float) or name == RATE else None)
    return cast(value, dtype if jnp.issubdtype(value.dtype, jnp.floating) else value.dtype)
