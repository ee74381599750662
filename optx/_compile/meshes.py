"""Small extensions of JAX that steer how a step is spread over a mesh. None changes a result.

For the matrix rules, `if_compiled_for` picks one of two programs once the number of devices is
known. `propagate_forward`, `propagate_backward` and `placed_like` limit how far the compiler
spreads one array's sharding to others.

For branches, `alike_on_replicas` warns if `vmap` turns one around a collective into a select, and
`sharded_branch` takes one that `vmap` can batch on an explicit mesh.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh

from optx._arrays.branching import branch
from optx._arrays.sharding import is_explicit
from optx._compile.jaxprs import Traced, bind, evaluate, flatten, name_of, read, type_of
from optx._config.arguments import Tree, is_traced
from optx._versions import CAN_REWRITE

T = TypeVar("T")


def if_compiled_for(
    mesh: AbstractMesh,
    then: Callable[..., list[Array]],
    otherwise: Callable[..., list[Array]],
    *args: Tree,
) -> list[Array]:
    """`then(*args)` if the program is compiled for as many devices as `mesh` has.

    Otherwise it is `otherwise(*args)`. JAX reuses one trace for a `jit` with `in_shardings` and one
    without, so the number of devices is known only at lowering. Both functions are traced.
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


class _ByDevices(Primitive):
    def is_high(self, *avals: object, **params: object) -> bool:
        """Tells JAX not to simplify the two programs before lowering, since `lower_fun` will.

        By default, JAX 0.10.2 and 0.11.2 ask for a rule to do that if a jaxpr among the parameters
        has a high-level primitive.
        """
        return False


_by_devices = _ByDevices("optx_by_devices")
_by_devices.multiple_results = True
_by_devices.def_impl(lambda *args, otherwise, **_: jaxpr_as_fun(otherwise)(*args))
_by_devices.def_effectful_abstract_eval(
    lambda *args, otherwise, **_: (otherwise.out_avals, otherwise.effects)
)
mlir.register_lowering(_by_devices, _lower_by_devices)  # type: ignore[arg-type]


def propagate_forward(x: Array) -> Array:
    """Returns `x`. Its sharding may spread to what is computed from it, but not the other way.

    On an automatic mesh the compiler shards all the operands of an operation alike. Without this,
    stacking several leaves would give them all one sharding.
    """
    return _one_way.bind(x, is_forward=True)


def propagate_backward(x: Array) -> Array:
    """Returns `x`. It may take the sharding of what uses it, but does not pass on its own."""
    return _one_way.bind(x, is_forward=False)


def placed_like(x: Array, template: Array) -> Array:
    """Returns `x`, sharded as the compiler shards `template`, which has the same shape.

    `shard_alike` cannot do this. JAX 0.10.2 puts all its calls on arrays of one shape into a single
    group, and JAX 0.11.2 no longer has `jax.experimental.shard_alike`.
    """
    if x is template:
        return x
    if not is_traced(x) and not is_traced(template):
        return x if x.sharding == template.sharding else jax.device_put(x, template.sharding)
    # A select ties the two shardings together. Its condition is always false, but not a constant:
    # the compiler would fold that, and forget the template, before it shards anything.
    never = abs(lax.stop_gradient(template).real.astype(jnp.float32)) < 0
    return jnp.where(never, jnp.zeros((), x.dtype), propagate_backward(x))


def _lower_one_way(
    ctx: mlir.LoweringRuleContext, x: ir.Value, *, is_forward: bool
) -> Sequence[ir.Value]:
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
    if (
        devices == 1
        or not CAN_REWRITE
        or not jax.config.values.get("jax_use_shardy_partitioner", True)
    ):
        return [x]
    direction = sdy.PropagationDirection["FORWARD" if is_forward else "BACKWARD"]
    return [sdy.propagation_barrier(x, direction)]


_one_way = Primitive("optx_one_way")
_one_way.def_impl(lambda x, **_: x)
_one_way.def_abstract_eval(lambda x, **_: x)
ad.deflinear2(_one_way, lambda cotangent, _, **__: [cotangent])
batching.defvectorized(_one_way)
mlir.register_lowering(_one_way, _lower_one_way)


def alike_on_replicas(condition: Array) -> Array:
    """Returns `condition`, and warns if `vmap` gives each device a condition of its own.

    JAX then runs both sides of the branch, with their collectives, on every step. The `vmap` may
    come long after the step is traced, so only a primitive's batching rule can notice it.
    """
    return _alike_p.bind(condition) if CAN_REWRITE else condition


def _batch_alike(
    axis: Any, args: Sequence[Array], dims: Sequence[int | None]
) -> tuple[Array, int | None]:
    if dims[0] is not None and (axis.spmd_name or axis.explicit_mesh_axis):
        warnings.warn(
            "lookahead: vmap gives each replica its own counters, so JAX turns the sync's branch "
            "into a select, and the replicas communicate on every step. Give the `steps` and "
            "`phase` of its record in_axes=None and out_axes=None, or use shard_map.",
            stacklevel=2,
        )
    return _alike_p.bind(*args), dims[0]


_alike_p = Primitive("optx_alike_on_replicas")
_alike_p.def_impl(lambda x: x)
_alike_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_alike_p, lambda context, x: [x])
batching.fancy_primitive_batchers[_alike_p] = _batch_alike


def sharded_branch(condition: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """A branch that `vmap` can batch on an explicit mesh.

    `vmap` turns a `lax.cond` with a batched condition into selects. In JAX 0.10.2 and 0.11.2 those
    raise an error if the condition is not sharded like the results. So the `cond` here is given
    operands whose types have no shardings, and the work inside it gets the shardings back.
    """
    traced = Traced(lambda: branch(condition, then, otherwise))
    program = flatten(traced.jaxpr, lambda eqn: None)
    values = program.constants | dict(zip(program.inputs, traced.args))
    evaluate(program.eqns, values, _bind_untyped)
    return traced.result(read(values, x) for x in program.outputs)


def _bind_untyped(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
    """Like `bind`, but runs a `cond` with automatic mesh axes, and its branches with explicit."""
    if name_of(eqn) != "cond" or not is_explicit(args):
        return bind(eqn, args)
    index, *operands = args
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
