"""`plot.panels`: a grid that compares runs, with a panel for each metric.

Here a *run* is one named log, and keeps its colour in every panel. The runs of a `vmap` inside one
log are called *seeds*, and are drawn as a median in a band.
"""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from optx._plot.drawing import (
    MOST_LINES,
    Colour,
    View,
    curve,
    heat_map,
    heat_map_height,
    is_sparse,
    label_rows,
    legend,
    literal,
    new_figure,
    outlier,
    over_runs,
    shades,
    short,
    view_of,
)
from optx._plot.logs import Log, Series, is_counter, is_recorded, matching, metric, unknown_metric

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WIDTH, _HEIGHT = 4.2, 3.1  # of a panel, in inches
_MOST_NORMS = 6  # if one name picks more norms than this, they share a heat map
_MOST_PANELS = 36
_COMMON = ("learning_rate", "grad_norm")  # these share a panel, whichever link reports them


class _Curves(NamedTuple):
    """A panel for one metric, with a curve for each run, or for each layer of one run."""

    title: str
    keys: dict[str, str]  # the metric's key in each run's log


class _HeatMap(NamedTuple):
    """A panel for many norms of one run."""

    run: str
    series: dict[str, Series]


def draw_panels(logs: Mapping[str, Log], names: Sequence[str], x: str | None) -> "Figure":
    """Draws the metrics that `names` pick against `x`, which by default is the step."""
    across = {run: _x_series(run, log, x) for run, log in logs.items()}
    panels = _named_panels(logs, names, x) if names else _default_panels(logs, x)
    if len(panels) > _MOST_PANELS:
        raise ValueError(
            f"plot.panels: that would be {len(panels)} panels. Name at most {_MOST_PANELS} metrics."
        )
    figure, axes = _layout(panels)
    cycle: list[Colour] = [f"C{i}" for i in range(len(logs))]
    colours = dict(zip(logs, cycle if len(logs) <= MOST_LINES else shades(len(logs))))

    rows, in_legend, has_end = [], set(), False
    for ax, panel in zip(axes, panels):
        if isinstance(panel, _HeatMap):
            rows.append((ax, heat_map(ax, panel.series, logs[panel.run].skipped, panel.run)))
            continue
        series = {
            run: _against(logs[run].series[key], across[run]) for run, key in panel.keys.items()
        }
        # A metric with layers has a panel for each run. Give them all the same vertical axis.
        is_stacked = any(one.is_stacked for one in series.values())
        peers = [
            (key, log.series[key].values)
            for key in panel.keys.values()
            for log in logs.values()
            if is_stacked and key in log.series
        ]
        view = view_of(peers or [(panel.keys[run], one.values) for run, one in series.items()])
        _set_up_axes(ax, panel, view, x)
        for run, one in series.items():
            if one.is_stacked:
                _draw_layers(ax, one)
            else:
                _draw_median(ax, one.steps, one.values[..., 0], run or panel.title, colours[run])
                has_end |= _mark_ends(ax, one.steps, one.values[..., 0], colours[run])
                in_legend.add(run)
    curves = [ax for ax, panel in zip(axes, panels) if isinstance(panel, _Curves)]
    _share_x(curves, x)
    seeds = {run: max(one.runs for one in log.series.values()) for run, log in logs.items()}
    _add_legend(figure, {run: colours[run] for run in logs if run in in_legend}, seeds, has_end)
    for ax, labels in rows:
        label_rows(ax, labels)
    return figure


def run_labels(names: Sequence[object]) -> list[str]:
    """The names of runs as text. Rates are rounded, if that leaves them distinct."""
    rounded = [
        f"{name:.3g}" if isinstance(name, float | np.floating) else str(name) for name in names
    ]
    return rounded if len(set(rounded)) == len(names) else list(map(repr, names))


