"""Pipes, sockets and multiprocessing's locks, which stay shared with the process that gets them."""

from __future__ import annotations

import _multiprocessing
import ctypes
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any

from mpnb.base.patching import Stock
from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import Reduction
from mpnb.system import Handle, map_memory

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from multiprocessing.context import BaseContext


def reduce_connection(pickler: BasePickler, connection: Connection) -> Any:
    flags = connection.readable, connection.writable
    if connection.closed:
        return _make_connection, (type(connection), None, *flags)
    if pickler.is_queue_item:
        return NotImplemented
    lent = pickler.lend(Handle.duplicate(connection.fileno()))
    return _make_connection, (type(connection), lent, *flags)


def _make_connection(cls: type, handle: Handle | None, readable: bool, writable: bool) -> Any:
    connection = cls(handle.detach() if handle else 0, readable, writable)
    if handle is None:
        connection._handle = None
    return connection


def reduce_socket(pickler: BasePickler, socket: Any) -> Any:
    if pickler.is_queue_item or type(socket).__module__ != "socket":
        return NotImplemented
    if not pickler.is_state and sys.platform == "win32":
        return NotImplemented
    lent = pickler.lend(Handle.duplicate(socket.fileno()))
    return _make_socket, (type(socket), socket.family, socket.type, lent, socket.gettimeout())


def _make_socket(cls: type, family: int, kind: int, handle: Handle, timeout: float | None) -> Any:
    socket = cls(family, kind, 0, handle.detach())
    socket.settimeout(timeout)
    return socket


_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # By semaphore.


def make_lock(
    stock: Stock, lock: Any, kind: int, value: int, maximum: int, *, ctx: BaseContext
) -> None:
    stock(lock, kind, value, maximum, ctx=ctx)
    if sys.platform == "linux" and lock._semlock.name is None:
        _keep_reachable(lock, kind, value, maximum)
    _locks[id(lock._semlock)] = lock


def reduce_semaphore(_pickler: BasePickler, semaphore: Any) -> Reduction:
    """What a lock's `acquire` and `release` are bound to."""
    lock = _locks.get(id(semaphore))
    return NotImplemented if lock is None else (getattr, (lock, "_semlock"))


def _keep_reachable(lock: Any, kind: int, value: int, maximum: int) -> None:
    """Keep a way to a fork context's semaphore, whose name multiprocessing removes at once."""
    name = lock._make_name()
    try:
        named = _multiprocessing.SemLock(kind, value, maximum, name, False)
        try:
            file = Handle(os.open(f"/dev/shm/sem.{name[1:]}", os.O_RDWR), survives_fork=True)
        finally:
            _multiprocessing.sem_unlink(name)
    except OSError:
        return  # It still works under fork.
    lock._semlock, lock._mpnb_file = named, file
    lock._make_methods()


def reduce_lock(pickler: BasePickler, lock: Any) -> Any:
    file = getattr(lock, "_mpnb_file", None)
    if file is None or pickler.is_queue_item:
        return NotImplemented
    lent = pickler.lend(Handle.duplicate(file.value))
    return _make_lock, (type(lock), lent, lock._semlock.kind, lock._semlock.maxvalue)


_semaphore_pages: dict[int, Any] = {}  # Never unmapped: a bound `acquire` can outlive its lock.


def _make_lock(cls: Any, file: Handle, kind: int, maximum: int) -> Any:
    status = os.fstat(file.value)
    if status.st_ino not in _semaphore_pages:
        _semaphore_pages[status.st_ino] = map_memory(file, status.st_size)
    lock = cls.__new__(cls)
    # With no name, `_rebuild` takes the address of a semaphore as it is.
    lock.__setstate__((ctypes.addressof(_semaphore_pages[status.st_ino]), kind, maximum, None))
    file.keep_through_fork()
    lock._mpnb_file = file
    return lock
