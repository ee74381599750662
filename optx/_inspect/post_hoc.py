"""`post_hoc_ema`: rebuilds an average of any length, after the run, from saved averages.

`_fit` finds each snapshot's share from the steps and widths alone, in NumPy. `_RunningMean` then
mixes the snapshots one at a time, so that they need not all fit in memory.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optx._arrays.arithmetic import lerp
from optx._arrays.dtypes import cast, is_narrow, standard_promotion
from optx._arrays.rounding import to_bits
from optx._arrays.storage import init_weights
from optx._config.arguments import Tree, Whole, is_traced
from optx._core.edge import trainable
from optx._core.records import is_state
from optx._schedules.decay import check_sigma_rel, power_exponent
from optx._trees.layout import Layout
from optx._trees.leaves import Path, is_array, map_leaves, pick, show

# A *profile* is the weight that an average gives to each step of the run. It is an error if the
# fitted profile is further than this from the wanted one, in relative terms.
_POOR_FIT = 0.2
# It is also an error if the mix multiplies the rounding errors of 16-bit snapshots by more.
_LARGEST_GAIN = 2


def post_hoc_ema(snapshots: Iterable[tuple[int, float, Tree]], sigma_rel: float) -> Tree:
    """The weights that `ema(power_decay(sigma_rel))` would have had at the last snapshot's step.

    Each snapshot is a known weighted mean of the run's parameters. This finds the mix of them whose
    weights are nearest to the wanted ones by least squares, and sum to 1 (Karras et al. 2024,
    arXiv:2312.02696). It is an error if even that mix misses them by more than 20%, or if it more
    than doubles the rounding errors of snapshots that were kept in 16 bits.

    Args:
        snapshots: `(step, sigma_rel, weights)` for each saved average of one run, in any order.
            `step` is the number of steps that its `ema` had counted. `weights` is a tree, or a
            function that loads one: then only one snapshot is in memory at a time, beside a
            float32 sum.
        sigma_rel: The width to reconstruct, up to 0.3.

    Returns:
        A tree with the last snapshot's structure, dtypes and shardings, and its other leaves.

    Examples:
        >>> widths = {"short": 0.05, "long": 0.1}
        >>> averages = {name: optx.ema(optx.power_decay(width)) for name, width in widths.items()}
        >>> tx, params, saved = optx.chain(optx.sgd(1.0), **averages), jnp.zeros(()), []
        >>> state, step = tx.init(params), jax.jit(tx.step)
        >>> for t in range(1, 101):
        ...     params, state = step(-1.0, params, state)
        ...     if t % 10 == 0:
        ...         saved += [(t, w, optx.eval_params(state, params, n)) for n, w in widths.items()]
        >>> print(*(f"{optx.post_hoc_ema(saved, width):.0f}" for width in (0.05, 0.07, 0.1)))
        95 93 89
    """
    steps, widths, sources = zip(*_checked(snapshots))
    shares, miss = _fit(np.array(steps, float), np.array(widths), _width("sigma_rel", sigma_rel))
    if miss > _POOR_FIT:
        raise ValueError(
            f"post_hoc_ema: these snapshots miss the profile of sigma_rel={sigma_rel} by "
            f"{miss:.0%}, so it would be another average. Choose a width nearer to the stored "
            f"{sorted(set(widths))}, or pass snapshots from more steps."
        )
    # The positive shares come first, so that the shares so far never sum to zero.
    last = max(range(len(steps)), key=lambda i: (steps[i], shares[i]))
    mean, magnifies = _RunningMean(), np.linalg.norm(shares) > _LARGEST_GAIN
    rounded_shares = []
    with standard_promotion():
        for i in np.argsort(-shares):
            weights = _load(sources[i])
            mean.add(weights, float(shares[i]), f"snapshots[{i}]", is_template=i == last)
            if magnifies and _is_rounded(weights):
                rounded_shares.append(shares[i])
            del weights  # before the next is loaded
        result = mean.result()
    # The snapshots' errors are independent, so they add up as the root of a sum of squares.
    if (gain := np.linalg.norm(rounded_shares)) > _LARGEST_GAIN:
        raise ValueError(
            f"post_hoc_ema: the mix for sigma_rel={sigma_rel} magnifies the rounding of these "
            f"16-bit snapshots {gain:.1f} times, so a stored average may be more accurate. "
            f"Choose a width nearer to the stored {sorted(set(widths))}, or average and save in "
            "float32."
        )
    return result


def _is_rounded(weights: Tree) -> bool:
    """Whether a snapshot was kept in 16 bits, even if `eval_params` has widened it since."""
    arrays = trainable(Layout(weights, "weights")).values()
    if any(map(is_narrow, arrays)):
        return True
    bits = (to_bits(x) for x in arrays if x.dtype == jnp.float32 and not is_traced(x))
    used = [(bool(jnp.any(x & 0xFFFF)), bool(jnp.any(x & 0x10000))) for x in bits]
    # A widened bfloat16 has zeros in its low 16 bits. So do round numbers, such as a bias of ones,
    # but those also leave the next bit at zero.
    return any(last for _, last in used) and not any(beyond for beyond, _ in used)


def _checked(snapshots: Iterable[object]) -> list[tuple[int, float, Tree]]:
    checked = []
    for i, snapshot in enumerate(snapshots):
        if not isinstance(snapshot, tuple | list) or len(snapshot) != 3:
            raise TypeError(
                f"post_hoc_ema: snapshots[{i}] must be a triple (step, sigma_rel, weights)."
            )
        step = Whole(1, static=True)(f"post_hoc_ema: the step of snapshots[{i}]", snapshot[0])
        checked.append((step, _width(f"the sigma_rel of snapshots[{i}]", snapshot[1]), snapshot[2]))
    if not checked:
        raise ValueError("post_hoc_ema: snapshots is empty.")
    return checked


def _width(label: str, value: object) -> float:
    if is_traced(value):
        raise TypeError(f"post_hoc_ema: {label} cannot be traced. Sweep it in a Python loop.")
    return float(check_sigma_rel(f"post_hoc_ema: {label}", value))


def _fit(steps: np.ndarray, widths: np.ndarray, wanted: float) -> tuple[np.ndarray, float]:
    """Each snapshot's share, and the relative distance that remains between the profiles.

    An average with the exponent `g` at time `t` has the profile `(g+1)/t * (s/t)**g` over
    `0 < s < t`. The wanted profile is the last row of their Gram matrix.
    """
    t, g = np.append(steps / steps.max(), 1), power_exponent(np.append(widths, wanted))
    overlap = np.minimum.outer(t, t)
    factor = (g + 1) * (overlap / t) ** (g + 1)
    gram = factor * factor.T / (overlap * (np.add.outer(g, g) + 1))

    # The ridge splits a share between snapshots that are nearly alike. Without it they would get
    # huge shares of opposite signs, which would magnify their rounding errors.
    stored = gram[:-1, :-1] + np.diag(1e-9 * np.diag(gram)[:-1])
    free, towards_one = np.linalg.solve(stored, np.c_[gram[-1, :-1], np.ones(len(steps))]).T
    shares = free + towards_one * (1 - free.sum()) / towards_one.sum()
    residual = np.append(shares, -1)
    return shares, np.sqrt(abs(residual @ gram @ residual) / gram[-1, -1])


def _load(weights: Tree) -> Tree:
    # An Equinox module is callable too, but it is not a leaf. A `Partial` is a loader.
    is_loader = isinstance(weights, jax.tree_util.Partial) or (
        callable(weights) and jax.tree_util.all_leaves([weights])
    )
    return weights() if is_loader else weights


class _RunningMean:
    """A weighted mean of trees, which keeps none of their floating arrays.

    Unlike a weighted sum, it leaves an element that is the same in all of them exactly as it is,
    even an infinite one.
    """

    def __init__(self) -> None:
        self._means: dict[Path, Array] = {}
        self._total = 0.0
        # The structure of the result, with a `ShapeDtypeStruct` in place of each array.
        self._template: Tree = None

    def add(self, tree: Tree, share: float, label: str, is_template: bool) -> None:
        layout = Layout(tree, "weights")
        leaves = pick(trainable(layout), layout.select(is_array))
        arrays = {layout.paths[i]: x for i, x in leaves.items()}
        self._check(tree, arrays, label)
        self._total += share
        for path, x in arrays.items():
            if (mean := self._means.pop(path, None)) is None:
                self._means[path] = init_weights(x)
            else:
                self._means[path] = _blend(mean, _placed(x, _describe(mean)), share / self._total)
        # Work that is still queued would keep this tree in memory beside the next.
        jax.block_until_ready(list(self._means.values()))
        if is_template:
            self._template = layout.replace(map_leaves(_describe, leaves))

    def result(self) -> Tree:
        layout = Layout(self._template)
        # Popping frees each float32 mean as soon as it has been cast.
        return layout.replace(
            {
                i: _placed(cast(self._means.pop(path), like.dtype), like)
                for i, (path, like) in enumerate(zip(layout.paths, layout.leaves))
                if path in self._means
            }
        )

    def _check(self, tree: Tree, arrays: dict[Path, Array], label: str) -> None:
        if is_state(tree) or not arrays:
            raise TypeError(
                f"post_hoc_ema: the weights of {label} must be what eval_params gave, or a "
                f"function that returns that, got {'a state' if arrays else type(tree).__name__}."
            )
        for path in [*arrays, *self._means] if self._means else []:
            ours, theirs = (
                f"shape {x[path].shape}" if path in x else "no array" for x in (arrays, self._means)
            )
            if ours != theirs:
                raise ValueError(
                    f"post_hoc_ema: {label} has {ours} at {show(path)}, where another has "
                    f"{theirs}. Pass snapshots of one run."
                )


def _describe(x: Array) -> jax.ShapeDtypeStruct:
    sharding = x.sharding if not is_traced(x) and x.committed else None
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _placed(x: Array, like: jax.ShapeDtypeStruct) -> Array:
    return x if like.sharding is None else jax.device_put(x, like.sharding)


_blend = jax.jit(lerp, donate_argnums=0)
