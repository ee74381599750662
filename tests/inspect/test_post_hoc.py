import functools
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import assert_close, assert_same_bits
from tests.versions import make_mesh

STORED, BETWEEN, STEPS, SAVES = (0.05, 0.1), (0.06, 0.075, 0.09), 800, 8


@functools.cache
def run(momentum):
    """Snapshots of a noisy descent, and the last averages of every width."""
    averages = {str(w): optx.ema(optx.power_decay(w)) for w in (*STORED, *BETWEEN, 0.15)}
    tx, start = optx.chain(optx.sgd(0.02 * (1 - momentum), momentum), **averages), jnp.ones(200)

    def step(carry, noise):
        params, state = tx.step(jnp.geomspace(0.01, 10, 200) * carry[0] + noise, *carry)
        return (params, state), {float(w): optx.eval_params(state, params, w) for w in averages}

    noise = np.random.default_rng(0).standard_normal((STEPS, 200), np.float32)
    paths = jax.device_get(jax.lax.scan(step, (start, tx.init(start)), noise)[1])
    saved = range(STEPS // SAVES, STEPS + 1, STEPS // SAVES)
    snapshots = [(t, w, paths[w][t - 1]) for t in saved for w in STORED]
    return snapshots, {w: path[-1] for w, path in paths.items()}


def with_weights(make):
    return [(t, w, make(t, x)) for t, w, x in run(0.0)[0]]


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("width", [*BETWEEN, 0.15])
def test_it_is_ten_times_closer_to_a_real_run_than_a_stored_average(width, momentum):
    snapshots, real = run(momentum)
    error = np.linalg.norm(optx.post_hoc_ema(snapshots, width) - real[width])
    assert error < min(np.linalg.norm(real[w] - real[width]) for w in STORED) / 10


def test_the_shares_against_least_squares_over_the_steps():
    def profile(step, width):
        gamma = np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max()
        return np.diff(np.minimum(np.arange(STEPS + 1) / step, 1) ** (gamma + 1))

    saved = [snapshot[:2] for snapshot in run(0.0)[0]]
    *others, last = (profile(*key) for key in saved)
    free = np.linalg.lstsq((others - last).T, profile(STEPS, 0.13) - last, rcond=None)[0]
    one_hot = [(*key, row) for key, row in zip(saved, np.eye(len(saved), dtype=np.float32))]
    assert_close(optx.post_hoc_ema(one_hot, 0.13), np.append(free, 1 - free.sum()), atol=1e-4)


def test_a_stored_width_comes_back_whatever_the_order_and_repeats():
    snapshots, real = run(0.0)
    assert_close(optx.post_hoc_ema(iter(2 * snapshots[::-1]), 0.1), real[0.1])
    assert_same_bits(optx.post_hoc_ema(snapshots[-1:], 0.1), real[0.1])


def test_one_snapshot_is_in_memory_at_a_time():
    loaded = []

    def load(x):
        assert not any(earlier() is not None for earlier in loaded)
        tree = {"w": jnp.array(x)}
        loaded.append(weakref.ref(tree["w"]))
        return tree

    result = optx.post_hoc_ema(with_weights(lambda _, x: functools.partial(load, x)), 0.075)
    assert len(loaded) == 2 * SAVES
    assert_same_bits(result, optx.post_hoc_ema(run(0.0)[0], 0.075))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("width", [0.075, 0.15])
def test_it_keeps_the_sharding_of_the_last_snapshot(axis_type, width):
    sharding = NamedSharding(make_mesh((4,), ("data",), (axis_type,)), P("data"))
    # Earlier snapshots come from the host.
    snapshots = with_weights(lambda t, x: jax.device_put(x, sharding) if t == STEPS else x)
    result = optx.post_hoc_ema(snapshots, width)
    assert result.sharding == sharding and not snapshots[-1][2].is_deleted()
    assert_close(result, optx.post_hoc_ema(run(0.0)[0], width))


class Model(eqx.Module):
    weight: jax.Array
    mask: jax.Array
    count: jax.Array
    rate: float = 0.1

    def __call__(self, x):
        return x @ self.weight


def test_leaves_of_every_kind():
    mask = jnp.array([0.1, -jnp.inf])
    snapshots = with_weights(lambda t, x: Model(jnp.asarray(x, jnp.bfloat16), mask, jnp.int32(t)))
    with jax.numpy_dtype_promotion("strict"):
        model = optx.post_hoc_ema(snapshots, 0.15)
    assert (model.count, model.rate, model.weight.dtype) == (STEPS, 0.1, jnp.bfloat16)
    assert_same_bits(model.mask, mask)
    assert_close(model.weight, run(0.0)[1][0.15], 0.01, 0.01)


@pytest.mark.parametrize("width", [0.01, 0.3])
def test_a_width_far_from_the_stored_ones_is_refused(width):
    with pytest.raises(ValueError, match=r"miss the profile of sigma_rel=.* by \d\d%"):
        optx.post_hoc_ema(run(0.0)[0], width)


@pytest.mark.parametrize("saved_as", [jnp.bfloat16, jnp.float32])
def test_a_mix_that_magnifies_rounding_is_refused(saved_as, monkeypatch):
    rng = np.random.default_rng(0)
    keys = [(t, w) for t in range(100, 2001, 100) for w in STORED]
    exact = [(*key, 1 + rng.random(50, np.float32)) for key in keys]
    rounded = [(t, w, x.astype(jnp.bfloat16).astype(saved_as)) for t, w, x in exact]
    optx.post_hoc_ema(rounded, 0.075)
    with pytest.raises(ValueError, match=r"magnifies the rounding.*float32"):
        optx.post_hoc_ema(rounded, 0.02)
    monkeypatch.setattr("optx._inspect.post_hoc._LARGEST_GAIN", np.inf)  # to see what it would be
    result = optx.post_hoc_ema(rounded, 0.02)
    error = np.asarray(result, np.float32) - optx.post_hoc_ema(exact, 0.02)
    assert error.std() > 5 * 2.0**-7 / np.sqrt(12)  # of one rounding between 1 and 2


W = {"w": np.ones(2, np.float32)}


@pytest.mark.parametrize(
    ("snapshots", "width", "message"),
    [
        ([(9, 0.1, W)], 0.31, r"sigma_rel must be in \(0, 0.3\]"),
        ([(9, 0.1, W)], 0.0, r"sigma_rel must be in \(0, 0.3\]"),
        ([(9, 0.999, W)], 0.1, r"the sigma_rel of snapshots\[0\] must be in"),
        ([(0.1, 9, W)], 0.1, r"the step of snapshots\[0\] must be a whole number from 1"),
        ([], 0.1, "empty"),
        ([(9, W)], 0.1, "triple"),
        ([(9, 0.1, "run/9")], 0.1, "function that returns that, got str"),
        ([(9, 0.1, optx.ema().init(W))], 0.1, "got a state"),
        ([(9, 0.1, W), (5, 0.1, {"w": np.ones(1)})], 0.1, r"shape \(1,\) at 'w', where another"),
        ([(9, 0.1, W), (5, 0.1, {"v": W["w"]})], 0.1, "where another has no array"),
    ],
)
def test_what_it_refuses(snapshots, width, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optx.post_hoc_ema(snapshots, width)
