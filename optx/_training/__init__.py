"""`make_step`: a whole training step, in which some gradients never exist in full.

marks.py      `scan_layers` and `take_rows`, and finding them again in a traced loss
tape.py       a backward pass that stops at each of them
gradient.py   the user's loss on such a tape
passes.py     what each backward pass through a stack computes of the optimizer's step
peaks.py      saving a pass for 8-bit state
layered.py    the optimizer's step, run in those passes
step.py       `make_step`, which chooses between that and the ordinary step
"""
