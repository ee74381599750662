"""The searches beside other links and JAX's transformations, and `minimize` with other rules."""

import functools
import pathlib
import pickle

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx
from optx._smooth.constraints import within_bounds
from tests.helpers import assert_close
from tests.smooth.shared import METHODS, every_method, watched
from tests.versions import IS_OLD, enable_x64, make_mesh, shard_map

START = {"w": np.linspace(0, 1, 24).reshape(8, 3), "b": np.float32(2), "n": 7}
MINIMUM = {"w": np.ones((8, 3)), "b": 1, "n": 7}
LBFGS = optx.lbfgs()


def loss(p):
    return (
        jnp.sum(np.arange(1.0, 4) * (p["w"] - p["b"]) ** 2) + (p["b"] - 1) ** 4 + (p["b"] - 1) ** 2
    )


def bowl(x):
    return jnp.sum((x - 1) ** 2)


@pytest.mark.quick("bounded-Explicit", "ssbroyden-Auto", "lbfgs-Explicit")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
@every_method
def test_sharded_parameters(tx, axis_type):
    mesh = make_mesh((4,), ("x",), (axis_type,))
    places = {"w": jax.NamedSharding(mesh, P("x")), "b": jax.NamedSharding(mesh, P())}
    params = jax.device_put({k: START[k] for k in places}, places)
    result = optx.minimize(loss, params, tx, tolerance=1e-5)
    assert_close(result.params | {"n": 7}, MINIMUM, 0, 1e-4)
    assert result.params["w"].sharding.is_equivalent_to(places["w"], 2)
    for state in (result.state, tx.init(params)):
        expected = jax.tree.leaves(optx.state_shardings(tx, params, places))
        assert all(
            x.sharding.is_equivalent_to(y, x.ndim) for x, y in zip(jax.tree.leaves(state), expected)
        )


@pytest.mark.quick("bounded")
@every_method
def test_a_problem_on_each_device(tx):
    def solve(target):
        return optx.minimize(lambda x: bowl(x - target + 1), 0 * target, tx).params

    mesh = make_mesh((4,), ("x",), (AxisType.Auto,))
    # JAX 0.5.3 cannot check a `while_loop`.
    solve = shard_map(solve, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=not IS_OLD)
    assert_close(jax.jit(solve)(jnp.arange(8.0)), np.arange(8), 0, 1e-6)


HALF = np.arange(8)[:, None] < 4
FREEZERS = {
    "before": lambda tx: optx.chain(optx.freeze({"w": HALF, "b": True, "n": True}), tx),
    "after": lambda tx: optx.chain(tx, optx.freeze({"w": HALF, "b": True, "n": True}), optx.ema()),
    "group": lambda tx: optx.skip_nonfinite(
        optx.partition(
            {
                0: optx.chain(optx.freeze({"w": HALF, "b": True, "n": True}), tx),
                1: optx.set_to_zero(),
            },
            {"w": 0, "b": 1, "n": 1},
        )
    ),
}


@pytest.mark.quick("before-ssbroyden", "group-bounded")
@pytest.mark.parametrize("name", ["bounded", "ssbroyden"])
@pytest.mark.parametrize("way", FREEZERS)
def test_frozen_parts_stay_even_out_of_bounds(way, name):
    tx, best = (optx.lbfgs(bounds=(0.5, 1.5)), 1.5) if name == "bounded" else (METHODS[name], 2)
    result = optx.minimize(loss, START, FREEZERS[way](tx))
    assert result.converged
    assert_close(result.params, START | {"w": np.where(HALF, START["w"], best)}, 0, 1e-6)


def test_optaxs_loop_stays_within_bounds():
    tx = optx.lbfgs(bounds=(0.1, 0.7))

    def scaled(x, factor):
        return factor * bowl(3 * x * (-1) ** np.arange(50) + np.arange(50) % 2 * 5)

    def step(carry, _):
        x, state = carry
        value, grad = optax.value_and_grad_from_state(scaled)(x, factor=2.0, state=state)
        updates, state = tx.update(
            grad, state, x, value=value, grad=grad, value_fn=scaled, factor=2.0
        )
        return (optax.apply_updates(x, updates), state), x

    x = jnp.linspace(0.1, 0.7, 50)
    _, points = jax.lax.scan(step, (x, tx.init(x)), length=10)
    assert np.all((points >= 0.1) & (points <= 0.7))
    assert_close(points[-1], np.tile([1 / 3, 0.7], 25), 0, 1e-8)


