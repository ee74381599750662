"""What installing optx and running its tests ask of a machine."""

import ast
import os
import pathlib
import re
import subprocess
import sys
import tomllib

import pytest

ROOT = pathlib.Path(__file__).parents[1]


def test_every_package_that_optx_imports_is_listed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = project["dependencies"] + project["optional-dependencies"]["plot"]
    imported = set()
    for file in (ROOT / "optx").rglob("*.py"):
        names = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names.update(x.name for x in node.names)
            elif isinstance(node, ast.ImportFrom):
                names.add(node.module)
        # Optax is no dependency, so only the module that stands in for it may import it.
        imported |= names - {"optax"} if file == ROOT / "optx/compat.py" else names
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert packages - {"optx"} == {re.match(r"\w+", x)[0] for x in listed}


WITH_AN_ACCELERATOR = """
import os, jax.extend.backend
def start():
    raise RuntimeError("the accelerator was started")
jax.extend.backend.register_backend_factory("accelerator", start, priority=500, fail_quietly=False)
import tests.conftest
print(jax.device_count(), os.environ["JAX_PLATFORMS"])
"""


@pytest.mark.full
def test_the_tests_and_their_subprocesses_leave_an_accelerator_alone():
    environment = {name: x for name, x in os.environ.items() if name != "JAX_PLATFORMS"}
    command = [sys.executable, "-c", WITH_AN_ACCELERATOR]
    assert subprocess.check_output(command, cwd=ROOT, env=environment).split() == [b"4", b"cpu"]
