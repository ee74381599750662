"""The built-in optimizers, and the small links from which other optimizers are chained.

Nearly all are subclasses of `Rule`, which lists its arguments, names its state in `slots`, and does
the arithmetic for one array in `apply`. `_core/rule` supplies the rest: trees, schedules, masks and
storage in fewer bits. Read `adam.py` first.

In every hook, `g` is one leaf's gradient, `p` its parameter, `slots` its state, and `h` holds the
arguments, with each schedule already evaluated for this step. `h.t` counts steps from 1.
"""
