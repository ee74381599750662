"""A `Rows` moves only its rows, as an ordinary step on those rows alone would."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optx
from optx import Rows, make_step, take_rows
from tests.helpers import (
    DEFAULT_FUSIONS,
    assert_close,
    assert_same_bits,
    needs_weight,
    random_tree,
    through_step,
    through_update,
)
from tests.training.models import TOKENS, WIDTH, block, language_model, ordinary_step, passes, run
from tests.versions import IS_OLD, make_mesh, set_mesh, shard_map

if IS_OLD:
    pytest.skip("Rows needs JAX 0.10.2", allow_module_level=True)

LENGTH = 20
INDICES = [[3, -1, 3, 25], [0, 19, 20, -21], [3, 7, 7, 7], [5, 0, -17, 1]]
ADAM = optx.adam(0.1, eps=1e-3)
# These take a norm or a product over the rows.
REFUSING = {"adafactor", "adaptive_grad_clip", "clip_by_block_rms", "lamb", "lars", "prodigy"}
REFUSING |= {"muon", "muon-options", "soap", "zero_nans"}


def sparse_gradients(width):
    return [Rows(jnp.array(x), random_tree(i, shapes=(4, width))) for i, x in enumerate(INDICES)]


def dense(rows):
    total = np.zeros((LENGTH, *rows.values.shape[1:]), np.float32)
    for index, value in zip(np.asarray(rows.indices), np.asarray(rows.values)):
        if -LENGTH <= index < LENGTH:
            total[index] += value
    return total


def trained(view, tx, params, grads):
    carry = params, tx.init(params)
    for grad in grads:
        carry = view(tx, grad, *carry)
    return carry


jitted = jax.jit(through_step, static_argnums=0)


@pytest.mark.parametrize("view", [jitted, through_step, through_update])
@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad"])
def test_against_torch(name, view):
    torch = pytest.importorskip("torch")
    table, grads = random_tree(shapes=(LENGTH, 3)), sparse_gradients(3)
    weight = torch.tensor(np.asarray(table), requires_grad=True)
    theirs = getattr(torch.optim, name)([weight], lr=0.1, eps=1e-12)
    for grad in grads:
        weight.grad = torch.tensor(dense(grad)).to_sparse(1)
        with torch.sparse.check_sparse_tensor_invariants():
            theirs.step()
    ours = optx.adam(0.1, eps=1e-12) if name == "SparseAdam" else optx.adagrad(0.1, 0.0, 1e-24)
    assert_close(trained(view, ours, table, grads)[0], weight.detach().numpy(), 1e-4)


@pytest.mark.quick("adamw", "adafactor", "skip_nonfinite")
def test_the_catalogue(entry, tx):
    """With every row named it is the dense step, and with some, `jit` changes nothing."""
    params = random_tree(shapes={"w": (LENGTH, 3), "b": (3,)})
    if needs_weight(tx):
        return test_windows_and_averages_at_their_dense_cost()
    grads = [{"w": rows, "b": rows.values[0]} for rows in sparse_gradients(3)]
    if entry in REFUSING:
        with pytest.raises(ValueError, match=r"cannot take the Rows for 'w'.*partition"):
            through_step(tx, grads[0], params, tx.init(params))
        return None
    lazy = trained(jitted, tx, params, grads)
    assert_close(lazy, trained(through_step, tx, params, grads), 2e-5, 2e-5)
    if entry not in ("project", "averages-bfloat16"):
        assert_close(lazy[0]["w"][8:19], params["w"][8:19])
    whole = [random_tree(seed, shapes={"w": (LENGTH, 3), "b": (3,)}) for seed in range(3)]
    as_rows = [g | {"w": Rows(jnp.arange(LENGTH)[::-1], g["w"][::-1])} for g in whole]
    return assert_close(*(trained(jitted, tx, params, x) for x in (as_rows, whole)), 2e-5, 2e-5)


@pytest.mark.parametrize("width", [16, 32])  # a scale for each row, or for each column
def test_8_bit_state_of_other_rows_keeps_its_values(width):
    tx = optx.skip_nonfinite(optx.stochastic_rounding(optx.adam(0.1, state_dtype="int8")))
    table, grads = jnp.ones((LENGTH, width), jnp.bfloat16), sparse_gradients(width)
    (before, old), (after, new) = (trained(jitted, tx, table, grads[:n]) for n in (2, 3))
    old, new = (x["skip_nonfinite"].inner["stochastic_rounding"].inner["adam"] for x in (old, new))
    others = np.setdiff1d(range(LENGTH), [3, 7])
    assert_same_bits(
        *([x[others] for x in xs] for xs in ((before, old.mu, old.nu), (after, new.mu, new.nu)))
    )
    assert_close(new.mu[7], 0.1 * dense(grads[2])[7], 0.13)


def test_a_guard_ignores_padding_and_skips_a_bad_row():
    tx, table = (
        optx.skip_nonfinite(optx.chain(optx.clip_by_global_norm(1.0), optx.sgd(1.0))),
        jnp.zeros(3),
    )
    values = jnp.array([3.0, jnp.nan, 4.0])
    for indices, expected in [([0, 3, 2], [-0.6, 0, -0.8]), ([0, 1, 2], [0, 0, 0])]:
        assert_close(
            trained(jitted, tx, table, [Rows(jnp.array(indices), values)])[0], np.array(expected)
        )


def test_windows_and_averages_at_their_dense_cost():
    tx = optx.accumulate(optx.chain(optx.sgd(1.0, 0.5), optx.ema(0.5)), 2, mean=False)
    table = jnp.zeros(3)
    table, state = trained(
        jitted, tx, table, [Rows(jnp.array([i]), jnp.ones(1)) for i in (0, 1, 1, 1)]
    )
    assert_close(table, np.array([-1, -3.5, 0]))  # the first row's momentum does not move it again
    assert_close(optx.eval_params(state, table), np.array([-0.75, -2, 0]))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint32, np.int64])
def test_any_integers_are_indices(dtype):
    table = jnp.zeros(300)
    indices = np.array([[100], [np.iinfo(dtype).max]], dtype)
    moved = trained(
        jitted if dtype != np.int64 else through_step,
        optx.sgd(1.0),
        table,
        [Rows(indices, jnp.ones((2, 1)))],
    )[0]
    assert np.flatnonzero(moved).tolist() == [x for x in indices.ravel() if x < 300]


def test_no_rows_and_a_derivative():
    table = jnp.ones((4, 2))
    assert_close(
        trained(jitted, ADAM, table, [Rows(jnp.zeros(0, int), jnp.zeros((0, 2)))])[0], table
    )

    def total(rate):
        tx = optx.chain(optx.clip_by_global_norm(1.0), optx.adam(rate))
        return tx.step(Rows(jnp.array([1]), jnp.ones((1, 2))), table, tx.init(table))[0].sum()

    assert_close(jax.jit(jax.grad(total))(0.1), -2.0, 1e-4)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_a_step_holds_nothing_as_large_as_the_table(state_dtype):
    inner = optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(0.1, state_dtype=state_dtype))
    tx, table = optx.skip_nonfinite(inner), jax.ShapeDtypeStruct((100_000, 16), jnp.float32)
    step = jax.jit(tx.step, donate_argnums=(1, 2))
    lowered = step.lower(sparse_gradients(16)[0], table, jax.eval_shape(tx.init, table))
    limit = 1000 if state_dtype is None else 5 * len(table)  # a CPU widens the 16-bit scales
    assert lowered.compile(DEFAULT_FUSIONS).memory_analysis().temp_size_in_bytes < 10 * limit


class running_mean(optx.Rule):
    learning_rate: float

    @staticmethod
    def slots(p, h):
        return {"visits": 0.0}

    @staticmethod
    def apply(g, p, slots, h):
        slots.visits = slots.visits + 1
        return -h.learning_rate * g / slots.visits


def test_a_slot_that_ignores_the_gradient_is_not_copied():
    tx, table, grads = running_mean(0.1), jnp.ones((LENGTH, 16)), sparse_gradients(16)
    for chain in (tx, optx.chain(tx, optx.ema(0.5))):
        assert_close(*(trained(view, chain, table, grads) for view in (jitted, through_step)))
    table = jax.ShapeDtypeStruct((100_000, 16), jnp.float32)
    step = jax.jit(tx.step, donate_argnums=(1, 2))
    lowered = step.lower(grads[0], table, jax.eval_shape(tx.init, table))
    assert lowered.compile(DEFAULT_FUSIONS).memory_analysis().temp_size_in_bytes < 10_000


def two_lookups(look_up):
    def loss(params, tokens):
        x = jax.vmap(look_up, (None, 1))(params["embed"], tokens) + look_up(params["embed"], -1)
        return jnp.mean(optx.scan_layers(block, x, params["layers"])[0] ** 2)

    return loss


DENSE_LOSS = two_lookups(lambda table, indices: table[indices])
CLIPPED = optx.skip_nonfinite(optx.chain(optx.clip_by_global_norm(0.1), ADAM))


def test_take_rows_beside_a_stack():
    params, loss = language_model(), two_lookups(take_rows)
    start, batches = (params, CLIPPED.init(params)), [TOKENS, np.zeros_like(TOKENS)]
    first, second = (run(make_step(loss, CLIPPED), *start, batches[:n]) for n in (1, 2))
    assert_close(first, run(ordinary_step(DENSE_LOSS, CLIPPED), *start, batches[:1]), 1e-4)
    moved = (first[0]["embed"] != second[0]["embed"]).any(1)
    assert np.flatnonzero(moved).tolist() == [0, 6]
    assert passes(loss, CLIPPED, params, TOKENS) == 2


@pytest.mark.quick("*Explicit-spec0", "shard_map-*0")
@pytest.mark.parametrize("spec", [P("data"), P(None, "data")])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "shard_map"], ids=str)
def test_on_a_mesh(kind, spec):
    def loss(table, tokens):
        value = jnp.mean(take_rows(table, tokens) ** 2)
        return (
            jax.lax.pmean(value, "data") if jax.sharding.get_abstract_mesh().manual_axes else value
        )

    table, step = random_tree(shapes=(8, WIDTH)), make_step(loss, CLIPPED)
    expected = run(step, table, CLIPPED.init(table), [TOKENS])
    with set_mesh(make_mesh((2,), ("data",), (AxisType.Auto if kind == "shard_map" else kind,))):
        if kind == "shard_map":
            step, spec = shard_map(step, in_specs=(P(), P(), P("data")), out_specs=P()), P()
        table = jax.device_put(table, spec)
        actual = run(step, table, CLIPPED.init(table), [jax.device_put(TOKENS, P("data"))])
    assert_close(actual, expected)
    assert actual[0].sharding.is_equivalent_to(table.sharding, 2)


@pytest.mark.parametrize(
    "loss, message",
    [
        (lambda t: (take_rows(t, TOKENS) @ t.T).sum(), "also uses all of it"),
        (lambda t: take_rows(2 * t, TOKENS).sum(), "changes it before take_rows"),
        (lambda t: jax.lax.map(lambda i: take_rows(t[:, :1], i), TOKENS).sum(), "inside a scan"),
        (lambda t: jax.lax.map(lambda i: take_rows(t, i), TOKENS).sum(), "inside a scan"),
    ],
)
def test_a_table_that_is_not_only_looked_up(loss, message):
    params = {"embed": jnp.ones((7, 2))}
    with pytest.raises(ValueError, match=rf"'embed' cannot be a Rows.*{message}.*table\[indices\]"):
        make_step(lambda p: loss(p["embed"]), ADAM)(params, ADAM.init(params))
    frozen = optx.freeze(True)
    assert_close(
        make_step(lambda p: loss(p["embed"]), frozen)(params, frozen.init(params))[0], params
    )


@pytest.mark.parametrize(
    "rows, message",
    [
        (Rows(jnp.ones(2), jnp.ones((2, 3))), "must be an array of integers, got float32"),
        (Rows(jnp.ones(2, bool), jnp.ones((2, 3))), "must be an array of integers, got bool"),
        (Rows(jnp.ones(2, int), jnp.ones((3, 3))), r"floats of shape \(2, 3\), got float32\[3,3\]"),
        (Rows(jnp.ones(2, int), jnp.ones((2, 3), complex)), "is complex"),
    ],
)
def test_a_wrong_rows(rows, message):
    params = {"t": jnp.ones((4, 3))}
    with pytest.raises((TypeError, ValueError), match=f"'t'.*{message}"):
        ADAM.step({"t": rows}, params, ADAM.init(params), conjugate=False)


def test_an_optax_link_is_refused_unless_it_has_other_leaves():
    params = {"t": jnp.ones((4, 3)), "w": jnp.ones(2)}
    grads = {"t": Rows(jnp.array([1]), jnp.ones((1, 3))), "w": jnp.ones(2)}
    with pytest.raises(ValueError, match="cannot take the Rows for 't'"):
        trained(jitted, optx.chain(optax.sgd(1.0)), params, [grads])
    tx = optx.partition({"t": optx.sgd(1.0), "w": optax.sgd(1.0)}, {"t": "t", "w": "w"})
    assert [x.sum() for x in trained(jitted, tx, params, [grads])[0].values()] == [9, 0]


def test_global_norm_does_not_guess_which_rows_are_padding():
    with pytest.raises(TypeError, match=r"cannot take a Rows.*record_norms"):
        optx.global_norm({"t": sparse_gradients(3)[0]})


@pytest.mark.parametrize(
    "loss",
    [
        lambda t: take_rows(t, jnp.zeros((0, 3), int)).sum(),
        lambda t: jax.lax.stop_gradient(take_rows(t, TOKENS)).sum(),
        lambda t: take_rows(jax.lax.stop_gradient(t), TOKENS).sum(),
    ],
)
def test_a_look_up_with_no_gradient_moves_no_row(loss):
    tx, table = optx.adamw(0.1, weight_decay=0.5), jnp.ones((7, 2))
    for step in (make_step(loss, tx), jax.jit(make_step(loss, tx))):
        assert_same_bits(step(table, tx.init(table))[0], table)


def test_a_look_up_in_a_checkpoint():
    table, loss = jnp.ones((7, 2)), jax.checkpoint(lambda t: jnp.sin(take_rows(t, 1)).sum())
    tx = optx.adamw(0.1, weight_decay=0.5)
    try:
        moved = make_step(loss, tx)(table, tx.init(table))[0] != table
    except ValueError as error:  # it depends on JAX's version where the derivative is put
        assert "inside a checkpoint" in str(error)
    else:
        assert np.flatnonzero(moved.any(1)).tolist() == [1]


class row_adagrad(optx.Rule):
    @staticmethod
    def slots(p, h):
        return {"size": jnp.ones(len(p))}

    @staticmethod
    def apply(g, p, slots, h):
        same = jax.custom_vjp(lambda x: x)
        same.defvjp(lambda x: (x, None), lambda _, grad: (grad,))
        slots.size = slots.size / 2 + jnp.sum(g**2, 1)
        return -same(g) / slots.size[:, None]


@pytest.mark.quick("through_update")
@pytest.mark.parametrize("view", [jitted, through_step, through_update])
def test_other_rows_are_left_alone(view):
    table, ones = jnp.zeros((3, 3)), Rows(jnp.array([1]), jnp.ones((1, 3)))
    with jax.checking_leaks():
        assert trained(view, row_adagrad(), table, [ones])[1]["row_adagrad"].size.tolist() == [
            1,
            3.5,
            1,
        ]
    tx = optx.chain(optx.sgd(1.0), optx.clip_by_global_norm(1.0))
    moved = trained(view, tx, table, [Rows(ones.indices, ones.values * jnp.nan)])[0]
    assert np.isnan(moved).any(1).tolist() == [False, True, False]


def test_a_link_after_a_window_sees_all_its_rows():
    tx = optx.chain(
        optx.accumulate(optx.sgd(1.0), 2, mean=False),
        optx.clip_by_global_norm(9.0),
        optx.scale(2.0),
    )
    grads = [Rows(jnp.array([i]), jnp.ones(1)) for i in (0, 1)]
    assert trained(jitted, tx, jnp.zeros(3), grads)[0].tolist() == [-2, -2, 0]


def test_indices_are_never_added():
    rows = Rows(jnp.array([1, 2]), jnp.ones(2))
    with pytest.raises(TypeError, match="concatenate or all_gather"):
        jax.tree.map(jnp.add, *[rows._replace(values=rows.values / 2)] * 2)
    with pytest.raises(TypeError, match="concatenate or all_gather"):
        jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(rows)
    joined = jax.tree.map(lambda *xs: jnp.concatenate(xs), rows, rows)
    gathered = jax.pmap(lambda x: jax.lax.all_gather(x, "i", tiled=True), "i")(
        jax.tree.map(lambda x: x[:, None], rows)
    )
    indices, _ = pickle.loads(pickle.dumps(joined))
    assert indices.tolist() == np.ravel(gathered.indices).tolist() == [1, 2, 1, 2]


def test_export_with_a_symbolic_batch():
    table, tx = jnp.zeros(4), optx.sgd(1.0)

    def step(ids):
        return make_step(lambda t: take_rows(t, ids).sum(), tx)(table, tx.init(table))[0]

    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch"), jnp.int32)
    exported = jax.export.export(jax.jit(step))(ids)
    assert exported.call(jnp.array([1, 3, 1])).tolist() == [0, -2, 0, -1]


def test_a_parameter_beside_a_look_up_stays_dense():
    def loss(p):
        targets = jax.lax.stop_gradient(take_rows(p["tied"], TOKENS))
        chosen = take_rows(p["tied"] @ jnp.eye(2) + p["bias"], 0)
        return (targets * take_rows(p["table"], TOKENS)).sum() + chosen.sum()

    params = {"tied": jnp.ones((9, 2)), "table": jnp.ones((9, 2)), "bias": jnp.ones(2)}
    tx = optx.adamw(0.1, weight_decay=0.5)
    new = make_step(loss, tx)(params, tx.init(params))[0]
    assert [int((x != 1).sum()) for x in new.values()] == [2, 14, 18]
