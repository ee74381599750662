"""What may come before and after a rule that tracks the parameters."""

import jax.numpy as jnp
import optax
import pytest

import optx


@pytest.mark.parametrize("later", [optx.scale(0.1), optx.reduce_on_plateau()], ids=repr)
@pytest.mark.parametrize("wrap", [optx.chain, optx.skip_nonfinite])
def test_rescaling_the_steps_of_schedule_free_is_refused(wrap, later):
    with pytest.raises(ValueError, match=r"(?s)schedule_free_adamw.*rate"):
        optx.chain(wrap(optx.schedule_free_adamw(0.1)), later)


def test_links_may_come_before_schedule_free_and_average_after_it():
    tx = optx.chain(optax.clip(1.0), optx.scale(0.1), optx.schedule_free_adamw(0.1), optx.ema())
    assert tx.step(1.0, jnp.zeros(()), tx.init(jnp.zeros(())))[0] == pytest.approx(-0.1)
