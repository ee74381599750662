"""What the tests use that an older JAX spells differently, or lacks.

A test that reaches a feature which optx refuses on this JAX is skipped by `conftest.py`.
"""

import functools

import jax
import pytest

IS_OLD = jax.__version_info__ < (0, 10, 2)
# For a test of what only a new JAX has, such as the types of `shard_map`, or of its compiler.
needs_new_jax = pytest.mark.skipif(IS_OLD, reason="it needs JAX 0.10.2")

if hasattr(jax, "enable_x64"):  # from JAX 0.8
    enable_x64 = jax.enable_x64
else:
    from jax.experimental import enable_x64  # noqa: F401


def shard_map(function=None, **options):
    if function is None:
        return functools.partial(shard_map, **options)
    if hasattr(jax, "shard_map"):  # from JAX 0.6.1
        return jax.shard_map(function, **options)
    from jax.experimental.shard_map import shard_map as older

    return older(function, check_rep=options.pop("check_vma", True), **options)


def make_mesh(shape, names, axis_types=None, **options):
    """JAX 0.5.3 takes the types only by keyword, and they are not yet explicit by default."""
    axis_types = axis_types or (jax.sharding.AxisType.Explicit,) * len(shape)
    if IS_OLD and jax.sharding.AxisType.Explicit in axis_types:
        pytest.skip("explicit meshes are tested on JAX 0.10.2 and later")
    return jax.make_mesh(shape, names, axis_types=axis_types, **options)


def set_mesh(mesh):
    return jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else jax.sharding.use_mesh(mesh)


def nnx_update(optimizer, model, grads):
    takes_model = not hasattr(optimizer, "model")  # from Flax 0.11
    optimizer.update(*[model] * takes_model, grads)


def nnx_data(tree):
    from flax import nnx

    return nnx.data(tree) if hasattr(nnx, "data") else tree  # from Flax 0.11
