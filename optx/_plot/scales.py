"""Limits and scales that show the runs that trained, whatever the others did."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from optx._plot.keys import is_counter, metric

_ABSURD = 1e20  # no metric of a run that still trains is this large
_DECADES = 30  # the ratio of the largest to the smallest from which an axis is logarithmic
_SCHEDULED = ("learning_rate", "update_norm")  # which a schedule takes to zero at either end


class View(NamedTuple):
    values: np.ndarray  # those that the axis should hold
    is_cut: bool  # whether finite values were left out
    floor: float = 0  # a logarithmic axis leaves out the tails of schedules below this
    idle: int = 0  # how many of the values are norms of zero, as of a frozen layer

    @property
    def spans_decades(self) -> bool:
        """Neither a frozen layer nor a stray zero, as in a warm-up, calls for a linear axis."""
        positive = self.values[self.values > 0]
        if len(positive) <= 0.9 * (len(self.values) - self.idle) or (self.values < 0).any():
            return False
        return bool(positive.max() > _DECADES * positive.min())

    @property
    def has_tails(self) -> bool:
        return bool(((self.values > 0) & (self.values < self.floor)).any())

    def limits(self, is_log: bool) -> tuple[float, float] | None:
        values = np.log(self.values[self.values > 0].clip(self.floor)) if is_log else self.values
        if not len(values):
            return None
        margin = 0.05 * (np.ptp(values) or abs(values[0]) or 1)
        ends = np.array([values.min() - margin, values.max() + margin])
        low, high = np.exp(ends) if is_log else ends
        return low, high


def view_of(metrics: Iterable[tuple[str, np.ndarray]]) -> View:
    """What to show of some metrics, each with values of shape (runs, entries, layers)."""
    calm, wild, total = [np.empty(0)], [], 0
    floors, idle = [], 0
    for key, values in metrics:
        for curve in values.swapaxes(1, 2).reshape(-1, values.shape[1]):
            curve = curve[np.isfinite(curve)]
            total += len(curve)
            if key.endswith("_norm"):
                idle += int((curve == 0).sum())
            ceiling = _ceiling(key, curve)
            if ceiling is None:
                calm.append(curve)
            else:
                curve = curve[abs(curve) <= ceiling]
                wild.append(curve)
            if len(positive := curve[curve > 0]):
                floors.append(_floor(key, positive))
    # A run may be far gone by its first entry, which only the others can tell.
    top = 100 * abs(np.concatenate(calm)).max(initial=0) or _ABSURD
    shown = np.concatenate(calm + [curve[abs(curve) <= top] for curve in wild])
    return View(shown, len(shown) < total, min(floors, default=0), idle)


def _floor(key: str, positive: np.ndarray) -> float:
    """The least value worth seeing. A cosine plunges below it; an exponential decay does not."""
    if metric(key) not in _SCHEDULED:
        return float(positive.min())
    return float(max(positive.min(), np.quantile(positive, 0.1) / 3))


def _ceiling(key: str, curve: np.ndarray) -> float | None:
    """The size up to which a diverged curve is worth seeing. `None` if it did not diverge."""
    sizes = abs(curve[curve != 0])
    if not len(sizes) or is_counter(key) or metric(key) in ("learning_rate", "loss_scale"):
        return None
    start, middle, peak = sizes[0], np.median(sizes), sizes.max()
    if start > _ABSURD:
        return _ceiling(key, curve[abs(curve) <= _ABSURD]) or _ABSURD
    if "loss" in metric(key).lower() and (curve > 0).all():
        # A loss should fall. One that settles higher, as a penalty may, has not diverged.
        return 3 * start if peak > (20 if middle < 3 * start else 1e3) * start else None
    # Other metrics may well grow by decades, as an update does in a warm-up.
    usual = np.clip(middle, start, 1e3 * start)
    return 100 * usual if peak > 1e6 * usual else None