@pytest.mark.parametrize("name", ["bounded", "ssbroyden"])
def test_a_saved_run_goes_on(name):
    tx = pickle.loads(pickle.dumps(METHODS[name]))
    assert tx == METHODS[name]
    template = pickle.loads(pickle.dumps((START, tx.init(START))))
    saved = (pathlib.Path(__file__).parent / f"{name}.msgpack").read_bytes()  # after 3 steps
    step, runs = jax.jit(optx.make_step(loss, tx)), []
    for params, state, steps in (
        (*template, 5),
        (*flax.serialization.from_bytes(template, saved), 2),
    ):
        state, _ = optx.carry_over(state, template[1])
        for _ in range(steps):
            params, state, _ = step(params, state)
        runs.append(params)
    assert_close(*runs, 1e-5, 1e-5)


def test_a_module_with_settings():
    model = (
        eqx.nn.Linear(1, 1, key=jax.random.key(0)),
        eqx.nn.Dropout(0.5, inference=True),
        jnp.tanh,
    )

    def misfit(model, kind, x):
        assert kind == "line"
        return jnp.sum((model[1](jax.vmap(model[0])(x)) - 2 * x) ** 2)

    result = optx.minimize(misfit, model, LBFGS, "line", jnp.arange(3.0)[:, None])
    assert_close(result.params[0].weight, np.full((1, 1), 2), 0, 1e-6)
    assert result.params[1:] == model[1:]


@pytest.mark.parametrize(
    "tx, minimum",
    [
        (optx.accumulate(optx.sgd(optx.linear_schedule(0, 0.3, 3)), 2), 1),
        (optx.chain(optx.sgd(0.3), optx.project(lambda x: jnp.minimum(x, 0.5))), 0.5),
        (optax.sgd(0.3), 1),
    ],
)
def test_first_order_rules(tx, minimum):
    watching, points = watched(bowl)
    result = optx.minimize(watching, jnp.array([-1.0, 3]), tx)
    assert result.converged and len(points) == len(set(points)) == result.evaluations
    assert_close(result.params, np.full(2, minimum), 0, 1e-6)


@pytest.mark.parametrize(
    "function, tx",
    [
        (bowl, optx.sgd(0.0)),
        (bowl, optx.sgd(1e200)),
        (lambda x: bowl(x) * jnp.nan, LBFGS),
        (jnp.sum, LBFGS),
    ],
)
def test_stopping_is_not_converging(function, tx):
    assert not optx.minimize(function, jnp.full(2, 1e20), tx, max_steps=5).converged


