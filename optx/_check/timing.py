"""Times an optimizer step, and compares it with how fast the device can stream memory.

A step is limited by memory bandwidth, so a loop that only reads and writes arrays shows the best
rate that it could reach. `python -m optx` and the benchmarks both use this module.
"""

import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import optx

LAYERS = 24
# The fewest reads and writes of a parameter-sized array that a step of each optimizer needs. The
# fraction is for lookahead, which touches its slow weights on one step in five.
PASSES = {"AdamW": 7, "clip + AdamW": 8, "guarded recipe": 8 + 2 + 2 / 5}
STREAMING_PASSES = 6
_COPIES = 16  # an upper bound on the copies of the parameters that a timing holds at once


class Timing(NamedTuple):
    seconds: float  # for one step
    rate: float  # the bytes that the step must move, per second
    limit: float  # the bytes that the streaming loop moves, per second
    compile_seconds: float


def works() -> dict[str, tuple[optx.GradientTransformation, float]]:
    """The optimizers to time, by name, each with its entry in `PASSES`."""
    adamw = optx.adamw(1e-3, weight_decay=0.1)
    clipped = optx.chain(optx.clip_by_global_norm(1.0), adamw)
    recipe = optx.skip_nonfinite(
        optx.chain(clipped, optx.lookahead(sync_period=5), optx.ema(0.999))
    )
    return dict(zip(PASSES, zip((adamw, clipped, recipe), PASSES.values())))


def width_for(device: Any) -> int:
    """The width of the square layers to time on `device`.

    They should be too large for the caches, yet take at most a quarter of the memory.
    """
    memory, widest = (device.memory_stats() or {}).get("bytes_limit"), 2304
    if not memory:  # A CPU reports no limit, so ask the system. Windows has no `sysconf`.
        known = hasattr(os, "sysconf")
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 2**32
        widest = 1024
    return min(math.isqrt(memory // (4 * _COPIES * 4 * LAYERS)) // 128 * 128, widest)


def measure(tx: optx.GradientTransformation, passes: float, width: int) -> Timing:
    """Times a jitted step of `tx` on `LAYERS` dense layers, in turns with the streaming loop."""
    keys = jax.random.split(jax.random.key(0), (2, LAYERS, 2))
    shapes = (width, width), (width,)
    params, grads = (
        [jax.random.uniform(key, shape, "float32") for x in own for key, shape in zip(x, shapes)]
        for own in keys
    )
    size, stream = sum(x.nbytes for x in params), streaming(params)
    held = [(params, tx.init(params))]  # each call donates this pair, and puts the new one here
    step = jax.jit(lambda grads, carry: tx.step(grads, *carry), donate_argnums=1)
    began = time.perf_counter()
    compiled = step.lower(grads, held[0]).compile()
    compile_seconds = time.perf_counter() - began

    def advance() -> Any:
        held.append(compiled(grads, held.pop()))
        return held[0]

    times, _ = sample({"step": advance, "stream": stream}, calls=5, seconds=4)
    if not all(jnp.isfinite(x).all() for x in held[0][0]):
        raise FloatingPointError("the parameters are no longer finite")
    own, limit = (float(np.median(x)) for x in times.values())
    return Timing(own, passes * size / own, STREAMING_PASSES * size / limit, compile_seconds)


def sample(
    steps: Mapping[str, Callable[[], Any]], calls: int, seconds: float = 10, least_rounds: int = 5
) -> tuple[dict[str, np.ndarray], dict[str, list[float]]]:
    """Times each of `steps` in rounds of `calls` calls, for about `seconds` in all.

    The steps take turns, so that other load on the machine slows them all alike.

    Returns:
        Two dicts with a value for each step and round: the seconds that a call took, and the
        number of CPU cores that it kept busy.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    busy: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        jax.block_until_ready(step())
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < least_rounds or (rounds < 200 and time.perf_counter() < deadline):
        rounds += 1
        for name, step in steps.items():
            time.sleep(0.01)  # let the threads of the previous step stop spinning
            began, used = time.perf_counter(), time.process_time()
            for _ in range(calls - 1):  # as in training, the host runs ahead of the device
                step()
            jax.block_until_ready(step())
            elapsed = time.perf_counter() - began
            times[name].append(elapsed / calls)
            busy[name].append((time.process_time() - used) / elapsed)
    return {name: np.array(x) for name, x in times.items()}, busy


def streaming(params: list[Array]) -> Callable[[], list[Array]]:
    """Returns a step that reads and writes each of three copies of `params` once, in place."""
    scale = jax.jit(lambda xs: [1.0001 * x for x in xs], donate_argnums=0)
    held = [[jnp.copy(p) for p in params * (STREAMING_PASSES // 2)]]

    def step() -> list[Array]:
        held.append(scale(held.pop()))
        return held[0]

    return step
