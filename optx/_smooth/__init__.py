"""Quasi-Newton methods, for losses that are smooth and have no noise."""
