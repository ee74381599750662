"""Reads a training log into one `Series` for each metric, which is all that the plots see.

A log is either a list with a dict for each logged step, or one dict of arrays, as `lax.scan` stacks
them. An *entry* is one position in that list, or along those arrays. The values may have an axis of
runs, from `vmap`, and an axis of layers, from `record_norms(..., stacked=...)`.

A log seldom says which axis is which, or at which step each entry was made. Most of this module
works those out, from the counts that `optx.metrics` reports if there are any.
"""

import dataclasses
import fnmatch
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

RawLog: TypeAlias = Sequence[Mapping[str, object]] | Mapping[str, object]


class Series(NamedTuple):
    """One metric, at the entries that have it."""

    entries: np.ndarray  # the positions in the log
    steps: np.ndarray  # the training step at each of them
    values: np.ndarray  # (runs, entries, layers), with a 1 for an axis that the log lacks
    is_stacked: bool  # whether the log has an axis of layers, even one of length 1

    @property
    def runs(self) -> int:
        return self.values.shape[0]

    @property
    def layers(self) -> int:
        return self.values.shape[2]


@dataclasses.dataclass(frozen=True)
class Log:
    """A log that has been read: its metrics by key, and its skipped steps."""

    series: dict[str, Series]
    skipped: np.ndarray  # the steps that any run skipped


class _Column(NamedTuple):
    """A metric before its steps are known. `values` is (runs, entries), with layers if any."""

    entries: np.ndarray
    values: np.ndarray


def is_named_logs(runs: object) -> bool:
    """Whether `runs` is a dict of logs, and not one log as a dict of arrays."""

    def is_log(log: object) -> bool:
        if isinstance(log, Sequence) and not isinstance(log, str):
            return all(isinstance(entry, Mapping) for entry in log)
        return isinstance(log, Mapping)

    return (
        isinstance(runs, Mapping)
        and any(map(is_log, runs.values()))
        and all(map(is_log, runs.values()))
    )


def read(caller: str, log: object) -> Log:
    """The numeric metrics of `log`. `caller` begins each error, as in `"plot.history: log"`."""
    if isinstance(log, Mapping):
        columns = _from_arrays(caller, log)
    elif isinstance(log, Sequence) and all(isinstance(entry, Mapping | None) for entry in log):
        columns = _from_entries(caller, log)
    else:
        raise TypeError(
            f"{caller} must be a list with a dict for each step, or a dict of arrays such as "
            f'{{"loss": losses}}, got {type(log).__name__}.'
        )
    # Ignore a value that is a whole matrix in each entry, such as an image.
    columns = {key: column for key, column in columns.items() if column.values.ndim <= 3}
    if not columns:
        raise ValueError(
            f"{caller} is empty or has no numbers. Append optx.metrics(state) after each step."
        )

    # In a dict of arrays, the counters say nothing about an array of another length, so that one is
    # numbered from 1. A list with gaps may end early only because its last entries are gaps.
    counters = {key: column for key, column in columns.items() if is_counter(key)}
    placed = columns
    if isinstance(log, Mapping) and counters:
        length = max(column.entries[-1] for column in counters.values())
        placed = {
            key: column
            for key, column in columns.items()
            if column.entries[-1] == length or len(column.entries) <= column.entries[-1] < length
        }
    steps = _steps(placed)
    series = {}
    for key, (entries, values) in columns.items():
        at = steps[entries] if key in placed else entries + 1.0
        series[key] = Series(entries, at, values.reshape(*values.shape[:2], -1), values.ndim > 2)
    return Log(series, _skipped_steps(series))


def _skipped_steps(series: dict[str, Series]) -> np.ndarray:
    """The steps at which any guard, in any run, skipped an update."""
    steps = [np.empty(0)]
    for key, one in series.items():
        if metric(key) != "skipped":
            continue
        is_skipped = one.values > 0
        # Prefer the running total to the flag. It also shows a skip between two entries, and it
        # rises only once where the flag stays up for a whole window of `accumulate`.
        total = series.get(key.removesuffix("skipped") + "total_skipped")
        if total is not None and total.values.shape == one.values.shape:
            change = np.diff(total.values, axis=1)
            is_skipped[:, 1:] = np.where(change < 0, is_skipped[:, 1:], change > 0)
        steps.append(one.steps[is_skipped.any(axis=(0, 2))])
    return np.unique(np.concatenate(steps))


# Bringing both forms of log into columns


