"""What `muon` and `adaptive_grad_clip` make of real Flax and Equinox models, against NumPy."""

import fnmatch

import equinox as eqx
import flax.linen as nn
import flax.traverse_util
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optx
from tests.helpers import assert_close
from tests.rules.references import through_svd
from tests.versions import needs_new_jax

KEY = jax.random.key(0)
LAYERS, FEATURES, HEADS, SIZE = 3, 6, 2, 5
INNER = HEADS * SIZE


def filled(make):
    """The arrays of a model, holding random numbers. Only its shapes are ever computed."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(make)
    return jax.tree.map(lambda x: rng.standard_normal(x.shape).astype(np.float32), shapes)


def by_path(tree):
    leaves = jax.tree.leaves_with_path(tree)
    paths = (jax.tree_util.keystr(keys, simple=True, separator="/") for keys, _ in leaves)
    return {path.removesuffix("/value"): np.float64(x) for path, (_, x) in zip(paths, leaves)}


def first_update(tx, grads, params):
    return by_path(jax.jit(lambda g, p: tx.update(g, tx.init(p), p)[0])(grads, params))


def muon_step(g, inputs, outputs, outputs_first, neurons):
    """The first step at rate 1, on a leaf that holds one or more matrices with these sides."""
    stack = g.reshape(-1, outputs, inputs).mT if outputs_first else g.reshape(-1, inputs, outputs)
    x = np.stack([through_svd(m) for m in stack])
    if neurons:
        even = x / np.linalg.norm(x, axis=1, keepdims=True)
        x = even * np.linalg.norm(x, axis=(1, 2), keepdims=True) / np.sqrt(outputs)
    return -np.sqrt(max(1, outputs / inputs)) * (x.mT if outputs_first else x).reshape(g.shape)


def assert_reads(params, matrices, routes=None, neurons=False):
    """`matrices` has the inputs and outputs for each glob. All other leaves take Adam's step."""
    tx = optx.muon(
        1.0, nesterov=False, muon_weight_dimension_numbers=routes, normalize_neurons=neurons
    )
    grads, updates = by_path(params), first_update(tx, params, params)
    assert all(fnmatch.filter(grads, glob) for glob in matrices)
    for path, g in grads.items():
        sides = next((x for glob, x in matrices.items() if fnmatch.fnmatch(path, glob)), None)
        expected = muon_step(g, *sides, "weight" in path, neurons) if sides else -np.sign(g)
        np.testing.assert_allclose(updates[path], expected, atol=1e-3, err_msg=path)


# Flax


class Block(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, x, _=None):
        attend = nn.MultiHeadDotProductAttention(HEADS, qkv_features=INNER, use_bias=self.use_bias)
        x = nn.Dense(12, self.use_bias, name="up")(attend(nn.RMSNorm()(x)))
        return nn.Dense(FEATURES, self.use_bias, name="down")(x), None


def scanned(module):
    return nn.scan(module, variable_axes={"params": 0}, split_rngs={"params": True}, length=LAYERS)


class Linen(nn.Module):
    use_bias: bool
    is_scanned: bool

    @nn.compact
    def __call__(self, tokens):
        x = nn.Conv(FEATURES, 3)(nn.Embed(9, FEATURES)(tokens))
        x, _ = (scanned(Block) if self.is_scanned else Block)(self.use_bias, name="block")(x, None)
        return nn.Dense(4, name="head")(x)


def linen(use_bias, is_scanned):
    return filled(lambda: Linen(use_bias, is_scanned).init(KEY, jnp.zeros((1, 4), int)))


def nnx_model(use_bias, is_scanned):
    def block(key):
        options = {"use_bias": use_bias, "rngs": nnx.Rngs(key)}
        return nnx.Dict(
            norm=nnx.LayerNorm(FEATURES, **options),
            attention=nnx.MultiHeadAttention(HEADS, FEATURES, INNER, num_kv_heads=1, **options),
            up=nnx.Linear(FEATURES, 12, **options),
            down=nnx.Linear(12, FEATURES, **options),
        )

    def model():
        rngs = nnx.Rngs(0)
        return nnx.Dict(
            embed=nnx.Embed(9, FEATURES, rngs=rngs),
            conv=nnx.Conv(FEATURES, FEATURES, (3, 3), rngs=rngs),
            block=nnx.vmap(block)(jax.random.split(KEY, LAYERS)) if is_scanned else block(KEY),
            head=nnx.Linear(FEATURES, 4, rngs=rngs),
        )

    return filled(lambda: nnx.state(model(), nnx.Param))


