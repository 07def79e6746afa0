"""A throwaway kernel of this interpreter, which leaves no process behind."""

import contextlib
import os
import queue
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

from mpnb.cli.check.findings import CannotCheck

START_SECONDS = 120
EXIT_SECONDS = 3

Reply = dict[str, Any]


class Kernel:
    def __init__(self, manager: Any, log: Path) -> None:
        self._manager, self._log, self._log_position = manager, log, 0
        self._client = manager.client()
        self._process = psutil.Process(manager.provisioner.pid)
        # Remembered, since a kernel that crashes no longer leads to them.
        self._descendants: set[psutil.Process] = set()

    def connect(self) -> None:
        self._client.start_channels(hb=False, stdin=False)
        try:
            self._client.wait_for_ready(timeout=START_SECONDS)
        except RuntimeError as error:
            reason = (self.new_stderr().strip() or str(error)).splitlines()[-1]
            raise CannotCheck(f"the kernel did not start: {reason}") from None

    def send(self, code: str, **options: Any) -> str:
        return str(self._client.execute(code, allow_stdin=False, stop_on_error=False, **options))

    def wait(
        self, request: str, seconds: float, give_up: Callable[[], object] = bool
    ) -> Reply | None:
        """The reply; None if time runs out, the kernel dies or `give_up()` says so."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self.is_alive() and not give_up():
            self._remember_descendants()
            for _ in range(1000):  # Output is of no use here, and unread it would fill memory.
                if not self._client.iopub_channel.socket.poll(0):
                    break
                self._client.iopub_channel.socket.recv_multipart()
            with contextlib.suppress(queue.Empty):
                message = self._client.get_shell_msg(timeout=0.1)
                if message["parent_header"].get("msg_id") == request:
                    return dict(message["content"])
        return None

    def is_alive(self) -> bool:
        return bool(self._manager.is_alive())

    def interrupt(self) -> None:
        self._manager.interrupt_kernel()

    def new_stderr(self) -> str:
        """The end of what the kernel and its workers have written since the last call."""
        with self._log.open("rb") as log:
            log.seek(max(self._log_position, self._log.stat().st_size - 100_000))
            text = log.read().decode(errors="replace")
            self._log_position = log.tell()
        return text

    def _remember_descendants(self) -> None:
        with contextlib.suppress(psutil.Error):
            living = {each for each in self._descendants if each.is_running()}
            self._descendants = living | set(self._process.children(recursive=True))

    def close(self) -> None:
        """Ask first, so that temporary files and shared memory are released, and then insist."""
        self._remember_descendants()
        try:
            if self.is_alive():
                self._manager.request_shutdown()
            _wait_for_exit({self._process})
            self._remember_descendants()
            with contextlib.suppress(psutil.Error):
                self._process.kill()
            # Python's resource tracker ignores this, and ends once it has tidied up after the rest.
            for process in self._descendants:
                with contextlib.suppress(psutil.Error):
                    process.terminate()
            _wait_for_exit(self._descendants)
        finally:
            self._remember_descendants()
            everyone = {self._process, *self._descendants}
            if sys.platform != "win32":
                # The kernel leads a group, which holds even those whose parent has gone.
                with contextlib.suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            for process in everyone:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            _wait_for_exit(everyone)
            self._client.stop_channels()
            self._manager.shutdown_kernel(now=True)


def _wait_for_exit(processes: set[psutil.Process]) -> None:
    deadline = time.monotonic() + EXIT_SECONDS
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.02)


@contextlib.contextmanager
def started(folder: Path) -> Iterator[Kernel]:
    with tempfile.TemporaryDirectory(prefix="mpnb-check-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        manager = KernelManager(
            # With nowhere to look for installed kernels, "python3" means this interpreter.
            kernel_name="python3",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            connection_file=str(scratch / "kernel.json"),
        )
        if sys.platform != "win32" and len(os.fsencode(name)) < 90:  # A socket's path is limited.
            manager.transport, manager.ip = "ipc", str(scratch / "kernel")
        # A colleague has neither this user's start-up files nor the extensions that they load.
        env = os.environ | {"IPYTHONDIR": str(scratch / "ipython"), "PYTHONSTARTUP": ""}
        with (scratch / "stderr").open("ab") as log, open(os.devnull, "wb") as nowhere:
            try:
                manager.start_kernel(cwd=folder, env=env, stdout=nowhere, stderr=log)
            except OSError as error:
                raise CannotCheck(f"the kernel did not start: {error}") from None
        kernel = Kernel(manager, scratch / "stderr")
        try:
            kernel.connect()
            yield kernel
        finally:
            kernel.close()
