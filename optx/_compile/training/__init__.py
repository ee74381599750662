"""The workings of `make_step`: a training step in which some gradients never exist in full.

JAX does all the differentiating. This package finds the backward loop over a model's layers in the
traced gradient, and runs it again with the optimizer's step inside.

    step.py        traces the gradient and the step, and joins them
    gradient.py    finds the gradients that arrive layer by layer, or as a few rows
    passes.py      decides what each backward pass computes, and runs it
    peaks.py       saves a pass when a clip comes before 8-bit state
    plain.py       takes the gradient and then the step, on a JAX that is too old for the rest
"""
