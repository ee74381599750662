"""Prints a row of the table for one compiled program, and checks its counts against limits."""

import time

import jax

from benchmarks.accelerators import hlo
from benchmarks.shared.layers import peak

# Bytes and memory are for each parameter. A count is compared with its limit as it is printed.
FORMATS = {
    "bytes": ".1f",
    "kernels": "d",
    "branches": "d",
    "loops": "d",
    "collectives": "d",
    "scratch": ".3f",
    "peak": ".2f",
}
HEADER = f"| Chip | Work | Library | {' | '.join(map(str.title, FORMATS))} | Compile, s |\n"
HEADER += "|---" * (len(FORMATS) + 4) + "|"


class Row:
    """`limits` gives the most that each count may be. `choose=max` counts costly branches."""

    def __init__(self, chip, work, library, program, choose=min, blank=(), **limits):
        self.chip, self.work, self.library = chip, work, library
        self.program, self.choose, self.blank, self.limits = program, choose, blank, limits

    def measure(self):
        """Prints the row, and returns a message for each count that is over its limit."""
        jax.clear_caches()
        began = time.process_time()
        compiled = self.program.compile(self.chip)
        seconds = time.process_time() - began

        counts = hlo.count(compiled.as_text(), self.choose)
        counts["scratch"] = compiled.memory_analysis().temp_size_in_bytes / self.program.parameters
        counts["peak"] = peak(compiled) / self.program.parameters
        counts["bytes"] /= self.program.parameters
        shown = {name: format(counts[name], spec) for name, spec in FORMATS.items()}
        shown |= dict.fromkeys(self.blank, "")
        cells = [
            x + (f" (≤ {self.limits[k]})" if k in self.limits else "") for k, x in shown.items()
        ]
        print("|", " | ".join([self.chip, self.work, self.library, *cells, f"{seconds:.0f}"]), "|")
        return [
            f"{self.chip}, {self.work}, {self.library}: {name} is {shown[name]}, over {limit}."
            for name, limit in self.limits.items()
            if float(shown[name]) > limit
        ]
