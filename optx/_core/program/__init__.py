"""A step as a traced program, rearranged for the hardware that it is compiled for.

Links are written plainly, one after another, each over the whole tree:

    norm(g)   clip(a) clip(b)   adam(a) adam(b)   ema(a) ema(b)   hold(a) hold(b)

Under `jit`, the core traces all that once, and runs it as

    for the tree:   the norm, the clip's factor, the rate, the bias corrections, whether to skip
    for each leaf:  step(scalars, g, p, mu, nu, average)

`jaxprs.py` makes one flat list of operations, `skips.py` leaves one select for each array that a
guard protects, `stages.py` finds each leaf's function, and `run.py` calls them. No link has to say
what it needs, so users' rules and Optax's links are treated like the built-in ones.
"""
