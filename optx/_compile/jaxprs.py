"""Traces a function into one flat list of operations, and runs such a list.

The rest of this package works in three steps, and this module has the tools for each:

    1. `Traced` traces a function, and `flatten` inlines its calls to give a `Program`.
    2. A feature inspects the operations (`job_of`, `link_of`, `is_pure`), and rearranges them.
    3. `bind`, `evaluate` and `compute` run them again, as part of the caller's own trace.

An *operation* is an equation of a jaxpr. A *job* is an operation that optx has labelled with a
`Mark`, such as a whole norm, so that a feature can do it in another way.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, cast

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import ad
from jax.interpreters.partial_eval import dce_jaxpr

from optx._arrays.scopes import Mark
from optx._config.arguments import Tree, is_traced
from optx._trees.leaves import is_none
from optx._versions import Ref, jaxprs_in_params

T = TypeVar("T")
Atom: TypeAlias = Var | Literal
# Tells `flatten` what to do with an operation: it returns a jaxpr to inline in the operation's
# place, or None to keep the operation as it is.
Rewrite: TypeAlias = Callable[[JaxprEqn], ClosedJaxpr | None]


class Program(NamedTuple):
    """A jaxpr as plain lists, which are easy to rearrange."""

    inputs: list[Var]
    constants: dict[Var, Array]
    eqns: list[JaxprEqn]
    outputs: list[Atom]


class _Output(int):
    """The position of one of a jaxpr's results."""


class Traced(Generic[T]):
    """The jaxpr of `function(*given)`, without dead code, and a way to rebuild its result.

    The jaxpr has no constants. Its inputs are `args`: first the arrays that the function closes
    over, and then, from position `first_given`, those in `given`. The function may return any
    pytree. Leaves that are not traced stay out of the jaxpr, and `result` puts them back.
    """

    def __init__(self, function: Callable[..., T], given: Sequence[Array] = ()) -> None:
        def traced_leaves(*arrays: Array) -> list[Array]:
            leaves, self._structure = jax.tree.flatten(function(*arrays), is_none)
            self._static = {
                i: x for i, x in enumerate(leaves) if not is_traced(x) or isinstance(x, Ref)
            }
            return [x for i, x in enumerate(leaves) if i not in self._static]

        closed = jax.make_jaxpr(traced_leaves)(*given)
        inputs = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        jaxpr, is_used = dce_jaxpr(
            closed.jaxpr.replace(constvars=[], invars=inputs),
            [True] * len(closed.out_avals),
            instantiate=[False] * len(closed.consts) + [True] * len(given),
        )
        self.jaxpr = ClosedJaxpr(jaxpr, [])
        self.args = list(itertools.compress([*closed.consts, *given], is_used))
        self.first_given = len(self.args) - len(given)

    def result(self, outputs: Iterable[object]) -> T:
        """Builds what the function returned, with `outputs` in place of the jaxpr's outputs."""
        arrays, count = iter(outputs), len(self._static) + len(self.jaxpr.out_avals)
        leaves = (self._static[i] if i in self._static else next(arrays) for i in range(count))
        return jax.tree.unflatten(self._structure, leaves)

    def pairs(self, old: Tree) -> dict[int, int]:
        """Maps the position of each output to that of the argument which it replaces.

        `old` has the structure of the function's result, and holds the earlier values, such as the
        parameters and the state before a step. Outputs with no earlier value are left out.
        """
        position = {id(x): j for j, x in enumerate(self.args[: self.first_given])}
        outputs = self.result(map(_Output, itertools.count()))
        befores = dict(jax.tree.leaves_with_path(old))
        return {
            int(output): position[id(befores[keys])]
            for keys, output in jax.tree.leaves_with_path(outputs)
            if isinstance(output, _Output) and id(befores.get(keys)) in position
        }

    def counterparts(self, program: Program, old: Tree) -> dict[Var, Var]:
        """`pairs` for the variables of a flattened `jaxpr`, where both have the same type."""
        pairs = ((program.outputs[i], program.inputs[j]) for i, j in self.pairs(old).items())
        return {new: x for new, x in pairs if isinstance(new, Var) and new.aval == x.aval}


