"""Pytrees. Outside this package, code works on dicts from a leaf's position to its array."""
