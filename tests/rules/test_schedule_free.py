"""Schedule-free AdamW: its average, and what may come before and after it in a chain."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.helpers import after_steps

ONE = jnp.ones(2)


@pytest.mark.parametrize("later", [optx.scale(0.1), optx.reduce_on_plateau()], ids=repr)
@pytest.mark.parametrize("wrap", [optx.chain, optx.skip_nonfinite])
def test_rescaling_the_steps_of_schedule_free_is_refused(wrap, later):
    with pytest.raises(ValueError, match=r"(?s)schedule_free_adamw.*rate"):
        optx.chain(wrap(optx.schedule_free_adamw(0.1)), later)


def test_links_may_come_before_schedule_free_and_average_after_it():
    tx = optx.chain(optax.clip(1.0), optx.scale(0.1), optx.schedule_free_adamw(0.1), optx.ema())
    assert tx.step(1.0, jnp.zeros(()), tx.init(jnp.zeros(())))[0] == pytest.approx(-0.1)


def test_schedule_free_keeps_its_average_when_b1_changes():
    params, state = after_steps(optx.schedule_free_adamw(0.1), ONE, ONE, 10)
    ends = [
        after_steps(optx.schedule_free_adamw(0.1, b1=b), params, ONE, 3, state=state)
        for b in (0.9, 0.5)
    ]
    np.testing.assert_allclose(*(optx.eval_params(s, p) for p, s in ends), atol=1e-6)
    assert (ends[1][0] < ends[0][0]).all()


def test_no_foreign_link_may_follow_schedule_free():
    with pytest.raises(ValueError, match="own copy of the weights"):
        optx.chain(optx.schedule_free_adamw(), optax.scale(0.5))
