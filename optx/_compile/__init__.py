"""Everything that reads or rewrites a jaxpr, or defines a JAX primitive.

An ordinary step needs none of this. A few features trace the step, rearrange the traced operations,
and run them again, so that no rule has to know about those features. That relies on the less stable
parts of JAX, so it is all kept here, and is imported only when a feature needs it.

    jaxprs.py     traces a function into one flat list of operations, and runs such a list
    stages.py     regroups the list by leaf, for `offload` and `fused`
    axes.py       knows along which axes each primitive treats every index alike
    cuts.py       uses that to run the list on part of a leaf, for `Rows` and `make_step`

    offload.py    orders the copies that `offload` makes
    rows.py       steps only the rows that a `Rows` names
    native/       writes, builds and calls the C++ loops of `fused`
    training/     moves the step into the backward pass, for `make_step`

    reuse.py      compiles a solver once, although it is traced on every call
    meshes.py     steers how a step is spread over a mesh
    opaque.py     stops the indices of a `Rows` from being added up
"""
