"""Plots for notebooks. They need matplotlib, which is imported only when one is drawn."""

import fnmatch
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optx._core.chain import as_link
from optx._core.config.arguments import Schedule, Tree, Whole, check_schedule
from optx._core.link import Link

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["history", "paths", "schedule"]

_Loss: TypeAlias = Callable[[jax.Array], jax.Array]
_Limits: TypeAlias = tuple[tuple[float, float], tuple[float, float]]

_MOST_POINTS = 2000
_GRID = 150
_MOST_LINES = 10  # after which matplotlib repeats its colours
_MOST_COLUMNS = 250  # so that none is thinner than a pixel
_ROW_INCHES, _LABEL_INCHES = 0.11, 0.1


def _axes(ax: "Axes | None", size: tuple[float, float] | None = None) -> "Axes":
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("optx.plot needs matplotlib: pip install matplotlib") from error
    return pyplot.subplots(figsize=size, layout="constrained")[1]


def schedule(
    schedule: Schedule, steps: int, *, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draws a schedule from step 0 to `steps`.

    Args:
        schedule: Any function of the step that JAX can trace.
        steps: The last step to show.
        label: The line's name in the legend.
        ax: Where to draw; a new figure by default.

    Examples:
        >>> ax = optx.plot.schedule(optx.cosine_decay_schedule(1e-3, 100), 120, label="cosine")
    """
    check_schedule("plot.schedule: schedule", schedule)
    steps = Whole(1)("plot.schedule: steps", steps)
    at = np.linspace(0, steps, min(steps + 1, _MOST_POINTS)).round().astype(np.int32)
    ax = _axes(ax)
    ax.plot(at, jax.vmap(schedule)(jnp.asarray(at)), label=label)
    ax.set(xlabel="step", ylabel="value")
    if label is not None:
        ax.legend()
    return ax


def history(
    log: Sequence[Mapping[str, Any]] | Mapping[str, Any],
    keys: str | Sequence[str] | None = None,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draws metrics against the step, with a red mark at each skipped step.

    More than ten norms, as `record_norms` gives, become a heat map with a row for each. A cell
    that spans several steps shows their largest, and is grey if that is zero or not finite.

    Args:
        log: The `optx.metrics` of each step, with any entries of your own; or one dict of arrays,
            as `lax.scan` stacks them.
        keys: What to draw: full keys, endings such as `"grad_norm"`, or globs such as
            `"*/attention/*/update_norm"`. By default everything but the counters, or only the
            gradient norms if there are more than ten. Several positive metrics share a
            logarithmic axis.
        ax: Where to draw; a new figure by default.

    Examples:
        >>> log = [{"loss": 1 / step} for step in range(1, 100)]
        >>> optx.plot.history(log).get_ylabel()
        'loss'
    """
    if len(log) == 0:
        raise ValueError("plot.history: log is empty. Append optx.metrics(state) after each step.")
    if not isinstance(log, Mapping):
        log = {key: [entry[key] for entry in log] for key in log[0]}
    series = {key: np.atleast_1d(np.asarray(values, float)) for key, values in log.items()}

    def matching(name: str) -> list[str]:
        named = [key for key in series if key == name or key.endswith(f"/{name}")]
        return named or [key for key in series if fnmatch.fnmatchcase(key, name)]

    if keys is not None:
        names = [keys] if isinstance(keys, str) else keys
        if unknown := [name for name in names if not matching(name)]:
            known = list(series) if len(series) < 40 else sorted(set(map(_metric, series)))
            raise ValueError(f"plot.history: the log has no {unknown[0]!r}. It has {known}.")
        shown = [key for name in names for key in matching(name)]
    elif len(shown := matching("grad_norm")) <= _MOST_LINES:
        shown = [key for key in series if not key.endswith(("/count", "skipped"))]

    skipped = sorted(
        {int(i) + 1 for key in matching("skipped") for i in np.flatnonzero(series[key])}
    )
    is_crowded = len(shown) > _MOST_LINES and all(key.endswith("_norm") for key in shown)
    return (_heat_map if is_crowded else _lines)({key: series[key] for key in shown}, skipped, ax)


def _metric(key: str) -> str:
    return key.rpartition("/")[2]


def _lines(series: dict[str, np.ndarray], skipped: list[int], ax: "Axes | None") -> "Axes":
    ax = _axes(ax)
    for key, values in series.items():
        ax.plot(np.arange(1, len(values) + 1), values, label=key)
    if skipped:
        across = ax.get_xaxis_transform()
        ax.vlines(skipped, 0, 1, "tab:red", transform=across, alpha=0.4, label="skipped step")
    if len(series) > 1 and not any((values < 0).any() for values in series.values()):
        ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="step", ylabel=_metric(*series) if len(series) == 1 else "value")
    if series or skipped:
        ax.legend()
    return ax


