"""The arrays that pass from link to link, and how an update becomes a result.

A leaf starts in `flow.updates` as its gradient, and links replace that array one after another.
Then it *lands*: its update becomes a result in `flow.landed`, which is what the caller gets. A
result is a new parameter for `step` and an update for `update`, and the `Exit` is all that knows
which. Rounding, skipped steps and frozen parts are all settled as a leaf lands.

Most links never think of this, since whatever is left lands at the end of the step. One that needs
the final parameters lands them itself:

    flow = flow.land(leaves)
    params = flow.held(leaves)                               # as the caller will hold them
    flow = flow.with_results(flow.results_at(targets))       # to move them somewhere else
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from optx._arrays.arithmetic import clamp, difference, times, zero_unless
from optx._arrays.backends.dispatch import cond
from optx._arrays.branching import select
from optx._arrays.dtypes import is_narrow, largest, widen
from optx._arrays.keys import fresh_keys
from optx._arrays.norm import norm_of
from optx._arrays.rounding import round_to, straight_through
from optx._arrays.sharding import axis_names, cast_like, full_like, shard_like
from optx._arrays.squares import Norm
from optx._arrays.storage import store
from optx._config.arguments import AxisName
from optx._core.branches import costly_cond
from optx._core.plan import Plan, Projection
from optx._trees.leaves import Arrays, map_leaves, pick, without

T = TypeVar("T")

_NOISE_STREAM = 6


class Exit(NamedTuple):
    """The form of a result. This is all that `step` and `update` do differently."""

    # (param) -> the result that leaves it as it is
    nothing: Callable[[Array], Array]
    # (param, update, key) -> the result of that update, rounded at random if there is a key
    adding: Callable[[Array, Array, Array | None], Array]
    # (param, target) -> the result that takes it there, or as near as a result can
    reaching: Callable[[Array, Array], Array]
    # (param, result) -> the parameter that the caller will hold, to the last bit
    held: Callable[[Array, Array], Array]
    # (param, result) -> how far the parameter moves
    moved: Callable[[Array, Array], Array]
    # (param) -> whether its result can pass through a branch at no cost
    suits_branch: Callable[[Array], bool]
    # Whether a result is the parameter itself, and so always reaches its target.
    is_exact: bool


class Flow(NamedTuple):
    """A link widens what it reads to float32, and leaves its updates wide."""

    plan: Plan
    exit: Exit
    params: Arrays  # as they were before this step
    updates: Arrays  # a leaf is here until it lands,
    landed: Arrays  # and then here, in the form that `exit` gives it
    extra: Mapping[str, Any]  # the caller's keywords
    # For rounding noise: the sum of the state's counters, or None if it has none.
    clock: Array | None = None
    # These three are explained in `skipping.py`. None means "surely true".
    step_ok: Array | None = None  # inside a guard: false if this step is skipped
    has_data: Array | None = None  # false if this call's gradients must not count
    has_value: Array | None = None  # the same for its `value=`
    # Gives the norm of some of the updates without reading them again, where that can be done.
    known_norm: Callable[[list[int], AxisName], Norm] | None = None
    # For a gradient that came as a `Rows`, a mask of the rows that take the step.
    rows: Arrays = {}  # noqa: RUF012
    # The gradients that freezing has hidden, for as long as no link has changed the updates.
    hidden: Arrays = {}  # noqa: RUF012
    # The updates as a clip left them, if that made them too small for any square to overflow.
    clipped: Arrays = {}  # noqa: RUF012

    # Changing the updates

    def with_updates(self, updates: Arrays) -> "Flow":
        return self._replace(updates=updates, known_norm=None, hidden={})

    def scaled(self, scale: Callable[[Array], Array]) -> "Flow":
        """Multiplies every update by one number, which is what `scale` does to an array.

        A later norm is scaled in the same way. Measuring it afresh would write the products out.
        """

        def known_norm(leaves: list[int], axis_name: AxisName) -> Norm:
            norm = self.part(leaves).norm(axis_name)
            return Norm(scale(norm.scaled), norm.rescale)

        return self.with_updates(map_leaves(scale, self.updates))._replace(known_norm=known_norm)

    def times(self, *factors: ArrayLike) -> "Flow":
        """Multiplies every update by some scalars."""
        flow = self.scaled(lambda update: times(update, *factors))
        # The rows that a `Rows` does not name stay zero, even if a factor is NaN.
        return flow._replace(
            updates=flow.updates | map_leaves(zero_unless, self.rows, flow.updates)
        )

    def is_squarable(self) -> bool:
        """Whether the updates are known to need no clamp before they are squared."""
        return all(self.clipped.get(i) is update for i, update in self.updates.items())

    # Groups of leaves

    def part(self, leaves: Collection[int]) -> "Flow":
        """This flow with only some of its leaves."""
        parts: dict[str, Any] = {name: pick(getattr(self, name), leaves) for name in _BY_LEAF}
        return self._replace(**parts)

    def joined(self, parts: Sequence["Flow"]) -> "Flow":
        """This flow with the leaves of `parts` in place of its own."""

        def merged(name: str) -> Any:
            arrays = {i: x for part in parts for i, x in getattr(part, name).items()}
            return pick(arrays, arrays)  # in order

        return self._replace(**{name: merged(name) for name in _BY_LEAF}, known_norm=None)

    # Norms

    def norm(self, axis_name: AxisName = None) -> Norm:
        """The joint norm of the updates."""
        if self.known_norm is None:
            return norm_of(self.updates.values(), axis_name)
        return self.known_norm(list(self.updates), axis_name)

    def measured(self, axis_name: AxisName = None) -> tuple["Flow", Norm]:
        """That norm, and a flow that shares it with later links, so that they need no pass."""
        asked, norm = (list(self.updates), axis_names(axis_name)), self.norm(axis_name)

        def known_norm(leaves: list[int], axis: AxisName) -> Norm:
            return norm if (leaves, axis_names(axis)) == asked else self.part(leaves).norm(axis)

        return self._replace(known_norm=known_norm), norm

    # Work that happens only on some steps

    def when(
        self, condition: Array | bool, then: Callable[[], T], otherwise: T, *, costly: bool = False
    ) -> T:
        """`then()` if `condition` holds and the step is not skipped, else `otherwise`.

        The back end branches or selects. For `costly` work, such as a factorisation or a whole
        inner step, it always branches. `then` may be traced more than once.
        """
        if self.step_ok is not None:
            if condition is True:  # a branch would save nothing, since few steps are skipped
                return select(self.step_ok, then, lambda: otherwise)
            condition &= self.step_ok
        return (costly_cond if costly else cond)(condition, then, lambda: otherwise)

    def revert_if_skipped(self, new: T, old: T) -> T:
        """`new`, or `old` on a skipped step. Later work should read the result, and not `new`."""
        return new if self.step_ok is None else select(self.step_ok, lambda: new, lambda: old)

    # Landing: the only code that makes or reads a result

    def land(self, leaves: Collection[int]) -> "Flow":
        """Turns the updates of `leaves` into results. No link may change those updates later."""
        updates, results = pick(self.updates, leaves), {}
        keys = self.rounding_keys(updates)
        for i, update in updates.items():
            param = self.params[i]
            results[i] = self.exit.adding(param, update, keys.get(i))
            if self.step_ok is not None:
                checked = update if self.plan.has_params else None
                results[i] = _if_ok(self.exit, self.step_ok, results[i], param, checked)
        return self.with_results(self._unless_frozen(results))

    def held(self, leaves: Collection[int]) -> Arrays:
        """These parameters as the caller will hold them, so far as they have landed."""
        params = pick(self.params, leaves)
        return params | map_leaves(self.exit.held, params, self.landed)

    def moves(self) -> Arrays:
        """How far each leaf that has an update or a result is to move."""
        return self.updates | map_leaves(self.exit.moved, self.params, self.landed)

    def results_so_far(self, leaves: Iterable[int]) -> Arrays:
        """The results of these leaves. One that has not landed stays where it is."""
        return {i: self._result_so_far(i) for i in leaves}

    def results_at(
        self,
        targets: Arrays,
        projections: Sequence[Projection] = (),
        keys: Arrays | None = None,
        where: Arrays | None = None,
    ) -> Arrays:
        """The results that take some parameters to `targets`, or as near as the exit can.

        Args:
            targets: Where the parameters are to go.
            projections: The sets that the targets are in, and that no rounding may leave.
            keys: For the leaves that are rounded at random, from `rounding_keys`.
            where: For some leaves, a mask of the elements that move. The rest keep their result.
        """
        rounded = {
            i: rounded_for(targets[i], self.params[i], key, self.updates.get(i))
            for i, key in pick(keys or {}, targets).items()
        }
        if rounded:
            targets = self.projected(targets | rounded, projections)
        results = map_leaves(self.exit.reaching, self.params, targets)
        if projections and not self.exit.is_exact:
            reached = map_leaves(self.exit.held, self.params, results)
            results = map_leaves(_nudged, results, reached, self.projected(reached, projections))
        if self.exit.is_exact:  # a parameter that has landed at its target keeps the sign of a zero
            results |= map_leaves(_unless_equal, results, self.landed)
        # Falling back on the old parameters would force a copy of them, even in a select.
        for i, moves in pick(where or {}, results).items():
            results[i] = jnp.where(moves, results[i], self._result_so_far(i))
        if self.step_ok is not None:
            results = self.revert_if_skipped(results, self.results_so_far(results))
        return self._unless_frozen(results)

    def with_results(self, results: Arrays) -> "Flow":
        return self._replace(updates=without(self.updates, results), landed=self.landed | results)

    def projected(self, targets: Arrays, projections: Iterable[Projection]) -> Arrays:
        """`targets`, taken into the set of each projection. They keep their dtypes."""
        for function, seen, moved in projections:
            if own := pick(targets, moved):
                given = self.held(without(pick(self.params, seen), targets)) | pick(targets, seen)
                # A frozen part is shown as zeros, so that it counts in no norm.
                given = self.plan.unless_frozen(map_leaves(widen, given), lambda i: -0.0)
                allowed = map_leaves(cast_like, function(given), own)
                targets = targets | self.plan.unless_frozen(allowed, own.__getitem__)
        return targets

    def rounding_keys(self, leaves: Collection[int]) -> Arrays:
        """This step's key for each of these leaves that is rounded at random."""
        weights = pick(self.plan.params, self.plan.rounded)
        return fresh_keys(weights, leaves, self.clock, _NOISE_STREAM)

    def _result_so_far(self, i: int) -> Array:
        return self.landed[i] if i in self.landed else self.exit.nothing(self.params[i])

    def _unless_frozen(self, results: Arrays) -> Arrays:
        return self.plan.unless_frozen(results, self._result_so_far)


