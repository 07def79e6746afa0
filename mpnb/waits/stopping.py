"""Ends the waits of a running cell that only a worker could end, once Stop has been pressed.

Acts only in the kernel's main thread. Stop arrives on another thread, which calls `note_stop`, ends
the workers, and calls `wake`. The wrappers here then raise `WorkerCrash` in the cell.
"""

from __future__ import annotations

import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from mpnb.base.errors import WorkerCrash
from mpnb.base.host import Origin, host
from mpnb.base.patching import Stock
from mpnb.system import connection_ready

_SLICE = 0.25
_MAY_BLOCK = frozenset({"get", "put", "wait", "join", "acquire"})  # Methods of managers' objects.


class _Stop:
    """What is known of the latest Stop."""

    cell: Origin | None = None  # The one that was running, until it starts another worker.
    was_raised = False  # The cell has had its error.
    sleeper: Any = None  # The `Condition` on which the main thread waits.


_stop, _lock = _Stop(), threading.Lock()


def _is_in_cell() -> bool:
    return threading.current_thread() is threading.main_thread() and not host.in_worker


def note_stop() -> None:
    """Note that Stop was pressed. `%mpnb stop` is the cell's own doing, and ends no wait."""
    if not _is_in_cell():
        _stop.cell, _stop.was_raised = host.origin, False


def note_start() -> None:
    """Forget the Stop, since there is a new worker that may end the cell's waits."""
    _stop.cell = None


def wake() -> None:
    """Wake the cell if it waits on a `Condition`. Call it once the workers have gone."""
    with _lock:
        if _stop.sleeper and _stop.cell:
            _stop.sleeper._wait_semaphore.release()


def _was_stopped() -> bool:
    return _stop.cell is host.origin and _is_in_cell()


def check() -> None:
    """Raise if this cell's workers were stopped. Call it in a wait that has got nothing so far."""
    __tracebackhide__ = True
    if _was_stopped():
        _stop.was_raised = True
        raise WorkerCrash("The workers were stopped by the user, so this wait would never end.")


def should_join_raise() -> bool:
    """Whether a `join` must raise for the Stop. If so, the Stop then counts as raised.

    It must not in the clean-up that follows another error.
    """
    if _stop.was_raised or sys.exception() or not _was_stopped():
        return False
    _stop.was_raised = True
    return True


def in_slices(attempt: Callable[[float], object], timed_out: type[Exception]) -> object:
    """Repeat `attempt(seconds)` until it does not time out, and check for Stop in between.

    This is for a wait with no timeout, which loses nothing by being tried again.
    """
    __tracebackhide__ = True
    while True:
        try:
            return attempt(_SLICE)
        except timed_out:
            pass
        check()


def join(stock: Stock, process: Any, *args: object, **kwargs: object) -> None:
    """Stand in for `Process.join`, and raise if Stop ended that process."""
    __tracebackhide__ = True
    stock(process, *args, **kwargs)
    worker = getattr(process._popen, "worker", None)
    if worker and (worker.kind, worker.ended_by) == ("process", "stop") and should_join_raise():
        raise WorkerCrash(f"{worker.name} was stopped by the user before {worker.task} finished.")


def wait(stock: Stock, condition: Any, timeout: float | None = None) -> object:
    """Stand in for `Condition.wait`, and raise after Stop.

    `Event.wait`, `Barrier.wait` and `JoinableQueue.join` all come to this.
    """
    __tracebackhide__ = True
    if not _is_in_cell():
        return stock(condition, timeout)
    with _lock:
        _stop.sleeper = condition
    try:
        if _was_stopped() and (timeout is None or timeout > _SLICE):
            timeout = _SLICE
        was_notified = stock(condition, timeout)
    finally:
        with _lock:
            _stop.sleeper = None
    if _was_stopped():
        condition._wait_semaphore.acquire(False)  # In case `wake` came just too late.
    if timeout != 0:
        check()
    return was_notified


def _is_plain_queue(proxy: Any) -> bool:
    registry = getattr(proxy._manager, "_registry", {})
    return registry.get(proxy._token.typeid, [None])[0] is queue.Queue


def call_method(
    stock: Stock, proxy: Any, methodname: str, *args: object, **kwargs: object
) -> object:
    """Stand in for a manager proxy's `_callmethod`, so that Stop can end a blocking call."""
    __tracebackhide__ = True
    if methodname not in _MAY_BLOCK or not _is_in_cell():
        return stock(proxy, methodname, *args, **kwargs)
    if methodname == "get" and not any(args) and not kwargs and _is_plain_queue(proxy):
        # Left waiting, the manager would take the next item for no one.
        return in_slices(lambda seconds: stock(proxy, "get", (True, seconds)), queue.Empty)
    if not hasattr(proxy._tls, "connection"):
        proxy._connect()
    connection = proxy._tls.connection

    def receive() -> object:
        __tracebackhide__ = True
        while not connection_ready(connection, _SLICE):
            if _was_stopped():
                del proxy._tls.connection  # Or its next call would get this one's answer.
                connection.close()
                check()
        return type(connection).recv(connection)

    connection.recv = receive
    try:
        return stock(proxy, methodname, *args, **kwargs)
    finally:
        del connection.recv
