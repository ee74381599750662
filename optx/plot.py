"""Plots for notebooks: of a schedule, of training logs, and of optimizers' paths on a 2-D loss.

They need matplotlib, which is imported only when a plot is drawn.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optx._config.arguments import Schedule, Tree, Whole, check_schedule
from optx._core.chain import as_link
from optx._core.transformation import Transformation
from optx._plot.drawing import axes, labelled, legend
from optx._plot.history import draw_history
from optx._plot.logs import RawLog, is_named_logs, read
from optx._plot.panels import draw_panels, run_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["history", "panels", "paths", "schedule"]

_Loss: TypeAlias = Callable[[jax.Array], jax.Array]
_Limits: TypeAlias = tuple[tuple[float, float], tuple[float, float]]

_MOST_POINTS = 2000  # a longer schedule is sampled at this many steps
_GRID = 150  # the points along each side of the grid for contours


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
    ax = axes(ax)
    ax.plot(at, jax.vmap(schedule)(jnp.asarray(at)), label=label)
    ax.set(xlabel="step", ylabel="value")
    if label is not None:
        legend(ax, labelled(ax))
    return ax


def history(
    log: RawLog, keys: str | Sequence[str] | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Draws the metrics of one log against the step, with a red mark at each skipped step.

    The step is the log's own `"step"` if it has one. Otherwise it comes from the counts in
    `optx.metrics`, skipped steps included, so a log may hold every tenth step or begin at 1000.
    Under `accumulate`, a log of every call counts calls, and a sparser one counts updates. With no
    count, the entries are numbered from 1. A skip between two entries is marked at the later one.

    A metric is drawn where it exists, and what is not a number is ignored. Each run of a `vmap`
    gets a line, and so does each layer of a stacked norm. A run that diverges leaves the axes.

    More than ten norms, as `record_norms` gives, or several with layers among them, become a heat
    map with a row for each leaf and layer. A cell that spans several steps shows their largest,
    and is grey if that is zero or not finite.

    Args:
        log: A list with the `optx.metrics` of each step and any entries of your own; or one dict
            of arrays, as `lax.scan` stacks them. An array of another length than the counts is
            numbered from 1, so give a rare metric NaN at the other steps.
        keys: What to draw: full keys, endings such as `"grad_norm"`, or globs such as
            `"*/attention/*/update_norm"`. By default everything but the counters. Of more than
            five, the update and parameter norms are left out; of more than ten, or with layers,
            only the gradient norms stay. Several positive metrics share a logarithmic axis.
        ax: Where to draw; a new figure by default.

    Examples:
        >>> log = [{"step": step, "loss": 1 / step} for step in range(10, 201, 10)]
        >>> ax = optx.plot.history(log)
        >>> print(ax.get_ylabel(), ax.lines[0].get_xdata()[-1])
        loss 200.0
    """
    if is_named_logs(log):
        raise TypeError("plot.history: log is a dict of logs. Compare them with plot.panels.")
    names = [keys] if isinstance(keys, str) else None if keys is None else list(keys)
    return draw_history(read("plot.history: log", log), names, ax)


