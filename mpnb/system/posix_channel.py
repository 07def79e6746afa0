"""Implements `Channel` on Linux and macOS, over Unix sockets, which can carry descriptors.

A message is a header and then its bytes. Its descriptors go first, a few at a time, each lot
attached to a header whose size is -1.
"""

from __future__ import annotations

import array
import contextlib
import errno
import os
import socket
import stat
import struct
import sys
import time
from collections.abc import Sequence
from typing import Any

from mpnb.base import log, threads
from mpnb.system.posix_handle import Handle, wait_readable

_ON_MACOS = sys.platform == "darwin"
_HEADER = struct.Struct("<qII")  # The size, and the numbers of handles and of receipts.
_HANDLES_AT_ONCE = 64
_ANCILLARY = socket.CMSG_SPACE(4 * _HANDLES_AT_ONCE)
_READ_SIZE = 1 << 16
_MOST_AT_ONCE = 1 << 30  # macOS refuses to send or receive 2 GiB in one call.
# How each system says that the other end has gone, or that ours has been closed meanwhile.
_HUNG_UP = errno.EPIPE, errno.ECONNRESET, errno.ENOTCONN, errno.EPROTOTYPE, errno.EBADF
_NO_ROOM_YET = errno.EMSGSIZE, errno.ENOBUFS, errno.ETOOMANYREFS


def socket_pair() -> tuple[Handle, Handle]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        if _ON_MACOS:  # Its buffers are only 8 kB.
            for option in socket.SO_SNDBUF, socket.SO_RCVBUF:
                with log.ignoring(OSError, doing="widening a channel"):
                    end.setsockopt(socket.SOL_SOCKET, option, 1 << 18)
    return Handle(pair[0].detach()), Handle(pair[1].detach())


class _BorrowedSocket(socket.socket):
    """A socket that leaves its descriptor open when it is collected, as a `Handle` owns that."""

    def __del__(self) -> None:
        self.detach()


def _keep_until_received(handles: Sequence[Handle]) -> list[Handle]:
    """Keep a copy of each socket among these handles open until the receiver has it.

    macOS may empty a socket whose last descriptor is closed while it is in flight. Returns a
    receipt, to be sent after the handles. The copies are closed once the receiver has closed that.
    """
    sockets = [
        Handle.duplicate(h.value) for h in handles if stat.S_ISSOCK(os.fstat(h.value).st_mode)
    ]
    if not sockets:
        return []
    answer, receipt = map(Handle, os.pipe())

    def wait() -> None:
        os.read(answer.value, 1)
        for handle in answer, *sockets:
            handle.close()

    threads.start("receipt", wait, None)
    return [receipt]


class Channel:
    """One end of a message stream. One thread may send while another receives."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.peer = 0
        self._socket = _BorrowedSocket(socket.AF_UNIX, socket.SOCK_STREAM, 0, handle.value)
        self._socket.setblocking(True)
        self._buffer = b""
        self._position = 0
        self._handles: list[Handle] = []

    @staticmethod
    def pair() -> tuple[Channel, Handle]:
        """Return our end, and the handle from which the peer makes its own."""
        ours, theirs = socket_pair()
        return Channel(ours), theirs

    def send(self, data: bytes, handles: Sequence[Handle] = ()) -> None:
        """Send a message and its handles. Raises `BrokenPipeError` once the peer has gone."""
        if self.handle.value < 0:
            raise BrokenPipeError
        receipts = _keep_until_received(handles) if handles and _ON_MACOS else ()
        header = _HEADER.pack(len(data), len(handles), len(receipts))
        try:
            if handles:
                self._send_handles([*handles, *receipts])
            if len(data) < _READ_SIZE:
                self._socket.sendall(header + data)
                return
            self._socket.sendall(header)
            for start in range(0, len(data), _MOST_AT_ONCE):
                self._socket.sendall(memoryview(data)[start : start + _MOST_AT_ONCE])
        except OSError as error:
            if error.errno in _HUNG_UP:
                raise BrokenPipeError(*error.args) from None
            raise
        finally:
            for receipt in receipts:
                receipt.close()

    def _send_handles(self, handles: list[Handle]) -> None:
        """Send descriptors, and retry while there is no room.

        Where bytes would wait for the peer to make room, descriptors fail at once.
        """
        header, pause = _HEADER.pack(-1, 0, 0), 0.0005
        while handles:
            values = array.array("i", [handle.value for handle in handles[:_HANDLES_AT_ONCE]])
            try:
                sent = self._socket.sendmsg(
                    [header], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, values)]
                )
            except OSError as error:
                if error.errno not in _NO_ROOM_YET:
                    raise
                pause = min(pause * 2, 0.05)
                time.sleep(pause)
            else:
                if sent < len(header):
                    self._socket.sendall(header[sent:])
                del handles[:_HANDLES_AT_ONCE]

    def receive(self) -> tuple[bytes, list[Handle]]:
        """Wait for a whole message. Raises `EOFError` once the peer has gone."""
        size = -1
        while size < 0:
            while len(self._buffer) - self._position < _HEADER.size:
                self._buffer = self._buffer[self._position :] + self._read()
                self._position = 0
            size, count, receipts = _HEADER.unpack_from(self._buffer, self._position)
            self._position += _HEADER.size
        data = self._buffer[self._position : self._position + size]
        self._position += len(data)
        if len(data) < size:
            data = self._read_rest(data, size)
        if not count:
            return data, []
        handles, self._handles = self._handles, []
        if len(handles) < count + receipts:
            raise OSError(errno.EMFILE, "Too many open files to receive shared memory or pipes")
        self._handles = handles[count + receipts :]
        for receipt in handles[count : count + receipts]:
            receipt.close()
        return data, handles[:count]

    def _read(self) -> bytes:
        """Read the bytes that come next, and add any descriptors with them to `_handles`."""
        if self.handle.value < 0:
            raise EOFError
        try:
            data, ancillary, _, _ = self._socket.recvmsg(_READ_SIZE, _ANCILLARY)
        except OSError as error:
            if error.errno in _HUNG_UP:
                raise EOFError from None
            raise
        for _, _, packed in ancillary:
            for value in array.array("i", packed):
                os.set_inheritable(value, False)
                self._handles.append(Handle(value))
        if not data:
            raise EOFError
        return data

    def _read_rest(self, start: bytes, size: int) -> Any:
        """Read the rest of a long message straight into one buffer."""
        whole = bytearray(size)
        whole[: len(start)] = start
        rest = memoryview(whole)[len(start) :]
        with contextlib.suppress(ConnectionError):
            while rest and (count := self._socket.recv_into(rest[:_MOST_AT_ONCE])):
                rest = rest[count:]
        if rest:
            raise EOFError
        return whole

    def is_readable(self, timeout: float, *others: Handle) -> bool:
        """Wait for a message to begin, or for one of `others`. Returns whether a message has."""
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
        self.handle.keep_through_fork()  # Or a child would copy its page, to close nothing.
        self._handles.clear()
