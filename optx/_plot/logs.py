"""Reads a log, in any of the shapes that a training loop leaves it in."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from optx._plot.keys import is_count, is_counter, is_recorded, metric
from optx._plot.steps import steps_of

RawLog: TypeAlias = Sequence[Mapping[str, object]] | Mapping[str, object]


class Series(NamedTuple):
    """One metric, at the entries that have it."""

    entries: np.ndarray
    steps: np.ndarray
    values: np.ndarray  # (runs, entries, layers), with a 1 for an axis that the log lacks
    is_stacked: bool

    @property
    def runs(self) -> int:
        return self.values.shape[0]

    @property
    def layers(self) -> int:
        return self.values.shape[2]


@dataclasses.dataclass(frozen=True)
class Log:
    series: dict[str, Series]
    skipped: np.ndarray  # the steps that any run skipped


class _Column(NamedTuple):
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
    # A matrix in each entry, such as an image, is no metric.
    columns = {key: column for key, column in columns.items() if column.values.ndim <= 3}
    if not columns:
        raise ValueError(
            f"{caller} is empty or has no numbers. Append optx.metrics(state) after each step."
        )

    # In a dict of arrays, one of another length than the counters cannot be placed by them.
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
    return Log(series, _skipped(series))


def _steps(columns: dict[str, _Column]) -> np.ndarray:
    length = 1 + max(column.entries[-1] for column in columns.values())
    present = np.zeros((len(columns), length), bool)
    counters = {}
    for row, (key, (entries, values)) in zip(present, columns.items()):
        row[entries] = True
        if is_counter(key) and values.ndim == 2:
            counters[key] = np.full(length, np.nan)
            counters[key][entries] = values[0]  # every run was called as often as the first
    return steps_of(counters, present)


def _skipped(series: dict[str, Series]) -> np.ndarray:
    steps = [np.empty(0)]
    for key, one in series.items():
        if metric(key) != "skipped":
            continue
        is_skipped = one.values > 0
        # The total also tells of a skip between two entries, and is not fooled by a flag that
        # stays up for a whole window of `accumulate`.
        total = series.get(key.removesuffix("skipped") + "total_skipped")
        if total is not None and total.values.shape == one.values.shape:
            change = np.diff(total.values, axis=1)
            is_skipped[:, 1:] = np.where(change < 0, is_skipped[:, 1:], change > 0)
        steps.append(one.steps[is_skipped.any(axis=(0, 2))])
    return np.unique(np.concatenate(steps))


def _flat(entry: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in entry.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _numbers(value: object) -> np.ndarray | None:
    """`value` in float64, or `None` if it is no number or array of them."""
    try:
        array = np.asarray(value)
        return array.astype(float) if array.size and array.dtype.kind in "biufV" else None
    except (TypeError, ValueError):
        return None


def _stacked(values: Mapping[int, object]) -> _Column | None:
    """The values that are numbers, with the entries as the first axis, if they have one shape."""
    arrays = {i: array for i, value in values.items() if (array := _numbers(value)) is not None}
    if not arrays:
        return None
    try:  # a placeholder such as NaN may stand for a whole vector
        return _Column(np.array(list(arrays)), np.stack(np.broadcast_arrays(*arrays.values())))
    except ValueError:
        return None


def _from_entries(caller: str, log: Sequence[Mapping[str, object] | None]) -> dict[str, _Column]:
    by_key: dict[str, dict[int, object]] = {}
    for i, entry in enumerate(log):
        for key, value in _flat(entry or {}):
            by_key.setdefault(key, {})[i] = value
    stacks = {key: _stacked(values) for key, values in by_key.items()}
    columns = {key: column for key, column in stacks.items() if column is not None}
    shapes = {key: column.values.shape[1:] for key, column in columns.items()}

    # `vmap` gives every metric an axis of runs, so a count that has none rules it out.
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
    """The shape of a scalar metric, and whether it starts with "runs", "steps" or "epochs"."""
    if counts := [array for key, array in arrays.items() if is_count(key)]:
        count = max(counts, key=lambda count: (count.ndim, np.ptp(count)))
        if count.ndim > 2:
            raise _too_many_axes(caller, count.shape)
        if count.ndim == 1:
            return count.shape, "steps"
        down, across = (np.diff(count, axis=axis) for axis in (0, 1))
        if down.size and (down > 0).all() and across.any() and (np.diff(count.ravel()) >= 0).all():
            return count.shape, "epochs"  # a scan in a scan
        is_scan_of_vmap = (down >= 0).all() and down.sum(0).min() > abs(across.sum(1)).max()
        return count.shape, "steps" if is_scan_of_vmap else "runs"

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
        return lead, "steps"  # far likelier a few runs of many steps than the reverse
    # Norms alone could be (runs, steps) or (steps, layers). The steps are the longer axis.
    is_runs = lead in own or len(tables[-1]) > 2 or rows < columns
    return (lead, "runs") if is_runs else ((rows,), "steps")


def _too_many_axes(caller: str, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"{caller} has more than one axis of runs, in values of shape {shape}. Give plot.panels "
        "a dict with a log for each setting: {name: jax.tree.map(lambda x: x[i], log), ...}."
    )
