"""`from optx import compat as optax` runs a program that was written for Optax."""

import inspect
import pathlib
import pickle
import re
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx import compat
from tests.compat import programs
from tests.helpers import assert_close

MODULES = ["contrib", "losses", "schedules", "transforms", "tree", "tree_utils"]
PAIRS = [(compat, optax), *((getattr(compat, name), getattr(optax, name)) for name in MODULES)]


def public(module):
    return {name for name in dir(module) if not name.startswith("_")}


@pytest.mark.parametrize("program", programs.ALL)
def test_a_program_ends_where_it_does_with_optax(program):
    assert_close(program(compat), program(optax), 1e-3, 1e-4)


def test_it_has_every_public_name_of_optaxs_and_no_other():
    for ours, theirs in PAIRS:
        assert public(theirs) <= public(ours)
        assert ours is theirs or set(ours.__all__) == public(theirs)
    assert not hasattr(compat, "accumulate")


def test_a_type_checker_sees_every_name():
    stub = pathlib.Path(compat.__file__).with_suffix(".pyi").read_text()
    assert public(optax) <= set(re.findall(r" as (\w+)", stub))


def test_a_name_is_optxs_unless_its_meaning_differs():
    links = [(m, name) for m in (compat, compat.contrib) for name in public(m) & {*optx.__all__}]
    kept = {name for m, name in links if getattr(m, name) is not getattr(optx, name)}
    links, schedules = "ema freeze lbfgs lookahead muon", "constant_schedule join_schedules"
    assert set(filter(str.islower, kept)) == {*links.split(), *schedules.split()}
    assert compat.schedules.linear_schedule is optx.linear_schedule
    assert compat.ema is optax.ema and issubclass(compat.MultiSteps, optax.MultiSteps)
    assert compat.tree.scale is optax.tree.scale and compat.scale is optx.scale


def test_each_of_optxs_takes_optaxs_arguments_in_their_order():
    for ours, theirs in PAIRS:
        for name in public(theirs) & set(optx.__all__) - {"chain"}:
            if name.islower() and getattr(ours, name) is getattr(optx, name):
                a, b = (
                    list(inspect.signature(getattr(m, name)).parameters) for m in (ours, theirs)
                )
                assert a[: len(b)] == b, name


def test_the_classes_hold_both_libraries_and_their_subclasses_only_their_own():
    class Own(compat.GradientTransformation):
        pass

    for kind in (compat.GradientTransformation, compat.GradientTransformationExtraArgs):
        assert isinstance(optx.adam(0.1), kind) and isinstance(optax.adam(0.1), kind)
        assert not isinstance((abs, abs), kind)
        assert pickle.loads(pickle.dumps(kind(abs, len))) == (abs, len)
    assert isinstance(Own(abs, abs), compat.GradientTransformation)
    assert not isinstance(optx.adam(0.1), Own)


WRAPPERS = {
    "MultiSteps": lambda library, tx: library.MultiSteps(opt=tx, every_k_schedule=1),
    "apply_if_finite": lambda library, tx: library.apply_if_finite(tx, 3),
    "flatten": lambda library, tx: library.flatten(tx),
    "with_extra_args_support": lambda library, tx: library.with_extra_args_support(tx),
    "transforms": lambda library, tx: library.transforms.apply_if_finite(tx, 3),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_optaxs_wrappers_pass_keywords_on(wrapper):
    def update(grads, state, params=None, *, factor=1.0):
        return factor * grads, state

    weigh = compat.GradientTransformationExtraArgs(lambda params: (), update)
    tx, params = WRAPPERS[wrapper](compat, compat.chain(weigh, compat.sgd(1.0))), jnp.ones(2)
    assert_close(tx.update(params, tx.init(params), params, factor=0.25)[0], np.full(2, -0.25))


def test_multi_steps_takes_a_schedule_of_integers():
    lengths = [compat.constant_schedule(1), compat.constant_schedule(2)]
    tx, params = (
        compat.MultiSteps(compat.sgd(1.0), compat.join_schedules(lengths, [1])),
        jnp.ones(()),
    )
    state = tx.init(params)
    for _ in range(5):
        _, state = tx.update(params, state, params)
    assert state.gradient_step == 3


def test_the_count_is_that_of_the_rule_which_has_one_in_optax():
    def counts(library):
        waiting = library.MultiSteps(library.adam(0.1), 2).gradient_transformation()
        tx, params = library.chain(library.add_decayed_weights(0.1), waiting), jnp.ones(2)
        state = tx.init(params)
        for _ in range(3):
            _, state = tx.update(params, state, params)
        found = library.tree_utils.tree_get_all_with_path(state, "count")
        return library.tree.get(state, "count"), [count for _, count in found]

    assert counts(compat) == counts(optax) == (1, [1])


def test_an_injected_factory_of_optaxs_shows_its_own_state():
    state = compat.inject_hyperparams(compat.scale_by_yogi)().init(jnp.ones(2))
    assert isinstance(state.inner_state, optax.ScaleByAdamState)


def test_a_submodule_imports_by_its_path():
    from optx.compat.losses import l2_loss

    assert l2_loss is optax.l2_loss


def test_a_key_that_is_not_there_is_as_in_optax():
    state = compat.chain(compat.clip_by_global_norm(1.0), compat.trace(0.9)).init(jnp.ones(2))
    assert compat.tree.get(state, "trace").shape == (2,)
    with pytest.raises(KeyError, match="learning_rate"):
        compat.tree.set(compat.adam(0.1).init(1.0), learning_rate=1.0)


@pytest.mark.parametrize(
    "build",
    [
        lambda library: library.linear_schedule(0.1, 1.0, -1),
        lambda library: library.polynomial_schedule(1.0, 0.1, 2, 4, -3),
        lambda library: library.exponential_decay(1.0, -1, 0.5),
        lambda library: library.exponential_decay(1.0, 2, 0.5, -3),
    ],
)
def test_a_negative_length_or_start_means_what_it_does_in_optax(build):
    assert_close([build(optx)(n) for n in range(6)], [build(optax)(n) for n in range(6)])


def test_a_complex_dtype_for_complex_moments():
    params = np.ones(2, np.complex64)
    assert optx.adam(0.1, mu_dtype=jnp.complex64).init(params)["adam"].mu.dtype == jnp.complex64


def test_optx_does_not_load_it_and_without_optax_it_says_what_to_install():
    code = "import sys; sys.modules['optax'] = None; import optx; print('ok'); import optx.compat"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout == "ok\n" and "pip install optax" in run.stderr
