"""Per-example gradients, which a link such as Optax's `dpsgd` takes and reduces."""

from typing import Any

import jax
import numpy as np

from optx._config.arguments import Tree
from optx._core.boundary import gradient_fault
from optx._core.flow import Extension, Flow, RunStep
from optx._trees.leaves import Leaves, map_leaves
from optx._trees.paths import show


class PerExample(Extension):
    """Refuses a step that got such gradients, and did not reduce them."""

    @staticmethod
    def around_step(run: RunStep, links: Any, flow: Flow, state: Tree) -> tuple[Leaves, Tree]:
        if (error := _unless_reduced(flow)) is None:
            return run(flow, state)
        try:
            results, new_state = run(flow, state)
        except (TypeError, ValueError) as cause:
            raise error from cause
        wrong = map_leaves(lambda x, p: np.shape(x) != p.shape, results, flow.params)
        if any(wrong) or _shapes(new_state) != _shapes(state):
            raise error
        return results, new_state


def _shapes(tree: Tree) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _unless_reduced(flow: Flow) -> ValueError | None:
    for index, (param, update) in enumerate(zip(flow.params, flow.updates)):
        if param is not None and update is not None and update.shape != param.shape:
            return ValueError(
                f"The gradient for {show(flow.layout.paths[index])} "
                f"{gradient_fault(update, param)} "
                "Per-example gradients need a link that reduces them, such as Optax's "
                "differentially_private_aggregate, ahead of any that keeps a sum or a moment."
            )
    return None
