"""Compiles a solver only once, although it runs the user's code afresh on every call.

`jax.jit` knows a function by its identity. So it compiles again for each new closure, and yet
misses a change in a global that an old function reads. Here a function is traced on every call,
which takes a twentieth as long as compiling, and is known by the program that it lowers to. The
arrays that it closes over are that program's inputs, so new data compiles nothing. Those that a
jitted function closes over are constants, which the program holds for as long as it is kept.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import jaxpr_as_fun

from optx._compile.jaxprs import Traced
from optx._config.arguments import is_staging, is_traced
from optx._versions import current_mesh

T = TypeVar("T")

_MOST_PROGRAMS = 16


def run_compiled(function: Callable[..., T], arrays: Sequence[Array] = ()) -> T:
    """`function(*arrays)`, through the program of an earlier call if that is the same."""
    traced = Traced(function, arrays)
    run: Any = jax.jit(jaxpr_as_fun(traced.jaxpr), keep_unused=True)
    args = traced.args
    if is_staging() or any(map(is_traced, args)):
        return traced.result(run(*args))
    if not traced.jaxpr.effects and _is_whole(text := run.lower(*args).as_text(), len(args)):
        types = *traced.jaxpr.in_avals, *traced.jaxpr.out_avals
        holder = _holder(hashlib.sha256(text.encode()).digest(), types, _places(args))
        # Only the executable is kept. A jaxpr holds functions, and all the data that they refer to.
        run = holder[0] = holder.get(0) or run.lower(*args).compile()
    # JAX may read a NumPy array in place, and the caller is free to refill it once we return.
    return traced.result(jax.block_until_ready(run(*args)))


def _places(args: Sequence[Any]) -> Hashable:
    """All that decides on which devices a program runs, which its text does not say."""
    committed = (x.sharding if getattr(x, "committed", False) else None for x in args)
    return *committed, jax.default_device.value, current_mesh()


def _is_whole(text: str, input_count: int) -> bool:
    """Whether a program's text says all that it does.

    It does not if it calls back into Python, or if JAX has moved constants out to further inputs.
    """
    (signature,) = re.findall(r"@main\(.*", text)
    return "callback" not in text and signature.count("%arg") == input_count


@functools.lru_cache(_MOST_PROGRAMS)
def _holder(digest: bytes, types: Hashable, places: Hashable) -> dict[int, Any]:
    return {}
