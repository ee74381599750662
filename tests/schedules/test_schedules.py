import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx

CYCLE = {"init_value": 0.0, "peak_value": 1.0, "warmup_steps": 3, "decay_steps": 20}
CASES = [
    ("constant_schedule", (0.3,)),
    ("linear_schedule", (1.0, 0.1, 20, 5)),
    ("polynomial_schedule", (1.0, 0.1, 2.5, 20, 3)),
    ("exponential_decay", (1.0, 7, 0.5)),
    ("exponential_decay", (1.0, 16, 0.5, 3, True)),
    ("exponential_decay", (1.0, 7, 0.5, 3, True, 0.1)),
    ("exponential_decay", (1.0, 7, 1.5, 0, False, 3.0)),
    ("exponential_decay", (1.0, 0, 0.5)),
    ("cosine_decay_schedule", (2.0, 40, 0.1, 2.0)),
    ("warmup_cosine_decay_schedule", (0.1, 1.0, 10, 50, 0.05, 1.5)),
    ("warmup_cosine_decay_schedule", (0.0, 1.0, 0, 50)),
    ("piecewise_constant_schedule", (1.0, {30: 0.1, 10: 0.5})),
    ("piecewise_constant_schedule", (1.0,)),
    ("cosine_onecycle_schedule", (55, 1.0)),
    ("cosine_onecycle_schedule", (55, 1.0, 0.5, 4.0, 10.0)),
    ("linear_onecycle_schedule", (55, 1.0)),
    ("linear_onecycle_schedule", (80, 2.0, 0.1, 0.5, 4.0, 10.0)),
    ("piecewise_interpolate_schedule", ("linear", 1.0, {30: 0.1, 10: 2.0})),
    ("piecewise_interpolate_schedule", ("cosine", 1.0, {0: 3.0, 30: 0.0, 10: 2.0})),
    ("piecewise_interpolate_schedule", ("cosine", 0.5)),
    ("warmup_constant_schedule", (0.1, 1.0, 10)),
    ("warmup_exponential_decay_schedule", (0.1, 1.0, 10, 8, 0.5)),
    ("warmup_exponential_decay_schedule", (0.0, 1.0, 0, 8, 0.5, 3, True, 0.1)),
    ("sgdr_schedule", ([CYCLE, CYCLE | {"peak_value": 0.5, "end_value": 0.1}],)),
    ("join_schedules", ([optx.linear_schedule(0, 1, 9), optx.exponential_decay(1, 5, 0.5)], [12])),
]


@pytest.mark.parametrize(("name", "args"), CASES, ids=[case[0] for case in CASES])
def test_matches_optax_and_is_a_value(name, args):
    ours, steps = getattr(optx, name)(*args), jnp.arange(100)
    expected = jax.vmap(lambda step: jnp.asarray(getattr(optax, name)(*args)(step)))(steps)
    with jax.numpy_dtype_promotion("strict"):
        for values in (ours(steps), jax.jit(jax.vmap(ours))(steps)):
            np.testing.assert_allclose(values, expected, rtol=1e-5, atol=1e-6)
    assert float(ours(13)) == pytest.approx(float(expected[13]), abs=1e-6)
    assert np.isfinite(ours(2**31 - 1))
    assert len({ours, pickle.loads(pickle.dumps(ours)), eval(repr(ours), vars(optx))}) == 1


