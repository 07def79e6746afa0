"""The template: a clean process with the notebook's libraries imported, which forks each worker.

Linux only. The template runs none of the user's code, and must have no other thread and no open
GPU, so that it is safe to fork. Spares use this file's functions for importing ahead too. Only
`read_pid` and `Forked` run in the kernel.

A worker is the template's child, so the kernel cannot reap it. Instead each `Fork` request brings
one end of a socket, the sentinel, to which the template writes the child's pid and later its exit
code.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import struct
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from mpnb.base import log
from mpnb.channel import messaging
from mpnb.start import dormant_handlers
from mpnb.state import imports, settings, surroundings
from mpnb.state.containers.unpacked import KeepContainers
from mpnb.state.modules import import_hook, outlines
from mpnb.system import UNKNOWN_EXIT, Channel, Child, Handle, wait_readable
from mpnb.system.quick_imports import quick_imports
from mpnb.workers import environment
from mpnb.workers.messages import CompareImports, Fork, ImportsCompared, Preload, Preloaded

_STATUS = struct.Struct("<i")
_REPORT_SECONDS = 0.25  # How long the template has to report an exit before the kernel does.
_FORK_SAFE_THREADS = ("jemalloc",)


def answer_preload(channel: Channel, request: Preload) -> None:
    messaging.send(channel, Preloaded(_preload(request)))


def answer_comparison(channel: Channel, request: CompareImports) -> None:
    """Reply with how this process's imports differ from the kernel's outlines of them."""
    differences = {}
    with log.ignoring(Exception, doing="comparing imports"):  # Then a worker does it.
        differences = outlines.compare(request.outlines, {})
    messaging.send(channel, ImportsCompared(differences))


def _preload(request: Preload) -> str | None:
    """Import the requested modules, with the kernel's path, variables and working folder.

    If the process must stay safe to fork, stop at the first module that makes it unsafe, and return
    its name.
    """
    sys.path[:] = request.path
    modules = request.modules
    os.environ.update(request.variables)
    surroundings.of_parent = request.surroundings
    with contextlib.suppress(OSError):
        os.chdir(request.folder)
    with quick_imports(request.bundle), frozen_afterwards(), import_hook.importing_all(modules):
        for name in modules:
            if name not in sys.modules:
                with _silenced(), dormant_handlers.collected():
                    imports.import_ahead(name)
                if request.must_stay_forkable and not _is_safe_to_fork():
                    return name
        if "numpy" in sys.modules or "torch" in sys.modules:
            imports.import_quietly("numpy.random")  # It loads on first use, in every worker.
            environment.native_thread_pools()
    leave_folder()
    if request.must_stay_forkable:
        dormant_handlers.replace_all(is_template=True)
        settings.note_template()
    return None


def leave_folder() -> None:
    """Move to the root folder, as Windows cannot remove or rename one that a process is in."""
    os.chdir(os.path.abspath(os.sep))


@contextlib.contextmanager
def frozen_afterwards() -> Iterator[None]:
    """Turn the garbage collector off for the block, then freeze every object.

    Imports make many objects and little garbage, so collecting only slows them.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # A collection in a child would otherwise copy every page that holds an object.
        gc.enable()


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Discard the block's output. The notebook has already seen what an import prints."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(os.devnull, "wb") as nowhere:
        for descriptor in saved:
            os.dup2(nowhere.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def _other_threads() -> list[str]:
    """Name this process's other threads, native ones too, but for those known to be fork-safe."""
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if task.name != str(os.getpid()):
                names.append((task / "comm").read_text())
    return [name for name in names if not name.startswith(_FORK_SAFE_THREADS)]


def _is_safe_to_fork() -> bool:
    """Whether this process has a single thread and has opened no GPU."""
    if threading.active_count() > 1:
        return False
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(
                ("/dev/nvidia", "/dev/kfd", "/dev/dxg")
            ):
                return False
    if _other_threads():  # OpenBLAS ends its own when a fork begins, so try one.
        if (pid := _fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
    # pandas imports numexpr where it is installed, which starts its threads again in a child.
    numexpr = sys.modules.get("numexpr")
    count = numexpr.get_num_threads() if numexpr else 0
    return len(_other_threads()) <= (count if count > 1 else 0)


def _fork() -> int:
    """Fork, without Python's warning about forking a process that has threads."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def serve(channel: Channel) -> tuple[Channel, int]:
    """Answer the kernel's requests until it hangs up and the last child has ended.

    Returns only in a newly forked worker, with its channel and its parent's sentinel.
    """
    # A child's exit writes to this pipe, which ends the wait for a request.
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.set_blocking(writer, False)
    wakeups = [Handle(reader), Handle(writer)]  # As `Handle`s, both are closed in each child.
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    children: dict[int, Handle] = {}  # The sentinel of each, by pid.
    while channel.handle.value >= 0 or children:
        has_request = channel.is_readable(3600, wakeups[0])
        with contextlib.suppress(BlockingIOError):
            os.read(reader, 4096)
        _report_exits(children)
        if not has_request:
            continue
        try:
            message = messaging.receive(channel)
            if isinstance(message, Preload):
                answer_preload(channel, message)
            elif isinstance(message, CompareImports):
                answer_comparison(channel, message)
            elif isinstance(message, KeepContainers):
                message.apply()
            elif isinstance(message, Fork):
                pid = _fork_worker(message.channel, message.sentinel, message.output)
                if pid == 0:
                    return Channel(message.channel), message.sentinel.detach()
                children[pid] = message.sentinel
                _write_number(message.sentinel, pid)
            del message
        except (EOFError, OSError):
            # Dismissed. Stay for the children, as loader workers would end if their parent did.
            channel.close()
    os._exit(0)


def _fork_worker(channel: Handle, sentinel: Handle, output: list[Handle]) -> int:
    """Fork, and give the child its own ends and output. Returns what `os.fork` does."""
    for handle in channel, sentinel, *output:
        handle.keep_through_fork()
    if pid := _fork():
        sentinel.keep_through_fork(False)
        return pid
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    channel.keep_through_fork(False)
    for descriptor, handle in enumerate(output, 1):
        os.dup2(handle.value, descriptor)
        handle.close()
    return 0


def _report_exits(children: dict[int, Handle]) -> None:
    for pid in list(children):
        reaped, status = os.waitpid(pid, os.WNOHANG)
        if reaped:
            sentinel = children.pop(pid)
            _write_number(sentinel, os.waitstatus_to_exitcode(status))
            sentinel.close()


def _write_number(sentinel: Handle, number: int) -> None:
    """Tell the kernel a child's pid, or later its exit code."""
    with contextlib.suppress(ConnectionError):  # The kernel no longer wants it.
        os.write(sentinel.value, _STATUS.pack(number))


def read_pid(sentinel: Handle, patience: float) -> int:
    """In the kernel: wait up to `patience` seconds for the template to report a child's pid."""
    if not wait_readable([sentinel], patience):
        raise TimeoutError
    if not (data := os.read(sentinel.value, _STATUS.size)):
        raise EOFError
    return int(_STATUS.unpack(data)[0])


class Forked(Child):
    """In the kernel: a child of the template, which writes its exit code to the sentinel."""

    _unreported_since: float | None = None

    def _reap(self) -> int | None:
        if not wait_readable([self._sentinel], 0):
            return self._reap_without_template()
        status = os.read(self.sentinel, _STATUS.size)
        return int(_STATUS.unpack(status)[0]) if status else UNKNOWN_EXIT

    def _reap_without_template(self) -> int | None:
        """Read the exit code from /proc, if the child is a zombie that goes unreported.

        The template may be stopped, or deep in an import.
        """
        try:
            fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            return None
        state, threads, status = fields[0], fields[17], fields[-1]
        if state != b"Z" or int(threads) > 1:
            return None
        self._unreported_since = self._unreported_since or time.monotonic()
        if time.monotonic() < self._unreported_since + _REPORT_SECONDS:
            return None
        Channel(self._sentinel).hang_up()  # So that the sentinel is ready too.
        # Some sandboxes always show 0. A worker's slot has the code with which it ended itself.
        return os.waitstatus_to_exitcode(int(status)) or UNKNOWN_EXIT
