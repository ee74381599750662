"""In 8 bits, an average whose every step is under the lowest rung still arrives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.helpers import after_steps

RULES = {
    "ademamix": lambda **options: optx.ademamix(1e-3, **options),
    "injected": lambda **options: optx.inject_hyperparams(optx.ademamix)(1e-3, **options),
    "adam": lambda **options: optx.adam(1e-3, b1=0.9999, **options),
}


@pytest.mark.quick("ademamix-0.1")
@pytest.mark.parametrize("late", [0.1, -0.003])
@pytest.mark.parametrize("rule", RULES)
def test_elements_that_wake_up_beside_a_large_one_move_as_in_float32(rule, late):
    def moved(tx):
        def step(i, carry):
            return tx.step(jnp.full(64, jnp.where(i < 10_000, 0, late)).at[0].set(1), *carry)

        start = jnp.zeros(64)
        return float(jax.lax.fori_loop(0, 20_000, step, (start, tx.init(start)))[0][1:].mean())

    assert moved(RULES[rule](state_dtype="int8")) == pytest.approx(moved(RULES[rule]()), rel=0.3)


def mean(x):
    return np.asarray(x, np.float64).mean()


def test_small_elements_of_an_8_bit_row_keep_their_momentum():
    def moved(tx):
        first = jnp.zeros(256).at[0].set(1)
        params, state = after_steps(tx, jnp.zeros(256), first, 200)
        return -mean(after_steps(tx, params, jnp.maximum(first, 2e-4), 200, state=state)[0][1:])

    assert moved(optx.adam(1e-3, state_dtype="int8")) == pytest.approx(moved(optx.adam(1e-3)), 0.15)
