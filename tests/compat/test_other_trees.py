"""Trees and classes that other libraries make: emptied, boxed, sparse or subclassed."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.experimental import sparse

import optx
from tests.helpers import assert_close
from tests.versions import needs_new_jax

ONE = jnp.ones(2)
PARAMS = {"body": {"w": ONE, "b": ONE}, "head": {"w": ONE, "b": ONE}}


@pytest.mark.parametrize(
    "mask",
    [
        {"body": False, "head": {"w": True, "b": False}},
        {"body": {"w": True, "b": True}, "head": {"w": True, "b": False}},
        optx.by_path({"body/w": False, "*/b": False}, default=True),
        optx.by_path({"body/*": False, "head/b": False}, default=True),
    ],
)
@pytest.mark.parametrize("labels", [{"body": 0, "head": 1}, {"body": {"w": 0, "b": 0}, "head": 1}])
def test_a_mask_may_name_what_optax_has_emptied(mask, labels):
    tx = optax.partition({0: optax.identity(), 1: optx.add_decayed_weights(0.5, mask)}, labels)
    updates, _ = tx.update(PARAMS, tx.init(PARAMS), PARAMS)
    assert_close(updates, PARAMS | {"head": {"w": 1.5 * ONE, "b": ONE}})


def test_a_stray_entry_is_still_refused_there():
    link = optx.add_decayed_weights(0.5, {"bodi": False, "head": True})
    tx = optax.masked(link, {"body": False, "head": True})
    with pytest.raises(ValueError, match="'bodi', which is not in"):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS)


@pytest.mark.parametrize("rules", [{"body/*": 1, "body/w": 2}, {"*/w": 1, "*/b": 1, "head/*": 2}])
def test_a_glob_that_never_wins_is_refused(rules):
    with pytest.raises(ValueError, match=r"never wins.*Put it before"):
        optx.by_path(rules, default=0)(PARAMS)


@pytest.mark.parametrize(
    "rules",
    [{"body/w": 2, "body/*": 1}, {"body/*": 1, "body/w": 1}, {"body/*": 1, "head/*": 2, "*": 3}],
)
def test_a_harmless_overlap_is_not(rules):
    assert optx.by_path(rules, default=0)(PARAMS)["body"]["w"] == next(iter(rules.values()))


@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_a_sparse_gradient_is_named(kind):
    tx, params = optx.adam(0.1), {"t": jnp.eye(2)}
    grads = {"t": jax.eval_shape(lambda x: kind.fromdense(x, nse=2), params["t"])}
    with pytest.raises(ValueError, match=rf"sparse {kind.__name__} at 't'.*todense"):
        tx.step(grads, params, tx.init(params))
    with pytest.raises(ValueError, match=r"gradients hold a sparse.*todense"):
        jax.eval_shape(tx.update, grads, tx.init(params))


@needs_new_jax  # for hijax
def test_hijax_variables_train():
    def train(library, hijax):
        with nnx.var_defaults(hijax=hijax):
            model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
            optimizer = nnx.Optimizer(model, library.adam(0.1), wrt=nnx.Param)
            for _ in range(2):
                grads = {"kernel": nnx.Param(model.kernel[...]), "bias": nnx.Param(jnp.ones(1))}
                optimizer.update(model, nnx.State(grads))
        return [model.kernel[...], model.bias[...]], optimizer.opt_state

    ours, state = train(optx, True)
    assert_close(ours, train(optax, False)[0], rtol=1e-4)
    assert optx.metrics(state)["adam/count"] == 2


@pytest.mark.skipif(not hasattr(nnx, "bridge"), reason="this Flax has no bridge")
def test_int8_scales_in_a_bridged_box_keep_only_the_axes_that_divide():
    box = nnx.bridge.NNXMeta(nnx.Param, jnp.ones((64, 512)), {"out_sharding": ("x", "y")})
    slots = jax.eval_shape(optx.adam(0.1, state_dtype="int8").init, {"w": box})["adam"].slots
    boxes = [slot["w"] for slot in slots.values()]
    assert any(x.value.shape != (64, 512) for x in boxes)
    for x in boxes:
        for axis, size, full in zip(x.metadata["out_sharding"], x.value.shape, (64, 512)):
            assert axis is None or size == full
    assert box.metadata == {"out_sharding": ("x", "y")}


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_subclass_may_pass_its_functions_to_new(by_keyword):
    def train(library):
        class Momentum(library.GradientTransformation):
            def __new__(cls, rate):
                init, update = optax.sgd(rate, 0.9)
                if by_keyword:
                    return super().__new__(cls, init=init, update=update)
                return super().__new__(cls, init, update)

        tx = Momentum(0.5)
        assert isinstance(tx, Momentum)
        return tx, tx.update(ONE, tx.update(ONE, tx.init(ONE))[1])

    tx, ours = train(optx)
    assert_close(ours, train(optax)[1])
    assert_close(tx.step(ONE, ONE, tx.init(ONE))[0], ONE / 2)


def test_or_to_init():
    class Plain(optx.GradientTransformation):
        def __init__(self, rate):
            super().__init__(*optax.sgd(rate))

    tx = optx.chain(Plain(0.5))
    assert_close(tx.step(ONE, ONE, tx.init(ONE))[0], ONE / 2)


def test_a_subclass_with_no_functions_says_so():
    class Hollow(optx.GradientTransformation):
        def __new__(cls):
            return super().__new__(cls)

    with pytest.raises(TypeError, match="Hollow has no init"):
        Hollow().init(ONE)
