"""Benchmarks of speed, memory and training quality.

Run each from the repository root, through make or as in `python -m benchmarks.speed`. What they
import is in `shared/`.
"""
