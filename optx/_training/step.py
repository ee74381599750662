"""A loss and an optimizer as one training step."""

from collections.abc import Callable
from typing import Any

from optx._core.chain import as_link
from optx._core.config.arguments import Tree
from optx._core.program.jaxprs import is_staging
from optx._training.gradient import Gradient
from optx._training.layered import LayeredStep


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

    def step(params: Tree, state: Tree, *args: Tree, **extra: object) -> tuple[Tree, Tree, Tree]:
        link._check_order(_ORDER, state, params=params)
        gradient = Gradient(lambda params: loss(params, *args), has_aux, link, params, state)
        if gradient.stacks and is_staging():
            layered = LayeredStep(gradient, link, params, state, extra)
            if layered.plan.cuts.of and not layered.has_side_effects:
                return layered()
        grads, outputs = gradient.whole(*gradient.traced.args)
        return *link.step(gradient.as_tree(grads), params, state, **extra), gradient.value(outputs)

    return step


_ORDER = "the step takes (params, state, *args) and returns (params, state, value)"
