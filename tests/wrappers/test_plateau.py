"""What `reduce_on_plateau` takes for an improvement."""

import jax.numpy as jnp
import pytest

import optx
from tests.helpers import after_steps


def plateau_scale(tx, values):
    state = tx.init(jnp.zeros(()))
    for value in values:
        _, state = tx.update(jnp.ones(()), state, value=value)
    return optx.metrics(state)["reduce_on_plateau/scale"]


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("value", [-0.8, 0.0, 0.8])
def test_a_flat_value_is_a_plateau_whatever_its_sign(value, mode):
    assert plateau_scale(optx.reduce_on_plateau(0.5, 3, mode=mode), [value] * 5) == 0.5


@pytest.mark.parametrize("middle", [-3.0, 0.0, 3.0])
@pytest.mark.parametrize(
    ("mode", "when_rising", "when_falling"), [("min", 0.5, 1), ("max", 1, 0.5)]
)
def test_the_mode_says_which_way_is_better(mode, when_rising, when_falling, middle):
    tx = optx.reduce_on_plateau(0.5, 3, mode=mode)
    rising = [middle + 0.1 * step for step in range(-2, 3)]
    assert plateau_scale(tx, rising) == when_rising
    assert plateau_scale(tx, rising[::-1]) == when_falling


def test_after_accumulate_it_must_judge_once_a_step():
    window = optx.accumulate(optx.sgd(1.0), 16)
    with pytest.raises(ValueError, match=r"reduce_on_plateau\(accumulation_size=16\)"):
        optx.chain(window, optx.reduce_on_plateau())
    tx = optx.chain(window, optx.reduce_on_plateau(accumulation_size=16))
    assert after_steps(tx, 0.0, 1.0, 32, value=1.0)[0] == -2
