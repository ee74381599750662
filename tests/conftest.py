"""Configures JAX for the tests, and runs those that ask for it on each entry of the catalogue."""

import fnmatch
import gc
import os
import pathlib

import jax
import jax.export  # JAX 0.5.3 does not load it by itself
import matplotlib
import pytest

from optx._versions import NeedsNewerJax
from tests.versions import IS_OLD, enable_x64

# The arrays here are tiny, so the time goes into compiling. These flags make the machine code
# cheaper to produce. `make test-optimised` runs tests on the code that users get.
FLAGS = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):  # later versions have only the slower emitters
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS))
# The tests need four devices, which any CPU can imitate, and each worker would take most of a GPU's
# memory. The variable is for the processes that tests start.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_traceback_in_locations_limit", 0)
matplotlib.use("Agg")
# Tracing makes millions of objects that JAX's caches keep alive, and each collection visits them.
gc.set_threshold(100_000, 50, 100)

COMPILATIONS = []
MAPPINGS = pathlib.Path("/proc/self/maps")


def _count_compilation(event, seconds, **_):
    if event.endswith("backend_compile_duration"):
        COMPILATIONS.append(event)


def pytest_addoption(parser):
    parser.addoption("--entries", help="test only these entries of the catalogue, as in adam,soap")


def pytest_configure(config):
    """Workers and later runs share what is compiled. `--cache-clear` starts afresh."""
    if hasattr(config, "cache"):
        os.environ["OPTX_CACHE_DIR"] = str(config.cache.mkdir("loops"))
        # On a CPU, a program with a loop can give wrong numbers once JAX 0.5.3 has read it back.
        if not IS_OLD:
            jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("programs")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.monitoring.register_event_duration_secs_listener(_count_compilation)


def pytest_sessionfinish():
    """Hides what is still alive from the garbage collections that pytest runs as it exits.

    JAX's caches make those so slow that xdist interrupts the worker, which prints a traceback.
    """
    gc.freeze()


def _selected_entries(only=None, skip=None, where=lambda tx: True):
    """Entries that have the tag `only`, lack the tag `skip`, and for which `where(tx)` holds."""
    from tests import catalog

    return [
        name
        for name, make in catalog.ALL.items()
        if (only is None or getattr(catalog.tags_of(name), only))
        and (skip is None or not getattr(catalog.tags_of(name), skip))
        and where(make(catalog.RATE))
    ]


def pytest_generate_tests(metafunc):
    """A test that takes `make`, `tx` or `tags` runs on each entry of the catalogue.

    `make test` keeps only the representatives, unless the test is marked as cheap.
    """
    if "entry" in metafunc.fixturenames:
        from tests import catalog  # once JAX is configured

        mark = metafunc.definition.get_closest_marker("catalog")
        options = mark.kwargs if mark else {}
        names = _selected_entries(**{k: x for k, x in options.items() if k != "cheap"})
        quick = [x for x in names if options.get("cheap") or x in catalog.REPRESENTATIVES]
        assert quick, "no representative is left to test"
        cases = [pytest.param(x, marks=() if x in quick else pytest.mark.full) for x in names]
        metafunc.parametrize("entry", cases)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Of a test marked `quick(*globs)`, the cases whose id matches no glob are marked `full`."""
    items = yield
    if isinstance(items, list) and items and (mark := items[0].get_closest_marker("quick")):
        ids, kept = [item.callspec.id for item in items], set()
        for glob in mark.args:
            matches = fnmatch.filter(ids, glob)
            assert matches, f"{items[0].originalname} has no case like {glob!r}, only {ids}"
            kept.update(matches)
        for item in items:
            if item.callspec.id not in kept:
                item.add_marker(pytest.mark.full)
    return items


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skips a test of a feature that optx refuses on this version of JAX."""
    try:
        return (yield)
    except NeedsNewerJax as error:
        pytest.skip(str(error))


def pytest_collection_modifyitems(config, items):
    """Runs all the tests of one entry together, while JAX still holds what they share."""

    def entry_of(item):
        return getattr(getattr(item, "callspec", None), "params", {}).get("entry", "")

    if chosen := config.getoption("entries"):
        items[:] = [item for item in items if entry_of(item) in chosen.split(",")]
    items.sort(key=entry_of)


@pytest.fixture
def make(entry):
    from tests import catalog

    return catalog.ALL[entry]


@pytest.fixture
def tx(make):
    from tests import catalog

    return make(catalog.RATE)


@pytest.fixture
def tags(entry):
    from tests import catalog

    return catalog.tags_of(entry)


@pytest.fixture(autouse=True)
def _forget_compiled_programs():
    """Thousands of live executables exhaust the 65,530 mappings that Linux allows a process."""
    yield
    if len(COMPILATIONS) > 50:
        COMPILATIONS.clear()
        if MAPPINGS.exists() and MAPPINGS.read_bytes().count(b"\n") > 40_000:
            jax.clear_caches()
            gc.collect()


@pytest.fixture
def x64():
    with enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that grows by one whenever JAX asks for a program that it does not have in memory."""
    COMPILATIONS.clear()
    return COMPILATIONS
