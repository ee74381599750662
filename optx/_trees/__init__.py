"""Pytrees. Outside this package, code works on flat lists of leaves."""