def flax_matrices(shared_heads=HEADS):
    return {
        "*query/kernel": (FEATURES, INNER),
        "*key/kernel": (FEATURES, shared_heads * SIZE),
        "*value/kernel": (FEATURES, shared_heads * SIZE),
        "*out/kernel": (INNER, FEATURES),
        "*up/kernel": (FEATURES, 12),
        "*down/kernel": (12, FEATURES),
        "*head/kernel": (FEATURES, 4),
    }


each_block = pytest.mark.parametrize("is_scanned", [False, True], ids=["one", "scanned"])
each_bias = pytest.mark.parametrize("use_bias", [True, False], ids=["biases", "bare"])


@pytest.mark.quick("biases-one", "bare-scanned")
@each_block
@each_bias
def test_a_linen_transformer(use_bias, is_scanned):
    assert_reads(linen(use_bias, is_scanned), flax_matrices())


@pytest.mark.quick("biases-scanned")
@each_block
@each_bias
@needs_new_jax  # and its Flax, for `num_kv_heads`
def test_an_nnx_transformer_whose_heads_share_their_keys(use_bias, is_scanned):
    assert_reads(nnx_model(use_bias, is_scanned), flax_matrices(shared_heads=1))


@pytest.mark.quick("scanned")
@each_block
def test_a_named_route_finds_the_heads_too_and_each_is_a_neuron(is_scanned):
    name = "stacked" if is_scanned else "muon"
    routes = optx.by_path({"*block/*kernel": name}, default="auto")
    assert_reads(linen(True, is_scanned), flax_matrices(), routes, neurons=True)


def summary(tx, params):
    return str(optx.summary(tx, params))


def test_attention_is_known_in_a_flat_dict_and_when_a_part_of_it_is_frozen():
    params = flax.traverse_util.flatten_dict(linen(False, False), sep="/")
    tx = optx.masked(optx.muon(0.1), optx.by_path({"*query*": True}, default=False))
    assert f"reads 1 matrix of {FEATURES}x{INNER} in 1 leaf" in summary(tx, params)


def test_the_bias_of_a_dense_general_gives_its_outputs():
    params = filled(lambda: nn.DenseGeneral((HEADS, SIZE)).init(KEY, jnp.ones(FEATURES)))
    assert_reads(params, {"*kernel": (FEATURES, INNER)})


def test_stacked_dense_layers_are_not_taken_for_heads_because_of_their_names():
    shapes = {"query": (FEATURES, INNER), "out": (INNER, FEATURES)}
    params = {
        name: {"kernel": np.ones((LAYERS, *x), "f"), "bias": np.ones((LAYERS, x[1]), "f")}
        for name, x in shapes.items()
    }
    with pytest.raises(ValueError, match="'stacked'"):
        optx.muon(0.1).init(params)
    routes = optx.by_path({"*kernel": "stacked"}, default="adamw")
    tx = optx.muon(0.1, muon_weight_dimension_numbers=routes)
    assert f"reads {LAYERS} matrices of {FEATURES}x{INNER}" in summary(tx, params)


def test_a_dense_kernel_is_not_taken_for_the_stacked_bias_of_a_convolution():
    model = nn.Sequential([nn.Dense(8), nn.Conv(16, 4)])
    params = filled(lambda: model.init(KEY, jnp.ones((1, 5, 4))))
    assert "trains with Muon 1 leaf" in summary(optx.muon(0.1), params)


def test_nor_is_the_bias_of_the_heads():
    model = nn.Sequential([nn.Conv(12, 3), nn.MultiHeadDotProductAttention(3, qkv_features=36)])
    params = filled(lambda: model.init(KEY, jnp.ones((1, 5, 4))))
    assert "trains with Muon 4 leaves" in summary(optx.muon(0.1), params)