_BY_LEAF = ("params", "updates", "landed", "rows", "hidden")


# The arithmetic of landing. Each function is jitted, so that it is traced once for each shape.


@jax.jit
def add(param: Array, update: Array) -> Array:
    """The exact sum, in float32 or wider."""
    return shard_like(widen(param) + widen(update), param)


def _is_in_range(param: Array, update: Array) -> Array:
    """Where the parameter's dtype can hold the sum, and for a 16-bit one the update too."""
    size = abs(add(param, update))
    if is_narrow(param):
        size = jnp.maximum(size, shard_like(abs(widen(update)), param))
    return size <= largest(param.dtype)


def _at_random(param: Array, update: Array, key: Array) -> tuple[Array, Array]:
    """Where rounding at random applies, and what it gives.

    It leaves alone an element that does not move, and one that is about to overflow.
    """
    step = shard_like(widen(update), param)
    applies = (abs(step) > 0) & _is_in_range(param, update)
    return applies, round_to(add(param, update), param.dtype, key, step)


@jax.jit
def _new_param(param: Array, update: Array, key: Array | None = None) -> Array:
    new = add(param, update)
    return cast_like(new if key is None else jnp.where(*_at_random(param, update, key), new), param)


def _new_update(param: Array, update: Array, key: Array | None, is_read: bool = True) -> Array:
    if not is_narrow(param):
        return cast_like(update, param)
    return _narrow_update(param, update, key, is_read)


