"""SOAP against Algorithms 3 and 4 of arXiv:2409.11321 in float64, and with narrow state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.helpers import assert_close, gradients, is_finite, random_tree, train
from tests.rules.references import least_squares

B1, B2, EPS, DECAY, RATE = 0.9, 0.8, 1e-8, 0.1, 0.05
SHAPE = (5, 4)


def paper(w, gradient, steps, frequency, rate=RATE, decay=DECAY, departures=()):
    """Yields the weights after each step. The paper leaves the start open: here it is the identity.

    With no `departures` this is the paper's algorithm, with AdamW's corrections and decay.
    """
    ql, qr = np.eye(len(w)), np.eye(len(w.T))
    m = v = left = right = 0
    for t in range(1, steps + 1):
        g = gradient(t, w)
        m = B1 * m + (1 - B1) * g
        v = B2 * v + (1 - B2) * (ql.T @ g @ qr) ** 2
        n = (ql.T @ m @ qr) / (1 - B1**t) / (np.sqrt(v / (1 - B2**t)) + EPS)
        step = ql @ n @ qr.T
        kept = w * (step * w >= 0) if "cautious" in departures else w
        w = w - rate * (step + decay * kept)
        left, right = B2 * left + (1 - B2) * g @ g.T, B2 * right + (1 - B2) * g.T @ g
        old_l, old_r = ql, qr
        if t == 1:
            ql, qr = (np.linalg.eigh(gram)[1][:, ::-1] for gram in (left, right))
        elif (t - ("later" in departures)) % frequency == 0:
            ql, qr = np.linalg.qr(left @ ql)[0], np.linalg.qr(right @ qr)[0]
        if "carry" in departures:
            v = (ql.T @ old_l) ** 2 @ v @ (old_r.T @ qr) ** 2
        yield w


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("cautious", [False, True])
def test_two_departures_are_all_that_separate_it_from_the_paper(cautious):
    start, grads = random_tree(0, np.float64, SHAPE), gradients(12, np.float64, SHAPE)
    tx = optx.soap(RATE, B1, B2, EPS, DECAY, precondition_frequency=3, cautious_decay=cautious)
    departures = ("later", "carry", *["cautious"] * cautious)
    *_, w = paper(
        np.array(start), lambda t, _: np.array(grads[t - 1]), 12, 3, departures=departures
    )
    assert_close(train(tx, start, grads)[0], w, 1e-7, 1e-7)


@pytest.mark.usefixtures("x64")
def test_it_is_the_papers_algorithm_once_the_basis_has_settled():
    """Gradients with fixed singular vectors, on which neither departure has a lasting effect."""
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.standard_normal((4, 4)))[0] for _ in range(2))
    grads = [(u * [27, 9, 3, 1] * rng.uniform(0.9, 1.1, 4)) @ v.T for _ in range(120)]
    *_, before, after = paper(np.zeros((4, 4)), lambda t, _: grads[t - 1], 120, 3, decay=0)
    tx = optx.soap(RATE, B1, B2, EPS, 0.0, precondition_frequency=3)
    _, state = train(tx, jnp.zeros((4, 4)), grads[:-1])
    assert_close(tx.update(grads[-1], state)[0], after - before, 1e-5, 1e-6)


def largest_moves(tx, grads):
    def step(state, g):
        updates, state = tx.update(g, state, jnp.zeros_like(g))
        return state, jnp.abs(updates).max()

    return np.array(jax.lax.scan(step, tx.init(grads[0]), grads)[1])


def rank_one_gradients():
    rng = np.random.default_rng(0)
    return np.multiply.outer(1 + rng.standard_normal(300), np.outer(*rng.standard_normal((2, 32))))


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_narrow_state_on_rank_one_gradients(state_dtype):
    grads = rank_one_gradients().astype(np.float32)
    assert 0.1 < largest_moves(optx.soap(1.0, state_dtype=state_dtype), grads).max() < 2


def weight_error(state_dtype, steps=1500):
    hessian, truth = (x.astype(np.float32) for x in least_squares(16, 1e-3))
    rate = optx.cosine_decay_schedule(0.02, steps)
    tx, start = optx.soap(rate, weight_decay=0.0, state_dtype=state_dtype), jnp.zeros((16, 16))

    def step(_, carry):
        return tx.step(hessian @ (carry[0] - truth), *carry)

    w = jax.lax.fori_loop(0, steps, step, (start, tx.init(start)))[0]
    return np.linalg.norm(w - truth) / np.linalg.norm(truth)


def test_int8_state_solves_badly_scaled_least_squares():
    assert weight_error("int8") < 0.1


@pytest.mark.full  # the test above is a smaller one of the same kind
def test_int8_state_leaves_no_weight_far_off():
    hessian, truth = (x.astype(np.float32) for x in least_squares(32, 1e-3))
    truth *= 2  # far enough that the flattest directions need their full steps
    tx = optx.soap(optx.cosine_decay_schedule(1e-2, 1000), weight_decay=0.0, state_dtype="int8")

    def step(_, carry):
        return tx.step(hessian @ (carry[0] - truth), *carry)

    start = jnp.zeros((32, 32))
    w = jax.lax.fori_loop(0, 1000, step, (start, tx.init(start)))[0]
    assert np.abs(w - truth).max() < 0.01


@pytest.mark.parametrize("name", ["eigh", "qr"])
def test_a_factorisation_that_fails_leaves_the_old_basis(name, monkeypatch):
    class failing(optx.soap):  # a class of its own, so that no trace of the real one is reused
        pass

    monkeypatch.setattr(jnp.linalg, name, lambda x: (x * jnp.nan, x * jnp.nan))
    tx = optx.skip_nonfinite(failing(RATE, precondition_frequency=1))
    start, grads = random_tree(shapes=SHAPE), gradients(2, shapes=SHAPE)
    params, state = train(tx, start, grads[: 1 + (name == "qr")])
    basis = state["skip_nonfinite"].inner["failing"].basis_1
    assert is_finite((params, state))
    if name == "eigh":
        assert_close(basis, np.eye(4))
    else:  # still the first gradient's singular vectors
        assert_close(abs(np.linalg.svd(grads[0])[2] @ basis), np.eye(4), atol=1e-4)
