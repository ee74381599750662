"""With any mix of storage dtypes, the largest step stays within a few times float32's."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests.helpers import through_step

SHAPE, STEPS = (16, 32), 100
UNLIKE = [("int8", None), ("float32", "int8")]  # one moment's dtype, and that of the rest
STORAGE = {"state_dtype", "mu_dtype", "dtype_momentum", "accumulator_dtype"}


def hard_gradients():
    """Sequences that are low in rank, or that span many orders of size in space or in time."""
    rng = np.random.default_rng(0)

    def noise(shape=SHAPE):
        return rng.standard_normal((STEPS, *shape))

    rows, columns = rng.standard_normal((SHAPE[0], 1)), rng.standard_normal(SHAPE[1])
    time = np.arange(STEPS)[:, None, None]
    one_row = np.where(np.arange(SHAPE[0])[:, None] == 0, 1, 1e-7)
    sequences = {
        "rank one": noise((1, 1)) * rows * columns,
        "one large row": one_row * (1 + 0.1 * noise()),
        "one large column": np.where(np.arange(SHAPE[1]) == 0, 1, 1e-7) * (1 + 0.1 * noise()),
        "twelve orders": 10 ** rng.uniform(-8, 4, SHAPE) * noise(),
        "a sudden fall": np.where(time < 20, 1e3, 1e-4) * noise(),
        "a sudden rise": np.where(time < 60, 1e-6, 1e2) * noise(),
        "sparse": (rng.uniform(size=(STEPS, *SHAPE)) < 0.03) * noise(),
        "nearly constant": 1 + 1e-4 * noise(),
    }
    return {name: x.astype(np.float32) for name, x in sequences.items()}


GRADIENTS = hard_gradients()


START = {"w": np.linspace(-1, 1, 512, dtype=np.float32).reshape(SHAPE), "b": np.ones(32, "f")}


@functools.partial(jax.jit, static_argnums=0)
def path(tx, grads):
    """The matrix and, as one more row, the vector, at the start and after each step."""

    def step(carry, g):
        return through_step(tx, {"w": g, "b": g[1]}, *carry), carry[0]

    params = jax.lax.scan(step, (START, tx.init(START)), grads)[1]
    return jnp.concatenate([params["w"], params["b"][:, None]], 1)


def largest_move(tx, grads):
    return np.abs(np.diff(np.asarray(path(tx, grads)), axis=0)).max()


def rule_of(tx):
    """`tx` itself, or `scale_by_adam` out of the chain that gives it a rate."""
    first = tx.links[0][1] if isinstance(tx, optx.chain) else None
    return first if isinstance(first, optx.scale_by_adam) else tx


def stored_as(tx, mix):
    """`tx`, with the dtypes in `mix` for its state."""
    rule = rule_of(tx)
    narrow = type(rule)(**rule._fields() | mix)
    return narrow if rule is tx else optx.chain(narrow, *(link for _, link in tx.links[1:]))


def storage_fields(tx):
    return sorted(STORAGE & vars(tx).keys())


def mixes(tx):
    """All state in each narrow dtype, then each moment with a dtype unlike that of the rest."""
    own = [name for name in storage_fields(tx) if name != "state_dtype"]
    keeps_weights = not hasattr(tx, "slots")  # which have no 8-bit form
    yield from ({"state_dtype": d} for d in ["bfloat16", "int8"][: 1 if keeps_weights else 2])
    for name, (one, rest) in itertools.product(own, UNLIKE):
        yield {name: one, "state_dtype": rest}


def is_wide_by_default(tx):
    rule = rule_of(tx)
    return bool(storage_fields(rule)) and not any(getattr(rule, x) for x in storage_fields(rule))


@pytest.mark.quick("adamw")
@pytest.mark.catalog(where=is_wide_by_default)
def test_narrow_state_does_not_blow_a_step_up(tx):
    wide = {name: largest_move(tx, grads) for name, grads in GRADIENTS.items()}
    if isinstance(tx, optx.prodigy):  # which grows without bound while the direction holds
        wide = {name: move for name, move in wide.items() if move < 1e6}
    assert len(wide) >= 4 and all(0 < move < np.inf for move in wide.values())
    # Muon makes any noise full in rank, at which its steps have their largest elements.
    ceiling = dict.fromkeys(wide, max(wide.values())) if isinstance(tx, optx.muon) else wide
    for mix in mixes(rule_of(tx)):
        narrow = stored_as(tx, mix)
        for name in wide:
            move = largest_move(narrow, GRADIENTS[name])
            assert 0.2 * wide[name] < move < 4 * ceiling[name], (mix, name)


@pytest.mark.catalog(where=is_wide_by_default)
def test_narrow_state_is_smaller_and_takes_much_the_same_steps(tx):
    def size(tx):
        state = jax.eval_shape(tx.init, START)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))

    grads = np.random.default_rng(1).standard_normal((STEPS, *SHAPE), np.float32)
    exact = np.asarray(path(tx, grads))
    for mix in mixes(rule_of(tx)):
        narrow = stored_as(tx, mix)
        error = np.linalg.norm(np.asarray(path(narrow, grads))[6] - exact[6])
        tolerance = 0.25 if "int8" in mix.values() else 0.06
        # Narrow slow weights round the parameters themselves.
        rounding = 2**-8 * np.linalg.norm(exact[6]) if isinstance(tx, optx.lookahead) else 0
        assert error < tolerance * np.linalg.norm(exact[6] - exact[0]) + rounding, mix
        assert size(narrow) < size(tx) or "float32" in mix.values()
