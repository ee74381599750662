"""A rule's state for one leaf: wide, in 16 bits, or as 8-bit codes beside their scales.

A rule reads and assigns float32 values through `Slots`, and never sees how they are stored.
"""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from optx._arrays import codes
from optx._arrays.arithmetic import clamp, keep_within, refusing_derivative, square
from optx._arrays.dtypes import cast, largest, widen
from optx._arrays.sharding import full_like, on_device
from optx._arrays.storage import narrowed
from optx._config.arguments import Scalar, Tree, is_traced
from optx._stored import PickledByName
from optx._trees.leaves import is_none, is_trainable

# The arrays that hold one leaf's slots. An 8-bit slot `mu` has a second array, `mu_scale`.
Stored: TypeAlias = dict[str, Array]
SCALE_SUFFIX = "_scale"
_KEY_STRIDE = 0x6A09E667  # between the keys of one leaf's slots; any large odd number
_FAST_DECAY = 0.98
_CODES_HAVE_NO_DERIVATIVE = (
    "A step with int8 state cannot be differentiated, since its integers carry no derivative to "
    "the next step. Leave state_dtype out, or stop the gradient of the step's inputs."
)
_ROUNDING_SWAMPS_DERIVATIVE = (
    "The decay of a 16-bit moment cannot be differentiated, since that divides its rounding error "
    "by 1 - decay. Leave state_dtype and mu_dtype out, or stop the gradient of the decay."
)


def encode(name: str, x: Array, dtype: DTypeLike, key: Array | None) -> Stored:
    """The arrays that store slot `name` in `dtype`, where uint8 is for values that are squares."""
    if not is_trainable(x):  # a count or a flag
        return {name: x}
    if dtype == jnp.float16:
        # As in 8 bits, what is out of range is stored smaller. Rounding a tiny value up at random
        # would divide noise by a tiny, exact denominator.
        is_tiny = abs(x) < float(jnp.finfo(dtype).smallest_subnormal)
        x = jnp.where(is_tiny, 0, jnp.where(jnp.isinf(x), x, clamp(x, largest(dtype))))
    if not jnp.issubdtype(dtype, jnp.integer):
        return {name: narrowed(x, dtype, key)}
    scale, key = codes.exact_scale(x), jnp.uint32(0) if key is None else key
    return {name: codes.quantize(x, scale, dtype, key), name + SCALE_SUFFIX: scale}


def filled(name: str, template: Array, fill: ArrayLike, dtype: DTypeLike) -> Stored:
    """Like `encode`, for an array of one value that is shaped and sharded like `template`."""
    stored = encode(name, cast(fill, template.dtype), dtype, jnp.uint32(0))
    stored[name] = full_like(cast(template, dtype), stored[name])
    if (scale := name + SCALE_SUFFIX) in stored:
        blocks = jnp.sum(template, codes.block_axis(template.shape), keepdims=True)
        stored[scale] = full_like(cast(blocks, jnp.bfloat16), stored[scale])
    return stored


def decode(name: str, stored: Stored) -> Array:
    if is_coded(name, stored):
        return codes.dequantize(stored[name], stored[name + SCALE_SUFFIX])
    return widen(stored[name]) if is_trainable(stored[name]) else stored[name]


def decode_tree(name: str, trees: dict[str, Tree]) -> Tree:
    """Slot `name` of every leaf, as it is stored, except that codes give way to their values."""
    if name + SCALE_SUFFIX not in trees:
        return trees[name]
    leaves, structure = jax.tree.flatten(trees[name], is_none)
    scales = jax.tree.leaves(trees[name + SCALE_SUFFIX], is_none)
    values = (
        codes.dequantize(on_device(x), on_device(jnp.asarray(scale)))
        if isinstance(scale, Array | np.ndarray) and x.dtype in (jnp.int8, jnp.uint8)
        else x
        for x, scale in zip(leaves, scales)
    )
    return jax.tree.unflatten(structure, values)


def is_coded(name: str, stored: Stored) -> bool:
    return stored[name].dtype in (jnp.int8, jnp.uint8) and name + SCALE_SUFFIX in stored


def slot_names(stored: Stored) -> list[str]:
    return sorted(
        stored.keys() - {name + SCALE_SUFFIX for name in stored if is_coded(name, stored)}
    )


