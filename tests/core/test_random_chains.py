import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import optx
from tests.helpers import assert_close, assert_same_bits, contains, through_update, train, types

quick = settings(
    max_examples=12, deadline=None, derandomize=True, database=None, phases=[Phase.generate]
)

leaves = st.tuples(
    st.sampled_from([(), (3,), (2, 3), (2, 1, 2)]),
    st.sampled_from([jnp.float32, jnp.float32, jnp.bfloat16, jnp.float16, jnp.complex64]),
).map(lambda pair: jax.ShapeDtypeStruct(*pair))
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.dictionaries(st.sampled_from("abc"), inner | st.none(), min_size=1)
    ),
    max_leaves=4,
)
chains = st.tuples(
    st.lists(
        st.sampled_from([optx.clip(1.0), optx.clip_by_global_norm(2.0), optx.trace(0.5)]),
        max_size=2,
    ),
    st.sampled_from(
        [
            optx.sgd(0.1),
            optx.momentum(0.1),
            optx.adamw(0.1),
            optx.lamb(0.1),
            optx.accumulate(optx.adam(0.1), 2),
        ]
    ),
    st.sampled_from([[], [optx.scale(0.5)], [optx.lookahead(sync_period=2)]]),
    st.lists(st.sampled_from([optx.ema(0.5), optx.ema(0.9, debias=True, every=2)]), max_size=1),
).filter(
    lambda parts: not (isinstance(parts[1], optx.accumulate) and contains(parts[2], optx.lookahead))
)
chains = chains.map(lambda parts: [*parts[0], parts[1], *parts[2], *parts[3]])
wrappers = st.sampled_from(["chain", "skip_nonfinite", "master_weights", "kahan"])


def problem(shapes):
    rng = np.random.default_rng(0)
    draws = [
        jax.tree.map(lambda x: jnp.asarray(rng.uniform(-1, 1, x.shape), x.dtype), shapes)
        for _ in range(5)
    ]
    return [draws[0], jnp.ones(1)], [[g, jnp.ones(1)] for g in draws[1:]]


@pytest.mark.full  # the contract compares the two on each entry, and so do the random nestings
@quick
@given(trees, chains, wrappers)
def test_step_agrees_with_update_and_types_never_change(shapes, links, wrap):
    tx, (params, grads) = getattr(optx, wrap)(optx.chain(*links)), problem(shapes)
    stepped, updated = train(tx, params, grads), train(tx, params, grads, through_update)
    assert types(stepped) == types(updated) == types((params, tx.init(params)))
    for a, b in zip(*(jax.tree.leaves((p, optx.eval_params(s, p))) for p, s in (stepped, updated))):
        tolerance = 4 * max(float(jnp.finfo(a.dtype).eps), 1e-6)
        assert_close(a, b, tolerance, tolerance)


@pytest.mark.full
@quick
@given(trees, chains, st.data())
def test_nested_chains_agree_with_flat_ones(shapes, links, data):
    cut, (params, grads) = data.draw(st.integers(0, len(links))), problem(shapes)
    flat, first, second = optx.chain(*links), optx.chain(*links[:cut]), optx.chain(*links[cut:])
    expected = train(flat, params, grads)
    spliced = train(optx.chain(first, second), params, grads)
    assert types(spliced) == types(expected)
    assert_same_bits(spliced, expected)
    assert_same_bits(train(optx.chain(a=first, b=second), params, grads)[0], expected[0])
