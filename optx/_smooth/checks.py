"""What a line search cannot work with: other links, narrow dtypes, no loss, or a derivative."""

import contextlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.arithmetic import refusing_derivative
from optx._arrays.dtypes import is_narrow
from optx._config.arguments import Tree
from optx._core.checker import ALTERS, Effect, Tag, Trait, leaves_meeting
from optx._core.link import Link
from optx._core.plan import Plan
from optx._trees.layout import Layout
from optx._trees.leaves import Arrays
from optx._versions import varying_axes
from optx._wrappers.guards import skip_nonfinite

_USE_WIDE = "Keep the parameters in float32 or float64, without it."
_IN_TURN = "Run one after the other, each with its own state. To fix leaves, use freeze."
_REMEDIES: dict[Tag, str] = {
    Trait.PROJECTS: "For bounds, write lbfgs(bounds=(lower, upper)).",
    Effect.DECAYS: "Add the penalty to the loss.",
    Trait.WINDOWS: "Sum over all the data inside the loss.",
    Trait.ROUNDS: _USE_WIDE,
    Trait.UNSCALES: _USE_WIDE,
    Trait.GUARDS: "Take it out: no step raises the loss.",
    Effect.RATE: _IN_TURN,
    Effect.CHOOSES: _IN_TURN,
}


def check_alone(method: Link, plan: Plan) -> None:
    """A search must get the loss's own gradient, and must have the last word on the parameters."""
    own = next(place for place in plan.links if place.link is method)
    if zeroed := own.leaves.keys() & leaves_meeting(plan.route, {Effect.ZEROES}):
        raise ValueError(
            f"set_to_zero cannot hold {plan.layout.show(min(zeroed))} still, since {method._name} "
            "takes its own gradients as it searches. Use freeze(mask) in its place."
        )
    for link in (place.link for place in plan.links if place is not own):
        # These two only choose the leaves or the steps that count.
        is_harmless = link._effect is Effect.ZEROES or isinstance(link, skip_nonfinite)
        if link._tags & ALTERS and not is_harmless:
            remedy = next((x for tag, x in _REMEDIES.items() if tag in link._tags), None)
            raise ValueError(
                f"{link._name} would spoil the search of {method._name}, which needs the loss's "
                "own gradient, and must end at the point that it finds. "
                + (remedy or "Take it out: the search already chooses how far to go.")
            )


def check_dtypes(name: str, layout: Layout, params: Arrays) -> None:
    for i, x in params.items():
        if is_narrow(x):
            raise TypeError(
                f"{name}: {layout.show(i)} is {x.dtype}, which is too coarse to compare nearby "
                "losses. Cast it to float32 or float64."
            )
        if jnp.iscomplexobj(x):
            raise TypeError(
                f"{name}: {layout.show(i)} is complex. "
                "Make its real and imaginary parts two leaves."
            )


def check_not_integer(loss: Callable[[Tree], Array], layout: Layout, i: int) -> None:
    """Refuses an integer leaf that the loss has a slope in, which was meant to be fitted."""
    has_slope = False

    @jax.custom_jvp
    def watched(value: Array) -> Array:
        return value

    @watched.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        nonlocal has_slope
        has_slope = True
        return primals[0], tangents[0]

    as_float = jax.ShapeDtypeStruct(jnp.shape(layout.leaves[i]), jnp.result_type(float))
    # A size, an index or a key cannot be a float. Any other error will come again in the real call.
    with contextlib.suppress(Exception):
        jax.eval_shape(jax.grad(lambda x: watched(loss(layout.replace({i: x})))), as_float)
    if has_slope:
        raise TypeError(
            f"minimize: {layout.show(i)} is an integer, so it would never move. To fit it, make it "
            "a float: for 1, write 1.0. To fix it, freeze it, or pass it in *args."
        )


def check_value(method: Link, plan: Plan, leaves: Arrays) -> None:
    """Checks the caller's `value=` and `value_fn=`."""
    name, value = method._name, plan.scalar(method, "value")
    if value is None or not callable(plan.extra.get("value_fn")):
        raise TypeError(
            f"{name} needs the loss as value=, and the function from the parameters to it as "
            "value_fn=. optx.minimize and optx.make_step pass both, but Optax's wrappers drop "
            "them: use optx's."
        )
    value, grads = jnp.asarray(value), [plan.grads[i] for i in leaves]
    if varying_axes(value) != frozenset().union(*map(varying_axes, grads)):
        raise ValueError(
            f"{name}: under shard_map, only one of the loss and its gradient differs between "
            "devices. End the loss with lax.pmean, and shard the parameters only under plain jit."
        )


def not_differentiable(tree: Tree) -> Tree:
    """Returns `tree`, and refuses a derivative that would have to pass through it."""
    return refusing_derivative(
        tree,
        "lbfgs, ssbroyden and minimize cannot be differentiated. Use jax.lax.stop_gradient on "
        "their inputs, or jax.lax.custom_root to differentiate the minimum implicitly.",
    )
