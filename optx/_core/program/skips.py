"""Leaves one select for each array that a skipped step must keep, where that array is computed.

The core holds back all that a link returns, after the link has run:

    mu = b1*mu0 + g;  p = p0 - mu;  mu_out = hold(ok, mu, mu0);  p_out = hold(ok, p, p0)

As it stands, XLA would compute `mu` in both loops on a CPU, and copy `mu0` to do so. And a select
after a branch would be one more pass over memory. So each select moves up, and the later uses read
its result. That changes nothing, since they too count only if `ok`:

    mu_out = hold(ok, b1*mu0 + g, mu0);  p_out = hold(ok, p0 - mu_out, p0)

A select moves through any branch that is taken only if `ok`, and goes if it meets the old value.
"""

import collections

from jax.extend.core import JaxprEqn, Var

from optx._core.backend.base import HOLD
from optx._core.program.jaxprs import Atom, Program, is_array, name_of, passed_through

SELECT = "select"
# Operations whose result is true only if every operand is.
_IMPLYING = ("and", "copy", "convert_element_type", "pvary")


def select_once(program: Program) -> Program:
    if not any(name_of(eqn) == HOLD for eqn in program.eqns):
        return program
    selects = _Selects(program.eqns)
    eqns = []
    for position, eqn in enumerate(program.eqns):
        if name_of(eqn) != HOLD:
            operands = [*map(selects.current, eqn.invars)]
            eqns.append(eqn if operands == eqn.invars else eqn.replace(operands))
        for select in selects.after.get(position, ()):
            gate, new, *old = select.invars
            # Without its name, so that a step around this one does not move it again.
            params = select.params | {"name": SELECT}
            eqns.append(select.replace([gate, new, *map(selects.current, old)], params=params))
    return program._replace(eqns=eqns, outputs=[*map(selects.current, program.outputs)])


class _Selects:
    """Decides where each `hold` goes. In place of an old value, None stands for a zero update."""

    def __init__(self, eqns: list[JaxprEqn]) -> None:
        self.after: dict[int, list[JaxprEqn]] = collections.defaultdict(list)
        self._eqns = eqns
        self._effects = [i for i, eqn in enumerate(eqns) if eqn.effects]
        self._position: dict[Var, int] = {}
        self._replaced: dict[Var, Atom] = {}
        # For a value: a condition, and the earlier value that it equals unless that holds.
        self._otherwise: dict[Var, tuple[Atom, Atom | None]] = {}
        for position, eqn in enumerate(eqns):
            self._position.update(dict.fromkeys(eqn.outvars, position))
            if name_of(eqn) == HOLD:
                self._place(eqn, position)
            for i, j in passed_through(eqn).items():
                self._otherwise[eqn.outvars[i]] = eqn.invars[0], eqn.invars[1 + j]

    def current(self, atom: Atom) -> Atom:
        while isinstance(atom, Var) and atom in self._replaced:
            atom = self._replaced[atom]
        return atom

    def _place(self, hold: JaxprEqn, position: int) -> None:
        (gate, new, *olds), (held,) = map(self.current, hold.invars), hold.outvars
        old = olds[0] if olds else None
        if is_array(held) and new.aval == held.aval:
            source = self._if_skipped(new, gate)
            if source is old:
                self._replaced[held] = new
                return
            if isinstance(source, Var) and self._may_move(source, hold, position):
                self._replaced[held], held = new, Var(source.aval)
                self._replaced[source], new, position = held, source, self._position[source]
        self._position[held], self._otherwise[held] = position, (gate, old)
        self.after[position].append(hold.replace([gate, new, *olds], [held]))

    def _may_move(self, source: Var, hold: JaxprEqn, position: int) -> bool:
        """Whether every use of `source` counts only if the step does."""
        (gate, _, *olds), start = map(self.current, hold.invars), self._position_of(source, -1)
        # The gate is a copy made as its link starts, so what comes later is the link's own.
        earliest = max(
            [self._position_of(gate, position), *(self._position_of(x, -1) for x in olds)]
        )
        if start <= earliest or source.aval != hold.outvars[0].aval:
            return False
        # A collective sends it to replicas whose steps may count, and fetched state goes back.
        effects = (self._eqns[i] for i in self._effects if start < i < position)
        is_sent = any(name_of(x) != "cond" or not self._implies(x.invars[0], gate) for x in effects)
        return not is_sent and name_of(self._eqns[start]) != "device_put"

    def _if_skipped(self, value: Atom | None, gate: Atom) -> Atom | None:
        """The earliest value that `value` is known to equal when `gate` is false."""
        while isinstance(value, Var) and value in self._otherwise:
            condition, earlier = self._otherwise[value]
            if not self._implies(condition, gate):
                break
            value = earlier and self.current(earlier)
        return value

    def _implies(self, condition: Atom, gate: Atom) -> bool:
        if copied := self._operands(gate, ("copy",)):
            return self._implies(condition, *copied)
        operands = self._operands(condition, _IMPLYING)
        return condition is gate or any(self._implies(x, gate) for x in operands)

    def _operands(self, atom: Atom, names: tuple[str, ...]) -> list[Atom]:
        """The operands that `atom` is made from, if the operation has one of these names."""
        position = self._position_of(atom, -1)
        is_named = position >= 0 and name_of(self._eqns[position]) in names
        return self._eqns[position].invars if is_named else []

    def _position_of(self, atom: Atom | None, default: int) -> int:
        return self._position.get(atom, default) if isinstance(atom, Var) else default