def panels(
    runs: RawLog | Mapping[str, RawLog] | Mapping[int, RawLog] | Mapping[float, RawLog],
    *names: str,
    x: str | None = None,
) -> "Figure":
    """Compares runs, in a figure with a panel for each metric and one colour for each run.

    A log with a leading axis of seeds, as from `vmap`, is drawn as their median, in a band from
    the least to the greatest. To see the settings of a sweep apart, give each a log of its own.
    A run that diverges leaves the axes, and a cross marks its last finite value. An axis whose
    values span decades is logarithmic. It leaves out a schedule's last plunge to zero, and the
    title names any layers that stay at zero.

    A norm from `record_norms(..., stacked=...)` gets a line for each layer, in a panel for each
    run. If one name picks more than six norms, they become a heat map for each run.

    Args:
        runs: A log, as `history` takes, or a dict of logs by the names for the legend.
        *names: The metrics: full keys, endings such as `"learning_rate"`, or globs. A run that
            lacks one is left out of that panel. By default everything but the counters, and of
            `record_norms` only the gradient norms.
        x: The metric for the horizontal axis, such as `"learning_rate"` in a range test. By
            default the step, found as in `history`.

    Returns:
        The figure, whose `axes` begin with the panels in order.

    Examples:
        >>> def train(rate, start):
        ...     tx = optx.sgd(rate)
        ...     def step(carry, _):
        ...         w, state = tx.step(2 * carry[0], *carry)
        ...         return (w, state), {"loss": w**2} | optx.metrics(state)
        ...     return jax.lax.scan(step, (start, tx.init(start)), length=50)[1]
        >>> seeds = jnp.array([1.0, 2.0, 3.0])
        >>> runs = {rate: jax.vmap(train, (None, 0))(rate, seeds) for rate in (0.01, 0.1)}
        >>> figure = optx.plot.panels(runs, "loss", "learning_rate")
        >>> [ax.get_title() for ax in figure.axes]
        ['loss', 'learning_rate']

        A range test raises the rate in one run, and draws the loss against it:

        >>> log = train(optx.exponential_decay(1e-4, 10, 10.0), 1.0)
        >>> optx.plot.panels(log, "loss", x="learning_rate").axes[0].get_xscale()
        'log'
    """
    if wrong := [name for name in (*names, "" if x is None else x) if not isinstance(name, str)]:
        raise TypeError(
            'plot.panels: each metric is a string of its own, as in panels(runs, "loss", '
            f'"grad_norm", x="learning_rate"), got {type(wrong[0]).__name__}.'
        )
    if isinstance(runs, Mapping) and is_named_logs(runs):
        logs = {
            label: read(f"plot.panels: runs[{label!r}]", log)
            for label, log in zip(run_labels(list(runs)), runs.values())
        }
    else:
        logs = {"": read("plot.panels: runs", runs)}
    return draw_panels(logs, names, x)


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
    # Evenly spaced levels would all lie on the steep walls. Quantiles show a narrow valley too.
    levels = np.unique(np.nanquantile(heights, np.linspace(0.04, 0.98, 14) ** 2))

    ax = axes(ax)
    ax.contour(grid[..., 0], grid[..., 1], heights, levels, colors="0.7", linewidths=0.6)
    for name, trail in trails.items():
        ax.plot(*trail.T, marker="o", markevery=[-1], linewidth=1.2, label=name)
    ax.plot(*np.asarray(start), "k*", markersize=10, label="start")
    ax.set(xlabel="x", ylabel="y", xlim=limits[0], ylim=limits[1])
    legend(ax, labelled(ax))
    return ax


def _trail(loss: _Loss, tx: Transformation, start: jax.Array, steps: int) -> np.ndarray:
    """The points that `tx` visits, beginning with `start`."""

    def step(carry: tuple[jax.Array, Tree], _: None) -> tuple[tuple[jax.Array, Tree], jax.Array]:
        value, grad = jax.value_and_grad(loss)(carry[0])
        point, state = tx.step(grad, *carry, value=value, grad=grad, value_fn=loss)
        return (point, state), point

    return np.vstack([start, jax.lax.scan(step, (start, tx.init(start)), length=steps)[1]])


def _frame(loss: _Loss, trails: list[np.ndarray]) -> _Limits:
    """Axis limits that hold the paths, except for points whose loss is far above the first."""
    points = np.concatenate(trails)
    heights = np.asarray(jax.vmap(loss)(jnp.asarray(points)))
    ceiling = heights[0] + 3 * (heights[0] - heights[np.isfinite(heights)].min() + abs(heights[0]))
    points = points[np.isfinite(heights) & (heights <= ceiling)]
    margin = 0.15 * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    (left, bottom), (right, top) = points.min(0) - margin, points.max(0) + margin
    return (left, right), (bottom, top)
