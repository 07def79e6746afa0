"""Runs a `Process` as a thread of the kernel, on its own copies of what it was given."""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import sys
import threading
from multiprocessing import Pipe
from multiprocessing.connection import _ConnectionBase
from typing import TYPE_CHECKING, Any

from mpnb.base.threads import Thread
from mpnb.fallback import switch
from mpnb.namespace import ownership
from mpnb.output import tracebacks
from mpnb.serialize.calls import Reduction
from mpnb.start.in_kernel import popen
from mpnb.state.payloads import pack_copy, unpack
from mpnb.system import Handle
from mpnb.waits import waiting
from mpnb.workers import crash

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess


def stand_in_for(process: BaseProcess) -> ThreadPopen | None:
    """Start the process as a thread, if single-process mode is on and it runs the user's code."""
    users = any(map(ownership.is_users_code, [popen.target_of(process), type(process)]))
    return ThreadPopen(process) if switch.is_on() and users else None


def _with_own_pipes(value: Any) -> Any:
    """Return the value with its connections duplicated, in lists, tuples and dicts too."""
    if isinstance(value, _ConnectionBase) and not value.closed:
        return type(value)(
            Handle.duplicate(value.fileno()).detach(), value.readable, value.writable
        )
    if type(value) in (list, tuple):
        return type(value)(map(_with_own_pipes, value))
    return {k: _with_own_pipes(v) for k, v in value.items()} if type(value) is dict else value


def _copy_of(process: BaseProcess) -> object:
    """Copy the process by pickling it or, failing that, shallowly but with its own pipes.

    Both sides close their ends of a pipe, so the thread must not have the notebook's.
    """
    if payload := pack_copy(process):
        return unpack(payload.data, payload.handles, "The process")
    copy = object.__new__(type(process))
    vars(copy).update(_with_own_pipes(vars(process)))
    return copy


class ThreadPopen:
    """Takes the place of multiprocessing's `Popen`, with a thread for the process."""

    method = "thread"

    def __init__(self, process: BaseProcess) -> None:
        self.pid = os.getpid()
        self.returncode: int | None = None
        self._reader, self._writer = Pipe(duplex=False)
        self.sentinel = self._reader.fileno()
        self._ended = threading.Event()
        work = functools.partial(self._run, [_copy_of(process)])
        self._thread = Thread(process.name, work, lambda _: self._end(1))
        self._thread.runs_users_code = True
        self._thread.start()

    def _run(self, handed: list[Any]) -> None:
        exit_code = 1
        try:
            handed.pop().run()  # Nothing else holds the copy, so its pipes close as it ends.
            exit_code = 0
        except SystemExit as request:
            if isinstance(request.code, int):
                exit_code = request.code
            else:
                exit_code = 0 if request.code is None else 1
        except BaseException as error:
            _, text = tracebacks.describe(error)
            crash.last_failure[:] = [crash.Failure(self._thread.name, None, crashed=False)]
            sys.stderr.write(f"Process {self._thread.name}:\n{text}")
        finally:
            self._end(exit_code)

    def _end(self, exit_code: int) -> None:
        if not self._ended.is_set():
            self.returncode = exit_code
            self._ended.set()
            self._writer.send_bytes(b"")  # This makes the sentinel ready.

    def poll(self, _flag: int = 0) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        waiting.wait_in_slices(self._ended.wait, timeout)
        return self.returncode

    def terminate(self) -> None:
        """Raise `SystemExit` in the thread, which stops only at its next line of Python."""
        if self.returncode is None:
            self._end(-signal.SIGTERM)
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))

    kill = interrupt = terminate

    def close(self) -> None: ...

    def __reduce__(self) -> Reduction:
        return type(None), ()
