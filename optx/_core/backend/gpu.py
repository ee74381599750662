"""A GPU, where a step is bound by memory and by the number of kernels.

A conditional makes XLA copy the predicate to the host and wait, so the host cannot queue the next
kernels. It also splits one fused pass over memory into several. Selects do neither.
`program/merging.py` saves kernels, and `make accelerators` counts all three.
"""

from optx._core.backend.base import Backend, select

# Its float32 products use TF32, which has the mantissa of float16.
GPU = Backend(("cuda", "rocm"), cond=select, matmul_dtype="float16")
