"""Limits how far the compiler spreads one array's sharding to others.

On an automatic mesh it shards all the operands of an operation alike, and so would give every leaf
in a stack one sharding. `shard_alike` cannot undo that: JAX puts all its calls on arrays of one
shape into a single group.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir

from optx._config.arguments import is_traced


def propagate_forward(x: Array) -> Array:
    """`x`, whose sharding reaches what is computed from it, but is not changed by that."""
    return _one_way.bind(x, is_forward=True)


def propagate_backward(x: Array) -> Array:
    """`x`, which takes the sharding of what it meets next, and does not pass on its own."""
    return _one_way.bind(x, is_forward=False)


def placed_like(x: Array, template: Array) -> Array:
    """`x`, sharded as the compiler shards `template`, which has its shape."""
    if x is template:
        return x
    if not is_traced(x) and not is_traced(template):
        return x if x.sharding == template.sharding else jax.device_put(x, template.sharding)
    # The compiler would fold a constant False, and forget the template, before it shards anything.
    never = abs(lax.stop_gradient(template).real.astype(jnp.float32)) < 0
    return jnp.where(never, jnp.zeros((), x.dtype), propagate_backward(x))


def _lower(ctx: mlir.LoweringRuleContext, x: ir.Value, *, is_forward: bool) -> Sequence[ir.Value]:
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
    if devices == 1 or not jax.config.values.get("jax_use_shardy_partitioner", True):
        return [x]
    direction = sdy.PropagationDirection["FORWARD" if is_forward else "BACKWARD"]
    return [sdy.propagation_barrier(x, direction)]


_one_way = Primitive("optx_one_way")
_one_way.def_impl(lambda x, **_: x)
_one_way.def_abstract_eval(lambda x, **_: x)
ad.deflinear2(_one_way, lambda cotangent, _, **__: [cotangent])
batching.defvectorized(_one_way)
mlir.register_lowering(_one_way, _lower)
