"""Every public transformation, as a function of one hyperparameter that may be traced.

Each module has `PUBLIC`, with one entry under each public name, and `VARIANTS`, for options and
nestings that take another path through the code. An entry is held to the whole contract, and needs
a saved state: `python -m tests.integration.test_stored_format`.
"""

from tests.catalog import released, rules, wrappers
from tests.catalog.released import signum
from tests.catalog.wrappers import within

__all__ = ["ALL", "NESTED", "PUBLIC", "RATE", "signum", "within"]

RATE = 0.1  # the hyperparameter's value, where a test has no reason to choose another

_MODULES = (released, rules, wrappers)

PUBLIC = {name: make for module in _MODULES for name, make in module.PUBLIC.items()}
NESTED = {name: make for module in _MODULES for name, make in module.VARIANTS.items()}
ALL = PUBLIC | NESTED

assert len(ALL) == sum(len(m.PUBLIC) + len(m.VARIANTS) for m in _MODULES), (
    "two entries share a name"
)
