"""A pool's or an executor's queue, with the dispatchers that take its tasks to workers.

Stock pools give all their workers one pipe. That hides which worker has a task, and one that dies
while it reads or writes leaves the pipe locked or corrupt. Here each worker has its own.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from mpnb.base import threads
from mpnb.base.errors import WorkerCrash
from mpnb.base.host import Origin, host
from mpnb.namespace.cells import record
from mpnb.output.in_kernel.pump import pump
from mpnb.pools import partial
from mpnb.pools.in_kernel.dispatcher import Dispatcher
from mpnb.pools.in_kernel.jobs import Job
from mpnb.pools.in_kernel.submitter import Submitter
from mpnb.pools.in_kernel.task_queue import TERMINATED, TaskQueue
from mpnb.pools.in_worker.worker_loop import serve
from mpnb.pools.protocol import Initializer
from mpnb.serialize.thread_objects import warn_of_copies
from mpnb.start.in_kernel import popen, spares
from mpnb.state.payloads import call_roots
from mpnb.waits import stopping, waiting
from mpnb.waits.waiting import uninterrupted
from mpnb.workers.group import Group
from mpnb.workers.in_kernel.worker import Worker, end_all

schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=schedulers.clear)


class Scheduler(TaskQueue):
    def __init__(
        self,
        group: Group,
        make_process: Callable[..., BaseProcess],
        initializer: Initializer,
        tasks_per_worker: int | None,
    ) -> None:
        super().__init__(group, initializer, tasks_per_worker)
        self.dispatchers: list[Dispatcher] = []
        self.on_process: Callable[[int, BaseProcess], object] = lambda index, process: None
        self.submitter = Submitter(self, self.start_workers_for_queue)
        self.variables: dict[str, str] = {}  # For its workers' environment.
        self._stopped_in: Origin | None = None  # With work left that no one was waiting for.
        self._is_joining = self._stopped_a_map = False
        self._make_process = make_process
        self._starting = threading.RLock()
        self._shared: object = None
        self._pid = os.getpid()
        # joblib's own is given the user's as an argument.
        group.note_initializers(initializer.function, *initializer.arguments)
        schedulers.add(self)

    def _shared_initializer(self) -> object:
        if self._shared is None:
            function, arguments = self.initializer
            warn_of_copies(function, arguments)
            self._shared = self.group.share(
                self.initializer, lambda: call_roots(function, arguments, {})
            )
        return self._shared

    def _start_process(self, index: int) -> BaseProcess:
        __tracebackhide__ = True
        arguments = self._shared_initializer(), self.group.kind == "executor"
        process = self._make_process(target=serve, args=arguments)
        details = {"variables": self.variables, "frees_memory": bool(self.tasks_per_worker)}
        popen.enlist(process, self.group, index, with_channel=True, **details)
        process.start()
        self.on_process(index, process)
        return process

    def start_workers(self, count: int) -> None:
        """Start workers until there are that many."""
        __tracebackhide__ = True
        while len(self.dispatchers) < min(count, self.group.size):
            record.note_workers_started()
            self._shared_initializer()
            with self._starting, uninterrupted():
                if len(self.dispatchers) < self.group.size:
                    start_process = functools.partial(self._start_process, len(self.dispatchers))
                    dispatcher = Dispatcher(self, self.dispatchers, start_process, self._release)
                    self.dispatchers.append(dispatcher)
                    try:
                        dispatcher.start_worker()
                    finally:
                        dispatcher.thread.start_or_raise()

    def start_workers_for_queue(self) -> None:
        """An executor starts its workers as they are needed, but forks them all at once."""
        if len(self.dispatchers) >= self.group.size or not self.waiting or self.handing_over:
            return
        wanted = len(self.waiting) + sum(map(bool, self.batches))
        try:
            self.start_workers(
                self.group.size if self.group.forked or self.group.kind == "pool" else wanted
            )
        except Exception as error:
            self.could_not_start(error)

    @property
    def workers(self) -> list[Worker]:
        return [worker for dispatcher in self.dispatchers if (worker := dispatcher.worker)]

    @property
    def dispatchers_finished(self) -> bool:
        return all(dispatcher.finished.is_set() for dispatcher in self.dispatchers)

    def interrupt(self, which: Callable[[Job], bool], cause: BaseException | None = None) -> bool:
        """Returns whether that left a map with partial results."""
        jobs = [job for job in self.jobs() if which(job) and not job.is_over]
        error = RuntimeError("The cell that gave this task was interrupted.")
        self.abandon(jobs, error, "stopped")
        maps = [job.finished for job in jobs if job.finished]
        for finished in maps:
            finished.cut_short(cause)
        for dispatcher in self.dispatchers:
            dispatcher.interrupt_if_abandoned()
        return bool(maps)

    def stop(self) -> None:
        error = WorkerCrash(f"The workers of {self.group.title} were stopped by the user.")
        for job in self.jobs():
            if not job.is_over:
                job.progress.outcome = "stopped"
                if self._is_joining or not waiting.attendants:  # Else the waiter gets the error.
                    self._stopped_in = host.origin
                self._stopped_a_map |= bool(job.finished)
        if self.on_break and self.is_busy:
            self.on_break(error)
        self.abandon(self.jobs(), error, "stopped")

    def terminate(self) -> None:
        if os.getpid() != self._pid:
            return
        with self.changed:
            self.state = TERMINATED
            for job in self.jobs():
                job.give_up("stopped", None)
            self.waiting.clear()
            self.in_kernel.clear()
            self.changed.notify_all()
        if threads.is_ours() and spares.can_come_back(self.workers):
            # The pool was collected here, and this may be the thread that tells a worker to leave.
            threads.start("terminate", self._end_workers, None)
        else:
            self._end_workers()
        if not (threads.is_ours() or pump.is_held_here()):
            for dispatcher in self.dispatchers:
                dispatcher.finished.wait(2 * dispatcher.thread.is_alive())

    def _end_workers(self) -> None:
        spares.let_leave(self.workers)
        end_all(self.workers, "terminate")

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

        self._is_joining = True
        try:
            waiting.attend(is_done, None)
        finally:
            self._is_joining = False
        if self._stopped_in is host.origin and stopping.is_news():
            error = WorkerCrash(f"The work of {self.group.title} was stopped by the user.")
            if self._stopped_a_map:
                error.add_note(partial.NOTE)
            raise error

    def _release(self) -> None:
        if self.dispatchers_finished and not self.feeds:
            self.group.release()
            self.submitter.release()
            self._shared = None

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
