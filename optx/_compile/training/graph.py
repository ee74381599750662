"""Where the values of a traced gradient come from."""

import collections
from typing import NamedTuple

from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var

from optx._arrays.indexing import layer_at
from optx._arrays.scopes import Mark
from optx._compile.axes import bind_on_part
from optx._compile.jaxprs import Atom, Program, name_of, scopes_of, type_of, variables

PLACING = ("copy", "psum_invariant", "pvary", "reshard", "sharding_constraint")
_VIEWS = (*PLACING, "convert_element_type", "transpose")
MAKES_ACTIVATIONS = ("conv_general_dilated", "dot_general", "scan")


class View(NamedTuple):
    """An array that is `source`, only cast, transposed or placed."""

    source: Var
    axis: int  # of the source, which becomes the first
    steps: list[tuple[JaxprEqn, int]]  # each with that axis of its result

    def layer(self, source: Array, index: Array) -> Array:
        x = layer_at(source, index, self.axis)
        for eqn, axis in self.steps:
            (x,) = bind_on_part(eqn, [x], axis, index[None])
        return x[0]


class Graph:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.makers = {var: eqn for eqn in program.eqns for var in eqn.outvars}
        operands = (x for eqn in program.eqns for x in eqn.invars)
        self.uses = collections.Counter(variables([*operands, *program.outputs]))

    def view(self, var: Var) -> View:
        axis, steps = 0, list[tuple[JaxprEqn, int]]()
        while (eqn := self.makers.get(var)) and name_of(eqn) in _VIEWS:
            if not isinstance(eqn.invars[0], Var) or eqn.invars[1:]:
                break
            if name_of(eqn) == "reshard" and is_split(eqn.invars[0], axis):
                break
            steps.insert(0, (eqn, axis))
            var = eqn.invars[0]
            axis = eqn.params["permutation"][axis] if name_of(eqn) == "transpose" else axis
        return View(var, axis, steps)

    def origins(self, atoms: list[Atom]) -> list[Var]:
        """The inputs that these are forms of. A product, a loop or a look-up makes a new thing."""
        queue = variables(atoms)
        found = dict.fromkeys(queue)
        while queue:
            eqn = self.makers.get(queue.pop())
            if eqn and name_of(eqn) not in MAKES_ACTIVATIONS and not is_look_up(eqn):
                queue += (new := [x for x in variables(eqn.invars) if x not in found])
                found |= dict.fromkeys(new)
        return [x for x in found if x not in self.makers]

    def is_zero(self, atom: Atom) -> bool:
        if isinstance(atom, Literal):
            return not atom.aval.ndim and bool(atom.val == 0)  # type: ignore[attr-defined]
        eqn = self.makers.get(atom)
        is_form = eqn and name_of(eqn) in (*_VIEWS, "broadcast_in_dim")
        return bool(eqn and is_form and self.is_zero(eqn.invars[0]))


def is_split(x: Atom, axis: int) -> bool:
    """Whether an explicit mesh divides that axis, so that no one index of it can be read."""
    return type_of(x).sharding.spec[axis] is not None


def is_look_up(eqn: JaxprEqn, name: str = "gather") -> bool:
    """Whether it comes from `take_rows`, whose derivative is a `scatter-add`."""
    return name_of(eqn) == name and Mark.TAKE_ROWS in scopes_of(eqn)


def familiar_name(eqn: JaxprEqn) -> str:
    return "checkpoint" if name_of(eqn) in ("remat2", "call_hi_primitive") else name_of(eqn)