def _heat_map(series: dict[str, np.ndarray], skipped: list[int], ax: "Axes | None") -> "Axes":
    keys = sorted(series, key=lambda key: (_metric(key), _in_counting_order(key)))
    norms = np.stack([series[key] for key in keys])
    rows, steps = norms.shape
    starts = np.linspace(0, steps, min(steps, _MOST_COLUMNS), endpoint=False).astype(int)
    cells = np.maximum.reduceat(norms, starts, axis=1)  # a mean would hide a spike
    cells = np.ma.masked_where(~(np.isfinite(cells) & (cells > 0)), cells)
    # A few extreme cells must not leave all others the same colour.
    low, high = np.quantile(cells.compressed(), [0.01, 0.999]) if cells.count() else (0.1, 1)

    ax = _axes(ax, (8, min(2.5 + rows * _ROW_INCHES, 24)))
    extent = (0.5, steps + 0.5, rows - 0.5, -0.5)
    image = ax.imshow(
        cells, norm="log", vmin=low, vmax=high, extent=extent, aspect="auto", interpolation="none"
    )
    metrics = list(dict.fromkeys(map(_metric, keys)))
    ax.figure.colorbar(
        image, ax=ax, location="top", label=", ".join(metrics), extend="both", pad=0.01
    )
    if skipped:
        top = ax.get_xaxis_transform()
        ax.plot(skipped, np.ones(len(skipped)), "v", color="tab:red", transform=top, clip_on=False)

    paths = [key.split("/")[: -1 if len(metrics) == 1 else None] for key in keys]
    shared = next((i for i, parts in enumerate(zip(*paths)) if len(set(parts)) > 1), 0)
    labels = ["/".join(path[shared:]) for path in paths]
    ax.set(xlabel="step", facecolor="0.8")
    ax.figure.figure.draw_without_rendering()  # settles the height, and so how many labels fit
    stride = math.ceil(rows * _LABEL_INCHES * ax.figure.dpi / ax.bbox.height)
    ax.set_yticks(range(0, rows, stride), labels[::stride], size=6)
    return ax


def _in_counting_order(key: str) -> list[int | str]:
    """Sorts layer 2 before layer 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", key))]


def paths(
    loss: _Loss,
    optimizers: Mapping[str, Any],
    start: Any,
    steps: int = 100,
    *,
    limits: _Limits | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draws each optimizer's path over the contours of a loss of two variables.

    Args:
        loss: A function from an array `[x, y]` to a scalar.
        optimizers: Transformations, by the names for the legend.
        start: The point `[x, y]` where every path begins.
        steps: How many steps each takes.
        limits: `((left, right), (bottom, top))`. By default, what holds the paths.
        ax: Where to draw; a new figure by default.

    Examples:
        >>> optimizers = {"sgd": optx.sgd(0.05), "adam": optx.adam(0.1)}
        >>> ax = optx.plot.paths(lambda p: p[0] ** 2 + 10 * p[1] ** 2, optimizers, [2.0, 1.0])
    """
    start, steps = jnp.asarray(start, float), Whole(1)("plot.paths: steps", steps)
    if start.shape != (2,):
        raise ValueError(f"plot.paths: start must be a point [x, y], got shape {start.shape}.")
    if not isinstance(optimizers, Mapping) or not optimizers:
        raise TypeError('plot.paths: optimizers must be a dict such as {"sgd": optx.sgd(0.1)}.')
    trails = {
        name: _trail(loss, as_link(f"plot.paths: optimizers[{name!r}]", tx), start, steps)
        for name, tx in optimizers.items()
    }
    limits = limits or _frame(loss, list(trails.values()))
    grid = np.stack(np.meshgrid(*(np.linspace(a, b, _GRID) for a, b in limits)), axis=-1)
    heights = np.asarray(jax.vmap(jax.vmap(loss))(jnp.asarray(grid, float)))
    # Levels by quantile show a narrow valley and its steep walls alike.
    levels = np.unique(np.nanquantile(heights, np.linspace(0.04, 0.98, 14) ** 2))

    ax = _axes(ax)
    ax.contour(grid[..., 0], grid[..., 1], heights, levels, colors="0.7", linewidths=0.6)
    for name, trail in trails.items():
        ax.plot(*trail.T, marker="o", markevery=[-1], linewidth=1.2, label=name)
    ax.plot(*np.asarray(start), "k*", markersize=10, label="start")
    ax.set(xlabel="x", ylabel="y", xlim=limits[0], ylim=limits[1])
    ax.legend()
    return ax


def _trail(loss: _Loss, tx: Link, start: jax.Array, steps: int) -> np.ndarray:
    def step(carry: tuple[jax.Array, Tree], _: None) -> tuple[tuple[jax.Array, Tree], jax.Array]:
        value, grad = jax.value_and_grad(loss)(carry[0])
        point, state = tx.step(grad, *carry, value=value)
        return (point, state), point

    return np.vstack([start, jax.lax.scan(step, (start, tx.init(start)), length=steps)[1]])


def _frame(loss: _Loss, trails: list[np.ndarray]) -> _Limits:
    """Limits around the paths, leaving out the far reaches of one that diverges."""
    points = np.concatenate(trails)
    heights = np.asarray(jax.vmap(loss)(jnp.asarray(points)))
    ceiling = heights[0] + 3 * (heights[0] - heights[np.isfinite(heights)].min() + abs(heights[0]))
    points = points[np.isfinite(heights) & (heights <= ceiling)]
    margin = 0.15 * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    (left, bottom), (right, top) = points.min(0) - margin, points.max(0) + margin
    return (left, right), (bottom, top)
