"""Parameter trees with the shapes of real models, on which optimizer steps are measured."""

import jax
import numpy as np

from benchmarks.shared import transformer


def random_arrays(shapes, seed):
    rng = np.random.default_rng(seed)
    return [rng.random(shape, np.float32) - 0.5 for shape in shapes]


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
    def convolution(size, inputs, outputs):
        return [(size, size, inputs, outputs), (outputs,), (outputs,)]

    shapes, inputs = convolution(7, 3, 64), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += convolution(1, inputs, 4 * width)
        for _ in range(blocks):
            shapes += convolution(1, inputs, width) + convolution(3, width, width)
            shapes += convolution(1, width, 4 * width)
            inputs = 4 * width
    return [*shapes, (inputs, 1000), (1000,)]


def small_leaves(count):
    return [(32, 32), (32,)] * (count // 2)
