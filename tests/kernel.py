"""A real Jupyter kernel of this interpreter, for tests and benchmarks."""

import ast
import contextlib
import ctypes
import importlib.util
import os
import queue
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

# Users' kernels have neither, and each hides faults in how workers' output arrives.
MASKING_VARIABLES = {"PYTHONUNBUFFERED", "PYTEST_CURRENT_TEST"}
METHODS = ["spawn"] if sys.platform == "win32" else ["spawn", "forkserver", "fork"]
UNDER_WINE = sys.platform == "win32" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
TIMEOUT = int(os.environ.get("MPNB_TEST_TIMEOUT", "150"))
# Names that most tests' cells use. It avoids the imports that would start a warm process.
PRELUDE = """
import os, signal, sys, threading, time
from pathlib import Path
import mpnb
mp = __import__("multiprocessing")
Executor = __import__("concurrent.futures").futures.__getattr__("ProcessPoolExecutor")
KERNEL = os.getpid()

def until(condition, timeout=100):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value

def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError("it raised nothing")

def stick(marker="stuck"):
    Path(marker).touch()
    while True:
        time.sleep(0.05)

def codes():
    return sorted({finding["code"] for finding in mpnb.status()["findings"]})
"""

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


def wait_until(condition, timeout=30):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def user_environment(scratch):
    variables = {k: v for k, v in os.environ.items() if k not in MASKING_VARIABLES}
    return variables | {"IPYTHONDIR": str(Path(scratch, "ipython"))}


def end_leftovers(processes):
    """Give the shell's own clean-up time to work, and end whatever remains."""
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not any(map(running, processes)), timeout=3)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


@dataclass
class Cell:
    """What one execution gave. Output that comes after it ended is added as it is read."""

    id: str
    output: str = ""
    error: str = ""
    traceback: str = ""
    displays: list = field(default_factory=list)
    done: bool = False


class Shell:
    """What a kernel and terminal IPython have in common: a `process`, `run` and `close`."""

    def set_up(self, method, load):
        if method:
            self.run(f"__import__('multiprocessing').set_start_method({method!r}, force=True)")
        if load:
            self.run("%load_ext mpnb")

    def wait_until_warm(self):
        warm = '__import__("sys").modules["mpnb.workers.warm"].warm'
        self.run(f"assert {warm}.prepare() or {warm}.settled.wait({TIMEOUT})")

    def descendants(self):
        try:
            return [child for child in self.process.children(recursive=True) if running(child)]
        except psutil.Error:
            return []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Kernel(Shell):
    """Starts in an empty folder. With a `method`, sets that start method and loads mpnb."""

    def __init__(self, method="spawn", *, load=True, env=None, python=sys.executable, wrapper=()):
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.folder = Path(self._scratch.name, "work")
        self.folder.mkdir()
        self._cells = {}
        self.manager = KernelManager(transport="tcp" if os.name == "nt" else "ipc")
        argv = [*wrapper, str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=argv, language="python")
        if self.manager.transport == "ipc":
            self.manager.ip = str(Path(self._scratch.name, "kernel"))
        variables = user_environment(self._scratch.name) | (env or {})
        quiet = subprocess.DEVNULL
        self.manager.start_kernel(cwd=self.folder, env=variables, stdout=quiet, stderr=quiet)
        self.process = psutil.Process(self.manager.provisioner.pid)
        self.client = self.manager.client()
        self.client.start_channels()
        try:
            self.client.wait_for_ready(timeout=TIMEOUT)
            self.set_up(method, load)
        except BaseException:
            self.close()
            raise

    def start(self, code, **options):
        """Send a cell without waiting for it."""
        options = {"allow_stdin": False, "stop_on_error": False, **options}
        cell = Cell(self.client.execute(textwrap.dedent(code).strip("\n"), **options))
        self._cells[cell.id] = cell
        return cell

    def read(self, timeout=0.2):
        """File one published message under its cell."""
        try:
            message = self.client.get_iopub_msg(timeout=timeout)
        except queue.Empty:
            assert self.manager.is_alive(), "the kernel died"
            return
        cell = self._cells.get(message["parent_header"].get("msg_id"))
        kind, content = message["msg_type"], message["content"]
        if cell is None:
            return
        if kind == "stream":
            cell.output += content["text"]
        elif kind in ("display_data", "execute_result"):
            cell.displays.append(content["data"])
        elif kind == "error":
            cell.traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
        elif kind == "status" and content["execution_state"] == "idle":
            cell.done = True

    def finish(self, cell, timeout=TIMEOUT):
        deadline = time.monotonic() + timeout
        while not cell.done:
            assert time.monotonic() < deadline, f"the cell hangs; it printed:\n{cell.output}"
            self.read()
        while (reply := self.client.get_shell_msg(timeout=timeout))["parent_header"][
            "msg_id"
        ] != cell.id:
            pass
        content = reply["content"]
        cell.error = f"{content['ename']}: {content['evalue']}" if "ename" in content else ""
        return cell

    def run(self, code, timeout=TIMEOUT):
        """Run a cell that must succeed."""
        cell = self.finish(self.start(code), timeout)
        assert not cell.error, f"{cell.error}\n{cell.output}\n{cell.traceback}"
        return cell

    def fail(self, code, timeout=TIMEOUT):
        """Run a cell that must raise."""
        cell = self.finish(self.start(code), timeout)
        assert cell.error, f"the cell raised nothing; it printed:\n{cell.output}"
        return cell

    def value(self, expression):
        """Evaluate an expression whose repr is a literal."""
        cell = self.run(f"display({{'text/plain': repr(({expression}))}}, raw=True)")
        return ast.literal_eval(cell.displays[-1]["text/plain"])

    def wait_for_file(self, name):
        wait_until((self.folder / name).exists, TIMEOUT)
        (self.folder / name).unlink()

    def wait_for_output(self, cell, text):
        wait_until(lambda: self.read(0.01) or text in cell.output, TIMEOUT)

    def interrupt(self, code, marker="stuck"):
        """Run a cell, and interrupt it once it has made that file."""
        cell = self.start(code)
        self.wait_for_file(marker)
        self.manager.interrupt_kernel()
        return self.finish(cell)

    def close(self):
        self.client.stop_channels()
        descendants = self.descendants()
        self.manager.shutdown_kernel(now=True)
        end_leftovers(descendants)
        self._scratch.cleanup()
