"""Builds are cached, and a cache that is damaged or unusable does no harm."""

import concurrent.futures
import functools
import shlex
import subprocess
import sys
import time
import types

import pytest

from optx._compile.native import build


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTX_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def answer(number=42):
    return build._library(f'extern "C" int answer() {{ return {number}; }}', ()).answer()


def test_a_second_use_builds_nothing_and_another_source_does(cache):
    assert answer() == 42
    (file,) = cache.iterdir()
    before = file.stat().st_ino
    assert answer() == 42 and file.stat().st_ino == before
    assert answer(7) == 7 and len(list(cache.iterdir())) == 2


def test_a_file_that_was_cut_off_is_built_again(cache, tmp_path, monkeypatch):
    answer()
    (file,), other = cache.iterdir(), tmp_path / "other"
    other.mkdir()
    (other / file.name).write_bytes(file.read_bytes()[:2000])
    monkeypatch.setenv("OPTX_CACHE_DIR", str(other))
    assert answer() == 42
    assert (other / file.name).read_bytes() == file.read_bytes()


def test_a_folder_that_cannot_be_written(cache):
    cache.touch()  # a file in its place stops root too
    assert answer() == 42


def test_builds_at_the_same_time(cache):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, [42] * 4)) == [42] * 4
    assert len(list(cache.iterdir())) == 1


def test_a_cache_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPTX_CACHE_DIR", ".")
    answer()
    monkeypatch.setattr(build, "_run", None)  # so that a second build would raise
    assert answer() == 42


def test_options_in_cxx_neither_hide_a_loop_nor_bring_fast_math(cache, monkeypatch):
    monkeypatch.setenv("CXX", shlex.join([*build.compiler(), "-ffast-math", "-fvisibility=hidden"]))
    source = (
        'volatile float zero; extern "C" int is_nan() { float x = zero / zero; return x != x; }'
    )
    assert build._library(source, ("-O2",)).is_nan() == 1


def test_threads_that_lower_at_once_share_one_driver(monkeypatch):
    def slow_build(*_):
        time.sleep(0.1)
        return types.SimpleNamespace(optx_run=None)

    registered = []
    monkeypatch.setattr(build, "_driver", functools.cache(build._driver.__wrapped__))
    monkeypatch.setattr(build, "_library", slow_build)
    monkeypatch.setattr("jax.ffi.pycapsule", id)
    monkeypatch.setattr("jax.ffi.register_ffi_target", lambda *x, **_: registered.append(x))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        drivers = list(pool.map(lambda _: build.driver(), range(4)))
    assert len(registered) == len(set(map(id, drivers))) == 1


PROGRAM = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, numpy as np, optx
tx = optx.fused(optx.chain(optx.clip_by_global_norm(1.0), optx.sgd(0.1)))
params = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
print(hashlib.sha256(np.asarray(jax.jit(tx.step)(params, params, tx.init(params))[0])).hexdigest())
"""


@pytest.mark.full  # test_many_leaves_and_chunks_in_place runs on several threads
@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity")
def test_the_number_of_threads_changes_no_bit():
    runs = {subprocess.check_output([sys.executable, "-c", PROGRAM, n]) for n in ("1", "64")}
    assert len(runs) == 1


@pytest.mark.parametrize("inside", ["", "mine"])
def test_a_folder_that_others_can_write_is_never_used(cache, monkeypatch, inside):
    monkeypatch.setenv("OPTX_CACHE_DIR", str(cache / inside))
    answer()
    cache.chmod(0o777)
    loaded, load = [], build._load
    monkeypatch.setattr(build, "_load", lambda file: loaded.append(file) or load(file))
    assert (answer(), answer(7)) == (42, 7)
    assert len(list(cache.rglob("*.so"))) == 1 and not any(cache in x.parents for x in loaded)


def test_a_relative_xdg_folder_is_ignored(tmp_path, monkeypatch):
    monkeypatch.delenv("OPTX_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "~/other")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert build._cache() == tmp_path.resolve() / ".cache/optx"


def test_a_file_that_another_host_has_stored_is_left_alone(cache):
    first = build._store(b"loop", build._cache(), "key").stat().st_ino
    assert build._store(b"loop", build._cache(), "key").stat().st_ino == first


LATE_THREAD = """
import threading, jax, optx
tx, params = optx.fused(optx.sgd(0.5)), jax.numpy.ones(3)
def train():
    threading.main_thread().join()
    print(jax.jit(tx.step)(params, params, tx.init(params))[0])
threading.Thread(target=train).start()
"""


@pytest.mark.full
def test_a_thread_that_outlives_the_main_one():
    assert subprocess.check_output([sys.executable, "-c", LATE_THREAD]).strip() == b"[0.5 0.5 0.5]"