def _layout(panels: list[_Curves | _HeatMap]) -> tuple["Figure", list["Axes"]]:
    """Makes the figure and each panel's axes. Heat maps can be tall, so they get their own rows."""
    columns = 2 if len(panels) == 4 else 3
    rows: list[list[_Curves | _HeatMap]] = []
    for panel in panels:
        if not rows or len(rows[-1]) == columns or type(rows[-1][0]) is not type(panel):
            rows.append([])
        rows[-1].append(panel)
    columns = max(map(len, rows))
    heights = [
        max(
            heat_map_height(panel.series) - 1 if isinstance(panel, _HeatMap) else _HEIGHT
            for panel in row
        )
        for row in rows
    ]
    figure = new_figure((max(columns * _WIDTH, 6), max(sum(heights) + 0.4, 4)))
    grid = figure.add_gridspec(len(rows), columns, height_ratios=heights)
    # All are made before any colour bar, so that `figure.axes` begins with the panels.
    return figure, [
        figure.add_subplot(
            grid[i, :] if len(row) == 1 and isinstance(panel, _HeatMap) else grid[i, j]
        )
        for i, row in enumerate(rows)
        for j, panel in enumerate(row)
    ]


# Choosing the panels


def _pick(log: Log, name: str) -> list[str]:
    """The keys that `name` picks. Here an exact key wins over those that only end with it."""
    return [name] if name in log.series else matching(log.series, name)


def _x_series(run: str, log: Log, x: str | None) -> Series | None:
    """The metric for the horizontal axis in one run, or `None` for the step."""
    if x is None or x == "step":
        return None
    caller = f"plot.panels: x, in {run!r}" if run else "plot.panels: x"
    if not (keys := _pick(log, x)):
        raise unknown_metric(caller, x, log.series)
    first = log.series[keys[0]]
    if not all(np.array_equal(log.series[key].values, first.values, True) for key in keys):
        raise ValueError(f"{caller}: {x!r} could be any of {keys}. Give one of these.")
    if first.is_stacked:
        raise ValueError(f"{caller}: {x!r} has a value for each layer. Give a scalar metric.")
    return first


def _against(one: Series, x: Series | None) -> Series:
    """`one` with `x` in place of its steps, at the entries that have both."""
    if x is None:
        return one
    entries, own, other = np.intersect1d(one.entries, x.entries, return_indices=True)
    if not len(entries):  # they were logged in separate entries, so pair them by step
        _, own, other = np.intersect1d(one.steps, x.steps, return_indices=True)
    if not len(own):
        raise ValueError("plot.panels: no entry of the log has both x and the metric to draw.")
    at = over_runs(np.nanmedian, x.values)[other, 0]
    return Series(one.entries[own], at, one.values[:, own], one.is_stacked)


def _named_panels(
    logs: Mapping[str, Log], names: Sequence[str], x: str | None
) -> list[_Curves | _HeatMap]:
    panels = []
    for name in names:
        picked = {run: keys for run, log in logs.items() if (keys := _pick(log, name))}
        if not picked:
            raise unknown_metric(
                "plot.panels", name, (key for log in logs.values() for key in log.series)
            )
        panels += _panels_of(logs, name, picked, x)
    return panels


def _default_panels(logs: Mapping[str, Log], x: str | None) -> list[_Curves | _HeatMap]:
    """Panels for the user's metrics, then the links', then the gradient norms of `record_norms`."""
    groups: dict[str, dict[str, list[str]]] = {}
    norms: dict[str, list[str]] = {}
    for run, log in logs.items():
        used = _pick(log, x) if x else []
        keys = [key for key in log.series if not is_counter(key) and key not in used]
        recorded = [key for key in keys if is_recorded(key)]
        for key in sorted(keys, key=lambda key: "/" in key):
            if not is_recorded(key):
                name = metric(key) if metric(key) in _COMMON else key
                groups.setdefault(name, {}).setdefault(run, []).append(key)
        if recorded:
            norms[run] = matching(recorded, "grad_norm") or recorded
    panels = [p for name, picked in groups.items() for p in _panels_of(logs, name, picked, x)]
    if norms and (x is None or not panels):
        panels += _panels_of(logs, "*", norms, x)
    if not panels:
        raise ValueError('plot.panels: the log has only counters. Add a metric such as "loss".')
    return panels


