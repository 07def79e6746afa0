"""The platform contract on Linux and macOS."""

from __future__ import annotations

import array
import collections
import contextlib
import ctypes
import faulthandler
import mmap
import os
import resource
import select
import signal
import socket
import struct
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from mpnb.base import log
from mpnb.system.owner import Owner

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

__all__ = [
    "UNKNOWN_EXIT", "Channel", "Child", "Handle", "answer_nudges", "as_descriptor",
    "connection_ready", "create_memory", "describe_exit", "flush_native_streams", "map_memory",
    "nudge", "output_pipe", "parent_sentinel", "read_available", "start_python", "wait_readable",
]  # fmt: skip

UNKNOWN_EXIT = 255  # Someone else reaped it, or its parent had died, so its real code is lost.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

_closed_by_fork: weakref.WeakSet[Handle] = weakref.WeakSet()


class Handle(Owner):
    """Owns a descriptor. A forked child loses it, or its copy would hide an end of file."""

    _release = os.close

    def __init__(self, value: int, *, survives_fork: bool = False) -> None:
        self.value = value
        if not survives_fork:
            _closed_by_fork.add(self)
        if value > 128:
            _make_room(value)

    @classmethod
    def duplicate(cls, value: int) -> Handle:
        return cls(os.dup(value))

    def keep_through_fork(self, keep: bool = True) -> None:
        (_closed_by_fork.discard if keep else _closed_by_fork.add)(self)


def _close_after_fork() -> None:
    for handle in list(_closed_by_fork):
        handle.close()


os.register_at_fork(after_in_child=_close_after_fork)


def _make_room(descriptor: int) -> None:
    """Raise the soft limit on open files before mpnb's own descriptors use it up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != hard and 0 < soft < descriptor * 2:
        with log.ignoring(ValueError, OSError, doing="raising the limit on descriptors"):
            wanted = max(soft * 2, descriptor * 2)
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard % 2**63), hard))


def socket_pair() -> tuple[Handle, Handle]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
    return Handle(pair[0].detach()), Handle(pair[1].detach())


class _BorrowedSocket(socket.socket):
    def __del__(self) -> None:
        self.detach()


_HEADER = struct.Struct("<qI")  # The size, or -1 for handles alone, and the number of handles.
_HANDLES_AT_ONCE = 200
_ANCILLARY = socket.CMSG_SPACE(4 * _HANDLES_AT_ONCE)
_READ_SIZE = 1 << 16


class Channel:
    """One end of a message stream. One thread may send while another receives."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.peer = 0
        self._socket = _BorrowedSocket(socket.AF_UNIX, socket.SOCK_STREAM, 0, handle.value)
        self._socket.setblocking(True)
        self._buffer = b""
        self._position = 0
        self._handles: collections.deque[Handle] = collections.deque()

    @staticmethod
    def pair() -> tuple[Channel, Handle]:
        """Return our end, and the handle from which the peer makes its own."""
        ours, theirs = socket_pair()
        return Channel(ours), theirs

    def send(self, data: bytes, handles: Sequence[Handle] = ()) -> None:
        if self.handle.value < 0:
            raise BrokenPipeError
        for start in range(0, len(handles), _HANDLES_AT_ONCE):
            values = array.array("i", [h.value for h in handles[start : start + _HANDLES_AT_ONCE]])
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, values
            self._socket.sendmsg([_HEADER.pack(-1, 0)], [rights])
        header = _HEADER.pack(len(data), len(handles))
        if len(data) < _READ_SIZE:
            self._socket.sendall(header + data)
        else:
            self._socket.sendall(header)
            self._socket.sendall(data)

    def receive(self) -> tuple[bytes, list[Handle]]:
        """Wait for a whole message. Raises `EOFError` once the peer has gone."""
        size = -1
        while size < 0:
            while len(self._buffer) - self._position < _HEADER.size:
                self._buffer = self._buffer[self._position :] + self._read()
                self._position = 0
            size, count = _HEADER.unpack_from(self._buffer, self._position)
            self._position += _HEADER.size
        data = self._buffer[self._position : self._position + size]
        self._position += len(data)
        if len(data) < size:
            data = self._read_rest(data, size)
        if count > len(self._handles):
            raise OSError(24, "Too many open files to receive shared memory or pipes")
        return data, [self._handles.popleft() for _ in range(count)] if count else []

    def _read(self) -> bytes:
        if self.handle.value < 0:
            raise EOFError
        try:
            data, ancillary, _, _ = self._socket.recvmsg(_READ_SIZE, _ANCILLARY)
        except ConnectionError:
            raise EOFError from None
        for _, _, packed in ancillary:
            for value in array.array("i", packed):
                os.set_inheritable(value, False)
                self._handles.append(Handle(value))
        if not data:
            raise EOFError
        return data

    def _read_rest(self, start: bytes, size: int) -> Any:
        whole = bytearray(size)
        whole[: len(start)] = start
        rest = memoryview(whole)[len(start) :]
        with contextlib.suppress(ConnectionError):
            while rest and (count := self._socket.recv_into(rest)):
                rest = rest[count:]
        if rest:
            raise EOFError
        return whole

    def is_readable(self, timeout: float, *others: Handle) -> bool:
        """Wait for a message to begin, or for one of those handles."""
        if self._position < len(self._buffer):
            return True
        return wait_readable([self.handle, *others], timeout) and wait_readable([self.handle], 0)

    def hang_up(self) -> None:
        """Wake whoever waits at either end. What has already arrived can still be read."""
        if self.handle.value >= 0:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.detach()
        self.handle.close()
        self._handles.clear()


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


