"""Runs a pool's or an executor's tasks in the kernel, in single-process mode.

Whoever waits for a result runs them, so Interrupt and `breakpoint()` reach the task. If no one
waits, a background thread does. Tasks run one at a time, except that one which shares a lock, a
queue or a value gets a thread of its own, since it may wait for another.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType

from mpnb.base import threads
from mpnb.channel.slot import NO_ITEM, Slot
from mpnb.checkpoints import active
from mpnb.fallback import switch
from mpnb.namespace import identity, serials
from mpnb.namespace.scripts import variables
from mpnb.pools.in_kernel import settling
from mpnb.pools.in_kernel.jobs import Job, Task
from mpnb.pools.in_kernel.scheduler import Scheduler, schedulers
from mpnb.pools.in_kernel.task_queue import TaskQueue, fallback_hooks
from mpnb.pools.items import FinishedItems, ItemRunner
from mpnb.pools.protocol import NOTABLE
from mpnb.serialize import inspection
from mpnb.waits import waiting
from mpnb.workers.in_kernel.worker import end_all

_GRACE = 0.1  # Seconds that the background thread leaves for the submitter to come and wait.


def _inspect_job(job: Job, function: Callable[..., object]) -> None:
    """Note on the job whether its code reads variables, and whether it reaches shared objects."""
    waiting_names: list[str | None] = [None]  # None stands for the function itself.
    seen = set()
    while waiting_names:
        name = waiting_names.pop()
        if name in seen or (name is not None and not serials.is_user_name(name)):
            continue
        seen.add(name)
        value = function if name is None else variables.get(name)
        reads, shares = inspection.survey(value)
        job.concurrent |= shares
        job.reads_variables |= bool(name) and not (
            identity.is_definition(value) or isinstance(value, ModuleType)
        )
        waiting_names += reads.names


@contextlib.contextmanager
def _keeping_interrupt() -> Iterator[None]:
    """Restore the SIGINT handler afterwards.

    Initializers often ignore SIGINT, which in the kernel would disable Interrupt.
    """
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)


class _KernelRunner:
    """Takes the place of one pool's workers: runs its initializer once, and then its tasks."""

    def __init__(self, queue: TaskQueue) -> None:
        self._queue = weakref.ref(queue)
        self._initialized = False
        self._initializing = threading.RLock()
        # The thread that is running a task which must run alone, once for each nested task.
        self._exclusive_threads: list[int] = []
        self._in_background = False
        self._shares = inspection.survey(list(queue.initializer)).shares

    def _needs_a_thread(self, task: Task) -> bool:
        return self._shares or task.job.concurrent or bool(task.payload and task.payload.shares)

    def run_next(self) -> bool:
        """Run a task here, or start one in a thread. Return whether one could be run."""
        __tracebackhide__ = True
        if (queue := self._queue()) is None or not queue.in_kernel:
            return False
        with queue.changed:
            nested = threading.get_ident() in self._exclusive_threads
            full = len(queue.jobs_in_kernel) >= queue.group.size and not nested
            if full or (self._exclusive_threads and not nested):
                return False
            if not (task := queue.take(queue.in_kernel)):
                return False
            queue.jobs_in_kernel.append(task.job)
            if self._needs_a_thread(task):  # It may wait for the notebook, or for another task.
                threads.start("task", functools.partial(self._run, queue, task), queue.fail)
                return True
            self._exclusive_threads.append(threading.get_ident())
        try:
            self._run(queue, task)
        finally:
            self._exclusive_threads.pop()
        return True

    def _initialize(self, queue: TaskQueue) -> None:
        with self._initializing:
            function, arguments = queue.initializer
            if not self._initialized and function is not None:
                with _keeping_interrupt():
                    function(*arguments)
            self._initialized = True

    def _run(self, queue: TaskQueue, task: Task) -> None:
        """Run one task and settle it, as a worker and its dispatcher would between them."""
        __tracebackhide__ = True
        job, slot, is_finished = task.job, Slot(item=NO_ITEM), True
        strip, running = job.progress.strip(None), functools.partial(task.running, slot)

        def keep(run: ItemRunner, finished: FinishedItems) -> None:
            settling.record_spans(strip, task, finished)
            settling.keep_early_results(task, finished.items, run.values[run.reported :])

        run = ItemRunner(slot, keep)
        job.progress.running_here.append(running)
        try:
            job.progress.begin()
            self._initialize(queue)
            call, seconds = task.unpack(), -1 if task.sends_each else NOTABLE
            with active.paused():
                value = run.perform(call, task.start, task.stop, task.plain is None, seconds)
        except BaseException as error:
            run.report_finished()
            if isinstance(error, KeyboardInterrupt):
                queue.abandon([job], RuntimeError("This task was interrupted."), "stopped")
                if job.partial_results:
                    job.partial_results.mark_incomplete(error)
                raise
            fatal = not isinstance(error, Exception) and queue.group.kind == "pool"
            failure = RuntimeError(f"The task ended with {error!r}.") if fatal else error
            finished = run.finished_items(1 if run.began else 0, time.time())
            text = settling.record_spans(strip, task, finished, failed=True)
            settling.task_raised(queue, task, failure, task.start if text else None, text)
        else:
            settling.record_spans(
                strip, task, run.finished_items(task.stop - task.start, time.time())
            )
            is_finished = settling.task_returned(queue, task, value)
        finally:
            job.progress.running_here.remove(running)
            with queue.changed:
                if not is_finished:
                    queue.in_kernel.appendleft(task)
                queue.jobs_in_kernel.remove(job)
                queue.changed.notify_all()

    def wake(self, queue: TaskQueue) -> None:
        """Start the background thread, unless it is running."""
        with queue.changed:
            if not self._in_background:
                self._in_background = True
                threads.start("task", functools.partial(self._background, queue), queue.fail)

    def _background(self, queue: TaskQueue) -> None:
        time.sleep(_GRACE)
        while True:
            with queue.changed:
                if not queue.in_kernel:
                    self._in_background = False
                    return
            if waiting.waiting_threads or not self.run_next():
                time.sleep(_GRACE)


