"""Parameter trees with the shapes of real models, on which optimizer steps are measured."""

import itertools

import jax
import numpy as np

from benchmarks.shared import transformer


def random_arrays(shapes, seed):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.random(shape, np.float32) - 0.5) for shape in shapes]


def gpt(width=384, layers=12, tokens=16_384, positions=1024):
    """By default 148 leaves and 28 million parameters."""
    block = jax.tree.leaves(transformer.init_params(0, 1, width=width, layers=1)["blocks"])
    return [
        (tokens, width),
        (positions, width),
        *layers * [p.shape for p in block],
        (width,),
        (width,),
    ]


def gpt2_small():
    """148 leaves and 124 million parameters."""
    return gpt(width=768, tokens=50_257)


def gpt_times_ten():
    return gpt(width=1280, tokens=32_768)


def resnet50():
    shapes, inputs = _convolution(7, 3, 64), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += _convolution(1, inputs, 4 * width)
        for _ in range(blocks):
            shapes += _convolution(1, inputs, width) + _convolution(3, width, width)
            shapes += _convolution(1, width, 4 * width)
            inputs = 4 * width
    return [*shapes, (inputs, 1000), (1000,)]


def resnet18():
    """62 leaves and 12 million parameters."""
    shapes, inputs = _convolution(7, 3, 64), 64
    for width in (64, 128, 256, 512):
        shapes += _convolution(1, inputs, width) if width != inputs else []
        for _ in range(4):
            shapes += _convolution(3, inputs, width)
            inputs = width
    return [*shapes, (inputs, 1000), (1000,)]


def _convolution(size, inputs, outputs):
    """A kernel, and the scale and offset of its batch norm."""
    return [(size, size, inputs, outputs), (outputs,), (outputs,)]


def mlp(*widths):
    return [shape for pair in itertools.pairwise(widths) for shape in (pair, pair[1:])]


def lora(adapters, width=1024, rank=8):
    return [(width, rank), (rank, width)] * adapters


def small_leaves(count):
    return [(32, 32), (32,)] * (count // 2)
