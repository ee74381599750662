"""`make_step`: a loss and an optimizer as one training step, and what a loss may call to help it.

This module decides what is differentiated, how replicas share a batch, and what the optimizer is
told. `_compile/training` then weaves the traced optimizer step into the traced backward pass.
"""

import contextlib
import inspect
import math
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from optx._arrays.dtypes import cast, widen
from optx._arrays.indexing import looked_up
from optx._arrays.scopes import Mark, scope
from optx._arrays.sharding import axis_names, split_axes, sum_over_shards, untracked
from optx._config.arguments import AxisName, Tree
from optx._core.chain import as_link
from optx._core.checker import TO_RESUME, Trait, frozen_at_once
from optx._core.edge import KEYWORDS, conjugated, differentiated
from optx._core.plan import Plan
from optx._core.rows import Rows, checked_indices
from optx._core.transformation import Transformation
from optx._inspect.access import scale_loss
from optx._smooth.constraints import within_bounds
from optx._smooth.method import QuasiNewton, full_precision
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays, is_array, is_trainable, without
from optx._versions import (
    CAN_REWRITE,
    axis_size,
    manual_axes,
    require_known_shards,
    require_rewriting,
    varying_axes,
)

_ORDER = "the step takes (params, state, *args) and returns (params, state, value)"


def make_step(
    loss: "Callable[..., Any]", tx: "Any", *, has_aux: bool = False, axis_name: "Any" = None
) -> "Callable[..., tuple[Any, Any, Any]]":
    """Returns `step(params, state, *args, **keywords) -> (params, state, value)`.

    The step is `jax.grad` of `loss(params, *args)` and then `tx.step`, and `value` is what `loss`
    returned. Jit it, and donate the parameters and the state.

    It takes less memory wherever the loss scans stacked parameters, as with `lax.scan` or Flax's:
    each layer steps during the backward pass. A global norm costs a second pass through the layers,
    unless it is inside `accumulate`. A warning names any stack that needs its whole gradient. Of a
    table that the loss reads with `take_rows`, only the rows that it read take the step.

    A keyword goes to `loss` if that names it, and to the links if one reads it. The step supplies
    `value=`, `grad=` and `value_fn=` itself, and applies `scale_loss` if `tx` has a `loss_scale`.

    Parameters outside the stacks, and those of a long scan over tiny entries, get an ordinary
    gradient. There is a third pass only if one norm depends on another, as when both the gradients
    and the updates are clipped.

    Args:
        loss: A function from the parameters and any other arguments to a real scalar.
        tx: The optimizer, from optx or from Optax.
        has_aux: Whether `loss` returns a pair of that scalar and anything else.
        axis_name: The `pmap` or `shard_map` axis over which the gradients and the loss, though not
            `aux`, are averaged. `()` says that the devices hold separate runs.

    Examples:
        >>> def loss(layers, x):
        ...     return jax.lax.scan(lambda x, w: (x * w, None), x, layers)[0]
        >>> tx, layers = optx.sgd(0.25), jnp.array([2.0, 4.0])
        >>> step = jax.jit(optx.make_step(loss, tx), donate_argnums=(0, 1))
        >>> layers, state, value = step(layers, tx.init(layers), 1.0)
        >>> print(layers, value)
        [1.  3.5] 8.0
    """
    if not callable(loss):
        raise TypeError(f"make_step takes (loss, tx), and the loss is a function; got {loss!r}.")
    link = as_link("make_step: tx", tx)
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name

    def step(params: Tree, state: Tree, *args: Tree, **keywords: Any) -> tuple[Tree, Tree, Tree]:
        link._check_order(_ORDER, state, params=params)
        own, extra = _split_keywords(keywords, loss, 1 + len(args), link._chain.keywords)
        call = _TrainingStep(lambda params: loss(params, *args, **own), link, has_aux, axis_name)
        # A search compares the loss here with those that it evaluates, so all must be as precise.
        with full_precision() if link._chain.find(QuasiNewton) else contextlib.nullcontext():
            return call.step(within_bounds(link, params, state), state, extra)

    return step


