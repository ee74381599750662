"""A result is placed like the argument that it replaces, so a second call compiles nothing."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.helpers import through_step
from tests.versions import make_mesh
from tests.wrappers import nestings


def assert_stays_in_place(tx, names, axis_type, compilations):
    """The leaves have one shape, and each has another sharding."""
    mesh = make_mesh((4,), ("data",), (axis_type,))
    specs = dict(zip(names, (P("data"), P(), P(None, "data"))))
    ones = np.ones((4, 4), np.float32)
    grads = {name: jax.device_put(ones, NamedSharding(mesh, spec)) for name, spec in specs.items()}
    step, carry = jax.jit(lambda *a: through_step(tx, *a)), (grads, tx.init(grads))
    later = step(grads, *carry)
    for (path, old), new in zip(jax.tree.leaves_with_path(carry), jax.tree.leaves(later)):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim), path
        assert new.sharding.memory_kind == old.sharding.memory_kind, path
    compilations.clear()
    step(grads, *later)
    assert not compilations


@pytest.mark.full  # test_state_is_sharded_like_the_parameters has leaves that are sharded alike
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_the_catalogue(tx, axis_type, compilations):
    assert_stays_in_place(tx, "wbc", axis_type, compilations)


@pytest.mark.quick("0")
@pytest.mark.parametrize("seed", range(6))
def test_a_random_nesting(seed, compilations):
    tx = nestings.draw(np.random.default_rng(seed), 3).tx
    assert_stays_in_place(tx, "abc", [AxisType.Auto, AxisType.Explicit][seed % 2], compilations)
