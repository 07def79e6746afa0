"""Implements the platform contract, which `mpnb.system` lists, on Windows."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import contextlib
import ctypes
import faulthandler
import msvcrt
import os
import signal
import struct
import subprocess
import time
import weakref
from collections.abc import Iterable, Sequence
from ctypes import wintypes
from multiprocessing import connection, reduction
from typing import Any, Literal

from mpnb.base import journal, threads
from mpnb.base.errors import size_text
from mpnb.system.owner import Owner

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

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.UnmapViewOfFile.argtypes = [ctypes.c_void_p]
_kernel32.CreateEventW.restype = wintypes.HANDLE
_kernel32.CreateEventW.argtypes = [ctypes.c_void_p, wintypes.BOOL, wintypes.BOOL, wintypes.LPCWSTR]
_kernel32.CreateJobObjectW.restype = wintypes.HANDLE
_kernel32.SetEvent.argtypes = [wintypes.HANDLE]
_kernel32.CancelIoEx.argtypes = [wintypes.HANDLE, ctypes.c_void_p]

UNKNOWN_EXIT = 255
_STANDARD_INPUT = -10  # And the next two below it are output and error.
_NO_ROOM = 8, 1455  # Not enough memory, and the paging file is too small.
_TERMINATED = 0x10000  # The code by which multiprocessing knows its own `terminate`.
_READ_SIZE = 1 << 16
_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE, _BREAKAWAY_OK = 9, 0x2000, 0x800
# The peer is ending or has ended; its pipe is broken, closing or unconnected; a wait was cancelled.
_HUNG_UP = 5, 87, 109, 232, 233, 995


class Handle(Owner):
    """Owns a Windows handle."""

    _release = _winapi.CloseHandle

    def __init__(self, value: int, *, survives_fork: bool = False) -> None:
        self.value = value

    @classmethod
    def duplicate(cls, value: int) -> Handle:
        return cls(reduction.duplicate(value))

    def keep_through_fork(self, keep: bool = True) -> None:
        """Windows has no fork."""


class _BorrowedPipe(connection.PipeConnection):
    def __del__(self) -> None:
        """Leave the pipe open, as a `Handle` owns it."""


def _take(end: Any) -> Handle:
    """Take the handle out of one of multiprocessing's connections."""
    value, end._handle = end._handle, None
    return Handle(value)


class Channel:
    """One end of a message stream. To send handles, `peer` must be the pid at the other end."""

    def __init__(self, handle: Handle) -> None:
        os.set_handle_inheritable(handle.value, False)
        self.handle = handle
        self.peer = 0
        self._pipe = _BorrowedPipe(handle.value)

    @staticmethod
    def pair() -> tuple[Channel, Handle]:
        ours, theirs = connection.Pipe(duplex=True)
        return Channel(_take(ours)), _take(theirs)

    def send(self, data: bytes, handles: Sequence[Handle] = ()) -> None:
        if self.handle.value < 0:
            raise BrokenPipeError
        try:
            self._send(data, handles)
        except OSError as error:
            if self.handle.value < 0 or error.winerror in _HUNG_UP:
                raise BrokenPipeError(error.strerror) from None
            raise

    def _send(self, data: bytes, handles: Sequence[Handle]) -> None:
        """Copy the handles into the peer, then send a header with their values, and the data."""
        values = []
        if handles:
            peer = Handle(_winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, self.peer))
            values = [reduction.duplicate(handle.value, peer.value) for handle in handles]
        header = struct.pack(f"<qI{len(values)}Q", len(data), len(values), *values)
        if len(data) < _READ_SIZE:
            self._pipe.send_bytes(header + data)
            return
        self._pipe.send_bytes(header)
        whole = memoryview(data)
        for start in range(0, len(data), 1 << 24):  # One message holds less than 4 GB.
            self._pipe.send_bytes(whole[start : start + (1 << 24)])

    def receive(self) -> tuple[bytes, list[Handle]]:
        if self.handle.value < 0:
            raise EOFError
        try:
            first = self._pipe.recv_bytes()
            size, count = struct.unpack_from("<qI", first)
            handles = [Handle(value) for value in struct.unpack_from(f"<{count}Q", first, 12)]
            data: Any = first[12 + 8 * count :]
            if len(data) < size:
                data = bytearray()
                while len(data) < size:
                    data += self._pipe.recv_bytes()
        except (OSError, RuntimeError):  # A cancelled read raises the second.
            raise EOFError from None
        return data, handles

    def is_readable(self, timeout: float) -> bool:
        return connection_ready(self._pipe, timeout)

    def hang_up(self) -> None:
        """Nothing to do: no other process inherits an end, so the peer's exit breaks the pipe."""

    def close(self) -> None:
        self.handle.close()


