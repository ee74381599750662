"""`python -m optx` checks and times optx on the devices that JAX finds."""

import os
import sys

from optx._check.report import main

if __name__ == "__main__":
    # JAX would otherwise take most of a GPU's memory when it starts.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    sys.exit(main(sys.argv[1:]))
