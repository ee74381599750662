"""Muon's iteration and options, against float64 NumPy written from their papers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from optx._rules import newton_schulz
from tests.helpers import assert_close, gradients, random_tree, train
from tests.rules.references import through_svd
from tests.versions import needs_new_jax

ONE = jnp.ones(2)


def with_spectrum(values, shape):
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.standard_normal((side, len(values))))[0] for side in shape)
    return ((u * values) @ v.T).astype(np.float32)


def orthogonalized(matrices, **options):
    """What one step of Muon makes of each matrix, with no momentum and no scaling for its shape."""
    tx = optx.muon(1.0, beta=0.0, consistent_rms=1.0, **options)
    updates = jax.jit(lambda g: tx.update(g, tx.init(g), g)[0])(list(matrices))
    return [-np.asarray(u, np.float64) / np.sqrt(max(u.shape)) for u in updates]


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.quick("*(64, 256)")
@pytest.mark.parametrize("shape", [(64, 64), (64, 256), (256, 64)], ids=str)
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-4), ("float16", 0.02)])
def test_accuracy(shape, dtype, limit):
    matrices = [with_spectrum(s, shape) for s in (np.ones(64), 1 / np.arange(1, 65))]
    for m, actual in zip(matrices, orthogonalized(matrices, ns_dtype=dtype)):
        assert error(actual, through_svd(m)) < limit


@pytest.mark.quick("*(16, 64)")
@pytest.mark.parametrize("shape", [(16, 16), (16, 64)], ids=str)
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-4), ("float16", 0.02)])
def test_zero_tiny_and_huge_matrices(shape, dtype, limit):
    m = with_spectrum(1 / np.arange(1, 17), shape)
    matrices = [np.float32(size) * m for size in (1e-20, 1e-12, 1e-8, 1e-4, 1e6, 1e25, 1e38)]
    zero, *results = orthogonalized([0 * m, *matrices], ns_dtype=dtype)
    assert not zero.any()
    for m, actual in zip(matrices, results):
        assert error(actual, through_svd(m)) < limit


@pytest.mark.quick("(32, 128)-*")
@pytest.mark.parametrize("coefficients", ["standard", "dion", "polar_express"])
@pytest.mark.parametrize("shape", [(32, 32), (32, 128)], ids=str)
def test_rank_one_in_float16(shape, coefficients):
    """Its singular value starts at the very edge of the range on which the steps are stable."""
    spike = np.zeros(shape, np.float32)
    spike[3, 5] = 7
    matrices = [with_spectrum(np.ones(1), shape), np.ones(shape, np.float32), spike]
    exact, rounded = (
        orthogonalized(matrices, ns_coeffs=coefficients, ns_dtype=dtype)
        for dtype in ("float32", "float16")
    )
    for actual, expected in zip(rounded, exact):
        assert 0.6 < np.linalg.norm(actual, 2) < 1.25
        assert np.vdot(actual, expected) / np.vdot(expected, expected) == pytest.approx(1, abs=0.1)


def minimax_quintic(low, high):
    """The odd quintic that stays closest to 1 on an interval, by Remez's exchange."""
    inner = np.linspace(low, high, 4)[1:3]
    for _ in range(50):
        x = np.array([low, *inner, high])
        a, b, c, _ = np.linalg.solve(np.c_[x, x**3, x**5, [1, -1, 1, -1]], np.ones(4))
        inner = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a])))
    return np.array([a, b, c])


def polar_express(steps, low=1e-3, high=1.0, cushion=0.02407327424182761):
    """Derives the coefficients as Amsel et al. do: each step is the best for what the last left."""
    for _ in range(steps):
        triple = minimax_quintic(max(low, cushion * high), high)
        at_low, at_high = (triple @ x ** np.array([1, 3, 5]) for x in (low, high))
        yield triple * 2 / (at_low + at_high) / 1.01 ** np.array([1, 3, 5])
        low = 2 * at_low / (at_low + at_high)
        high = 2 - low


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("steps", [3, 6])
def test_polar_express(steps):
    m = with_spectrum(np.geomspace(1, 1e-2, 6), (6, 14)).astype(np.float64)
    (actual,) = orthogonalized([m], ns_coeffs="polar_express", ns_steps=steps, eps=0.0)
    assert error(actual, through_svd(m, polar_express(steps), eps=0, margin=1.01)) < 1e-7


def test_polar_express_converges_to_the_polar_factor():
    s = np.geomspace(1e-3, 1, 100)
    for a, b, c in newton_schulz.coefficients("polar_express", 10):
        s = a * s + b * s**3 + c * s**5
    assert_close(s, np.ones(100), 1e-12, 0)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("shape", [(5, 12), (7, 4)], ids=str)
def test_normuon_with_cautious_decay(shape):
    """Algorithm 1 of arXiv:2510.05491, whose rows are outputs, with arXiv:2510.12402's mask."""
    start, grads = random_tree(0, np.float64, shape), gradients(8, np.float64, shape)
    w, m, v = np.array(start).T, 0, 0
    for g in grads:
        m = 0.9 * m + 0.1 * np.array(g).T
        o = through_svd(m, eps=0)
        v = 0.9 * v + 0.1 * np.mean(o * o, axis=1, keepdims=True)
        u = o / np.sqrt(v)
        u *= np.linalg.norm(o) / np.linalg.norm(u) * np.sqrt(max(1, len(u) / len(u.T)))
        w = w - 0.1 * (u + 0.5 * (u * w >= 0) * w)
    options = {"nesterov": False, "normalize_neurons": True, "cautious_decay": True}
    tx = optx.muon(0.1, beta=0.9, eps=0.0, weight_decay=0.5, **options)
    assert_close(train(tx, start, grads)[0], w.T, 1e-9, 1e-9)


