"""The numerical checks and the timings that `python -m optx` runs.

They use only optx's public names, as a user's program would. The library never imports them.
"""
