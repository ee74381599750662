"""Converts between the user's pytrees and the flat dicts of arrays that the rest of optx uses.

- `leaves` defines those dicts, which map a leaf's position to its array, and the paths of leaves.
- `layout` matches gradients, states and masks to the structure of the parameters.
- `boxes` sees through the wrappers that Flax puts around arrays.
- `by_path` is the public way to give leaves values by their paths.
"""
