"""Runs one pool or executor: starts its workers, and interrupts, stops or joins its work.

Stock pools give all their workers one pipe. That hides which worker has a task, and one that dies
while it reads or writes leaves the pipe locked or corrupt. Here each worker has its own.

A `Scheduler` is the `TaskQueue`, with a `Submitter` that fills it and a `Dispatcher` for each
worker that empties it (dispatcher.py has the diagram). It has no thread of its own, and assigns
nothing: whichever dispatcher is free takes the next task. Its methods run in their caller's thread,
which may be a cell's, one of mpnb's, or any thread in which the pool is garbage collected.

The state only moves forwards, from open to closed to terminated. Work can end in four ways:

    close       queued tasks still run, and then the workers leave
    interrupt   some jobs fail, and the workers that run them are interrupted; the pool lives on
    stop        every job fails, for `%mpnb stop`, which then ends the workers itself
    terminate   tasks are dropped with no result, as in a stock pool, and the workers are ended

A forked child inherits the object but not its threads or workers, so `terminate` and `join` do
nothing there.
"""

from __future__ import annotations

import copy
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

# Every scheduler of this process that has not been collected. A forked child starts with none.
schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=schedulers.clear)


class Scheduler(TaskQueue):
    """The queue of a pool or an executor, with its submitter and its dispatchers."""

    dispatcher_class = Dispatcher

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
        self.stop_error: type[WorkerCrash] = WorkerCrash
        self.stops = 0  # Counted, so that joblib's call can notice one between its batches.
        self.variables: dict[str, str] = {}  # Added to the workers' environment.
        # The cell in which Stop dropped work that no one was waiting for, so `join` must raise.
        self._stopped_in: Origin | None = None
        self._is_joining = self._stopped_a_map = False
        self._make_process = make_process
        self._starting = threading.RLock()
        self._shared: object = None
        self._pid = os.getpid()
        # joblib's initializer is given the user's as an argument.
        group.note_initializers(initializer.function, *initializer.arguments)
        schedulers.add(self)

    def _shared_initializer(self) -> object:
        """Pickle the initializer once for all workers, and return what stands for it."""
        if self._shared is None:
            function, arguments = self.initializer
            warn_of_copies(function, arguments, is_remote=self.group.is_remote)
            self._shared = self.group.share(
                self.initializer, lambda: call_roots(function, arguments, {})
            )
        return self._shared

    def _new_process(self) -> BaseProcess:
        __tracebackhide__ = True
        arguments = self._shared_initializer(), self.group.kind == "executor"
        return self._make_process(target=serve, args=arguments)

    def _start_process(self, index: int) -> BaseProcess:
        __tracebackhide__ = True
        process = self._new_process()
        details = {"variables": self.variables, "frees_memory": bool(self.tasks_per_worker)}
        popen.enlist(process, self.group, index, with_channel=True, **details)
        process.start()
        self.on_process(index, process)
        return process

    def start_workers(self, count: int) -> None:
        """Start dispatchers, each with a worker, until there are `count` or the pool is full."""
        __tracebackhide__ = True
        while len(self.dispatchers) < min(count, self.group.size):
            record.note_workers_started()
            self._shared_initializer()
            with self._starting, uninterrupted():
                if len(self.dispatchers) < self.group.size:
                    start_process = functools.partial(self._start_process, len(self.dispatchers))
                    dispatcher = self.dispatcher_class(
                        self, self.dispatchers, start_process, self._release
                    )
                    self.dispatchers.append(dispatcher)
                    try:
                        dispatcher.start_worker()
                    finally:
                        dispatcher.thread.start_or_raise()

    def start_workers_for_queue(self) -> None:
        """Start the workers that the waiting tasks call for.

        An executor starts its workers as they are needed, unless it forks. A pool starts them all.
        """
        if len(self.dispatchers) >= self.group.size or not self.waiting or self.handing_over:
            return
        wanted = len(self.waiting) + sum(bool(batch) for batch in self.batches)
        starts_all = self.group.forked or self.group.kind == "pool"
        try:
            self.start_workers(self.group.size if starts_all else wanted)
        except Exception as error:
            self.could_not_start(error)

    @property
    def workers(self) -> list[Worker]:
        return [worker for dispatcher in self.dispatchers if (worker := dispatcher.worker)]

    @property
    def dispatchers_finished(self) -> bool:
        return all(dispatcher.finished.is_set() for dispatcher in self.dispatchers)

    def interrupt(self, which: Callable[[Job], bool], cause: BaseException | None = None) -> bool:
        """Fail the jobs that `which` picks, and interrupt the workers that are running them.

        Return whether that left a map with partial results.
        """
        jobs = [job for job in self.jobs() if which(job) and not job.is_over]
        error = RuntimeError("The cell that gave this task was interrupted.")
        self.abandon(jobs, error, "stopped")
        maps = [job.partial_results for job in jobs if job.partial_results]
        for results in maps:
            results.mark_incomplete(cause)
        for dispatcher in self.dispatchers:
            dispatcher.interrupt_if_abandoned()
        return bool(maps)

    def stop(self) -> None:
        """Fail every job because the user pressed Stop. The caller ends the workers."""
        self.stops += 1
        error = self.stop_error(f"The workers of {self.group.title} were stopped by the user.")
        jobs = list(dict.fromkeys([*self.submitter.submitting.copy(), *self.jobs()]))
        for job in jobs:
            if not job.is_over:
                job.progress.outcome = "stopped"
                if (
                    self._is_joining or not waiting.waiting_threads
                ):  # Else the waiter gets the error.
                    self._stopped_in = host.origin
                self._stopped_a_map |= bool(job.partial_results)
        self.abandon(jobs, error, "stopped")

    def terminate(self) -> None:
        """Drop all unfinished tasks and end the workers."""
        if os.getpid() != self._pid:
            return
        with self.changed:
            self.state = TERMINATED
            for job in self.jobs():
                job.give_up("stopped", None)
            self.waiting.clear()
            self.in_kernel.clear()
            self.changed.notify_all()
        if threads.in_mpnb_thread() and (
            self.group.is_remote or spares.can_come_back(self.workers)
        ):
            # The pool was collected here, and this may be the thread that a worker's end needs.
            threads.start("terminate", self._end_workers, None)
        else:
            self._end_workers()
        # The dispatchers may need this very thread, or the output lock that it holds, to finish.
        if not (threads.in_mpnb_thread() or pump.is_held_here()):
            for dispatcher in self.dispatchers:
                dispatcher.finished.wait(2 if dispatcher.thread.is_alive() else 0)

    def _end_workers(self) -> None:
        spares.wait_for_clean_exits(self.workers)
        end_all(self.workers, "terminate")

    def join(self) -> None:
        """Wait for the dispatchers and for tasks in the kernel. Raise if Stop dropped any work."""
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
            waiting.wait_in_slices(is_done, None)
        finally:
            self._is_joining = False
        if self._stopped_in is host.origin and stopping.should_join_raise():
            error = WorkerCrash(f"The work of {self.group.title} was stopped by the user.")
            if self._stopped_a_map:
                error.add_note(partial.NOTE)
            raise error

    def _release(self) -> None:
        """Free the pickled globals and initializer, once the last dispatcher has finished."""
        if self.dispatchers_finished and not self.feeds:
            self.group.release()
            self.submitter.release()
            self._shared = None

    def raise_if_terminated(self) -> None:
        """Raise in a wait for a result that will never come, where a stock pool would hang."""
        if self.state == TERMINATED and self.dispatchers_finished:
            raise copy.copy(self.failure) or WorkerCrash(
                f"{self.group.title} was terminated, so this result will never come. "
                "Wait for results inside the pool's `with` block."
            )


class StandIn:
    """Takes the place of a stock pool's or executor's threads and queues.

    It has the methods that stock code, and users' code, calls on them.
    """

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
