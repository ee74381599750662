"""Under a guard, finite gradients of any size do no lasting harm. Untouched leaves stay so."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.contract.shared import guarded, steps
from tests.helpers import VIEWS, assert_same_bits, is_finite, mixed, through_step, train
from tests.versions import enable_x64

SIZES = [0.0, 1e-44, 1e-30, 1e-20, 1e10, 1e19, 1e21, 1e30, 3.38e38]
# All that XLA can compile, which leaves out float6. float64 is added where x64 is on.
FLOAT8 = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
FLOATS = [jnp.dtype(f"float8_{name}") for name in FLOAT8]
FLOATS += map(jnp.dtype, ["float4_e2m1fn", "bfloat16", "float16", "float32"])


def test_finite_gradients_of_any_size_leave_all_finite(tx, tags):
    tx, ordinary = guarded(tx, tags), [mixed(seed) for seed in range(1, 13)]
    start = tx.init(mixed())
    moves_at_all = np.diff(steps(tx, ordinary, mixed(), start)[0]["w"][-5:], axis=0).any()
    for size, where, when in itertools.product(SIZES, ["one", "all"], [[0], [3], range(6)]):
        grads = [jax.tree.map(np.copy, g) for g in ordinary]
        for g in (x for step in when for x in grads[step].values()):
            g.flat[slice(1) if where == "one" else slice(None)] = size
        path, (params, state) = steps(tx, grads, mixed(), start)
        case = f"{size} in {where} at {when}"
        assert is_finite((path, optx.eval_params(state, params))), case
        assert not newly_infinite(state, start), case
        # Parameters that the rule itself has sent far away may be too large for a step to show.
        if moves_at_all and np.abs(path["w"]).max() < 1e3 and where == "one" and size < 1e15:
            assert np.diff(path["w"][-5:], axis=0).any(), case


def newly_infinite(state, start):
    """Paths to what is no longer finite. A best loss so far, for one, starts infinite."""
    pairs = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(start))
    return [jax.tree_util.keystr(p) for (p, x), old in pairs if is_finite(old) > is_finite(x)]


@pytest.mark.catalog(skip="project")  # which is meant to move it
def test_an_infinite_mask_with_zero_gradients_stays(tx, tags):
    tx, mask = guarded(tx, tags), np.array([0, -np.inf, 0, np.inf], jnp.bfloat16)
    grads = [mixed(seed) | {"b": np.zeros_like(mask)} for seed in range(1, 7)]
    _, (params, state) = steps(tx, grads, mixed() | {"b": mask})
    for tree in (params, optx.eval_params(state, params)):
        np.testing.assert_array_equal(np.asarray(tree["b"], float), mask.astype(float))
        assert is_finite(tree["w"])


def extremes(dtype):
    """The largest and smallest values, both zeros, and what stands for infinity and NaN."""
    info = jnp.finfo(dtype)
    values = [info.max, info.min, 2 * float(info.tiny), -0.0, 0.0, 1.0, np.inf, -np.inf, np.nan]
    array = np.array([float(x) for x in values]).astype(dtype)
    if dtype == jnp.float8_e5m2:  # in JAX 0.12, a bare `where` turns its other NaNs into this one
        array.view(np.uint8)[-1] = 0x7F
    return array


@pytest.mark.quick("adamw", "skip_nonfinite")
def test_a_leaf_with_no_gradient_comes_back_bit_for_bit(tx):
    """Proved from the program: each such leaf is returned as it came in, or else it is run."""
    with enable_x64():
        idle = [extremes(dtype) for dtype in (*FLOATS, np.float64)]
        idle += [np.array([1, 0x8003], np.uint16).view(jnp.bfloat16)]  # subnormal
        params, grads = mixed() | {"x": idle}, mixed(1) | {"x": None}

        def two_steps(params):
            carry = (params, tx.init(params))
            for _ in range(2):
                carry = through_step(tx, grads, *carry)
            return carry[0]["x"]

        traced = jax.jit(two_steps).trace(params)
        program = traced.jaxpr.jaxpr
        if program.outvars != program.invars[-len(idle) :]:
            assert_same_bits(traced.lower().compile()(params), idle)


@pytest.mark.quick("chain-through_update", "kahan-through_step")
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "wrap", [optx.chain, optx.master_weights, optx.kahan, optx.stochastic_rounding]
)
def test_a_zero_gradient_changes_no_value_in_any_float_dtype(wrap, view):
    tx = optx.skip_nonfinite(wrap(optx.chain(optx.adam(0.1), optx.lookahead(sync_period=2))))
    params = [extremes(dtype) for dtype in FLOATS if jnp.finfo(dtype).min < 0]
    params = [np.where(np.isnan(x.astype(float)), x[5], x) for x in params]  # a NaN is any NaN
    grads = [np.zeros(x.shape, np.float32) for x in params]
    assert_same_bits(jax.jit(lambda p: train(tx, p, [grads] * 2, view)[0])(params), params)
