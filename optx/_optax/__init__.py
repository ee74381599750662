"""What optx knows about Optax. It never imports Optax, which need not be installed.

- `names` has the public names that both libraries share.
- `states` recognises Optax's states, for the code that converts or edits them.
"""
