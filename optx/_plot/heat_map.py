"""Norms as a heat map, with a row for each leaf and layer."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from optx._plot.canvas import literal, over_runs
from optx._plot.keys import distinct_parts, in_counting_order, metric, short
from optx._plot.logs import Series
from optx._plot.scales import view_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_COLUMNS = 250  # so that none is thinner than a pixel
_ROW_INCHES, _LABEL_INCHES = 0.11, 0.1


def inches_for(series: Mapping[str, Series]) -> float:
    return min(2.5 + _ROW_INCHES * sum(one.layers for one in series.values()), 24)


def heat_map(
    ax: "Axes", series: Mapping[str, Series], skipped: np.ndarray, run: str = ""
) -> list[str]:
    """Draws the median of the runs, and returns the names of the rows for `label_rows`."""
    keys = sorted(series, key=lambda key: (metric(key), in_counting_order(key)))
    steps = np.unique(np.concatenate([one.steps for one in series.values()]))
    blocks, labels = [], []
    for key, label in zip(keys, distinct_parts(list(map(short, keys)))):
        one = series[key]
        block = np.zeros((len(steps), one.layers))
        values = over_runs(np.nanmedian, one.values) if one.runs > 1 else one.values[0]
        with np.errstate(invalid="ignore"):
            np.maximum.at(block, np.searchsorted(steps, one.steps), values)
        blocks.append(block.T)
        labels += [f"{label}[{i}]" for i in range(one.layers)] if one.is_stacked else [label]

    gaps = np.diff(steps) if len(steps) > 1 else np.ones(1)
    left, right = steps[0] - gaps[0] / 2, steps[-1] + gaps[-1] / 2
    columns = min(len(steps), _MOST_COLUMNS) if np.allclose(gaps, gaps[0]) else _MOST_COLUMNS
    starts = np.searchsorted(steps, np.linspace(left, right, columns, endpoint=False))
    # A mean would hide a spike.
    cells = np.maximum.reduceat(np.concatenate(blocks), starts.clip(max=len(steps) - 1), axis=1)
    cells = np.ma.masked_where(~(np.isfinite(cells) & (cells > 0)), cells)
    # A few extreme cells, or a run that diverged, must not leave all others the same colour.
    usual = view_of([("norm", cells.filled(np.nan).T[None])]).values
    low, high = np.quantile(usual, [0.01, 0.999]) if len(usual) else (0.1, 1)

    extent = (left, right, len(labels) - 0.5, -0.5)
    image = ax.imshow(
        cells, norm="log", vmin=low, vmax=high, extent=extent, aspect="auto", interpolation="none"
    )
    metrics = ", ".join(dict.fromkeys(map(metric, keys)))
    title = f"{run}: {metrics}" if run else metrics
    ax.figure.colorbar(image, ax=ax, location="top", label=literal(title), extend="both", pad=0.01)
    if any(one.is_stacked for one in series.values()):
        for end in np.cumsum([len(block) for block in blocks[:-1]]):
            ax.hlines(end - 0.5, left, right, "white", linewidth=1)
    if len(skipped):
        top = ax.get_xaxis_transform()
        ax.plot(skipped, np.ones(len(skipped)), "v", color="tab:red", transform=top, clip_on=False)
    note = " (grey is zero or not finite)" if np.ma.is_masked(cells) else ""
    ax.set(xlabel=f"step{note}", facecolor="0.8")
    ax.locator_params(axis="x", integer=True)
    return labels


def label_rows(ax: "Axes", labels: list[str]) -> None:
    """As many labels as fit. Call it last, when the figure's layout is known."""
    ax.figure.figure.draw_without_rendering()
    room = ax.bbox.height / ax.figure.dpi / len(labels)
    stride = math.ceil(_LABEL_INCHES / room)
    size = 8 if room > 1.6 * _LABEL_INCHES else 6
    ax.set_yticks(range(0, len(labels), stride), [*map(literal, labels[::stride])], size=size)
