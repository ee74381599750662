"""Rules against float64 NumPy, written from their equations."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.helpers import VIEWS, assert_close, gradients, random_tree, through_update, train

STEPS, SHAPE = 12, (5, 4)
pytestmark = pytest.mark.usefixtures("x64")


def rate(step):
    return 0.1 / (1 + step.astype(float) if hasattr(step, "astype") else 1 + step)


def check(tx, reference, shape=SHAPE, dtype=np.float64, rtol=1e-9, views=VIEWS):
    params, grads = random_tree(0, dtype, shape), gradients(STEPS, dtype, shape)
    expected = reference(np.array(params), [np.array(g) for g in grads])
    for view in views:
        assert_close(train(tx, params, grads, view)[0], expected, rtol, rtol)


@pytest.mark.parametrize(("decay", "nesterov"), [(None, False), (0.9, False), (0.9, True)])
def test_sgd(decay, nesterov):
    def reference(p, grads, b=0):
        for step, g in enumerate(grads):
            b = (decay or 0) * b + g
            p = p - rate(step) * (decay * b + g if nesterov else b)
        return p

    check(optx.sgd(rate, decay, nesterov), reference)


@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum(nesterov):
    def reference(p, grads, v=0):
        for step, g in enumerate(grads):
            v = 0.8 * v - rate(step) * g
            p = p + (0.8 * v - rate(step) * g if nesterov else v)
        return p

    check(optx.momentum(rate, 0.8, nesterov), reference)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize(
    ("nesterov", "amsgrad", "maximize"), [(0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 1)]
)
def test_adamw(nesterov, amsgrad, maximize, dtype):
    b1, b2, eps, eps_root, decay = 0.8, 0.7, 1e-3, 1e-4, 0.3

    def reference(p, grads, m=0, v=0, top=0):
        for t, g in enumerate(grads, 1):
            g = -g if maximize else g
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * abs(g) ** 2
            top = np.maximum(top, v) if amsgrad else v
            m_hat = m / (1 - b1**t)
            if nesterov:
                m_hat = b1 * m / (1 - b1 ** (t + 1)) + (1 - b1) * g / (1 - b1**t)
            lr = rate(t - 1)
            p = p * (1 - lr * decay) - lr * m_hat / (np.sqrt(top / (1 - b2**t) + eps_root) + eps)
        return p

    options = {"nesterov": nesterov, "amsgrad": amsgrad, "maximize": maximize}
    check(
        optx.adamw(rate, b1, b2, eps, eps_root, weight_decay=decay, **options),
        reference,
        dtype=dtype,
    )


@pytest.mark.parametrize("name", ["adamw", "lion"])
def test_cautious_decay(name):
    b1, b2, decay = 0.8, 0.7, 0.5

    def reference(p, grads, m=0, v=0, spared=0):
        for t, g in enumerate(grads, 1):
            if name == "lion":
                u, m = np.sign(b1 * m + (1 - b1) * g), b2 * m + (1 - b2) * g
            else:
                m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
                u = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + 1e-8)
            spared += np.mean(u * p < 0) / len(grads)
            p = p - rate(t - 1) * (u + decay * (u * p >= 0) * p)
        assert 0.2 < spared < 0.8
        return p

    check(getattr(optx, name)(rate, b1, b2, weight_decay=decay, cautious_decay=True), reference)


def test_no_learning_rate_leaves_the_direction_unscaled_and_its_sign_unflipped():
    def reference(p, grads, m=0, v=0):
        for t, g in enumerate(grads, 1):
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            p = p + m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) + 0.1 * p
        return p

    tx = optx.adamw(None, weight_decay=0.1)
    check(tx, reference, views=[through_update])
    with pytest.raises(ValueError, match="learning_rate"):
        tx.step(1.0, 0.0, tx.init(0.0))
    assert "adamw/learning_rate" not in optx.metrics(tx.init(0.0))


@pytest.mark.quick("float64-5-4", "complex128-4-1")
@pytest.mark.parametrize(("limit", "frequency"), list(itertools.product([4, 5], [1, 4])))
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_soap(limit, frequency, dtype):
    """The paper's algorithm, with the start and the change of basis that optx documents."""
    b1, b2, eps, decay = 0.9, 0.8, 1e-8, 0.1

    def reference(p, grads, m=0, v=0, left=0, right=0):
        ql, qr = np.eye(5), np.eye(4)
        for t, g in enumerate(grads, 1):
            m = b1 * m + (1 - b1) * g
            v = b2 * v + (1 - b2) * abs(ql.conj().T @ g @ qr) ** 2
            rotated = (ql.conj().T @ m @ qr) / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)
            p = p - 0.05 * (ql @ rotated @ qr.conj().T + decay * p)
            left = b2 * left + (1 - b2) * g @ g.conj().T
            right = b2 * right + (1 - b2) * g.conj().T @ g
            if (t - 1) % frequency == 0:
                new_ql, new_qr = (
                    np.linalg.eigh(gram)[1][:, ::-1] if t == 1 else np.linalg.qr(gram @ q)[0]
                    for gram, q in ((left, ql), (right, qr))
                )
                new_ql = new_ql if limit >= 5 else ql
                v = abs(new_ql.conj().T @ ql) ** 2 @ v @ abs(qr.conj().T @ new_qr) ** 2
                ql, qr = new_ql, new_qr
        return p

    tx = optx.soap(
        0.05, b1, b2, eps, decay, precondition_frequency=frequency, max_precond_dim=limit
    )
    check(tx, reference, dtype=dtype, rtol=1e-7)


def test_soap_treats_every_axis_alike_and_vectors_as_adamw():
    tx, shape = optx.soap(0.05, precondition_frequency=3), (3, 4, 5)
    params, grads = random_tree(0, np.float64, shape), gradients(STEPS, np.float64, shape)
    turned = train(tx, params.transpose(2, 0, 1), [g.transpose(2, 0, 1) for g in grads])[0]
    assert_close(turned.transpose(1, 2, 0), train(tx, params, grads)[0], 1e-8, 1e-8)
    flat = (params.ravel(), [g.ravel() for g in grads])
    assert_close(
        train(tx, *flat)[0], train(optx.adamw(0.05, 0.95, 0.95, weight_decay=0.01), *flat)[0]
    )


def test_amsgrad_keeps_a_nan_from_either_side():
    tx, ones = optx.adamw(0.1, amsgrad=True), jnp.ones(2)
    state = tx.init(ones)
    state["adamw"].slots["nu_max"] = jnp.array([jnp.nan, 0.0])
    _, state = tx.step(jnp.array([1.0, jnp.nan]), ones, state)
    assert jnp.isnan(state["adamw"].slots["nu_max"]).all()
