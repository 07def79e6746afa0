"""Handles of the operating system inside a pickle: locks, pipes, files and shared memory.

Stock multiprocessing hands these over once, and only while it starts a process. Here they travel
beside the bytes, so that they can reach a living worker, and the same bytes can reach several.
"""

from __future__ import annotations

import _multiprocessing
import ctypes
import glob
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from typing import TYPE_CHECKING, Any

from mpnb.base.host import host
from mpnb.system import Handle, map_memory
from mpnb.system.janitor import janitor

if TYPE_CHECKING:
    from mpnb.serialize.pickler import Pickler

_unpacking = threading.local()


class Call:
    """Arrives as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.reduction = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduction


class Lender:
    """Collects handles. multiprocessing's own reducers take it for the `Popen` of a new process."""

    def __init__(self) -> None:
        self.handles: list[Handle] = []

    def lend(self, handle: Handle) -> Call:
        self.handles.append(handle)
        return Call(_claim, len(self.handles) - 1)

    def duplicate_for_child(self, value: int) -> Call:
        return Call(_detach, self.lend(Handle.duplicate(value)))

    def DupFd(self, duplicate: Call) -> Any:
        return duplicate.reduction[1][0]


def _claim(index: int) -> Handle:
    return Handle.duplicate(_unpacking.handles[index].value)


def _detach(handle: Any) -> int:
    return int(handle.detach())


def with_handles(handles: Sequence[Handle], load: Callable[..., Any], *arguments: Any) -> Any:
    """Unpickle with the handles that came beside the bytes."""
    outer = getattr(_unpacking, "handles", ())
    _unpacking.handles = handles
    try:
        return load(*arguments)
    finally:
        _unpacking.handles = outer


def lend_once(handle: Handle) -> Call:
    """For a queue or a pipe, which carry only bytes. The kernel holds the handle until it is
    claimed, so what a worker sent is still there after the worker has gone."""
    return Call(_redeem, hold(handle))


def hold(handle: Handle) -> Any:
    if host.ask:
        return host.ask("hold", handle)
    if sys.platform == "win32":
        return reduction.DupHandle(handle.value, 0xF001F)  # All access to shared memory.
    else:
        from multiprocessing import resource_sharer, util

        janitor.watch(glob.escape(util.get_temp_dir()))  # For the socket that hands it over.
        return resource_sharer.DupFd(handle.value)


def _redeem(ticket: Any) -> Handle:
    return Handle(ticket.detach())


def reduce_connection(pickler: Pickler, connection: Any) -> Any:
    flags = connection.readable, connection.writable
    if connection.closed:
        return _make_connection, (type(connection), None, *flags)
    if pickler.is_queue_item:
        return NotImplemented
    lent = pickler.lend(Handle.duplicate(connection.fileno()))
    return _make_connection, (type(connection), lent, *flags)


def _make_connection(cls: Any, handle: Handle | None, readable: bool, writable: bool) -> Any:
    connection = cls(handle.detach() if handle else 0, readable, writable)
    if handle is None:
        connection._handle = None
    return connection


def reduce_socket(pickler: Pickler, socket: Any) -> Any:
    if pickler.is_queue_item or type(socket).__module__ != "socket":
        return NotImplemented
    if not pickler.is_state and sys.platform == "win32":
        return NotImplemented
    lent = pickler.lend(Handle.duplicate(socket.fileno()))
    return _make_socket, (type(socket), socket.family, socket.type, lent, socket.gettimeout())


def _make_socket(cls: Any, family: int, kind: int, handle: Handle, timeout: float | None) -> Any:
    socket = cls(family, kind, 0, handle.detach())
    socket.settimeout(timeout)
    return socket


_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # By semaphore.


def make_lock(stock: Any, lock: Any, kind: int, value: int, maximum: int, *, ctx: Any) -> None:
    stock(lock, kind, value, maximum, ctx=ctx)
    if sys.platform == "linux" and lock._semlock.name is None:
        _keep_reachable(lock, kind, value, maximum)
    _locks[id(lock._semlock)] = lock


def reduce_semaphore(_pickler: Pickler, semaphore: Any) -> Any:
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


def reduce_lock(pickler: Pickler, lock: Any) -> Any:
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
