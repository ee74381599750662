"""The effects that decide whether a traced step may be rearranged."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import io_callback
from jax.sharding import PartitionSpec as P

from optx._compile import jaxprs


@pytest.mark.parametrize("where", ["alone", "on a mesh", "in shard_map"])
def test_effects_are_told_apart_wherever_they_are_first_met(where):
    ref, mesh = jax.new_ref(0.0), jax.make_mesh((4,), ("a",))
    examples = {  # whether each is pure, and whether it has side effects
        lambda x: x + 1: (True, False),
        lambda x: jax.lax.psum(x, "i"): (True, False),
        lambda x: jax.debug.print("{}", x, ordered=True): (False, False),
        lambda x: io_callback(print, None, x): (False, True),
        lambda x: io_callback(print, None, x, ordered=True): (False, True),
        lambda x: ref[...]: (False, True),
        lambda x: jax.ref.set(ref, ..., x): (False, True),
        lambda x: jax.ref.addupdate(ref, ..., x): (False, True),
    }
    traced = [jax.make_jaxpr(example, axis_env=[("i", 2)])(1.0) for example in examples]

    def check(x):
        jaxprs._named_axis_effects.cache_clear()
        jaxprs._side_effects.cache_clear()
        found = [(all(map(jaxprs.is_pure, t.eqns)), jaxprs.has_side_effects(t)) for t in traced]
        assert found == list(examples.values())
        return x

    if where == "alone":
        check(None)
        return
    with jax.set_mesh(mesh):
        function = jax.shard_map(check, out_specs=P("a")) if where == "in shard_map" else check
        jax.eval_shape(function, jax.device_put(jnp.ones(4), P("a")))
