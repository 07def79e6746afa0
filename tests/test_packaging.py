"""Installs mpnb as a user would, away from the checkout and with no torch."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.commands import SPAWN, Console, notebook_text
from tests.kernel import Kernel

ROOT = Path(__file__).parent.parent
pytestmark = [pytest.mark.timeout(900), pytest.mark.packaging]


def output(*command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_installation(python, folder):
    with Kernel(python=python) as kernel:
        kernel.run(
            "import importlib.util, multiprocessing, mpnb, sys\nK = 3\ndef scale(x): return K * x"
        )
        assert kernel.value("multiprocessing.Pool(2).map(scale, [1, 2])") == [3, 6]
        assert kernel.value("importlib.util.find_spec('torch')") is None
        assert Path(kernel.value("mpnb.__file__")).is_relative_to(folder)
        assert Path(
            kernel.value("sys.prefix"), "share/jupyter/labextensions/mpnb/package.json"
        ).exists()
    assert "digits" in output(python.with_name("mpnb"), "demo", "--help", folder=folder)
    assert "ok, to worker" in output(python.with_name("mpnb"), "doctor", folder=folder)


def check_commands(python):
    with Console() as console:
        console.variables.pop("PYTHONPATH", None)

        def mpnb(*arguments):
            return console.python(*arguments, python=python.with_name("mpnb")).stdout

        code = "import multiprocessing\nprint(multiprocessing.Pool(1).map(lambda n: -n, [1, 2]))"
        console.write("job.ipynb", notebook_text(SPAWN, "%%time\npass", code))
        assert mpnb("run", "job.ipynb").endswith("[-1, -2]\n") and mpnb("export", "job.ipynb")
        assert console.python("job.py", python=python).stdout.endswith("[-1, -2]\n")
        assert mpnb("autoload", "on") and mpnb("autoload") == "on\n"
        ipython = "-m", "IPython", "-c", "%mpnb single"
        assert console.python(*ipython, python=python).stdout.endswith("off\n")
        assert "skipped: it needs torch" in mpnb("doctor", "--full")


def test_from_a_wheel_and_from_git(tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    output(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, folder=tmp_path)
    output(python, "-m", "pip", "install", next(tmp_path.glob("mpnb-*.whl")), folder=tmp_path)
    check_installation(python, tmp_path)
    check_commands(python)

    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("the wheel works, but there is no git repository to install from")
    output(python, "-m", "pip", "uninstall", "--yes", "mpnb", folder=tmp_path)
    output(python, "-m", "pip", "install", f"git+{ROOT.resolve().as_uri()}", folder=tmp_path)
    check_installation(python, tmp_path)
