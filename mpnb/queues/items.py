"""Wraps `put`, `get`, `send` and `recv` of queues and pipes, in the kernel and in workers.

Items are pickled with mpnb's pickler, so they may hold the notebook's classes and functions. A wait
in a cell raises if no process is left that could end it.
"""

from __future__ import annotations

import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpnb.base import threads
from mpnb.base.errors import WorkerCrash
from mpnb.base.host import Origin, host
from mpnb.base.patching import Stock
from mpnb.channel.slot import BUSY, IDLE
from mpnb.queues import feeding
from mpnb.queues.feeding import Packed
from mpnb.state.payloads import pack_queue_item
from mpnb.system import connection_ready
from mpnb.waits import stopping
from mpnb.workers.in_kernel.worker import history, living
from mpnb.workers.in_worker.bootstrap import this_worker

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_PATIENCE = 0.25  # Seconds between checks that a wait can still end.


def dumps(
    stock: Stock,
    cls: type,
    value: object,
    protocol: int | None = None,
    *args: object,
    **kwargs: object,
) -> object:
    """Replace `ForkingPickler.dumps` with mpnb's pickler."""
    __tracebackhide__ = True
    if type(value) is Packed:
        return value[0]
    if not cls.__module__.startswith("multiprocess"):  # Another engine's subclass.
        return stock(cls, value, protocol, *args, **kwargs)
    return memoryview(pack_queue_item(value, protocol))


@functools.lru_cache(16)
def _is_stock(kind: Any) -> bool:
    """Return whether this class of queue has multiprocessing's own feeder thread."""
    methods = kind._start_thread, kind._on_queue_feeder_error
    return all(method.__module__.startswith("multiprocess") for method in methods)


# The last cell to have claimed processes' output, so that each does so only once.
_claimed_by: list[Origin | None] = [None]


def _claim_output() -> None:
    """Direct the output of every `Process` and manager to the running cell.

    A process gets its work from a queue or a pipe, so what it prints next is the sender's.
    """
    if _claimed_by[0] is not host.origin and threading.current_thread() is threading.main_thread():
        _claimed_by[0] = host.origin
        for worker in list(living.values()):
            if worker.kind in ("process", "helper"):
                worker.direct_output(host.origin)


def put(
    stock: Stock, items: Any, obj: object, block: bool = True, timeout: float | None = None
) -> None:
    """Wrap `Queue.put`: pickle the item at once, and let Stop end a wait for room.

    Stock pickles later, in a thread. By then the item may have changed, and if it cannot be pickled
    it is lost.
    """
    __tracebackhide__ = True
    kind: object = type(items)
    if _is_stock(kind) and not items._closed:
        if not block and items.full():
            raise queue.Full
        obj = Packed((pack_queue_item(obj),))
        if items._thread is None:
            feeding.prepare(items)
        if living:
            _claim_output()
    if not host.in_worker and block and timeout is None and items.full():
        stopping.in_slices(functools.partial(stock, items, obj, True), queue.Full)
    else:
        stock(items, obj, block, timeout)


def _lost_process(reader: object) -> str | None:
    """Return why a process that had this pipe ended badly in this cell, if no sender is left."""
    if any(
        worker.kind == "process" or (worker.kind != "helper" and worker.slot.since)
        for worker in list(living.values())
    ):
        return None
    for worker in reversed(history.copy()):
        if worker.ended_in is not host.origin:
            break
        if worker.reach and worker.ended_by == "stop":  # Stop is meant to end any wait.
            return f"{worker.name} was stopped by the user."
        if worker.reach and worker.reach.includes(reader):
            return worker.report or (str(worker.start_error) if worker.start_error else None)
    return None


def _wait_while_a_sender_is_left(reader: Connection) -> None:
    """Wait until there is something to read, or raise `WorkerCrash` if there never can be.

    Only the kernel's main thread waits here.
    """
    __tracebackhide__ = True
    if host.in_worker or threading.get_ident() != threading.main_thread().ident:
        return
    misses = 0
    while not connection_ready(reader, _PATIENCE):
        stopping.check()
        # A thread of the notebook's could still be the sender, so only give up if there is none.
        reason = None if threads.are_others_at_work() else _lost_process(reader)
        misses = misses + 1 if reason else 0
        if misses > 2:
            raise WorkerCrash(f"No process is left that could send what this waits for.\n{reason}")


def _while_idle(wait: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Call `wait` with this worker marked idle: to wait for its next item is not to stall."""
    this_worker.slot.state = IDLE
    try:
        return wait(*args, **kwargs)
    finally:
        this_worker.slot.state = BUSY


def get(stock: Stock, items: Any, *args: object, **kwargs: object) -> object:
    """Wrap a queue's `get`, so that Stop or the death of the last sender ends the wait."""
    __tracebackhide__ = True
    if this_worker.kind == "process":
        return _while_idle(stock, items, *args, **kwargs)
    if not args and not kwargs and not getattr(items, "_closed", False):
        _wait_while_a_sender_is_left(items._reader)
    try:
        return stock(items, *args, **kwargs)
    except queue.Empty:
        blocks = args[0] if args else kwargs.get("block", True)
        if blocks:  # Stop must also end a loop of waits that have timeouts.
            stopping.check()
        raise


def get_from_queue(stock: Stock, items: object, *args: object, **kwargs: object) -> object:
    """Wrap `Queue.get` as `get` does, with a fast path for an item that is already there."""
    __tracebackhide__ = True
    kind: object = type(items)
    has_fast_path = not args and not kwargs and _is_stock(kind)
    data = feeding.take_waiting(items) if has_fast_path else None
    if data is None:
        return get(stock, items, *args, **kwargs)
    return stock.__globals__["_ForkingPickler"].loads(data)


def receive(stock: Stock, connection: Connection) -> object:
    """Wrap `Connection.recv`, so that Stop or the death of the last sender ends the wait."""
    __tracebackhide__ = True
    if this_worker.kind == "process":
        return _while_idle(stock, connection)
    if not hasattr(connection, "_mpnb_foreign") and connection.readable:
        _wait_while_a_sender_is_left(connection)
    return stock(connection)


def send(stock: Stock, connection: Connection, obj: object) -> None:
    """Wrap `Connection.send`, so that a program which may not have mpnb gets a stock pickle."""
    __tracebackhide__ = True
    if getattr(connection, "_mpnb_foreign", False):
        pickler = stock.__globals__["_ForkingPickler"]
        connection.send_bytes(pickler.dumps.__wrapped__(pickler, obj))
    else:
        _claim_output()
        stock(connection, obj)


def _is_private_address(address: object) -> bool:
    """Return whether multiprocessing made the address up, as it does for our own managers."""
    if not isinstance(address, str):
        return False
    return "pymp-" in os.path.dirname(address) or address.startswith(
        ("\\\\.\\pipe\\pyc-", "\0listener")
    )


def _marked(connection: Any, address: object) -> object:
    """Mark a connection at a real address, where a program without mpnb must get stock pickles."""
    connection._mpnb_foreign = not _is_private_address(address)
    return connection


def connect(stock: Stock, address: object, *args: object, **kwargs: object) -> object:
    """Wrap the functions behind `Client`, to mark a foreign connection."""
    return _marked(stock(address, *args, **kwargs), address)


def accept(stock: Stock, listener: Any, *args: object, **kwargs: object) -> object:
    """Wrap `Listener.accept`, to mark a foreign connection."""
    return _marked(stock(listener, *args, **kwargs), listener.address)
