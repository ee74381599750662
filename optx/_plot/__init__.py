"""The implementation of `optx.plot`.

`logs` reads the user's log into series of numbers. `history` and `panels` each lay out one kind of
plot, from the pieces in `drawing`.
"""
