import json
import subprocess
import sys

import pytest

from mpnb.demo import examples
from tests.kernel import Kernel, needs_torch, posix_only

pytestmark = [needs_torch, pytest.mark.timeout(600)]


def train_digits(method):
    with Kernel(method=None, load=False, env={"CUDA_VISIBLE_DEVICES": ""}) as kernel:
        for cell in json.loads(examples()["digits"].read_bytes())["cells"]:
            if cell["cell_type"] == "code":
                kernel.run("".join(cell["source"]).replace("method spawn", f"method {method}"))
        assert kernel.value("__import__('mpnb').status()['start_method']") == method
        return kernel.value("losses, accuracy")


@posix_only
def test_digits_learns_exactly_as_under_fork():
    losses, accuracy = train_digits("spawn")
    assert accuracy >= 0.95
    assert (losses, accuracy) == train_digits("fork")


@pytest.mark.parametrize("name", examples())
def test_demo_runs_to_its_end(name, tmp_path):
    command = [sys.executable, "-m", "mpnb", "demo", name]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    assert name != "digits" or "accuracy 9" in done.stdout