def _flat(entry: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """The items of nested dicts, with their keys joined by slashes."""
    for key, value in entry.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _numbers(value: object) -> np.ndarray | None:
    """`value` in float64, or `None` if it is not numeric. NumPy's kind "V" includes bfloat16."""
    try:
        array = np.asarray(value)
        return array.astype(float) if array.size and array.dtype.kind in "biufV" else None
    except (TypeError, ValueError):
        return None


def _stacked(values: Mapping[int, object]) -> _Column | None:
    """Stacks the numeric values by entry. Returns `None` if there are none, or shapes conflict."""
    arrays = {i: array for i, value in values.items() if (array := _numbers(value)) is not None}
    if not arrays:
        return None
    try:  # a placeholder such as NaN may stand for a whole vector
        return _Column(np.array(list(arrays)), np.stack(np.broadcast_arrays(*arrays.values())))
    except ValueError:
        return None


def _from_entries(caller: str, log: Sequence[Mapping[str, object] | None]) -> dict[str, _Column]:
    """The columns of a log that is a list with a dict for each entry."""
    by_key: dict[str, dict[int, object]] = {}
    for i, entry in enumerate(log):
        for key, value in _flat(entry or {}):
            by_key.setdefault(key, {})[i] = value
    stacks = {key: _stacked(values) for key, values in by_key.items()}
    columns = {key: column for key, column in stacks.items() if column is not None}
    shapes = {key: column.values.shape[1:] for key, column in columns.items()}

    # A vector in an entry may hold runs or layers. Under `vmap` every metric has an axis of runs,
    # so the shape of a count settles it. With no count, guess from the other metrics.
    if counts := [shape for key, shape in shapes.items() if is_count(key)]:
        runs = max(counts, key=len)
    elif norms := [shape for key, shape in shapes.items() if is_recorded(key)]:
        least = min(norms, key=len)
        own = [shape for key, shape in shapes.items() if not is_recorded(key)]
        runs = least[:1] if len(least) > 1 or least in own else ()
    else:
        runs = next((shape for shape in shapes.values() if len(shape) == 1), ())
    if len(runs) > 1:
        raise _too_many_axes(caller, runs)
    return {
        key: _Column(entries, values.swapaxes(0, 1))
        if runs and shapes[key][:1] == runs
        else _Column(entries, values[None])
        for key, (entries, values) in columns.items()
    }


def _from_arrays(caller: str, log: Mapping[str, object]) -> dict[str, _Column]:
    """The columns of a log that is a dict with an array or a list for each metric."""
    arrays, columns = {}, {}
    items = dict(_flat(log))
    for key, value in items.items():
        if (array := _numbers(value)) is not None:
            arrays[key] = np.atleast_1d(array)
        elif isinstance(value, Sequence | np.ndarray) and np.iterable(value):  # a list with gaps
            column = _stacked(dict(enumerate(value)))
            if column is not None:
                columns[key] = _Column(column.entries, column.values[None])
    lead, order = _leading_axes(caller, arrays) if arrays else ((), "")
    for key, array in arrays.items():
        if len(lead) < 2 or array.shape[:2] != lead:
            # This array lacks the usual two leading axes, but its first may still be one of runs.
            has_runs = order == "runs" and array.ndim > 1 and len(array) == lead[0]
            has_runs |= array.ndim > 1 and array.shape[1:2] == lead != array.shape[:1]
            values = array if has_runs else array[None]
        elif order == "epochs":
            values = array.reshape(1, -1, *array.shape[2:])
        else:
            values = array if order == "runs" else array.swapaxes(0, 1)
        columns[key] = _Column(np.arange(values.shape[1]), values)
    return {key: columns[key] for key in items if key in columns}


def _leading_axes(caller: str, arrays: dict[str, np.ndarray]) -> tuple[tuple[int, ...], str]:
    """The shape that a scalar metric has in this log, and what its first axis stands for.

    That is "steps" for a plain `scan` or a `scan` of a `vmap`, "runs" for a `vmap` of a `scan`, and
    "epochs" for a `scan` of a `scan`.
    """
    if counts := [array for key, array in arrays.items() if is_count(key)]:
        count = max(counts, key=lambda count: (count.ndim, np.ptp(count)))
        if count.ndim > 2:
            raise _too_many_axes(caller, count.shape)
        if count.ndim == 1:
            return count.shape, "steps"
        down, across = (np.diff(count, axis=axis) for axis in (0, 1))
        if down.size and (down > 0).all() and across.any() and (np.diff(count.ravel()) >= 0).all():
            return count.shape, "epochs"  # the count rises through each row, and on into the next
        is_scan_of_vmap = (down >= 0).all() and down.sum(0).min() > abs(across.sum(1)).max()
        return count.shape, "steps" if is_scan_of_vmap else "runs"

    # With no count, compare the lengths of the 1-D arrays with the shapes of the others.
    shapes = {key: array.shape for key, array in arrays.items()}
    own = [shape for key, shape in shapes.items() if not is_recorded(key)]
    lines = {shape[0] for shape in shapes.values() if len(shape) == 1}
    tables = sorted((shape for shape in shapes.values() if len(shape) > 1), key=len)
    if not tables:
        return (), "steps"
    if len(tables[0]) > 2 and tables[0] in own:
        raise _too_many_axes(caller, tables[0])
    rows, columns = lead = tables[0][:2]
    if len(tables[0]) > 2 or (columns in lines and (rows not in lines or lead in own)):
        return lead, "runs"
    if rows in lines and rows > 1:
        return (rows,), "steps"
    if lead in own and 1 < columns <= 10 and rows > 4 * columns:
        return lead, "steps"  # a few runs of many steps are far likelier than the reverse
    # Norms alone could be (runs, steps) or (steps, layers). The steps are the longer axis.
    is_runs = lead in own or len(tables[-1]) > 2 or rows < columns
    return (lead, "runs") if is_runs else ((rows,), "steps")


def _too_many_axes(caller: str, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"{caller} has more than one axis of runs, in values of shape {shape}. Give plot.panels "
        "a dict with a log for each setting: {name: jax.tree.map(lambda x: x[i], log), ...}."
    )


# Finding the step of each entry. The counters here come from one run, and have a number for each
# entry, or NaN where the entry lacks one.


def _steps(columns: dict[str, _Column]) -> np.ndarray:
    """The step of each entry: the user's own `"step"`, or else from the counts, or else 1, 2, 3."""
    length = 1 + max(column.entries[-1] for column in columns.values())
    present = np.zeros((len(columns), length), bool)  # whether each metric is in each entry
    counters = {}
    for row, (key, (entries, values)) in zip(present, columns.items()):
        row[entries] = True
        if is_counter(key) and values.ndim == 2:
            counters[key] = np.full(length, np.nan)
            counters[key][entries] = values[0]  # every run was called as often as the first
    steps = counters.get("step", np.full(length, np.nan))
    counts = [column for key, column in counters.items() if is_count(key)]
    if counts and np.isfinite(steps).sum() < min(2, length):
        totals = [column for key, column in counters.items() if metric(key) == "total_skipped"]
        known = np.isfinite(counts).any(axis=0)
        skips = np.nansum([np.zeros(length), *totals], axis=0)
        steps = np.full(length, np.nan)
        steps[known] = _calls(np.array(counts)[:, known], skips[known])
    return _interpolated(steps, present)


def _calls(counts: np.ndarray, skips: np.ndarray) -> np.ndarray:
    """How many times the optimizer had been called at each entry.

    `counts` has a row for each link's count. None of them need be the answer, since a count stands
    still on a skipped step, and while `accumulate` fills a window. `skips` is the number of steps
    skipped so far. They are added unless that makes the entries less evenly spaced.
    """
    count = np.fmax.reduce(counts)
    if len(count) < 2:
        return count + skips
    # A count outside a guard includes the skipped steps already. One inside does not.
    if any(np.array_equal(other + skips, count) for other in counts):
        skips = np.zeros_like(skips)
    gaps = np.diff(count + skips)
    if gaps.min() == 0 and np.diff(count).max() <= 1:
        return _calls_in_windows(count, skips)
    if _unevenness(count + skips) > _unevenness(count):
        gaps, skips = np.diff(count), np.zeros_like(skips)
    # A count that falls means that the state was reset. Keep counting at the usual pace.
    gaps[gaps < 0] = np.median(gaps[gaps > 0]) if (gaps > 0).any() else 1
    return count[0] + skips[0] + np.concatenate([[0], np.cumsum(gaps)])


def _calls_in_windows(count: np.ndarray, skips: np.ndarray) -> np.ndarray:
    """`_calls` for a count that moves only once in several entries, as inside `accumulate`."""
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
    """How many of the gaps between `steps` differ from the most common gap."""
    gaps = np.diff(steps)
    return len(gaps) - np.unique(gaps, return_counts=True)[1].max()


def _interpolated(steps: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Fills in the steps that are NaN, by interpolating and extrapolating from the known ones."""
    known = np.isfinite(steps)
    if not known.any():
        return np.arange(1.0, len(steps) + 1)
    # An entry that shares no metric with the numbered ones, such as a validation loss that was
    # logged by itself, is not a step of its own. It belongs to the step before it.
    is_step = present[present[:, known].any(axis=1)].any(axis=0)
    position = np.maximum(np.cumsum(is_step), 1)
    at, values = position[known], steps[known]
    pace = (values[-1] - values[0]) / (at[-1] - at[0]) if at[-1] > at[0] else 1
    return np.interp(position, at, values) + pace * (position - position.clip(at[0], at[-1]))


# What the key of a metric says about it


def metric(key: str) -> str:
    """The last part of a key, such as `grad_norm` in `clip_by_global_norm/grad_norm`."""
    return key.rpartition("/")[2]


def is_count(key: str) -> bool:
    return key.endswith("/count")


def is_counter(key: str) -> bool:
    """Whether the metric counts steps or skips. Those are not drawn unless they are asked for."""
    return key == "step" or is_count(key) or key.endswith("skipped")


def is_recorded(key: str) -> bool:
    """Whether it is one of the norms of `record_norms`."""
    return "record_norms" in key and key.endswith("_norm")


def matching(keys: Collection[str], name: str) -> list[str]:
    """The keys that `name` picks as a full key or an ending, or failing that as a glob."""
    named = [key for key in keys if key == name or key.endswith(f"/{name}")]
    return named or [key for key in keys if fnmatch.fnmatchcase(key, name)]


def unknown_metric(caller: str, name: str, keys: Iterable[str]) -> ValueError:
    """The error for a name that picks nothing. For a long log, it lists only the keys' endings."""
    known = list(dict.fromkeys(keys))
    known = known if len(known) < 40 else sorted(set(map(metric, known)))
    return ValueError(f"{caller}: the log has no {name!r}. It has {known}.")
