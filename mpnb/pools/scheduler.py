"""The tasks of one pool or executor, and the lanes that take them to its workers.

Stock pools give all their workers one pipe. That hides which worker has a task, and one that dies
while it reads or writes leaves the pipe locked or corrupt. Here each worker has its own.
"""

from __future__ import annotations

import collections
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from mpnb.base import journal
from mpnb.base.errors import WorkerCrash
from mpnb.namespace.cells import record
from mpnb.pools.dispatcher import Dispatcher
from mpnb.pools.jobs import Job, Task
from mpnb.pools.submitter import Submitter, fallback_hooks
from mpnb.serialize.thread_objects import warn_of_copies
from mpnb.state.payloads import call_roots
from mpnb.workers import waiting
from mpnb.workers.group import Group
from mpnb.workers.waiting import uninterrupted
from mpnb.workers.worker import end_all

OPEN, CLOSED, TERMINATED = "open", "closed", "terminated"

schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=schedulers.clear)


class Scheduler:
    def __init__(
        self,
        group: Group,
        make_process: Callable[..., Any],
        initializer: Any,
        initargs: Any,
        tasks_per_worker: int | None,
    ) -> None:
        self.group, self.make_process, self.tasks_per_worker = group, make_process, tasks_per_worker
        self.setup: list[Any] = [initializer, tuple(initargs)]
        self.changed = threading.Condition()
        self.state = OPEN
        self.waiting: collections.deque[Task] = collections.deque()
        self.in_kernel: collections.deque[Task] = collections.deque()
        self.jobs_in_kernel: list[Job] = []  # One entry for each task that is running there.
        self.handing_over = False
        self.results_delivered = 0
        self.dispatchers: list[Dispatcher] = []
        self.listeners = 0  # Threads that are waiting on `changed` for the queue to change.
        self.on_process: Callable[[int, Any], object] = lambda index, process: None
        self.on_break: Callable[[BaseException], object] | None = None  # Executors do not recover.
        self.delivering = threading.RLock()  # Callbacks run one at a time, as stock's do.
        self.submitter = Submitter(self)
        self._starting = threading.RLock()
        self._shared_setup: Any = None
        self._pid = os.getpid()
        schedulers.add(self)

    def shared_setup(self) -> Any:
        if self._shared_setup is None:
            initializer, initargs = self.setup
            warn_of_copies(initializer, initargs)
            self._shared_setup = self.group.share(
                self.setup, lambda: call_roots(initializer, initargs, {})
            )
        return self._shared_setup

    def start_workers(self, count: int) -> None:
        """Start workers until there are that many."""
        __tracebackhide__ = True
        while len(self.dispatchers) < min(count, self.group.size):
            record.note_workers_started()
            self.shared_setup()
            with self._starting, uninterrupted():
                if len(self.dispatchers) < self.group.size:
                    self.dispatchers.append(dispatcher := Dispatcher(self, len(self.dispatchers)))
                    try:
                        dispatcher.start_worker()
                    finally:
                        dispatcher.thread.start()

    def start_workers_for_queue(self) -> None:
        """An executor starts its workers as they are needed, but forks them all at once."""
        if len(self.dispatchers) >= self.group.size or not self.waiting or self.handing_over:
            return
        wanted = len(self.waiting) + sum(bool(dispatcher.batch) for dispatcher in self.dispatchers)
        try:
            self.start_workers(
                self.group.size if self.group.forked or self.group.kind == "pool" else wanted
            )
        except Exception as error:
            self.could_not_start(error)

    @property
    def is_terminated(self) -> bool:
        return self.state == TERMINATED

    @property
    def workers(self) -> list[Any]:
        return [worker for dispatcher in self.dispatchers if (worker := dispatcher.worker)]

    @property
    def is_busy(self) -> bool:
        queued = self.waiting or self.submitter.feeds or self.in_kernel or self.jobs_in_kernel
        return bool(queued) or any(dispatcher.batch for dispatcher in self.dispatchers)

    @property
    def queued(self) -> int:
        return len(self.waiting) + len(self.in_kernel)

    @property
    def dispatchers_finished(self) -> bool:
        return all(dispatcher.finished.is_set() for dispatcher in self.dispatchers)

    def unfinished(self) -> list[Task]:
        with self.changed:
            return [
                *(task for dispatcher in self.dispatchers for task in dispatcher.batch.copy()),
                *self.waiting,
            ]

    def jobs(self) -> list[Job]:
        with self.changed:
            tasks = [*self.unfinished(), *self.in_kernel]
            return list(
                dict.fromkeys(
                    [
                        *self.jobs_in_kernel,
                        *(t.job for t in tasks),
                        *(feed[0] for feed in self.submitter.feeds),
                    ]
                )
            )

    def queue(self, tasks: list[Task]) -> None:
        if not tasks:
            return
        with self.changed:
            in_kernel = tasks[0].job.in_kernel
            (self.in_kernel if in_kernel else self.waiting).extend(tasks)
            if self.listeners:
                self.changed.notify_all()
        if in_kernel:
            fallback_hooks.wake(self)

    def take_first(self, queue: collections.deque[Task]) -> Task | None:
        """The task at the front, if it is still wanted. Call with `changed` held."""
        task = queue.popleft()
        self.submitter.weight = (
            max(0, self.submitter.weight - task.weight) if queue or self.submitter.feeds else 0
        )
        task.weight = 0
        is_claimed = task.number != 0  # It was given to a worker before, and came back.
        return task if not task.job.is_over and (is_claimed or task.job.claim()) else None

    def take(self, queue: collections.deque[Task]) -> Task | None:
        while queue:
            if task := self.take_first(queue):
                return task
        return None

    def put_back(self, tasks: Iterable[Task]) -> None:
        with self.changed:
            if tasks := list(tasks):
                self.waiting = collections.deque(sorted([*tasks, *self.waiting], key=_in_order))
                self.changed.notify_all()

    def deliver(self, action: Callable[..., object], *arguments: Any) -> None:
        with self.delivering:
            try:
                action(*arguments)
            except Exception:  # From a callback. In a stock pool, that hangs every later job.
                journal.say(f"a callback of {self.group.title} failed:\n{traceback.format_exc()}")

    def abandon(self, jobs: Iterable[Job], error: BaseException) -> None:
        jobs = [job for job in jobs if not job.is_over]
        for job in jobs:
            job.is_over = True
        with self.changed:
            for queue in self.waiting, self.in_kernel:
                kept = [task for task in queue if not task.job.is_over]
                queue.clear()
                queue.extend(kept)
            self.submitter.weight = sum(task.weight for task in (*self.waiting, *self.in_kernel))
            self.changed.notify_all()
        for job in jobs:
            self.deliver(job.fail, error)

    def interrupt(self, which: Callable[[Job], bool]) -> None:
        error = RuntimeError("The cell that gave this task was interrupted.")
        self.abandon(filter(which, self.jobs()), error)
        for dispatcher in self.dispatchers:
            dispatcher.interrupt_if_abandoned()

    def could_not_start(self, error: BaseException) -> None:
        if self.on_break:
            self.on_break(error)
        else:
            with self.changed:
                jobs = dict.fromkeys(task.job for task in self.waiting)
            self.abandon(jobs, error)

    def stop(self) -> None:
        error = WorkerCrash(f"The workers of {self.group.title} were stopped by the user.")
        if self.on_break and self.is_busy:
            self.on_break(error)
        self.abandon(self.jobs(), error)

    def close(self) -> None:
        with self.changed:
            if self.state == OPEN:
                self.state = CLOSED
            self.changed.notify_all()

    def terminate(self) -> None:
        if os.getpid() != self._pid:
            return
        with self.changed:
            self.state = TERMINATED
            self.waiting.clear()
            self.in_kernel.clear()
            self.changed.notify_all()
        end_all(self.workers, "terminate")
        if threading.current_thread().name[:4] != "mpnb":
            for dispatcher in self.dispatchers:
                dispatcher.finished.wait(2)

    def join(self) -> None:
        __tracebackhide__ = True
        if os.getpid() != self._pid:
            return

        def is_done(seconds: float) -> bool:
            for dispatcher in self.dispatchers:
                if (
                    dispatcher.thread is not threading.current_thread()
                    and not dispatcher.finished.wait(seconds)
                ):
                    return False
            with self.changed:
                return self.state == TERMINATED or self.changed.wait_for(
                    lambda: not self.is_busy, seconds
                )

        waiting.attend(is_done, None)

    def dispatcher_finished(self) -> None:
        if self.dispatchers_finished and not self.submitter.feeds:
            self.group.release()
            self.submitter.release()
            self._shared_setup = None

    def raise_if_terminated(self) -> None:
        if self.state == TERMINATED and self.dispatchers_finished:
            raise WorkerCrash(
                f"{self.group.title} was terminated, so this result will never come. "
                "Wait for results inside the pool's `with` block."
            )


class StandIn:
    """What stock code, and users' code, asks of a pool's or an executor's threads and queues."""

    scheduler: Scheduler

    def join(self, timeout: float | None = None) -> None:
        __tracebackhide__ = True
        self.scheduler.join()

    def is_alive(self) -> bool:
        return not self.scheduler.dispatchers_finished

    def qsize(self) -> int:
        return self.scheduler.queued

    def empty(self) -> bool:
        return not self.qsize()


def _in_order(task: Task) -> int:
    return task.sequence
