"""Compiles the C++ of `fused` with the system's compiler, and caches the libraries.

There are two kinds of library. The *driver* is built once, and is the only one that XLA knows of.
Each *loop* is registered with the driver, which calls it by name.

Loading a library runs its code, so the cache is used only if no other user can write to it. Without
a cache, each process builds what it needs in a temporary folder.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import pathlib
import shlex
import stat
import subprocess
import tempfile
import threading

import jax
import jaxlib

TARGET = "optx_fused"  # the driver's name in a compiled step

_HERE = pathlib.Path(__file__).parent
# The last two undo options that `CXX` may bring along.
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-w", "-fvisibility=default", "-fno-fast-math")
# Unlike fast-math, these flags change neither a result nor the order of any arithmetic.
_LOOP_FLAGS = (
    *("-O2", "-funroll-loops", "-march=native", "-fopenmp-simd", "-fwrapv"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"),
)
_DRIVER_LOCK = threading.Lock()


class BuildError(Exception):
    """Loops cannot be built on this system, or there is no compiler, or it failed."""


def driver() -> ctypes.CDLL:
    """Builds the driver if need be, and registers it with XLA."""
    # Two threads must not both load it. XLA would call one copy, and the loops that were registered
    # with the other would be missing.
    with _DRIVER_LOCK:
        return _driver()


@functools.cache
def _driver() -> ctypes.CDLL:
    library = _library((_HERE / "driver.cc").read_text(), ("-O1", f"-I{jax.ffi.include_dir()}"))
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.optx_run), platform="cpu")
    return library


@functools.cache
def load_loop(source: str) -> str:
    """Builds a loop if need be, and returns the name by which the driver knows it."""
    name = _digest(source.encode())
    widest = ["-mprefer-vector-width=512"] if b"__AVX512F__" in identify(compiler()) else []
    loop = _library(source, (*_LOOP_FLAGS, *widest)).optx_loop
    driver().optx_add_loop(name.encode(), loop)
    return name


def compiler() -> tuple[str, ...]:
    """The command that runs the C++ compiler, from `CXX` if that is set."""
    # The flags, the quoting of `CXX` and the cache's test of who owns a file all assume POSIX.
    if not hasattr(os, "geteuid"):
        raise BuildError("its loops need a POSIX system. On Windows, use WSL")
    try:
        return tuple(shlex.split(os.environ.get("CXX", ""))) or ("c++",)
    except ValueError as error:
        raise BuildError(f"CXX is not a command: {error}") from None


@functools.cache
def identify(command: tuple[str, ...]) -> bytes:
    """The compiler's predefined macros, which name its version and this processor's features."""
    return _run([*command, "-march=native", "-dM", "-E", "-x", "c++", "-"], "")


def _library(source: str, flags: tuple[str, ...]) -> ctypes.CDLL:
    """Loads the library for `source` from the cache, or else builds it."""
    command, header = compiler(), (_HERE / "loop.h").read_text()
    inputs = source, header, command, _FLAGS, flags, identify(command), jaxlib.__version__
    key = _digest(repr(inputs).encode())
    # Loading a file that was cut off would crash the process, so each is named for its contents.
    with contextlib.suppress(OSError):
        for file in filter(_is_private, _cache().glob(f"{key}-*.so")):
            if file.stem == f"{key}-{_digest(file.read_bytes())}":
                return _load(file)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            built = pathlib.Path(scratch, f"{key}.so")
            options = *_FLAGS, *flags, f"-I{_HERE}", "-x", "c++", "-", "-o", str(built)
            _run([*command, *options], source)
            # If the cache cannot be written, load the library from where it was built.
            with contextlib.suppress(OSError):
                return _load(_store(built.read_bytes(), _cache(), key))
            return _load(built)
    except OSError as error:
        raise BuildError(f"the build could not be loaded: {error}") from None


def _load(file: pathlib.Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(file.absolute()))  # a bare name would be sought among system libraries


def _cache() -> pathlib.Path:
    """The cache folder. It raises `OSError` if there is none, or if others could write to it."""
    users = os.environ.get("XDG_CACHE_HOME", "")
    users = users if os.path.isabs(users) else os.path.expanduser("~/.cache")
    cache = pathlib.Path(os.path.expanduser(os.environ.get("OPTX_CACHE_DIR") or f"{users}/optx"))
    if str(cache).startswith("~"):
        raise FileNotFoundError("there is no home folder")
    (cache := cache.resolve()).mkdir(0o700, parents=True, exist_ok=True)
    # In a sticky folder, such as /tmp, nobody can replace another's entry.
    if not _is_private(cache) or not all(_is_private(x, stat.S_ISVTX) for x in cache.parents):
        raise PermissionError(f"others can write to {cache}")
    return cache


def _is_private(path: pathlib.Path, unless: int = 0) -> bool:
    """Whether only this user or root can write to `path`.

    Others may have write permission if the mode has the bit `unless`.
    """
    info = path.lstat()
    is_shared = info.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not info.st_mode & unless
    return info.st_uid in (0, os.geteuid()) and not is_shared


def _store(contents: bytes, cache: pathlib.Path, key: str) -> pathlib.Path:
    """Adds a library to the cache in one atomic step, since processes may share the folder."""
    target = cache / f"{key}-{_digest(contents)}.so"
    with tempfile.TemporaryDirectory(dir=cache) as scratch:  # a full disk leaves nothing behind
        file = pathlib.Path(scratch, key)
        file.write_bytes(contents)
        file.chmod(0o600)
        try:
            # Unlike a rename, a link never replaces a file that another host may have loaded.
            target.hardlink_to(file)
        except FileExistsError:
            if not _is_private(target) or target.read_bytes() != contents:
                file.replace(target)
    return target


def _run(command: list[str], source: str) -> bytes:
    try:
        return subprocess.run(
            command, input=source.encode(), capture_output=True, check=True
        ).stdout
    except OSError:
        name = os.environ.get("CXX") or command[0]  # as written, with any backslashes
        raise BuildError(
            f"there is no C++ compiler '{name}'. Install one, or name it in CXX"
        ) from None
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip()[:500]
        raise BuildError(f"{command[0]} failed with status {error.returncode}: {said}") from None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