def _panels_of(
    logs: Mapping[str, Log], name: str, picked: dict[str, list[str]], x: str | None
) -> list[_Curves | _HeatMap]:
    """The panels for the keys that one name picked in each run."""
    keys = list(dict.fromkeys(key for own in picked.values() for key in own))
    most = max(map(len, picked.values()))
    if most > _MOST_NORMS and x in (None, "step") and all(key.endswith("_norm") for key in keys):
        return [_HeatMap(run, {k: logs[run].series[k] for k in own}) for run, own in picked.items()]
    if most == 1:  # one panel, even if the keys differ, as "adamw/" and "sgd/learning_rate" do
        is_plain = len(keys) > 1 or not (is_recorded(keys[0]) or set(name) & set("*?["))
        groups = {name if is_plain else short(keys[0]): {run: k[0] for run, k in picked.items()}}
    else:
        groups = {short(k): {run: k for run, own in picked.items() if k in own} for k in keys}

    panels: list[_Curves | _HeatMap] = []
    for title, group in groups.items():
        # Colour tells either runs or layers apart, so each run's layers get their own panel.
        stacked = {run: key for run, key in group.items() if logs[run].series[key].is_stacked}
        if plain := {run: key for run, key in group.items() if run not in stacked}:
            panels.append(_Curves(title, plain))
        panels += [
            _Curves(f"{run}: {title}" if run else title, {run: key}) for run, key in stacked.items()
        ]
    return panels


# Drawing them


def _set_up_axes(ax: "Axes", panel: _Curves, view: View, x: str | None) -> None:
    """Sets a panel's vertical scale, limits and titles. What is drawn later needs the limits."""
    # A schedule's shape is easiest to recognise on a linear axis, unless it would mostly lie flat.
    is_schedule = all(metric(key) == "learning_rate" for key in panel.keys.values())
    is_log = view.spans_decades and not (
        is_schedule and np.median(view.values) > view.values.max() / 20
    )
    if is_log:
        ax.set_yscale("log", nonpositive="mask")
    ax.set_ylim(view.limits(is_log) or (0, 1))
    ax.set_title(literal(textwrap.fill(panel.title, 40)), size="medium")
    ax.set_xlabel(literal(x or "step"))
    ax.grid(alpha=0.25)


def _share_x(axes: list["Axes"], x: str | None) -> None:
    """Gives all panels one horizontal range, which also covers where a metric is not finite."""
    if not axes:
        return
    at = np.concatenate([np.asarray(line.get_xdata()) for ax in axes for line in ax.lines])
    view = View(at[np.isfinite(at)], is_cut=False)
    is_log = x not in (None, "step") and view.spans_decades
    for ax in axes:
        if is_log:
            ax.set_xscale("log", nonpositive="mask")
        ax.set_xlim(view.limits(is_log) or (0, 1))


def _draw_median(ax: "Axes", x: np.ndarray, seeds: np.ndarray, label: str, colour: Colour) -> None:
    """Draws the median of the seeds, in a band from the least to the greatest."""
    middle = over_runs(np.nanmedian, seeds)
    curve(ax, x, middle, label, colour)
    if len(seeds) > 1:
        kept = ~np.isnan(middle) if is_sparse(middle) else slice(None)
        # A seed that diverged would put the band's corners far outside the axes. Clip them, so that
        # the renderer's coordinates cannot overflow.
        reach = 1e3 * max(map(abs, ax.get_ylim()))
        low, high = (over_runs(f, seeds).clip(-reach, reach)[kept] for f in (np.nanmin, np.nanmax))
        ax.fill_between(x[kept], low, high, color=colour, alpha=0.2, linewidth=0)


