"""`carry_over`, which keeps an optimizer's state across a change of chain, model or library.

Read the modules in this order:

- `carry_over` is the public function. It calls the others, and copies the arrays.
- `parts` splits each state into records, Optax's named tuples and loose arrays.
- `matching` finds the old array that each new one continues.
- `from_optax` and `from_torch` translate those libraries' states.
- `torch_settings` compares torch's rates and options with the new chain.
- `succession` passes the step count from a rule to the one that replaces it.
- `problems` explains what was lost, for the error or the report.
"""