def _split_keywords(
    keywords: dict[str, Any], loss: Callable[..., Any], filled: int, read: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits the step's keywords into those for the loss and those for the links.

    `filled` is the number of the loss's arguments that are given by position, and `read` has the
    keywords that the links read. A keyword that nobody wants goes to the links, which report it.
    """
    parameters = list(inspect.signature(loss).parameters.values()) if keywords else []
    named = {x.name for i, x in enumerate(parameters) if i >= filled or x.kind is x.KEYWORD_ONLY}
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters)
    own = [k for k in keywords if k in named or (takes_any and k not in (*read, *KEYWORDS))]
    to_links = [
        k for k in keywords if k not in own or k in read or ("*" in read and k not in named)
    ]
    return {k: keywords[k] for k in own}, {k: keywords[k] for k in to_links}


class _TrainingStep:
    """One call of the step that `make_step` returns. Its `loss` takes only the parameters."""

    def __init__(
        self, loss: Callable[[Tree], Tree], tx: Transformation, has_aux: bool, axis_name: AxisName
    ) -> None:
        self._loss, self._tx, self._has_aux, self._axis_name = loss, tx, has_aux, axis_name
        self._is_scaled = tx._chain.having(Trait.UNSCALES)

    def step(self, params: Tree, state: Tree, extra: dict[str, Any]) -> tuple[Tree, Tree, Tree]:
        layout, axis_name = Layout(params), self._axis_name
        if axis_name != ():
            require_known_shards(manual_axes(), "make_step under shard_map")
        plan = self._tx._plan(layout, differentiated(layout)).plan
        # No link reads the gradient of a leaf that the very first one freezes.
        arrays = without(plan.params, frozen_at_once(plan.route))
        scale = scale_loss(1.0, state) if self._is_scaled else None

        def objective(given: list[Array]) -> tuple[Array, Tree]:
            output = self._loss(layout.replace(dict(zip(arrays, given))))
            share = _share_of_mean(self._scalar_in(output), axis_name)
            scaled = share if scale is None else widen(share) * cast(scale, widen(share).dtype)
            return scaled, (share, output)

        def finish(grads: list[Tree], share: Array, stacks: list[int]) -> Tree:
            tree = layout.build({i: _summed(x, axis_name) for i, x in zip(arrays, grads)})
            value = sum_over_shards(share, axis_name)
            supplied = self._supplied(tree, value, scale, extra)
            known: dict[str, Any] = {"supplies_value": "value" in supplied}
            if axis_name == ():
                known["whole_along"] = [()]
            if stacks:
                known["by_layer"] = {[*arrays][i] for i in stacks}
            keywords = {"conjugate": True} | supplied | extra
            return *self._tx._step(tree, params, state, keywords, **known), value

        self._check_float16(plan)
        whole = _step_class()(objective, [*arrays.values()], [*map(layout.show, arrays)])
        self._check_loss(whole.uses, plan, arrays)
        (params, state, value), output = whole(finish, (params, state, None))
        if axis_name:
            output = (value, output[1]) if self._has_aux else value
        return params, state, output

    def _check_float16(self, plan: Plan) -> None:
        for i, x in without(plan.params, plan.frozen).items():
            if x.dtype == jnp.float16 and not self._is_scaled:
                raise ValueError(
                    f"make_step: {plan.layout.show(i)} is float16, in which small gradients become "
                    "zero. Wrap the optimizer in optx.loss_scale, or use bfloat16." + TO_RESUME
                )

    def _scalar_in(self, output: Tree) -> Array:
        if self._has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            got = type(output).__name__
            raise TypeError(
                f"make_step: with has_aux=True, loss must return (loss, aux), got {got}."
            )
        loss = output[0] if self._has_aux else output
        if not is_trainable(loss) or jnp.shape(loss) or jnp.iscomplexobj(loss):
            got = jax.typeof(loss).str_short() if is_array(loss) else f"a {type(loss).__name__}"
            hint = (
                " If it returns (loss, aux), pass has_aux=True." if isinstance(loss, tuple) else ""
            )
            raise TypeError(f"make_step: loss must return a real scalar, got {got}.{hint}")
        return jnp.asarray(loss)

    def _supplied(
        self, grads: Tree, value: Array, scale: Array | None, extra: Collection[str]
    ) -> dict[str, Any]:
        """Those of `value=`, `grad=` and `value_fn=` that a link reads and the caller omits."""
        read = self._tx._chain.keywords
        names = [k for k in ("value", "grad", "value_fn") if k not in extra and read & {k, "*"}]
        if "grad" in names and scale is not None:
            grads = jax.tree.map(lambda x: widen(x) / scale if is_trainable(x) else x, grads)

        def value_fn(params: Tree) -> Array:
            # The parameters are equal on all devices, but this makes JAX average their gradients.
            if axes := untracked(axis_names(self._axis_name)):
                params = jax.tree.map(
                    lambda x: lax.pmean(x, axes) if is_trainable(x) else x, params
                )
            share = _share_of_mean(self._scalar_in(self._loss(params)), self._axis_name)
            return sum_over_shards(share, self._axis_name)

        known = {"value": value, "grad": conjugated(grads, "grad" in names), "value_fn": value_fn}
        return {name: known[name] for name in names}

    def _check_loss(self, uses: Callable[..., bool], plan: Plan, arrays: Arrays) -> None:
        from optx._compile.jaxprs import COLLECTIVES

        if self._is_scaled and uses(Mark.SCALE_LOSS):
            raise ValueError("make_step scales the loss itself. Take scale_loss out of the loss.")
        if self._axis_name is None:
            _check_no_drift(plan)
        axes = set(axis_names(self._axis_name))
        if any(varying_axes(x) & axes for x in arrays.values()) and uses(*COLLECTIVES):
            raise ValueError(
                f"make_step: the parameters differ along {self._axis_name!r} and the loss "
                "communicates, so they may be shards, whose gradients must not be averaged. Leave "
                "out axis_name, and end the loss with lax.pmean."
            )


def _step_class() -> Any:
    if not CAN_REWRITE:
        from optx._compile.training.plain import PlainStep

        return PlainStep
    from optx._compile.training.step import WholeStep

    return WholeStep


def _check_no_drift(plan: Plan) -> None:
    """Refuses devices that would each step on their own gradient, and so drift apart."""
    axes = {name for name in untracked(manual_axes()) if axis_size(name) > 1}
    for whole in plan.whole_along:
        axes -= set(whole or axes)
    if axes:
        raise ValueError(
            "make_step is under pmap, or shard_map with check_vma=False, so each device would step "
            "on its own gradient. To average them, pass make_step that axis_name. If the devices "
            "hold separate runs, or the optimizer averages, pass axis_name=()."
        )


def _share_of_mean(x: Array, axis_name: AxisName) -> Array:
    """This device's part of the mean of `x`."""
    axes = split_axes(x, axis_name)
    return x / math.prod(map(axis_size, axes)) if axes else x


def _summed(grad: Tree, axis_name: AxisName) -> Tree:
    """Sums a gradient over the devices. A table's comes as `(indices, rows)`, for a `Rows`."""
    if not isinstance(grad, tuple):
        return sum_over_shards(grad, axis_name)
    axes = split_axes(grad[1], axis_name)
    return Rows(*lax.all_gather(grad, axes, tiled=True) if axes else grad)


Carry = TypeVar("Carry")


def scan_layers(
    block: Callable[[Carry, Tree], tuple[Carry, Tree]], carry: Carry, layers: Tree
) -> tuple[Carry, Tree]:
    """`lax.scan(block, carry, layers)`, with each layer's work redone in the backward pass.

    It keeps only each layer's input. `make_step` treats it like any other scan.

    Args:
        block: A function from `(carry, layer)` to `(carry, output)`. The output may be `None`.
        carry: What goes into the first layer.
        layers: A tree of arrays with an entry for each layer along their first axis: parameters,
            and anything else, such as keys for dropout. Other leaves, such as the activation
            function of an Equinox module, go to every layer as they are.

    Returns:
        The last layer's carry, and the stacked outputs.

    Examples:
        >>> x, _ = optx.scan_layers(lambda x, w: (x * w, None), 1.0, jnp.array([2.0, 3.0]))
        >>> print(x)
        6.0
    """
    leaves, structure = jax.tree.flatten(layers)
    stacks = {i: x for i, x in enumerate(leaves) if hasattr(x, "shape")}
    if not stacks:
        raise ValueError("scan_layers: layers has no arrays. Stack them along a first axis.")

    def one_layer(carry: Carry, arrays: dict[int, Array]) -> tuple[Carry, Tree]:
        layer = jax.tree.unflatten(structure, (arrays.get(i, x) for i, x in enumerate(leaves)))
        result = block(carry, layer)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"scan_layers: block must return (carry, output), got one {type(result).__name__}. "
                "If it has no output, return (carry, None)."
            )
        return result

    return lax.scan(jax.checkpoint(one_layer, prevent_cse=False), carry, stacks)


def take_rows(table: "ArrayLike", indices: "ArrayLike") -> Array:
    """`table[indices]`. Under `make_step`, the gradient of `table` is a `Rows`.

    Only the rows that were looked up then move. The loss may look a table up any number of times,
    but must not use it in another way, as an output layer that is tied to it does.

    Examples:
        >>> print(optx.take_rows(jnp.array([[1.0], [2.0], [3.0]]), jnp.array([-1, 0])).ravel())
        [3. 1.]
    """
    require_rewriting("take_rows")
    table = jnp.asarray(table)
    if not table.ndim:
        raise ValueError("take_rows: table is a scalar, so it has no rows.")
    indices = checked_indices(indices, len(table), "take_rows: indices")
    with scope(Mark.TAKE_ROWS):
        return looked_up(table, indices)