class Slots(metaclass=PickledByName):
    """The type of the `slots` that a `Rule`'s methods get: one leaf's state, by attribute or name.

    What is assigned is stored at once, and reading it back gives the stored value in float32 or
    wider. So the step needs no wide copy of 16- or 8-bit state.

    Examples:
        >>> def average(slots: optx.Slots, g: jax.Array) -> jax.Array:
        ...     slots.mu = 0.9 * slots.mu + 0.1 * g
        ...     return slots["mu"]
    """

    _stored: Stored
    _values: dict[str, Array]
    _key: Array | None  # None when every slot is wide
    # Under a guard, whether the step counts. An overflow is then stored as a finite value.
    _step_ok: Array | None
    _t: Array | float  # the step, from 1

    def __init__(
        self,
        stored: Stored,
        key: Array | None = None,
        step_ok: Array | None = None,
        t: Array | float = 1,
    ) -> None:
        values = {name: decode(name, stored) for name in slot_names(stored)}
        vars(self).update(_stored=dict(stored), _values=values, _key=key, _step_ok=step_ok, _t=t)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> Array:
        if name not in self:
            raise AttributeError(f"There is no slot {name!r}; slots() gave {list(self._values)}.")
        return self._values[name]

    def __setitem__(self, name: str, value: Array) -> None:
        value = self._checked(name, value)
        self._keep(name, value, encode(name, value, self._stored[name].dtype, self._key_for(name)))

    def __getattr__(self, name: str) -> Array:
        return self[name]

    def __setattr__(self, name: str, value: Array) -> None:
        self[name] = value

    def update_moment(
        self,
        name: str,
        x: Array,
        decay: Scalar,
        weight: ArrayLike | None = None,
        *,
        squared: bool = False,
    ) -> Array:
        """Sets a slot to `decay*slot + weight*x`, by default with `1 - decay`, and returns it.

        Assigning that sum does the same. But in 8 bits it takes one more pass over memory, to find
        the new scales, which here follow from the old ones and from `x`. With `squared`, `|x|²`
        takes the place of `x`, and two moments of one `x` share their look at it.
        """
        if is_traced(decay) and name in self and self._stored[name].dtype.itemsize == 2:
            decay = refusing_derivative(decay, _ROUNDING_SWAMPS_DERIVATIVE)
        root, x = x, square(x) if squared else x
        weight = 1 - decay if weight is None else weight
        value, key = decay * self[name] + weight * x, self._key_for(name)
        if key is None or not is_coded(name, self._stored) or jnp.shape(x) != value.shape:
            self[name] = value
            return self[name]
        value, dtype = self._checked(name, value), self._stored[name].dtype
        peak = square(codes.rough_peak(root)) if squared else codes.rough_peak(x)
        scale = codes.moving_scale(self._stored[name + SCALE_SUFFIX], peak, decay, weight, key)
        scale = self._unless_skipped(
            name + SCALE_SUFFIX, scale
        )  # first, so that all read one scale
        newest, lowest = cast(weight * x, value.dtype), codes.lowest_value(scale, dtype)
        kept = value
        if dtype == jnp.int8:
            # Each step may be under the lowest rung though the average is heading far above it.
            is_heading_up = abs(newest) >= (1 - decay) * cast(lowest, value.dtype)
            # A fast one first lets its bias correction fade, which would magnify that rung.
            may_rise = (decay > _FAST_DECAY) | (self._t * (1 - decay) >= 1)
            kept = codes.onto_ladder(value, lowest, is_heading_up & may_rise, key)
        new, self._stored[name + SCALE_SUFFIX] = (
            {name: codes.quantize(kept, scale, dtype, key)},
            scale,
        )
        # An element too small for its block has no memory, but can still follow the newest `x`.
        self._keep(name, value, new, jnp.where(abs(newest) < lowest, newest, 0))
        return self[name]

    def _key_for(self, name: str) -> Array | None:
        offset = list(self._values).index(name) * _KEY_STRIDE % 2**32
        return None if self._key is None else self._key + np.uint32(offset)

    def _checked(self, name: str, value: Array) -> Array:
        old, dtype = self[name], self._stored[name].dtype
        if jnp.shape(value) != old.shape:
            raise ValueError(
                f"Slot {name!r} has shape {old.shape}, not {jnp.shape(value)}. For one shaped like "
                "the parameter, slots() must give a Python number or an array of that shape."
            )
        value = cast(value, old.dtype)
        if is_coded(name, self._stored):
            value = refusing_derivative(value, _CODES_HAVE_NO_DERIVATIVE)
        if self._step_ok is None or not is_trainable(value):
            return value
        return keep_within(value, largest(dtype if dtype == jnp.bfloat16 else old.dtype))

    def _unless_skipped(self, key: str, new: Array) -> Array:
        return new if self._step_ok is None else jnp.where(self._step_ok, new, self._stored[key])

    def _keep(self, name: str, value: Array, new: Stored, for_zero: Array | None = None) -> None:
        # A skipped step is undone here, so that the update reads the stored array and not a copy.
        self._stored.update({key: self._unless_skipped(key, x) for key, x in new.items()})
        read_back = decode(name, self._stored)
        if is_coded(name, self._stored):
            if for_zero is not None and self._stored[name].dtype == jnp.int8:
                read_back = jnp.where(self._stored[name] == 0, for_zero, read_back)
            read_back = cast(read_back, value.dtype)
        elif self._stored[name].dtype == jnp.float16:
            read_back = value  # this step at least sees what is out of range, as in Optax
        self._values[name] = read_back
