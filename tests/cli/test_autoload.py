"""`mpnb autoload`, always in an IPython folder of the test's own."""

import subprocess
import sys

import pytest

from mpnb import cli
from tests.kernel import TIMEOUT, Kernel


@pytest.fixture
def autoload(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))

    def run(*position, status=0):
        assert cli.main(["autoload", *position]) == status
        return "".join(capsys.readouterr())

    return run


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_on_and_off_leave_the_users_configuration_alone(autoload, tmp_path):
    (tmp_path / "profile_default/startup").mkdir(parents=True)
    (tmp_path / "profile_default/ipython_config.py").write_text("c.Mpnb.stall_after = 7")
    (tmp_path / "profile_default/startup/10-mine.py").write_text("mine = 1")
    before = files_in(tmp_path)
    assert autoload() == "off\n" and autoload("off").startswith("off")
    assert autoload("on") == autoload("on") and autoload() == "on\n"
    [added] = files_in(tmp_path).keys() - before.keys()
    autoload("off")
    assert autoload() == "off\n" and files_in(tmp_path) == before

    added.write_text("the user's own")
    assert "Rename it" in autoload("on", status=2) and autoload("off")
    assert added.read_text() == "the user's own"


def test_a_new_kernel_has_mpnb(autoload, tmp_path):
    autoload("on")
    (tmp_path / "profile_default/ipython_config.py").write_text("c.Mpnb.stall_after = 7")
    with Kernel(load=False, env={"IPYTHONDIR": str(tmp_path)}) as kernel:
        cell = kernel.run(
            "import multiprocessing\nmultiprocessing.Pool(1).apply(lambda: print('hi'))"
        )
        assert cell.output == "hi\n"
        assert kernel.value("get_ipython().run_line_magic('config', 'Mpnb.stall_after')") == 7


def test_ipython_starts_cleanly_without_mpnb(autoload, tmp_path):
    autoload("on")
    start = (
        "import sys, IPython; sys.modules['mpnb'] = None; IPython.start_ipython(['-c', 'print(1)'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", start], capture_output=True, text=True, timeout=TIMEOUT, check=True
    )
    assert (done.stdout.rpartition("\a")[2], done.stderr) == ("1\n", "")
