"""Speed, guarded by what the compiler reports and not by a clock."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import DEFAULT_FUSIONS, VIEWS, recipe, through_step
from tests.versions import make_mesh, needs_new_jax

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the CPU compiler's figures")

SHAPES = [(16384, 384), *4 * [(384, 1152), (384, 1536), (1536, 384), (384, 384), (384,), (1536,)]]
ADAMW = optx.adamw(optx.cosine_decay_schedule(1e-3, 100), weight_decay=0.1)
CLIPPED = optx.chain(optx.clip_by_global_norm(1.0), ADAMW)


def compiled(tx, view, dtype=jnp.float32, shapes=SHAPES):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    step = jax.jit(lambda *a: view(tx, *a), donate_argnums=(1, 2))
    return step.lower(params, params, jax.eval_shape(tx.init, params)).compile(DEFAULT_FUSIONS)


def scratch(tx, view=through_step, dtype=jnp.float32, shapes=SHAPES):
    """Scratch memory as a share of the parameters' bytes."""
    size = (
        sum(jax.ShapeDtypeStruct(shape, dtype).size for shape in shapes) * jnp.dtype(dtype).itemsize
    )
    return compiled(tx, view, dtype, shapes).memory_analysis().temp_size_in_bytes / size


@pytest.mark.quick("adamw-*", "clipped-*", "guarded-through_step")
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "tx",
    [
        ADAMW,
        CLIPPED,
        recipe(),
        optx.skip_nonfinite(recipe()),
        optx.loss_scale(CLIPPED),
        optx.lion(0.1),
    ],
    ids=["adamw", "clipped", "recipe", "guarded", "scaled", "lion"],
)
@needs_new_jax
def test_no_scratch_in_float32(tx, view):
    assert scratch(tx, view) < 0.01


@pytest.mark.quick("accumulate", "master")
@pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (optx.accumulate(ADAMW, 5), jnp.float32),
        (optx.skip_nonfinite(optx.accumulate(CLIPPED, 5)), jnp.float32),
        (optx.accumulate(optx.loss_scale(CLIPPED), 5), jnp.float32),
        (
            optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(0.1, state_dtype="bfloat16")),
            jnp.float32,
        ),
        (optx.skip_nonfinite(recipe()), jnp.bfloat16),
        (optx.skip_nonfinite(optx.master_weights(CLIPPED)), jnp.bfloat16),
        (optx.skip_nonfinite(optx.stochastic_rounding(CLIPPED)), jnp.bfloat16),
    ],
    ids=[
        "accumulate",
        "guarded-accumulate",
        "accumulate-scaled",
        "bfloat16-state",
        "bfloat16",
        "master",
        "stochastic",
    ],
)
@needs_new_jax
def test_no_scratch_through_step(tx, dtype):
    assert scratch(tx, dtype=dtype) < 0.02


@pytest.mark.full  # slow to compile; the next test has leaves that take turns too
@needs_new_jax
def test_small_state_is_not_expanded_all_at_once():
    shapes = [(512, 512)] * 24
    int8 = optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(0.1, state_dtype="int8"))
    assert scratch(int8, shapes=shapes) < 0.3  # both moments wide would be 2
    assert scratch(optx.kahan(CLIPPED), dtype=jnp.bfloat16, shapes=shapes) < 1.1


@pytest.mark.parametrize("rule", [optx.lamb, optx.lars, optx.adafactor, optx.schedule_free_adamw])
@needs_new_jax
def test_temporaries_are_not_alive_all_at_once(rule):
    assert scratch(rule(0.1), shapes=[(512, 512)] * 24) < 0.5


@pytest.mark.full  # as slow; "master" above has narrow gradients too
@needs_new_jax
def test_float16_gradients_are_not_widened_all_at_once():
    tx = optx.loss_scale(optx.master_weights(CLIPPED))
    assert scratch(tx, dtype=jnp.float16, shapes=[(512, 512), (512,)] * 24) < 0.2  # all would be 2


@pytest.mark.parametrize("view", VIEWS)
def test_the_guarded_recipe_branches_four_times(view):
    """For a norm out of range, for lookahead's sync, and for the first step of both copies."""
    text = compiled(optx.skip_nonfinite(recipe()), view, shapes=[(8, 8)] * 3).as_text()
    assert text.count(" conditional(") == 4 and " while(" not in text


def test_a_mesh_of_one_device_needs_no_more_scratch():
    mesh = make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    tx = optx.adamw(1e-3, state_dtype="int8")

    def scratch(sharding):
        params = [jax.ShapeDtypeStruct((512, 512), jnp.float32, sharding=sharding)] * 8
        step = jax.jit(tx.step, donate_argnums=(1, 2))
        lowered = step.lower(params, params, jax.eval_shape(tx.init, params))
        return lowered.compile(DEFAULT_FUSIONS).memory_analysis().temp_size_in_bytes

    assert scratch(jax.NamedSharding(mesh, P())) <= 1.1 * scratch(None)


@pytest.mark.parametrize("tx", [optx.rmsprop(0.1), optx.rmsprop(0.1, momentum=0.9)], ids=repr)
def test_a_gradient_that_is_read_twice_is_not_written_out(tx):
    params = jax.ShapeDtypeStruct((512, 512), "float32")
    step = jax.jit(tx.step, donate_argnums=(1, 2))
    compiled = step.lower(params, params, jax.eval_shape(tx.init, params)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.05 * 4 * params.size
