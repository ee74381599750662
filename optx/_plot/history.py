"""`plot.history`: the metrics of one log on one pair of axes, as lines or as a heat map."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from optx._plot.drawing import (
    MOST_LINES,
    Colour,
    axes,
    curve,
    distinct_parts,
    heat_map,
    heat_map_height,
    label_rows,
    labelled,
    legend,
    literal,
    outlier,
    shades,
    short,
    view_of,
)
from optx._plot.logs import Log, Series, is_counter, is_recorded, matching, metric, unknown_metric

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_FEW = 5  # about this many lines are easy to tell apart, and leave room for a legend among them
_STYLES = ("-", "--", ":", "-.")
_HUES = ("Blues_r", "Oranges_r", "Greens_r", "Purples_r", "Greys_r")


def draw_history(log: Log, names: Sequence[str] | None, ax: "Axes | None") -> "Axes":
    """Draws the metrics that `names` pick. Norms that are too many for lines become a heat map."""
    for name in names or ():
        if not matching(log.series, name):
            raise unknown_metric("plot.history", name, log.series)
    keys = (
        _default_keys(log) if names is None else [k for n in names for k in matching(log.series, n)]
    )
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
        return _draw_lines(series, log.skipped, ax)
    ax = axes(ax, (8, heat_map_height(series)))
    label_rows(ax, heat_map(ax, series, log.skipped))
    return ax


def _default_keys(log: Log) -> list[str]:
    """Everything but the counters. If that is too much to read, it prefers the gradient norms."""
    keys = [key for key in log.series if not is_counter(key)]
    has_layers = any(log.series[key].is_stacked and is_recorded(key) for key in keys)
    gradients = matching(keys, "grad_norm")
    if len(keys) > _FEW and gradients:
        keys = [key for key in keys if key in gradients or not is_recorded(key)]
    return gradients if gradients and (has_layers or len(keys) > MOST_LINES) else keys


def _draw_lines(series: dict[str, Series], skipped: np.ndarray, ax: "Axes | None") -> "Axes":
    """Draws a line for each metric, run and layer.

    Colour tells the layers apart if there are any, or else the runs of a lone metric, or else the
    metrics.
    """
    is_alone = len(series) == 1
    count = sum(max(one.layers, one.runs if is_alone else 1) for one in series.values())
    ax = axes(ax, (8.5, 4.8) if count >= _FEW else None)
    entries: list[tuple[Artist, str]] = []
    stacks = [key for key, one in series.items() if one.is_stacked]
    plain = [key for key in series if key not in stacks]
    labels = {key: short(key) for key in series}
    if len(series) > 1 and all(map(is_recorded, series)):
        labels = dict(zip(series, distinct_parts(list(labels.values()))))
    for i, (key, one) in enumerate(series.items()):
        if one.is_stacked:
            hue = "viridis" if is_alone else _HUES[stacks.index(key) % len(_HUES)]
            names = [f"layer {n}" if is_alone else f"{labels[key]}[{n}]" for n in range(one.layers)]
            entries += _draw_family(ax, one.steps, one.values[0].T, names, shades(one.layers, hue))
        elif is_alone and one.runs > 1:
            colours = shades(one.runs) if one.runs > MOST_LINES else [None] * one.runs
            names = [f"run {n}" for n in range(one.runs)]
            entries += _draw_family(ax, one.steps, one.values[..., 0], names, colours)
        else:
            style, colour = _STYLES[i // MOST_LINES % len(_STYLES)], None
            if stacks:  # colour tells the layers apart, so the other metrics are black
                style, colour = _STYLES[plain.index(key) % len(_STYLES)], "k"
            line = curve(ax, one.steps, one.values[0, :, 0], key, colour, style)
            for run in one.values[1:, :, 0]:
                curve(ax, one.steps, run, f"_{key}", None, style).set_color(line.get_color())
            entries.append((line, labels[key]))
    if len(skipped):
        across = ax.get_xaxis_transform()
        marks = ax.vlines(
            skipped, 0, 1, "tab:red", transform=across, alpha=0.4, label="skipped step"
        )
        entries.append((marks, "skipped step"))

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
    _add_legend(ax, entries)
    return ax


def _draw_family(
    ax: "Axes",
    steps: np.ndarray,
    rows: np.ndarray,
    names: list[str],
    colours: Sequence[Colour | None],
) -> list[tuple["Artist", str]]:
    """Draws a line for each row, and returns their entries for the legend.

    Many lines have graded colours, so the legend names only a few of them, and any outlier.
    """
    lines = [curve(ax, steps, *own) for own in zip(rows, names, colours)]
    spread = np.linspace(0, len(rows) - 1, len(rows) if len(rows) <= MOST_LINES else _FEW)
    named = set(spread.round().astype(int))
    if len(rows) > _FEW and (odd := outlier(rows)) is not None:
        lines[odd].set_linewidth(2.5)
        named.add(odd)
    return [(lines[i], names[i]) for i in sorted(named)]


def _add_legend(ax: "Axes", entries: list[tuple["Artist", str]]) -> None:
    """Puts a short legend inside the axes, and a long one to their right."""
    if not entries:
        return
    if len(entries) < _FEW:
        own = dict(entries)  # `labelled` also lists what the caller drew on these axes before
        legend(ax, [(x, own.get(x, label)) for x, label in labelled(ax)])
        return
    box = legend(
        ax,
        entries,
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        borderaxespad=0,
        frameon=False,
        fontsize="small",
        ncols=math.ceil(len(entries) / 24),
    )
    if ax.figure.figure.get_layout_engine() is None:  # no layout makes room, so narrow the axes
        left, bottom, width, height = ax.get_position().bounds
        share = min(box.get_window_extent().width / ax.bbox.width, 0.6)
        ax.set_position((left, bottom, width * (1 - share), height))
        ax.set_in_layout(True)
