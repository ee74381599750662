"""Finite gradients give finite parameters, and a leaf that nothing moves stays as it is."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.helpers import (
    VIEWS,
    assert_close,
    assert_same_bits,
    gradients,
    is_finite,
    random_tree,
    through_step,
    train,
)

views = pytest.mark.parametrize("view", VIEWS)


@pytest.mark.parametrize("position", [0, 3])  # before the first basis, and after
def test_soap_survives_one_huge_element(position):
    tx, grads = optx.skip_nonfinite(optx.soap(0.01)), gradients(24, shapes=(4, 4))
    grads[position] = grads[position].at[1, 2].set(1e20)
    halfway = train(tx, random_tree(shapes=(4, 4)), grads[:12])
    params, state = train(tx, halfway[0], grads[12:], state=halfway[1])
    assert is_finite((params, state))
    assert 1e-3 < jnp.abs(params - halfway[0]).max() < 1


@views
@pytest.mark.parametrize("library", [optx, optax])
def test_adam_goes_on_after_a_gradient_whose_square_overflows(library, view):
    tx = optx.skip_nonfinite(library.adam(0.1))
    params, state = train(tx, jnp.ones(()), [1e21, 1.0, 1.0, 1.0, 1.0], view)
    assert is_finite(state)
    assert_close(params, 0.703, 0, 1e-3)


@views
@pytest.mark.parametrize("gradient", [None, np.zeros(2, np.float32)], ids=["none", "zero"])
@pytest.mark.parametrize(
    "tx",
    [
        optx.chain(optx.adam(0.1), optx.ema()),
        optx.adamw(0.1),
        optx.lookahead(optx.adam(0.1), 2),
    ],
    ids=["ema", "adamw", "lookahead"],
)
def test_an_attention_mask_among_the_parameters(tx, gradient, view):
    mask = jnp.array([0, -jnp.inf])
    grads = {"w": jnp.ones(2), "mask": gradient}
    params, state = train(tx, {"w": jnp.ones(2), "mask": mask}, [grads] * 4, view)
    assert_same_bits([params["mask"], optx.eval_params(state, params)["mask"]], [mask, mask])
    assert (params["w"] < 1).all()


@pytest.mark.parametrize("wrap", [optx.master_weights, optx.kahan, optx.stochastic_rounding])
def test_the_largest_float8(wrap):
    tx, start = wrap(optx.sgd(0.1)), jnp.asarray(np.array([448, -448, 256], jnp.float8_e4m3fn))
    params, state = through_step(tx, jnp.zeros(3), start, tx.init(start))
    assert_same_bits(params, start)
    assert is_finite(state)


@pytest.mark.parametrize("value", [0.0, 1e-25, 1e30])
def test_the_norm_of_a_gradient_that_the_compiler_knows(value):
    """A parameter that the loss does not use has one. It takes `make test-optimised` to fail."""
    norm = jax.jit(lambda: optx.global_norm(jnp.full(16, value)))()
    assert float(norm) == pytest.approx(4 * value, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    "ahead",
    [
        [optx.clip_by_global_norm(1e30)],
        [optx.clip_by_global_norm(1.0), optx.scale(1e30)],
        [optx.masked(optx.clip_by_global_norm(1.0), [True, False])],
    ],
)
def test_only_a_clip_that_bounds_the_gradients_spares_them_the_clamp(ahead):
    tx, grads = optx.chain(*ahead, optx.adam(0.5)), [jnp.full(2, 1e25)] * 2
    params = [jnp.ones(2)] * 2
    new, state = jax.jit(tx.step)(grads, params, tx.init(params))
    assert all(jnp.isfinite(x).all() for x in state["adam"].nu)
    np.testing.assert_allclose(new, 0.5, rtol=1e-5)