class Child:
    """A process of ours. Its `sentinel` is signalled when it ends. Safe from any thread."""

    def __init__(self, pid: int, sentinel: Handle) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._sentinel = sentinel

    @property
    def sentinel(self) -> int:
        return self._sentinel.value

    def poll(self) -> int | None:
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = time.monotonic() + (1e9 if timeout is None else timeout)
        while self.returncode is None:
            # In slices, since Interrupt cannot break this wait.
            left = max(0.0, min(deadline - time.monotonic(), 0.1))
            if _winapi.WaitForSingleObject(self.sentinel, round(left * 1000)) == 0:
                code = _winapi.GetExitCodeProcess(self.sentinel)
                self.returncode = -signal.SIGTERM if code == _TERMINATED else code
            elif left == 0:
                break
        return self.returncode

    def terminate(self) -> None:
        if self.poll() is None:
            with contextlib.suppress(PermissionError):  # It is already on its way out.
                _winapi.TerminateProcess(self.sentinel, _TERMINATED)

    kill = terminate


class Flag:
    """A sentinel that is not tied to a process: `handle` is signalled on `set`."""

    def __init__(self) -> None:
        self.handle = Handle(_kernel32.CreateEventW(None, True, False, None))

    def set(self) -> None:
        _kernel32.SetEvent(self.handle.value)


def start_python(
    command: list[str],
    environment: dict[str, str],
    link: Handle,
    output: Sequence[Handle] = (),
    *,
    detached: bool = False,
) -> Child:
    """Run `command` with two more arguments: its end of `link`, and this process's pid."""
    base = getattr(sys, "_base_executable", sys.executable)
    if os.path.normcase(command[0]) == os.path.normcase(sys.executable) != os.path.normcase(base):
        # A virtual environment's python.exe only launches the real one, whose pid we need.
        command = [base, *command[1:]]
        environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
    os.set_handle_inheritable(link.value, True)
    streams = [msvcrt.open_osfhandle(reduction.duplicate(h.value), os.O_WRONLY) for h in output]
    stdout, stderr = streams or ([subprocess.DEVNULL] * 2 if detached else [1, 2])
    try:
        process: Any = subprocess.Popen(
            [*command, str(link.value), str(os.getpid())],
            env=environment,
            cwd=os.path.abspath(os.sep) if detached else None,  # Or it would lock the folder.
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [link.value]}),
            creationflags=subprocess.CREATE_NO_WINDOW if detached else 0,
        )
    finally:
        for stream in streams:
            os.close(stream)
    process.returncode = 0  # `Child` takes over. Or `Popen`, when freed, warns that it still runs.
    return Child(process.pid, Handle.duplicate(int(process._handle)))


def start_detached(command: list[str], link: Handle) -> Child:
    """Run `command` outside this process's tree, by way of a relay that ends at once.

    An editor restarts a kernel by killing its whole tree. The relay gives the pid as its exit code.
    """
    relay = "import subprocess, sys; sys.exit(subprocess.Popen(sys.argv[1:], close_fds=False).pid)"
    through_relay = [command[0], "-I", "-S", "-c", relay, *command]
    pid = start_python(through_relay, dict(os.environ), link, detached=True).wait() or 0
    return Child(pid, Handle(_winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, pid)))


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with names only for what is needed."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("other_basic_limits", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
        ("counters", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


def lead_descendants() -> None:
    """Join a new job, whose processes are killed as its one handle closes with this process."""
    job = wintypes.HANDLE(_kernel32.CreateJobObjectW(None, None))
    limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE | _BREAKAWAY_OK)
    size, this_process = ctypes.sizeof(limits), wintypes.HANDLE(_winapi.GetCurrentProcess())
    if _kernel32.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), size):
        _kernel32.AssignProcessToJobObject(job, this_process)


def end_descendants(leader: int) -> None:
    """They have ended with their job."""


def parent_sentinel(argument: str) -> int:
    """In a new interpreter: return a handle that is signalled when its parent ends.

    `argument` is the parent's pid, which `start_python` put last on the command line.
    """
    return _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, int(argument))


def create_memory(size: int, contents: Any = None, *, on_disk: bool = False) -> Handle:
    """Make `size` bytes of shared memory, holding `contents` or zeros.

    `on_disk` is ignored: the paging file backs it, so it already goes to disk when memory is short.
    """
    api: Any = _winapi
    access = api.PAGE_READWRITE
    handle = Handle(
        api.CreateFileMapping(api.INVALID_HANDLE_VALUE, 0, access, size >> 32, size % 2**32, "")
    )
    if contents is not None:
        memoryview(map_memory(handle, size)).cast("B")[:] = memoryview(contents).cast("B")
    return handle


def append_memory(handle: Handle, contents: Any) -> int:
    raise OSError("A mapping cannot grow. Nor need it: a process may have millions of handles.")


