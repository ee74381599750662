"""What the caller says has its effect, or is refused."""

import jax.numpy as jnp
import optax
import pytest

import optx

ONE, SGD = jnp.ones(2), optx.sgd(1.0)
PLATEAU = optx.reduce_on_plateau()


@pytest.mark.parametrize(
    ("tx", "keywords", "hint"),
    [
        (optx.accumulate(SGD, 2), {"flsh": True}, "Did you mean flush="),
        (optx.accumulate(optax.adam(0.1), 2), {"flsh": True}, "Did you mean flush="),
        (SGD, {"learning_rate": 0.1}, "set_learning_rate"),
        (SGD, {"temperature": 1.0}, "no link"),
        (optx.accumulate(SGD, 2), {"weight": 2.0}, "weighted=True"),
        (optx.accumulate(optax.adam(0.1), 2), {"weight": 2.0}, "weighted=True"),
        (optx.skip_spikes(optx.chain(SGD, PLATEAU)), {"value": 1.0}, "watch="),
        (optx.skip_spikes(optax.contrib.reduce_on_plateau()), {"value": 1.0}, "watch="),
        (optx.accumulate(optx.skip_spikes(SGD), 2), {"value": 1.0}, "watch="),
    ],
)
def test_a_keyword_that_would_be_ignored_or_misread(tx, keywords, hint):
    with pytest.raises((TypeError, ValueError), match=hint):
        tx.step(ONE, ONE, tx.init(ONE), **keywords)


def test_known_keywords_are_harmless_and_update_takes_any():
    state = SGD.init(ONE)
    assert (SGD.step(ONE, ONE, state, value=1.0, weight=2, flush=True, sync=True)[0] == 0).all()
    assert (SGD.update(ONE, state, ONE, temperature=1.0)[0] == -1).all()


def test_an_average_after_a_window_must_decay_once_a_step():
    window = optx.accumulate(optx.accumulate(SGD, 4), 2)
    for every in (1, 4):
        with pytest.raises(ValueError, match="every=8"):
            optx.chain(window, optx.ema(0.9, every=every))
    assert "ema" in optx.chain(window, optx.ema(0.9, every=16)).init(ONE)


def test_a_sum_is_not_dropped_for_want_of_parameters():
    tx = optx.accumulate(SGD, 2)
    _, state = tx.update([ONE, ONE], tx.init([ONE, ONE]))
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update([ONE, None], state)


def test_set_step_moves_the_schedule_of_multi_steps():
    tx = optx.chain(optax.MultiSteps(optax.sgd(1.0), lambda step: jnp.where(step < 10, 4, 1)))
    assert (tx.step(ONE, ONE, optx.set_step(tx.init(ONE), 10))[0] == 0).all()


def test_set_step_refuses_one_of_several_injected_links():
    def make(rate):
        return optx.chain(optx.clip(1.0), optx.sgd(rate))

    state = optx.inject_hyperparams(make)(optx.linear_schedule(1, 0, 9)).init(ONE)
    with pytest.raises(ValueError, match="name='inject_hyperparams'"):
        optx.set_step(state, 5, "sgd")


def test_a_by_path_is_no_schedule():
    with pytest.raises(TypeError, match=r"mask.*partition"):
        optx.adamw(1.0, weight_decay=optx.by_path({"w": 0.1}, 0.0))
