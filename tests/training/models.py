"""Small scanned models, and the ordinary step that `make_step` has to match."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

import optx
from optx._compile.jaxprs import within
from tests.helpers import assert_close, contains, random_tree

# The layers are wide enough to matter: under 17 elements each, a gradient is simply kept whole.
LAYERS, WIDTH = 3, 18
TOKENS = np.array([[1, 4, 4], [0, 2, 6], [5, 5, 3], [6, 1, 0]], np.int32)


def small(dtype=np.float32, layers=LAYERS, width=WIDTH):
    """A stack of layers, with the leaves `w` and `b` that the catalogue's masks and groups name."""
    return random_tree(1, dtype, {"w": (layers, width, width), "b": (layers, width)})


def block(x, layer):
    return x + jnp.tanh(x @ layer["w"].astype(x.dtype) / 4 + layer["b"].astype(x.dtype)), None


def small_loss(params, x):
    return jnp.mean(optx.scan_layers(block, x, params)[0] ** 2)


def inputs(steps, width=WIDTH):
    return [random_tree(seed, shapes=(5, width)) for seed in range(steps)]


def language_model():
    return {"layers": small(), **random_tree(2, shapes={"embed": (7, WIDTH), "gain": (WIDTH,)})}


def language_loss(params, tokens):
    """The embedding is tied to the output layer."""
    x, _ = optx.scan_layers(block, params["embed"][tokens], params["layers"])
    logits = (x * params["gain"]) @ params["embed"].T
    return -jnp.mean(jax.nn.log_softmax(logits)[..., 0])


def ordinary_step(loss, tx, has_aux=False):
    tx = tx if hasattr(tx, "step") else optx.GradientTransformation(*tx)
    is_scaled = contains(tx, optx.loss_scale)

    def step(params, state, *args, **extra):
        def scaled(params):
            value = loss(params, *args)
            scalar = value[0] if has_aux else value
            return (optx.scale_loss(scalar, state) if is_scaled else scalar), value

        grads, value = jax.grad(scaled, has_aux=True)(params)
        return *tx.step(grads, params, state, **extra), value

    return step


def run(step, params, state, batches, **extra):
    step, values = jax.jit(step), []
    for batch in batches:
        params, state, value = step(params, state, batch, **extra)
        values.append(value)
    return params, state, values


def assert_ordinary(loss, tx, params, batches, has_aux=False, tolerance=2e-5, **extra):
    """Asserts that `make_step` matches `ordinary_step`, and returns the warnings that it gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step = optx.make_step(loss, tx, has_aux=has_aux)
        actual = run(step, params, tx.init(params), batches, **extra)
    expected = run(ordinary_step(loss, tx, has_aux), params, tx.init(params), batches, **extra)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_close(actual, expected, tolerance, tolerance)
    return [str(x.message) for x in caught if "make_step" in str(x.message)]


def passes(loss, tx, params, *args):
    """How many times the step goes backwards through a stack."""
    jaxpr = jax.make_jaxpr(optx.make_step(loss, tx))(params, tx.init(params), *args)
    eqns = (eqn for outer in jaxpr.eqns for eqn in within(outer))
    return sum(eqn.params["reverse"] for eqn in eqns if eqn.primitive.name == "scan")
