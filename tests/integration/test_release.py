"""Programs, pickles and checkpoints from earlier releases keep working."""

import io
import json
import pickle
import shutil
import subprocess
import sys

import flax.serialization
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

import optx
from tests import catalog
from tests.helpers import assert_close, assert_same_bits, types
from tests.integration import additions, last_of_0_1, release, version_0_2
from tests.versions import IS_OLD

RELEASES = {"0.1": release, "additions": additions, "last": last_of_0_1, "0.2": version_0_2}
PICKLES = {k: pickle.loads((x.FOLDER / "pickles.pickle").read_bytes()) for k, x in RELEASES.items()}
SIGNATURES = {
    k: json.loads((x.FOLDER / "signatures.json").read_text()) for k, x in RELEASES.items()
}
BOXED = flax.serialization.msgpack_restore((release.FOLDER / "boxed.msgpack").read_bytes())


def load(version, name):
    return pickle.loads(PICKLES[version][name])


def each_saved(kind, full=()):
    """Runs a test on every pickle of this kind, from every release."""
    keys = ((version, key.partition("/")) for version in RELEASES for key in PICKLES[version])
    pairs = [(version, name) for version, (prefix, _, name) in keys if prefix == kind]
    cases = [pytest.param(*x, marks=pytest.mark.full if x in full else ()) for x in pairs]
    return pytest.mark.parametrize(("version", "name"), cases)


@pytest.mark.parametrize("version", RELEASES)
def test_all_that_a_release_lists_is_saved_and_loads(version):
    listed = {
        f"{k}/{x}" for k in ("transformation", "state") for x in RELEASES[version].TRANSFORMATIONS
    }
    listed |= {f"schedule/{name}" for name in RELEASES[version].SCHEDULES}
    assert listed <= PICKLES[version].keys()
    for name in listed:
        load(version, name)


def test_no_public_name_is_gone():
    assert set(load("0.2", "names")) <= release.public_objects().keys()
    assert optx.multi_transform is optx.partition
    assert optx.GradientTransformationExtraArgs is optx.GradientTransformation


# `Slots` is public as a type. Only optx makes one.
CALLS = [(version, name) for version in RELEASES for name in SIGNATURES[version] if name != "Slots"]


@pytest.mark.parametrize(("version", "name"), CALLS)
def test_a_released_call_means_the_same(version, name):
    # `update` has a placeholder as the default of arguments that it also takes under Optax's names.
    old = [[*p[:2], None if p[2] == "<required>" else p[2]] for p in SIGNATURES[version][name]]
    if name == "minimize":  # the changelog has the upgrade step for this default
        old = [[key, kind, "None" if key == "tolerance" else x] for key, kind, x in old]
    new = release.signatures([name], RELEASES[version].METHODS)[name]
    # A parameter that was required may have gained a default.
    required = {parameter[0] for parameter in old if parameter[2] is None}
    new = [[key, kind, None if key in required else default] for key, kind, default in new]
    assert [parameter for parameter in new if parameter in old] == old
    positional = [parameter for parameter in old if "POSITIONAL" in parameter[1]]
    assert new[: len(positional)] == positional
    assert all(p in old or p[2] is not None or p[1].startswith("VAR_") for p in new)


@each_saved("public")
def test_a_pickled_class_or_function(version, name):
    assert load(version, f"public/{name}") is release.public_objects()[name]


REPEATED = {("additions", name) for name in release.TRANSFORMATIONS}
REPEATED |= {("last", name) for name in additions.TRANSFORMATIONS}
REPEATED |= {("0.2", name) for name in last_of_0_1.TRANSFORMATIONS}


@each_saved("transformation", full=REPEATED)
def test_a_pickled_transformation_and_its_state(version, name):
    old, new = load(version, f"transformation/{name}"), RELEASES[version].TRANSFORMATIONS[name]()
    assert (old, hash(old), repr(old)) == (new, hash(new), repr(new))
    assert pickle.loads(pickle.dumps(old)) == new
    if name in catalog.PUBLIC and not isinstance(old, optx.chain):
        assert type(old)(**old._fields()) == new

    params, state = release.first_params(), load(version, f"state/{name}")
    assert types(jax.eval_shape(lambda: state)) == types(jax.eval_shape(old.init, params))
    # The same program, so the same step. test_stored_format checks its numbers.
    programs = (
        jax.jit(lambda *a, tx=tx: release.step(tx, *a)).lower(params, params, state).as_text()
        for tx in (old, new)
    )
    assert len(set(programs)) == 1


@each_saved("later")
def test_a_pickled_state_steps_as_it_did(version, name):
    """For the options that have no saved state in `format_1/`."""
    tx, state = load(version, f"transformation/{name}"), load(version, f"state/{name}")
    actual, expected = additions.go_on(tx, state), load(version, f"later/{name}")
    for key, value in expected["metrics"].items():
        assert_close(actual["metrics"][key], value, 2**-7, 1e-3)
    for key in ("params", "weights"):
        assert_close(actual[key]["w"], expected[key]["w"], 1e-3, 1e-4)
        # This leaf is bfloat16, and each release may round it with noise of its own.
        assert_close(actual[key]["b"], expected[key]["b"], 2**-6, 1e-3)