def test_cautious_decay_reaches_the_leaves_that_adamw_trains():
    tx = optx.muon(0.1, adam_weight_decay=0.5, nesterov=False, cautious_decay=True)
    params = jnp.array([2.0, 2.0, -2.0, -2.0])
    params, _ = tx.step(jnp.array([1.0, -1.0, 1.0, -1.0]), params, tx.init(params))
    assert_close(params, np.array([1.8, 2.1, -2.1, -1.8]))


@pytest.mark.full  # the tests above have NumPy's numbers, and torch is slow to load
@pytest.mark.parametrize("shape", [(24, 64), (64, 24)], ids=str)
@pytest.mark.parametrize("consistent_rms", [None, 0.2])
def test_against_torch(shape, consistent_rms):
    """torch iterates in bfloat16, which sets the tolerance, and has its outputs along rows."""
    torch = pytest.importorskip("torch")
    start, grads = random_tree(0, shapes=shape), gradients(6, shapes=shape)
    tensor = torch.tensor(np.array(start).T, requires_grad=True)
    rule = "match_rms_adamw" if consistent_rms else "original"
    optimizer = torch.optim.Muon([tensor], lr=0.1, weight_decay=0.1, adjust_lr_fn=rule)
    tx = optx.muon(0.1, weight_decay=0.1, consistent_rms=consistent_rms)
    # torch does not correct its momentum for the start at zero. Late in a run, neither does optx.
    state = {"muon": tx.init(start)["muon"]._replace(age=jnp.int32(1000))}
    for g in grads:
        tensor.grad = torch.tensor(np.array(g).T)
        optimizer.step()
    ours = train(tx, start, grads, state=state)[0]
    assert error(np.array(ours - start), tensor.detach().numpy().T - np.array(start)) < 0.02


@pytest.mark.parametrize(
    ("platform", "dtype"), [("cpu", "f32"), ("cuda", "f16"), ("tpu", "bf16")], ids=str
)
@needs_new_jax  # an older one lowers every platform's branch
def test_each_platform_iterates_in_its_own_dtype(platform, dtype):
    def operands(tx):
        step = jax.jit(lambda g: tx.step(g, g, tx.init(g))).trace([jnp.ones((4, 4))] * 2)
        lines = step.lower(lowering_platforms=(platform,)).as_text().splitlines()
        return {x.split("(tensor<2x4x4x")[1].split(">")[0] for x in lines if "dot_general" in x}

    with jax.default_matmul_precision(None):
        assert operands(optx.muon(0.1)) == {dtype}
        assert operands(optx.muon(0.1, ns_dtype="float32")) == {"f32"}
    with jax.default_matmul_precision("highest"):
        assert operands(optx.muon(0.1)) == {"f32"}


SCANNED = {"kernel": (3, 4, 8), "bias": (3, 8)}


def test_scanned_layers_get_an_error_whose_advice_is_right():
    params, grads = random_tree(shapes=SCANNED), gradients(2, shapes=SCANNED)
    with pytest.raises(ValueError, match=r"'kernel': 'stacked'.*default='adamw'"):
        optx.muon(0.1).init(params)
    routes = optx.by_path({"kernel": "stacked"}, default="adamw")
    scanned = train(optx.muon(0.1, muon_weight_dimension_numbers=routes), params, grads)[0]

    def unstacked(tree):
        return jax.tree.map(lambda x: list(np.array(x)), tree)

    one_by_one = train(optx.muon(0.1), unstacked(params), list(map(unstacked, grads)))[0]
    assert_close(unstacked(scanned), one_by_one, 1e-4, 1e-5)


@pytest.mark.parametrize(
    "shapes",
    [
        {"conv": (3, 3, 3, 16), "bias": (16,), "head": (16, 10)},
        {"query": (16, 4, 4), "out": (4, 4, 16), "up": (16, 64), "embedding": (100, 16)},
    ],
    ids=["convolution", "attention"],
)
def test_other_models_are_not_taken_for_scanned_layers(shapes):
    assert jax.eval_shape(optx.muon(0.1).init, random_tree(shapes=shapes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_dtype": "int8"}, "ns_dtype must be a floating"),
        ({"ns_coeffs": "polar"}, "polar_express"),
        ({"mesh": "data"}, "mesh must be a jax.sharding.Mesh"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optx.muon(0.1, **options)


def test_metrics_reports_an_injected_rate_of_the_leaves_that_adamw_trains():
    rate = optx.linear_schedule(0.5, 0.0, 4)
    tx, params = optx.inject_hyperparams(optx.muon)(0.02, adam_learning_rate=rate), jnp.zeros(2)
    new, state = train(tx, params, 2 * [jnp.ones(2)])
    assert optx.metrics(state)["inject_hyperparams/adam_learning_rate"] == 0.375
    assert_close(new, train(optx.muon(0.02, adam_learning_rate=rate), params, 2 * [jnp.ones(2)])[0])


@pytest.mark.parametrize("share", [0.0, 0.5])
def test_a_pin_scales_both_rates_of_muon(share):
    tx, params = optx.muon(0.02, adam_learning_rate=0.001), [jnp.eye(2), ONE]
    whole = tx.update(params, tx.init(params), params)[0]
    pinned = tx.update(params, optx.set_learning_rate(tx.init(params), 0.02 * share), params)[0]
    for ours, full in zip(pinned, whole):
        np.testing.assert_allclose(ours, share * full, rtol=1e-6)
