"""`make_step`: what is differentiated, and what the optimizer is told."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from optx._arrays.dtypes import cast, widen
from optx._arrays.scopes import Mark
from optx._arrays.sharding import axis_names, sum_over_shards, untracked
from optx._config.arguments import AxisName, Tree, is_staging
from optx._core.boundary import trainable
from optx._core.chain import Transparent, as_link
from optx._core.checks import KEYWORDS, conjugated
from optx._core.flow import Extension
from optx._core.link import Link
from optx._core.order import TO_RESUME, Trait
from optx._core.shards import declared_by
from optx._inspect.access import scale_loss
from optx._matrix.rule import ByLayer
from optx._smooth.feasible import within_bounds
from optx._training import replicas
from optx._trees.layout import Layout
from optx._trees.leaves import is_array, is_trainable, mask_leaves
from optx._trees.paths import show
from optx._trees.rows import Rows
from optx._wrappers.spikes import OwnValue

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
        own, extra = _split_keywords(keywords, loss, 1 + len(args), link._sequential.keywords)
        call = _Call(lambda params: loss(params, *args, **own), link, has_aux, axis_name)
        return call.step(within_bounds(link, params, state), state, extra)

    return step


def _split_keywords(
    keywords: dict[str, Any], loss: Callable[..., Any], filled: int, read: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those for the loss and those for the links, which refuse what they do not know."""
    parameters = list(inspect.signature(loss).parameters.values()) if keywords else []
    named = {x.name for i, x in enumerate(parameters) if i >= filled or x.kind is x.KEYWORD_ONLY}
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters)
    own = [k for k in keywords if k in named or (takes_any and k not in (*read, *KEYWORDS))]
    to_links = [
        k for k in keywords if k not in own or k in read or ("*" in read and k not in named)
    ]
    return {k: keywords[k] for k in own}, {k: keywords[k] for k in to_links}


class _Noted(Transparent):
    notes: tuple[Extension, ...]

    @property
    def _extensions(self) -> tuple[Extension, ...]:  # type: ignore[override]
        return self.notes


