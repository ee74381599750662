"""The pieces that the plots are drawn from: figures, curves, axis limits, heat maps and labels.

Training logs are awkward to draw. One run may diverge to 1e30, a schedule may end at zero, and a
validation loss may be NaN at most steps. These pieces keep the plot readable in such cases.

matplotlib is optional, so it is imported only inside the functions that need it.
"""

import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from optx._plot.logs import Series, is_counter, metric

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.legend import Legend
    from matplotlib.lines import Line2D

Colour: TypeAlias = str | tuple[float, float, float, float]

MOST_LINES = 10  # matplotlib's default colours repeat after this many lines


def new_figure(size: tuple[float, float] | None = None) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("optx.plot needs matplotlib: pip install matplotlib") from error
    return pyplot.figure(figsize=size, layout="constrained")


def axes(ax: "Axes | None", size: tuple[float, float] | None = None) -> "Axes":
    """Returns `ax`, or the axes of a new figure if it is `None`."""
    return new_figure(size).add_subplot() if ax is None else ax


def literal(text: str) -> str:
    """Escapes dollar signs, which matplotlib would read as the start of a formula."""
    return text.replace("$", r"\$")


def legend(
    owner: "Axes | Figure", entries: "Sequence[tuple[Artist, str]]", **options: Any
) -> "Legend":
    """Adds a legend that shows each label exactly as it is written.

    The texts are set afterwards, so that matplotlib cannot drop a label for starting with an
    underscore. Version 3.11.2 keeps such a label if it is passed explicitly, but optx allows older
    versions.
    """
    made = owner.legend([handle for handle, _ in entries], ["-"] * len(entries), **options)
    for text, (_, label) in zip(made.get_texts(), entries):
        text.set(text=label, parse_math=False)
    return made


def labelled(ax: "Axes") -> "list[tuple[Artist, str]]":
    """The artists of `ax` that have a label, with that label.

    matplotlib 3.11.2 leaves every label that starts with an underscore out of its own list. This
    keeps such lines, unless the label is one of matplotlib's placeholders.
    """
    handles = [*ax.lines, *ax.get_legend_handles_labels()[0]]
    labels = {x: str(x.get_label()) for x in handles}
    return [
        (x, text)
        for x, text in labels.items()
        if text and not text.startswith(("_child", "_nolegend"))
    ]


def shades(count: int, name: str = "viridis") -> list[Colour]:
    """Evenly spaced colours from a colour map, leaving out the end that is too pale to see."""
    from matplotlib import colormaps

    end = 0.9 if name == "viridis" else 0.65
    return [colormaps[name](place) for place in np.linspace(0, end, count)]


def is_sparse(values: np.ndarray) -> bool:
    """Whether most values stand alone among NaNs, so that NaN means "not measured".

    A `scan` must log every metric at every step, so a rare validation loss looks like this.
    """
    there = np.pad(~np.isnan(values), 1)
    alone = there[1:-1] & ~there[:-2] & ~there[2:]
    return bool(alone.sum() > max(1, there.sum() / 2))


def curve(
    ax: "Axes", x: np.ndarray, y: np.ndarray, label: str, colour: Colour | None, style: str = "-"
) -> "Line2D":
    """Draws one line. If it is sparse, its points are joined across the NaNs."""
    if is_sparse(y):
        x, y = x[~np.isnan(y)], y[~np.isnan(y)]
    marker = "." if np.isfinite(y).sum() <= 25 else ""  # a line through one point is invisible
    return ax.plot(x, y, label=label, color=colour, linestyle=style, marker=marker)[0]