@functools.partial(jax.jit, static_argnums=3)
def _narrow_update(param: Array, update: Array, key: Array | None, is_read: bool) -> Array:
    """With a key, the update that takes the parameter to a value that it can hold exactly."""
    if key is not None:
        applies, new = _at_random(param, update, key)
        update = jnp.where(applies, new - widen(param), shard_like(widen(update), param))
    return store(update, param) if is_read else cast_like(update, param)


@jax.jit
def _update_reaching(param: Array, target: Array) -> Array:
    """Two finite values can be further apart than their dtype can say. It then goes part way."""
    gap = difference(shard_like(target, param), param)
    is_infinite = jnp.isinf(param) | shard_like(jnp.isinf(target), param)
    return store(jnp.where(is_infinite, gap, clamp(gap, largest(param.dtype))), param)


@functools.partial(jax.jit, static_argnums=0)
def _if_ok(exit: Exit, step_ok: Array, result: Array, param: Array, update: Array | None) -> Array:
    """A guard also promises that no step takes a parameter out of range."""
    ok = step_ok if update is None else step_ok & _is_in_range(param, update)
    return jnp.where(ok, result, exit.nothing(param))


@jax.jit
def _unless_equal(new: Array, old: Array) -> Array:
    return straight_through(jnp.where(new == old, old, new), new)


