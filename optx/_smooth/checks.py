"""What a line search cannot work with."""

from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from optx._arrays.dtypes import cast, is_narrow
from optx._arrays.sharding import varying_axes
from optx._config.arguments import Tree
from optx._core.flow import Extension, Flow, RunStep
from optx._core.link import Link, Sequential
from optx._core.order import Trait
from optx._trees.layout import Layout
from optx._trees.leaves import Leaves, mask_leaves, present
from optx._trees.paths import show
from optx._wrappers.spikes import skip_spikes

# These only choose the leaves or the steps that count.
_HARMLESS = Trait.FREEZES | Trait.ZEROES | Trait.SPLITS | Trait.GUARDS
_REMEDIES = {
    Trait.PROJECTS: "For bounds, write lbfgs(bounds=(lower, upper)).",
    Trait.DECAYS: "Add the penalty to the loss.",
    Trait.WINDOWS: "Sum over all the data inside the loss.",
    Trait.ROUNDS | Trait.UNSCALES: "Keep the parameters in float32 or float64, without it.",
    Trait.GUARDS: "Take it out: no step raises the loss.",
    Trait.DESCENDS: "Run one after the other, each with its own state. To fix leaves, use freeze.",
}


class _Alone(Extension):
    """Sees to it that a search gets the loss's own gradient, and has the last word."""

    depth = 1

    @staticmethod
    def around_step(
        run: RunStep, links: Sequential, flow: Flow, state: Tree
    ) -> tuple[Leaves, Tree]:
        method = next(x for x in links.all if ALONE in x._extensions)
        others = list(links.all)
        others.remove(method)
        for link in filter(_spoils, others):
            remedy = next((x for trait, x in _REMEDIES.items() if link._traits & trait), None)
            raise ValueError(
                f"{link._name} would spoil the search of {method._name}, which needs the loss's "
                "own gradient, and must end at the point that it finds. "
                + (remedy or "Take it out: the search already chooses how far to go.")
            )
        moving = present(links.unfrozen(flow.layout, flow.updates))
        return run(flow.replace(updates=mask_leaves(flow.updates, moving)), state)


ALONE = _Alone()


def _spoils(link: Link) -> bool:
    is_picky = link._traits & Trait.UNSCALES or isinstance(link, skip_spikes)
    is_harmless = link._traits & _HARMLESS and not is_picky
    return bool(link._traits & Trait.CHANGES) and not is_harmless


def check_dtypes(name: str, layout: Layout, params: Leaves) -> None:
    for path, x in zip(layout.paths, params):
        if x is not None and is_narrow(x):
            raise TypeError(
                f"{name}: {show(path)} is {x.dtype}, which is too coarse to compare nearby losses. "
                "Cast it to float32 or float64."
            )
        if x is not None and jnp.iscomplexobj(x):
            raise TypeError(
                f"{name}: {show(path)} is complex. Make its real and imaginary parts two leaves."
            )


def checked_value(name: str, flow: Flow) -> Array:
    """The caller's `value=`."""
    value = flow.scalar(name, "value")
    if value is None or not callable(flow.extra.get("value_fn")):
        raise TypeError(
            f"{name} needs the loss as value=, and the function from the parameters to it as "
            "value_fn=. optx.minimize and optx.make_step pass both, but Optax's wrappers drop "
            "them: use optx's."
        )
    value, grads = jnp.asarray(value), [x for x in flow.updates if x is not None]
    if varying_axes(value) != frozenset().union(*map(varying_axes, grads)):
        raise ValueError(
            f"{name}: under shard_map, only one of the loss and its gradient differs between "
            "devices. End the loss with lax.pmean, and shard the parameters only under plain jit."
        )
    return not_differentiable(cast(value, jnp.result_type(float)))


@jax.custom_jvp
def not_differentiable(tree: Tree) -> Tree:
    return tree


@not_differentiable.defjvp
def _refuse(*_: object) -> NoReturn:
    raise TypeError(
        "lbfgs, ssbroyden and minimize cannot be differentiated. Use jax.lax.stop_gradient on "
        "their inputs, or jax.lax.custom_root to differentiate the minimum implicitly."
    )
