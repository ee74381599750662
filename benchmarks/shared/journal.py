"""Remembers finished runs on disk, so that a long benchmark can be stopped and resumed."""

import hashlib
import json
import pathlib
from collections.abc import Callable
from typing import Any

from benchmarks.shared.transformer import Corpus


class Journal:
    def __init__(self, name: str, corpus: Corpus, steps: int) -> None:
        text = hashlib.sha256(corpus.train.tobytes()).hexdigest()[:8]
        self._path = pathlib.Path(".cache") / f"{name}-{text}-{steps}.json"
        self._path.parent.mkdir(exist_ok=True)
        self._runs = json.loads(self._path.read_text()) if self._path.exists() else {}
        print(f"{len(self._runs)} finished runs in {self._path}; delete it to start again.")

    def run(self, key: str, function: Callable[..., Any], *args: Any) -> Any:
        if key not in self._runs:
            print(f"running {key}", flush=True)
            self._runs[key] = function(*args)
            partial = self._path.with_suffix(".partial")
            partial.write_text(json.dumps(self._runs))
            partial.replace(self._path)
        return self._runs[key]
