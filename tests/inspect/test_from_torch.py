"""A run that torch began goes on in optx as it would have there."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optx
from tests.helpers import assert_close

torch = pytest.importorskip("torch")

SCHEDULERS = torch.optim.lr_scheduler
SHAPES = [(4, 3), (4,), (2, 4, 1, 3)]
RMSPROP = {"learning_rate": 0.01, "decay": 0.99, "eps_in_sqrt": False}
CASES = {
    "sgd": (optx.sgd(0.01), "SGD", {}),
    "nesterov": (optx.sgd(0.01, 0.9, True), "SGD", {"momentum": 0.9, "nesterov": True}),
    "momentum": (optx.momentum(0.01), "SGD", {"momentum": 0.9}),
    "adam": (
        optx.chain(optx.add_decayed_weights(0.1), optx.adam(0.01)),
        "Adam",
        {"weight_decay": 0.1},
    ),
    "amsgrad": (
        optx.skip_nonfinite(optx.adamw(0.01, b2=0.7, weight_decay=0.01, amsgrad=True)),
        "AdamW",
        {"betas": (0.9, 0.7), "amsgrad": True},
    ),
    "adamax": (optx.adamax(0.01), "Adamax", {}),
    "radam": (optx.radam(0.01), "RAdam", {}),
    "rmsprop": (optx.rmsprop(**RMSPROP), "RMSprop", {}),
    "centered": (
        optx.rmsprop(**RMSPROP, centered=True, momentum=0.5),
        "RMSprop",
        {"centered": True, "momentum": 0.5},
    ),
    "adagrad": (optx.adagrad(0.01, 0.0, 0.0), "Adagrad", {}),
    "adadelta": (optx.adadelta(0.01), "Adadelta", {}),
}


def convert(arrays):
    weight, bias, filters = arrays
    dense = {"kernel": jnp.asarray(weight).T, "bias": jnp.asarray(bias)}
    return {"dense": dense, "conv": jnp.asarray(filters.transpose(2, 3, 1, 0).reshape(3, 8))}


def tree(tensors):
    return convert([x.detach().float().numpy().copy() for x in tensors])


def parameters(dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in SHAPES]


def advance(optimizer, tensors, steps, idle=()):
    """Returns the gradients."""
    history = []
    for _ in range(steps):
        grads = [torch.randn_like(x) for x in tensors]
        for i, (x, grad) in enumerate(zip(tensors, grads)):
            x.grad = None if i in idle else grad
        optimizer.step()
        history.append(tree(grads))
    return history


def resumed(optimizer, tensors, tx, convert=convert, **options):
    return optx.carry_over(
        optimizer.state_dict(), tx.init(tree(tensors)), convert=convert, **options
    )


def assert_goes_on(optimizer, tensors, tx, idle=()):
    params, (state, _), step = tree(tensors), resumed(optimizer, tensors, tx), jax.jit(tx.step)
    for grads in advance(optimizer, tensors, 20, idle):
        params, state = step(grads, params, state)
    assert_close(params, tree(tensors), 1e-5, 1e-5)
    return state


@pytest.mark.quick("amsgrad", "centered", "nesterov")
@pytest.mark.parametrize("name", CASES)
def test_each_rule(name):
    (tx, kind, options), tensors = CASES[name], parameters()
    optimizer = getattr(torch.optim, kind)(tensors, lr=0.01, **options)
    advance(optimizer, tensors, 7)
    assert_goes_on(optimizer, tensors, tx)


def test_groups_of_different_ages_and_a_schedule():
    tensors = parameters()
    optimizer = torch.optim.Adam(
        [{"params": tensors[:2]}, {"params": tensors[2:], "lr": 0.1}], 0.01
    )
    advance(optimizer, tensors, 4, idle=[2])
    advance(optimizer, tensors, 3)
    with pytest.raises(ValueError, match=r"step counts.*from 3 to 7.*partition"):
        resumed(optimizer, tensors, optx.adam(0.01))
    groups = {"dense": optx.adam(0.01), "conv": optx.adam(0.1)}
    tx = optx.chain(optx.clip_by_global_norm(1e9), optx.partition(groups, {k: k for k in groups}))
    counts = {
        k: x
        for k, x in optx.metrics(assert_goes_on(optimizer, tensors, tx)).items()
        if "count" in k
    }
    assert counts == {"clip_by_global_norm/count": 27, "conv/count": 23, "dense/count": 27}


def test_a_parameter_with_no_state():
    tensors = parameters()
    optimizer = torch.optim.Adam(tensors, 0.01)
    advance(optimizer, tensors, 4, idle=[2])
    with pytest.raises(ValueError, match=r"'conv' has no state in torch.*Freeze"):
        resumed(optimizer, tensors, optx.adam(0.01))
    frozen = optx.chain(optx.freeze({"dense": False, "conv": True}), optx.adam(0.01))
    assert_goes_on(optimizer, tensors, frozen, idle=[2])
    groups = {"dense": optx.adam(0.01), "conv": optx.adam(0.01)}
    assert_goes_on(optimizer, tensors, optx.partition(groups, {k: k for k in groups}))


def test_bfloat16_tensors():
    tensors = parameters(torch.bfloat16)
    optimizer = torch.optim.AdamW(tensors)
    advance(optimizer, tensors, 3)
    state, report = resumed(optimizer, tensors, optx.adamw(1e-3))
    assert_close(state["adamw"].nu, tree([optimizer.state[x]["exp_avg_sq"] for x in tensors]), 0, 0)
    assert state["adamw"].age == 3 and not report.dropped


@pytest.mark.parametrize(
    "tx, conversion, message",
    [
        (optx.adam(0.1), None, "needs convert="),
        (optx.adam(0.1, amsgrad=True), convert, "same options"),
        (optx.adamax(0.1), convert, "same rule"),
        (optx.sgd(0.1), convert, "No rule of optx's takes"),
        (optx.adam(0.1), lambda x: {"model": convert(x)}, "returned nothing for"),
        (optx.adam(0.1), lambda x: convert([x[0].T, *x[1:]]), r"the shape \(4, 3\)"),
        (optx.adam(0.1), lambda x: convert([x[0] / 2, *x[1:]]), "changes the values"),
        (optx.adam(0.1), lambda x: convert([y.astype("float16") for y in x]), "casts"),
        (optx.adam(0.1), lambda x: tree(parameters()), "none of the arrays"),
        (
            optx.partition({0: optx.adam(0.1), 1: optax.adam(0.1)}, {"dense": 0, "conv": 1}),
            convert,
            "No rule of optx's takes",
        ),
    ],
)
def test_mistakes(tx, conversion, message):
    tensors = parameters()
    optimizer = torch.optim.Adam(tensors)
    advance(optimizer, tensors, 1)
    with pytest.raises((TypeError, ValueError), match=message):
        resumed(optimizer, tensors, tx, conversion)


def started(kind="Adam", steps=3, scheduler=lambda optimizer: None, every=1, **options):
    """An optimizer in mid-run, and its parameters. The scheduler steps once in `every` steps."""
    tensors = parameters()
    optimizer = getattr(torch.optim, kind)(tensors, **{"lr": 0.01} | options)
    scheduler = scheduler(optimizer)
    for _ in range(steps // every):
        advance(optimizer, tensors, every)
        if isinstance(scheduler, SCHEDULERS.ReduceLROnPlateau):
            scheduler.step(1.0)
        elif scheduler:
            scheduler.step()
    return optimizer, tensors


def assert_same_next_step(optimizer, tensors, tx, prepare=lambda state: state, **options):
    """Returns the report."""
    params = tree(tensors)
    new = prepare(tx.init(params))
    state, report = optx.carry_over(optimizer.state_dict(), new, convert=convert, **options)
    (grads,) = advance(optimizer, tensors, 1)
    assert_close(tx.step(grads, params, state)[0], tree(tensors), 0, 5e-7)
    return report


def plateau(optimizer):
    return SCHEDULERS.ReduceLROnPlateau(optimizer, patience=0)


@pytest.mark.quick("adam", "sgd", "injected")
@pytest.mark.parametrize(
    ("kind", "options", "make"),
    [
        ("Adam", {}, optx.adam),
        ("SGD", {}, optx.sgd),
        ("SGD", {"momentum": 0.9}, optx.momentum),
        ("Adam", {}, optx.inject_hyperparams(optx.adam)),
        ("Adam", {}, lambda x: optx.chain(optx.scale_by_adam(), optx.scale_by_learning_rate(x))),
        ("Adam", {}, lambda x: optx.chain(optx.zero_nans(), optx.adam(x))),
    ],
    ids=["adam", "sgd", "momentum", "injected", "two links", "zero_nans"],
)
def test_a_rate_that_was_cut_on_a_plateau(kind, options, make):
    run = started(kind, scheduler=plateau, **options)
    with pytest.raises(ValueError, match=r"rate 0.0001, but .* has 0.01.*set_learning_rate"):
        resumed(*run, make(0.01))
    assert not assert_same_next_step(*run, make(1e-4)).notes
    assert_same_next_step(*run, make(0.01), lambda state: optx.set_learning_rate(state, 1e-4))


def test_each_group_has_its_own_rate():
    tensors = parameters()
    groups = [{"params": tensors[:2], "name": "dense"}, {"params": tensors[2:], "lr": 0.1}]
    optimizer = torch.optim.Adam(groups, 0.01)
    advance(optimizer, tensors, 2)
    swapped = {"dense": optx.adam(0.1), "conv": optx.adam(0.01)}
    for tx in (optx.adam(0.01), optx.partition(swapped, {k: k for k in swapped})):
        with pytest.raises(ValueError, match=r"rate 0.1, but .* has 0.01"):
            resumed(optimizer, tensors, tx)


def test_a_schedule_that_the_state_cannot_show_is_named_in_a_note():
    run = started(scheduler=lambda optimizer: SCHEDULERS.CosineAnnealingLR(optimizer, 6))
    with pytest.raises(ValueError, match=r"rate 0.005, but 'adam' has 0.1"):
        resumed(*run, optx.adam(optx.cosine_decay_schedule(0.1, 6)))
    (note,) = assert_same_next_step(*run, optx.adam(optx.cosine_decay_schedule(0.01, 6))).notes
    assert "rate 0.005" in note and "at step 3" in note


def test_a_schedule_that_torchs_loop_set_by_hand():
    optimizer, tensors = started(lr=0.005)
    tx = optx.adam(optx.linear_schedule(0.01, 0.0, 6))
    with pytest.raises(ValueError, match=r"set_step\(tx.init\(params\), 3\)"):
        resumed(optimizer, tensors, tx)
    assert_same_next_step(optimizer, tensors, tx, lambda state: optx.set_step(state, 3))
    # Nobody trains at a constant rate of 0, so that is the start of a warm-up.
    assert_same_next_step(optimizer, tensors, optx.adam(optx.linear_schedule(0.0, 0.01, 8)))


def test_a_scheduler_that_counts_epochs_beside_an_optimizer_with_no_count():
    run = started("SGD", 12, lambda x: SCHEDULERS.StepLR(x, 2), every=3, momentum=0.9)
    tx = optx.sgd(optx.exponential_decay(0.01, 6, 0.1, staircase=True), 0.9)
    with pytest.raises(ValueError, match=r"set_step.*number of calls of optimizer.step"):
        resumed(*run, tx)
    assert_same_next_step(*run, tx, lambda state: optx.set_step(state, 12))


ADAM, DECAY = optx.adam(0.01), optx.add_decayed_weights(0.1)
ANOTHER_STEP = {
    "NAdam": ("NAdam", {}, optx.nadam(0.01), "momentum_decay=0.004"),
    "RAdam": ("RAdam", {}, ADAM, "Build radam"),
    "nesterov": ("Adam", {}, optx.nadam(0.01), "Build adam"),
    "no momentum": ("SGD", {}, optx.sgd(0.01, 0.9), "SGD has none"),
    "no decay": ("AdamW", {}, ADAM, "Build adamw"),
    "decoupled": ("AdamW", {"weight_decay": 0.1}, optx.chain(DECAY, ADAM), "Build adamw"),
    "coupled": ("Adam", {"weight_decay": 0.1}, optx.adamw(0.01, weight_decay=0.1), "Put add_dec"),
    "plain": ("SGD", {"weight_decay": 0.1}, optx.sgd(0.01), "Put add_decayed_weights"),
    "betas": ("Adam", {"betas": (0.9, 0.95)}, optx.inject_hyperparams(optx.adam)(0.01), "b2 is"),
    "cycle": (
        "Adam",
        {"scheduler": lambda x: SCHEDULERS.OneCycleLR(x, 0.25, 20)},
        ADAM,
        "cycles the momentum",
    ),
}


@pytest.mark.parametrize(("kind", "options", "tx", "why"), ANOTHER_STEP.values(), ids=ANOTHER_STEP)
def test_a_chain_that_would_take_another_step(kind, options, tx, why):
    with pytest.raises(ValueError, match=why):
        resumed(*started(kind, **options), tx)


@pytest.mark.full  # `test_a_rate_that_was_cut_on_a_plateau` has right calls too
@pytest.mark.parametrize(
    ("kind", "options", "tx"),
    [
        ("Adam", {"weight_decay": 0.1}, optx.chain(optax.add_decayed_weights(0.1), ADAM)),
        ("Adam", {"maximize": True, "fused": True}, optx.adam(0.01, maximize=True)),
        ("Adam", {}, optx.chain(optx.adam(1.0), optx.scale(0.01))),
        ("SGD", {"weight_decay": 0.1, "dampening": 0.5}, optx.chain(DECAY, optx.sgd(0.01))),
        ("Adadelta", {"weight_decay": 0.1}, optx.adadelta(0.01, weight_decay=0.1)),
        (
            "AdamW",
            {"weight_decay": 0.1},
            optx.chain(optx.scale_by_adam(), DECAY, optx.scale_by_learning_rate(0.01)),
        ),
    ],
)
def test_other_ways_to_write_the_same_step(kind, options, tx):
    assert_same_next_step(*started(kind, **options), tx)


@pytest.mark.parametrize(
    ("kind", "options", "tx"),
    [
        (
            "SGD",
            {"dampening": 0.9, "momentum": 0.9},
            optx.chain(optx.scale(0.1), optx.sgd(0.01, 0.9)),
        ),
        ("Adagrad", {"lr_decay": 0.5}, optx.adagrad(lambda t: 0.01 / (1 + t * 0.5), 0.0, 0.0)),
    ],
)
def test_an_option_that_optx_lacks_is_refused_with_advice_that_holds(kind, options, tx):
    run = started(kind, **options)
    with pytest.raises(ValueError, match=rf"option {next(iter(options))}=.*The same"):
        resumed(*run, tx)
    assert_same_next_step(*run, tx, strict=False)


def test_a_count_in_the_group():
    optimizer, tensors = started()
    params, saved = tree(tensors), copy.deepcopy(optimizer.state_dict())
    for entry in saved["state"].values():
        del entry["step"]
    with pytest.raises(ValueError, match="no step count"):
        optx.carry_over(saved, ADAM.init(params), convert=convert)
    saved["param_groups"][0] |= {"step": 3, "bias_correction": True}
    state, _ = optx.carry_over(saved, ADAM.init(params), convert=convert)
    (grads,) = advance(optimizer, tensors, 1)
    assert_close(ADAM.step(grads, params, state)[0], tree(tensors), 0, 5e-7)
    for option in ("bias_correction", "an_option_of_tomorrow"):
        group = saved["param_groups"][0] | {option: False}
        with pytest.raises(ValueError, match=f"option {option}=False"):
            optx.carry_over(saved | {"param_groups": [group]}, ADAM.init(params), convert=convert)


def test_a_parameter_that_convert_leaves_out_and_leaves_that_it_adds():
    def partial(arrays):
        extras = {"key": jax.random.key(0), "buffer": jnp.array([13.0, jnp.nan])}
        return {"dense": convert(arrays)["dense"]} | extras

    optimizer, tensors = started()
    new = ADAM.init({"dense": tree(tensors)["dense"], "key": jax.random.key(0)})
    _, report = optx.carry_over(optimizer.state_dict(), new, convert=partial)
    assert report.dropped == ["state/2/exp_avg", "state/2/exp_avg_sq"]
    assert "leaves out" in report.notes[0]


def test_complex_moments():
    weight = torch.ones(2, dtype=torch.complex64, requires_grad=True)
    optimizer, weight.grad = torch.optim.Adam([weight], 0.01), torch.tensor([1 + 2j, 3j])
    optimizer.step()
    saved, new = optimizer.state_dict(), ADAM.init([jnp.ones(2, jnp.complex64)])
    with pytest.raises(ValueError, match="real and imaginary parts"):
        optx.carry_over(saved, new, convert=list)
    assert not optx.carry_over(saved, new, convert=list, strict=False)[0]["adam"].mu[0].any()


def test_a_forgotten_prefix_is_one_problem():
    new = ADAM.init({"params": tree(parameters())})
    saved = started()[0].state_dict()
    notes = optx.carry_over(saved, new, convert=convert, strict=False)[1].notes
    (note,) = (note for note in notes if "nearest" in note)
    assert "2 other leaves" in note


def test_a_conversion_that_writes_into_the_model():
    tensors, kept, model = parameters(), {}, nnx.Linear(3, 4, rngs=nnx.Rngs(0))
    optimizer, kernel = torch.optim.Adam(tensors), np.array(model.kernel[...])
    advance(optimizer, tensors, 1)

    def load(arrays):
        model.kernel[...] = jnp.asarray(arrays[0].T)

    with pytest.raises(Exception, match="mutate"):
        resumed(optimizer, tensors, optx.adam(0.1), load)
    np.testing.assert_array_equal(model.kernel[...], kernel)
    with pytest.raises(ValueError, match="a new tree"):
        resumed(optimizer, tensors, optx.adam(0.1), lambda x: kept.update(convert(x)) or kept)


def test_a_stack_of_layers_from_two_groups():
    tensors = [torch.ones(2, requires_grad=True) for _ in range(2)]
    optimizer = torch.optim.SGD([{"params": [x], "lr": r} for x, r in zip(tensors, (1, 3))], 1, 0.5)
    sum(tensors).sum().backward()
    optimizer.step()
    new = optx.momentum(1.0).init(jnp.ones((2, 2)))
    state, _ = optx.carry_over(optimizer.state_dict(), new, convert=np.stack, strict=False)
    assert state["momentum"].velocity.tolist() == [[-1, -1], [-3, -3]]


def test_a_schedule_of_optaxs_goes_on():
    tensors, rate = parameters(), optax.scale_by_schedule(lambda t: -0.01 * (t >= 3))
    optimizer = torch.optim.Adam(tensors, 0.01)
    advance(optimizer, tensors, 3)
    assert_goes_on(optimizer, tensors, optx.chain(optx.scale_by_adam(), rate))
