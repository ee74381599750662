"""What a traced step holds, and links that are written with no thought for the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback

import optx
from optx._core.chain import Inner, Wrapper
from optx._core.checker import Effect
from optx._core.link import Node
from optx._wrappers.groups import MaskedState
from optx._wrappers.precision import RoundingState
from tests.helpers import VIEWS, assert_close, assert_same_bits, operations, random_tree
from tests.platforms import as_on
from tests.versions import needs_new_jax

ADAMW = optx.adamw(optx.cosine_decay_schedule(1e-3, 100), weight_decay=0.1)
CLIPPED = optx.chain(optx.clip_by_global_norm(1.0), ADAMW)
RECIPE = optx.skip_nonfinite(optx.chain(CLIPPED, optx.lookahead(), optx.ema(0.999)))


def for_a_further_leaf(tx, view, platform):
    """The names of the operations that a leaf of a new shape adds."""

    def names(count):
        params = [jnp.ones((8, 8 + i)) for i in range(count)]
        traced = jax.make_jaxpr(lambda *a: view(tx, *a))(params, params, tx.init(params))
        return [equation.primitive.name for equation in operations(traced, platform)]

    more = names(4)
    for name in names(3):
        more.remove(name)
    return more


def test_the_jaxpr_of_adam_shows_the_step_once():
    tx, params = optx.adam(0.1), jnp.ones(3)
    assert str(jax.make_jaxpr(tx.step)(params, params, tx.init(params))).count("= sqrt") == 1


@pytest.mark.parametrize(("decay", "dithers"), [(0.99, False), (0.999, False), (0.9999, True)])
def test_only_a_long_average_pays_for_dithering(decay, dithers):
    assert ("sign" in for_a_further_leaf(optx.ema(decay), VIEWS[0], "cpu")) == dithers


def test_an_average_that_is_not_dithered_stalls_within_its_bound():
    tx, params = optx.ema(0.999), jnp.array([1.01, -3.03, 707.0])
    start = tx.init(params / 1.01)
    state = jax.lax.fori_loop(0, 20_000, lambda _, s: tx.step(0 * params, params, s)[1], start)
    assert_close(optx.eval_params(state, params), params, 2**-14, 0)


class halved(Wrapper):
    """Written the natural way, with no thought for what is inside or around it."""

    inner: Inner
    _record = MaskedState
    _effect = Effect.RESIZES

    def _bind(self, plan, leaves):
        inner = self._inside.bind(plan, leaves)

        def run(flow, state):
            flow, new = inner.run(flow, state.inner)
            return flow.times(0.5), MaskedState(new)

        return Node(inner.leaves, run, lambda params: MaskedState(inner.init(params)))


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "wrap",
    [optx.skip_nonfinite, optx.record_norms, lambda x: optx.accumulate(x, 1)],
)
def test_a_wrapper_that_edits_the_updates_of_its_links(wrap, view, jit):
    tx, step = halved(wrap(optx.sgd(1.0))), jax.jit(view, static_argnums=0) if jit else view
    assert_close(step(tx, -jnp.ones(2), jnp.ones(2), tx.init(jnp.ones(2)))[0], np.full(2, 1.5))


def test_that_wrapper_cannot_edit_an_update_that_has_landed():
    with pytest.raises(ValueError, match="master_weights has already settled"):
        halved(optx.master_weights(optx.sgd(1.0))).init(jnp.ones(2))


@pytest.mark.parametrize(
    "tx", [RECIPE, optx.adam(0.1, state_dtype="int8"), optx.record_norms(optx.lamb(0.1))], ids=str
)
def test_leaves_that_share_kernels_on_a_gpu_keep_their_own_numbers(tx):
    params, grads = (random_tree(seed, shapes=[(16, 3)] * 5 + [(7,)] * 4) for seed in (0, 1))
    args = grads, params, tx.init(params)
    assert_close(as_on("cuda", tx.step, *args)(*args), jax.jit(tx.step)(*args), 1e-4)


@pytest.mark.parametrize("size", [0.0, 1e-25, 1.0, 1e19, 1e36])
def test_a_gpu_records_update_norms_of_any_size(size):
    tx, params = optx.record_norms(optx.sgd(1.0)), jnp.zeros((2, 2))
    args = jnp.full((2, 2), size), params, tx.init(params)
    log = optx.metrics(as_on("cuda", tx.step, *args)(*args)[1])
    assert_close(log["record_norms/params/update_norm"], np.float32(2 * size), atol=0)


def test_effects_run_once_and_in_order():
    seen = []

    def note(name, measure):
        def update(grads, state, params=None):
            jax.debug.callback(lambda _: seen.append(name), measure(grads), ordered=True)
            return grads, state

        return optx.GradientTransformation(lambda params: (), update)

    tx = optx.chain(CLIPPED, note("late", optx.global_norm), note("early", lambda grads: 0.0))
    jax.jit(tx.step)(random_tree(), random_tree(), tx.init(random_tree()))
    jax.effects_barrier()
    assert seen == ["late", "early"]


def test_a_step_inside_a_users_link_inside_a_guard():
    nested = optx.skip_nonfinite(optx.GradientTransformation(*RECIPE))
    params, grads = random_tree(), random_tree(1)
    new, state = jax.jit(nested.step)(grads, params, nested.init(params))
    assert_close(new, RECIPE.step(grads, params, RECIPE.init(params))[0])
    kept, later = jax.jit(nested.step)(grads | {"b": jnp.full(4, jnp.nan)}, new, state)
    assert_same_bits((kept, later["skip_nonfinite"].inner), (new, state["skip_nonfinite"].inner))


@pytest.mark.parametrize("rule", [optx.lamb, optx.lars, optx.adafactor, optx.adaptive_grad_clip])
def test_a_large_leafs_norm_leaves_out_its_infinities(rule):
    tx, zeroed = rule(0.1), random_tree(shapes=(260, 256)).at[0].set(0)
    update = jax.jit(lambda p: tx.update(zeroed + 1, tx.init(p), p)[0])
    assert_close(update(zeroed.at[0].set(-jnp.inf)), update(zeroed))


class averaged_descent(optx.Rule):
    learning_rate: float
    state_dtype: str | None = None

    initial_scalars = {"count": 0.0}  # noqa: RUF012

    @staticmethod
    def slots(p, h):
        return {"total": 0.0}

    @staticmethod
    def prepare(h):
        h.count += 1

    @staticmethod
    def apply(g, p, slots, h):
        slots.total += p - h.learning_rate * g
        return -h.learning_rate * g

    @staticmethod
    def eval_weights(p, slots, h):
        return slots.total / h.count


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_a_rule_declares_its_weights_for_evaluation(state_dtype):
    tx, params = optx.skip_nonfinite(optx.chain(mine=averaged_descent(1.0, state_dtype))), [0.0]
    state = tx.init(params)
    for grad in (-1.0, np.nan, -2.0):
        params, state = tx.step([grad], params, state)
    assert_close(optx.eval_params(state, params), [2.0], 0.13)


def link(update, init=lambda params: ()):
    return optx.GradientTransformation(init, lambda g, state, params=None: update(g, state))


class shifts(Wrapper):
    """Moves the parameters and counts its steps, and knows nothing of guards."""

    inner: Inner
    _record = RoundingState
    _effect = Effect.LANDS

    def _bind(self, plan, leaves):
        inner = self._inside.bind(plan, leaves)

        def run(flow, state):
            flow, new = inner.run(flow, state.inner)
            flow = flow.land(leaves)
            results = flow.results_at({i: p + 1 for i, p in flow.held(leaves).items()})
            return flow.with_results(results), RoundingState(state.draws + 1, new)

        return Node(leaves, run, lambda params: RoundingState(jnp.int32(0), inner.init(params)))


@pytest.mark.parametrize("view", VIEWS)
def test_a_guard_holds_back_the_counters_and_the_moves_of_a_new_link(view):
    tx, params = optx.skip_nonfinite(shifts(optx.adam(0.5))), jnp.ones(2)
    step, state = jax.jit(view, static_argnums=0), tx.init(params)
    assert_close(step(tx, params, params, state)[0], np.full(2, 1.5))
    kept, later = step(tx, params * jnp.nan, params, state)
    assert_same_bits((kept, later["skip_nonfinite"].inner), (params, state["skip_nonfinite"].inner))


def by_callback(grads, state):
    return [jax.pure_callback(np.sign, g, g) for g in grads], state


@pytest.mark.parametrize(
    "tx",
    [
        RECIPE,
        optx.chain(optax.add_noise(0.1, 0.5, key=0), optx.sgd(0.1)),
        optx.chain(link(by_callback), optx.adamw(0.1, state_dtype="int8")),
    ],
    ids=["recipe", "keys", "callback"],
)
def test_empty_leaves_and_what_cannot_be_merged(tx):
    params = random_tree(shapes=[(0,), *[(4, 16)] * 4])
    args = params, params, tx.init(params)
    assert_close(jax.jit(tx.step)(*args)[0], tx.step(*args)[0], 1e-3)


def test_a_skipped_step_keeps_offloaded_state_that_is_also_the_update():
    tx = optx.skip_nonfinite(optx.offload(link(lambda g, state: (state, g), jnp.zeros_like)))
    state = jax.jit(tx.update)(jnp.ones(2), tx.init(jnp.ones(2)))[1]
    later = jax.jit(tx.update)(jnp.full(2, jnp.nan), state)[1]
    assert_same_bits(*(x["skip_nonfinite"].inner for x in (later, state)))


def test_a_replica_that_skips_still_sends_what_its_link_computed():
    def update(g, count):
        count += 1
        return g / jax.lax.psum(count, "i"), count

    tx = optx.skip_nonfinite(link(update, lambda params: jnp.zeros(2, int)))
    step = jax.jit(jax.vmap(tx.update, (0, None), axis_name="i"))
    assert_close(
        step(jnp.array([[1, 1], [np.nan, 1]]), tx.init(jnp.ones(2)))[0][0], np.full(2, 0.5)
    )


@needs_new_jax  # for Refs
def test_a_link_that_writes_to_a_ref():
    def count(g, ref):
        ref[...] += 1
        return g, ref

    ref = jax.new_ref(jnp.zeros(2))
    jax.jit(lambda g, ref: link(count).update(g, ref)[0])(jnp.ones(2), ref)
    assert ref[...].tolist() == [1, 1]


def test_a_link_with_a_callback():
    def send(g, state):
        io_callback(seen.append, None, g)
        return g, state

    seen = []
    jax.jit(jax.vmap(lambda g: link(send).update(g, ())[0]))(jnp.ones((3, 2)))
    jax.effects_barrier()
    assert len(seen) == 3
