"""The gradient and then the optimizer's step, for a JAX on which they cannot be joined."""

from collections.abc import Callable

import jax
from jax import Array

from optx._compile.jaxprs import Traced, mentions
from optx._config.arguments import Tree


class PlainStep:
    """Does what `WholeStep` does, and saves no memory."""

    def __init__(
        self, objective: Callable[..., Tree], arrays: list[Array], names: list[str]
    ) -> None:
        self._gradient = lambda: jax.grad(objective, has_aux=True)(arrays)
        self._forward = lambda: objective(arrays)[0]

    def uses(self, *names: str) -> bool:
        return mentions(Traced(self._forward).jaxpr.eqns, names)

    def __call__(self, finish: Callable[..., Tree], old: Tree) -> tuple[Tree, Tree]:
        grads, (loss, output) = self._gradient()
        return finish(grads, loss, []), output
