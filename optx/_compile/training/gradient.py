"""A loss, traced, and its gradient by each parameter that trains."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from optx._compile.jaxprs import Traced, called, flatten, read
from optx._compile.training.marks import Uses
from optx._compile.training.tape import (
    Cotangents,
    Layers,
    Tape,
    as_rows,
    differentiated,
    grad_in,
    zeros_for,
)
from optx._config.arguments import Tree, is_staging
from optx._core.boundary import trainable
from optx._core.link import Link
from optx._core.records import records_with_paths
from optx._inspect.access import scale_loss
from optx._trees.layout import Layout
from optx._trees.leaves import is_array, is_trainable, mask_leaves, present
from optx._trees.paths import show
from optx._wrappers.guards import LossScaleState


def _scalar_in(value: Tree, has_aux: bool) -> Array:
    if has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
        got = type(value).__name__
        raise TypeError(f"make_step: with has_aux=True, loss must return (loss, aux), got {got}.")
    loss = value[0] if has_aux else value
    if not is_trainable(loss) or jnp.shape(loss) or jnp.iscomplexobj(loss):
        got = jax.typeof(loss).str_short() if is_array(loss) else f"a {type(loss).__name__}"
        hint = " If it returns (loss, aux), pass has_aux=True." * isinstance(loss, tuple)
        raise TypeError(f"make_step: loss must return a real scalar, got {got}.{hint}")
    return jnp.asarray(loss)


class Gradient:
    """`params` maps the inputs of the traced loss to the positions of their leaves."""

    def __init__(
        self, loss: Callable[[Tree], Tree], has_aux: bool, tx: Link, params: Tree, state: Tree
    ) -> None:
        self.layout = layout = Layout(params)
        arrays = trainable(layout)
        # A Python number that `jit` has left as it is, such as a rate of dropout, is a setting.
        if is_staging():
            arrays = mask_leaves(arrays, map(is_array, layout.leaves))
        self.arrays = {i: x for i, x in enumerate(arrays) if x is not None}
        is_scaled = any(isinstance(x, LossScaleState) for _, x in records_with_paths(state))

        def objective(*given: Array) -> tuple[Array, Tree]:
            leaves = dict(enumerate(layout.leaves)) | dict(zip(self.arrays, given))
            value = loss(layout.build(leaves.values()))
            scalar = _scalar_in(value, has_aux)
            return jnp.copy(scale_loss(scalar, state) if is_scaled else scalar), value

        self.traced = Traced(objective, list(self.arrays.values()))
        self.program = program = flatten(self.traced.jaxpr, called)
        self.params = dict(zip(program.inputs[self.traced.first_given :], self.arrays))
        self.active = differentiated(program, self.params)
        trains = present(tx._unfrozen(layout, arrays, read=True))
        self.names = {var: show(layout.paths[i]) for var, i in self.params.items() if trains[i]}
        uses = Uses([x for x in program.eqns if not self.active.isdisjoint(x.outvars)], self.names)
        self.stacks, self.tables = uses.stacks, uses.tables

    def value(self, outputs: list[Array]) -> Tree:
        return self.traced.result(outputs)[1]

    def as_tree(self, grads: Mapping[Var, Tree]) -> Tree:
        by_leaf = {i: grads[var] for var, i in self.params.items()}
        return self.layout.build(by_leaf.get(i) for i in range(len(self.layout.leaves)))

    def whole(self, *args: Array) -> tuple[dict[Var, Tree], list[Array]]:
        """Every gradient, and the outputs of the loss."""
        return self.backward(args, {}, lambda *_: {})

    def backward(
        self,
        args: tuple[Array, ...],
        stacks: Mapping[Var, JaxprEqn],
        through: Callable[[JaxprEqn, Layers, Cotangents], Cotangents],
    ) -> tuple[dict[Var, Tree], list[Array]]:
        """The same without the gradients of `stacks`, whose loops are left to `through`."""
        program = self.program
        values = program.constants | dict(zip(program.inputs, args))
        stops = [*stacks.values(), *(eqn for eqns in self.tables.values() for eqn in eqns)]
        cotangents = Tape(program, values, self.active, stops, stacks).backward(through)
        grads = self._gradients(values.__getitem__, functools.partial(grad_in, cotangents))
        outputs = [read(values, x) for x in program.outputs]
        return {var: grad for var, grad in grads.items() if var not in stacks}, outputs

    def zeros(self) -> dict[Var, Tree]:
        """Stand-ins for the gradients, with their types."""
        return self._gradients(zeros_for, zeros_for)

    def _gradients(
        self, value_of: Callable[[Var], Array], grad_of: Callable[[Var], Array]
    ) -> dict[Var, Tree]:
        rows = {var: as_rows(var, eqns, value_of, grad_of) for var, eqns in self.tables.items()}
        return {var: rows[var] if var in rows else grad_of(var) for var in self.params}
