"""Waits that Interrupt can break on every platform, and that can run the fallback's tasks.

Runs in the process that waits for workers. Each wait is cut into short slices, since on Windows an
interrupt cannot break a wait on a lock.
"""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from mpnb.base.host import Origin, host
from mpnb.base.patching import Stock

_SLICE = 0.05

# The fallback sets this. A helper runs one task in the calling thread, and says if there was one.
helpers: list[Callable[[], bool]] = []
waiting_threads: list[None] = []  # One entry for each thread that would run such a task.
# In a kernel, these are told the length of each slice that a cell waits, and of an interrupt.
on_wait: list[Callable[[Origin, float], None]] = []
on_interrupt: list[Callable[[], None]] = []


def wait_in_slices(
    is_done: Callable[[float], bool], timeout: float | None, check: Callable[[], None] | None = None
) -> bool:
    """Wait until `is_done`, and return False on a timeout. With none, run the fallback's tasks.

    `is_done(seconds)` waits for up to that long. `check` raises if waiting has become pointless.
    """
    __tracebackhide__ = True
    counted = time.monotonic()
    deadline = math.inf if timeout is None else counted + timeout
    # A task that ran here could overstay a timeout.
    runners = helpers if timeout is None else []
    if timeout is None:
        waiting_threads.append(None)
    try:
        while not is_done(0):
            has_run_one = any(run_one() for run_one in runners)
            seconds = max(0.0, min(deadline - time.monotonic(), _SLICE))
            has_finished = not has_run_one and is_done(seconds)
            now = time.monotonic()
            if origin := host.origins.get(threading.get_ident()):  # This is a cell's thread.
                for listener in on_wait:
                    listener(origin, now - counted)
            counted = now
            if has_finished:
                break
            if now >= deadline:
                return False
            if check and timeout is None and not has_run_one:
                try:
                    check()
                except Exception:
                    if is_done(0):  # It came after the last look, and before the check.
                        break
                    raise
        return True
    except KeyboardInterrupt:
        for action in on_interrupt:
            action()
        raise
    finally:
        if timeout is None:
            waiting_threads.pop()


class _SlicedCondition(threading.Condition):
    """A `Condition` that waits in slices, between which it can run the fallback's tasks."""

    check: Callable[[], None] | None = None

    def wait(self, timeout: float | None = None) -> bool:
        __tracebackhide__ = True
        own: Any = self
        waiter = threading.Lock()
        waiter.acquire()
        own._waiters.append(waiter)
        state = own._release_save()
        try:
            return wait_in_slices(
                lambda seconds: waiter.acquire(True, seconds), timeout, self.check
            )
        finally:
            own._acquire_restore(state)
            with contextlib.suppress(ValueError):
                own._waiters.remove(waiter)


def make_sliced(condition: Any, check: Callable[[], None] | None = None) -> None:
    """Turn an existing `threading.Condition` into a `_SlicedCondition`, in place."""
    condition.__class__ = _SlicedCondition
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


def install_waiter(stock: Stock, futures: Any, *args: object) -> object:
    """Have `as_completed` and `wait` wait in slices, if any of their futures does."""
    waiter = stock(futures, *args)
    if any(type(future._condition) is _SlicedCondition for future in futures):
        make_sliced(waiter.event._cond)
    return waiter
