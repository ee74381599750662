"""Narrow state does not blow a step up, and small steps do not stall."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.helpers import VIEWS, assert_close, assert_same_bits, random_tree, repeat, started

views = pytest.mark.parametrize("view", VIEWS)


def test_an_int8_first_moment_beside_an_exact_second():
    tx = optx.adam(1.0, mu_dtype="int8")
    sizes = np.where(np.arange(64) == 0, 1, 1e-7)
    noise = np.random.default_rng(0).standard_normal((300, 64, 64))

    def step(state, g):
        updates, state = tx.update(g, state)
        return state, jnp.abs(updates).max(0)

    grads = (sizes * (1 + 0.1 * noise)).astype(np.float32)
    moves = np.asarray(jax.lax.scan(step, tx.init(grads[0]), grads)[1])
    assert moves.max() < 5
    assert moves[:, 0].min() > 0.5


@views
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_narrow_schedule_free_state_leaves_wide_parameters_their_bits(state_dtype, view):
    tx, start = optx.schedule_free_adamw(1e-4, state_dtype=state_dtype), random_tree()
    params, state = repeat(tx, start, jax.tree.map(np.zeros_like, start), 5, view)
    assert_same_bits(params, start)
    assert_close(optx.eval_params(state, params), start, 1e-6, 0)


class signed_nu(optx.Rule):
    start: float = 0.0
    state_dtype: str | None = "int8"

    @staticmethod
    def slots(p, h):
        return {"nu": h.start}

    @staticmethod
    def apply(g, p, slots, h):
        slots.nu += g
        return slots.nu


def test_a_square_slot_may_not_start_negative_in_int8():
    with pytest.raises(ValueError, match=r"(?s)'nu'.*squares"):
        signed_nu(-1.0).init(jnp.ones(32))


def test_a_slot_named_nu_keeps_its_sign_once_it_is_declared_no_square():
    class declared(signed_nu):
        squares = ()

    tx, grads = declared(-1.0), jnp.array([-1.0, 3.0] * 16)
    assert_close(tx.update(grads, tx.init(grads))[0], np.array([-2, 2] * 16))


@views
def test_kahan_keeps_steps_below_the_spacing_of_its_compensation(view):
    ones = jnp.ones(64, jnp.bfloat16)
    params, _ = repeat(optx.kahan(optx.adam(1e-5)), ones, -ones, 10_000, view)
    assert_close(params, np.full(64, 1.1), 0, 0.012)  # bfloat16's spacing is 0.008


@pytest.mark.parametrize(("decay", "target"), [(0.9999, 2.0), (0.999999, 1.05)])
def test_a_float32_average_does_not_stall(decay, target):
    tx, params, steps = optx.ema(decay), jnp.full(4, target), 100_000
    state = started(tx, jnp.ones(4))
    assert sum(x.nbytes for x in jax.tree.leaves(state) if x.ndim) == params.nbytes
    state = jax.lax.fori_loop(0, steps, lambda _, s: tx.update(0 * params, s, params)[1], state)
    exact = target - (target - 1) * decay**steps
    assert_close(optx.eval_params(state, params), np.full(4, exact), 0, 4e-5)


@views
@pytest.mark.parametrize("wrap", [optx.master_weights, optx.kahan, optx.stochastic_rounding])
def test_an_edit_to_the_parameters_reaches_the_wide_copy(wrap, view):
    tx, params = wrap(optx.sgd(0.1)), jnp.zeros(4, jnp.bfloat16)

    def projected(_, carry):
        params, state = view(tx, jnp.ones(4), *carry)
        return jnp.maximum(params, 0), state

    carry = jax.lax.fori_loop(0, 200, projected, (params, tx.init(params)))
    assert_close(view(tx, -jnp.ones(4), *carry)[0], np.full(4, 0.1), 0, 1e-3)
