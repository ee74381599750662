"""Two more networks for the digits: one of any width, and one with a stack of layers."""

import jax
import jax.numpy as jnp
from digits import _held_out, _images, _labels

import optx

held_out = _held_out


def _kernel(key, *shape):
    return jax.random.normal(key, shape) / shape[-2] ** 0.5


def _pixels(batch):
    return jnp.asarray(_images / 16)[batch]


def _cross_entropy(logits, batch):
    targets = jax.nn.one_hot(jnp.asarray(_labels)[batch], 10)
    return -(targets * jax.nn.log_softmax(logits)).sum(-1).mean()


def init_wide(key, width):
    """An MLP of 64, `width`, `width / 2` and 10 units, whose output layer starts at zero."""
    first, second = jax.random.split(key)
    return {
        "input": _kernel(first, 64, width),
        "hidden": _kernel(second, width, width // 2),
        "output": jnp.zeros((width // 2, 10)),
    }


def wide_loss(params, batch):
    x = jax.nn.relu(_pixels(batch) @ params["input"])
    return _cross_entropy(jax.nn.relu(x @ params["hidden"]) @ params["output"], batch)


def init_stack(key, layers=8, width=32):
    """A residual network whose layers' kernels are one array, with the layer as its first axis."""
    first, second, third = jax.random.split(key, 3)
    return {
        "input": _kernel(first, 64, width),
        "layers": _kernel(second, layers, width, width),
        "output": _kernel(third, width, 10),
    }


def stack_loss(params, batch):
    def block(x, kernel):
        return x + jax.nn.relu(x @ kernel) / len(params["layers"]), None

    x, _ = optx.scan_layers(block, _pixels(batch) @ params["input"], params["layers"])
    return _cross_entropy(x @ params["output"], batch)
