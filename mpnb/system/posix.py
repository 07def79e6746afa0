"""Implements the platform contract, which `mpnb.system` lists, on Linux and macOS."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import mmap
import os
import select
import signal
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from mpnb.base import log
from mpnb.system import transient
from mpnb.system.posix_channel import Channel, socket_pair
from mpnb.system.posix_handle import Handle, wait_readable

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

__all__ = [
    "UNKNOWN_EXIT",
    "Channel",
    "Child",
    "Flag",
    "Handle",
    "adopt_standard_streams",
    "answer_nudges",
    "append_memory",
    "as_descriptor",
    "connection_ready",
    "create_memory",
    "describe_exit",
    "end_descendants",
    "flush_native_streams",
    "lead_descendants",
    "map_memory",
    "nudge",
    "open_descriptors",
    "output_pipe",
    "parent_sentinel",
    "read_available",
    "start_detached",
    "start_python",
    "wait_readable",
]  # fmt: skip

UNKNOWN_EXIT = 255  # Someone else reaped it, or its parent had died, so its real code is lost.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Child:
    """A process of ours. Its `sentinel` becomes readable when it ends. Safe from any thread."""

    def __init__(self, pid: int, sentinel: Handle) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._sentinel = sentinel
        self._lock = threading.RLock()
        self._parent = os.getpid()

    @property
    def sentinel(self) -> int:
        return self._sentinel.value

    def _reap(self) -> int | None:
        """Return the exit code if the process has ended, without blocking."""
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:
            return UNKNOWN_EXIT
        return os.waitstatus_to_exitcode(status) if pid else None

    def poll(self) -> int | None:
        if self.returncode is None and self._parent == os.getpid():
            with self._lock:
                if self.returncode is None:
                    self.returncode = self._reap()
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = time.monotonic() + (1e9 if timeout is None else timeout)
        pause = 0.0001
        # A grandchild can hold the sentinel open, and it closes a moment before the exit.
        while self.poll() is None and (left := deadline - time.monotonic()) > 0:
            if wait_readable([self._sentinel], min(left, 0.5)) and self.poll() is None:
                time.sleep(pause)
                pause = min(pause * 2, 0.02)
        return self.returncode

    def signal(self, number: int) -> None:
        with self._lock, contextlib.suppress(ProcessLookupError):
            if self.poll() is None:
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.signal(signal.SIGTERM)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)


class Flag:
    """A sentinel that is not tied to a process: `handle` becomes readable on `set`."""

    def __init__(self) -> None:
        self.handle, self._writer = map(Handle, os.pipe())

    def set(self) -> None:
        self._writer.close()


def _launch(
    command: list[str], link: Handle, **options: Any
) -> tuple[subprocess.Popen[bytes], Handle]:
    """Start `command` with `link` and one end of a new sentinel. Also returns the other end."""
    ours, theirs = socket_pair()
    # The child inherits this mask, so an interrupt cannot reach it before it is ready for one.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        passed = [link.value, theirs.value]
        command = [*command, *map(str, passed)]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=passed, **options), ours
    finally:
        theirs.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start_python(
    command: list[str], environment: dict[str, str], link: Handle, output: Sequence[Handle] = ()
) -> Child:
    """Run `command` with two more arguments: its end of `link`, and its `parent_sentinel`."""
    streams = dict(zip(("stdout", "stderr"), (handle.value for handle in output), strict=False))
    process, sentinel = _launch(command, link, env=environment, **streams)
    process.returncode = 0  # `Child` reaps it; `subprocess` must not.
    return Child(process.pid, sentinel)


class _Orphan(Child):
    """A process that we started, but are not the parent of, so its exit code is unknown."""

    def _reap(self) -> int | None:
        if not wait_readable([self._sentinel], 0):
            return None
        with contextlib.suppress(ChildProcessError):  # In a container, orphans may come back to us.
            os.waitpid(self.pid, 0)
        return UNKNOWN_EXIT


def start_detached(command: list[str], link: Handle) -> Child:
    """Run `command` as `start_python` does, but not as a child of ours.

    `os.wait` would wait for a child, and an editor that restarts a kernel signals its whole tree.
    """
    shell = ["/bin/sh", "-c", 'trap "" HUP TERM; "$@" >/dev/null & echo $!', "mpnb"]
    process, sentinel = _launch(
        [*shell, *command],
        link,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert process.stdout
    with process:
        pid = process.stdout.readline()
    if not pid:
        raise OSError("no process could be started")
    return _Orphan(int(pid), sentinel)


def lead_descendants() -> None:
    """Leave the kernel's process group, which Jupyter interrupts as a whole, and lead a new one."""
    os.setsid()


