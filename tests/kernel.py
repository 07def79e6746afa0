"""A real Jupyter kernel of this interpreter, for tests and benchmarks."""

import ast
import contextlib
import ctypes
import importlib.util
import os
import re
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from mpnb.cli import kernel as driver
from mpnb.cli.kernel import running

# Users' kernels have neither, and each hides faults in how workers' output arrives.
MASKING_VARIABLES = {"PYTHONUNBUFFERED", "PYTEST_CURRENT_TEST"}
METHODS = ["spawn"] if sys.platform == "win32" else ["spawn", "forkserver", "fork"]
UNDER_WINE = sys.platform == "win32" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
TIMEOUT = int(os.environ.get("MPNB_TEST_TIMEOUT", "150"))
# The findings that rest on how busy the machine is.
ABOUT_LOAD = {
    "oversubscribed",
    "workers_slower_than_none",
    "loader_is_bottleneck",
    "slow_start",
    "stalled",
}
# Names that most tests' cells use. It avoids the imports that would start a warm process.
PRELUDE = """
import os, signal, sys, threading, time
from pathlib import Path
import mpnb
mp = __import__("multiprocessing")
Executor = getattr(__import__("concurrent.futures").futures, "ProcessPoolExecutor")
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
LET_GO = """
__import__("mpnb.monitor").monitor.stop()
__import__("sys").modules["mpnb.workers.in_kernel.worker"].history.clear()  # It has tracebacks too.
__import__("os").chdir("/")  # `%reset` fails in a folder that has been deleted.
%reset -f
%unload_ext mpnb
for name in "exc", "value", "traceback":
    vars(__import__("sys")).pop("last_" + name, None)
get_ipython().InteractiveTB.tb = None
"""
# Unloading keeps these helpers for as long as any worker lives.
COLLECT = """
import gc, multiprocessing.resource_sharer, mpnb.system.janitor, mpnb.start.in_kernel.warm
multiprocessing.active_children()  # Until then it keeps each process that was never joined.
multiprocessing.resource_sharer.stop()  # Its socket is multiprocessing's own.
gc.collect()
mpnb.start.in_kernel.warm.warm.release()
mpnb.system.janitor.janitor.dismiss_if_idle()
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


def with_path(*folders):
    """The variable that puts these on the path. MPNB_TEST_PROFILE=macos adds tests/macos."""
    profile = os.environ.get("MPNB_TEST_PROFILE")
    folders = [
        *folders,
        profile and Path(__file__).with_name(profile),
        os.environ.get("PYTHONPATH"),
    ]
    path = os.pathsep.join(map(str, filter(None, folders)))
    return {"PYTHONPATH": path} if path else {}


def command_of(process):
    with contextlib.suppress(psutil.Error, OSError):
        return " ".join(process.cmdline())
    return ""