def flatten(closed: ClosedJaxpr, rewrite: Rewrite) -> Program:
    """Inlines every operation for which `rewrite` returns a jaxpr, at any depth.

    A scalar that several leaves compute alike, such as a bias correction, is computed only once.
    Every operation keeps the names of the scopes around it, which `job_of` and `link_of` read.
    """
    constants: dict[Var, Array] = {}
    eqns: list[JaxprEqn] = []
    scalars: dict[Hashable, list[Var]] = {}

    def emit(eqn: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
        results = [Var(var.aval) for var in eqn.outvars]
        is_scalar = not any(map(has_axes, results)) and not any(map(has_axes, operands))
        if is_scalar and eqn.primitive.name == "convert_element_type":
            (x,), kind = operands, type_of(results[0])
            if isinstance(x, Literal) and x.aval == kind.update(weak_type=True) != kind:
                # The cast only fixes a Python number's dtype, so keep the result a literal.
                return [Literal(np.asarray(x.val, kind.dtype), kind)]
        if is_scalar and _is_function(eqn):
            earlier = scalars.setdefault(signature(eqn, operands), results)
            if earlier is not results:
                return earlier
        eqns.append(eqn.replace(operands, results))
        return results

    def inline(closed: ClosedJaxpr, operands: Sequence[Atom], names: Any) -> list[Atom]:
        jaxpr: Jaxpr = closed.jaxpr
        atoms: dict[Var, Atom] = dict(zip(jaxpr.invars, operands))
        for var, value in zip(jaxpr.constvars, closed.consts):
            atoms[var] = constant = Var(var.aval)
            constants[constant] = value
        for eqn in jaxpr.eqns:
            inputs = [x if isinstance(x, Literal) else atoms[x] for x in eqn.invars]
            body, own = rewrite(eqn), eqn.source_info.name_stack
            if body is None:
                results = emit(
                    eqn.replace(source_info=eqn.source_info.replace(name_stack=names + own)), inputs
                )
            else:
                # An inlined branch needs no index. A job's mark is dropped, so that the operations
                # inside it are not each taken for the whole job.
                inputs = inputs[1:] if eqn.primitive.name == "cond" else inputs
                results = inline(body, inputs, names + (own[:-1] if job_of(eqn) else own))
            atoms.update(zip(eqn.outvars, results))
        return [x if isinstance(x, Literal) else atoms[x] for x in jaxpr.outvars]

    inputs = [Var(var.aval) for var in closed.jaxpr.invars]
    return Program(
        inputs, constants, eqns, inline(closed, inputs, source_info_util.new_name_stack())
    )


def _is_function(eqn: JaxprEqn) -> bool:
    """Whether two runs on the same operands can be merged, in the derivative too."""
    is_known = job_of(eqn) or not any(True for _ in jaxprs_in_params(eqn.params))
    return bool(is_known) and not eqn.effects and name_of(eqn) != "rng_uniform"


def called(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """A `Rewrite` that inlines each `jit`, unless it is a job or sets shardings."""
    if eqn.primitive.name != "jit" or job_of(eqn):
        return None
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    is_placed = any(isinstance(x, jax.sharding.Sharding) for x in shardings)
    return None if is_placed else eqn.params["jaxpr"]


def branchless(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """Like `called`, and also turns a back end's choice of branch or select into selects.

    A branch needs all its operands at once, so it could not be split by leaf. The GPU's form of the
    choice is the one with selects, and gives the right result on any platform.
    """
    return branch_for("cuda", eqn) if job_of(eqn) == Mark.COND else called(eqn)


def undifferentiated(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """Like `branchless`, and also drops custom derivatives, so `jax.grad` must not follow."""
    is_custom = name_of(eqn) in ("custom_jvp_call", "custom_vjp_call", "eval_jaxpr")
    return eqn.params["call_jaxpr"] if is_custom else expanded(eqn) or branchless(eqn)


def expanded(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The body of a custom derivative or a checkpoint that is traced as `call_hi_primitive`.

    That primitive has no jaxpr among its parameters, so it has to be lowered to get one. JAX 0.11.2
    uses it for these only under upgrade flags such as `jax_remat3`.
    """
    if name_of(eqn) != "call_hi_primitive":
        return None
    traced: Any = jax.jit(lambda *args: bind(eqn, args)).trace(*(x.aval for x in eqn.invars))
    return traced.lojax.jaxpr


def branch_for(platform: str, eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The branch that a `lax.platform_dependent` takes on `platform`, if `eqn` is one."""
    fits = (
        names is None or platform in names for names in eqn.params.get("branches_platforms") or ()
    )
    return next(itertools.compress(eqn.params.get("branches", ()), fits), None)


def job_of(eqn: JaxprEqn) -> Mark | None:
    """The mark of an operation that is one whole job of the back ends, such as a norm."""
    if eqn.primitive.name not in ("jit", "cond"):
        return None
    innermost = str(eqn.source_info.name_stack).rpartition("/")[2]
    return next((x for x in (Mark.COND, Mark.NORM, Mark.WAIT) if innermost == f"optx.{x}"), None)


def without(program: Program, eqns: list[JaxprEqn]) -> Program:
    """Removes `eqns` from a program. Each of them must return its last operand unchanged."""
    dropped, same = set(map(id, eqns)), dict[Var, Atom]()

    def current(atom: Atom) -> Atom:
        return same.get(atom, atom) if isinstance(atom, Var) else atom

    kept = []
    for eqn in program.eqns:
        operands = [*map(current, eqn.invars)]
        if id(eqn) in dropped:
            same[eqn.outvars[0]] = operands[-1]
        else:
            kept.append(eqn if operands == eqn.invars else eqn.replace(operands))
    return program._replace(eqns=kept, outputs=[*map(current, program.outputs)])


def passed_through(eqn: JaxprEqn) -> dict[int, int]:
    """For a `cond`, the results that are simply its operands when the condition is false.

    It maps the positions of those results to those of the operands, not counting the branch index.
    """
    if eqn.primitive.name != "cond":
        return {}
    idle = eqn.params["branches"][0].jaxpr
    positions = {var: j for j, var in enumerate(idle.invars)}
    return {
        i: positions[x] for i, x in enumerate(idle.outvars) if isinstance(x, Var) and x in positions
    }


def bodies(eqn: JaxprEqn) -> list[Any]:
    """The jaxprs directly inside an operation, such as a loop's body."""
    return [body] if (body := expanded(eqn)) else [*jaxprs_in_params(eqn.params)]


def within(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """An operation, and those inside it at any depth."""
    yield eqn
    for jaxpr in bodies(eqn):
        for inner in jaxpr.eqns:
            yield from within(inner)


def name_of(eqn: JaxprEqn) -> str:
    return eqn.primitive.name


def scopes_of(eqn: JaxprEqn) -> list[str]:
    """The names that optx gave to the scopes around an operation, from the outside in."""
    return re.findall(r"\boptx\.(\w+)", str(eqn.source_info.name_stack))


def mentions(eqns: Iterable[JaxprEqn], prefixes: tuple[str, ...]) -> bool:
    """Whether the name of any primitive or optx scope, at any depth, has one of these prefixes."""
    every = (eqn for outer in eqns for eqn in within(outer))
    return any(x.startswith(prefixes) for eqn in every for x in (name_of(eqn), *scopes_of(eqn)))


def link_of(eqn: JaxprEqn) -> str | None:
    """The name of the innermost link, such as `adamw`, that an operation belongs to."""
    return next((x for x in reversed(scopes_of(eqn)) if x not in Mark.__members__), None)


def is_pure(eqn: JaxprEqn) -> bool:
    """Whether an operation may safely run twice, or not at all.

    JAX records the use of a named axis as an effect, but a collective is pure in this sense.
    """
    return all(x.params.keys() & {"axis_name", "axes"} for x in _with_effects([eqn]))


def has_side_effects(jaxpr: ClosedJaxpr) -> bool:
    """Whether it has an `io_callback` or a mutable array, and so must run exactly as written."""
    return any(
        name_of(eqn) == "io_callback"
        or any(isinstance(x.aval, jax.ref.AbstractRef) for x in (*eqn.invars, *eqn.outvars))
        for eqn in _with_effects(jaxpr.eqns)
    )


def _with_effects(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The innermost operations that have an effect, whose type JAX 0.10.2 does not export."""
    for eqn in (eqn for eqn in eqns if eqn.effects):
        inside = [x for body in bodies(eqn) for x in _with_effects(body.eqns)]
        yield from inside or [eqn]


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [x for x in atoms if isinstance(x, Var)]


def type_of(atom: Atom) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


def has_axes(atom: Atom) -> bool:
    """Whether a value is an array of one or more dimensions, and not a scalar or a token."""
    return bool(getattr(atom.aval, "shape", ()))


def signature(eqn: JaxprEqn, operands: Iterable[Hashable | Literal]) -> Hashable:
    """A key that is equal for two operations that do the same to the same operands."""
    keys = (
        (x.aval, np.asarray(x.val).tobytes()) if isinstance(x, Literal) else x for x in operands
    )
    return eqn.primitive, eqn.ctx, *eqn.params.items(), *keys


def read(values: dict[Var, Array], atom: Atom) -> Array:
    return atom.val if isinstance(atom, Literal) else values[atom]


def bind(eqn: JaxprEqn, args: Sequence[Array]) -> list[Array]:
    """Runs one operation on new operands, keeping its source location and its scopes."""
    source, params = eqn.source_info, eqn.primitive.get_bind_params(eqn.params)
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        results = eqn.primitive.bind(*args, **params)
    return results if eqn.primitive.multiple_results else [results]


def evaluate(
    eqns: Iterable[JaxprEqn],
    values: dict[Var, Array],
    run: Callable[[JaxprEqn, list[Array]], list[Array]] = bind,
) -> None:
    """Runs operations in order, each with `run`, and adds their results to `values`."""
    for eqn in eqns:
        values.update(zip(eqn.outvars, run(eqn, [read(values, x) for x in eqn.invars])))


def needed_for(
    eqns: list[JaxprEqn], values: dict[Var, Array], wanted: Sequence[Atom], effects: bool
) -> list[JaxprEqn]:
    """The operations that must still run to get `wanted` from the known `values`.

    With `effects`, those that are not pure are included too, unless their results are known.
    """
    missing, needed = set(variables(wanted)) - values.keys(), []
    for eqn in reversed(eqns):
        is_wanted = (effects and not is_pure(eqn)) or not missing.isdisjoint(eqn.outvars)
        if is_wanted and not (eqn.outvars and all(var in values for var in eqn.outvars)):
            needed.append(eqn)
            missing.update(var for var in variables(eqn.invars) if var not in values)
    return needed[::-1]


def compute(
    eqns: list[JaxprEqn], values: dict[Var, Array], wanted: Sequence[Atom], effects: bool = False
) -> list[Array]:
    """Runs only what `wanted` needs, and returns it. New results are added to `values`."""
    evaluate(needed_for(eqns, values, wanted, effects), values)
    return [read(values, x) for x in wanted]


def zeros_for(var: Var) -> Array:
    """Zeros with the type of `var`, including its sharding."""
    mesh = type_of(var).sharding.mesh
    with contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh):
        return ad.zeros_like_aval(var.aval)


# The names of the primitives in which devices communicate start with these.
COLLECTIVES = ("all_gather", "all_to_all", "ppermute", "psum", "reduce_scatter")


def communicates(function: Callable[[], Tree]) -> bool:
    """Whether a function has a collective anywhere inside it."""
    return mentions(Traced(function).jaxpr.eqns, COLLECTIVES)