@jax.jit
def rounded_for(
    target: Array, param: Array, key: Array | None = None, step: Array | None = None
) -> Array:
    """`target` as a value that `param` can hold. With a key, it is rounded at random."""
    step = None if step is None else shard_like(step, target)
    return cast_like(round_to(target, param.dtype, key, step), param)


@jax.jit
def _nudged(update: Array, reached: Array, allowed: Array) -> Array:
    """`update`, one last digit further where its rounding has left the parameter out of bounds."""
    if jnp.iscomplexobj(update):
        return update
    wide, inwards = widen(update), jnp.sign(difference(allowed, reached))
    step = jax.lax.stop_gradient(inwards * abs(wide) * float(jnp.finfo(update.dtype).eps))
    return jnp.where(abs(step) > 0, store(wide + step, update), update)


STEP = Exit(
    nothing=lambda param: param,
    adding=_new_param,
    reaching=lambda param, target: cast_like(target, param),
    held=lambda param, result: result,
    moved=lambda param, result: difference(result, param),
    suits_branch=lambda param: True,  # it is written over the parameter in any case
    is_exact=True,
)
UPDATE = Exit(
    nothing=jax.jit(lambda param: full_like(param, -0.0)),
    adding=_new_update,
    reaching=_update_reaching,
    held=_new_param,
    moved=lambda param, result: result,
    # The compiler fuses an update into the caller's sum, and a branch would make it write the
    # update out. That is cheaper than a select only for a 16-bit one, which is slow to round.
    suits_branch=is_narrow,
    is_exact=False,
)
# XLA may drop a cast to 16 bits and back. Ruling that out takes a tenth of a step's time, and
# matters only to a link that reads what the caller will hold.
UNREAD_UPDATE = UPDATE._replace(adding=functools.partial(_new_update, is_read=False))