@each_saved("solver")
def test_a_pickled_solver_goes_on_from_its_result(version, name):
    tx, result, later = load(version, f"solver/{name}")
    assert tx == version_0_2.SOLVERS[name]() and result.steps == 3
    assert_close(version_0_2.solve_on(tx, result), later, 1e-4, 1e-5)


def test_a_state_that_was_moved_before_its_first_step():
    tx, state, later = load("0.2", "moved")
    assert_close(additions.go_on(tx, state)["weights"]["w"], later["weights"]["w"])


def test_a_new_pickle_names_no_private_module():
    modules = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Reader(io.BytesIO(pickle.dumps([load("0.2", name) for name in PICKLES["0.2"]]))).load()
    assert {x for x in modules if x.startswith("optx")} == {"optx", "optx._stored", "optx.plot"}


def test_an_old_pickle_opens_before_optx_is_imported():
    code = "import pickle, sys; print(*map(pickle.loads, pickle.load(sys.stdin.buffer)))"
    given = [PICKLES["last"][f"public/{name}"] for name in ("scan_layers", "Rule")]
    printed = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(given))
    assert b"scan_layers" in printed and b"optx.Rule" in printed


@pytest.mark.parametrize("version", ["last", "0.2"])
def test_pickled_rows(version):
    rows = load(version, "rows")
    assert type(rows) is optx.Rows and rows.indices.tolist() == [2, 0]


@each_saved("on-a-mesh")
def test_a_pickled_transformation_that_names_an_axis(version, name):
    old, new = load(version, f"on-a-mesh/{name}"), additions.ON_A_MESH[name]()
    assert (old, hash(old), repr(old)) == (new, hash(new), repr(new))


@each_saved("schedule")
def test_a_pickled_schedule(version, name):
    schedule, values = load(version, f"schedule/{name}")
    assert schedule == RELEASES[version].SCHEDULES[name]()
    assert_close(jax.jit(schedule)(jnp.arange(len(values))), jnp.array(values))


@pytest.mark.parametrize("version", RELEASES)
def test_pickled_results_and_methods(version):
    fresh, params = release.results(), release.first_params()
    assert load(version, "by_path") == fresh["by_path"]
    assert load(version, "by_path")(params) == {"w": True, "b": False}
    assert type(load(version, "summary")) is type(fresh["summary"])
    assert "trains all 2 leaves (20)" in repr(load(version, "summary"))
    assert "trains all 2 leaves (20)" in load(version, "summary")._repr_html_()
    assert load(version, "report") == fresh["report"] and str(load(version, "report")) == str(
        fresh["report"]
    )
    init, update = load(version, "methods")
    state = jax.eval_shape(init, params)
    assert types(jax.eval_shape(update, params, state, params)) == types((params, state))


def skip_if_nnx_differs(name):
    if IS_OLD and name.startswith("nnx"):
        pytest.skip("until Flax 0.11, nnx.Optimizer holds the model, and so saves another tree")


@pytest.fixture(scope="module")
def from_orbax(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    shutil.unpack_archive(release.FOLDER / "boxed_orbax.zip", folder)
    trees = {name: make().tree for name, make in release.RUNS.items()}
    for name in trees:
        if IS_OLD and name.startswith("nnx"):  # the one file holds every run
            trees[name]["state"].pop("model")
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder, trees)


def assert_holds(run, saved):
    assert jax.tree.structure(run.as_dicts()) == jax.tree.structure(saved)
    assert_same_bits(run.as_dicts(), saved)


@pytest.mark.parametrize("name", release.RUNS)
def test_boxed_state_restores_whole_through_orbax(name, from_orbax):
    skip_if_nnx_differs(name)
    run = release.RUNS[name]()
    run.restore(from_orbax[name])
    assert_holds(run, BOXED[name]["saved"])


@pytest.mark.parametrize("name", release.RUNS)
def test_boxed_state_restores_whole_through_flax_and_steps(name):
    skip_if_nnx_differs(name)
    run = release.RUNS[name]()
    fresh = types(run.tree)
    run.restore_dicts(BOXED[name]["saved"])
    assert types(run.tree) == fresh
    assert_holds(run, BOXED[name]["saved"])
    run.train(release.boxed_gradients()[1])
    # Rounding noise is no part of the format: allow int8 a fifth of each of its three steps.
    # The frozen leaf among the wrappers no longer counts in their clip.
    atol = 1e-4 if "adafactor" in name else 6e-3
    for key, weights in run.weights().items():
        later = BOXED[name]["later"][key]
        assert_close(weights["kernel"], later["kernel"], 1e-4, atol)
        assert_close(weights, later, 2**-7, atol)
