"""Runs a traced step on part of a leaf: one layer of a stack, or some rows of a table.

The step is traced for whole arrays, so its state, its 8-bit blocks and its rounding noise are the
ordinary ones. Starting from a gradient, `Cuts` follows its first axis through the program. A value
is *cut* if each index along that axis can be computed without the others:

    g[L,n]  ->  mu[L,n]  ->  p[L,n]         all three are cut
    g[L,n]  ->  sum[L]   ->  sum[]          the last is a reduction, which needs every index

A `Section` then runs the work that some cut values need, for given indices. `rows.py` and
`training/passes.py` choose the indices.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.typing import DTypeLike

from optx._arrays.arithmetic import square
from optx._arrays.backends.dispatch import joint_norm
from optx._arrays.dtypes import cast, scalar_dtype, wide_dtype
from optx._arrays.scopes import Mark
from optx._arrays.squares import Norm, from_three_scales, three_scales, to_three_scales
from optx._compile.axes import REDUCTIONS, axes_of, bind_on_part, label_of, position
from optx._compile.jaxprs import (
    Program,
    flatten,
    has_axes,
    job_of,
    name_of,
    type_of,
    undifferentiated,
    variables,
)

# A value, and the axis along which only some indices are wanted. None asks for all of it.
Part: TypeAlias = tuple[Var, int | None]
# An operation, and such an axis for each of its operands and results.
_Step: TypeAlias = tuple[JaxprEqn, list[int | None], list[int | None]]


def cuttable(jaxpr: ClosedJaxpr, shapes: Mapping[tuple[int, ...], int]) -> Program:
    """Flattens a step into a form that can be cut.

    Waits are dropped, `fused` gives way to its ordinary step, and norms are summed index by index.
    The result is right on any platform, but has lost its custom derivatives: run it inside
    `unless_differentiated`.

    `shapes` maps the shape of each gradient that arrives in parts to the axis of those parts.
    """

    def rewrite(eqn: JaxprEqn) -> ClosedJaxpr | None:
        types, job = [x.aval for x in eqn.invars], job_of(eqn)
        if job == Mark.WAIT:
            return jax.make_jaxpr(lambda *args: args[-1])(*types)
        if job == Mark.NORM and any(type_of(x).shape in shapes for x in eqn.invars):
            count = len(eqn.outvars)
            with eqn.ctx.manager:
                return jax.make_jaxpr(lambda *xs: _norm_by_rows(xs, shapes)[:count])(*types)
        return eqn.params["step"].jaxpr if name_of(eqn) == "optx_fused" else undifferentiated(eqn)

    return flatten(jaxpr, rewrite)


def _norm_by_rows(arrays: Sequence[Array], shapes: Mapping[tuple[int, ...], int]) -> Norm:
    """A joint norm in which arrays of the given `shapes` are first summed index by index."""
    dtype = scalar_dtype(list(arrays))
    sums = sum(
        jnp.sum(_sums_by_row(x, dtype, shapes[x.shape]), 0) for x in arrays if x.shape in shapes
    )
    if others := [x for x in arrays if x.shape not in shapes]:
        sums += to_three_scales(Norm(*(cast(x, dtype) for x in joint_norm(others))))
    return from_three_scales(*jnp.asarray(sums))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _sums_by_row(x: Array, dtype: DTypeLike, axis: int) -> Array:
    """The sums of squares for each index of `axis`, at the three scales that avoid overflow."""
    x, (zero, *factors) = x.astype(jnp.promote_types(wide_dtype(x), dtype)), three_scales(dtype)
    scaled = x, *(x * factor + zero for factor in factors)
    others = [d for d in range(x.ndim) if d != axis]
    return jnp.stack([jnp.sum(square(y), others) for y in scaled], -1)


class Cut(NamedTuple):
    """How one value is divided into parts."""

    group: int  # the gradients of one group arrive in the same parts, as from one loop
    axis: int  # the axis of this value along which the parts lie
    gradients: frozenset[Var]  # the gradients that this value is computed from


class Cuts:
    """Works out which values of a program can be computed part by part, as the gradients are.

    An operation that needs every part of an operand is dealt with in the first of these ways that
    applies. The operand is kept whole, or the operation is a reduction that the caller can do over
    the parts, or else it is an obstacle, and the gradients behind it are not cut at all.

    Args:
        program: The step, from `cuttable`.
        groups: The group of each gradient that arrives in parts along its first axis.
        reductions: The names of the primitives that the caller can reduce over the parts.
        may_keep: Whether a cut value may be gathered into a whole array.
        objects_to: Whether an operation that would run in a given round must not be cut.
        late: Other inputs that are known only once the first round has ended.

    Attributes:
        of: The `Cut` of each value that is cut.
        rounds: How many times the parts must be gone through before a value is complete.
        reductions: The reductions that were found, in order.
        kept: The cut values that must also be gathered whole.
        obstacles: For each gradient that is not cut, the operation that prevents it.
    """

    def __init__(
        self,
        program: Program,
        groups: Mapping[Var, int],
        reductions: Collection[str],
        *,
        may_keep: Callable[[Var, Cut], bool] = lambda var, cut: False,
        objects_to: Callable[[JaxprEqn, int], bool] = lambda eqn, rounds: False,
        late: Iterable[Var] = (),
    ) -> None:
        self.program, self._allowed = program, reductions
        self._may_keep, self._objects_to = may_keep, objects_to
        self.obstacles: dict[Var, JaxprEqn] = {}
        late, known = [*late, *groups], None
        # An obstacle makes its gradients whole, which changes all that follows from them. So start
        # again until no new one appears.
        while known != len(self.obstacles):
            known = len(self.obstacles)
            free = (var for var in groups if var not in self.obstacles)
            self.of = {var: Cut(groups[var], 0, frozenset([var])) for var in free}
            self.rounds = dict.fromkeys(late, 1)
            self.reductions: list[JaxprEqn] = []
            self.kept: dict[Var, None] = {}  # in order, so that the program is the same each time
            for eqn in program.eqns:
                self._follow(eqn)

    def _follow(self, eqn: JaxprEqn) -> None:
        """Decides whether an operation's results are cut, and in which round they are complete."""
        operands = variables(eqn.invars)
        cuts = {var: self.of[var] for var in operands if var in self.of}
        whole = max((self.rounds.get(var, 0) for var in operands if var not in cuts), default=0)
        own = max((self.rounds[var] for var in cuts), default=0)
        self.rounds.update(dict.fromkeys(eqn.outvars, max(whole, own)))
        if not cuts:
            return
        groups, axes = {cut.group for cut in cuts.values()}, axes_of(eqn)
        gradients = frozenset[Var]().union(*(cut.gradients for cut in cuts.values()))
        label = axes and label_of(eqn, axes, {var: cut.axis for var, cut in cuts.items()})
        results = [position(labels, label) for labels in axes.results] if axes else [None]
        # A whole operand is complete only when its round ends, so a part can use it in the next.
        rounds, may_keep = max(whole + 1, own), all(map(self._may_keep, cuts, cuts.values()))
        is_known = label is not None and len(groups) == 1 and not self._objects_to(eqn, rounds)
        # If the operands may be kept, that is better than waiting for another round.
        if is_known and None not in results and not (may_keep and rounds > own):
            (group,) = groups
            for var, axis in zip(eqn.outvars, results):
                assert axis is not None
                self.of[var], self.rounds[var] = Cut(group, axis, gradients), rounds
        elif may_keep:
            self.kept.update(dict.fromkeys(cuts))
        elif is_known and name_of(eqn) in self._allowed:
            self.reductions.append(eqn)
        else:
            self.obstacles = dict.fromkeys(gradients, eqn) | self.obstacles

    def part(self, var: Var) -> Part:
        return var, self.of[var].axis

    def operand(self, reduction: JaxprEqn) -> Var:
        return variables(reduction.invars)[0]


