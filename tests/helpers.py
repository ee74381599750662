"""What tests in every folder use: random trees, ways to run a transformation, and assertions."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import optx
from optx._core.link import Node
from optx._core.transformation import Transformation
from optx._versions import jaxprs_in_params
from tests.versions import IS_OLD, shard_map

# Public names that only stand for a type, and so cannot have a `__doc__` of their own.
ALIASES = {"GradientTransformationExtraArgs", "OptState", "Params", "Updates"}
ALIASES |= {"ScalarOrSchedule", "Schedule"}
SHAPES = {"w": (4, 4), "b": (4,)}
# Options for `Lowered.compile`, in a test that inspects fusions. conftest.py sets a flag that
# changes how XLA fuses, and these restore the default.
DEFAULT_FUSIONS = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}


def random_tree(seed=0, dtype=np.float32, shapes=SHAPES):
    rng = np.random.default_rng(seed)

    def draw(shape):
        real = rng.standard_normal(shape)
        is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
        return jnp.asarray(
            (real + 1j * rng.standard_normal(shape) if is_complex else real).astype(dtype)
        )

    return jax.tree.map(draw, shapes, is_leaf=lambda node: isinstance(node, tuple))


def gradients(steps, dtype=np.float32, shapes=SHAPES):
    return [random_tree(100 + step, dtype, shapes) for step in range(steps)]


def stack(trees):
    def stack_leaves(*leaves):
        # Through NumPy where that loses nothing: `jnp.stack` compiles for every length and shape.
        if all(_is_plain(x) for x in leaves):
            return jnp.asarray(np.stack(leaves))
        return jnp.stack(leaves)

    return jax.tree.map(stack_leaves, *trees)


def _is_plain(x):
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_concrete and not x.committed and not x.weak_type


def through_step(tx, grads, params, state):
    return tx.step(grads, params, state, value=1.0, conjugate=False)


def through_update(tx, grads, params, state):
    updates, state = tx.update(grads, state, params, value=1.0)
    return optx.apply_updates(params, updates), state


# The two ways to take a step. A test that is parametrized by `view` checks both.
VIEWS = [through_step, through_update]
# Jitted once, so that tests of the same transformation on the same types share a compilation.
compiled_step = jax.jit(through_step, static_argnums=0)


def train(tx, params, grads, view=through_step, state=None):
    """Parameters and state after all of `grads`, from one `lax.scan`."""
    carry = (params, tx.init(params) if state is None else state)
    return jax.lax.scan(lambda carry, g: (view(tx, g, *carry), None), carry, stack(grads))[0]


def repeat(tx, params, grads, steps, view=through_step):
    """Parameters and state after `steps` steps on the same gradients."""
    return jax.lax.fori_loop(0, steps, lambda _, c: view(tx, grads, *c), (params, tx.init(params)))


def after_steps(tx, params, grads, steps, through="step", state=None, **extra):
    """Parameters and state after `steps` jitted steps on one gradient, from `state` if given.

    `through` is "step" or "update". Unlike `repeat`, it passes no keyword but those in `extra`.
    """

    def step(carry, _):
        params, state = carry
        if through == "step":
            return tx.step(grads, params, state, **extra), None
        updates, state = tx.update(grads, state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    start = params, tx.init(params) if state is None else state
    return jax.jit(lambda start: jax.lax.scan(step, start, length=steps)[0])(start)


def on_devices(function, *arrays):
    """`function` under `shard_map`, with each array split over four devices on the axis "x"."""
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("x",))
    # JAX 0.5.3 cannot check a scan whose carry starts as a scalar constant.
    options = {"in_specs": P("x"), "out_specs": P("x"), "check_vma": not IS_OLD}
    return jax.jit(shard_map(function, mesh=mesh, **options))(*arrays)


def started(tx, params):
    """The state after one step on zero gradients, which makes averages start at `params`."""
    return tx.step(jax.tree.map(jnp.zeros_like, params), params, tx.init(params))[1]


def contains(tx, kind, **arguments):
    """Whether `tx`, or a transformation at any depth in it, is a `kind` with these arguments.

    This is for transformations that are not in the catalogue, and so have no tags.
    """
    if isinstance(tx, kind) and all(getattr(tx, k) == x for k, x in arguments.items()):
        return True
    if isinstance(tx, optx.GradientTransformation):
        parts = [x for name, x in vars(tx).items() if not name.startswith("_")]
    elif isinstance(tx, Mapping):
        parts = tx.values()
    else:
        parts = tx if isinstance(tx, list | tuple) else ()
    return any(contains(part, kind, **arguments) for part in parts)


def needs_weight(tx):
    """Whether a step of `tx` must be given `weight=`."""
    return contains(tx, optx.accumulate, weighted=True)


class separate_runs(Transformation):
    """Says what a clip's `axis_name=()` says, and does nothing else."""

    def _bind(self, plan, leaves):
        plan.declare_axes(())
        return Node(leaves)


def apart(tx):
    """`tx`, where each device holds a run of its own."""
    return optx.chain(tx, separate_runs())


def mixed(seed=0):
    """A float32 matrix and a bfloat16 vector."""
    rng = np.random.default_rng(seed)
    w, b = (rng.standard_normal(SHAPES[name]) for name in "wb")
    return {"w": w.astype(np.float32), "b": b.astype(jnp.bfloat16)}


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)


def _pairs(actual, expected):
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    assert len(actual) == len(expected)
    assert actual, "there is nothing to compare"
    return zip(map(np.asarray, actual), map(np.asarray, expected))


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    for a, b in _pairs(actual, expected):
        wide = np.complex128 if np.iscomplexobj(a) else np.float64
        np.testing.assert_allclose(a.astype(wide), b.astype(wide), rtol, atol, equal_nan=False)


def assert_same_bits(actual, expected):
    for a, b in _pairs(actual, expected):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.tobytes() == b.tobytes(), (a, b)


def assert_offloaded(state):
    """Every array is in host memory, and every scalar on the device."""
    places = {(x.ndim > 0, x.sharding.memory_kind) for x in jax.tree.leaves(state)}
    assert places == {(True, "pinned_host"), (False, "device")}


def is_finite(tree):
    leaves = jax.tree.leaves(tree)
    assert leaves, "there is nothing to check"
    return all(np.isfinite(np.asarray(x).astype(np.complex128)).all() for x in leaves)


def recipe(library=optx, **keywords):
    schedule = optx.warmup_cosine_decay_schedule(0.01, 0.05, 2, 200)
    return optx.chain(
        optx.clip_by_global_norm(1.0, **keywords),
        library.adamw(schedule, weight_decay=0.1),
        optx.lookahead(sync_period=3),
        optx.ema(0.9),
    )


def operations(jaxpr, platform):
    """The equations that `platform` is given, with calls and both sides of a branch inlined."""
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        inside = list(jaxprs_in_params(equation.params))
        if choices := equation.params.get("branches_platforms"):
            inside = [
                next(x for x, names in zip(inside, choices) if not names or platform in names)
            ]
        for body in inside:
            yield from operations(body, platform)
        if not inside:
            yield equation
