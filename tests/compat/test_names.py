"""The helpers that came from Optax give Optax's results, and missing names say what to write."""

import inspect
import pathlib
import re
import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest

import optx
from tests.compat import typed_trainer
from tests.helpers import assert_close


def test_incremental_update():
    new = {"w": jnp.array([1.0, -jnp.inf]), "n": jnp.array(4), "x": 2.0, "none": None}
    old = {"w": jnp.array([3.0, -jnp.inf]), "n": jnp.array(0), "x": 1.0, "none": None}
    with jax.numpy_dtype_promotion("strict"):
        ours = optx.incremental_update(new | {"f": len}, old | {"f": len}, 0.25)
    assert ours.pop("f") is len
    assert_close(ours, optax.incremental_update(new, old, 0.25))


def test_incremental_update_rounds_once_and_keeps_a_wide_average_wide():
    new, old = (jnp.array([1.0, 1.5], jnp.bfloat16), jnp.array([1.0, 0.1], jnp.bfloat16))
    exact = 0.3 * np.asarray(new, np.float64) + 0.7 * np.asarray(old, np.float64)
    narrow = optx.incremental_update(new, old, jnp.float32(0.3))
    assert narrow.dtype == jnp.bfloat16 and (narrow == exact.astype(jnp.bfloat16)).all()
    assert_close(optx.incremental_update(new, old.astype(jnp.float32), 0.3), exact)


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint32, jnp.int32, jnp.float16])
def test_safe_increment(dtype):
    top = (jnp.finfo if dtype == jnp.float16 else jnp.iinfo)(dtype).max
    counts = np.array([0, 3, top - 1, top], dtype)
    with jax.numpy_dtype_promotion("strict"):
        results = optx.safe_increment(counts), jax.jit(optx.safe_increment)(counts)
    for ours in results:
        assert ours.dtype == dtype and (ours == optax.safe_increment(counts)).all()


def test_safe_increment_caps_what_jax_would_wrap():
    assert optx.safe_increment(np.int64(2**31 + 5)) == optx.safe_increment(2**40) == 2**31 - 1
    with pytest.raises(ValueError, match="integer or a float, got bool"):
        optx.safe_increment(True)


def test_a_missing_name_says_what_to_write():
    assert not hasattr(optx, "MultiSteps")
    with pytest.raises(AttributeError, match="from optx import compat as optax"):
        _ = optx.MultiSteps


def test_version():
    project = tomllib.loads((pathlib.Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert optx.__version__ == project["project"]["version"]


def test_the_typed_script_trains():
    assert typed_trainer.main() < 0.1


def test_the_adapter_is_optaxs_own_class_and_passes_keywords_on():
    tx = optax.GradientTransformationExtraArgs(*optx.reduce_on_plateau())
    assert isinstance(tx, optax.GradientTransformation)
    chained = optax.chain(tx)
    _, (state,) = chained.update(1.0, chained.init(1.0), value=3.0)
    assert state["reduce_on_plateau"].best == 3


def test_help_shows_plain_signatures():
    assert "b1: float = 0.9" in str(inspect.signature(optx.adamw))
    public = [
        x for x in map(vars(optx).get, optx.__all__) if inspect.isroutine(x) or inspect.isclass(x)
    ]
    noisy = [
        x
        for x in public
        if re.search("Annotated|Within|numpy.bool| at 0x", str(inspect.signature(x)))
    ]
    assert len(public) > 60 and not noisy