# Each queue's runner, made on first use. An entry goes when its queue is collected.
_runners: weakref.WeakKeyDictionary[TaskQueue, _KernelRunner] = weakref.WeakKeyDictionary()


def _runner(queue: TaskQueue) -> _KernelRunner:
    with queue.changed:
        if queue not in _runners:
            _runners[queue] = _KernelRunner(queue)
        return _runners[queue]


def _run_any_task() -> bool:
    """Run one task of any pool, for a thread that is waiting. Return whether there was one."""
    __tracebackhide__ = True
    return any(
        _runner(scheduler).run_next() for scheduler in list(schedulers) if scheduler.in_kernel
    )


def _after_submit(queue: TaskQueue, job: Job) -> None:
    """Run the queued tasks now, if the job reads variables or needs threads.

    A task must see variables as they are at its submit, and here it has no copy of them.
    """
    __tracebackhide__ = True
    if job.reads_variables or job.concurrent:
        waiting.waiting_threads.append(None)
        try:
            while not job.is_lazy and _runner(queue).run_next():
                pass
        finally:
            waiting.waiting_threads.pop()


def _obstacle_in(tasks: list[Task]) -> str | None:
    if reason := next(filter(None, (task.job.stays_in_worker for task in tasks)), None):
        return reason
    snapshots = {task.snapshot for task in tasks if task.snapshot}
    if any(snapshot.shares for snapshot in snapshots):
        return switch.SHARES
    if any(task.payload and task.payload.shares for task in tasks):
        return switch.SHARES
    if rebound := [name for snapshot in snapshots for name in snapshot.rebound()]:
        return f"its tasks need `{rebound[0]}` as it was when they were submitted"
    return None


def obstacle(scheduler: Scheduler) -> str | None:
    """Return why the scheduler's unfinished work cannot move to the kernel, or None if it can."""
    if scheduler.group.forked and _runner(scheduler)._shares:
        return switch.SHARES
    return _obstacle_in(scheduler.unfinished())


def _hand_over(scheduler: Scheduler) -> None:
    """Kill a pool's workers and move their unfinished tasks to the kernel, if that is safe."""
    with scheduler.changed:
        jobs = [job for job in scheduler.jobs() if not job.in_kernel]
        if not jobs:
            return
        if reason := obstacle(scheduler):
            switch.leave_running(scheduler.group.title, reason)
            return
        scheduler.handing_over = True
    try:
        # A dispatcher first delivers the results that had arrived, and then gives back the rest.
        end_all(scheduler.workers, "hand-over", patience=0)
        with scheduler.changed:
            scheduler.changed.wait_for(
                lambda: not any(dispatcher.batch for dispatcher in scheduler.dispatchers), 10
            )
            for job in scheduler.jobs():
                job.in_kernel = True
                job.progress.hand_over()
            scheduler.in_kernel.extend(scheduler.waiting)
            scheduler.waiting.clear()
    finally:
        with scheduler.changed:
            scheduler.handing_over = False
            scheduler.changed.notify_all()
    _runner(scheduler).wake(scheduler)


def take_over() -> None:
    """Route new tasks to the kernel while the switch is on, and hand over those in flight."""
    fallback_hooks.is_on = switch.is_on
    fallback_hooks.before_submit = _inspect_job
    fallback_hooks.wake = lambda queue: _runner(queue).wake(queue)
    fallback_hooks.after_submit = _after_submit
    waiting.helpers[:] = [_run_any_task]
    for scheduler in list(schedulers):
        # A submit that began before the switch must get its tasks in first.
        with scheduler.submitter.lock:
            pass
        _hand_over(scheduler)
