"""Let multiprocessing's locks reach a worker that is already running.

The locks of a fork context have no name, so such a worker could not find one. On Linux their
semaphores are therefore kept in tables of shared memory, many to a descriptor, and a lock is
pickled as its table and its offset.
"""

from __future__ import annotations

import _multiprocessing
import ctypes
import itertools
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any

from mpnb.base import log
from mpnb.base.patching import Stock
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.system import Handle, create_memory, map_memory

if TYPE_CHECKING:
    from mpnb.serialize.base_pickler import BasePickler

_SEMAPHORE_BYTES, _TABLE_BYTES = 64, 1 << 20

_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
# Python closes each semaphore, and only glibc is known to ignore one that it did not open.
_CAN_PLACE = hasattr(_libc, "gnu_get_libc_version")

# Each living lock, by the id of its inner semaphore.
_locks: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
# Each table's memory, by token. It is never unmapped: a bound `acquire` can outlive its lock.
_mapped: dict[bytes, Any] = {}


class _Table:
    """A piece of shared memory that holds semaphores.

    No place in it is used twice, as another process may still have the lock that was there.
    """

    def __init__(self, token: bytes, handle: Handle) -> None:
        self.token, self.handle, self.pid = token, handle, os.getpid()
        self.offsets = itertools.count(0, _SEMAPHORE_BYTES)
        handle.keep_through_fork()
        if token not in _mapped:
            _mapped[token] = map_memory(handle, _TABLE_BYTES)
        self.address = ctypes.addressof(_mapped[token])
        _tables[token] = self


_tables: weakref.WeakValueDictionary[bytes, _Table] = weakref.WeakValueDictionary()  # By token.
_filling: list[_Table] = []  # The table that new locks go in, if any. `release` clears this.


def release() -> None:
    """Stop filling the current table, so that its handle goes with its last lock."""
    _filling.clear()


def _new_place() -> tuple[_Table, int]:
    """Return a table of this process's own, and an unused offset in it."""
    for table in _filling:
        if table.pid == os.getpid() and (offset := next(table.offsets)) < _TABLE_BYTES:
            return table, offset
    _filling[:] = [_Table(os.urandom(8), create_memory(_TABLE_BYTES))]
    return _new_place()


def make_lock(stock: Stock, lock: Any, kind: int, value: int, maximum: int, *, ctx: object) -> None:
    """Replace `SemLock.__init__`: move a semaphore that has no name into a table."""
    stock(lock, kind, value, maximum, ctx=ctx)
    if _CAN_PLACE and lock._semlock.name is None:
        with log.ignoring(OSError, doing="placing a lock, which then only a fork can inherit"):
            table, offset = _new_place()
            _libc.sem_init(ctypes.c_void_p(table.address + offset), 1, value)
            _bind(lock, table, offset, kind, maximum)
    _locks[id(lock._semlock)] = lock


def _bind(lock: Any, table: _Table, offset: int, kind: int, maximum: int) -> None:
    """Make a lock use the semaphore at this place in a table."""
    # With no name, `_rebuild` takes the address of a semaphore as it is.
    lock._semlock = _multiprocessing.SemLock._rebuild(table.address + offset, kind, maximum, None)
    lock._mpnb_place = table, offset
    lock._make_methods()


def reduce_semaphore(_pickler: BasePickler, semaphore: object) -> Reduction:
    """Reduce the inner object that a lock's `acquire` and `release` are bound to, via its lock."""
    lock = _locks.get(id(semaphore))
    return NotImplemented if lock is None else (getattr, (lock, "_semlock"))


def reduce_lock(pickler: BasePickler, lock: Any) -> Reduction:
    if not hasattr(lock, "_mpnb_place") or pickler.is_queue_item:
        return NOT_IMPLEMENTED
    table, offset = lock._mpnb_place
    semaphore = lock._semlock
    lent = pickler.once(table, lambda: pickler.lend(table.handle))
    return _make_lock, (type(lock), table.token, lent, offset, semaphore.kind, semaphore.maxvalue)


def _make_lock(
    cls: type, token: bytes, handle: Handle, offset: int, kind: int, maximum: int
) -> object:
    lock: Any = object.__new__(cls)
    _bind(lock, _tables.get(token) or _Table(token, handle), offset, kind, maximum)
    lock._is_fork_ctx = False
    return lock
