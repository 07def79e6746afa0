"""The workers that stay between calls, until they idle for too long or others are wanted."""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from mpnb.base import threads
from mpnb.base.options import options
from mpnb.base.patching import Stock
from mpnb.integrations.joblib import tasks
from mpnb.pools.in_kernel.jobs import Job
from mpnb.pools.in_kernel.scheduler import Scheduler
from mpnb.pools.in_kernel.task_queue import OPEN, fallback_hooks
from mpnb.pools.protocol import Initializer
from mpnb.start.in_kernel import popen
from mpnb.start.in_kernel.warm import warm
from mpnb.system import machine
from mpnb.waits import waiting
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import Worker, end_all

# Each call that finds a setting changed adds a step, and every batch lists them all.
_MOST_STEPS = 200
_PATIENCE = 0.25
_LEAK_BYTES, _LEAK_CHECK_SECONDS = 300_000_000, 1.0  # As loky's.


class Wanted(NamedTuple):
    size: int
    variables: dict[str, str]
    initializer: Callable[..., object] | None
    arguments: tuple[Any, ...]

    def key(self) -> object:
        """Workers that differ in this cannot serve. They read the settings only as they start."""
        given = self.initializer, list(map(id, self.arguments))
        return self.size, self.variables, given, repr(options)


class _Size(NamedTuple):
    first: float  # Bytes, after its first task.
    read_at: float


class _Scheduler(Scheduler):
    stops = 0

    def stop(self) -> None:
        self.stops += 1
        super().stop()


class Workers:
    def __init__(self, wanted: Wanted) -> None:
        self.key = wanted.key()
        # loky never forks, so code that runs on it need not be safe to fork.
        self._group = Group("executor", wanted.size, "spawn", "joblib")
        self._group.follows_pickle = True
        arguments = os.getpid(), wanted.variables, wanted.initializer, *wanted.arguments
        self.scheduler = _Scheduler(
            self._group,
            multiprocessing.get_context("spawn").Process,
            Initializer(tasks.initialize, arguments),
            None,
        )
        self.scheduler.variables, self.scheduler.is_spent = wanted.variables, self._has_leaked
        self._sizes: weakref.WeakKeyDictionary[Worker, _Size] = weakref.WeakKeyDictionary()
        self._calls = 0
        self._idle_until = float("inf")
        # multiprocessing waits for its children at exit, after it has run these.
        self._close = multiprocessing.util.Finalize(None, self._shut_down, exitpriority=0)

    @property
    def can_serve(self) -> bool:
        if self.scheduler.state != OPEN:
            return False
        return not self.scheduler.dispatchers or len(self._group.sender.steps) < _MOST_STEPS

    def _has_leaked(self, worker: Worker) -> bool:
        """As under loky, a worker is replaced once it has grown much since its first task."""
        now, size = time.monotonic(), self._sizes.get(worker)
        if size and now < size.read_at + _LEAK_CHECK_SECONDS:
            return False
        used = machine.footprint(worker.pid).resident
        self._sizes[worker] = _Size(size.first if size else used, now)
        return size is not None and used > size.first + _LEAK_BYTES

    def end(self) -> None:
        """End the processes, even those that could be used again, to free their memory."""
        if self._calls:
            return
        pids = {worker.pid for worker in self.scheduler.workers}
        self._close()
        waiting.attend(
            lambda seconds: all(d.finished.wait(seconds) for d in self.scheduler.dispatchers), None
        )
        warm.dismiss(pids)

    def prepare(self) -> None:
        """For a call, which takes the globals as they are now."""
        __tracebackhide__ = True
        if self.scheduler.dispatchers:
            self._group.sender.forget_globals()
        # Before any task is packed, or every replacement would start with this call's globals.
        if len(self.scheduler.dispatchers) < self._group.size and not fallback_hooks.is_on():
            with popen.starting_soon(self._group, self._group.size):
                self.scheduler.start_workers(self._group.size)

    def abort(self, which: Callable[[Job], bool]) -> None:
        """loky kills them all. These are kept if an interrupt gets them out of their tasks."""
        scheduler = self.scheduler
        scheduler.interrupt(which)
        deadline = time.monotonic() + _PATIENCE
        for dispatcher in scheduler.dispatchers:
            while any(which(task.job) for task in dispatcher.batch.copy()):
                if time.monotonic() > deadline:
                    end_all(filter(None, [dispatcher.worker]), "interrupt", patience=0)
                    break
                time.sleep(0.002)

    def give_back(self, idle_timeout: float) -> None:
        if self._calls == 1 and self.scheduler.dispatchers and self.scheduler.state == OPEN:
            self._group.sender.forget_globals()  # So that the notebook can free them.
            self.scheduler.submitter.release()
        with _changed:
            self._calls -= 1
            is_sooner = time.monotonic() + idle_timeout < self._idle_until
            self._idle_until = time.monotonic() + idle_timeout
            if is_sooner or self not in _current:
                _changed.notify_all()

    def _outlast_calls(self) -> None:
        with _changed:
            while True:
                left = self._idle_until - time.monotonic() if self in _current else 0
                if left <= 0 and not self._calls:
                    break
                if left <= 0:
                    self._idle_until = left = float("inf")
                _changed.wait(min(left, 3600))
            if self in _current:
                _current.clear()
        self._close()

    def _shut_down(self) -> None:
        (self.scheduler.terminate if self.scheduler.is_busy else self.scheduler.close)()


_changed = threading.Condition()
_current: list[Workers] = []


def borrow(wanted: Wanted) -> Workers:
    """Calls that run at the same time share them. Each ends with `give_back`."""
    with _changed:
        if not (_current and _current[0].can_serve and _current[0].key == wanted.key()):
            dismiss()
            _current.append(new := Workers(wanted))
            threads.start("joblib", new._outlast_calls, None)
        _current[0]._calls += 1
        return _current[0]


def dismiss() -> None:
    """They leave once no call is using them."""
    with _changed:
        _current.clear()
        _changed.notify_all()


def shut_down(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """`get_reusable_executor().shutdown()` is how people end joblib's workers."""
    stock(*args, **kwargs)
    with _changed:
        ending = list(_current)
        dismiss()
    for workers in ending:
        workers.end()


def _after_fork() -> None:
    global _changed
    _changed = threading.Condition()
    _current.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