def test_a_staircase_drops_exactly_on_its_boundary():
    values = jax.jit(optx.exponential_decay(1.0, 41, 0.5, staircase=True))(np.arange(200))
    np.testing.assert_allclose(values, 0.5 ** (np.arange(200) // 41), rtol=1e-6)


def test_warmup_stable_decay():
    values = optx.warmup_stable_decay_schedule(0.1, 1.0, 10, 20, 30, 0.2)(np.arange(80))
    expected = np.interp(np.arange(80), [0, 10, 30, 60], [0.1, 1.0, 1.0, 0.2])
    np.testing.assert_allclose(values, expected, rtol=1e-6)


def test_arguments_may_be_traced():
    slope = jax.grad(lambda peak: optx.warmup_cosine_decay_schedule(0.0, peak, 10, 50)(5))(1.0)
    assert slope == pytest.approx(0.5)


def stretched(n, dicts=True):
    """Every schedule whose shape does not depend on its length, with lengths in units of `n`."""
    cycle = CYCLE | {"warmup_steps": n, "decay_steps": 3 * n}
    steps = (n, 3 * n) if dicts else (1, 3)  # a traced number cannot be a key
    return [
        optx.constant_schedule(0.3),
        optx.linear_schedule(1.0, 0.1, 4 * n, n),
        optx.polynomial_schedule(1.0, 0.1, 2.5, 4 * n, n),
        optx.exponential_decay(1.0, 2 * n, 0.5, n),
        optx.exponential_decay(1.0, 2 * n, 0.5, n, True, 0.2),
        optx.cosine_decay_schedule(2.0, 4 * n, 0.1),
        optx.warmup_constant_schedule(0.1, 1.0, 3 * n),
        optx.warmup_cosine_decay_schedule(0.1, 1.0, n, 5 * n),
        optx.warmup_exponential_decay_schedule(0.1, 1.0, n, 2 * n, 0.5, n, True),
        optx.warmup_stable_decay_schedule(0.1, 1.0, n, 2 * n, 3 * n),
        optx.piecewise_constant_schedule(1.0, dict(zip(steps, (0.5, 0.1)))),
        optx.piecewise_interpolate_schedule("cosine", 1.0, dict(zip(steps, (0.5, 0.1)))),
        optx.cosine_onecycle_schedule(4 * n, 1.0, 0.25),
        optx.linear_onecycle_schedule(4 * n, 1.0, 0.25, 0.75),
        optx.sgdr_schedule([cycle, cycle]),
        optx.join_schedules([optx.constant_schedule(1), optx.linear_schedule(2, 0, 4 * n)], [n]),
    ]


def test_every_schedule_is_stretched():
    names = {type(schedule).__name__ for schedule in stretched(1)}
    assert names | {"power_decay"} == set(optx._schedules.__all__)


@pytest.mark.quick("2147483653")
@pytest.mark.parametrize("n", [2**28 + 1, 2**30 + 1, 2**31 + 5, 1e13])
def test_steps_and_lengths_beyond_32_bits(n):
    units = np.arange(8)
    steps = units * int(n)
    for short, long in zip(stretched(1), stretched(n)):
        expected = np.asarray(short(units))
        np.testing.assert_allclose(long(steps), expected, atol=1e-6, err_msg=repr(long))
        assert long(int(steps[3])) == pytest.approx(expected[3], abs=1e-6)
    for dtype in (np.int32, np.uint32):
        held = steps <= np.iinfo(dtype).max
        values = jax.jit(lambda x: [long(x) for long in stretched(n)])(steps[held].astype(dtype))
        expected = [short(units)[held] for short in stretched(1)]
        np.testing.assert_allclose(values, expected, atol=1e-6)


@pytest.mark.parametrize("n", [2**24 + 1, 2**31 - 1, 2**31 + 5, 2**50 + 1])
def test_a_jump_falls_on_its_very_step(n):
    halves = [optx.constant_schedule(1.0), optx.linear_schedule(0.5, 0.0, 2)]
    for schedule in (
        optx.piecewise_constant_schedule(1.0, {n: 0.5}),
        optx.exponential_decay(1.0, n, 0.5, staircase=True),
        optx.join_schedules(halves, [n]),
    ):
        assert (schedule(n - 1), schedule(n)) == (1.0, 0.5)
        assert jax.jit(schedule)(min(n - 1, 2**31 - 1)) == 1.0
    assert optx.join_schedules(halves, [n])(n + 1) == 0.25


def test_an_exponential_has_died_away_beyond_32_bits():
    assert optx.exponential_decay(1.0, 10, 0.5)(np.int64(2**31 + 5)) == 0
    assert optx.exponential_decay(0.0, 10, 2.0)(2**40) == 0
    assert optx.exponential_decay(1.0, 10, 2.0, end_value=10**10)(2**40) == 1e10


def test_a_decay_rate_that_float32_cannot_tell_from_one():
    assert optx.exponential_decay(1.0, 1, 1 - 1e-9)(10**9) == pytest.approx(math.exp(-1))


def test_before_step_zero_a_schedule_has_its_first_value():
    for schedule in [*stretched(100), optx.power_decay(0.1)]:
        for step in (-1, -(2**31), -(2**40), -0.5):
            assert schedule(step) == schedule(0), schedule


@pytest.mark.parametrize("dtype", [jnp.uint8, jnp.int8, jnp.bfloat16])
def test_a_narrow_step(dtype):
    run = jax.jit(lambda step: [schedule(step) for schedule in stretched(100)])
    np.testing.assert_allclose(run(jnp.array(120, dtype)), run(120), atol=1e-6)


@pytest.mark.parametrize("name", ["transition_steps", "transition_begin"])
def test_a_negative_length_or_start_means_what_it_does_in_optax(name):
    for schedule, options in [
        (optx.linear_schedule, {"end_value": 0.0}),
        (optx.polynomial_schedule, {"end_value": 0.0, "power": 2.5}),
        (optx.exponential_decay, {"decay_rate": 0.5}),
    ]:
        options |= {"transition_steps": 5, name: -3}
        ours, theirs = (f(1.0, **options) for f in (schedule, getattr(optax, schedule.__name__)))
        for step in range(8):
            assert ours(step) == pytest.approx(float(theirs(step)), abs=1e-6)


def test_phases_of_no_steps_are_skipped():
    steps = np.arange(4)
    for schedule, expected in [
        (optx.linear_schedule(0.1, 1.0, 0), [1] * 4),
        (optx.linear_schedule(0.0, 1.0, 0, 2), [0, 0, 1, 1]),
        (optx.polynomial_schedule(0.0, 1.0, 2.5, 0, 2), [0, 0, 1, 1]),
        (optx.warmup_constant_schedule(0.1, 1.0, 0), [1, 1, 1, 1]),
        (optx.exponential_decay(1.0, 0, 0.5, staircase=True), [1, 1, 1, 1]),
        (optx.exponential_decay(1.0, 5, 0.0), [1, 1, 1, 1]),
        (optx.warmup_stable_decay_schedule(0.0, 1.0, 0, 2, 0), [1, 1, 0, 0]),
        (optx.cosine_onecycle_schedule(2, 1.0, 0.0, 2.0, 2.0), [1, 0.625, 0.25, 0.25]),
        (optx.linear_onecycle_schedule(2, 1.0, 0.0, 1.0, 2.0, 2.0), [1, 0.75, 0.25, 0.25]),
        (optx.linear_onecycle_schedule(3, 1.0, 0.4, 0.4, 2.0, 2.0), [0.5, 0.5, 0.375, 0.25]),
    ]:
        np.testing.assert_allclose(schedule(steps), expected, atol=1e-6, err_msg=repr(schedule))
    with pytest.raises(ValueError, match=r"pct_final.*at least pct_start=0\.5"):
        optx.linear_onecycle_schedule(10, 1.0, 0.5, 0.4)


def test_lengths_may_be_traced():
    def values(n):
        return [schedule(jnp.arange(20)) for schedule in stretched(n, dicts=False)]

    np.testing.assert_allclose(jax.jit(values)(3), values(3), atol=1e-6)


@pytest.mark.parametrize(("sigma_rel", "gamma"), [(0.05, 16.97), (0.1, 6.94), (12**-0.5, 0.0)])
def test_power_decay(sigma_rel, gamma):
    exact = np.roots([1, 7, 16 - sigma_rel**-2, 12 - sigma_rel**-2]).real.max()
    assert exact == pytest.approx(gamma, abs=5e-3)  # the paper's values
    t = np.array([1, 2, 10, 10**3, 10**6, 10**9, 10**11])
    expected, schedule = (1 - 1 / t) ** (exact + 1), optx.power_decay(sigma_rel)
    np.testing.assert_allclose(schedule(t - 1), expected, rtol=2e-6)
    np.testing.assert_allclose(schedule._complement(t - 1), 1 - expected, rtol=1e-5)
    traced = jax.jit(jax.jacfwd(lambda x: (optx.power_decay(x)(np.arange(2)),) * 2, has_aux=True))
    slopes, values = traced(sigma_rel)
    np.testing.assert_allclose(values, expected[:2], rtol=1e-4)
    assert slopes[0] == 0 and slopes[1] > 0


def test_power_decay_gives_an_average_of_that_width():
    decays = np.asarray(optx.power_decay(0.1)(np.arange(2000)), np.float64)
    weights = (1 - decays) * np.append(np.cumprod(decays[:0:-1])[::-1], 1)
    position = np.arange(1, 2001) / 2000
    assert weights.sum() == pytest.approx(1)
    assert np.sqrt(np.cov(position, aweights=weights, ddof=0)) == pytest.approx(0.1, rel=1e-3)
    with pytest.raises(ValueError, match=r"sigma_rel must be in \(0, 0.3\]"):
        optx.power_decay(0.5)


def test_a_schedule_of_the_users_own_does_not_overflow_at_the_last_count():
    tx, last = optx.sgd(lambda t: 1 / (t + 1)), jnp.iinfo(jnp.int32).max
    state = {"sgd": tx.init(0.0)["sgd"]._replace(steps=jnp.int32(last))}
    np.testing.assert_allclose(tx.update(1.0, state)[0], -1 / last, 1e-4)


def test_a_ramp_of_no_steps_is_at_its_end():
    assert optx.warmup_constant_schedule(0, 0.1, 0)(0) == optx.linear_schedule(0, 0.1, 0)(0) == 0.1
    assert optx.polynomial_schedule(0, 1, 2, 0, 2)(jnp.arange(4)).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("length", [0, jnp.int32(0)], ids=["number", "array"])
def test_a_ramp_of_no_steps_is_no_annealing_and_no_warm_up(length):
    for ends in [(1e-3, 0.0), (0.0, 1e-3), (-1e-3, 0.0)]:
        for ramp in (
            optx.linear_schedule(*ends, length),
            optx.polynomial_schedule(*ends, 2, length),
        ):
            np.testing.assert_allclose(ramp(jnp.arange(3)), sum(ends))
    assert optx.warmup_cosine_decay_schedule(0.0, 1.0, length, 10)(0) == 1


def test_a_share_of_the_run_is_not_taken_for_a_number_of_steps():
    with pytest.raises(ValueError, match=r"warmup_steps is a number of steps, got 0\.03"):
        optx.warmup_cosine_decay_schedule(0.0, 1.0, 0.03, 1000)
    with pytest.raises(ValueError, match="transition_steps is a number of steps"):
        optx.linear_schedule(0.0, 1.0, 0.1)
