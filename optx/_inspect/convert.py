"""Turns an array of an old state into one of a new state: its storage, its size and its devices.

Matching sees an 8-bit slot as one float array, so it need not know how either side stores it.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from optx._arrays import codes
from optx._arrays.host import on_device
from optx._arrays.slots import SCALE_SUFFIX, encode
from optx._config.arguments import is_traced
from optx._core.records import DECLARATIONS
from optx._inspect.parts import Coded, Part, Source, Value
from optx._trees.paths import Path


def with_codes_joined(part: Part) -> Part:
    """`part` with one entry for each 8-bit slot, in place of its codes and their scales."""
    arrays = dict(part.arrays)
    for keys in part.slots().values():
        for name, key in keys.items():
            scale_key, own = keys.get(name + SCALE_SUFFIX), part.arrays[key]
            if scale_key and getattr(own.value, "dtype", None) in (jnp.int8, jnp.uint8):
                scale = arrays.pop(scale_key)
                arrays[key] = Source(Coded(own.value, scale.value), own.paths + scale.paths)
    return replace(part, arrays=arrays)


def resizable(part: Part) -> Part:
    """`part`, ready to take its parameter-shaped arrays from ones of another size."""
    keys = set(part.arrays)
    if isinstance(part.kind, type):
        declared = DECLARATIONS[part.kind]
        keys = {key for key in keys if key and key[0] in (*declared.trees, declared.slots)}
        # A part of an orthogonal basis is no basis, and the moments are expressed in it.
        keys -= {key for key in keys if key[0] == "slots" and key[1].startswith("basis_")}
    return replace(part, resizes=frozenset(keys))


def converted(old: Value, target: Source) -> dict[Path, ArrayLike]:
    """The arrays that hold `old` in the place of `target`, by their paths."""
    new = target.value
    if not isinstance(new, Coded):
        return {target.paths[0]: _placed(_resized(_values(old), new), new)}
    if isinstance(old, Coded) and (old.shape, old.codes.dtype) == (new.shape, new.codes.dtype):
        pair = old.codes, old.scale
    else:
        values = _fetched(_resized(_values(old), new))
        pair = _encoded(values, new.codes.dtype, new.scale.shape)
    return dict(zip(target.paths, map(_placed, pair, (new.codes, new.scale))))


def _fetched(x: ArrayLike) -> Array:
    return on_device(x) if isinstance(x, Array) else jnp.asarray(x)


def _values(x: Value) -> ArrayLike:
    return _decoded(_fetched(x.codes), _fetched(x.scale)) if isinstance(x, Coded) else x


_decoded = jax.jit(codes.dequantize)


@jax.jit(static_argnums=(1, 2))
def _encoded(x: Array, dtype: DTypeLike, scale_shape: tuple[int, ...]) -> tuple[Array, Array]:
    stored = encode("x", x.astype(jnp.float32), dtype, None)
    if stored["x" + SCALE_SUFFIX].shape == scale_shape:
        return stored["x"], stored["x" + SCALE_SUFFIX]
    # The state is stacked, as for `pmap`, and each replica has blocks of its own.
    return jax.vmap(lambda row: _encoded(row, dtype, scale_shape[1:]))(x)


def _resized(old: ArrayLike, new: Value) -> ArrayLike:
    """`new`, with the values of `old` at the indices that both have."""
    if np.shape(old) == np.shape(new):
        return old
    if isinstance(new.codes if isinstance(new, Coded) else new, jax.ShapeDtypeStruct):
        raise TypeError(
            "carry_over: resize=True fills a leaf up from new_state, which holds only shapes. "
            "Pass tx.init(params)."
        )
    shared = tuple(slice(min(sizes)) for sizes in zip(np.shape(old), np.shape(new)))
    fresh = _values(new)
    if is_traced(old) or is_traced(fresh):
        fresh = _fetched(fresh)
        return fresh.at[shared].set(_fetched(old)[shared].astype(fresh.dtype))
    # On the host, since the old size need not divide among the new devices, nor the new the old.
    result = np.array(fresh)
    result[shared] = np.asarray(old)[shared]
    return result


def _placed(old: ArrayLike, new: ArrayLike) -> ArrayLike:
    """A copy, since the old state may be donated later, with the dtype and devices of `new`."""
    if not isinstance(new, jax.Array):
        return old
    if isinstance(old, jax.Array):
        value: ArrayLike = jnp.array(on_device(old), new.dtype)
    else:
        value = np.array(old, new.dtype)  # so that no one device has to hold all of it
    if is_traced(new) or not new.committed:
        return jnp.asarray(value)
    return jax.device_put(value, new.sharding)
