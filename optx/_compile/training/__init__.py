"""`make_step`: a whole training step, in which some gradients never exist in full."""
