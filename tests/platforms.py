"""Runs an accelerator's program on a CPU, and imitates how its compiler changes precision.

It does so in two ways. XLA may keep more precision than asked for: a value that is cast to a
narrower float and straight back is not rounded at all, though every other reader sees it rounded.
And a float32 product at the default precision rounds its operands, to TF32 on a GPU and to bfloat16
on a TPU.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from optx._compile import jaxprs
from tests.versions import IS_OLD

PRODUCT_MANTISSA = {"cuda": 10, "tpu": 7}


def as_on(platform, function, *args):
    """`function`, exported for `platform` and then compiled to run here."""
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    exported = jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=anywhere)
    return jax.jit(exported(*args).call).lower(*args).compile()


def on(platform, function):
    """`function`, jitted, as `platform` would compute it with no precision set."""

    @jax.jit
    def run(*args):
        with jax.default_matmul_precision(None):
            closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = _Evaluator(platform).call(closed, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def bind(eqn, args):
    if not IS_OLD:
        return jaxprs.bind(eqn, args)
    found = eqn.primitive.get_bind_params(eqn.params)
    functions, params = found if isinstance(found, tuple) else ((), found)
    results = eqn.primitive.bind(*functions, *args, **params)
    return results if eqn.primitive.multiple_results else [results]


class _Evaluator:
    def __init__(self, platform):
        self.platform = platform
        self.narrowed = {}  # by the id of a cast's result: that result, and its wider operand

    def call(self, closed, *args):
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *args])
        )

        def read(atom):
            return atom.val if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self.equation(eqn, [*map(read, eqn.invars)])))
        return [*map(read, jaxpr.outvars)]

    def equation(self, eqn, args):
        name, params = eqn.primitive.name, eqn.params
        if choices := params.get("branches_platforms"):
            index = next(i for i, x in enumerate(choices) if not x or self.platform in x)
            return self.call(params["branches"][index], *args[1:])
        if name == "platform_index" and "has_default" in params:  # JAX 0.5.3 marks no branches
            choices = [*params["platforms"], [self.platform]]
            return [jnp.int32(next(i for i, x in enumerate(choices) if self.platform in x))]
        if name in ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vmap_call"):
            body = next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params)
            return self.call(body, *args)
        if name in ("cond", "while", "scan"):
            return bind(
                eqn.replace(
                    params=jax.tree.map(self.rewritten, dict(params), is_leaf=_is_not_body)
                ),
                args,
            )
        if name == "convert_element_type":
            return [self.cast(eqn, *args)]
        if name == "dot_general" and _is_default(params["precision"]):
            args = [*map(self.rounded, args)]
        return bind(eqn, args)

    def rewritten(self, value):
        if not hasattr(value, "in_avals"):
            return value
        return jax.make_jaxpr(functools.partial(self.call, value))(*value.in_avals)

    def cast(self, eqn, x):
        source, target = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
        _, wide = self.narrowed.get(id(x), (None, None))
        if wide is not None and wide.dtype == target:
            return wide
        (result,) = bind(eqn, [x])
        are_floats = all(jnp.issubdtype(dtype, jnp.floating) for dtype in (source, target))
        if are_floats and target.itemsize < source.itemsize and isinstance(x, jax.Array):
            # Behind a barrier, so that the CPU's compiler takes no liberties of its own.
            result = lax.optimization_barrier(result)
            self.narrowed[id(result)] = result, x
        return result

    def rounded(self, x):
        if x.dtype != jnp.float32:
            return x
        return lax.reduce_precision(x, 8, PRODUCT_MANTISSA[self.platform])


def _is_not_body(node):
    return not isinstance(node, dict) and not (type(node) is tuple and node)


def _is_default(precision):
    return precision is None or lax.Precision.DEFAULT in precision
