"""At which step each entry of a log was made.

Every array here has a number for each entry, and NaN where the entry lacks it.
"""

from collections.abc import Mapping

import numpy as np

from optx._plot.keys import is_count, metric


def steps_of(columns: Mapping[str, np.ndarray], present: np.ndarray) -> np.ndarray:
    """The user's own `step`, or else the calls that the counts tell of, or else 1, 2, 3...

    Args:
        columns: The counters of one run.
        present: For each metric of the log and each entry, whether it is there.
    """
    entries = present.shape[1]
    steps = columns.get("step", np.full(entries, np.nan))
    counts = [column for key, column in columns.items() if is_count(key)]
    if counts and np.isfinite(steps).sum() < min(2, entries):
        totals = [column for key, column in columns.items() if metric(key) == "total_skipped"]
        known = np.isfinite(counts).any(axis=0)
        skips = np.nansum([np.zeros(entries), *totals], axis=0)
        steps = np.full(entries, np.nan)
        steps[known] = _calls(np.array(counts)[:, known], skips[known])
    return _filled(steps, present)


def _calls(counts: np.ndarray, skips: np.ndarray) -> np.ndarray:
    """How often the optimizer had been called, which no one count need say."""
    count = np.fmax.reduce(counts)
    if len(count) < 2:
        return count + skips
    # A count outside a guard includes the skipped steps already. One inside does not.
    if any(np.array_equal(other + skips, count) for other in counts):
        skips = np.zeros_like(skips)
    gaps = np.diff(count + skips)
    if gaps.min() == 0 and np.diff(count).max() <= 1:
        return _while_waiting(count, skips)
    if _unevenness(count + skips) > _unevenness(count):
        gaps, skips = np.diff(count), np.zeros_like(skips)
    # A new state in the same log goes on from where the old one ended.
    gaps[gaps < 0] = np.median(gaps[gaps > 0]) if (gaps > 0).any() else 1
    return count[0] + skips[0] + np.concatenate([[0], np.cumsum(gaps)])


def _while_waiting(count: np.ndarray, skips: np.ndarray) -> np.ndarray:
    """The calls, where the count moves only once in a window of them, as inside `accumulate`."""
    with_skips = np.diff(np.flatnonzero(np.diff(count + skips)))
    if np.ptp(skips) and len(set(with_skips)) == 1:  # the guard skips whole windows
        count, skips = count + skips, np.zeros_like(skips)
    position = np.arange(len(count))
    moves = np.flatnonzero(np.diff(count) > 0) + 1
    waits = np.diff(moves)
    window = np.median(waits) if len(waits) else 1
    if not skips.any() and (waits != window).sum() > len(waits) / 4:
        return np.linspace(count[0], count[-1], len(count))  # only some calls were logged
    if count[0] == 0 or (count[0] == 1 and window == 1):
        return position + 1.0
    first = moves[0] if window > 1 else 0
    return window * count[first] + skips[first] + position - first


def _unevenness(steps: np.ndarray) -> int:
    gaps = np.diff(steps)
    return len(gaps) - np.unique(gaps, return_counts=True)[1].max()


def _filled(steps: np.ndarray, present: np.ndarray) -> np.ndarray:
    """`steps`, with a step for the entries that name none."""
    known = np.isfinite(steps)
    if not known.any():
        return np.arange(1.0, len(steps) + 1)
    # An entry with only metrics of its own, such as a validation loss, reports on the last step.
    is_step = present[present[:, known].any(axis=1)].any(axis=0)
    position = np.maximum(np.cumsum(is_step), 1)
    at, values = position[known], steps[known]
    pace = (values[-1] - values[0]) / (at[-1] - at[0]) if at[-1] > at[0] else 1
    return np.interp(position, at, values) + pace * (position - position.clip(at[0], at[-1]))