# Equinox


def equinox(is_scanned):
    def block(key):
        return {
            "norm": eqx.nn.LayerNorm((4, FEATURES)),
            "attention": eqx.nn.MultiheadAttention(HEADS, FEATURES, qk_size=SIZE, key=key),
            "up": eqx.nn.WeightNorm(eqx.nn.Linear(FEATURES, 12, key=key)),
            "conv": eqx.nn.Conv1d(FEATURES, 4, 3, key=key),
            "gain": jnp.ones(FEATURES),
        }

    def model():
        keys = jax.random.split(KEY, LAYERS)
        return {
            "embed": eqx.nn.Embedding(9, FEATURES, key=KEY),
            "block": eqx.filter_vmap(block)(keys) if is_scanned else block(KEY),
            # It begins with the height of the stack, but is no part of it.
            "head": eqx.nn.Linear(FEATURES, LAYERS, key=KEY),
        }

    return filled(lambda: eqx.filter(model(), eqx.is_array))


@pytest.mark.quick("one-False", "scanned-True")
@pytest.mark.parametrize("neurons", [False, True])
@each_block
def test_an_equinox_transformer(is_scanned, neurons):
    matrices = {
        "*query_proj/weight": (FEATURES, INNER),
        "*key_proj/weight": (FEATURES, INNER),
        "*_proj/weight": (FEATURES, FEATURES),
        "*up/layer/weight": (FEATURES, 12),
        "head/weight": (FEATURES, LAYERS),
    }
    assert_reads(equinox(is_scanned), matrices, neurons=neurons)


# adaptive_grad_clip


def clipped(g, p, axes):
    sizes = [np.sqrt(np.sum(x * x, axes, keepdims=True)) for x in (g, p)]
    return g * np.minimum(1, 0.1 * np.maximum(sizes[1], 1e-3) / sizes[0])


def cubed(params):
    return jax.tree.map(lambda x: x**3, params)


@pytest.mark.quick("scanned")
@each_block
def test_adaptive_grad_clip_takes_each_output_of_an_equinox_layer_for_a_unit(is_scanned):
    params = equinox(is_scanned)
    updates = first_update(optx.adaptive_grad_clip(0.1), cubed(params), params)
    units = {
        "block/attention/query_proj/weight": -1,
        "block/up/layer/weight": -1,
        "block/up/layer/bias": -1,
        "block/conv/weight": (-2, -1),
        "block/conv/bias": (-2, -1),
        "head/weight": -1,
        "embed/weight": 0,
    }
    for path, axes in units.items():
        p = by_path(params)[path]
        assert_close(updates[path], clipped(p**3, p, axes), 1e-4)


@pytest.mark.parametrize(("axis", "reduced"), [(None, 1), (0, 0)])
def test_and_of_a_weight_like_torchs_unless_it_is_given_an_axis(axis, reduced):
    params = filled(lambda: {"weight": jnp.ones((5, 3)), "bias": jnp.ones(5)})
    updates = first_update(optx.adaptive_grad_clip(0.1, axis=axis), cubed(params), params)
    p = np.float64(params["weight"])
    assert_close(updates["weight"], clipped(p**3, p, reduced), 1e-4)


@pytest.mark.full  # test_against_optax has plain arrays
def test_on_a_flax_model_it_is_optaxs():
    params = linen(True, False)
    ours, theirs = (
        first_update(x.adaptive_grad_clip(0.1), cubed(params), params) for x in (optx, optax)
    )
    assert_close(ours, theirs, 1e-4)


@pytest.mark.full  # it guards rules that read no layer
@pytest.mark.parametrize("tx", [optx.soap(0.1), optx.adafactor(0.1, 2)], ids=["soap", "adafactor"])
def test_other_rules_treat_inputs_and_outputs_alike(tx):
    params, *grads = filled(lambda: [{"w": jnp.ones((5, 5))}] * 4)
    both = [{"w": x["w"], "transposed": x["w"].T} for x in (params, *grads)]
    params, state = both[0], tx.init(both[0])
    for g in both[1:]:
        params, state = tx.step(g, params, state)
    assert_close(params["transposed"].T, params["w"], 1e-3, 1e-3)
