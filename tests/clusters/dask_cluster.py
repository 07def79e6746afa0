"""A real `dask scheduler` with `dask worker`s on loopback, for tests and benchmarks.

Each worker has a working folder and a temporary folder of its own. Where a mount namespace can be
had, the workers also cannot see the folder that notebooks are started in.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from mpnb.cli import kernel as driver
from tests.kernel import MASKING_VARIABLES, PRELUDE, Kernel, command_of, wait_until, with_path

_HIDE = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"']


@functools.cache
def can_hide_folders():
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError):
        return subprocess.run([*_HIDE, folder, "true"], capture_output=True).returncode == 0
    return False


class DaskWorker:
    def __init__(self, process, folder):
        self.process, self.folder, self.name = process, folder, folder.name

    def children(self):
        """The mpnb workers and janitors that it has started, wherever they are now."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if "from mpnb." in command_of(process) and (
                    process.environ().get("MACHINE") == str(self.folder)
                ):
                    found.append(process)
        return found

    def files(self):
        return list((self.folder / "t").glob("mpnb-*"))

    def is_clean(self):
        return not self.children() and not self.files()

    def kill(self):
        self.process.kill()
        self.process.wait()


class DaskCluster:
    def __init__(self, workers=2, *, threads=1, host="127.0.0.1"):
        self._root = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.root, self.workers = Path(self._root.name), []
        self.notebooks = self.root / "n"
        self.notebooks.mkdir()
        file = self.root / "scheduler.json"
        options = ["--host", host, "--port", "0", "--no-dashboard", "--scheduler-file", file]
        options += ["--dashboard-address", "127.0.0.1:0"]
        self.scheduler = self._start(self.root / "scheduler", ["scheduler", *options])
        try:
            wait_until(lambda: file.exists() and file.read_text().endswith("}"), 100)
            self.address = json.loads(file.read_text())["address"]
            for _ in range(workers):
                self.add_worker(threads, wait=False)
            for worker in self.workers:
                self._wait_for(worker)
        except BaseException:
            self.close()
            raise

    def _start(self, folder, arguments, wrapper=(), python=sys.executable, env=None):
        (folder / "t").mkdir(parents=True)
        variables = {k: v for k, v in os.environ.items() if k not in MASKING_VARIABLES}
        variables |= dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(folder / "t"))
        variables |= with_path() | {"MACHINE": str(folder)} | (env or {})
        command = [*wrapper, python, "-m", "dask", *arguments]
        with open(folder / "log", "w") as log:
            return subprocess.Popen(
                command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _wait_for(self, worker):
        wait_until(lambda: "Registered to" in (worker.folder / "log").read_text(), 100)

    def add_worker(self, threads=1, *, wait=True, host="127.0.0.1", wrapper=(), **how):
        folder = self.root / f"machine-{len(self.workers)}"
        arguments = ["worker", self.address, "--nthreads", str(threads), "--name", folder.name]
        arguments += ["--no-nanny", "--no-dashboard", "--host", host, "--memory-limit", "0"]
        arguments += ["--dashboard-address", "127.0.0.1:0"]
        hiding = [*_HIDE, self.notebooks] if can_hide_folders() else []
        worker = DaskWorker(self._start(folder, arguments, [*wrapper, *hiding], **how), folder)
        self.workers.append(worker)
        if wait:
            self._wait_for(worker)
        return worker

    def new_kernel(self, method="spawn", **options):
        """A kernel whose folders the workers cannot see."""
        usual, tempfile.tempdir = tempfile.tempdir, str(self.notebooks)
        try:
            return Kernel(method, **options)
        finally:
            tempfile.tempdir = usual

    @contextlib.contextmanager
    def notebook(self, method="spawn", **options):
        """Such a kernel, that has run `PRELUDE` and has a `client`."""
        with self.new_kernel(method, **options) as kernel:
            kernel.run(PRELUDE)
            kernel.run(f"""
                from distributed import Client
                client = Client({self.address!r})

                def machine():
                    return Path(os.environ["MACHINE"]).name
            """)
            yield kernel

    def is_clean(self):
        return all(worker.is_clean() for worker in self.workers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for process in self.scheduler, *(worker.process for worker in self.workers):
            process.kill()
            process.wait()
        for worker in self.workers:
            driver.wait_for_exit(worker.children(), 10)
        self._root.cleanup()
