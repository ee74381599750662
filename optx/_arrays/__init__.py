"""Work on single arrays: arithmetic, rounding, storage, placement and the norm."""
