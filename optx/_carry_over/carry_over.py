"""`carry_over`: fills a fresh state from an old one, after a change of chain, model or library.

The other modules of this package decide which old array continues in which new one. This module
calls them, and then converts each array to the dtype, size and devices of its new place.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from optx._arrays import codes
from optx._arrays.dtypes import standard_promotion
from optx._arrays.sharding import on_device
from optx._arrays.slots import SCALE_SUFFIX, encode
from optx._carry_over.from_torch import from_torch, is_state_dict
from optx._carry_over.matching import match
from optx._carry_over.parts import Coded, Part, Source, Value, find_parts, used_paths
from optx._carry_over.problems import Note, find_problems
from optx._carry_over.succession import continue_schedules
from optx._config.arguments import Tree, is_traced
from optx._core.records import DECLARATIONS
from optx._stored import stored
from optx._trees.leaves import Path, flatten_with_paths
from optx._versions import within_reach, without_mesh

_OLD_ROUTES = (
    " If the run began with Optax's muon, or with optx's before 0.3, give muon its old "
    "routes: muon_weight_dimension_numbers='2d'."
)


@stored
class Report(NamedTuple):
    """What `carry_over` did with each array, by its `/`-joined path."""

    kept: list[str]  # in the new state, with the old value
    fresh: list[str]  # in the new state, as init made it
    dropped: list[str]  # in the old state only
    notes: tuple[str, ...] = ()  # the ways in which the new run will differ from the old

    def __str__(self) -> str:
        lines = [f"kept {len(self.kept)}, fresh {len(self.fresh)}, dropped {len(self.dropped)}"]
        lines += [f"  fresh    {path}" for path in self.fresh]
        lines += [f"  dropped  {path}" for path in self.dropped]
        return "\n".join([*lines, *self.notes])


def carry_over(
    old_state: Tree,
    new_state: Tree,
    resize: bool = False,
    *,
    strict: bool = True,
    convert: Callable[[list[Any]], Tree] | None = None,
) -> tuple[Tree, Report]:
    """Fills a fresh state with what still fits from an old one, which may be Optax's or torch's.

    Arrays are matched by link name, path and shape. A link is still found after a wrapper or a
    `partition` is put around it or taken away. A leaf's slots move together or not at all, and are
    converted if `state_dtype` has changed. It is an error if the run would go on wrongly, or
    lose state for a link and a leaf that are still there.

    A rule has one age for all its leaves, so a new layer beside trained ones would get no bias
    correction, and take steps several times too large. So give the layer a
    `partition` group of its own, which starts at age 0.

    A rule that replaces another starts with fresh moments, but its schedules go on.

    From Optax's state come the moments, step counts, injected hyperparameters, open accumulation
    window and skip counts. It does not say which rule made it, so build the same optimizer.
    From torch's come the moments and step counts. Its rate and options are compared with the new
    chain's, as far as `new_state` shows them.

    Some changes need more care:

    - A new rule needs `strict=False` if it keeps the old rule's moments for a leaf, as `muon` does
      for a bias, or takes only some of the leaves. So does a rule that gains or loses a slot, and
      an `accumulate` that changes `weighted` while gradients wait.
    - A state does not say which rule made it. If you name your links, give a new rule a new name,
      or it gets the old one's slots.
    - When you remove `inject_hyperparams`, a pinned rate stays pinned, but a rate that you assigned
      to `hyperparams` is an error.
    - With `resize`, new rows share the leaf's age. SOAP's bases cannot be resized.
    - From `optax.lookahead`, pass `tx.init(params.slow)` as the new state, and train `params.fast`.
    - torch's parameters need a `partition` group each if their step counts differ.
    - If torch's rate differs, as after `ReduceLROnPlateau`, write that rate in your code or pin it.
      If your own loop set the rate, or `SGD` had a scheduler, pass `set_step(tx.init(params), n)`
      as the new state after `n` steps.
    - torch's second moment of a complex parameter cannot be carried, since it has one for each
      part.

    Args:
        old_state: The old state, or a whole checkpoint that holds it. It may be the plain dicts
            that Orbax and Flax restore without a target.
        new_state: `tx.init(params)` for the new chain and model. Its dtypes and shardings stay.
        resize: Whether a leaf that grew or shrank at the end of its axes, as a vocabulary does,
            keeps the state of the part that remains. The rest is as `init` made it.
        strict: If `False`, that error becomes a note in the report, and the state is returned.
        convert: For the `state_dict()` of a torch optimizer: your conversion of the weights. It
            takes a list of NumPy arrays, in the order of the parameters in the optimizer's groups,
            and returns the JAX tree.

    Returns:
        The filled state, and a report whose `kept`, `fresh` and `dropped` list every path. Its
        `notes` say what was lost, and what could not be checked.

    Examples:
        >>> params = {"w": jnp.zeros(2)}
        >>> old = optx.chain(optx.adamw(1e-3), optx.ema()).init(params)
        >>> state, report = optx.carry_over(old, optx.skip_nonfinite(optx.adamw(1e-3)).init(params))
        >>> report.dropped
        ['ema/steps', 'ema/phase', 'ema/mass', 'ema/average/w']
    """
    if is_state_dict(old_state) != (convert is not None):
        raise TypeError(
            "carry_over: a torch optimizer's state_dict(), and nothing else, needs convert=: a "
            "function from a list of arrays, one for each of torch's parameters, to the JAX tree."
        )
    old = {} if convert else _arrays(old_state)
    new = _arrays(new_state)
    is_eager = not any(map(is_traced, [*old.values(), *new.values()]))
    # Each array is converted on its own devices, which need not be those of the caller's mesh. So
    # that mesh is unset meanwhile, except while tracing.
    unsets_mesh = is_eager and not jax.sharding.get_abstract_mesh().empty
    with standard_promotion(), without_mesh() if unsets_mesh else contextlib.nullcontext():
        parts = [_with_codes_joined(part) for part in find_parts(new_state, new_state)]
        parts = list(map(_resizable, parts)) if resize else parts
        if convert:
            matches, problems, dropped = from_torch(old_state, convert, parts, new_state)
        else:
            old_parts = [_with_codes_joined(part) for part in find_parts(old_state, new_state)]
            matches, problems = match(old_parts, parts)
            problems += find_problems(old_parts, parts, matches)
            problems += continue_schedules(old_parts, parts, matches)
            used = used_paths(matches)
            dropped = ["/".join(path) for path in old if path not in used]
        filled: dict[Path, ArrayLike] = {}
        for target in (x for part in parts for x in part.arrays.values()):
            if source := matches.get(target.paths[0]):
                filled |= _converted(source.value, target)
    problems = list(dict.fromkeys(problems))
    if strict and (faults := [x for x in problems if not isinstance(x, Note)]):
        text = " ".join(faults[:5])
        hint = _OLD_ROUTES if "muon" in text else ""
        raise ValueError(f"carry_over: {text}{hint} To go on as it is, pass strict=False.")
    report = Report(
        kept=["/".join(path) for path in new if path in filled],
        fresh=["/".join(path) for path in new if path not in filled],
        dropped=dropped,
        notes=tuple(map(str, problems)),
    )
    return jax.tree.unflatten(jax.tree.structure(new_state), (new | filled).values()), report


def _arrays(state: Tree) -> dict[Path, ArrayLike]:
    return {path: leaf for path, leaf in flatten_with_paths(state) if leaf is not None}


# Converting an old array to the storage, the size and the devices of a new one


def _with_codes_joined(part: Part) -> Part:
    """`part` with one entry for each 8-bit slot, in place of its codes and their scales.

    Matching then sees every slot as one float array, however either state stores it.
    """
    arrays = dict(part.arrays)
    for keys in part.slots().values():
        for name, key in keys.items():
            scale_key, own = keys.get(name + SCALE_SUFFIX), part.arrays[key]
            if scale_key and getattr(own.value, "dtype", None) in (jnp.int8, jnp.uint8):
                scale = arrays.pop(scale_key)
                arrays[key] = Source(Coded(own.value, scale.value), own.paths + scale.paths)
    return replace(part, arrays=arrays)


def _resizable(part: Part) -> Part:
    """`part`, marked so that its parameter-shaped arrays accept old ones of another size."""
    keys = set(part.arrays)
    if isinstance(part.kind, type):
        declared = DECLARATIONS[part.kind]
        keys = {key for key in keys if key and key[0] in (*declared.trees, declared.slots)}
        # SOAP's bases cannot be resized, since a slice of an orthogonal matrix is not orthogonal.
        keys -= {key for key in keys if key[0] == "slots" and key[1].startswith("basis_")}
    return replace(part, resizes=frozenset(keys))


def _converted(old: Value, target: Source) -> dict[Path, ArrayLike]:
    """Converts `old` to the form of `target`, and returns the arrays by their new paths.

    That is one array, or two for an 8-bit slot. Codes that already fit are copied as they are.
    """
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
    """`x` as a JAX array in device memory, even if `offload` kept it on the host."""
    return on_device(x) if isinstance(x, Array) else jnp.asarray(x)


_decoded = jax.jit(codes.dequantize)


def _values(x: Value) -> ArrayLike:
    """`x`, decoded if it is an 8-bit slot."""
    return _decoded(_fetched(x.codes), _fetched(x.scale)) if isinstance(x, Coded) else x


@functools.partial(jax.jit, static_argnums=(1, 2))
def _encoded(x: Array, dtype: DTypeLike, scale_shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The 8-bit codes of `x`, and their scales."""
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
    # Work on the host, since neither array's size need divide evenly among the other's devices.
    result = np.array(fresh)
    result[shared] = np.asarray(old)[shared]
    return result


def _placed(old: ArrayLike, new: ArrayLike) -> ArrayLike:
    """Copies `old` to the dtype and devices of `new`. The caller may later donate the old state."""
    if not isinstance(new, jax.Array):
        return old
    if isinstance(old, jax.Array):
        value: ArrayLike = jnp.array(on_device(within_reach(old, new)), new.dtype)
    else:
        value = np.array(old, new.dtype)  # on the host, since it may not fit on one device
    if is_traced(new) or not new.committed:
        return jnp.asarray(value)
    return jax.device_put(value, new.sharding)
