"""Adds the hooks for matrices to a rule. One that defines none runs none of this."""

import dataclasses
import functools
from collections.abc import Iterator

from jax import Array

from optx._arrays.slots import Stored
from optx._core.flow import Extension, Flow
from optx._core.rule.hyper import Hyper
from optx._core.rule.kernels import Leaf
from optx._core.rule.rule import LeafRule
from optx._core.rule.state import RuleState
from optx._matrix.hooks import MatrixHooks
from optx._matrix.kernels import select_for_apply


@dataclasses.dataclass(frozen=True)
class ByLayer(Extension):
    """Says that the step will be cut along the first axis of some leaves, if of any."""

    leaves: frozenset[int] = frozenset()


class MatrixRule(MatrixHooks, LeafRule):
    """A rule that may hand matrices over before `apply`, or refresh its slots after it."""

    def _mistakes(self) -> Iterator[str]:
        yield from super()._mistakes()
        for hook in filter(self._defines, ("refresh_slots", "matrices_for_refresh")):
            if self.refresh_slots_every is None:
                yield (
                    f"{hook} never runs. Set refresh_slots_every to the name of the argument that "
                    "says every how many steps it should."
                )
        hands_over = any(map(self._defines, ("matrices_for_apply", "matrices_for_refresh")))
        if self._defines("map_matrix") and not hands_over:
            yield "map_matrix never runs. Hand it matrices from matrices_for_apply."

    def _mixes_elements(self, flow: Flow, state: RuleState) -> bool:
        return self._defines("map_matrix") or super()._mixes_elements(flow, state)

    @property
    def _period(self) -> int:
        return 1 if self.refresh_slots_every is None else getattr(self, self.refresh_slots_every)

    def _apply(
        self, flow: Flow, leaves: dict[int, Leaf], shared: Hyper, state: RuleState
    ) -> dict[int, tuple[Array, Stored]]:
        apply = functools.partial(super()._apply, flow, shared=shared, state=state)
        if not self._defines("matrices_for_apply") and self.refresh_slots_every is None:
            return apply(leaves)
        from optx._matrix.stages import applied, refreshed

        if self._defines("matrices_for_apply"):
            select = functools.partial(self._call, select_for_apply, flow)
            results = applied(type(self), select, apply, flow, leaves, shared)
        else:
            results = apply(leaves)
        if self.refresh_slots_every is None:
            return results
        rows = {i: row for i, (_, row) in results.items()}
        rows = refreshed(type(self), state.age % self._period == 0, flow, leaves, rows, shared)
        return {i: (update, rows[i]) for i, (update, _) in results.items()}
