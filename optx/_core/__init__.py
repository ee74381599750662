"""The everyday step: plan from shapes, then run on arrays.

Four files are enough to write a new link:

    link.py       what a link defines, and how several are bound in a row
    plan.py       what is known about a step before any arithmetic
    flow.py       the arrays that pass from link to link, and how an update becomes a result
    step.py       one whole step, from the caller's trees and back

The rest each do one job for those: `checker` refuses links that do not fit together,
`skipping` undoes a step that must not count, `records` and `state` describe and unpack the state,
`edge` and `rows` read the caller's trees, `foreign` runs another library's transformation, and
`eager` compiles a step that is called without `jit`. `transformation` and `chain` are the classes
that users meet, and `rule` lifts arithmetic on one array to a link.
"""
