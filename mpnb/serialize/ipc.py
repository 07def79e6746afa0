"""Pickle pipes and sockets, which stay shared with the process that gets them.

On Windows a socket cannot travel as a handle, and must be shared anew with each process. The stock
reducer does that for one reader, which is enough for a task, a result or a queue's item. State (a
global, say) may be unpickled by many workers, so only there is the socket lent through `loans`.
"""

from __future__ import annotations

import socket as sockets
import sys
from typing import TYPE_CHECKING, Any

from mpnb.serialize import loans
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Call, Reduction
from mpnb.serialize.locating import require_same_machine
from mpnb.system import Handle

if TYPE_CHECKING:
    from multiprocessing.connection import Connection


def reduce_connection(pickler: BasePickler, connection: Connection) -> Reduction:
    flags = connection.readable, connection.writable
    if connection.closed:
        return _make_connection, (type(connection), None, *flags)
    if pickler.is_queue_item:
        return NOT_IMPLEMENTED
    # On Windows a `PipeConnection` holds a pipe's handle, and any other connection holds a socket.
    if sys.platform == "win32" and type(connection).__name__ != "PipeConnection":
        if not pickler.is_state:
            return NOT_IMPLEMENTED
        borrowed = sockets.socket(fileno=connection.fileno())
        try:
            lent = _lend_socket(pickler, borrowed)
        finally:
            borrowed.detach()  # Or it would close the connection's socket as it is freed.
    else:
        lent = pickler.lend_copy(connection.fileno())
    return _make_connection, (type(connection), lent, *flags)


def _make_connection(cls: type, handle: Handle | None, readable: bool, writable: bool) -> object:
    connection = cls(handle.detach() if handle else 0, readable, writable)
    if handle is None:
        connection._handle = None
    return connection


def _lend_socket(pickler: BasePickler, socket: sockets.socket) -> Call:
    """Return a stand-in that arrives as an object whose `detach` gives the socket's number."""
    if sys.platform == "win32":
        return loans.lend(pickler, socket.dup(), _share)
    return pickler.lend_copy(socket.fileno())


def _share(socket: Any, pid: int) -> Call:
    """Share a socket with one process on Windows, where only Winsock may duplicate or close it."""
    return Call(vars(sockets)["fromshare"], socket.share(pid))


def reduce_socket(pickler: BasePickler, socket: Any) -> Reduction:
    require_same_machine()
    if pickler.is_queue_item or type(socket).__module__ != "socket":
        return NOT_IMPLEMENTED
    if not pickler.is_state and sys.platform == "win32":
        return NOT_IMPLEMENTED
    lent = _lend_socket(pickler, socket)
    return _make_socket, (type(socket), socket.family, socket.type, lent, socket.gettimeout())


def _make_socket(
    cls: type, family: int, kind: int, handle: Handle, timeout: float | None
) -> object:
    socket = cls(family, kind, 0, handle.detach())
    socket.settimeout(timeout)
    return socket
