"""The catalogue: every public transformation, for the tests that run on all of them.

An entry is a function from one hyperparameter, which may be traced, to a transformation.

Each module has `PUBLIC`, with one entry under each public name, and `VARIANTS`, for options and
nestings that take another path through the code. An entry is held to the whole contract, and needs
a saved state: `python -m tests.integration.test_stored_format`. List it in `tags.py` under
each tag that describes it.
"""

from tests.catalog import released, rules, wrappers
from tests.catalog.released import signum
from tests.catalog.tags import TAGGED, tags_of
from tests.catalog.wrappers import within

__all__ = ["ALL", "NESTED", "PUBLIC", "RATE", "REPRESENTATIVES", "signum", "tags_of", "within"]

RATE = 0.1  # the hyperparameter's value, where a test has no reason to choose another

_MODULES = (released, rules, wrappers)

PUBLIC = {name: make for module in _MODULES for name, make in module.PUBLIC.items()}
NESTED = {name: make for module in _MODULES for name, make in module.VARIANTS.items()}
ALL = PUBLIC | NESTED

# `make test` runs the costly checks on these alone. Each takes a path through the core that the
# others do not, and each adds about ten seconds of processor time.
REPRESENTATIVES = (
    "adafactor",  # slots of other shapes, and a norm of each leaf
    "adamw",  # an element-wise rule, with a mask
    "guard-accumulate-master",  # a window and a float32 copy, under a guard
    "int8-state",  # state in blocks, rounded at random
    "kahan-accumulate-scale",  # compensation, loss scaling and a wrapping lookahead
    "muon",  # stacks of matrices
    "partition",  # groups, and a frozen leaf
    "prodigy",  # sums over all leaves
    "schedule_free_adamw",  # a rule with its own weights for evaluation
    "skip_nonfinite",  # the guarded recipe: clip, AdamW, lookahead and EMA
)

assert set(REPRESENTATIVES) <= ALL.keys()
assert set().union(*TAGGED.values()) <= ALL.keys(), "a tag names an entry that does not exist"
assert len(ALL) == sum(len(m.PUBLIC) + len(m.VARIANTS) for m in _MODULES), (
    "two entries share a name"
)
