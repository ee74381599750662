import abc
import inspect
import pickle
import re
import subprocess
import sys

import optx
from tests import catalog

HOOKS = {"slots", "sum_over_leaves", "prepare", "apply", "refresh_slots", "describe_leaf"}
HOOKS |= {"hyperparameters", "squares", "initial_scalars", "leaf_arguments", "refresh_slots_every"}
HOOKS |= {"only_rescales", "tracks_params", "has_temporaries", "check_leaves", "eval_weights"}
HOOKS |= {"matrices_for_apply", "matrices_for_refresh", "map_matrix", "matrix_dtype"}


def test_the_contract_suite_covers_every_public_transformation():
    public = (getattr(optx, name) for name in optx.__all__)
    classes = {x.__name__ for x in public if isinstance(x, type) and hasattr(x, "step")}
    searches = {"lbfgs", "ssbroyden"}  # these need a loss, and have their own in tests/smooth
    assert classes - {"GradientTransformation", "Rule"} - searches == set(catalog.PUBLIC)


def test_nothing_is_public_by_accident():
    public = {name for name in vars(optx) if not name.startswith("_")}
    assert public - {"compat"} == set(optx.__all__)  # that module appears once it is imported
    for tx in (optx.scale_by_adam(), *(make(0.1) for make in catalog.PUBLIC.values())):
        methods = {name for name in dir(tx) if name[0] != "_"} - set(vars(tx))
        assert methods <= {"init", "update", "step"} | (
            HOOKS if isinstance(tx, optx.Rule) else set()
        )


def test_importing_loads_no_optional_package():
    code = "import sys, optx; print({'optax', 'matplotlib', 'flax', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_notebook_can_show_the_source_of_every_public_name():
    for name in optx.__all__:
        item = getattr(optx, name)
        if getattr(item, "__name__", None) == name:
            assert re.search(rf"^(class|def) {name}\b", inspect.getsource(item), re.MULTILINE), name


class abstract_rule(optx.sgd, abc.ABC):
    """A user's subclass, which may be an abstract base class too."""


def test_a_users_subclass_is_pickled_under_its_own_name():
    assert pickle.loads(pickle.dumps(abstract_rule)) is abstract_rule
    assert pickle.loads(pickle.dumps(abstract_rule(0.1))) == abstract_rule(0.1) != optx.sgd(0.1)