def _mark_ends(ax: "Axes", x: np.ndarray, seeds: np.ndarray, colour: Colour) -> bool:
    """Marks where each diverged seed was last finite, and returns whether there was one.

    The median goes on without such a seed, so nothing else would show that it is gone.
    """
    ends = [
        (x[finite[-1]], np.clip(seed[finite[-1]], *ax.get_ylim()))
        for seed in seeds
        if len(finite := np.flatnonzero(np.isfinite(seed)))
        and not (np.isfinite(seed[-1]) or is_sparse(seed))
    ]
    if ends:
        at, heights = np.transpose(ends)
        ax.scatter(at, heights, color=colour, marker="x", zorder=3, clip_on=False)
    return bool(ends)


def _draw_layers(ax: "Axes", one: Series) -> None:
    """Draws a line for each layer, with a colour bar in place of a legend."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import ListedColormap, Normalize
    from matplotlib.ticker import MaxNLocator

    colours = shades(one.layers)
    middle = over_runs(np.nanmedian, one.values)
    for i, colour in enumerate(colours):
        curve(ax, one.steps, middle[:, i], f"layer {i}", colour).set_linewidth(1)
    scale = ScalarMappable(Normalize(-0.5, one.layers - 0.5), ListedColormap(colours))
    ticks = MaxNLocator(8, integer=True, min_n_ticks=1)
    ax.figure.colorbar(scale, ax=ax, label="layer", ticks=ticks, pad=0.02)

    # Neighbouring shades look alike, so a layer far from all the others is named.
    if (odd := outlier(middle.T)) is not None:
        ax.lines[odd].set_linewidth(2)
        ax.set_title(f"{ax.get_title()}\nlayer {odd} stands out", size="medium")
    # A logarithmic axis cannot show a frozen layer's line at zero, so the title names it.
    if ax.get_yscale() == "log" and len(frozen := np.flatnonzero((middle == 0).all(axis=0))):
        ax.set_title(f"{ax.get_title()}\n{_name_layers(frozen)} at zero", size="medium")


def _name_layers(layers: np.ndarray) -> str:
    if len(layers) == 1:
        return f"layer {layers[0]}"
    if len(layers) <= 3:
        return f"layers {', '.join(map(str, layers))}"
    is_range = (np.diff(layers) == 1).all()
    return f"layers {layers[0]} to {layers[-1]}" if is_range else f"{len(layers)} layers"


def _add_legend(
    figure: "Figure", colours: dict[str, Colour], seeds: dict[str, int], has_end: bool
) -> None:
    """Adds one legend above all the panels, for the runs, the band and the crosses."""
    from matplotlib.artist import Artist
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    entries: list[tuple[Artist, str]] = [
        (Line2D([], [], color=colour), run) for run, colour in colours.items() if run
    ]
    if counts := sorted({seeds[run] for run in colours} - {1}):
        number = f"{counts[0]} " if len(counts) == 1 else ""
        entries.append((Patch(color="0.5", alpha=0.3, linewidth=0), f"range of {number}seeds"))
    if has_end:
        entries.append((Line2D([], [], color="0.3", marker="x", linestyle=""), "last finite value"))
    if not entries:
        return
    labels = [label for _, label in entries]
    width, height = figure.get_size_inches()
    # Estimate each entry's width in inches, and make the figure taller for each extra row.
    fitting = max(1, int(width / (0.7 + 0.08 * max(map(len, labels)))))
    is_one_row = sum(0.7 + 0.08 * len(label) for label in labels) <= width
    rows = 1 if is_one_row else math.ceil(len(entries) / fitting)
    figure.set_size_inches(width, height + 0.22 * (rows - 1))
    columns = math.ceil(len(entries) / rows)
    legend(figure, entries, loc="outside upper center", ncols=columns, frameon=False)
