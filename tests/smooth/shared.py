"""The solvers that the tests here run on, and a loss that records where it is evaluated."""

import jax
import numpy as np
import pytest

import optx

METHODS = {
    "lbfgs": optx.lbfgs(),
    "bounded": optx.lbfgs(bounds=(-9, 9)),
    "ssbroyden": optx.ssbroyden(),
}
every_method = pytest.mark.parametrize("tx", METHODS.values(), ids=METHODS)


def watched(loss):
    points = []

    def watching(x):
        jax.debug.callback(lambda x: points.append(tuple(np.asarray(x))), x)
        return loss(x)

    return watching, points