def map_memory(handle: Handle, size: int, *, offset: int = 0, private: bool = False) -> Any:
    """Map shared memory as a buffer.

    A `private` one is copy-on-write or, if Windows has no room for that, read-only.
    """
    api: Any = _winapi
    access = api.FILE_MAP_COPY if private else api.FILE_MAP_WRITE
    part = offset >> 32, offset % 2**32, size
    is_writable = True
    try:
        address = api.MapViewOfFile(handle.value, access, *part)
    except OSError as error:
        # Windows promises each process room for a copy of every page that it might write to.
        if not private or error.winerror not in _NO_ROOM:
            raise
        address = api.MapViewOfFile(handle.value, api.FILE_MAP_READ, *part)
        is_writable = False
        _warn_of_read_only(size)
    buffer = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(buffer, _kernel32.UnmapViewOfFile, address).atexit = False
    return buffer if is_writable else memoryview(buffer).cast("B").toreadonly()


def _warn_of_read_only(size: int) -> None:
    journal.finding(
        "shared_memory_full",
        f"Windows has no room to promise each worker its own copy of {size_text(size)} of data, "
        "so a worker can only read it. To write to it there is an error.",
        "use fewer workers, or enlarge the paging file",
        about="read-only",
    )


def output_pipe() -> tuple[Handle, Handle]:
    reader, writer = _winapi.CreatePipe(None, _READ_SIZE)
    return Handle(reader), Handle(writer)


def read_available(reader: Handle) -> bytes | None:
    try:
        waiting = _winapi.PeekNamedPipe(reader.value)[0]
        return _winapi.ReadFile(reader.value, waiting)[0] if waiting else b""
    except OSError:
        return None


def wait_readable(handles: Iterable[Handle], timeout: float) -> bool:
    """Pause briefly and return True, so that the caller polls."""
    time.sleep(min(timeout, 0.02))  # An anonymous pipe cannot be waited on.
    return True


def connection_ready(connection: Any, timeout: float) -> bool:
    try:
        return bool(connection.poll(timeout))
    except BrokenPipeError:
        return True


def as_descriptor(handle: Handle) -> int:
    return msvcrt.open_osfhandle(handle.detach(), os.O_WRONLY | os.O_NOINHERIT)


def open_descriptors() -> set[int]:
    """List the open descriptors among the first few.

    The C library gives out the lowest that is free, so those few tell of any that is left open.
    """
    found = set()
    for descriptor in range(32):
        with contextlib.suppress(OSError):
            msvcrt.get_osfhandle(descriptor)
            found.add(descriptor)
    return found


def adopt_standard_streams() -> None:
    """Tell Windows which handles descriptors 0, 1 and 2 now have, for children to inherit.

    The C library does so only in a console program, and not in pythonw.
    """
    for descriptor in 0, 1, 2:
        with contextlib.suppress(OSError):  # It is not open.
            handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
            _kernel32.SetStdHandle(_STANDARD_INPUT - descriptor, handle)


def flush_native_streams() -> None:
    ctypes.CDLL("ucrtbase").fflush(None)


_STATUS_WORDS = {
    0xC0000005: "segmentation fault (access violation, 0xC0000005)",
    0xC0000006: "bus error (in-page error, 0xC0000006)",
    0xC0000017: "out of memory (0xC0000017)",
    0xC000001D: "illegal instruction (0xC000001D)",
    0xC0000094: "arithmetic fault (0xC0000094)",
    0xC00000FD: "stack overflow (0xC00000FD)",
    0xC000012D: "out of memory (commit limit, 0xC000012D)",
    0xC0000374: "heap corruption (0xC0000374)",
    0xC0000409: "aborted (0xC0000409)",
    -signal.SIGTERM: "terminated",
}


def describe_exit(code: int) -> str:
    return _STATUS_WORDS.get(code, f"exit code {code if code < 256 else hex(code)}")


def _event(pid: int, request: str) -> Handle:
    """Open the named event by which the worker with this pid is nudged, making it if need be."""
    return Handle(_kernel32.CreateEventW(None, False, False, f"mpnb-{request}-{pid}"))


_stack_descriptor: int | None = None  # Where stacks go. None until the answering thread is started.


def answer_nudges(stack_descriptor: int) -> None:
    """In a worker: answer the parent's nudges from a thread, which is started only once."""
    global _stack_descriptor
    listening, _stack_descriptor = _stack_descriptor is not None, stack_descriptor
    if listening:
        return
    events = [_event(os.getpid(), request) for request in ("stack", "interrupt")]

    def answer() -> None:
        while True:
            handles = [event.value for event in events]
            index = _winapi.WaitForMultipleObjects(handles, False, _winapi.INFINITE)
            if index:  # That of the event which was set: 0 for "stack", and 1 for "interrupt".
                signal.raise_signal(signal.SIGINT)
            else:
                faulthandler.dump_traceback(_stack_descriptor or 2, all_threads=True)

    threads.start("nudges", answer, None)


def nudge(child: Child, request: Literal["stack", "interrupt"]) -> None:
    if child.poll() is None:
        event = _event(child.pid, request)
        _kernel32.SetEvent(event.value)
