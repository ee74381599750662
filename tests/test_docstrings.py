import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.helpers import ALIASES
from tests.versions import IS_OLD


@pytest.mark.parametrize("name", sorted(set(optx.__all__) - ALIASES))
def test_is_documented_and_its_examples_run(name):
    item = getattr(optx, name)
    assert item.__doc__ and not item.__doc__.startswith(f"{name}(")
    names = {"jax": jax, "jnp": jnp, "optx": optx}
    examples = doctest.DocTestParser().get_doctest(item.__doc__, names, name, None, 0)
    assert examples.examples or name == "plot"
    if IS_OLD and name in ("Rows", "offload", "take_rows"):
        pytest.skip("optx refuses it on this version of JAX")
    with np.printoptions(precision=3, suppress=True):
        assert doctest.DocTestRunner().run(examples).failed == 0
