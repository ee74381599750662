import os
import pathlib
import re
import subprocess
import sys

import pytest

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def run(name, *arguments, **environment):
    command = [sys.executable, EXAMPLES / name, *arguments]
    environment |= {"XLA_FLAGS": "", "PYTHONPATH": str(EXAMPLES.parent)}
    return subprocess.check_output(command, text=True, env=os.environ | environment, timeout=300)


@pytest.mark.quick("jit")
@pytest.mark.parametrize("flags", [[], ["--pmap"]], ids=["jit", "pmap"])
def test_digits(flags, tmp_path):
    output = run("digits.py", "--plot", tmp_path / "plot.png", *flags, JAX_NUM_CPU_DEVICES="2")
    assert float(re.search(r"averaged weights: ([\d.]+)%", output)[1]) >= 97
    assert (tmp_path / "plot.png").stat().st_size > 5000


@pytest.mark.full  # test_devices.py shards the same way in one process
def test_many_hosts():
    assert "Two processes match one, and each holds 50%" in run("many_hosts.py")