def end_descendants(leader: int) -> None:
    """Kill the group of a process that called `lead_descendants`, whose id it keeps in use."""
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def parent_sentinel(argument: str) -> int:
    """In a new interpreter: turn its second argument into the sentinel of its parent."""
    os.set_inheritable(int(argument), False)
    return int(argument)


def _unnamed_file(on_disk: bool) -> Handle:
    if hasattr(os, "memfd_create") and not on_disk:
        with log.ignoring(OSError, doing="making memory, in whose place a file is used"):
            return Handle(os.memfd_create("mpnb"))  # The size of /dev/shm does not limit this.
    with tempfile.TemporaryFile(prefix=transient.prefix) as file:
        return Handle.duplicate(file.fileno())


def create_memory(size: int, contents: object = None, *, on_disk: bool = False) -> Handle:
    """Make `size` bytes of shared memory, holding `contents` or zeros."""
    handle = _unnamed_file(on_disk)
    if contents is None:
        os.ftruncate(handle.value, size)
    else:
        append_memory(handle, contents)
    return handle


def append_memory(handle: Handle, contents: Any) -> int:
    """Add `contents` to shared memory, and return the offset at which they can be mapped."""
    size = os.fstat(handle.value).st_size
    padding = -size % mmap.ALLOCATIONGRANULARITY
    position = offset = size + padding
    # Writing, unlike filling a mapping, reports a lack of space as an error and not a SIGBUS.
    rest = memoryview(contents).cast("B")
    while rest:
        count = os.pwrite(handle.value, rest[: 1 << 30], position)
        rest, position = rest[count:], position + count
    return offset


def map_memory(handle: Handle, size: int, *, offset: int = 0, private: bool = False) -> Any:
    """Map shared memory as a writable buffer, which is copy-on-write if `private`.

    Unlike `mmap.mmap`, this keeps no descriptor open.
    """
    flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, handle.value, offset)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    buffer = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(buffer, _libc.munmap, address, size).atexit = False
    return buffer


def output_pipe() -> tuple[Handle, Handle]:
    """Make a pipe, and return its reader, which does not block, and its writer."""
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    return Handle(reader), Handle(writer)


def read_available(reader: Handle) -> bytes | None:
    """Return what is waiting, without blocking, or None at the end of the stream."""
    try:
        return os.read(reader.value, 1 << 16) or None
    except BlockingIOError:
        return b""
    except OSError:
        return None


def connection_ready(connection: Connection, timeout: float) -> bool:
    poller = select.poll()  # Several times cheaper than the connection's own `poll`.
    poller.register(connection.fileno(), select.POLLIN)
    return bool(poller.poll(timeout * 1000))


def as_descriptor(handle: Handle) -> int:
    """Turn a pipe's writer into a descriptor that the caller owns."""
    return handle.detach()


def open_descriptors() -> set[int]:
    listed = os.listdir("/dev/fd")
    # The listing's own descriptor is among them, and has been closed by now.
    return {int(name) for name in listed if os.path.lexists(f"/dev/fd/{name}")}


def adopt_standard_streams() -> None:
    """Do nothing: children inherit descriptors 0, 1 and 2 as they are."""


def flush_native_streams() -> None:
    _libc.fflush(None)


_SIGNAL_WORDS = {
    signal.SIGSEGV: "segmentation fault",
    signal.SIGBUS: "bus error",
    signal.SIGABRT: "aborted",
    signal.SIGFPE: "arithmetic fault",
    signal.SIGILL: "illegal instruction",
    signal.SIGKILL: "killed",
    signal.SIGTERM: "terminated",
    signal.SIGINT: "interrupted",
}


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    try:
        number = signal.Signals(-code)
    except ValueError:
        return f"signal {-code}"
    return f"{_SIGNAL_WORDS.get(number, 'ended by a signal')} ({number.name})"


def answer_nudges(stack_descriptor: int) -> None:
    """In a worker: write every thread's stack to this descriptor when the parent asks."""
    # SIGURG is ignored by default, so it is harmless to a worker that has not got this far.
    faulthandler.unregister(signal.SIGURG)
    faulthandler.register(signal.SIGURG, stack_descriptor, all_threads=True)


def nudge(child: Child, request: Literal["stack", "interrupt"]) -> None:
    """Ask a worker to write its stack, or interrupt it."""
    child.signal(signal.SIGURG if request == "stack" else signal.SIGINT)
