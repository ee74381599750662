"""The back end for a TPU.

A TPU takes a branch on the device, without the host. A branch is therefore cheap, and saves reading
the state that a step does not need. Its matrix unit multiplies in bfloat16.
"""

from optx._arrays.backends.base import Backend
from optx._arrays.branching import branch

TPU = Backend(("tpu",), cond=branch, matmul_dtype="bfloat16")
