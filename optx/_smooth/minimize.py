"""`minimize`: checks its arguments, and runs the loop of `solve.py` as one compiled program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.dtypes import cast, wide_dtype
from optx._config.arguments import Scalar, Tree, Whole, Within
from optx._core.chain import as_link
from optx._core.checker import Effect, Trait, leaves_meeting
from optx._core.edge import differentiated, is_equinox_setting
from optx._core.transformation import Transformation
from optx._smooth.checks import check_dtypes, check_not_integer
from optx._smooth.result import Minimum
from optx._smooth.solve import Problem
from optx._trees.layout import Layout
from optx._trees.leaves import is_array, without


def minimize(
    loss: "Callable[..., Any]",
    params: Tree,
    tx: Any,
    *args: Any,
    max_steps: "Scalar" = 1000,
    tolerance: "Scalar | None" = None,
    has_aux: bool = False,
) -> Minimum:
    """Steps `tx` on `loss(params, *args)` in one compiled loop, until it is at a minimum.

    It goes on until the dtype's precision allows no more progress, and then examines the loss near
    that point. `converged` is true if it is a minimum, as nearly as the dtype can tell, apart from
    what bounds, `project` or `freeze` hold back. It is false after a stall, after `max_steps`, or
    if the loss is not finite. With `lbfgs` or `ssbroyden`, the loss's units do not matter.

    Each call traces the loss afresh, and compiles only if the program has changed: new arrays do
    not change it. To solve many problems at once, put it under `jit` or `vmap`.

    With a search on up to 1,000 parameters, each parameter also gets a unit of its own. An integer
    that the loss has a slope in is an error, unless it is frozen.

    Args:
        loss: A function from the parameters and `args` to a real scalar.
        params: Where to start, in float32 or float64.
        tx: Any transformation, such as `lbfgs()` or `adam(0.01)`.
        *args: The loss's other arguments.
        max_steps: The most steps to take.
        tolerance: If given, it stops as soon as no element of the gradient exceeds this, and only
            then is `converged` true. It also stops if a search can get no lower.
        has_aux: Whether the loss returns `(value, aux)`. The result's `value` is then that pair,
            which costs one more evaluation.

    Returns:
        A named tuple of `params`, `state`, `value`, `steps`, `evaluations` and `converged`, which
        prints why it stopped. The count leaves out evaluations in a search from another library.

    Examples:
        >>> result = optx.minimize(lambda x, y: (x - y) ** 2, 0.0, optx.lbfgs(), 3.0)
        >>> print(result.params, result.converged)
        3.0 True
    """
    if not callable(loss):
        raise TypeError(
            f"minimize takes (loss, params, tx), and the loss is a function; got {loss!r}."
        )
    link = as_link("minimize: tx", tx)
    max_steps = Whole(0)("minimize: max_steps", max_steps)
    if tolerance is not None:
        tolerance = Within("[0, inf)")("minimize: tolerance", tolerance)
    if link._chain.having(Trait.UNSCALES):
        raise ValueError("minimize works in float32 or float64, so take loss_scale out.")
    layout, data = Layout(params), Layout(args)
    moving = link._plan(layout, differentiated(layout)).root.leaves
    if not moving:
        raise ValueError("minimize has no floating parameter to move. For 1, write 1.0.")
    check_dtypes("minimize", layout, moving)
    for i in _integers_to_fit(link, layout):
        check_not_integer(lambda p: _split(loss(p, *args), has_aux)[0], layout, i)

    from optx._compile.reuse import run_compiled

    inputs, structure = jax.tree.flatten((layout.select(is_array) | moving, data.select(is_array)))

    def solve(*inputs: Array) -> Minimum:
        arrays, data_arrays = jax.tree.unflatten(structure, inputs)
        given, start = data.replace(data_arrays), Layout(layout.replace(arrays))

        def value_and_aux(params: Tree) -> tuple[Array, Tree]:
            return _split(loss(params, *given), has_aux)

        problem = Problem(value_and_aux, link, start, list(moving), max_steps, tolerance)
        return problem.solve(has_aux)

    result = run_compiled(solve, inputs)
    return result._replace(params=layout.replace(result.params))


def _split(output: Any, has_aux: bool) -> tuple[Array, Tree]:
    """The loss, in float32 or wider, and what came with it."""
    is_pair = isinstance(output, tuple | list) and len(output) == 2
    if has_aux and not is_pair:
        got = type(output).__name__
        raise TypeError(f"minimize: with has_aux=True, loss must return (loss, aux), got {got}.")
    value, aux = output if has_aux else (output, None)
    if not is_array(value) or value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
        got = jax.typeof(value).str_short() if is_array(value) else f"a {type(value).__name__}"
        hint = " If it returns (loss, aux), pass has_aux=True." * (is_pair and not has_aux)
        raise TypeError(f"minimize: loss must return a real scalar, got {got}.{hint}")
    return cast(value, wide_dtype(value)), aux


def _integers_to_fit(tx: Transformation, layout: Layout) -> list[int]:
    """The integer leaves that `tx` would move if they were floats."""

    def is_integer(x: Any) -> bool:
        return jnp.issubdtype(x.dtype, jnp.integer) if is_array(x) else type(x) is int

    integers = [i for i in layout.select(is_integer) if not is_equinox_setting(layout, i)]
    if not integers:
        return []
    floats = {i: jnp.asarray(layout.leaves[i], float) for i in integers}
    try:
        plan = tx._plan(layout, differentiated(Layout(layout.replace(floats)))).plan
    except ValueError:  # a mask or a bound has no entry for one, so the user knows that it stays
        return []
    return list(without(floats, leaves_meeting(plan.route, {Effect.FREEZES, Effect.ZEROES})))