def over_runs(reduce: Callable[..., np.ndarray], values: np.ndarray) -> np.ndarray:
    """Reduces the first axis with a function such as `np.nanmedian`, ignoring infinities too."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of all-NaN slices
        return reduce(np.where(np.isfinite(values), values, np.nan), axis=0)


def outlier(curves: np.ndarray) -> int | None:
    """The row that is much further from the median, as a ratio, than any other. Else `None`."""
    sizes = np.log(np.where(curves > 0, curves, np.nan))
    distances = np.nan_to_num(abs(sizes - over_runs(np.nanmedian, sizes)), posinf=0).mean(axis=1)
    if len(curves) > 2 and distances.max() > max(2 * np.sort(distances)[-2], np.log(1.5)):
        return int(distances.argmax())
    return None


# Axis limits


_ABSURD = 1e20  # no metric of a run that still trains is this large
_LOG_RATIO = 30  # an axis is logarithmic if the largest value is over this times the smallest
_SCHEDULED = ("learning_rate", "update_norm")  # a warm-up or a decay takes these to zero


class View(NamedTuple):
    """The values that one axis should show, from which its scale and its limits are chosen."""

    values: np.ndarray  # the values that the axis should show
    is_cut: bool  # whether finite values were left out
    floor: float = 0  # a logarithmic axis leaves out the tails of schedules below this
    zero_norms: int = 0  # how many of the values are norms of zero, as of a frozen layer

    @property
    def spans_decades(self) -> bool:
        """Whether the values need a logarithmic axis.

        They must be widely spread, and nearly all positive. The zero norms of a frozen layer do not
        count against that, and nor do a few other zeros, as at the start of a warm-up.
        """
        positive = self.values[self.values > 0]
        if len(positive) <= 0.9 * (len(self.values) - self.zero_norms) or (self.values < 0).any():
            return False
        return bool(positive.max() > _LOG_RATIO * positive.min())

    @property
    def has_tails(self) -> bool:
        """Whether some positive values are below `floor`."""
        return bool(((self.values > 0) & (self.values < self.floor)).any())

    def limits(self, is_log: bool) -> tuple[float, float] | None:
        """The ends of the axis, with a margin, or `None` if there is nothing to show."""
        values = np.log(self.values[self.values > 0].clip(self.floor)) if is_log else self.values
        if not len(values):
            return None
        margin = 0.05 * (np.ptp(values) or abs(values[0]) or 1)
        ends = np.array([values.min() - margin, values.max() + margin])
        low, high = np.exp(ends) if is_log else ends
        return low, high


def view_of(metrics: Iterable[tuple[str, np.ndarray]]) -> View:
    """Chooses what to show of some metrics, so that a diverged run does not flatten the others.

    Each metric is a key, and values of shape (runs, entries, layers).
    """
    healthy, diverged, total = [np.empty(0)], [], 0
    floors, zero_norms = [], 0
    for key, values in metrics:
        for curve in values.swapaxes(1, 2).reshape(-1, values.shape[1]):
            curve = curve[np.isfinite(curve)]
            total += len(curve)
            if key.endswith("_norm"):
                zero_norms += int((curve == 0).sum())
            ceiling = _ceiling(key, curve)
            if ceiling is None:
                healthy.append(curve)
            else:
                curve = curve[abs(curve) <= ceiling]
                diverged.append(curve)
            if len(positive := curve[curve > 0]):
                floors.append(_floor(key, positive))
    # A run may have diverged before its first entry, so that its own ceiling is far too high. The
    # healthy runs put a second limit on it.
    top = 100 * abs(np.concatenate(healthy)).max(initial=0) or _ABSURD
    shown = np.concatenate(healthy + [curve[abs(curve) <= top] for curve in diverged])
    return View(shown, len(shown) < total, min(floors, default=0), zero_norms)


def _floor(key: str, positive: np.ndarray) -> float:
    """The smallest value worth showing on a logarithmic axis.

    A cosine schedule falls through many decades in its last few steps, and those are left out. An
    exponential decay spends as long in each decade, so nearly all of it is shown.
    """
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


# Heat maps of norms


_MOST_COLUMNS = 250  # more would make a column thinner than a pixel
_ROW_INCHES, _LABEL_INCHES = 0.11, 0.1


def heat_map_height(series: Mapping[str, Series]) -> float:
    """The height in inches that gives each row of the heat map enough room."""
    return min(2.5 + _ROW_INCHES * sum(one.layers for one in series.values()), 24)


def heat_map(
    ax: "Axes", series: Mapping[str, Series], skipped: np.ndarray, run: str = ""
) -> list[str]:
    """Draws norms against the step, with a row for each leaf and layer.

    Of several runs it shows the median. It returns the names of the rows, to pass to `label_rows`.
    """
    keys = sorted(series, key=lambda key: (metric(key), _natural_order(key)))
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
    # A cell that covers several steps shows the largest value, since a mean would hide a spike.
    cells = np.maximum.reduceat(np.concatenate(blocks), starts.clip(max=len(steps) - 1), axis=1)
    cells = np.ma.masked_where(~(np.isfinite(cells) & (cells > 0)), cells)
    # Fit the colours to the usual values, or a few extreme cells would make the rest look alike.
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
    """Labels as many rows of a heat map as fit. Call it last, since it needs the final layout."""
    ax.figure.figure.draw_without_rendering()
    room = ax.bbox.height / ax.figure.dpi / len(labels)
    stride = math.ceil(_LABEL_INCHES / room)
    size = 8 if room > 1.6 * _LABEL_INCHES else 6
    ax.set_yticks(range(0, len(labels), stride), [*map(literal, labels[::stride])], size=size)


# Labels


def short(key: str) -> str:
    return key.removeprefix("record_norms/")


def distinct_parts(keys: Sequence[str]) -> list[str]:
    """Each key without the beginning and the metric that all of them share."""
    paths = [key.split("/") for key in keys]
    if len(set(map(metric, keys))) == 1 and all(len(path) > 1 for path in paths):
        paths = [path[:-1] for path in paths]
    shortest = min(map(len, paths))
    differing = (i for i, parts in enumerate(zip(*paths)) if len(set(parts)) > 1)
    shared = min(next(differing, shortest), shortest - 1)
    return ["/".join(path[shared:]) for path in paths]


def _natural_order(key: str) -> list[int | str]:
    """A sort key that puts layer 2 before layer 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", key))]
