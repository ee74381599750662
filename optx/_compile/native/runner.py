"""Puts native loops into a traced step, where the step reaches a CPU's compiler unchanged.

A native loop is a custom call. It has no derivative, cannot be exported, and would gather sharded
operands. While a step is traced, we cannot know whether any of that is still to come. So `natively`
wraps the whole step in one JAX primitive, and puts the decision off. `grad` and `vmap` replace that
primitive by the ordinary step, and so does lowering for anything but one CPU device.

When it is lowered for one CPU device, `LoopLayout` works out which leaves can have a native loop,
and `NativeScheduler` makes the calls. The other leaves are left to XLA.
"""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from optx._arrays.scopes import Mark
from optx._arrays.squares import far_from_one, from_three_scales
from optx._compile.jaxprs import (
    Program,
    Traced,
    branch_for,
    flatten,
    job_of,
    passed_through,
    type_of,
    undifferentiated,
    without,
)
from optx._compile.native import build
from optx._compile.native.emit import (
    Loop,
    NotElementwiseError,
    UnknownPrimitiveError,
    emit,
    norm_source,
)
from optx._compile.stages import LeafFunction, Scheduler, Stage, split
from optx._config.arguments import Tree

T = TypeVar("T")
# Maps the position of a result to the position of the argument that it replaces.
Pairs = Mapping[int, int]

# The most leaves in one call. XLA's compile time grows about sixfold each time that this doubles.
_BATCH = 16
_NORM_BATCH = 128  # a norm writes over none of its operands, so it can have more


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FusedStep:
    """The parameter of the primitive: a traced step, which can be run in either of two ways."""

    jaxpr: ClosedJaxpr
    pairs: Pairs
    # The setting when the step was traced. `enable_x64` may have ended before it is lowered.
    x64: bool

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
    """Computes `function()`, with native loops where it can.

    `old` has the structure of the result, and holds the arrays that the results may overwrite.
    """
    traced = Traced(function)
    step = FusedStep(traced.jaxpr, traced.pairs(old), jax.config.read("jax_enable_x64"))
    if obstacle(traced.jaxpr):
        return traced.result(step.ordinary(*traced.args))
    # `checkify` cannot see inside a primitive in JAX 0.10.2 or 0.11.2, so give it the ordinary step
    # to check as well. Without `checkify` this is dead code, which the compiler removes.
    jax.jit(step.ordinary)(*traced.args)
    return traced.result(fused_p.bind(*traced.args, step=step))


def obstacle(jaxpr: ClosedJaxpr) -> str | None:
    """The reason why none of a step can run natively, or None if there is no such reason."""
    if jaxpr.effects:
        return "it has a collective, a callback or another effect"
    for x in (*jaxpr.in_avals, *jaxpr.out_avals):
        if not isinstance(x, ShapedArray) or not x.sharding.mesh.empty:
            return "it is on a mesh"
        if x.memory_space != jax.memory.Space.Device:
            return "its state is offloaded"
    return None


def _lower(context: mlir.LoweringRuleContext, *args: Tree, step: FusedStep) -> Tree:
    module = context.module_context
    is_native = (
        tuple(module.platforms) == ("cpu",)
        and getattr(module.axis_context, "num_devices", None) == 1
        and not module.lowering_parameters.for_export
    )
    return mlir.lower_fun(step.native if is_native else step.ordinary)(context, *args)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Tree], *, step: FusedStep
) -> tuple[Tree, Tree]:
    """Differentiates the ordinary step, with respect to only the inputs that have tangents."""
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def of_moving(values: dict[int, Array]) -> list[Array]:
        return step.ordinary(*(values.get(i, x) for i, x in enumerate(primals)))

    results, slopes = jax.jvp(of_moving, [{i: primals[i] for i in moving}], [moving])
    return results, [ad.Zero(jax.typeof(x)) if x.dtype == jax.dtypes.float0 else x for x in slopes]


