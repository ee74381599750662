"""Rules: arithmetic on one array, lifted to a link.

hooks.py       what a rule defines, and the `h` that its hooks get
rule.py        `Rule`, which binds those hooks to the leaves of a step
arguments.py   from a rule's arguments to each leaf's `h`
kernels.py     the hooks on one leaf, with their dtypes, storage and sharding
state.py       the record that every rule has
matrices.py, stacks.py
               the stage for Muon and SOAP, which is loaded only for a rule that has one
"""
