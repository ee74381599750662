"""Checks optx on the user's own devices, against the same equations in float64 NumPy.

Most checks train for a few steps, and return the error as a share of how far the parameters should
have moved. `ONE_DEVICE` and `SEVERAL_DEVICES` list the checks, each with the largest error that
passes.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy import ndarray

import optx

# The parameters and 12 gradients. They are rounded to float32, so both sides get the same numbers.
_DATA = np.random.default_rng(0).normal(size=(13, 816, 128)).astype("f4").astype(float)
_START, _GRADS = _DATA[0], _DATA[1:]
# The rows at which those matrices are split into leaves. The sizes differ because optx has separate
# code for large leaves, for small ones, and for several of one shape.
_CUTS = np.cumsum([576, 96, 96, 24])

Measure = Callable[[Any, ndarray, Any], float]


def _trained(
    tx: Any,
    grads: ndarray = _GRADS,
    start: Any = _START,
    dtype: Any = "float32",
    sharding: Any = None,
) -> ndarray:
    """Takes a jitted step on each of `grads`, and returns `eval_params` as one float64 array."""

    def tree(x: ndarray) -> Any:
        return jax.device_put(np.split(x.astype(dtype), _CUTS), sharding)

    params, step = tree(start), jax.jit(tx.step, donate_argnums=(1, 2))
    state = tx.init(params)
    for g in grads:
        params, state = step(tree(g), params, state)
    return np.concatenate(jax.device_get(optx.eval_params(state, params))).astype(float)


def _error(actual: Any, expected: ndarray, start: Any = _START) -> float:
    """The distance from the expected result, as a share of the expected move from `start`."""
    error = np.linalg.norm(np.asarray(actual, float) - expected)
    return float(error / np.linalg.norm(expected - start))


def _bias(actual: ndarray, expected: ndarray, start: Any) -> float:
    """Like `_error`, but only along the expected move, where unbiased rounding errors cancel."""
    move = expected - start
    return float(abs(np.vdot(actual - expected, move)) / np.vdot(move, move))


def _compare(tx: Any, equation: Callable[..., ndarray], *numbers: float) -> float:
    """The error of `tx` against `equation`, whose hyperparameters are `numbers`."""
    return _error(_trained(tx), equation(_START, _GRADS, *numbers))


def _clipped_sgd() -> Any:
    return optx.chain(optx.clip_by_global_norm(10.0), optx.sgd(1.0))


def _clip(tx: Any, factor: float, decay: float, sharding: Any = None) -> float:
    """Scales every other gradient by `factor`, and the rest to below the clipping limit of 10."""
    grads = np.resize([factor, 0.01], (len(_GRADS), 1, 1)) * _GRADS
    expected = _exact_momentum(_START, _exact_clipped(grads, 10), 1, decay)
    return _error(_trained(tx, grads, sharding=sharding), expected)


def _lookahead() -> float:
    """Uses weight decay, since lookahead around plain SGD would only be SGD at a lower rate."""
    inner = optx.chain(optx.add_decayed_weights(0.5), optx.sgd(0.1))
    return _compare(optx.lookahead(inner, 5, 0.4), _exact_lookahead, 0.1, 0.5, 5, 0.4)


def _nan() -> float:
    """Two gradients hold a NaN, so the result must be that of a run without those steps."""
    grads = _GRADS.copy()
    grads[3, 5, 7] = grads[6, -1, 7] = np.nan
    expected = _exact_adamw(_START, np.delete(grads, [3, 6], 0), 0.1)
    return _error(_trained(optx.skip_nonfinite(optx.adam(0.1)), grads), expected)


def _float16_overflow() -> float:
    """The first scale overflows, so that step is skipped, and the scale is halved."""
    tx = optx.loss_scale(optx.master_weights(optx.sgd(0.25)), 2.0**16)
    slopes = np.sign(_GRADS[0]).astype("float16")
    params = jnp.zeros_like(slopes)
    state = tx.init(params)
    step = jax.jit(optx.make_step(lambda p: jnp.sum(p * slopes, dtype="float32"), tx))
    for _ in range(4):
        params, state, _ = step(params, state)
    return _error(params, -3 * 0.25 * slopes.astype(float), 0)


def _bfloat16(tx: Any, measure: Measure) -> float:
    """Takes steps so small that rounding to the nearest bfloat16 would lose every one of them."""
    start, grads = np.ones_like(_START), np.broadcast_to(1.0, (50, *_START.shape))
    actual = _trained(tx, grads, start, jnp.bfloat16)
    return measure(actual, _exact_adamw(start, grads, 1e-3), start)


def _int8(measure: Measure) -> float:
    actual = _trained(optx.adam(0.1, state_dtype="int8"))
    return measure(actual, _exact_adamw(_START, _GRADS, 0.1), _START)


def _state_size() -> float:
    """An ignored `state_dtype` would only make the other checks more exact, so count the bytes."""

    def error(dtype: str) -> float:
        state = optx.adam(0.1, state_dtype=dtype).init(_START.astype("float32"))
        two_moments = 2 * _START.size * jnp.dtype(dtype).itemsize
        return abs(sum(x.nbytes for x in jax.tree.leaves(state)) / two_moments - 1)

    return max(error("bfloat16"), error("int8"))


def _muon() -> float:
    leaves = zip(np.split(_START, _CUTS), np.split(_GRADS, _CUTS, 1))
    return _error(_trained(optx.muon(0.1)), np.concatenate([_exact_muon(*x, 0.1) for x in leaves]))


def _make_step() -> float:
    """Trains layers that are stacked for a `scan`, which `make_step` can update one at a time.

    The layers use only arithmetic, since the device's error in a `tanh` would be taken for optx's.
    """

    def loss(layers: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda x, w: (jax.nn.soft_sign(x * w), None), inputs, layers)[0].sum()

    tx, start, inputs = _clipped_sgd(), 1 + _GRADS / 8, _START.astype("float32")
    layers = jnp.asarray(start, "float32")
    layers, *_ = jax.jit(optx.make_step(loss, tx), donate_argnums=(0, 1))(layers, tx.init(layers))
    grads = _exact_clipped(_exact_gradient_of_layers(start, _START)[None], 10)
    return _error(layers, start - grads[0], start)


def _pmap() -> float:
    """Each device has its own batch, whose gradient is a multiple of the mean."""
    tx, count = optx.sgd(0.1, momentum=0.9), jax.local_device_count()
    step = optx.make_step(lambda p, batch: jnp.sum(p * batch), tx, axis_name="batch")
    step = jax.pmap(step, "batch")
    params: Any = np.stack([_START.astype("float32")] * count)
    state, shares = jax.pmap(tx.init)(params), np.linspace(0, 2, count)[:, None, None]
    for g in _GRADS:
        params, state, _ = step(params, state, (shares * g).astype("float32"))
    return _error(params, _exact_momentum(_START, _GRADS, 0.1, 0.9))


def _sharded() -> float:
    """Shards the rows over as many devices as divide every leaf evenly."""
    count = max(n for n in range(1, jax.local_device_count() + 1) if not (_CUTS % n).any())
    rows = NamedSharding(Mesh(jax.local_devices()[:count], "rows"), PartitionSpec("rows"))
    tx = optx.skip_nonfinite(optx.chain(optx.clip_by_global_norm(10.0), optx.momentum(1.0, 0.9)))
    return _clip(tx, 1, 0.9, rows)


# The same rules in float64 NumPy. Each returns the parameters after a step on each of `grads`.


def _exact_momentum(p: ndarray, grads: ndarray, lr: float, decay: float = 0.0) -> ndarray:
    velocity = np.zeros_like(p)
    for g in grads:
        velocity = decay * velocity - lr * g
        p = p + velocity
    return p


def _exact_adamw(p: ndarray, grads: ndarray, lr: float, weight_decay: float = 0.0) -> ndarray:
    mu = nu = np.zeros_like(p)
    for t, g in enumerate(grads, 1):
        mu, nu = 0.9 * mu + 0.1 * g, 0.999 * nu + 0.001 * g**2
        direction = mu / (1 - 0.9**t) / (np.sqrt(nu / (1 - 0.999**t)) + 1e-8)
        p = p - lr * (direction + weight_decay * p)
    return p


def _exact_lookahead(
    p: ndarray, grads: ndarray, lr: float, weight_decay: float, period: int, share: float
) -> ndarray:
    slow = p
    for t, g in enumerate(grads, 1):
        p = p - lr * (g + weight_decay * p)
        if t % period == 0:
            p = slow = slow + share * (p - slow)
    return slow


def _exact_ema(p: ndarray, grads: ndarray, lr: float, decay: float) -> ndarray:
    average = p
    for g in grads:
        p = p - lr * g
        average = decay * average + (1 - decay) * p
    return average


def _exact_clipped(grads: ndarray, limit: float) -> ndarray:
    """Each gradient, scaled down to a norm of at most `limit`."""
    return np.array([g * min(1.0, limit / float(np.linalg.norm(g))) for g in grads])


def _exact_muon(p: ndarray, grads: ndarray, lr: float) -> ndarray:
    mu, (inputs, outputs) = np.zeros_like(p), p.shape
    for t, g in enumerate(grads, 1):
        mu = 0.95 * mu + 0.05 * g
        x = 0.95 * mu / (1 - 0.95 ** (t + 1)) + 0.05 * g / (1 - 0.95**t)
        x = x / np.linalg.norm(x)
        for _ in range(5):
            gram = x.T @ x
            x = 3.4445 * x + x @ (-4.775 * gram + 2.0315 * gram @ gram)
        p = p - lr * max(1, outputs / inputs) ** 0.5 * x
    return p


def _exact_gradient_of_layers(layers: ndarray, x: ndarray) -> ndarray:
    """The gradient of the sum of the outputs, where each layer is `x = soft_sign(x * w)`."""
    inputs, grads, back = [x], [], np.ones_like(x)
    for w in layers:
        inputs.append(inputs[-1] * w / (1 + abs(inputs[-1] * w)))
    for w, before, after in reversed([*zip(layers, inputs, inputs[1:])]):
        back = back * (1 - abs(after)) ** 2
        grads.append(back * before)
        back = back * w
    return np.array(grads[::-1])


# Adam's two bias corrections use `tanh`, which may be off by 1e-4 on a TPU. One is under a square
# root, so together they can put a step off by 1.5e-4.
_ADAM_LIMIT = 3e-4
# Rounding 0.95 to the nearest bfloat16 costs at most this share of a move from 1. Rounding each
# step at random, as optx does with no wrapper, costs six times as much.
_NEAREST_LIMIT = 4e-2

# By name: a function that returns the error, and the largest error that passes.
Checks = dict[str, tuple[Callable[[], float], float]]
ONE_DEVICE: Checks = {
    "sgd": (lambda: _compare(optx.sgd(0.1), _exact_momentum, 0.1), 1e-5),
    "momentum": (lambda: _compare(optx.momentum(0.1, 0.9), _exact_momentum, 0.1, 0.9), 1e-5),
    "adamw": (
        lambda: _compare(optx.adamw(0.1, weight_decay=0.1), _exact_adamw, 0.1, 0.1),
        _ADAM_LIMIT,
    ),
    "lookahead": (_lookahead, 1e-5),
    "ema": (
        lambda: _compare(optx.chain(optx.sgd(0.1), optx.ema(0.8)), _exact_ema, 0.1, 0.8),
        1e-5,
    ),
    # The squares of these gradients overflow float32.
    "clip on huge gradients": (lambda: _clip(_clipped_sgd(), 1e30, 0), 1e-5),
    "guard on NaN": (_nan, _ADAM_LIMIT),
    "guard on float16 overflow": (_float16_overflow, 1e-5),
    "bfloat16 weights, bias": (lambda: _bfloat16(optx.adam(1e-3), _bias), 1e-2),
    "bfloat16 weights, noise": (lambda: _bfloat16(optx.adam(1e-3), _error), 3e-1),
    "master weights": (
        lambda: _bfloat16(optx.master_weights(optx.adam(1e-3)), _error),
        _NEAREST_LIMIT,
    ),
    "kahan": (lambda: _bfloat16(optx.kahan(optx.adam(1e-3)), _error), _NEAREST_LIMIT),
    "8-bit state, bias": (lambda: _int8(_bias), 1e-2),
    # Neighbouring 8-bit values are up to an eighth apart.
    "8-bit state, noise": (lambda: _int8(_error), 1e-1),
    "size of narrow state": (_state_size, 1e-1),  # 8-bit state has scales too
    "muon": (_muon, 2e-2),  # an accelerator runs its iteration in 16 bits
    "make_step": (_make_step, 1e-4),
}
SEVERAL_DEVICES: Checks = {"pmap": (_pmap, 1e-5), "sharded step": (_sharded, 1e-5)}
