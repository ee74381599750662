"""A loss and an optimizer as one training step."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from optx._config.arguments import Tree, is_staging
from optx._core.chain import as_link
from optx._core.link import Link
from optx._core.order import TO_RESUME, Trait
from optx._parts.indexing import looked_up
from optx._parts.rows import checked_indices
from optx._trees.layout import Layout
from optx._trees.leaves import is_array, mask_leaves, present
from optx._trees.paths import show


def make_step(
    loss: "Callable[..., Any]", tx: "Any", *, has_aux: bool = False
) -> "Callable[..., tuple[Any, Any, Any]]":
    """Returns `step(params, state, *args, **extra) -> (params, state, value)`.

    The step differentiates `loss(params, *args)`, and calls `tx.step` with the `extra` keywords.
    `value` is what `loss` returned. The state is `tx.init(params)`. If `tx` has a `loss_scale`, the
    step applies `scale_loss` itself, and `value` is not scaled. Jit the step, and donate the
    parameters and the state.

    It gives the ordinary step's numbers in less memory if the loss calls `scan_layers`: each layer
    then steps during the backward pass. A global norm costs a second pass through the layers,
    unless it is inside `accumulate`. A warning names any leaf that needs its whole gradient.

    For a table that the loss reads with `take_rows`, only the rows that it read take the step.

    Args:
        loss: A function from the parameters and any other arguments to a real scalar.
        tx: The optimizer, from optx or from Optax.
        has_aux: Whether `loss` returns a pair of that scalar and anything else.

    Examples:
        >>> def loss(layers, x):
        ...     return optx.scan_layers(lambda x, w: (x * w, None), x, layers)[0]
        >>> tx, layers = optx.sgd(0.25), jnp.array([2.0, 4.0])
        >>> step = jax.jit(optx.make_step(loss, tx), donate_argnums=(0, 1))
        >>> layers, state, value = step(layers, tx.init(layers), 1.0)
        >>> print(layers, value)
        [1.  3.5] 8.0
    """
    if not callable(loss):
        raise TypeError(f"make_step takes (loss, tx), and the loss is a function; got {loss!r}.")
    link = as_link("make_step: tx", tx)

    from optx._compile.training.gradient import Gradient
    from optx._compile.training.layered import LayeredStep

    def step(params: Tree, state: Tree, *args: Tree, **extra: object) -> tuple[Tree, Tree, Tree]:
        link._check_order(_ORDER, state, params=params)
        _check_loss_scale(link, params)
        extra = {"conjugate": True, **extra}
        gradient = Gradient(lambda params: loss(params, *args), has_aux, link, params, state)
        if gradient.stacks and is_staging():
            layered = LayeredStep(gradient, link, params, state, extra)
            if layered.plan.cuts.of and not layered.has_side_effects:
                return layered()
        grads, outputs = gradient.whole(*gradient.traced.args)
        return *link.step(gradient.as_tree(grads), params, state, **extra), gradient.value(outputs)

    return step


def _check_loss_scale(tx: Link, params: Tree) -> None:
    layout = Layout(params)
    arrays = mask_leaves(layout.leaves, map(is_array, layout.leaves))
    halves = mask_leaves(arrays, (x is not None and x.dtype == jnp.float16 for x in arrays))
    if any(present(halves)) and not tx._sequential.having(Trait.UNSCALES):
        for path in itertools.compress(layout.paths, present(tx._unfrozen(layout, halves))):
            raise ValueError(
                f"make_step: {show(path)} is float16, in which small gradients become zero. Wrap "
                "the optimizer in optx.loss_scale, or use bfloat16." + TO_RESUME
            )


_ORDER = "the step takes (params, state, *args) and returns (params, state, value)"


Carry = TypeVar("Carry")


def scan_layers(
    block: Callable[[Carry, Tree], tuple[Carry, Tree]], carry: Carry, layers: Tree
) -> tuple[Carry, Tree]:
    """`lax.scan(block, carry, layers)`, with each layer's work redone in the backward pass.

    Under `make_step`, each layer then takes its step as the backward pass leaves it, so the
    gradient of the whole stack never exists. For that, pass the parameters in `layers` just as they
    came to the loss, and cast or reshape them inside `block`.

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

    with jax.named_scope("optx.scan_layers"):
        return lax.scan(jax.checkpoint(one_layer, prevent_cse=False), carry, stacks)


def take_rows(table: "ArrayLike", indices: "ArrayLike") -> Array:
    """`table[indices]`. Under `make_step`, the gradient of `table` is a `Rows`.

    Only the rows that were looked up then move. The loss may look a table up any number of times,
    but must not use it in another way, as an output layer that is tied to it does.

    Examples:
        >>> print(optx.take_rows(jnp.array([[1.0], [2.0], [3.0]]), jnp.array([-1, 0])).ravel())
        [3. 1.]
    """
    table = jnp.asarray(table)
    if not table.ndim:
        raise ValueError("take_rows: table is a scalar, so it has no rows.")
    indices = checked_indices(indices, len(table), "take_rows: indices")
    with jax.named_scope("optx.take_rows"):
        return looked_up(table, indices)
