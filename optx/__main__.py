"""Checks optx against float64 NumPy, and times it, on the devices that JAX finds.

It prints a report to paste into a bug report, sends nothing anywhere, and exits with 1 if a check
fails.
"""

import argparse
import collections
import functools
import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable

import jax

import optx
from optx._check import checks, timing

say = functools.partial(print, flush=True)


# The user's environment may turn on JAX's debugging aids. They would stop the checks, some of which
# use NaN on purpose, or distort the timings.
@jax.disable_jit(False)
@jax.debug_nans(False)
@jax.debug_infs(False)
@jax.transfer_guard("allow")
def main(arguments: list[str]) -> int:
    """Prints the report, and returns the exit status."""
    argparse.ArgumentParser("python -m optx", description=__doc__).parse_args(arguments)
    versions = (f"{x} {importlib.metadata.version(x)}" for x in ("jax", "jaxlib", "numpy"))
    say(f"optx {optx.__version__}, {', '.join(versions)}")
    say(f"Python {platform.python_version()}, {platform.system()}, {platform.machine()}")
    for kind, count in collections.Counter(x.device_kind for x in jax.local_devices()).items():
        say(f"Devices: {count} x {kind}")

    say("\nRelative error against float64 NumPy")
    cases = checks.ONE_DEVICE | (checks.SEVERAL_DEVICES if jax.local_device_count() > 1 else {})
    passed = [_line(name, functools.partial(_checked, *x)) for name, x in cases.items()]

    width = timing.width_for(jax.local_devices()[0])
    say(f"\nA step on {timing.LAYERS * width * (width + 1):,} float32 parameters, on one device")
    passed += [_line(k, functools.partial(_timed, *x, width)) for k, x in timing.works().items()]

    say("\nAll passed." if all(passed) else f"\n{passed.count(False)} FAILED.")
    return 0 if all(passed) else 1


def _line(name: str, run: Callable[[], tuple[bool, str]]) -> bool:
    """Runs one check or timing, prints its line of the report, and returns whether it passed."""
    say(f"  {name:<26}", end="")
    try:
        passed, text = run()
    except Exception as error:  # report it, and go on with the other checks
        passed, text = False, f"{type(error).__name__}: {str(error)[:400]}"
    say(f"{'ok' if passed else 'FAILED':<8}{text}")
    return passed


def _checked(error_of: Callable[[], float], limit: float) -> tuple[bool, str]:
    error = error_of()
    return error <= limit, f"{error:.1e} (limit {limit:.0e})"


def _timed(tx: optx.GradientTransformation, passes: float, width: int) -> tuple[bool, str]:
    t = timing.measure(tx, passes, width)
    return True, (
        f"{1e3 * t.seconds:.3g} ms, {t.rate / 1e9:,.0f} GB/s, {t.rate / t.limit:.0%} of streaming; "
        f"compiled in {t.compile_seconds:.1f} s"
    )


if __name__ == "__main__":
    # JAX would otherwise take most of a GPU's memory when it starts.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    sys.exit(main(sys.argv[1:]))
