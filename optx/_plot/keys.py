"""What the name of a metric says, and how to pick and shorten names."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np


def metric(key: str) -> str:
    return key.rpartition("/")[2]


def is_count(key: str) -> bool:
    return key.endswith("/count")


def is_counter(key: str) -> bool:
    """Whether it tells where a run is, and not how it is doing."""
    return key == "step" or is_count(key) or key.endswith("skipped")


def is_recorded(key: str) -> bool:
    """Whether it is one of the norms of `record_norms`."""
    return "record_norms" in key and key.endswith("_norm")


def matching(keys: Collection[str], name: str) -> list[str]:
    """The keys that `name` picks as a full key or an ending, or failing that as a glob."""
    named = [key for key in keys if key == name or key.endswith(f"/{name}")]
    return named or [key for key in keys if fnmatch.fnmatchcase(key, name)]


def unknown(caller: str, name: str, keys: Iterable[str]) -> ValueError:
    known = list(dict.fromkeys(keys))
    known = known if len(known) < 40 else sorted(set(map(metric, known)))
    return ValueError(f"{caller}: the log has no {name!r}. It has {known}.")


def distinct_parts(keys: Sequence[str]) -> list[str]:
    """Each key without the beginning and the metric that all of them share."""
    paths = [key.split("/") for key in keys]
    if len(set(map(metric, keys))) == 1 and all(len(path) > 1 for path in paths):
        paths = [path[:-1] for path in paths]
    shortest = min(map(len, paths))
    differing = (i for i, parts in enumerate(zip(*paths)) if len(set(parts)) > 1)
    shared = min(next(differing, shortest), shortest - 1)
    return ["/".join(path[shared:]) for path in paths]


def short(key: str) -> str:
    return key.removeprefix("record_norms/")


def in_counting_order(key: str) -> list[int | str]:
    """Sorts layer 2 before layer 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", key))]


def run_labels(names: Sequence[object]) -> list[str]:
    """The names of runs as text. Rates are rounded, if that leaves them distinct."""
    rounded = [
        f"{name:.3g}" if isinstance(name, float | np.floating) else str(name) for name in names
    ]
    return rounded if len(set(rounded)) == len(names) else list(map(repr, names))
