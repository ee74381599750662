"""Noticing weights in a state that no longer follow their parameter."""

import jax

from optx._core.flow import Flow
from optx._trees.leaves import Leaves, is_array
from optx._trees.paths import show


def check_not_stale(link: str, flow: Flow, weights: Leaves) -> None:
    """Refuses a link that holds `weights` for a leaf that it is no longer shown.

    `eval_params` has only the state to go by, so it would return them for ever.
    """
    if not flow.has_params:
        return
    for index, (kept, param, given) in enumerate(zip(weights, flow.params, flow.layout.leaves)):
        # A Python number gets state from `init`, but is a parameter only while it has a gradient.
        if kept is None or param is not None or not is_array(given) or jax.typeof(given).weak_type:
            continue
        raise ValueError(
            f"{link} holds weights for {show(flow.layout.paths[index])}, which has been frozen or "
            "masked out since init, so eval_params would return stale ones. After changing a mask, "
            "use state, _ = optx.carry_over(state, tx.init(params))."
        )
