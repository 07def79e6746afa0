"""Keeps joblib's workers between calls, in the kernel.

There is one current set of workers. It is closed when it has been idle for too long, or when a call
needs different ones and no other call is using it.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

from mpnb.base import threads
from mpnb.base.options import options
from mpnb.base.patching import Stock
from mpnb.integrations.joblib import tasks
from mpnb.pools.in_kernel.jobs import Job
from mpnb.pools.in_kernel.placement import Cluster
from mpnb.pools.in_kernel.scheduler import Scheduler
from mpnb.pools.in_kernel.task_queue import OPEN, fallback_hooks
from mpnb.pools.protocol import Initializer
from mpnb.start.in_kernel import popen
from mpnb.start.in_kernel.warm import warm
from mpnb.system import machine
from mpnb.waits import waiting
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import Worker, end_all

# Each call that finds a setting changed adds a step, and every batch lists them all. So workers
# are replaced once they have this many.
_MOST_STEPS = 200
_INTERRUPT_SECONDS = 0.25  # An interrupted task has this long to end, before its worker is killed.
_LEAK_BYTES, _LEAK_CHECK_SECONDS = 300_000_000, 1.0  # As loky's.


class WorkerSpec(NamedTuple):
    """The workers that a call needs: how many, their environment, initializer and place."""

    size: int
    variables: dict[str, str]
    initializer: Callable[..., object] | None
    arguments: tuple[object, ...]
    cluster: Cluster | None
    is_unlimited: bool  # They are to grow with that cluster.

    def key(self) -> object:
        """Return what must be equal for workers to be used again.

        It includes mpnb's options, because workers read them only as they start.
        """
        given = self.initializer, list(map(id, self.arguments))
        size = None if self.is_unlimited else self.size
        return size, self.variables, given, self.cluster, repr(options)


class _MemoryUse(NamedTuple):
    first: float  # The bytes that a worker used after its first task.
    read_at: float


class Workers:
    """One set of worker processes with its scheduler, and a count of the calls that use it."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.key = spec.key()
        # loky never forks, so code that runs on it need not be safe to fork.
        self._group = Group("executor", spec.size, "spawn", "joblib")
        self._group.follows_pickle, self._group.is_unlimited = True, spec.is_unlimited
        arguments = os.getpid(), spec.variables, spec.initializer, *spec.arguments
        self.scheduler = (spec.cluster.scheduler if spec.cluster else Scheduler)(
            self._group,
            multiprocessing.get_context("spawn").Process,
            Initializer(tasks.initialize, arguments),
            None,
        )
        self.scheduler.users_initializer = Initializer(spec.initializer, spec.arguments)
        self.scheduler.variables = spec.variables
        self.scheduler.is_spent = self._has_leaked
        self._memory_use: weakref.WeakKeyDictionary[Worker, _MemoryUse] = (
            weakref.WeakKeyDictionary()
        )
        self._calls = 0
        self._idle_until = float("inf")
        # At exit, multiprocessing runs its finalizers and then waits for its children.
        self._close = multiprocessing.util.Finalize(None, self._shut_down, exitpriority=0)

    @property
    def can_serve(self) -> bool:
        if self.scheduler.state != OPEN:
            return False
        return not self.scheduler.dispatchers or len(self._group.sender.steps) < _MOST_STEPS

    def _has_leaked(self, worker: Worker) -> bool:
        """Whether a worker has grown so much since its first task that loky would replace it."""
        now = time.monotonic()
        last = self._memory_use.get(worker)
        if last and now < last.read_at + _LEAK_CHECK_SECONDS:
            return False
        used = worker.usage.memory if worker.host else machine.footprint(worker.pid).resident
        self._memory_use[worker] = _MemoryUse(last.first if last else used, now)
        return last is not None and used > last.first + _LEAK_BYTES

    def end(self) -> None:
        """End the processes, even those that could be reused, unless a call is using them.

        This frees their memory.
        """
        if self._calls:
            return
        pids = {worker.pid for worker in self.scheduler.workers if not worker.host}
        self._close()
        waiting.wait_in_slices(
            lambda seconds: all(d.finished.wait(seconds) for d in self.scheduler.dispatchers), None
        )
        warm.dismiss(pids)

    def prepare(self) -> None:
        """Get ready for a call: forget the last call's globals, and start any missing workers."""
        __tracebackhide__ = True
        if self._group.first_snapshot:
            self._group.sender.forget_globals()
        # They start before any task is packed. Otherwise each worker that later replaces one of
        # them would start with this call's globals.
        if len(self.scheduler.dispatchers) < self._group.size and not fallback_hooks.is_on():
            with popen.starting_soon(self._group, self._group.size):
                self.scheduler.start_workers(self._group.size)

    def abort(self, which: Callable[[Job], bool]) -> None:
        """Interrupt the chosen jobs, and kill only the workers that do not leave them in time.

        loky would kill every worker.
        """
        scheduler = self.scheduler
        scheduler.interrupt(which)
        deadline = time.monotonic() + _INTERRUPT_SECONDS
        for dispatcher in scheduler.dispatchers:
            while any(which(task.job) for task in dispatcher.batch.copy()):
                if time.monotonic() > deadline:
                    worker = dispatcher.worker
                    end_all([worker] if worker else [], "interrupt", patience=0)
                    break
                time.sleep(0.002)

    def give_back(self, idle_timeout: float) -> None:
        """End one call's use of the workers, and restart their idle timeout."""
        if self._calls == 1 and self.scheduler.dispatchers and self.scheduler.state == OPEN:
            self._group.sender.forget_globals()  # So that the notebook can free them.
            self.scheduler.submitter.release()
        with _changed:
            self._calls -= 1
            is_sooner = time.monotonic() + idle_timeout < self._idle_until
            self._idle_until = time.monotonic() + idle_timeout
            if is_sooner or self not in _current:
                _changed.notify_all()

    def _close_when_idle(self) -> None:
        """Close the workers once they have timed out or been dismissed, and no call uses them.

        This runs in a thread of its own.
        """
        with _changed:
            while True:
                left = self._idle_until - time.monotonic() if self in _current else 0
                if left <= 0 and not self._calls:
                    break
                if left <= 0:  # A call is using them, and `give_back` will wake this thread.
                    self._idle_until = left = float("inf")
                _changed.wait(min(left, 3600))
            if self in _current:
                _current.clear()
        self._close()

    def _shut_down(self) -> None:
        # A call can return a moment before its last task is struck off, and that is no work left.
        if self._calls and self.scheduler.is_busy:
            self.scheduler.terminate()
        else:
            self.scheduler.close()


# It guards `_current`, and the count of calls and the idle timeout of each set of workers.
_changed = threading.Condition()
# The set that the next call may use, if any. `dismiss`, the idle timeout and a fork each clear it.
_current: list[Workers] = []


def borrow(spec: WorkerSpec) -> Workers:
    """Return the current workers if they match, or else new ones.

    Calls that run at the same time share them. Each call must end with `give_back`.
    """
    with _changed:
        if not (_current and _current[0].can_serve and _current[0].key == spec.key()):
            dismiss()
            new = Workers(spec)
            _current.append(new)
            threads.start("joblib", new._close_when_idle, None)
        _current[0]._calls += 1
        return _current[0]


def dismiss() -> None:
    """Have the current workers close, as soon as no call is using them."""
    with _changed:
        _current.clear()
        _changed.notify_all()


def shut_down(stock: Stock, *args: object, **kwargs: object) -> None:
    """End mpnb's workers along with loky's.

    `get_reusable_executor().shutdown()` is how people end joblib's workers.
    """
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
