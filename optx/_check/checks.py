"""Each check gives an error, as a share of how far the parameters should have moved."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import optx
from optx._check import equations as exact

_START, *_rest = np.random.default_rng(0).normal(size=(13, 816, 128)).astype("f4").astype(float)
_GRADS = np.array(_rest)
# The rows at which the leaves part. Large, small and alike leaves each have their own code.
_CUTS = np.cumsum([576, 96, 96, 24])

Measure = Callable[[Any, np.ndarray, Any], float]


def _trained(
    tx: Any, grads: np.ndarray = _GRADS, start: Any = _START, dtype: Any = "float32", to: Any = None
) -> np.ndarray:
    """The weights to evaluate, after a step on each of `grads`."""

    def tree(x: np.ndarray) -> Any:
        return jax.device_put(np.split(x.astype(dtype), _CUTS), to)

    params, step = tree(start), jax.jit(tx.step, donate_argnums=(1, 2))
    state = tx.init(params)
    for g in grads:
        params, state = step(tree(g), params, state)
    return np.concatenate(jax.device_get(optx.eval_params(state, params))).astype(float)


def _error(actual: Any, expected: np.ndarray, start: Any = _START) -> float:
    error = np.linalg.norm(np.asarray(actual, float) - expected)
    return float(error / np.linalg.norm(expected - start))


def _bias(actual: np.ndarray, expected: np.ndarray, start: Any) -> float:
    """The error along the expected move, in which random rounding cancels."""
    move = expected - start
    return float(abs(np.vdot(actual - expected, move)) / np.vdot(move, move))


def _rule(tx: Any, equation: Callable[..., np.ndarray], *numbers: float) -> float:
    return _error(_trained(tx), equation(_START, _GRADS, *numbers))


def _clipped_sgd() -> Any:
    return optx.chain(optx.clip_by_global_norm(10.0), optx.sgd(1.0))


def _clip(tx: Any, factor: float, decay: float, to: Any = None) -> float:
    """Every other gradient is under the limit of 10."""
    grads = np.resize([factor, 0.01], (len(_GRADS), 1, 1)) * _GRADS
    expected = exact.momentum(_START, exact.clipped(grads, 10), 1, decay)
    return _error(_trained(tx, grads, to=to), expected)


def _lookahead() -> float:
    """Without the decay, lookahead around SGD would only be SGD at a lower rate."""
    inner = optx.chain(optx.add_decayed_weights(0.5), optx.sgd(0.1))
    return _rule(optx.lookahead(inner, 5, 0.4), exact.lookahead, 0.1, 0.5, 5, 0.4)


def _nan() -> float:
    grads = _GRADS.copy()
    grads[3, 5, 7] = grads[6, -1, 7] = np.nan
    expected = exact.adamw(_START, np.delete(grads, [3, 6], 0), 0.1)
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


def _bfloat16(measure: Measure) -> float:
    """Rounding to the nearest would lose every one of these steps."""
    start, grads = np.ones_like(_START), np.broadcast_to(1.0, (50, *_START.shape))
    actual = _trained(optx.adam(1e-3), grads, start, jnp.bfloat16)
    return measure(actual, exact.adamw(start, grads, 1e-3), start)


def _int8(measure: Measure) -> float:
    actual = _trained(optx.adam(0.1, state_dtype="int8"))
    return measure(actual, exact.adamw(_START, _GRADS, 0.1), _START)


def _muon() -> float:
    leaves = zip(np.split(_START, _CUTS), np.split(_GRADS, _CUTS, 1))
    return _error(_trained(optx.muon(0.1)), np.concatenate([exact.muon(*x, 0.1) for x in leaves]))


def _make_step() -> float:
    def loss(layers: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda x, w: (jnp.tanh(x * w), None), inputs, layers)[0].sum()

    tx, start, inputs = _clipped_sgd(), 1 + _GRADS / 8, _START.astype("float32")
    layers = jnp.asarray(start, "float32")
    layers, *_ = jax.jit(optx.make_step(loss, tx), donate_argnums=(0, 1))(layers, tx.init(layers))
    grads = exact.clipped(exact.gradient_of_layers(start, _START)[None], 10)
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
    return _error(params, exact.momentum(_START, _GRADS, 0.1, 0.9))


def _sharded() -> float:
    count = max(n for n in range(1, jax.local_device_count() + 1) if not (_CUTS % n).any())
    rows = NamedSharding(Mesh(jax.local_devices()[:count], "rows"), PartitionSpec("rows"))
    tx = optx.skip_nonfinite(optx.chain(optx.clip_by_global_norm(10.0), optx.momentum(1.0, 0.9)))
    return _clip(tx, 1, 0.9, rows)


# Each check, with its limit.
Checks = dict[str, tuple[Callable[[], float], float]]
ONE_DEVICE: Checks = {
    "sgd": (lambda: _rule(optx.sgd(0.1), exact.momentum, 0.1), 1e-5),
    "momentum": (lambda: _rule(optx.momentum(0.1, 0.9), exact.momentum, 0.1, 0.9), 1e-5),
    "adamw": (lambda: _rule(optx.adamw(0.1, weight_decay=0.1), exact.adamw, 0.1, 0.1), 1e-5),
    "lookahead": (_lookahead, 1e-5),
    "ema": (lambda: _rule(optx.chain(optx.sgd(0.1), optx.ema(0.8)), exact.ema, 0.1, 0.8), 1e-5),
    "clip on huge gradients": (lambda: _clip(_clipped_sgd(), 1e30, 0), 1e-5),  # squares overflow
    "guard on NaN": (_nan, 1e-5),
    "guard on float16 overflow": (_float16_overflow, 1e-5),
    "bfloat16 weights, bias": (lambda: _bfloat16(_bias), 1e-2),
    "bfloat16 weights, noise": (lambda: _bfloat16(_error), 3e-1),
    "8-bit state, bias": (lambda: _int8(_bias), 1e-2),
    "8-bit state, noise": (lambda: _int8(_error), 1e-1),  # its codes are up to an eighth apart
    "muon": (_muon, 2e-2),  # in 16 bits on an accelerator
    "make_step": (_make_step, 1e-4),
}
SEVERAL_DEVICES: Checks = {"pmap": (_pmap, 1e-5), "sharded step": (_sharded, 1e-5)}
