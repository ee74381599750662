"""A run that torch began goes on in optx as it would have there."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optx
from tests.helpers import assert_close

torch = pytest.importorskip("torch")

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


def test_a_scheduler_whose_place_is_unknown():
    tensors = parameters()
    optimizer = torch.optim.SGD(tensors, 0.1, 0.9)
    torch.optim.lr_scheduler.StepLR(optimizer, 5)
    advance(optimizer, tensors, 1)
    with pytest.raises(ValueError, match="set_step"):
        resumed(optimizer, tensors, optx.sgd(0.1, 0.9))
    assert np.any(
        resumed(optimizer, tensors, optx.sgd(0.1, 0.9), strict=False)[0]["sgd"].trace["conv"]
    )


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
    state, _ = optx.carry_over(optimizer.state_dict(), new, convert=np.stack)
    assert state["momentum"].velocity.tolist() == [[-1, -1], [-3, -3]]


def test_a_schedule_of_optaxs_goes_on():
    tensors, rate = parameters(), optax.scale_by_schedule(lambda t: -0.01 * (t >= 3))
    optimizer = torch.optim.Adam(tensors, 0.01)
    advance(optimizer, tensors, 3)
    assert_goes_on(optimizer, tensors, optx.chain(optx.scale_by_adam(), rate))
