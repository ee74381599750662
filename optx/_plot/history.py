"""The metrics of one log on one pair of axes."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from optx._plot import canvas
from optx._plot.canvas import MOST_LINES, Colour, axes, curve, literal, odd_one, shades
from optx._plot.heat_map import heat_map, inches_for, label_rows
from optx._plot.keys import (
    distinct_parts,
    is_counter,
    is_recorded,
    matching,
    metric,
    short,
    unknown,
)
from optx._plot.logs import Log, Series
from optx._plot.scales import view_of

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_FEW = 5  # lines that are easy to tell apart, and whose legend fits among them
_STYLES = ("-", "--", ":", "-.")
_HUES = ("Blues_r", "Oranges_r", "Greens_r", "Purples_r", "Greys_r")


def draw_history(log: Log, names: Sequence[str] | None, ax: "Axes | None") -> "Axes":
    for name in names or ():
        if not matching(log.series, name):
            raise unknown("plot.history", name, log.series)
    keys = _default(log) if names is None else [k for n in names for k in matching(log.series, n)]
    series = {key: log.series[key] for key in keys}

    rows = sum(one.layers for one in series.values())
    has_layers = any(one.is_stacked for one in series.values())
    is_crowded = rows > MOST_LINES or (has_layers and len(series) > 1)
    is_map = is_crowded and all(key.endswith("_norm") for key in series)
    runs = max((one.runs for one in series.values()), default=1)
    if runs > 1 and (is_map or has_layers):
        raise ValueError(
            f"plot.history: {runs} runs of {rows} leaves or layers do not fit on one plot. Use "
            "plot.panels for their median, or pick a run: jax.tree.map(lambda x: x[0], log)."
        )
    if not is_map:
        return _lines(series, log.skipped, ax)
    ax = axes(ax, (8, inches_for(series)))
    label_rows(ax, heat_map(ax, series, log.skipped))
    return ax


def _default(log: Log) -> list[str]:
    """Everything but the counters, and less of it until it can be read."""
    keys = [key for key in log.series if not is_counter(key)]
    has_layers = any(log.series[key].is_stacked and is_recorded(key) for key in keys)
    gradients = matching(keys, "grad_norm")
    if len(keys) > _FEW and gradients:
        keys = [key for key in keys if key in gradients or not is_recorded(key)]
    return gradients if gradients and (has_layers or len(keys) > MOST_LINES) else keys


def _lines(series: dict[str, Series], skipped: np.ndarray, ax: "Axes | None") -> "Axes":
    is_alone = len(series) == 1
    count = sum(max(one.layers, one.runs if is_alone else 1) for one in series.values())
    ax = axes(ax, (8.5, 4.8) if count > _FEW - 1 else None)
    legend: list[tuple[Artist, str]] = []
    stacks = [key for key, one in series.items() if one.is_stacked]
    plain = [key for key in series if key not in stacks]
    labels = {key: short(key) for key in series}
    if len(series) > 1 and all(map(is_recorded, series)):
        labels = dict(zip(series, distinct_parts(list(labels.values()))))
    for i, (key, one) in enumerate(series.items()):
        if one.is_stacked:
            hue = "viridis" if is_alone else _HUES[stacks.index(key) % len(_HUES)]
            names = [f"layer {n}" if is_alone else f"{labels[key]}[{n}]" for n in range(one.layers)]
            legend += _family(ax, one.steps, one.values[0].T, names, shades(one.layers, hue))
        elif is_alone and one.runs > 1:
            colours = shades(one.runs) if one.runs > MOST_LINES else [None] * one.runs
            names = [f"run {n}" for n in range(one.runs)]
            legend += _family(ax, one.steps, one.values[..., 0], names, colours)
        else:
            style, colour = _STYLES[i // MOST_LINES % len(_STYLES)], None
            if stacks:  # the layers have the colours
                style, colour = _STYLES[plain.index(key) % len(_STYLES)], "k"
            line = curve(ax, one.steps, one.values[0, :, 0], key, colour, style)
            for run in one.values[1:, :, 0]:
                curve(ax, one.steps, run, f"_{key}", None, style).set_color(line.get_color())
            legend.append((line, labels[key]))
    if len(skipped):
        across = ax.get_xaxis_transform()
        marks = ax.vlines(
            skipped, 0, 1, "tab:red", transform=across, alpha=0.4, label="skipped step"
        )
        legend.append((marks, "skipped step"))

    view = view_of((key, one.values) for key, one in series.items())
    is_log = (len(series) > 1 or bool(stacks)) and (view.values >= 0).all() and view.values.any()
    if is_log:
        ax.set_yscale("log", nonpositive="mask")
    if (view.is_cut or (is_log and view.has_tails)) and (limits := view.limits(bool(is_log))):
        ax.set_ylim(limits)
    metrics = set(map(metric, series))
    ax.set(xlabel="step", ylabel=literal(metrics.pop()) if len(metrics) == 1 else "value")
    if is_alone and stacks:
        ax.set_ylabel(literal(short(*stacks)))  # the legend names only the layers
    _legend(ax, legend)
    return ax


def _family(
    ax: "Axes",
    steps: np.ndarray,
    rows: np.ndarray,
    names: list[str],
    colours: Sequence[Colour | None],
) -> list[tuple["Artist", str]]:
    """A line for each row. Of many in graded colours, the legend needs only some."""
    lines = [curve(ax, steps, *own) for own in zip(rows, names, colours)]
    spread = np.linspace(0, len(rows) - 1, len(rows) if len(rows) <= MOST_LINES else _FEW)
    named = set(spread.round().astype(int))
    if len(rows) > _FEW and (odd := odd_one(rows)) is not None:
        lines[odd].set_linewidth(2.5)
        named.add(odd)
    return [(lines[i], names[i]) for i in sorted(named)]


def _legend(ax: "Axes", entries: list[tuple["Artist", str]]) -> None:
    if not entries:
        return
    if len(entries) < _FEW:
        own = dict(entries)  # with what the caller drew before
        canvas.legend(ax, [(x, own.get(x, label)) for x, label in canvas.labelled(ax)])
        return
    legend = canvas.legend(
        ax,
        entries,
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        borderaxespad=0,
        frameon=False,
        fontsize="small",
        ncols=math.ceil(len(entries) / 24),
    )
    if ax.figure.figure.get_layout_engine() is None:  # then nothing else makes room for it
        left, bottom, width, height = ax.get_position().bounds
        share = min(legend.get_window_extent().width / ax.bbox.width, 0.6)
        ax.set_position((left, bottom, width * (1 - share), height))
        ax.set_in_layout(True)
