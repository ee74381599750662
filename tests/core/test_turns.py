"""Leaves that are large enough to wait for each other give what they give one by one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optx
from tests.helpers import DEFAULT_FUSIONS, assert_close, gradients, random_tree, train
from tests.versions import make_mesh, needs_new_jax

SHAPES = {"a": (260, 256), "b": (8,), "c": (256, 260)}


def waits(function, *args, platform="cpu"):
    """Whether, as lowered for `platform`, one leaf's work reads a single element of another's."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return "optimization_barrier" in text and "[0:1, 0:1]" in text


@pytest.mark.parametrize(
    ("tx", "on_a_cpu"),
    [
        (optx.lamb(0.1), True),
        (optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(0.1)), True),
        (optx.adamw(0.1, state_dtype="bfloat16"), True),
        (optx.adamw(0.1), False),  # it can start while the backward pass goes on
    ],
    ids=["temporaries", "clipped", "narrow", "plain"],
)
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@needs_new_jax  # an older one lowers every platform's branch
def test_who_waits(tx, on_a_cpu, platform):
    params = random_tree(shapes=SHAPES)
    found = waits(tx.step, params, params, jax.eval_shape(tx.init, params), platform=platform)
    assert found == (on_a_cpu and platform == "cpu")


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_nan_stays_in_its_leaf(dtype):
    tx = optx.lamb(0.1)
    params, grads = random_tree(0, dtype, SHAPES), gradients(2, dtype, SHAPES)
    grads[0]["a"] = jnp.full_like(params["a"], jnp.nan)
    alone, _ = train(tx, params["c"], [g["c"] for g in grads])
    assert_close(train(tx, params, grads)[0]["c"], alone)


@pytest.mark.parametrize("rule", [optx.adamw(0.1), optx.sgd(0.1)], ids=["slots", "no-slots"])
def test_after_a_clip(rule):
    params, grads = random_tree(shapes=SHAPES), gradients(2, shapes=SHAPES)
    never_clips = optx.chain(optx.clip_by_global_norm(1e9), rule)
    assert_close(train(never_clips, params, grads)[0], train(rule, params, grads)[0])


def test_the_norm_of_float16_leaves():
    tree = random_tree(0, np.float16, SHAPES)
    exact = np.sqrt(sum(np.sum(np.asarray(x, np.float64) ** 2) for x in tree.values()))
    np.testing.assert_allclose(jax.jit(optx.global_norm)(tree), exact, rtol=1e-5)
    tree["a"] = tree["a"].at[0, 0].set(jnp.inf)
    assert jax.jit(optx.global_norm)(tree) == np.inf


@pytest.mark.full
def test_grad_and_vmap():
    params, grads = random_tree(shapes=SHAPES), gradients(2, shapes=SHAPES)

    def slopes(keys):
        def loss(b1):
            start, *steps = ({key: tree[key] for key in keys} for tree in (params, *grads))
            return jnp.mean(train(optx.lamb(0.1, b1), start, steps)[0]["c"] ** 2)

        return jax.vmap(jax.grad(loss))(jnp.array([0.5, 0.9]))

    assert_close(slopes("abc"), slopes("c"), 1e-3)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_leaves_do_not_communicate(axis_type):
    mesh = make_mesh((jax.device_count(),), ("data",), (axis_type,))
    params = jax.device_put(random_tree(shapes=SHAPES), NamedSharding(mesh, PartitionSpec("data")))
    tx = optx.adamw(0.1, state_dtype="bfloat16")
    text = (
        jax.jit(tx.step).lower(params, params, tx.init(params)).compile(DEFAULT_FUSIONS).as_text()
    )
    assert not any(name in text for name in ("all-reduce", "all-gather", "collective-permute"))