class Scratch:
    """A shell's working folder, temporary folder and IPython folder."""

    def __init__(self):
        self._root = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.work, self.temporary = Path(self._root.name, "work"), Path(self._root.name, "t")
        self.looked_after = ["mpnb-*", "pymp-*"]
        self.work.mkdir()
        self.temporary.mkdir()
        self.variables = {k: v for k, v in os.environ.items() if k not in MASKING_VARIABLES}
        self.variables |= dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(self.temporary))
        self.variables |= with_path()
        self.variables["IPYTHONDIR"] = str(Path(self._root.name, "ipython"))

    def left(self):
        """By mpnb or by multiprocessing. Libraries keep caches there."""
        return [path for pattern in self.looked_after for path in self.temporary.glob(pattern)]

    def janitors(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if "mpnb.system.janitor" in command_of(process) and (
                    process.environ().get("IPYTHONDIR") == self.variables["IPYTHONDIR"]
                ):
                    found.append(process)
        return found

    def remove(self):
        self._root.cleanup()


def is_progress(content):
    return content.get("metadata") == {"mpnb": "progress"}


@dataclass
class Cell:
    """What one execution gave. Output that comes after it ended is added as it is read."""

    id: str = ""
    output: str = ""
    error: str = ""
    traceback: str = ""
    displays: list = field(default_factory=list)
    progress: list = field(default_factory=list)  # Whether it shows depends on the machine's speed.

    def hear(self, kind, content):
        if is_progress(content):
            self.progress.append(content["data"]["text/plain"])
        elif kind == "stream":
            self.output += content["text"]
        elif kind in ("display_data", "execute_result"):
            self.displays.append(content["data"])
        elif kind == "error":
            self.traceback = driver.plain_traceback(content)


class Shell:
    """What a kernel and terminal IPython have in common. Leaving its block checks for leaks."""

    tidy = True  # False where processes that mpnb does not look after may outlive the shell.

    def set_up(self, method, load):
        if method:
            self.run(f"__import__('multiprocessing').set_start_method({method!r}, force=True)")
        if load:
            self.run("%load_ext mpnb")

    def wait_until_warm(self):
        warm = '__import__("sys").modules["mpnb.start.in_kernel.warm"].warm'
        self.run('__import__("sys").modules["mpnb.base.deferred"].load()')
        self.run(f"assert {warm}.prepare() or {warm}.settled.wait({TIMEOUT})")

    def assert_that_nothing_outlives_it(self):
        """Only the shell is killed, and with no warning: the rest is mpnb's job."""
        descendants = self.descendants()
        # loky is left alone, and its workers keep Python's resource tracker alive.
        if any("loky" in command_of(process) for process in descendants):
            theirs = re.compile("loky|resource_tracker")
            descendants = [p for p in descendants if not theirs.search(command_of(p))]
        driver.kill([self.process])
        driver.wait_for_exit(descendants, TIMEOUT / 5)
        left = [command_of(process) for process in descendants if running(process)]
        assert not left, f"processes are left: {left}"
        with contextlib.suppress(AssertionError):  # The janitor is no descendant.
            wait_until(lambda: not self.scratch.left(), TIMEOUT / 5)
        assert not self.scratch.left(), f"files are left: {self.scratch.left()}"
        janitors = self.scratch.janitors()
        driver.wait_for_exit(janitors, TIMEOUT / 5)
        assert not any(map(running, janitors)), "the janitor is left"

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        try:
            if self.tidy and not failure:
                self.assert_that_nothing_outlives_it()
        finally:
            self.close()


class Kernel(Shell, driver.Kernel):
    """Starts in an empty folder. With a `method`, sets that start method and loads mpnb."""

    def __init__(
        self, method="spawn", *, load=True, env=None, python=sys.executable, wrapper=(), tidy=True
    ):
        self.scratch, self.tidy = Scratch(), tidy
        self.folder = self.scratch.work
        variables = self.scratch.variables | (env or {})
        super().__init__(self.folder, variables, [*wrapper, str(python)], TIMEOUT)
        try:
            self.set_up(method, load)
        except BaseException:
            self.close()
            raise

    def start(self, code, **options):
        """Send a cell without waiting for it."""
        cell = Cell()
        cell.id = self.send(textwrap.dedent(code).strip("\n"), cell.hear, **options)
        return cell

    def finish(self, cell, timeout=TIMEOUT):
        reply = self.wait(cell.id, timeout)
        assert reply or self.is_alive(), f"the kernel died:\n{self.new_stderr()}"
        assert reply, f"the cell hangs; it printed:\n{cell.output}"
        cell.error = f"{reply['ename']}: {reply['evalue']}" if "ename" in reply else ""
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

    def install(self, **modules):
        """Write these modules to a folder on the kernel's path that counts as installed."""
        (self.folder / "site-packages").mkdir(exist_ok=True)
        for name, text in modules.items():
            (self.folder / "site-packages" / f"{name}.py").write_text(textwrap.dedent(text))
        self.run("sys.path.append(os.path.abspath('site-packages'))")

    def wait_for_file(self, name):
        wait_until((self.folder / name).exists, TIMEOUT)
        (self.folder / name).unlink()

    def wait_for_output(self, cell, text):
        def arrived():
            self.read(0.01)
            return text in cell.output

        wait_until(arrived, TIMEOUT)

    def interrupt(self, code, marker="stuck"):
        """Run a cell, and interrupt it once it has made that file."""
        cell = self.start(code)
        self.wait_for_file(marker)
        self.manager.interrupt_kernel()
        return self.finish(cell)

    def descriptors(self):
        """The channels and blocks of memory that it has open. Only Linux says which they are."""
        links = set()
        # Wine shows Linux's /proc, where this pid is some other process.
        for link in Path(f"/proc/{self.process.pid}/fd").glob("*") if os.name != "nt" else ():
            with contextlib.suppress(FileNotFoundError):
                links.add((link.name, os.readlink(link)))
        return {link for link in links if link[1].startswith(("socket:", "/memfd:mpnb"))}

    @contextlib.contextmanager
    def leaving_no_descriptor(self):
        before = self.descriptors()
        yield
        if self.is_alive() and not self._publishing:
            self.run(LET_GO)
            self.scratch.looked_after.remove("pymp-*")  # Without mpnb, a kill leaves it.
            with contextlib.suppress(AssertionError):
                wait_until(lambda: self.descriptors() <= before or not self.run(COLLECT), 10)
            assert not (left := self.descriptors() - before), f"descriptors are left: {left}"

    def close(self):
        driver.kill([self.process])  # Asking would cost each test a second.
        super().close()
        self.scratch.remove()
