"""Each platform's program, exported and then run here, gives the CPU's result in its own way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.helpers import assert_close, assert_same_bits, gradients, random_tree, recipe
from tests.platforms import as_on

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="compares with a CPU")


@pytest.mark.quick("cuda-*", "tpu-*")
@pytest.mark.parametrize(("platform", "branches"), [("cuda", 0), ("rocm", 0), ("tpu", 3)])
def test_the_guarded_recipe(platform, branches):
    tx, params, grads = optx.skip_nonfinite(recipe()), random_tree(), gradients(8)
    theirs = ours = params, tx.init(params)
    step = as_on(platform, tx.step, grads[0], *ours)
    assert step.as_text().count(" conditional(") == branches
    for count, g in enumerate(grads):
        if count == 2:  # on the step that would sync
            skipped = step(g | {"b": jnp.full(4, jnp.nan)}, *theirs)
            assert_same_bits(skipped[0], theirs[0])
            assert_same_bits(*(x[1]["skip_nonfinite"].inner for x in (skipped, theirs)))
        theirs, ours = step(g, *theirs), jax.jit(tx.step)(g, *ours)
    assert_close(theirs, ours)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_norm_of_any_size_needs_no_branch(platform):
    tree = random_tree(shapes={"rows": (3, 256), "vector": (5,), "scalar": ()})
    norm = as_on(platform, optx.global_norm, tree)
    assert " conditional(" not in norm.as_text()
    for size in [0.0, *10.0 ** np.arange(-26 if platform == "cuda" else -34, 37, 2)]:
        scaled = jax.tree.map(lambda x, size=size: np.float32(size) * x, tree)
        exact = np.sqrt(sum(np.sum(np.asarray(x, np.float64) ** 2) for x in scaled.values()))
        np.testing.assert_allclose(norm(scaled), exact, rtol=1e-5)
    assert norm(tree | {"scalar": np.float32(np.inf)}) == np.inf
    assert np.isnan(norm(tree | {"scalar": np.float32(np.nan)}))


@pytest.mark.parametrize("size", [1e5, 1e7, 1e10, 3e38])
def test_a_gpu_clips_many_equal_gradients_of_any_size(size):
    tx, grads = optx.clip_by_global_norm(1.0), jnp.full((1024, 1024), size)
    updates = as_on("cuda", tx.update, grads, None)(grads, None)[0]
    np.testing.assert_allclose(updates[0, :2], 1 / 1024, rtol=1e-4)


def test_random_rounding_is_the_same_everywhere():
    tx = optx.stochastic_rounding(optx.sgd(2.0**-10))
    params = {name: jnp.ones((32, 32), jnp.bfloat16) for name in "ab"}
    args = params, params, tx.init(params)
    rounded = as_on("cuda", tx.step, *args)(*args)[0]
    assert_same_bits(rounded, tx.step(*args)[0])
    assert (rounded["a"] != rounded["b"]).any()
