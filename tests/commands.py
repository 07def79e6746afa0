"""Runs `python` and `mpnb` as a user would, and checks that they leave nothing behind."""

import contextlib
import json
import subprocess
import sys
import textwrap

import psutil

from mpnb.cli.kernel import kill, running
from tests.kernel import TIMEOUT, Scratch, command_of, wait_until

SPAWN = "__import__('multiprocessing').set_start_method('spawn', force=True)\n"


def notebook_text(*cells):
    """A cell is its code, or a dict of the fields that differ from a code cell's."""
    plain = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [plain | (cell if isinstance(cell, dict) else {"source": cell}) for cell in cells]
    cells = [cell | {"source": textwrap.dedent(cell["source"]).strip("\n")} for cell in cells]
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4})


class Console(Scratch):
    """An empty working folder, with a temporary folder and an IPython folder of its own."""

    def write(self, name, text):
        (path := self.work / name).parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def start(self, *arguments, python=sys.executable, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        env = self.variables | {"PYTHONIOENCODING": "utf-8"}
        return subprocess.Popen(
            [python, *arguments], cwd=self.work, env=env, encoding="utf-8", **pipes, **options
        )

    def finish(self, process, typed=""):
        try:
            out, err = process.communicate(typed, timeout=TIMEOUT * 2)
            with contextlib.suppress(AssertionError):
                wait_until(lambda: not (self.processes() or self.left()), TIMEOUT / 5)
            assert not (left := [*map(command_of, self.processes()), *self.left()]), left
        finally:
            kill(self.processes())
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def python(self, *arguments, typed="", status=0, **options):
        done = self.finish(self.start(*arguments, **options), typed)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def mpnb(self, *arguments, **options):
        return self.python("-m", "mpnb", *arguments, **options)

    def processes(self):
        """Those that were started from here."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get("IPYTHONDIR") == self.variables["IPYTHONDIR"]:
                    found += [process] * running(process)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.remove()
