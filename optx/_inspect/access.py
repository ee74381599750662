"""Reads the metrics and the loss scale of a state, and reads or pins its learning rate.

A record offers its scalars through a `metrics` method. To *pin* a rate is to store it in the
record's `pinned_rate`, which the step then uses in place of the transformation's own. Only an array
changes, so nothing is compiled again.
"""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.compiled import compiled_if_possible
from optx._arrays.dtypes import cast, widen
from optx._arrays.scopes import Mark, scope
from optx._config.arguments import Scalar, Tree, Within
from optx._core.records import Record, is_zeroed
from optx._core.rule.state import NOT_PINNED, RuleState
from optx._inspect.find import (
    edited,
    exactly,
    fetched,
    filled,
    find,
    with_records,
    with_scalars_fetched,
)
from optx._trees.boxes import unboxed
from optx._wrappers.guards import LossScaleState, scale_in_force
from optx._wrappers.inject import InjectState


def _has_rate(record: Record) -> bool:
    return "learning_rate" in _metrics_of(record)


def _rate_holder(state: Tree, name: str | None) -> RuleState | InjectState:
    """The one record whose learning rate `name` picks. It is an error if there is not just one."""
    entries = [entry for entry in find(state, name) if _has_rate(entry.record)]
    # The rates inside `inject_hyperparams` follow from its own.
    injected = (e.record.inner for e in entries if isinstance(e.record, InjectState))
    following = {id(entry.record) for inner in injected for entry in find(inner)}
    entries = [e for e in entries if id(e.record) not in following or e.name == name]
    entries = exactly(entries, name)
    if len(entries) == 1:
        return entries[0].record
    if entries:
        raise ValueError(
            f"Several links have a learning rate: {[e.name for e in entries]}. Pick one with name=."
        )
    raise ValueError(
        f"No link{'' if name is None else f' under {name!r}'} has a learning rate. In a chain of "
        "your own, use optx.scale_by_learning_rate in place of scale or an Optax link."
    )


def _metrics_of(record: Record) -> dict[str, Array]:
    return with_scalars_fetched(record).metrics() if hasattr(record, "metrics") else {}


def get_learning_rate(state: Tree, name: str | None = None) -> Array:
    """The pinned rate if there is one, else the rate last used; before any step, the first.

    It reads optx's own links, so a rate inside one of Optax's links or in a plain `scale` is an
    error.

    Args:
        state: An optimizer state. If it is replicated for `pmap`, so is the result.
        name: The link or group to read, where several have a rate.

    Examples:
        >>> print(optx.get_learning_rate(optx.sgd(0.25).init(jnp.zeros(2))))
        0.25
    """
    return _metrics_of(_rate_holder(with_records(state), name))["learning_rate"]


def set_learning_rate(state: Tree, value: "Scalar | None", name: str | None = None) -> Tree:
    """A state whose learning rate is pinned to `value`. Nothing recompiles.

    Args:
        state: An optimizer state, inside `jit` or out, replicated or not.
        value: The rate to use from now on. `None` returns to the transformation's own. A JAX array
            that is negative counts as 0.
        name: The link or group to set, where several have a rate.

    Examples:
        >>> state = optx.set_learning_rate(optx.sgd(0.1).init(jnp.zeros(2)), 0.5)
        >>> print(optx.get_learning_rate(state))
        0.5
    """
    if type(value) is not float:
        return _with_rate(name, None, None, state, value)[0]
    _check_rate(value)  # while it is concrete
    return compiled_if_possible(_with_rate, name, None, state, value)[0]


_check_rate = functools.partial(Within("[0, inf)"), "set_learning_rate: value")


