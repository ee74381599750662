"""Prints counts from programs compiled for an H100 or a TPU v5e, and fails if one is too high."""

import argparse
import sys

from benchmarks.accelerators import averages, elementwise, long_runs, matrices, memory
from benchmarks.accelerators.chips import CHIPS
from benchmarks.accelerators.table import HEADER

# Each module has the functions `h100` and `v5e`, which yield its rows for that chip.
SECTIONS = (elementwise, matrices, long_runs, averages, memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chip", choices=CHIPS)
    parser.add_argument("--only", default="", help="rows whose 'work, library' has these words")
    args = parser.parse_args()
    rows = [
        row
        for section in SECTIONS
        for row in getattr(section, args.chip)()
        if args.only in f"{row.work}, {row.library}"
    ]
    if not rows:
        print(f"No row for {args.chip} has {args.only!r}.")
        return
    sys.stdout.reconfigure(line_buffering=True)
    print("Counted, not timed. Bytes, read plus written, and memory are for each parameter.\n")
    print(HEADER)
    faults = [fault for row in rows for fault in row.measure()]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
