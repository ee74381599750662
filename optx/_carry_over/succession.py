"""Keeps the learning rate's schedule going when one rule takes the place of another.

Muon can use none of AdamW's moments, so nothing matches the two. But the run is still at the same
step, and must not warm up again. The new rule gets the old one's `steps`, which only schedules
read. Its `age` stays 0, so the bias correction of its fresh moments is right.
"""

from collections.abc import Iterator

from optx._carry_over.parts import PIN, STEPS, Matches, Part, common_source, used_paths
from optx._carry_over.problems import may_be_one_link
from optx._trees.leaves import Path, show


def continue_schedules(old: list[Part], new: list[Part], matches: Matches) -> Iterator[str]:
    """Adds each successor's count to `matches`, and yields a problem where it is not clear."""
    used = used_paths(matches)
    for part in new:
        key = _rate_clock(part)
        # A count above 0 is the user's own choice, made with `set_step`.
        if key is None or part.path_of(key) in matches or part.number(key):
            continue
        counts = [
            earlier.arrays[clock]
            for earlier in old
            if (clock := _rate_clock(earlier)) and _succeeds(part, earlier, clock, used)
        ]
        if count := common_source(counts):
            if part.accepts(key, count):
                matches[part.path_of(key)] = count
        elif counts:
            yield (
                f"{show(part.place.path)} replaces links that are at different steps, so its "
                "schedules would start again. Choose the step: pass "
                "optx.set_step(tx.init(params), step) as the new state."
            )


def _rate_clock(part: Part) -> Path | None:
    """The key of the count at which `part` reads the learning rate, if it is a link that does."""
    if part.kind == "schedule":
        return ("count",)
    has_rate = PIN in part.arrays or part.name == "scale_by_schedule"
    return STEPS if part.is_optx_record and has_rate and STEPS in part.arrays else None


def _succeeds(part: Part, earlier: Part, clock: Path, used: set[Path]) -> bool:
    """Whether `part` does the work of `earlier`, which is gone or has handed it some leaves."""
    if earlier.path_of(clock) not in used:
        # A link with no moments that may only have been renamed has been reported already.
        return bool(earlier.slots()) or not may_be_one_link(earlier, part)
    left = {leaf for leaf, keys in earlier.memory().items() if earlier.is_outside(used, keys)}
    # A rule with no moments does not show its leaves, so it may have any of them.
    return PIN in part.arrays and bool(left & part.slots().keys() if part.slots() else left)
