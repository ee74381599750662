"""Runs every test in this folder in float64."""

import jax
import pytest


@pytest.fixture(autouse=True)
def double_precision():
    """For every thread, since a callback may run on another."""
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)
