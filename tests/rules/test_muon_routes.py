"""How Muon reads a leaf as matrices: its axes, its blocks, and what it says about them."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.helpers import after_steps, assert_close, gradients, random_tree, train
from tests.rules.references import through_svd

KEY = jax.random.key(0)


def routed(route, **options):
    return optx.muon(0.1, muon_weight_dimension_numbers=route, **options)


def normuon(grads, beta, neuron_decay):
    """How far Algorithm 1 of arXiv:2510.05491 moves a matrix whose rows are its outputs."""
    moved = m = v = 0
    for g in grads:
        m = beta * m + (1 - beta) * g
        o = through_svd(m, eps=0)
        v = neuron_decay * v + (1 - neuron_decay) * np.mean(o * o, axis=1, keepdims=True)
        u = o / np.sqrt(v)
        moved -= 0.1 * u * np.linalg.norm(o) / np.linalg.norm(u) * max(1, len(u) / len(u.T)) ** 0.5
    return moved


def first_update(tx, params):
    return jax.jit(lambda x: tx.update(x, tx.init(x), x)[0])(params)


def test_an_equinox_layer_is_read_with_its_outputs_first():
    layer = eqx.nn.Linear(8, 32, key=KEY)
    updates = first_update(optx.muon(0.1), layer)
    assert_close(updates.weight, -0.1 * 2 * through_svd(np.array(layer.weight)), 1e-3, 1e-5)


OUTPUTS_FIRST = {
    "no-bias": lambda: (eqx.nn.Linear(8, 32, use_bias=False, key=KEY), optx.muon(0.1)),
    "nested": lambda: ({"net": eqx.nn.MLP(4, 2, 8, 1, key=KEY)}, optx.muon(0.1)),
    "convolution": lambda: (eqx.nn.Conv2d(3, 8, 3, use_bias=False, key=KEY), routed("muon")),
    "cell": lambda: (eqx.nn.GRUCell(4, 8, key=KEY), optx.muon(0.1)),
    "wrapped": lambda: (
        eqx.nn.Linear(8, 32, key=KEY),
        optx.skip_nonfinite(optx.partition({"all": optx.muon(0.1)}, lambda _: "all")),
    ),
}


@pytest.mark.parametrize("case", OUTPUTS_FIRST)
def test_so_are_the_other_weights_of_equinox(case):
    model, tx = OUTPUTS_FIRST[case]()
    params = eqx.filter(model, eqx.is_array)
    leaves = jax.tree.leaves(params)
    routes = [
        optx.MatrixAxes(tuple(range(1, x.ndim)), 0) if x.ndim > 1 else "adamw" for x in leaves
    ]
    expected = first_update(routed(routes), leaves)
    assert_close(jax.tree.leaves(first_update(tx, params)), expected, 1e-3, 1e-5)


def test_the_neurons_of_a_fresh_equinox_mlp_are_its_rows():
    params = eqx.filter(eqx.nn.MLP(4, 6, 8, 1, key=KEY), eqx.is_array)
    updates = first_update(optx.muon(0.1, normalize_neurons=True), params)
    for layer, update in zip(params.layers, updates.layers):
        assert_close(update.weight, normuon([np.float64(layer.weight)], 0, 0), 1e-3, 1e-5)


def test_a_weight_like_torchs_gets_an_error_whose_advice_is_right():
    params = random_tree(shapes={"weight": (32, 8), "bias": (32,)})
    with pytest.raises(ValueError, match=r"'weight': optx.MatrixAxes\(inputs=-1, outputs=0\)"):
        optx.muon(0.1).init(params)
    tx = routed(optx.by_path({"weight": optx.MatrixAxes(inputs=-1, outputs=0)}, default="adamw"))
    updates = first_update(tx, params)
    assert_close(updates["weight"], -0.1 * 2 * through_svd(np.array(params["weight"])), 1e-3, 1e-5)


def test_there_is_no_error_where_the_step_is_right():
    for shape, outputs, rms in [((8, 8), 8, None), ((32, 8), 32, 0.2), ((8, 32), 32, None)]:
        params = {"weight": jnp.ones(shape), "bias": jnp.ones(outputs)}
        assert jax.eval_shape(optx.muon(0.1, consistent_rms=rms).init, params)


@pytest.mark.usefixtures("x64")
@pytest.mark.quick("0.5")
@pytest.mark.parametrize("neuron_decay", [None, 0.5])
def test_each_block_of_a_stack_of_fused_weights_takes_its_own_step(neuron_decay):
    """Two layers, with the outputs before the inputs, and blocks of very different scales."""
    shape, sizes = (2, 24, 16), (16, 4, 4)
    scales = np.repeat([1, 1e-3, 30], sizes)[:, None]
    grads = [scales * np.array(g) for g in gradients(3, np.float64, shape)]
    options = {"nesterov": False, "normalize_neurons": True, "neuron_decay": neuron_decay}
    tx = routed(optx.MatrixAxes(-1, 1, split=sizes), beta=0.9, eps=0.0, **options)
    moved = train(tx, jnp.zeros(shape), grads)[0]
    for block in (np.s_[i, a:b] for i in range(2) for a, b in [(0, 16), (16, 20), (20, 24)]):
        expected = normuon([g[block] for g in grads], 0.9, neuron_decay or 0.9)
        assert_close(moved[block], expected, 1e-8, 1e-9)


@pytest.mark.quick("plain")
@pytest.mark.parametrize(
    "options",
    [{}, {"adaptive": True, "consistent_rms": 0.2, "preconditioning": "schatten"}],
    ids=["plain", "options"],
)
def test_a_fused_qkv_steps_as_three_leaves(options):
    grads = [
        np.repeat([1, 0.01, 30], (16, 4, 4)).astype("f") * g for g in gradients(2, "f", (16, 24))
    ]
    fused = routed(optx.MatrixAxes(0, 1, split=(16, 4, 4)), **options)
    parts = [jnp.split(g, [16, 20], 1) for g in grads]
    apart = train(routed("muon", **options), [0 * x for x in parts[0]], parts)[0]
    assert_close(train(fused, jnp.zeros((16, 24)), grads)[0], np.hstack(apart), 1e-3, 1e-4)


def test_several_axes_on_each_side_count_as_one():
    g, tx = random_tree(shapes=(2, 3, 4, 5)), routed(optx.MatrixAxes((1, 3), (0, 2)))
    expected = through_svd(np.transpose(g, (1, 3, 0, 2)).reshape(15, 8)).reshape(3, 5, 2, 4)
    updates, _ = jax.jit(lambda g: tx.update(g, tx.init(g), g))(g)
    assert_close(updates, -0.1 * expected.transpose(2, 0, 3, 1), 1e-3, 1e-5)


@pytest.mark.parametrize(
    ("route", "reading"),
    [
        ("stacked", "3 matrices of 24x10"),
        ("muon", "1 matrix of 72x10"),
        (optx.MatrixAxes(-2, -1), "12 matrices of 6x10"),
        (optx.MatrixAxes(-2, -1, split=(8, 2)), "24 matrices of 6x8, 6x2"),
    ],
    ids=str,
)
def test_summary_says_how_many_matrices_and_of_what_shape(route, reading):
    params = {"w": jax.ShapeDtypeStruct((3, 4, 6, 10), jnp.float32)}
    assert f"reads {reading} in 1 leaf (720): w" in str(optx.summary(routed(route), params))


def test_matrix_axes_are_values():
    tx = routed({"w": optx.MatrixAxes(0, [1], split=[2, 2])})
    assert pickle.loads(pickle.dumps(tx)) == routed({"w": optx.MatrixAxes((0,), 1, (2, 2))})
    assert hash(tx) != hash(routed({"w": optx.MatrixAxes(0, 1)}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 0), "names an axis twice"),
        ((1, -1), "makes no matrix"),
        ((0, 2), "makes no matrix"),
        ((0, -3), "makes no matrix"),
        ((0.0, 1), "inputs must be an integer"),
        ((0, 1, (4, 0)), "positive sizes"),
        ((0, 1, (2, 1)), "adds up to 3"),
    ],
    ids=str,
)
def test_axes_that_do_not_fit_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        routed(optx.MatrixAxes(*arguments)).init(jnp.ones((4, 4)))


def test_a_neuron_decay_that_would_do_nothing_is_refused():
    with pytest.raises(ValueError, match="normalize_neurons=True"):
        optx.muon(0.1, neuron_decay=0.9)


@pytest.mark.parametrize("through", ["step", "update"])
def test_muon_reads_an_equinox_weight_with_its_outputs_first(through):
    layer = eqx.nn.Linear(2, 8, use_bias=False, key=jax.random.key(0))
    ours = after_steps(optx.muon(0.1), layer, layer, 1, through)[0].weight
    np.testing.assert_allclose(
        ours.T, after_steps(optx.muon(0.1), *[layer.weight.T] * 2, 1)[0], atol=1e-5
    )