def _with_rate(
    name: str | None, inputs: None, params: None, state: Tree, value: Scalar | None
) -> tuple[Tree]:
    record = _rate_holder(state, name)

    template = unboxed(record.pinned_rate)
    rate: Scalar = NOT_PINNED if value is None else value
    is_per_replica = jnp.ndim(template) and getattr(value, "shape", ()) == template.shape
    if value is not None and not is_per_replica:
        rate = _check_rate(value)
    if isinstance(rate, Array):  # it cannot be refused, and a negative pin would mean none
        rate = jnp.where(fetched(rate) < 0, 0, fetched(rate))

    def pin(record: Record, rate: Scalar) -> Record:
        like = unboxed(record.pinned_rate)
        record = record._replace(pinned_rate=filled(record.pinned_rate, rate, like))
        # The step takes a record whose rate and pin are both 0 for one that `zeros_like` has reset.
        # So a real pin of 0 needs a last rate that is not quite 0.
        field = "own_rate" if isinstance(record, InjectState) else "learning_rate"
        last, pinned = (fetched(unboxed(getattr(record, k))) for k in (field, "pinned_rate"))
        last = _unless_all_zero(last, pinned)
        return record._replace(**{field: filled(getattr(record, field), last, like)})

    def pin_injected(inject: InjectState) -> InjectState:
        current = unboxed(inject.own_rate) if value is None else rate
        current = filled(inject.hyperparams["learning_rate"], current, template)
        return pin(inject, rate)._replace(
            hyperparams=inject.hyperparams | {"learning_rate": current}
        )

    if not isinstance(record, InjectState):
        return (edited(state, {id(record): functools.partial(pin, rate=rate)}),)
    if others := [key for key in record.hyperparams if key.endswith("_learning_rate")]:
        raise ValueError(
            f"set_learning_rate would leave {others[0]} as it is. Assign both in the "
            "hyperparams of inject_hyperparams, or drop that wrapper, and a pin scales both."
        )
    # If there is one rule inside, release its pin, which would override the new one. If there are
    # several, the user pinned each on purpose, so they keep their pins.
    rules = [entry.record for entry in find(record.inner) if _has_rate(entry.record)]
    released = {id(x): functools.partial(pin, rate=NOT_PINNED) for x in rules if len(rules) == 1}
    return (edited(state, {id(record): pin_injected, **released}),)


@jax.jit
def _unless_all_zero(rate: Array, pinned: Array) -> Array:
    return jnp.where(is_zeroed(rate, pinned), jnp.finfo(rate.dtype).tiny, rate)


def metrics(state: Tree) -> dict[str, Array]:
    """A flat dict of scalars keyed `link/metric`, at no pass over the parameters.

    The metrics are `count`, `learning_rate`, `grad_norm` (before clipping), `loss_scale`, `skipped`
    (this step), `total_skipped`, `consecutive_skipped`, the `scale` of `reduce_on_plateau`,
    the `noise_scale` of `accumulate`, the norms of `record_norms` (vectors for stacked leaves),
    a line search's `value`, `evaluations` and `failed`, and the values in `inject_hyperparams`.
    They are copies, so they outlive a donated state.

    Wrapping a link does not rename it. In a `partition`, a group with one link goes by its label,
    and the links of a longer group by `label/link`.

    Examples:
        >>> tx = optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(1e-3))
        >>> [key for key in optx.metrics(tx.init(jnp.zeros(2))) if not key.endswith("count")]
        ['adamw/learning_rate', 'clip_by_global_norm/grad_norm']
    """
    return dict(compiled_if_possible(_metrics, None, None, state)[0])


def _metrics(static: None, inputs: None, params: None, state: Tree) -> tuple[Tree]:
    found = collections.OrderedDict(  # JAX would sort the keys of a plain dict
        (f"{entry.name}/{metric}", jnp.copy(value))
        for entry in find(with_records(state))
        for metric, value in _metrics_of(entry.record).items()
    )
    return (found,)


def scale_loss(loss: Any, state: Tree) -> Array:
    """`loss`, in float32 or wider, times the current scale of the `loss_scale` in `state`.

    Examples:
        >>> state = optx.loss_scale(optx.sgd(0.1), 1024).init(jnp.zeros(2))
        >>> print(optx.scale_loss(jnp.float16(100), state))
        102400.0
    """
    for entry in find(state):
        if isinstance(entry.record, LossScaleState):
            loss = widen(jnp.asarray(loss))
            scale = scale_in_force(fetched(unboxed(entry.record.loss_scale)))
            with scope(Mark.SCALE_LOSS):
                return loss * cast(scale, loss.dtype)
    raise ValueError(
        "scale_loss(loss, state) found no loss_scale in the state. Wrap the optimizer: "
        "optx.loss_scale(tx)."
    )