class _Call:
    """One step on a loss of the parameters alone."""

    def __init__(
        self, loss: Callable[[Tree], Tree], tx: Link, has_aux: bool, axis_name: AxisName
    ) -> None:
        self._loss, self._tx, self._has_aux, self._axis_name = loss, tx, has_aux, axis_name
        self._is_scaled = tx._sequential.having(Trait.UNSCALES)

    def step(self, params: Tree, state: Tree, extra: dict[str, Any]) -> tuple[Tree, Tree, Tree]:
        from optx._compile.training.step import WholeStep

        layout, axis_name = Layout(params), self._axis_name
        arrays = self._differentiated(layout)
        scale = scale_loss(1.0, state) if self._is_scaled else None

        def objective(given: list[Array]) -> tuple[Array, Tree]:
            leaves = dict(enumerate(layout.leaves)) | dict(zip(arrays, given))
            output = self._loss(layout.build(leaves.values()))
            share = replicas.shared_out(self._scalar_in(output), axis_name)
            scaled = share if scale is None else widen(share) * cast(scale, widen(share).dtype)
            return scaled, (share, output)

        def finish(grads: list[Tree], share: Array, stacks: list[int]) -> Tree:
            grads = [Rows(*x) if isinstance(x, tuple) else x for x in grads]
            by_leaf = {i: replicas.summed(x, axis_name) for i, x in zip(arrays, grads)}
            tree = layout.build(map(by_leaf.get, range(len(layout.leaves))))
            value = sum_over_shards(share, axis_name)
            supplied = self._supplied(tree, value, scale, extra)
            notes = [*declared_by(axis_name), *[OwnValue()] * ("value" in supplied)]
            notes += [ByLayer(frozenset([*arrays][i] for i in stacks))] if stacks else []
            tx = _Noted(self._tx, tuple(notes)) if notes else self._tx
            return *tx.step(tree, params, state, **{"conjugate": True} | supplied | extra), value

        whole = WholeStep(objective, [*arrays.values()], [show(layout.paths[i]) for i in arrays])
        self._check(whole.uses, [*arrays.values()])
        (params, state, value), output = whole(finish, (params, state, None))
        if axis_name:
            output = (value, output[1]) if self._has_aux else value
        return params, state, output

    def _differentiated(self, layout: Layout) -> dict[int, Array]:
        """The leaves whose gradient some link reads, by their positions."""
        arrays = trainable(layout)
        for i, leaf in enumerate(layout.leaves):
            # A Python number that `jit` has left as it is, or that Equinox holds, is a setting.
            if arrays[i] is not None and not is_array(leaf):
                is_equinox = any(
                    x.__module__.startswith("equinox") for x in layout.holders[i].__mro__
                )
                arrays[i] = None if is_staging() or is_equinox else arrays[i]
        halves = mask_leaves(arrays, (x is not None and x.dtype == jnp.float16 for x in arrays))
        if not self._is_scaled and any(x is not None for x in halves):
            for path, x in zip(layout.paths, self._tx._unfrozen(layout, halves)):
                if x is not None:
                    raise ValueError(
                        f"make_step: {show(path)} is float16, in which small gradients become "
                        "zero. Wrap the optimizer in optx.loss_scale, or use bfloat16." + TO_RESUME
                    )
        read = self._tx._unfrozen(layout, arrays, read=True)
        return {i: x for i, x in enumerate(read) if x is not None}

    def _scalar_in(self, output: Tree) -> Array:
        if self._has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            got = type(output).__name__
            raise TypeError(
                f"make_step: with has_aux=True, loss must return (loss, aux), got {got}."
            )
        loss = output[0] if self._has_aux else output
        if not is_trainable(loss) or jnp.shape(loss) or jnp.iscomplexobj(loss):
            got = jax.typeof(loss).str_short() if is_array(loss) else f"a {type(loss).__name__}"
            hint = " If it returns (loss, aux), pass has_aux=True." * isinstance(loss, tuple)
            raise TypeError(f"make_step: loss must return a real scalar, got {got}.{hint}")
        return jnp.asarray(loss)

    def _supplied(
        self, grads: Tree, value: Array, scale: Array | None, extra: Collection[str]
    ) -> dict[str, Any]:
        read = self._tx._sequential.keywords
        names = [k for k in ("value", "grad", "value_fn") if k not in extra and read & {k, "*"}]
        if "grad" in names and scale is not None:
            grads = jax.tree.map(lambda x: widen(x) / scale if is_trainable(x) else x, grads)

        def value_fn(params: Tree) -> Array:
            if axes := untracked(axis_names(self._axis_name)):  # for its gradient's mean
                params = jax.tree.map(
                    lambda x: lax.pmean(x, axes) if is_trainable(x) else x, params
                )
            share = replicas.shared_out(self._scalar_in(self._loss(params)), self._axis_name)
            return sum_over_shards(share, self._axis_name)

        known = {"value": value, "grad": conjugated(grads, "grad" in names), "value_fn": value_fn}
        return {name: known[name] for name in names}

    def _check(self, uses: Callable[..., bool], arrays: list[Array]) -> None:
        from optx._compile.jaxprs import COLLECTIVES

        if self._is_scaled and uses(Mark.SCALE_LOSS):
            raise ValueError("make_step scales the loss itself. Take scale_loss out of the loss.")
        if self._axis_name is None:
            replicas.check_no_drift(self._tx)
        elif replicas.varying_along(arrays, self._axis_name) and uses(*COLLECTIVES):
            raise ValueError(
                f"make_step: the parameters differ along {self._axis_name!r} and the loss "
                "communicates, so they may be shards, whose gradients must not be averaged. Leave "
                "out axis_name, and end the loss with lax.pmean."
            )
