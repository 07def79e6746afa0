"""Waits that Interrupt can break on every platform, and that can run the fallback's tasks."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from mpnb.base.patching import Stock

_SLICE = 0.05

# The fallback's. It runs one task in the calling thread, and returns whether there was one.
helpers: list[Callable[[], bool]] = []
attendants: list[None] = []  # One entry for each thread that would run such a task.


def attend(
    is_done: Callable[[float], bool], timeout: float | None, check: Callable[[], None] | None = None
) -> bool:
    """`is_done` waits for up to so many seconds. `check` raises if waiting has become pointless."""
    __tracebackhide__ = True
    if timeout is not None:  # A task run here could overstay it.
        deadline = time.monotonic() + timeout
        while not is_done(max(0.0, min(deadline - time.monotonic(), _SLICE))):
            if time.monotonic() >= deadline:
                return False
        return True
    attendants.append(None)
    try:
        while not is_done(0):
            if not any(run_one() for run_one in helpers):
                if is_done(_SLICE):
                    break
                if check:
                    check()
        return True
    finally:
        attendants.pop()


class _Attentive(threading.Condition):
    check: Callable[[], None] | None = None

    def wait(self, timeout: float | None = None) -> bool:
        __tracebackhide__ = True
        own: Any = self
        waiter = threading.Lock()
        waiter.acquire()
        own._waiters.append(waiter)
        state = own._release_save()
        try:
            return attend(lambda seconds: waiter.acquire(True, seconds), timeout, self.check)
        finally:
            own._acquire_restore(state)
            with contextlib.suppress(ValueError):
                own._waiters.remove(waiter)


def make_attentive(condition: Any, check: Callable[[], None] | None = None) -> None:
    condition.__class__ = _Attentive
    condition.check = check


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold an interrupt back while a process is half started, or no one would ever end it."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    held: list[object] = []
    signal.signal(signal.SIGINT, lambda *_: held.append(None))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if held:
            raise KeyboardInterrupt


def install_waiter(stock: Stock, futures: Any, *args: Any) -> object:
    """For `as_completed` and `wait`."""
    waiter = stock(futures, *args)
    if any(type(future._condition) is _Attentive for future in futures):
        make_attentive(waiter.event._cond)
    return waiter
