"""The effects that decide whether a traced step may be rearranged."""

import jax
import pytest
from jax.experimental import io_callback

from optx._compile import jaxprs
from tests.versions import needs_new_jax


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["alone", "in jit"])
@needs_new_jax  # no step is rearranged on an older one
def test_effects_are_told_apart(around):
    ref = jax.new_ref(0.0)
    examples = {  # whether each is pure, and whether it has side effects
        lambda x: x + 1: (True, False),
        lambda x: jax.lax.psum(x, "i"): (True, False),
        lambda x: jax.lax.axis_index("i"): (True, False),
        lambda x: jax.debug.print("{}", x, ordered=True): (False, False),
        lambda x: io_callback(print, None, x): (False, True),
        lambda x: io_callback(print, None, x, ordered=True): (False, True),
        lambda x: ref[...]: (False, True),
        lambda x: jax.ref.set(ref, ..., x): (False, True),
        lambda x: jax.ref.addupdate(ref, ..., x): (False, True),
    }
    traced = [jax.make_jaxpr(around(example), axis_env=[("i", 2)])(1.0) for example in examples]
    found = [(all(map(jaxprs.is_pure, t.eqns)), jaxprs.has_side_effects(t)) for t in traced]
    assert found == list(examples.values())