def _transpose(cotangents: Sequence[Tree], *args: Tree, step: FusedStep) -> list[Array | None]:
    """Transposes the ordinary step, for when it is applied to values that are being transposed."""
    linear = {i: x.aval for i, x in enumerate(args) if ad.is_undefined_primal(x)}
    given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}

    def of_linear(values: dict[int, Array]) -> dict[int, Array]:
        results = step.ordinary(*(values.get(i, x) for i, x in enumerate(args)))
        return {i: results[i] for i in given}

    (found,) = jax.linear_transpose(of_linear, linear)(given)
    return [found.get(i) for i in range(len(args))]


def _batch(
    args: Sequence[Array], axes: Sequence[int | None], *, step: FusedStep
) -> tuple[Tree, Tree]:
    """Batches the ordinary step.

    Results that depend on nothing batched, such as counters, must come back unbatched. `vmap` does
    not say which those are, so the results go through a `custom_vmap` rule, which is told.
    """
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


class NativeCall(NamedTuple):
    """How one leaf's function is run natively."""

    loop: Loop
    replaces: tuple[int | None, ...]  # for each output, the input that it is written over


class LoopLayout:
    """A step arranged in stages, with the native loop, if there is one, for each leaf."""

    def __init__(self, jaxpr: ClosedJaxpr, pairs: Pairs) -> None:
        self._try_emit = functools.cache(_try_emit)
        program = flatten(jaxpr, lambda eqn: undifferentiated(eqn) or branch_for("cpu", eqn))
        waits = [eqn for eqn in program.eqns if job_of(eqn) == Mark.WAIT]
        # The CPU back end makes large leaves wait for one another. A native loop gains nothing from
        # that, and would need a copy of the array that waits. So drop all the waits, and then put
        # back those of the leaves that turn out to be left to XLA.
        self._arrange(program, waits, pairs)
        left = {
            var
            for stage in self.stages
            for leaf in stage.leaves
            if not isinstance(self.call_for(leaf), NativeCall)
            for eqn in leaf.eqns
            for var in eqn.invars
            if isinstance(var, Var)
        }
        if len(needless := [eqn for eqn in waits if eqn.invars[-1] not in left]) < len(waits):
            self._arrange(program, needless, pairs)

    def _arrange(self, program: Program, dropped: list[JaxprEqn], pairs: Pairs) -> None:
        """Splits the program without the `dropped` waits, and notes what each result replaces."""
        self.program = without(program, dropped)
        self.stages: list[Stage] = split(self.program, lambda eqn: job_of(eqn) == Mark.NORM)
        outputs, inputs = self.program.outputs, self.program.inputs
        self._old = {outputs[i]: inputs[j] for i, j in pairs.items() if isinstance(outputs[i], Var)}
        # A value that passes through a branch to become a result may use that result's buffer too.
        for eqn in reversed(self.program.eqns):
            for i, j in passed_through(eqn).items():
                if isinstance(operand := eqn.invars[1 + j], Var) and eqn.outvars[i] in self._old:
                    self._old.setdefault(operand, self._old[eqn.outvars[i]])

    def call_for(self, leaf: LeafFunction) -> NativeCall | NotElementwiseError:
        """The native call for a leaf, or the error that says why it has none."""
        free = {var: i for i, var in enumerate(leaf.inputs)}
        olds = (self._old.get(var) for var in leaf.outputs)
        replaces = tuple(
            free.pop(old, None) if old is not None and _is_alike(old, new) else None
            for old, new in zip(olds, leaf.outputs)
        )
        return self._try_emit(leaf, replaces)


def _is_alike(a: Var, b: Var) -> bool:
    return (type_of(a).shape, type_of(a).dtype) == (type_of(b).shape, type_of(b).dtype)


def _try_emit(
    leaf: LeafFunction, replaces: tuple[int | None, ...]
) -> NativeCall | NotElementwiseError:
    """Returns the error in place of raising it, so that `functools.cache` remembers that too."""
    try:
        return NativeCall(emit(leaf, replaces), replaces)
    except NotElementwiseError as error:
        return error


