"""Writes a queue's pickled items to its pipe and reads them back, in the kernel and in workers.

The bytes on the pipe are those of a stock `Connection`.
"""

from __future__ import annotations

import collections
import os
import pickle
import struct
import sys
from typing import Any

from mpnb.serialize.calls import Reduction
from mpnb.system import connection_ready

_LENGTH = struct.Struct("!i")  # What comes before each message of a `Connection`.
_LONG_LENGTH = struct.Struct("!Q")  # And after a length of -1, for one of 2 GB or more.
_ATOMIC = 512  # The least that POSIX writes whole, even if the writer is killed.
_PIPE_SIZE = 1 << 16


class Packed(tuple[bytes]):
    """An item that `put` has pickled."""

    __slots__ = ()

    def __reduce__(self) -> Reduction:
        return pickle.loads, tuple(self)  # In case mpnb is unloaded while it waits to be sent.


class _Writer:
    """Writes a backlog of tiny items with several in each system call.

    Longer writes fill a pipe less tightly, so this begins only once more than a pipe's worth has
    been written, which shows that there is a reader. Before that, the program may be counting on
    the pipe to hold all that it has put.
    """

    def __init__(self, connection: Any, backlog: collections.deque[Any]) -> None:
        self._connection, self._backlog, self._written = connection, backlog, 0

    def send_bytes(self, data: bytes) -> None:
        backlog, size = self._backlog, _LENGTH.size + len(data)
        parts: list[bytes] = []
        while self._written > _PIPE_SIZE and backlog and type(backlog[0]) is Packed:
            [following] = backlog[0]
            size += _LENGTH.size + len(following)
            if size > _ATOMIC:
                break
            parts += _LENGTH.pack(len(following)), backlog.popleft()[0]
        if parts:
            self._connection._check_closed()
            self._connection._send(b"".join([_LENGTH.pack(len(data)), data, *parts]))
        else:
            self._connection.send_bytes(data)
            self._written += len(data)


def prepare(items: Any) -> None:
    """Give a queue a `_Writer`. Call before its feeder thread starts.

    Windows is left out, as each write there is one message.
    """
    send = items._send_bytes
    if sys.platform != "win32" and getattr(send, "__module__", "").startswith("multiprocess"):
        items._send_bytes = _Writer(send.__self__, items._buffer).send_bytes


def take_waiting(items: Any) -> bytes | None:
    """Return the next item's pickle if it is there now, and otherwise None.

    This is a `get` that never waits, so it needs none of a wait's checks and costs what stock's
    does.
    """
    if sys.platform == "win32":
        return None
    connection, lock = items._reader, items._rlock
    if items._closed or (descriptor := connection._handle) is None:
        return None
    if not lock.acquire(False):
        return None
    try:
        if not connection_ready(connection, 0):
            return None
        if len(header := os.read(descriptor, _LENGTH.size)) < _LENGTH.size:
            header += connection._recv(_LENGTH.size - len(header)).getvalue()
        [size] = _LENGTH.unpack(header)
        if size == -1:
            [size] = _LONG_LENGTH.unpack(connection._recv(_LONG_LENGTH.size).getvalue())
        data = os.read(descriptor, size) if size <= _ATOMIC else b""
        if len(data) < size:
            data += connection._recv(size - len(data)).getvalue()
    finally:
        lock.release()
    items._sem.release()
    return data
