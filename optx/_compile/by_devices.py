"""A choice between two programs by the number of devices, which is known only at lowering."""

from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from optx._config.arguments import Tree


def if_compiled_for(
    mesh: AbstractMesh,
    then: Callable[..., list[Array]],
    otherwise: Callable[..., list[Array]],
    *args: Tree,
) -> list[Array]:
    """`then(*args)` if the program turns out to have the devices of `mesh`, else `otherwise`.

    One trace serves a `jit` with `in_shardings` and one without, so only its lowering can tell.
    """
    leaves, structure = jax.tree.flatten(args)

    def traced(function: Callable[..., list[Array]]) -> ClosedJaxpr:
        return jax.make_jaxpr(lambda *xs: function(*jax.tree.unflatten(structure, xs)))(*leaves)

    return _by_devices.bind(*leaves, size=mesh.size, then=traced(then), otherwise=traced(otherwise))


def _lower_by_devices(
    ctx: mlir.LoweringRuleContext,
    *args: object,
    size: int,
    then: ClosedJaxpr,
    otherwise: ClosedJaxpr,
) -> Sequence[object]:
    fits = getattr(ctx.module_context.axis_context, "num_devices", None) == size
    return mlir.lower_fun(jaxpr_as_fun(then if fits else otherwise))(ctx, *args)


class _Opaque(Primitive):
    def is_high(self, *avals: object, **params: object) -> bool:
        """JAX need not simplify the two programs first, since `lower_fun` does."""
        return False


_by_devices = _Opaque("optx_by_devices")
_by_devices.multiple_results = True
_by_devices.def_impl(lambda *args, otherwise, **_: jaxpr_as_fun(otherwise)(*args))
_by_devices.def_effectful_abstract_eval(
    lambda *args, otherwise, **_: (otherwise.out_avals, otherwise.effects)
)
mlir.register_lowering(_by_devices, _lower_by_devices)  # type: ignore[arg-type]
