"""A whole step as one JAX primitive, which is native only if it reaches a CPU's compiler as it is.

A custom call has no derivative, cannot be exported, and would gather sharded operands. Whether any
of that is coming is not known while the step is traced. So `grad` and `vmap` replace this primitive
by the ordinary step, and so does lowering for anything but one CPU device.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from optx._compile.jaxprs import Traced
from optx._compile.native import build
from optx._compile.native.plan import Pairs
from optx._compile.native.runner import NativeScheduler, warn_once
from optx._config.arguments import Tree

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Step:
    jaxpr: ClosedJaxpr
    pairs: Pairs
    x64: bool  # as when it was traced: `enable_x64` may have ended by the time that it is lowered

    def ordinary(self, *args: Array) -> list[Array]:
        with jax.enable_x64(self.x64):
            return jaxpr_as_fun(self.jaxpr)(*args)

    def native(self, *args: Array) -> list[Array]:
        try:
            build.driver()
            with jax.enable_x64(self.x64):
                return NativeScheduler(self.pairs)(self.jaxpr, *args)
        except build.BuildError as error:
            warn_once(str(error))
            return self.ordinary(*args)


def natively(function: Callable[[], T], old: Tree) -> T:
    """`function()`, whose arrays take the places of those in `old`, with native loops if it can."""
    traced = Traced(function)
    step = Step(traced.jaxpr, traced.pairs(old), jax.config.read("jax_enable_x64"))
    if obstacle(traced.jaxpr):
        return traced.result(step.ordinary(*traced.args))
    # Dead code, unless `checkify` adds its checks to it: that cannot see into a primitive.
    jax.jit(step.ordinary)(*traced.args)
    return traced.result(fused_p.bind(*traced.args, step=step))


def obstacle(jaxpr: ClosedJaxpr) -> str | None:
    """What keeps a whole step from running natively."""
    if jaxpr.effects:
        return "it has a collective, a callback or another effect"
    for x in (*jaxpr.in_avals, *jaxpr.out_avals):
        if not isinstance(x, ShapedArray) or not x.sharding.mesh.empty:
            return "it is on a mesh"
        if x.memory_space != jax.memory.Space.Device:
            return "its state is offloaded"
    return None


def _lower(context: mlir.LoweringRuleContext, *args: Tree, step: Step) -> Tree:
    module = context.module_context
    is_native = (
        tuple(module.platforms) == ("cpu",)
        and getattr(module.axis_context, "num_devices", None) == 1
        and not module.lowering_parameters.for_export
    )
    return mlir.lower_fun(step.native if is_native else step.ordinary)(context, *args)


def _jvp(primals: Sequence[Array], tangents: Sequence[Tree], *, step: Step) -> tuple[Tree, Tree]:
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def of_moving(values: dict[int, Array]) -> list[Array]:
        return step.ordinary(*(values.get(i, x) for i, x in enumerate(primals)))

    results, slopes = jax.jvp(of_moving, [{i: primals[i] for i in moving}], [moving])
    return results, [ad.Zero(jax.typeof(x)) if x.dtype == jax.dtypes.float0 else x for x in slopes]


def _transpose(cotangents: Sequence[Tree], *args: Tree, step: Step) -> list[Array | None]:
    linear = {i: x.aval for i, x in enumerate(args) if ad.is_undefined_primal(x)}
    given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}

    def of_linear(values: dict[int, Array]) -> dict[int, Array]:
        results = step.ordinary(*(values.get(i, x) for i, x in enumerate(args)))
        return {i: results[i] for i in given}

    (found,) = jax.linear_transpose(of_linear, linear)(given)
    return [found.get(i) for i in range(len(args))]


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, step: Step) -> tuple[Tree, Tree]:
    """Results that depend on nothing batched, such as counters, must come back unbatched."""
    is_batched: list[bool] = []
    note = jax.custom_batching.custom_vmap(lambda results: results)

    @note.def_vmap
    def _(size: int, batched: list[list[bool]], results: list[Array]) -> tuple[Tree, Tree]:
        is_batched[:] = batched[0]
        return results, batched[0]

    def apart(*args: Array) -> tuple[dict[int, Array], dict[int, Array]]:
        shared = dict(enumerate(note(step.ordinary(*args))))
        return {i: shared.pop(i) for i, flag in enumerate(is_batched) if flag}, shared

    batched, shared = jax.vmap(apart, tuple(axes), (0, None))(*args)
    results = [x for _, x in sorted((batched | shared).items())]
    return results, [0 if i in batched else None for i in range(len(results))]


fused_p = Primitive("optx_fused")
fused_p.multiple_results = True
fused_p.def_impl(lambda *args, step: step.ordinary(*args))
fused_p.def_abstract_eval(lambda *args, step: step.jaxpr.out_avals)
mlir.register_lowering(fused_p, _lower)
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
batching.primitive_batchers[fused_p] = _batch
