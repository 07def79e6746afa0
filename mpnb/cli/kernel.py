"""Drives a throwaway Jupyter kernel, which leaves no process behind."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import psutil
import zmq
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

START_SECONDS = 120
EXIT_SECONDS = 3
POLL_SECONDS = 0.1

Content = dict[str, Any]  # The content of a message in Jupyter's protocol.
Listener = Callable[[str, Content], object]  # It is called with each message's type and content.


class DidNotStart(RuntimeError):
    def __init__(self, reason: object) -> None:
        super().__init__(f"the kernel did not start: {reason}")


class Kernel:
    """A kernel in a child process, with a client connected to it.

    Messages are taken in only during `wait` and `read`, so listeners run in the caller's thread.
    """

    def __init__(
        self,
        folder: Path,
        env: Mapping[str, str] = os.environ,
        python: Sequence[str] = (sys.executable,),
        start_seconds: float = START_SECONDS,
    ) -> None:
        self._private = tempfile.TemporaryDirectory(
            prefix="mpnb-kernel-", ignore_cleanup_errors=True
        )
        private = Path(self._private.name)
        self._log, self._log_position = private / "stderr", 0
        self._listeners: dict[str, Listener] = {}
        self._replies: dict[str, Content] = {}
        self._publishing: set[str] = set()  # The requests whose listeners may get more output.
        # These are remembered, since they cannot be found from a kernel that has crashed.
        self._descendants: set[psutil.Process] = set()

        self.manager = KernelManager(connection_file=str(private / "kernel.json"))
        # The kernel is started by its command, as one called python3 may be another interpreter.
        argv = [*python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=argv, language="python")
        if sys.platform != "win32" and len(bytes(private)) < 90:  # A socket's path is limited.
            self.manager.transport, self.manager.ip = "ipc", str(private / "kernel")
        with self._log.open("ab") as log, open(os.devnull, "wb") as nowhere:
            try:
                self.manager.start_kernel(cwd=folder, env=dict(env), stdout=nowhere, stderr=log)
            except OSError as error:
                self._private.cleanup()
                raise DidNotStart(error) from None
        self.process = psutil.Process(self.manager.provisioner.pid)
        self.client = self.manager.client()
        try:
            self._connect(start_seconds)
        except BaseException:
            self.close()
            raise

    def _connect(self, seconds: float) -> None:
        # By default a reader that falls behind loses messages, even the one that ends a cell.
        self.client.context.setsockopt(zmq.RCVHWM, 0)
        self.client.start_channels(hb=False)
        try:
            self.client.wait_for_ready(timeout=seconds)
        except RuntimeError as error:
            reason = self.new_stderr().strip() or str(error)
            raise DidNotStart(reason.splitlines()[-1]) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def send(
        self, code: str, listener: Listener | None = None, *, cell_id: str = "", **options: object
    ) -> str:
        """Start a cell, and return the id of the request. Its output goes to the listener.

        A `cell_id` is what a page sends. It tells mpnb that the listener goes on showing output
        after the cell has returned, so `%mpnb wait` does not show that again.
        """
        options = {"allow_stdin": False, "stop_on_error": False, **options}
        if cell_id:
            content = {"code": code, "silent": False, "store_history": True, **options}
            session = self.client.session
            message = session.msg("execute_request", content, metadata={"cellId": cell_id})
            self.client.shell_channel.send(message)
            request = str(message["header"]["msg_id"])
        else:
            request = str(self.client.execute(code, **options))
        if listener:
            self._listeners[request] = listener
            self._publishing.add(request)
        return request

    def wait(
        self, request: str, seconds: float = math.inf, give_up: Callable[[], object] = lambda: False
    ) -> Content | None:
        """Return the reply to a request, once its listener has had all the output.

        Return None if time runs out, the kernel dies, or `give_up()` is true.
        """
        deadline, next_look = time.monotonic() + seconds, time.monotonic() + POLL_SECONDS
        while request not in self._replies or request in self._publishing:
            if not self.read() and not self.is_alive():
                return None
            if (now := time.monotonic()) > next_look:
                next_look = now + POLL_SECONDS
                self.descendants()  # This notes new processes while the kernel is still there.
                if now > deadline or give_up():
                    return None
        return self._replies.pop(request)

    def read(self, seconds: float = POLL_SECONDS) -> bool:
        """Take in the next reply and the next published message. Return whether there was one."""
        # Up to jupyter_client 7, the channels' own sockets and methods are asynchronous.
        channels = self.client.iopub_channel, self.client.shell_channel
        sockets: list[zmq.Socket[bytes]] = [
            zmq.Socket.shadow(channel.socket.underlying) for channel in channels
        ]
        published, replies = sockets
        ready, _, _ = zmq.select(sockets, [], [], seconds)
        if replies in ready:
            _, reply = self.client.session.recv(replies)
            self._replies[reply["parent_header"].get("msg_id")] = reply["content"]
        if published in ready:  # Read even if no one listens, or it would fill memory.
            _, message = self.client.session.recv(published)
            request, content = message["parent_header"].get("msg_id"), message["content"]
            if listener := self._listeners.get(request):
                listener(message["msg_type"], content)
            if content.get("execution_state") == "idle":
                self._publishing.discard(request)
        return bool(ready)

    def is_alive(self) -> bool:
        return bool(self.manager.is_alive())

    def new_stderr(self) -> str:
        """Return the end of what the kernel and its workers wrote since the last call."""
        with self._log.open("rb") as log:
            log.seek(max(self._log_position, self._log.stat().st_size - 100_000))
            text = log.read().decode(errors="replace")
            self._log_position = log.tell()
        return text

    def descendants(self) -> list[psutil.Process]:
        """Return the kernel's running descendants, and remember them.

        One that was seen before is included even if the process between it and the kernel has gone.
        """
        with contextlib.suppress(psutil.Error):
            self._descendants.update(self.process.children(recursive=True))
        self._descendants = set(filter(running, self._descendants))
        return sorted(self._descendants, key=lambda process: process.pid)

    def close(self) -> None:
        """End the kernel and all its descendants.

        They are asked first, so that temporary files and shared memory are released, and then
        killed.
        """
        self.descendants()
        try:
            if self.is_alive():
                self.manager.request_shutdown()
            wait_for_exit([self.process])
            descendants = self.descendants()
            kill([self.process])
            # Python's resource tracker ignores this, and ends once it has tidied up after the rest.
            for process in descendants:
                with contextlib.suppress(psutil.Error):
                    process.terminate()
            wait_for_exit(descendants)
        finally:
            everyone = [self.process, *self.descendants()]
            if sys.platform != "win32":
                # The kernel leads a group, which holds even those whose parent has gone.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.process.pid, signal.SIGKILL)
            kill(everyone)
            wait_for_exit(everyone)
            self.client.stop_channels()
            self.manager.shutdown_kernel(now=True)
            self._private.cleanup()


def plain_traceback(error: Content) -> str:
    """Return the traceback of an `error` message, without its colours."""
    return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error["traceback"]))


def running(process: psutil.Process) -> bool:
    """Whether the process exists and is not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def wait_for_exit(processes: Sequence[psutil.Process], seconds: float = EXIT_SECONDS) -> None:
    """Wait until none of the processes is running, or time runs out.

    `psutil.wait_procs` would go on waiting for a zombie that is not our child.
    """
    deadline = time.monotonic() + seconds
    while any(map(running, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
