"""A branch that `vmap` can take on an explicit mesh, where JAX fails to batch `lax.cond`."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from optx._arrays.branching import branch
from optx._arrays.sharding import is_explicit
from optx._compile.jaxprs import Traced, bind, flatten, name_of, read, type_of

T = TypeVar("T")


def sharded_branch(condition: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """The branch sees its operands without their shardings, and the work inside it with them."""
    traced = Traced(lambda: branch(condition, then, otherwise))
    program = flatten(traced.jaxpr, lambda eqn: None)
    values = program.constants | dict(zip(program.inputs, traced.args))
    for eqn in program.eqns:
        operands = [read(values, x) for x in eqn.invars]
        is_branch = name_of(eqn) == "cond" and is_explicit(operands)
        values.update(
            zip(eqn.outvars, _switch(eqn, *operands) if is_branch else bind(eqn, operands))
        )
    return traced.result(read(values, x) for x in program.outputs)


def _switch(eqn: JaxprEqn, index: Array, *operands: Array) -> list[Array]:
    sharded = {i: x for i, x in enumerate(operands) if is_explicit(x)}
    mesh = jax.typeof(next(iter(sharded.values()))).sharding.mesh
    specs = ({i: jax.typeof(x).sharding.spec for i, x in sharded.items()},)

    def typed(body: ClosedJaxpr, arrays: dict[int, Array]) -> list[Array]:
        def run(arrays: dict[int, Array]) -> list[Array]:
            return jaxpr_as_fun(body)(*(arrays.get(i, x) for i, x in enumerate(operands)))

        return jax.sharding.explicit_axes(run, axes=mesh.explicit_axes, in_sharding=specs)(arrays)

    def untyped(index: Array, arrays: dict[int, Array]) -> list[Array]:
        return lax.switch(
            index, [functools.partial(typed, x, arrays) for x in eqn.params["branches"]]
        )

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        out = [type_of(x).sharding.spec for x in eqn.outvars]
        return jax.sharding.auto_axes(untyped, axes=mesh.explicit_axes, out_sharding=out)(
            index, sharded
        )
