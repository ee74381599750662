"""After `carry_over`, a run goes on as it would have, or the user is told."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from tests.helpers import assert_close, assert_same_bits, gradients, random_tree, repeat, train
from tests.versions import make_mesh

pytestmark = pytest.mark.filterwarnings("error")

RAMP = optx.linear_schedule(0.0, 1.0, 100)
ONE = jnp.ones(())
INJECTED = optx.inject_hyperparams(optx.sgd)


def moved(old, tx, params=ONE, **options):
    return optx.carry_over(old, tx.init(params), **options)[0]


def notes(old, tx, params=ONE, **options):
    return " ".join(optx.carry_over(old, tx.init(params), **options)[1].notes)


def rate_used(tx, state):
    return -tx.step(ONE, 0 * ONE, state)[0]


def after(tx, steps):
    return repeat(tx, ONE, ONE, steps)[1]


def counting_link():
    def update(grads, state, params=None):
        return grads, (state[0] + 1, jax.tree.map(jnp.add, state[1], grads))

    return optax.GradientTransformation(lambda p: (jnp.int32(0), p), update)


@pytest.mark.parametrize("restore", [lambda x: x, serialization.to_state_dict], ids=["", "dicts"])
@pytest.mark.parametrize(
    "tx",
    [
        optx.skip_nonfinite(optx.chain(optx.adamw(RAMP), a=optx.ema(0.5), b=optx.ema(0.9))),
        optx.inject_hyperparams(optx.adamw)(RAMP),
        optx.chain(counting_link(), counting_link(), optax.trace(0.5), optax.trace(0.9)),
    ],
    ids=["guarded", "injected", "foreign"],
)
def test_from_a_whole_checkpoint(tx, restore):
    params, old = train(tx, random_tree(), gradients(3))
    checkpoint = {"train": {"params": params, "opt_state": old}, "step": 3}
    assert_same_bits(moved(restore(checkpoint), tx, params), old)


def test_two_runs_in_one_checkpoint_are_not_guessed_between():
    tx = optx.adam(0.1)
    with pytest.raises(ValueError, match="starts afresh"):
        moved({"generator": after(tx, 2), "critic": after(tx, 3)}, tx)


def test_parameters_passed_for_a_state_are_refused():
    with pytest.raises(ValueError, match="Nothing in the old state fits 'sgd'"):
        moved(random_tree(), optx.sgd(RAMP))


def test_a_schedule_goes_on_into_and_out_of_inject_hyperparams():
    plain, injected = optx.sgd(RAMP), INJECTED(RAMP)
    assert_close(rate_used(injected, moved(after(plain, 40), injected)), 0.4)
    assert_close(rate_used(plain, moved(after(injected, 40), plain)), 0.4)


SCHEDULED = optx.chain(optx.scale_by_adam(), optx.scale_by_schedule(lambda t: -RAMP(t)))
SPLIT = optx.partition({"m": optx.lion(RAMP), "a": optx.adamw(RAMP)}, {"w": "m", "b": "a"})


@pytest.mark.quick("muon", "some leaves")
@pytest.mark.parametrize(
    ("before", "tx"),
    [
        (optx.adamw(RAMP), optx.muon(RAMP)),
        (optx.adamw(RAMP), SPLIT),
        (optx.adamw(RAMP), optx.inject_hyperparams(optx.lion)(RAMP)),
        (optx.adamw(RAMP), optx.chain(optax.sgd(RAMP))),
        (optx.sgd(RAMP), SCHEDULED),
        (SCHEDULED, optx.lion(RAMP)),
    ],
    ids=["muon", "some leaves", "injected", "optax", "to a link", "from a link"],
)
def test_a_rule_that_replaces_another_goes_on_with_its_schedule(before, tx):
    params = random_tree(shapes={"w": (4, 3), "b": (2, 2)})
    # Moments that a rule which is still there gives up are an error of their own.
    state = moved(repeat(before, params, params, 40)[1], tx, params, strict=tx is not SPLIT)
    expected = optx.set_step(tx.init(params), 40)
    step = jax.jit(lambda state: tx.step(params, params, state)[0]["w"])
    assert_close(step(state), step(expected))
    assert (step(state) != params["w"]).any()  # the ramp's first step would move nothing


def test_a_rule_that_replaces_two_at_different_steps():
    params, tx = random_tree(), optx.sgd(RAMP)
    old = optx.set_step(optx.set_step(SPLIT.init(params), 40), 7, "m")
    with pytest.raises(ValueError, match=r"different steps.*set_step"):
        moved(old, tx, params)
    assert optx.carry_over(old, optx.set_step(tx.init(params), 9))[0]["sgd"].steps == 9


def test_a_rule_for_a_new_layer_starts_its_own_schedule():
    old = optx.set_step(optx.adamw(RAMP).init({"b": ONE}), 40)
    logs = optx.metrics(moved(old, SPLIT, {"b": ONE, "w": ONE}))
    assert (logs["a/count"], logs["m/count"]) == (40, 0)


def test_a_cut_that_optaxs_plateau_made_is_named():
    theirs = optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(0.5, 1))
    old = theirs.init(ONE)
    for _ in range(2):
        old = theirs.update(ONE, old, value=1.0)[1]
    assert "cut the rate by a factor of 0.5" in notes(old, optx.adam(0.1))


def test_a_new_window_schedule_starts_at_the_runs_step():
    tx = optx.accumulate(optx.sgd(1.0), optx.linear_schedule(1, 8, 100))
    assert moved(after(optx.sgd(1.0), 40), tx)["accumulate"].steps == 40


@pytest.mark.parametrize("rate", [RAMP, 0.4], ids=["schedule", "number"])
@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_pin_passes_to_inject_hyperparams_and_back(rate, jit):
    plain, injected = optx.sgd(rate), INJECTED(rate)
    pinned = optx.set_learning_rate(after(plain, 40), 0.25)
    state = jit(lambda old: moved(old, injected))(pinned)
    assert optx.get_learning_rate(state) == rate_used(injected, state) == 0.25
    assert_close(rate_used(injected, optx.set_learning_rate(state, None)), 0.4)

    state = optx.set_learning_rate(state, 1e-4)
    assert_close((optx.get_learning_rate(state), rate_used(injected, state)), (1e-4, 1e-4))
    state = injected.step(ONE, ONE, state)[1]
    assert_close(rate_used(plain, jit(lambda old: moved(old, plain))(state)), 1e-4)


def test_setting_the_injected_rate_releases_the_only_rules_pin():
    tx = INJECTED(0.4)
    state = optx.set_learning_rate(tx.init(ONE), 0.25, "sgd")
    assert rate_used(tx, optx.set_learning_rate(state, 0.5)) == 0.5


def test_a_rate_that_cannot_be_passed_on_is_refused_or_named():
    assigned = after(INJECTED(0.4), 2)
    assigned.hyperparams["learning_rate"] = 0.25
    halved = optx.inject_hyperparams(lambda learning_rate: optx.sgd(learning_rate / 2))(0.8)
    groups = optx.partition({"a": optx.sgd(0.4), "b": optx.sgd(0.4)}, "a")
    with pytest.raises(ValueError, match=r"rate of 0\.25 .*set_learning_rate"):
        moved(assigned, optx.sgd(0.4))
    for old in (  # these pins go with the link that held them
        optx.set_learning_rate(after(halved, 2), 0.25),
        optx.set_learning_rate(after(groups, 2), 0.25, "a"),
    ):
        assert "rate of 0.25 that was pinned" in notes(old, optx.sgd(0.4))
    with pytest.raises(ValueError, match="keeps its pinned rate"):
        moved(optx.set_learning_rate(after(optx.sgd(0.4), 2), 0.25), halved)


LOSSES = {
    "same slots": (optx.adam(RAMP), optx.adamw(RAMP), "'adamw' starts afresh"),
    "new slot": (optx.adam(RAMP), optx.adam(RAMP, amsgrad=True), "'adam' starts afresh"),
    "fewer slots": (optx.adam(RAMP, amsgrad=True), optx.adam(RAMP), "takes 'adam/slots/nu_max/b'"),
    "velocity": (optx.lookahead(momentum=0.5), optx.lookahead(), "takes 'lookahead/velocity/b'"),
    "renamed average": (optx.ema(), optx.chain(average=optx.ema()), "'average' starts afresh"),
    "renamed rule": (optx.adam(RAMP), optx.chain(fit=optx.adam(RAMP)), "'fit' starts afresh"),
    "renamed rate": (optx.sgd(RAMP), optx.chain(fit=optx.sgd(RAMP)), "'fit' starts from step 0"),
    "renamed clip": (optx.clip(1.0), optx.chain(cap=optx.clip(1.0)), "'cap' starts from step 0"),
}


@pytest.mark.parametrize(("before", "tx", "doubt"), LOSSES.values(), ids=LOSSES)
def test_a_loss_in_a_link_that_is_still_there_is_refused(before, tx, doubt):
    params, old = train(before, random_tree(), gradients(3))
    with pytest.raises(ValueError, match=f"{doubt}.*strict=False"):
        moved(old, tx, params)
    assert doubt in notes(old, tx, params, strict=False)


REMOVALS = {
    "no slot": (optx.sgd(RAMP, 0.9), optx.sgd(RAMP), "takes what 'sgd' held"),
    "rule": (optx.sgd(RAMP), optx.adam(RAMP), "takes what 'sgd' held"),
    "moments": (optx.adam(RAMP), optx.lion(RAMP), "takes what 'adam' held"),
    "window": (optx.accumulate(optx.sgd(RAMP), 2), optx.sgd(RAMP), "open window"),
    "foreign": (
        optx.chain(counting_link(), optx.sgd(RAMP)),
        optx.sgd(RAMP),
        "Nothing in the new state takes",
    ),
}


@pytest.mark.parametrize(("before", "tx", "note"), REMOVALS.values(), ids=REMOVALS)
def test_what_a_removed_link_held_is_named(before, tx, note):
    params, old = train(before, random_tree(), gradients(3))
    assert note in notes(old, tx, params)


@pytest.mark.parametrize("tx", [optx.ademamix(0.1), optx.sgd(0.1), optx.clip(1.0)], ids=repr)
def test_a_link_with_no_memory_gives_way_to_an_unrelated_one(tx):
    params, old = train(optx.adaptive_grad_clip(0.1), random_tree(), gradients(3))
    state, report = optx.carry_over(old, tx.init(params))
    assert_same_bits(state, tx.init(params))
    assert "adaptive_grad_clip/steps" in report.dropped


def test_a_leaf_takes_its_rate_and_its_average_into_a_new_group():
    link = optx.chain(optx.sgd(RAMP, 0.5), optx.ema(0.9, debias=True))
    before = optx.partition({"a": link}, "a")
    tx = optx.partition({"a": link, "b": link}, {"w": "a", "b": "b"})
    params, old = train(before, random_tree(), gradients(3))
    old = optx.set_learning_rate(old, 0.25)
    runs = ((before, old), (tx, moved(old, tx, params)))
    ends = [train(each, params, gradients(2), state=state) for each, state in runs]
    assert_close(*((params, optx.eval_params(state, params)) for params, state in ends))


def test_a_new_layer_under_an_old_average():
    tx, zero = optx.chain(optx.sgd(1.0), optx.ema(0.999, debias=True)), 0 * ONE
    old = repeat(tx, {"old": ONE}, {"old": zero}, 5000)[1]
    params = {"old": ONE, "new": zero}
    with pytest.raises(ValueError, match=r"not 'new'.*its own ema"):
        moved(old, tx, params)

    tx = optx.partition({"a": tx, "b": tx}, {"old": "a", "new": "b"})
    state, grads = moved(old, tx, params), [{"old": zero, "new": zero}] * 100
    params, state = train(tx, params | {"new": ONE}, grads, state=state)
    assert_close(optx.eval_params(state, params), {"old": 1.0, "new": 1.0})


@pytest.mark.parametrize("is_stacked", [False, True])
def test_moments_are_converted_to_8_bits_and_back(is_stacked):
    wide, coded = optx.adam(0.1), optx.adam(0.1, state_dtype="int8")
    params, old = train(wide, random_tree(), gradients(20))
    fresh = [tx.init(params) for tx in (coded, wide)]
    if is_stacked:
        old, fresh = jax.tree.map(lambda x: jnp.stack([x] * 16), (old, fresh))
    there, report = optx.carry_over(old, fresh[0])
    back, report_back = optx.carry_over(there, fresh[1])
    assert not [*report.fresh, *report.dropped, *report_back.fresh, *report_back.dropped]
    assert_close(back, old, 0.13)  # a rung is an eighth at most
    if not is_stacked:
        steps = [tx.update(params, s, params)[0] for tx, s in ((coded, there), (wide, old))]
        assert_close(*steps, 0.3, 0.02)


def test_plain_tuples_are_kept_by_name_and_otherwise_refused():
    links, params = {"a": counting_link(), "b": counting_link()}, random_tree()
    unnamed, named = optax.chain(*links.values()), optax.named_chain(*links.items())
    with pytest.raises(ValueError, match=r"starts afresh.*named_chain"):
        moved(unnamed.update(params, unnamed.init(params))[1], optx.chain(**links), params)
    old = named.update(params, named.init(params))[1]
    assert_same_bits(moved(old, optx.chain(**links), params), dict(old))


@pytest.mark.parametrize(
    "keeper",
    [
        optx.lookahead(optx.sgd(0.1)),
        optx.chain(optx.sgd(0.1), optx.ema()),
        optx.schedule_free_adamw(0.1),
    ],
    ids=["lookahead", "ema", "schedule_free"],
)
def test_weights_of_a_leaf_that_was_frozen_since(keeper):
    before, tx = (optx.chain(optx.freeze({"w": False, "b": x}), keeper) for x in (False, True))
    params, old = train(before, random_tree(), gradients(3))
    with pytest.raises(ValueError, match=r"'b', which has been frozen.*carry_over"):
        jax.eval_shape(tx.step, params, params, old)
    params, state = train(tx, params, gradients(3), state=moved(old, tx, params))
    assert_same_bits(optx.eval_params(state, params)["b"], params["b"])


@pytest.mark.parametrize("rows", [20, 28])
@pytest.mark.parametrize(
    "tx",
    [
        optx.chain(optx.adam(0.1), optx.lookahead(sync_period=2), optx.ema(0.9, debias=True)),
        optx.accumulate(optx.chain(optax.adam(0.1)), 2),
    ],
    ids=["averages", "optax"],
)
def test_a_resized_run_is_one_whose_other_rows_had_no_gradient(tx, rows):
    rng = np.random.default_rng(0)
    start, grads = rng.random((28, 3), np.float32), rng.standard_normal((3, 28, 3), np.float32)
    grads[:, 24:] = 0
    old = train(tx, start[:24], list(grads[:, :24]))[1]
    params, expected = train(tx, start[:rows], list(grads[:, :rows]))
    assert_close(moved(old, tx, params, resize=True), expected)
    with pytest.raises(ValueError, match="resize=True"):
        moved(old, tx, params)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_resizing_8_bit_moments_onto_a_mesh(axis_type):
    tx, small = optx.adam(0.1, state_dtype="int8"), jnp.ones((21, 16))
    old = tx.step(small, small, tx.init(small))[1]
    sharding = NamedSharding(make_mesh((4,), ("x",), (axis_type,)), P("x"))
    fresh = tx.init(jax.device_put(jnp.ones((24, 16)), sharding))
    state, _ = optx.carry_over(old, fresh, resize=True)
    assert jax.tree.all(jax.tree.map(lambda a, b: a.sharding == b.sharding, state, fresh))
    assert_close(state["adam"].mu, np.pad(np.full((21, 16), 0.1), ((0, 3), (0, 0))), 0.13)


def test_a_basis_is_not_cut():
    tx, params = optx.soap(0.1), random_tree(shapes={"w": (4, 3)})
    old = tx.step(params, params, tx.init(params))[1]
    with pytest.raises(ValueError, match="starts afresh for 'w'"):
        moved(old, tx, {"w": params["w"][:3]}, resize=True)
    state = moved(old, tx, {"w": params["w"][:3]}, resize=True, strict=False)
    assert not state["soap"].slots["mu"]["w"].any()
