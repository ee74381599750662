"""`fused(tx)` gives the numbers of `tx`, and really runs a native loop, unless JAX is old."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optx
from optx._compile.native import build, runner
from tests.helpers import (
    DEFAULT_FUSIONS,
    assert_close,
    assert_same_bits,
    gradients,
    random_tree,
    recipe,
    train,
)
from tests.versions import IS_OLD, enable_x64, make_mesh, needs_new_jax
from tests.wrappers import nestings

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="native only on a CPU")

SHAPES = {"w": (5, 7), "b": (37,), "scalar": (), "empty": (0,)}
GUARDED = optx.skip_nonfinite(recipe())


def calls(text):
    return len(re.findall(r"custom_call @optx_fused", text))


def both(tx, params, grads):
    """The results through `fused(tx)` and through `tx`, and how many native calls there were."""
    ours, theirs = (
        jax.jit(lambda p, tx=tx: train(tx, p, grads)).lower(params) for tx in (optx.fused(tx), tx)
    )
    return ours.compile()(params), theirs.compile()(params), calls(ours.as_text())


def assert_agree(ours, theirs, rtol=1e-4, atol=1e-5):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(*map(jax.tree.leaves, (ours, theirs))):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(np.asarray(a, np.float64), np.asarray(b, np.float64), rtol, atol)


@pytest.mark.quick("adamw", "guard-accumulate-master", "muon", "skip_nonfinite")
@pytest.mark.catalog(where=lambda tx: not isinstance(tx, optx.fused))
def test_the_catalogue(entry, tx, tags):
    grads = gradients(6, shapes=SHAPES)
    if tags.guard:
        grads[1]["w"], grads[3]["w"] = (grads[0]["w"].at[4, 6].set(x) for x in (np.nan, np.inf))
    with warnings.catch_warnings(action="error"):
        ours, theirs, native = both(tx, random_tree(shapes=SHAPES), grads)
    is_rounded = tags.narrow_state or entry == "soap"
    assert_agree(*((x[0] for x in (ours, theirs)) if is_rounded else (ours, theirs)), 2e-3, 1e-4)
    # These do nothing, or work across each leaf, or keep their state where a loop cannot reach.
    others = "adaptive_grad_clip clip_by_block_rms identity int8-state offload zero_nans"
    assert IS_OLD or native or entry in (*others.split(), "freeze", "set_to_zero", "lamb")


@pytest.mark.quick("[0-3]")
@pytest.mark.parametrize("seed", range(24))
def test_a_random_nesting(seed):
    rng = np.random.default_rng(1000 + seed)
    tx = optx.skip_nonfinite(nestings.draw(rng, 1 + seed % 3).tx)
    shapes = dict(zip(nestings.LEAVES, [(67,), (3, 5), [(), (0,), (1,)][seed % 3]]))
    grads = gradients(8, shapes=shapes)
    grads[2]["a"], grads[2]["b"] = (jnp.full(shapes[k], -np.inf) for k in "ab")
    ours, theirs, native = both(tx, random_tree(shapes=shapes), grads)
    assert_agree(ours, theirs)
    assert IS_OLD or native


@pytest.mark.parametrize("wrap", [optx.stochastic_rounding, optx.kahan, optx.master_weights])
def test_bfloat16_is_rounded_with_the_same_noise(wrap):
    """Powers of two make the arithmetic exact, so that only the rounding is left."""
    tx = wrap(optx.sgd(2.0**-9, 0.5, state_dtype="bfloat16"))
    shapes = {"w": (3, 5, 9), "b": (70_001,)}
    params, grads = random_tree(0, jnp.bfloat16, shapes), gradients(3, jnp.bfloat16, shapes)
    ours, theirs, native = both(tx, params, grads)
    assert_same_bits(ours, theirs)
    assert IS_OLD or native == 2


def test_float64(x64):
    params, grads = random_tree(0, np.float64, SHAPES), gradients(4, np.float64, SHAPES)
    ours, theirs, native = both(GUARDED, params, grads)
    assert_agree(ours, theirs, 1e-12, 1e-14)
    assert IS_OLD or native


@pytest.mark.parametrize("around", [lambda f: f, jax.vmap], ids=["native", "vmap"])
@needs_new_jax  # JAX 0.5.3 cannot lower a float64 literal once `enable_x64` has ended
def test_float64_that_is_enabled_only_while_the_step_is_traced(around):
    tx = optx.fused(optx.chain(optx.clip_by_global_norm(1.0), optx.sgd(2.0**-30)))

    @jax.jit
    def change(p):  # too small for float32 to hold in a parameter
        with enable_x64():
            p = p.astype(np.float64)
            return (tx.step(p, p, tx.init(p))[0] - p).astype(np.float32)

    params = np.float32([[3, 4]])
    np.testing.assert_allclose(jax.jit(around(change))(params), -(2.0**-30) * params / 5, 1e-5)
    assert IS_OLD or calls(change.lower(params).as_text()) == 2


OPERATIONS = {
    "max": jnp.maximum,
    "min": jnp.minimum,
    "limits": lambda a, b: jnp.clip(a, -1.0, 1.5) * jnp.maximum(b, 0.0),
    "clamp": lambda a, b: lax.clamp(b, a, 2.0),
    "signs": lambda a, b: jnp.sign(a) * jnp.where(jnp.signbit(b), abs(a), -abs(b)),
    "tests": lambda a, b: jnp.where(jnp.isfinite(a) & ~(a >= b) ^ (a != b), a, b),
    "powers": lambda a, b: a**2 / b**-3 + abs(a) ** b + lax.rsqrt(b) + jnp.square(a),
    "library": lambda a, b: (
        jnp.tanh(a) + jnp.log1p(b) * jnp.expm1(a) + jax.nn.sigmoid(jnp.floor(b))
    ),
    "narrow": lambda a, b: lax.reduce_precision(a, 8, 3) + lax.reduce_precision(b, 8, 7),
    "rounding": lambda a, b: jnp.where(b > 0, jnp.round(a / 2), lax.round(a / 2)),
    # JAX 0.12.2 traces these three to primitives that 0.10.2 lacks.
    "log2": lambda a, b: jnp.log2(a),
    "sinc": lambda a, b: 1 + jnp.sinc(jnp.clip(a, -3, 3)),
    "slope of tanh": lambda a, b: 1 + jax.jvp(jnp.tanh, [a], [jnp.ones_like(a)])[1],
}
if hasattr(lax, "fma"):  # JAX 0.10.2 has neither
    OPERATIONS["multiply-add"] = lambda a, b: lax.fma(a, b, a) + lax.fmuladd(b, b, a)


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_treats_special_values_as_xla_does(name):
    class rule(optx.Rule):
        @staticmethod
        def slots(p, h):
            return {"result": 0.0, "other": 0.0}

        @staticmethod
        def apply(g, p, slots, h):
            slots.result = OPERATIONS[name](g, slots.other)
            return g

    values = np.float32([0.0, -0.0, 1.0, -1.7, 2.53125, 3e38, np.inf, -np.inf, np.nan])
    a, b = (jnp.ravel(x) for x in np.meshgrid(values, values))
    state = rule().init(a)
    state["rule"].slots["other"] = b
    steps = [jax.jit(tx.step).lower(a, a, state) for tx in (optx.fused(rule()), rule())]
    ours, theirs = (x.compile()(a, a, state)[1]["rule"].slots["result"] for x in steps)
    assert IS_OLD or calls(steps[0].as_text()) == 1
    np.testing.assert_allclose(ours, theirs, 1e-5)
    assert (np.signbit(ours) == np.signbit(theirs))[~np.isnan(theirs)].all()


FUNCTIONS = """
    abs add ceil copysign deg2rad divide equal exp exp2 expm1 fabs float_power floor fmax fmin
    greater heaviside hypot isclose isfinite isinf isnan log log10 log1p log2 logaddexp logaddexp2
    logical_and logical_not maximum minimum multiply nan_to_num negative power reciprocal rint round
    sign signbit sin sinc cos sqrt square subtract tanh trunc