@pytest.mark.parametrize(
    "make, message",
    [
        (
            lambda: optx.chain(optx.clip_by_global_norm(1.0), LBFGS),
            "clip_by_global_norm.*Take it out",
        ),
        (lambda: optx.chain(LBFGS, optx.project(abs)), r"lbfgs\(bounds="),
        (lambda: optx.chain(optx.add_decayed_weights(0.1), LBFGS), "penalty"),
        (lambda: optx.chain(optx.adam(0.1), LBFGS), "one after the other"),
        (lambda: optx.chain(LBFGS, LBFGS), "one after the other"),
        (lambda: optx.chain(optax.clip(1.0), LBFGS), "spoil"),
        (lambda: optx.accumulate(optx.ssbroyden(), 2), "all the data"),
        (lambda: optx.chain(optx.masked(optx.set_to_zero(), True), LBFGS), "Use freeze"),
        (lambda: optx.lookahead(LBFGS), "spoil"),
        (lambda: optx.skip_spikes(LBFGS), "no step raises"),
        (lambda: optx.lbfgs(bounds=(1, 0)), "cross"),
        (lambda: optx.lbfgs(bounds=(np.array([0, 2]), 1)), "cross"),
        (lambda: optx.lbfgs(bounds=(np.nan, 1)), "cross"),
        (lambda: optx.lbfgs(bounds=(0, None)), "infinity"),
        (lambda: optx.lbfgs(bounds=(np.zeros(3), 1)), "shape"),
        (lambda: optx.lbfgs(bounds=[(0, 1), (2, 3)]), "SciPy"),
        (lambda: optx.ssbroyden(max_size=1), "would take.*GB"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optx.minimize(bowl, jnp.zeros(2), make())


def test_what_a_search_cannot_take():
    x = jnp.zeros(2)
    for dtype, message in ((jnp.bfloat16, "Cast it"), (complex, "two leaves")):
        with pytest.raises(TypeError, match=message):
            LBFGS.init(x.astype(dtype))
    with pytest.raises(TypeError, match="value_fn="):
        LBFGS.step(x, x, LBFGS.init(x))
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda x: optx.minimize(bowl, x, LBFGS).value)(x)
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda x: optx.make_step(bowl, LBFGS)(x, LBFGS.init(x))[0].sum())(x)


@every_method
def test_it_lowers_for_accelerators(tx):
    with enable_x64(False):
        x, step = jnp.zeros(30), jax.jit(optx.make_step(bowl, tx))
        assert jax.export.export(step, platforms=["cuda", "tpu"])(x, tx.init(x)).nr_devices == 1


def test_a_bound_counts_only_when_it_is_met():
    tiny = optx.minimize(lambda x: bowl(x / 5e-7), 1e-7, optx.lbfgs(bounds=(0, 1e-6)))
    assert_close(tiny.params, 5e-7, 1e-6, 0)
    gentle = optx.minimize(lambda x: 1e-5 * x, np.float32(310), optx.lbfgs(bounds=(300, 400)))
    assert gentle.params == 300 and gentle.converged


def test_one_search_reaches_many_bounds():
    start, tx = jnp.linspace(1, 99, 2000), optx.lbfgs(bounds=(0, 100))
    result = optx.minimize(lambda x: -x @ x, start, tx, max_steps=100)
    assert result.converged and np.all(result.params == 100)


def test_a_wide_loss_of_narrower_parameters_offloaded():
    start, tx = jnp.zeros(2, "float32"), optx.offload(LBFGS)
    assert optx.minimize(lambda x: 1e9 + bowl(x.astype(float)), start, tx).params.tolist() == [1, 1]


def test_pmap_takes_separate_problems_only():
    def solve(target, mean):
        return optx.minimize(lambda x: mean((x - target) ** 2), 0.0, LBFGS).params

    targets = jnp.array([1.0, 3.0])
    assert_close(jax.pmap(lambda x: solve(x, jnp.mean))(targets), targets, 0, 1e-9)
    with pytest.raises(ValueError, match="communicates"):
        jax.pmap(lambda x: solve(x, lambda y: jax.lax.pmean(y, "i")), "i")(targets)


def test_aux_is_that_of_the_minimum():
    def with_aux(x):
        return bowl(x), {"twice": 2 * x}

    result = optx.minimize(with_aux, jnp.zeros(2), optx.sgd(0.5), has_aux=True)
    assert_close(result.value, (0, {"twice": np.full(2, 2)}))
    assert repr(result).startswith("Converged")
    with pytest.raises(TypeError, match="pass has_aux=True"):
        optx.minimize(with_aux, jnp.zeros(2), LBFGS)
    with pytest.raises(TypeError, match=r"must return \(loss, aux\)"):
        optx.minimize(bowl, jnp.zeros(2), LBFGS, has_aux=True)


@pytest.mark.parametrize("integer", [1, np.arange(2)])
def test_an_integer_is_refused_only_if_it_should_be_fitted(integer):
    def solve(loss, tx=LBFGS):
        return jax.eval_shape(lambda: optx.minimize(loss, {"a": integer, "b": 0.0}, tx))

    with pytest.raises(TypeError, match=r"a.* is an integer.*write 1\.0"):
        solve(lambda p: bowl(p["a"] + p["b"]))
    solve(lambda p: bowl(p["a"] + p["b"]), optx.chain(optx.freeze({"a": True, "b": False}), LBFGS))
    solve(lambda p: bowl(jnp.arange(3.0)[p["a"]] + p["b"]))


@pytest.mark.parametrize(
    "params, bounds, nearest",
    [
        (np.array([-1.0, 9]), ([0, 0], [3, 1.5]), np.array([0, 1.5])),
        (np.array([-1.0, 9, 9]), ((0, 0, 0), (3, 1, 2)), np.array([0, 1, 2])),
        ({"w": np.array([-1.0, 9])}, (0, {"w": [3, jnp.array(1.5)]}), {"w": np.array([0, 1.5])}),
        ([-1.0, 9.0], ([0, 1], [2, 5]), [0, 5]),
        ((-1.0, 9.0), ((0, 1), (2, 5)), (0, 5)),
    ],
)
def test_bounds_as_curve_fit_reads_them(params, bounds, nearest):
    tx = optx.lbfgs(bounds=bounds)
    assert_close(within_bounds(tx, params, tx.init(params)), nearest)


@pytest.mark.parametrize("params", [[0.0, 0.0], np.zeros(2)])
@pytest.mark.parametrize(
    "bounds", [((0, 1), (2, 5)), [[0, 1], [2, 5]], ((0, None), (2, 5)), ((0, 1),) * 3]
)
def test_scipys_pairs_are_refused(params, bounds):
    with pytest.raises(TypeError, match="SciPy"):
        optx.lbfgs(bounds=bounds).init(params)


@pytest.mark.quick("0.0")
@pytest.mark.parametrize("first", [0.0, 0.5])
def test_an_infinite_slope_at_a_bound_stops_no_other_element(first):
    tx, start = optx.lbfgs(bounds=(0, 9)), jnp.array([first, 3, 4])
    result = optx.minimize(lambda x: jnp.sqrt(x[0]) + bowl(x[1:] ** 2), start, tx)
    assert result.converged
    assert_close(result.params, np.array([0, 1, 1]), 0, 1e-9)


def test_products_are_in_full_precision_unless_the_user_chooses():
    def precisions():
        solve = jax.jit(lambda a: optx.minimize(lambda x: bowl(a @ x), jnp.zeros(2), LBFGS).params)
        lines = solve.lower(jnp.eye(2)).as_text().splitlines()
        return {"HIGHEST" in line for line in lines if "dot_general" in line}

    assert precisions() == {True}
    with jax.default_matmul_precision("bfloat16"):
        assert precisions() == {False}


def coupled(x):
    return jnp.sum(10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def optaxs_step(tx, x, state):
    value, grad = optax.value_and_grad_from_state(coupled)(x, state=state)
    updates, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=coupled)
    return optax.apply_updates(x, updates), state


@pytest.mark.quick("lbfgs")
@every_method
def test_a_mask_may_change_in_mid_run(tx):
    @jax.jit
    def step(x, state, mask):
        return optaxs_step(optx.chain(optx.freeze(mask), tx), x, state)

    x = jnp.full(4, -0.5, float)
    state = optx.chain(optx.freeze(False), tx).init(x)
    for mask in np.repeat([[0, 0, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0], [0] * 4], [5, 30, 5, 80], 0):
        old, (x, state) = x, step(x, state, mask == 1)
        assert coupled(x) <= coupled(old) + 1e-14 and np.all((x == old) | (mask == 0))
        assert_close(optx.metrics(state)[f"{type(tx).__name__}/value"], coupled(x), 1e-9, 1e-14)
    assert_close(x, np.ones(4), 0, 1e-6)


def test_a_record_forgets_what_an_edit_makes_stale():
    step, start = jax.jit(functools.partial(optaxs_step, LBFGS)), jnp.zeros(4)
    _, state = step(*step(start, fresh := LBFGS.init(start)))
    edited = {"lbfgs": jax.jit(lambda record: record.after_edit())(state["lbfgs"])}
    assert jax.tree.map(jax.typeof, edited) == jax.tree.map(jax.typeof, state)
    assert_close(step(start - 1, edited)[0], step(start - 1, fresh)[0], 0, 0)


@pytest.mark.full  # `test_bounds_as_curve_fit_reads_them` covers the clip
def test_injected_bounds_hold_from_the_next_step():
    tx = optx.inject_hyperparams(lambda top: optx.lbfgs(bounds=(-9, top)))(0.25)
    step, x = jax.jit(optx.make_step(bowl, tx)), jnp.zeros(2)
    x, state, _ = step(x, tx.init(x))
    state.hyperparams["top"] = jnp.array(0.75, float)
    x, state, _ = step(x, state)
    assert x.tolist() == [0.75, 0.75] and step(x, state)[2] == bowl(x)


@pytest.mark.full  # `test_a_problem_on_each_device` is its quick form
@pytest.mark.parametrize("tx", [LBFGS, optx.sgd(0.25)], ids=["lbfgs", "sgd"])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_loss_may_close_over_each_devices_data(tx, is_shared):
    def solve(target):
        mean = functools.partial(jax.lax.pmean, axis_name="x") if is_shared else lambda x: x
        result = optx.minimize(lambda x: mean(bowl(x - target + 1)), jnp.zeros(1), tx)
        return jnp.where(result.converged, result.params, target * jnp.nan)

    mesh = make_mesh((4,), ("x",), (AxisType.Auto,))
    # JAX 0.5.3 cannot check a `while_loop`.
    solve = shard_map(solve, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=not IS_OLD)
    expected = np.full(4, 1.5) if is_shared else np.arange(4)
    assert_close(jax.jit(solve)(jnp.arange(4.0)), expected, 0, 1e-6)


@pytest.mark.full  # `test_random_bounded_least_squares` has traced bounds too
def test_numbers_may_be_arrays_or_tracers():
    def solve(rate, low, high, steps, tolerance):
        tx = optx.lbfgs(rate, bounds=(low, high))
        return optx.minimize(coupled, jnp.zeros(4), tx, max_steps=steps, tolerance=tolerance).params

    numbers = 0.5, -0.1, 0.8, 7, 1e-9
    for other in (jax.jit(solve)(*numbers), solve(*map(jnp.array, numbers))):
        assert_close(other, solve(*numbers), 1e-12, 0)
