"""All that depends on JAX's tracing machinery. It is imported only by a feature that needs it.

    jaxprs.py               a traced function as one flat list of operations
    stages.py, schedule.py  regrouping those by leaf, for `offload` and `fused`
    axes.py, cuts.py        running them on part of a leaf, for `Rows` and `make_step`
    native/, training/      `fused` and `make_step`

The other modules hold the primitives that steer how a program is spread over a mesh.
"""