def start_python(
    command: list[str],
    environment: dict[str, str],
    link: Handle,
    output: Sequence[Handle] = (),
    *,
    detached: bool = False,
) -> Child:
    """Run `command` with two more arguments: its end of `link`, and its `parent_sentinel`."""
    ours, theirs = socket_pair()
    inherited: Any = subprocess.DEVNULL if detached else None
    stdout, stderr = [handle.value for handle in output] or [inherited, inherited]
    # The child inherits this mask, so an interrupt cannot reach it before it is ready for one.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        process = subprocess.Popen(
            [*command, str(link.value), str(theirs.value)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[link.value, theirs.value],
            start_new_session=detached,
        )
        process.returncode = 0  # `Child` reaps it; `subprocess` must not.
        return Child(process.pid, ours)
    finally:
        theirs.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def parent_sentinel(argument: str) -> int:
    os.set_inheritable(int(argument), False)
    return int(argument)


def create_memory(size: int, contents: Any = None, *, on_disk: bool = False) -> Handle:
    """Make `size` bytes of shared memory, holding `contents` or zeros."""
    if hasattr(os, "memfd_create") and not on_disk:
        handle = Handle(os.memfd_create("mpnb"))  # The size of /dev/shm does not limit this.
    else:
        with tempfile.TemporaryFile(prefix="mpnb-") as file:
            handle = Handle.duplicate(file.fileno())
    if contents is None:
        os.ftruncate(handle.value, size)
    else:
        # Writing, unlike filling a mapping, reports a lack of space as an error and not a SIGBUS.
        rest = memoryview(contents).cast("B")
        while rest:
            rest = rest[os.write(handle.value, rest[: 1 << 30]) :]
    return handle


def map_memory(handle: Handle, size: int, *, private: bool = False) -> Any:
    """Map it as a writable buffer. Unlike `mmap.mmap`, this keeps no descriptor open."""
    flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, handle.value, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    buffer = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(buffer, _libc.munmap, address, size).atexit = False
    return buffer


def output_pipe() -> tuple[Handle, Handle]:
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    return Handle(reader), Handle(writer)


def read_available(reader: Handle) -> bytes | None:
    """Return what is waiting, without blocking, or None at the end of the stream."""
    try:
        return os.read(reader.value, _READ_SIZE) or None
    except BlockingIOError:
        return b""
    except OSError:
        return None


def wait_readable(handles: Iterable[Handle], timeout: float) -> bool:
    poller = select.poll()
    for handle in handles:
        if (value := handle.value) >= 0:
            poller.register(value, select.POLLIN)
    return bool(poller.poll(timeout * 1000))


def connection_ready(connection: Connection, timeout: float) -> bool:
    poller = select.poll()  # Several times cheaper than the connection's own `poll`.
    poller.register(connection.fileno(), select.POLLIN)
    return bool(poller.poll(timeout * 1000))


def as_descriptor(handle: Handle) -> int:
    return handle.detach()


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
    # SIGURG is ignored by default, so it is harmless to a worker that has not got this far.
    faulthandler.unregister(signal.SIGURG)
    faulthandler.register(signal.SIGURG, stack_descriptor, all_threads=True)


def nudge(child: Child, request: Literal["stack", "interrupt"]) -> None:
    child.signal(signal.SIGURG if request == "stack" else signal.SIGINT)
