"""Arrays in host memory."""

import jax
from jax import Array

from optx._config.arguments import is_traced


def is_on_host(x: Array) -> bool:
    return getattr(jax.typeof(x), "memory_space", None) == jax.memory.Space.Host


def on_device(x: Array) -> Array:
    """`x`, brought over if it is in host memory, where nothing can be computed."""
    return _moved(x, jax.memory.Space.Device) if is_on_host(x) else x


def on_host(x: Array) -> Array:
    return x if is_on_host(x) else _moved(x, jax.memory.Space.Host)


def _moved(x: Array, space: object) -> Array:
    # With `src`, a derivative knows the way back.
    return jax.device_put(x, space, src=jax.typeof(x).memory_space if is_traced(x) else None)