"""


@needs_new_jax
def test_no_release_of_jax_takes_a_function_out_of_the_loop():
    def everything(g, state, p):
        def result(name):
            operands = getattr(getattr(np, name), "nin", 2 if name == "isclose" else 1)
            return getattr(jnp, name)(*(g, p)[:operands])

        return sum(result(name).astype(g.dtype) for name in FUNCTIONS.split()), state

    tx = optx.fused(optx.GradientTransformation(lambda p: (), everything))
    text = str(optx.summary(tx, jnp.ones(3)))
    assert "runs natively" in text and "leaves work to XLA" not in text


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_the_norm_of_gradients_of_any_size(dtype):
    tx, tree = optx.fused(optx.clip_by_global_norm(1.0)), random_tree(0, dtype, [(200_003,), (3,)])
    step = jax.jit(lambda g: tx.step(g, g, tx.init(g))[1]["clip_by_global_norm"].grad_norm)
    for size in (0.0, 1e-30, 1.0, 1e30, np.inf):
        grads = [x * jnp.asarray(size, dtype) for x in tree]
        exact = np.sqrt(sum(np.sum(np.asarray(x, np.float64) ** 2) for x in grads))
        np.testing.assert_allclose(step(grads), exact, 1e-6)


@pytest.mark.full
def test_many_leaves_and_chunks_in_place():
    shapes = [(3, 50_021), *[(i + 1,) for i in range(20)]]
    params, grads = random_tree(0, shapes=shapes), random_tree(1, shapes=shapes)
    tx, state = optx.fused(GUARDED), GUARDED.init(params)
    before = jax.tree.map(np.array, (grads, params, state))
    expected = jax.jit(GUARDED.step)(grads, params, state)
    assert_agree(jax.jit(tx.step)(grads, params, state), expected)
    assert_same_bits((grads, params, state), before)  # they were not donated

    step = jax.jit(tx.step, donate_argnums=(1, 2)).lower(grads, params, state)
    compiled = step.compile(DEFAULT_FUSIONS)
    assert IS_OLD or calls(step.as_text()) == 3  # the norm, and two batches of leaves
    assert IS_OLD or compiled.memory_analysis().temp_size_in_bytes < 0.02 * params[0].nbytes
    assert_agree(compiled(grads, params, state), expected)


@pytest.mark.parametrize(
    "around",
    [
        lambda x: optx.chain(optx.clip_by_global_norm(1.0), x, optx.ema(0.9)),
        lambda x: optx.chain(mine=x),
        lambda x: optx.accumulate(x, 2),
        lambda x: optx.partition({"w": optx.muon(0.1), "b": x}, {"w": "w", "b": "b"}),
        lambda x: optx.inject_hyperparams(lambda factor: optx.chain(x, optx.scale(factor)))(0.5),
    ],
    ids=["chain", "named", "accumulate", "mixed", "injected"],
)
def test_anywhere_in_a_chain_it_adds_no_state(around):
    tx, plain = around(optx.fused(optx.adam(0.1))), around(optx.adam(0.1))
    step = jax.jit(lambda p: train(tx, p, gradients(4))).lower(random_tree())
    assert_agree(step.compile()(random_tree()), train(plain, random_tree(), gradients(4)))
    assert IS_OLD or calls(step.as_text())


@pytest.mark.parametrize(
    "how", ["vmap", "grad", "export", "mesh", "in_shardings", "cuda", "pmap", "update"]
)
def test_where_it_cannot_serve_it_is_the_same_program_as_inner(how):
    params, inner = random_tree(), optx.chain(optx.clip_by_global_norm(1.0), optx.adam(0.1))
    split = NamedSharding(make_mesh((4,), ("x",), (AxisType.Auto,)), PartitionSpec("x"))

    def text(tx):
        step = jax.jit(lambda p: tx.step(p, p, tx.init(p)))
        match how:
            case "vmap":  # a counter must stay unbatched
                function = jax.vmap(lambda p: (step(p)[0], step(p)[1]["adam"].age), 0, (0, None))
                return jax.jit(function).lower(params).as_text()
            case "grad":
                return jax.jit(jax.grad(lambda p: step(p)[0]["w"].sum())).lower(params).as_text()
            case "export":
                return jax.export.export(step)(params).mlir_module()
            case "mesh":
                return step.lower(jax.device_put(params, split)).as_text()
            case "in_shardings":
                return jax.jit(step, in_shardings=split).lower(params).as_text()
            case "update":
                return jax.jit(tx.update).lower(params, tx.init(params)).as_text()
            case "cuda":
                return step.trace(params).lower(lowering_platforms=("cuda",)).as_text()
        return jax.pmap(step).lower(params).as_text()

    ours, theirs = text(optx.fused(inner)), text(inner)
    assert not calls(ours) and ours.count("stablehlo.sqrt") == theirs.count("stablehlo.sqrt")


def test_vmap_over_no_examples():
    tx = optx.fused(optx.adam(0.1))
    params, state = jax.jit(jax.vmap(lambda p: tx.step(p, p, tx.init(p))))(jnp.ones((0, 3)))
    assert params.shape == (0, 3) and state["adam"].age.shape == (0,)


def test_a_linear_step_can_be_transposed():
    tx, x = optx.fused(optx.sgd(0.25)), jnp.arange(3.0)
    step = jax.jit(lambda g, p: tx.step(g, p, tx.init(p))[0])
    assert_close(jax.linear_transpose(step, x, x)(x), (-0.25 * x, x))


@pytest.mark.quick("one case")
@pytest.mark.filterwarnings("ignore:fused leaves")
@pytest.mark.parametrize("name", ["one case", pytest.param("wide product", marks=needs_new_jax)])
def test_unusual_forms_of_known_primitives(name):
    class rule(optx.Rule):
        @staticmethod
        def apply(g, p, slots, h):
            if name == "one case":
                return lax.select_n(g > 0, g * g)
            whole = (g > 0) * np.int32(2**20)  # its square overflows an int32
            return lax.mul(whole, whole, out_dtype=np.float32)

    tx, grads = optx.fused(rule()), jnp.full(3, 2.0**20)
    new = jax.jit(tx.step)(grads, jnp.zeros(3), tx.init(grads))[0]
    np.testing.assert_array_equal(new, 2.0**40)


@needs_new_jax
def test_a_changed_rate_builds_nothing():
    def loops(rate):
        tx, params = optx.fused(optx.adamw(rate, b2=0.9 + rate, weight_decay=rate)), jnp.ones(3)
        return re.findall(
            r'loop = "(\w+)"', jax.jit(tx.step).lower(params, params, tx.init(params)).as_text()
        )

    assert loops(0.01) == loops(0.02) != []


@needs_new_jax
def test_an_unknown_primitive_warns_once_and_goes_through_xla():
    class rule(optx.Rule):
        @staticmethod
        def apply(g, p, slots, h):
            return jnp.arctan(g)

    runner.warn_once.cache_clear()
    tx, params = optx.fused(rule()), random_tree()
    with pytest.warns(UserWarning, match="'atan' has no native form") as caught:
        new = jax.jit(tx.step)(params, params, tx.init(params))[0]
    assert len(caught) == 1
    assert_close(new, jax.tree.map(lambda p: p + np.arctan(p), params))
    assert "'atan' has no native form" in str(optx.summary(tx, params))


@needs_new_jax
def test_work_across_a_leaf_gives_no_warning_whatever_primitives_it_has():
    runner.warn_once.cache_clear()
    tx = optx.fused(optx.chain(optx.adaptive_grad_clip(1.0), optx.adam(0.1)))
    params = jnp.ones((4, 4))
    with warnings.catch_warnings(action="error"):
        jax.jit(tx.step).lower(params, params, tx.init(params))
    assert "since it is not element-wise" in str(optx.summary(tx, params))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("no-such-c++", "no C.. compiler"),
        ("false", "failed"),
        ("'c++", "not a command"),
        (r"C:\tools\c++.exe", re.escape(r"no C++ compiler 'C:\tools\c++.exe'")),
        ("c++", "Windows"),
    ],
)
@needs_new_jax
def test_without_a_working_compiler_it_warns_and_goes_through_xla(command, cause, monkeypatch):
    monkeypatch.setenv("CXX", command)
    if cause == "Windows":
        monkeypatch.delattr("os.geteuid")
    monkeypatch.setattr(build, "_driver", build._driver.__wrapped__)
    runner.warn_once.cache_clear()
    tx, params = optx.fused(optx.sgd(0.5)), jnp.ones(3)
    with pytest.warns(UserWarning, match=cause):
        assert_close(jax.jit(lambda p: tx.step(p, p, tx.init(p))[0])(params), params / 2)
    assert re.search(cause, str(optx.summary(tx, params)))


@needs_new_jax
def test_summary_says_what_runs_natively():
    text = str(optx.summary(optx.fused(optx.accumulate(optx.muon(0.1), 2)), random_tree()))
    assert "runs natively on a CPU for 1 leaf (4): b" in text
    assert "since it is not element-wise, for 1 leaf (16): w" in text


def test_checkify_sees_a_nan():
    tx, params = optx.fused(optx.adam(0.1)), jnp.ones(3)
    step = checkify.checkify(jax.jit(tx.step), checkify.nan_checks)
    assert step(params, params, tx.init(params))[0].get() is None
    assert "nan" in step(params * jnp.inf, params, tx.init(params))[0].get()


@jax.jit
def optx_norm(x):
    return 2 * x


@pytest.mark.filterwarnings("ignore:fused leaves")
@pytest.mark.parametrize(
    "f",
    [jnp.log, jnp.log2, lambda x: x**0.1, lambda x: jax.lax.reduce_precision(x, 8, 0), optx_norm],
)
def test_edge_cases_are_as_in_xla(f):
    tx = optx.GradientTransformation(lambda p: (), lambda g, state, p=None: (f(g), state))
    grads = jnp.array([1e-38, jnp.nan, 3.0])
    ours, xla = (jax.jit(x.step)(grads, jnp.zeros(3), ())[0] for x in (optx.fused(tx), tx))
    np.testing.assert_allclose(ours, xla, 1e-6)