class NativeScheduler(Scheduler):
    """Runs a step with native loops for its norms and its element-wise leaves."""

    def __init__(self, pairs: Pairs) -> None:
        super().__init__()
        self._pairs = pairs

    def __call__(self, jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
        self._layout = LoopLayout(jaxpr, self._pairs)
        return self.run(self._layout.program, self._layout.stages, args)

    def for_branches(self, cond: JaxprEqn) -> Scheduler:
        return NativeScheduler(passed_through(cond))

    def tree_step(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        is_norm = job_of(eqn) == Mark.NORM and args and all(norm_source(x.dtype) for x in args)
        if not is_norm:
            return super().tree_step(eqn, args)
        return [*_norm(args, type_of(eqn.outvars[0]).dtype)[: len(eqn.outvars)]]

    def run_leaves(self, leaves: list[LeafFunction], values: dict[Var, Array]) -> None:
        others, groups = [], collections.defaultdict(list)
        for leaf in leaves:
            call = self._layout.call_for(leaf)
            if isinstance(call, NativeCall):
                groups[call.loop.source].append((leaf, call))
                continue
            others.append(leaf)
            if isinstance(call, UnknownPrimitiveError):
                warn_once(str(call))
        for source, group in groups.items():
            for start in range(0, len(group), _BATCH):
                _run_batch(build.load_loop(source), group[start : start + _BATCH], values)
        for leaf in others:
            values.update(zip(leaf.outputs, self._jitted(leaf)(*map(values.get, leaf.inputs))))


@functools.cache
def warn_once(cause: str) -> None:
    warnings.warn(f"fused leaves this step's work to XLA, since {cause}.", stacklevel=2)


def _run_batch(
    name: str, batch: list[tuple[LeafFunction, NativeCall]], values: dict[Var, Array]
) -> None:
    """Runs the loop `name` on several leaves in one call, and adds the results to `values`."""
    position: dict[Var, int] = {}
    operands, constants, outputs, aliases = [], list[float](), list[Var](), {}
    for leaf, (loop, replaces) in batch:
        operands += [position.setdefault(leaf.inputs[i], len(position)) for i in loop.order]
        constants += loop.constants
        for var, old in zip(leaf.outputs, replaces):
            if old is not None:
                aliases[position[leaf.inputs[old]]] = len(outputs)
            outputs.append(var)
    types = [jax.ShapeDtypeStruct(type_of(x).shape, type_of(x).dtype) for x in outputs]
    call = jax.ffi.ffi_call(build.TARGET, types, input_output_aliases=aliases)
    attributes = _attributes(name, len(batch), operands, constants)
    values.update(zip(outputs, call(*(values[var] for var in position), **attributes, sums=False)))


def _norm(arrays: list[Array], dtype: np.dtype) -> tuple[Array, Array]:
    """The joint norm of some arrays, from native sums of their squares."""
    by_source = collections.defaultdict(list)
    for x in arrays:
        by_source[norm_source(x.dtype)].append(x)
    call, sums = jax.ffi.ffi_call(build.TARGET, jax.ShapeDtypeStruct((3,), dtype)), []
    for source, group in by_source.items():
        for start in range(0, len(group), _NORM_BATCH):
            count = len(batch := group[start : start + _NORM_BATCH])
            constants = [far_from_one(dtype)] * count
            attributes = _attributes(build.load_loop(source), count, range(count), constants)
            sums.append(call(*batch, **attributes, sums=True))
    return from_three_scales(*functools.reduce(jnp.add, sums))


def _attributes(
    name: str, leaves: int, operands: Sequence[int], constants: Sequence[float]
) -> dict[str, object]:
    """The static arguments of a call, which `Run` in `driver.cc` describes."""
    return {
        "loop": name,
        "leaves": np.int64(leaves),
        "operands": np.array(operands, np.int64),
        "constants": np.array(constants, np.float64),
    }