class Section:
    """The operations that compute the `wanted` parts of one group, from the parts in `inputs`.

    Cheap work on values that are not cut is also done here, part by part, so that its results are
    never held whole in memory.
    """

    def __init__(self, cuts: Cuts, group: int, wanted: list[Part]) -> None:
        self._wanted, self._steps = wanted, list[_Step]()
        # Walk backwards from what is wanted. `missing` has the axes along which each value is still
        # needed, and whatever is left in it at the end is an input.
        missing: dict[Var, dict[int | None, None]] = {}
        for var, axis in wanted:
            missing.setdefault(var, {})[axis] = None
        for eqn in reversed(cuts.program.eqns):
            if missing.keys().isdisjoint(eqn.outvars) or (axes := axes_of(eqn)) is None:
                continue
            labels = {
                None if axis is None else own[axis]: None
                for var, own in zip(eqn.outvars, axes.results)
                for axis in missing.get(var, ())
                if _is_made_here(eqn, cuts.of.get(var), group, axis)
                and (axis is None or own[axis] is not None)
            }
            for label in labels:
                operands = [position(own, label) for own in axes.operands]
                results = [position(own, label) for own in axes.results]
                self._steps.append((eqn, operands, results))
                for var, axis in zip(eqn.outvars, results):
                    missing.get(var, {}).pop(axis, None)
                for x, axis in zip(eqn.invars, operands):
                    if isinstance(x, Var):
                        missing.setdefault(x, {})[axis] = None
        self.inputs: list[Part] = [(var, axis) for var, axes in missing.items() for axis in axes]

    def __call__(self, indices: Array, inputs: Iterable[Array]) -> list[Array]:
        """The wanted parts at `indices`, given the values of `self.inputs` at those indices."""
        values = dict(zip(self.inputs, inputs))
        for eqn, operands, results in reversed(self._steps):
            parts = zip(eqn.invars, operands)
            args = [x.val if isinstance(x, Literal) else values[x, axis] for x, axis in parts]
            values.update(
                zip(zip(eqn.outvars, results), bind_on_part(eqn, args, results[0], indices))
            )
        return [values[part] for part in self._wanted]


def _is_made_here(eqn: JaxprEqn, cut: Cut | None, group: int, axis: int | None) -> bool:
    """Whether a section should compute a result itself, and not take it as an input."""
    # A cut value that is wanted along another axis has been kept whole, and is read from there.
    if cut is not None:
        return (cut.group, cut.axis) == (group, axis)
    if name_of(eqn) in (*REDUCTIONS, "scan", "dot_general"):
        return False
    return has_axes(eqn.outvars[0])


def unless_differentiated(
    fast: Callable[..., list[Array]], plain: Callable[..., list[Array]], *args: Array
) -> list[Array]:
    """`fast(*args)`, with the derivative of `plain`, which must give the same results.

    The traced program holds on to `plain`, so that function must not close over a tracer.
    """
    function = jax.custom_jvp(fast)
    function.defjvp(functools.partial(jax.jvp, plain))
    return function(*args)
