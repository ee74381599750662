"""Figures, curves and colours. matplotlib is imported only when one is needed."""

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.legend import Legend
    from matplotlib.lines import Line2D

Colour: TypeAlias = str | tuple[float, float, float, float]

MOST_LINES = 10  # after which matplotlib repeats its colours


def new_figure(size: tuple[float, float] | None = None) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("optx.plot needs matplotlib: pip install matplotlib") from error
    return pyplot.figure(figsize=size, layout="constrained")


def axes(ax: "Axes | None", size: tuple[float, float] | None = None) -> "Axes":
    return new_figure(size).add_subplot() if ax is None else ax


def literal(text: str) -> str:
    """A user's text, in which matplotlib is not to find mathematics."""
    return text.replace("$", r"\$")


def legend(
    owner: "Axes | Figure", entries: "Sequence[tuple[Artist, str]]", **options: Any
) -> "Legend":
    """The texts go in last, since matplotlib would leave out one that starts with an underscore."""
    made = owner.legend([handle for handle, _ in entries], ["-"] * len(entries), **options)
    for text, (_, label) in zip(made.get_texts(), entries):
        text.set(text=label, parse_math=False)
    return made


def labelled(ax: "Axes") -> "list[tuple[Artist, str]]":
    """What a legend of `ax` would list, and the lines whose names start with an underscore."""
    handles = [*ax.lines, *ax.get_legend_handles_labels()[0]]
    labels = {x: str(x.get_label()) for x in handles}
    return [
        (x, text)
        for x, text in labels.items()
        if text and not text.startswith(("_child", "_nolegend"))
    ]


def shades(count: int, name: str = "viridis") -> list[Colour]:
    """Colours in order, without the end of the map that is too pale to see."""
    from matplotlib import colormaps

    end = 0.9 if name == "viridis" else 0.65
    return [colormaps[name](place) for place in np.linspace(0, end, count)]


def is_sparse(values: np.ndarray) -> bool:
    """Whether NaN stands for "not measured", as a scan must log a rare validation loss."""
    there = np.pad(~np.isnan(values), 1)
    alone = there[1:-1] & ~there[:-2] & ~there[2:]
    return bool(alone.sum() > max(1, there.sum() / 2))


def curve(
    ax: "Axes", x: np.ndarray, y: np.ndarray, label: str, colour: Colour | None, style: str = "-"
) -> "Line2D":
    if is_sparse(y):
        x, y = x[~np.isnan(y)], y[~np.isnan(y)]
    marker = "." if np.isfinite(y).sum() <= 25 else ""  # a line through one point is invisible
    return ax.plot(x, y, label=label, color=colour, linestyle=style, marker=marker)[0]


def over_runs(reduce: Callable[..., np.ndarray], values: np.ndarray) -> np.ndarray:
    """A reduction such as `np.nanmedian` over the runs that are finite."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        return reduce(np.where(np.isfinite(values), values, np.nan), axis=0)


def odd_one(curves: np.ndarray) -> int | None:
    """The row that is much further from the median, as a ratio, than any other."""
    sizes = np.log(np.where(curves > 0, curves, np.nan))
    distances = np.nan_to_num(abs(sizes - over_runs(np.nanmedian, sizes)), posinf=0).mean(axis=1)
    if len(curves) > 2 and distances.max() > max(2 * np.sort(distances)[-2], np.log(1.5)):
        return int(distances.argmax())
    return None
