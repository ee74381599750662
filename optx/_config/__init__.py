"""Arguments: their checks, value semantics, signatures and display."""
