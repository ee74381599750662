"""No program is taken for another, and no size is silently too large."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx

ONES = jnp.ones(2)


def test_a_rule_runs_the_code_that_is_defined_now(capsys):
    helpers = {"f": lambda g: -g}

    class mine(optx.Rule):
        @staticmethod
        def apply(g, p, slots, h):
            print(g)
            return helpers["f"](g)

    def result(wrap):
        return wrap(lambda x: mine().step(x, x, mine().init(x)))(ONES)[0][0]

    assert result(jax.jit) == result(lambda f: f) == 0
    helpers["f"] = lambda g: -2 * g
    assert result(jax.jit) == result(lambda f: f) == -1
    assert capsys.readouterr().out.count("[1. 1.]") == 2


def test_arguments_of_other_types_make_other_programs():
    class typed(optx.Rule):
        value: object = 1

        @staticmethod
        def apply(g, p, slots, h):
            return g * [bool, int, float].index(type(h.value))

    update = jax.jit(lambda tx: tx.update(ONES, tx.init(ONES))[0][0], static_argnums=0)
    assert [update(typed(x)) for x in (1, 1.0, True)] == [1, 2, 0]


@pytest.mark.parametrize(
    "rule", [optx.sgd, optx.momentum, lambda rate: optx.chain(optx.sgd(1.0), optx.scale(rate))]
)
def test_a_guard_takes_no_step_at_an_infinite_rate(rule):
    tx = optx.skip_nonfinite(rule(lambda t: 0.1 * t**-0.5))
    params, state = jax.jit(tx.step)(ONES, ONES, tx.init(ONES))
    assert params.tolist() == [1, 1]
    np.testing.assert_allclose(jax.jit(tx.step)(ONES, params, state)[0], 0.9, 1e-6)


@pytest.mark.parametrize(
    "link", [optx.nadamw(0.1, weight_decay=lambda t: 1 / t), optx.ema(lambda t: 1 - 1 / t)]
)
def test_a_guard_survives_other_infinite_schedules(link):
    tx = optx.skip_nonfinite(link)
    params, state = jax.jit(tx.step)(ONES, ONES, tx.init(ONES))
    assert np.all(params != 1)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((params, state)))


def test_factors_beyond_32_bits():
    grads = jnp.ones((2, 1))
    for tx, expected in [(optx.scale(4 ** np.array([[0], [16]])), 1), (optx.scale(2**32), 2**32)]:
        assert tx.update(grads, tx.init(grads))[0].ravel().tolist() == [expected, 2**32]


def test_nesting_has_a_limit():
    tx = optx.sgd(1.0)
    for _ in range(31):
        tx = optx.skip_nonfinite(tx)
    assert jax.eval_shape(tx.step, ONES, ONES, tx.init(ONES))[0].shape == (2,)
    with pytest.raises(ValueError, match="at most 32 deep"):
        optx.skip_nonfinite(optx.skip_nonfinite(tx))


def test_a_long_chain_stays_flat_and_compiles_nothing_for_each_constant(compilations):
    tx, links = optx.chain(), [optx.scale(1 + i / 1000) for i in range(1, 200)]
    for link in links:
        tx = optx.chain(tx, link)
    assert tx == optx.chain(*links)
    tx.update(ONES, tx.init(ONES))
    assert len(compilations) < 20


def test_many_clips_take_work_in_proportion():
    def size(count):
        tx = optx.chain(*[optx.clip_by_global_norm(1.0)] * count)
        return len(jax.make_jaxpr(tx.update)(ONES, tx.init(ONES)).eqns)

    assert size(40) <= 2 * size(20)
