"""Runs `ProcessPoolExecutor` on a scheduler.

As with `Pool`, the stock methods stay, and are given stand-ins for their queues and thread.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import InvalidStateError, process
from typing import Any

from mpnb.base.errors import WorkerCrash, one_line
from mpnb.base.patching import Stock
from mpnb.pools.in_kernel import losses, placement
from mpnb.pools.in_kernel.jobs import Job
from mpnb.pools.in_kernel.progress import Progress
from mpnb.pools.in_kernel.scheduler import Scheduler, StandIn
from mpnb.pools.in_kernel.task_queue import TERMINATED
from mpnb.pools.partial import PartialResults
from mpnb.pools.protocol import Initializer
from mpnb.start.in_kernel import popen
from mpnb.state.payloads import FOR_EACH_TUPLE, ONCE, TaskCall
from mpnb.waits import waiting
from mpnb.workers.group import Group

_private: Any = process  # The same module, typed so that its private names can be used.
_SURVIVE = (
    "To fail only the task whose worker died, and go on with the others: "
    "%config Mpnb.replace_crashed_workers = True"
)
_mapping = threading.local()  # Its `progress` is that of the `map` which this thread is in.


class Stopped(WorkerCrash, process.BrokenProcessPool):
    """What an executor's futures raise after Stop. The executor itself goes on working."""

    __module__ = "mpnb"

    def __reduce__(self) -> tuple[Any, ...]:
        return process.BrokenProcessPool, self.args


class FutureJob(Job):
    """A job that delivers to one `Future`: a `submit`, or one chunk of a `map`."""

    def __init__(
        self, progress: Progress, count: int, pending: dict[int, Any], work_id: int
    ) -> None:
        super().__init__(progress, count)
        self.future = pending[work_id].future
        # `pending` is kept up to date, as people throttle their submits by its length.
        self._pending, self._id = pending, work_id
        self._claimed = False

    def claim(self) -> bool:
        if self._claimed:
            return not self.future.cancelled()
        self._claimed = True
        if not (is_wanted := bool(self.future.set_running_or_notify_cancel())):
            self._pending.pop(self._id, None)
        return is_wanted

    def finish(self, index: int, succeeded: bool, value: object) -> None:
        progress = self.progress
        is_lost_from_a_map = self.partial_results and not succeeded and losses.is_loss(value)
        if is_lost_from_a_map and progress.is_closed and not self.is_over:
            # A map cancels its other items once it has read an error, so this one waits for them.
            progress.at_end(functools.partial(self._set, succeeded, value))
        else:
            self._set(succeeded, value)

    def _set(self, succeeded: bool, value: object) -> None:
        self._pending.pop(self._id, None)
        with contextlib.suppress(InvalidStateError):
            (self.future.set_result if succeeded else self.future.set_exception)(value)

    def fail(self, error: BaseException) -> None:
        if self.claim():
            self.finish(0, False, error)

    def remote_cause(self, text: str) -> BaseException:
        cause: BaseException = _private._RemoteTraceback(text)
        return cause


class _StandIn(StandIn):
    """Takes the place of the executor's queues, its manager thread, and that thread's wake-up."""

    def __init__(self, executor: Any, scheduler: Scheduler) -> None:
        self._executor, self._pending = weakref.ref(executor), executor._pending_work_items
        self._processes, self.scheduler = executor._processes, scheduler
        self._pids: dict[int, int] = {}
        scheduler.on_process, scheduler.on_break = self._note_process, self._break
        scheduler.stop_error = Stopped

    def _note_process(self, index: int, started: Any) -> None:
        """Keep `executor._processes` up to date when a worker starts or is replaced."""
        self._processes.pop(self._pids.get(index), None)
        self._pids[index] = started.pid
        self._processes[started.pid] = started

    def put(self, work_id: int) -> None:
        """Submit the work item that stock `submit` has just recorded."""
        __tracebackhide__ = True
        item = self._pending[work_id]
        if getattr(item.fn, "func", None) is _private._process_chunk:
            call = TaskCall(item.fn.args[0], FOR_EACH_TUPLE, item.args[0])
            job = self._chunk_job(item.fn, len(call.arguments), work_id)
        else:
            call = TaskCall(item.fn, ONCE, (item.args, item.kwargs))
            progress = self.scheduler.submitter.progress_for(popen.name_of(item.fn))
            job = FutureJob(progress, 1, self._pending, work_id)
        waiting.make_sliced(item.future._condition)
        self.scheduler.submitter.submit(job, call.function, iter([(0, call)]))

    def _chunk_job(self, mapper: Any, size: int, work_id: int) -> FutureJob:
        """Make the job for one chunk of a `map`.

        All the chunks of a map come with the same `partial`, which is `mapper`. So that object
        holds the progress and the partial results that they share.
        """
        if not (record := vars(mapper).get("_mpnb_map")):
            if not (progress := vars(_mapping).pop("progress", None)):
                progress = Progress(popen.name_of(mapper.args[0]))
                progress.close()
            record = mapper._mpnb_map = progress, PartialResults(streams=True)
        progress, results = record
        first = progress.submitted  # Read before the new job adds its own items.
        job = FutureJob(progress, size, self._pending, work_id)
        job.partial_results, job.first = results, first
        if progress.submitted == progress.total:
            progress.close()
        return job

    def _break(self, cause: BaseException) -> None:
        """Mark the executor as broken, fail its futures with `BrokenProcessPool`, and end it."""
        is_report = type(cause).__name__ == "WorkerCrash"
        text = str(cause) if is_report else f"A worker could not start: {one_line(cause)}"
        error = process.BrokenProcessPool(
            f"A process in the process pool was terminated abruptly, so the pool is not usable "
            f"any more.\n{text}"
        )
        error.__cause__ = None if is_report else cause
        if is_report and self.scheduler.lost_a_task:
            error.add_note(_SURVIVE)
        if executor := self._executor():
            executor._broken, executor._shutdown_thread = executor._broken or str(error), True
        jobs = self.scheduler.jobs()
        with self.scheduler.changed:
            jobs += self.scheduler.jobs()
            self.scheduler.state = TERMINATED
        self.scheduler.abandon(jobs, error)
        self.scheduler.terminate()

    def wakeup(self) -> None:
        """Close the scheduler if the executor is shutting down. Each submit calls this too."""
        executor = self._executor()
        if executor is None or executor._shutdown_thread or _private._global_shutdown:
            if executor and executor._cancel_pending_futures:
                for job in self.scheduler.jobs():
                    if isinstance(job, FutureJob):
                        job.future.cancel()
            self.scheduler.close()

    def join_thread(self) -> None: ...
    def close(self) -> None: ...


def init(stock: Stock, executor: Any, *args: object, **kwargs: object) -> None:
    """Wrap the executor's constructor: swap its queues and manager thread for a scheduler."""
    stock(executor, *args, **kwargs)
    context = executor._mp_context
    if (method := context.get_start_method()) not in popen.METHODS:
        return
    group = Group("executor", executor._max_workers, method)
    limit = executor._max_tasks_per_child
    initializer = Initializer(executor._initializer, tuple(executor._initargs))
    group.is_unlimited = (args[0] if args else kwargs.get("max_workers")) is None
    scheduler = placement.scheduler_for(group, context.Process, initializer, limit)
    stand_in, executor._max_workers = _StandIn(executor, scheduler), group.size
    for unused in executor._executor_manager_thread_wakeup, executor._result_queue:
        unused.close()
    executor._result_queue = None
    executor._work_ids = executor._call_queue = executor._executor_manager_thread = stand_in
    executor._executor_manager_thread_wakeup = stand_in
    executor._safe_to_dynamically_spawn_children = False
    # The lock must be re-entrant: in single-process mode, a task can run inside `submit`.
    executor._shutdown_lock = threading.RLock()
    # This makes the interpreter's exit wait for the executor's work.
    _private._threads_wakeups[stand_in] = weakref.proxy(stand_in)
    weakref.finalize(executor, scheduler.close).atexit = False


def spawn(stock: Stock, executor: process.ProcessPoolExecutor) -> None:
    """Start one more worker. Libraries such as torch's Inductor ask for that to warm a pool up."""
    __tracebackhide__ = True
    if isinstance(stand_in := getattr(executor, "_work_ids", None), _StandIn):
        stand_in.scheduler.start_workers(len(stand_in.scheduler.dispatchers) + 1)
    else:
        stock(executor)


def map_(
    stock: Stock,
    executor: process.ProcessPoolExecutor,
    fn: object,
    *iterables: Iterable[object],
    **kwargs: object,
) -> object:
    """Wrap `map`, so that its progress has a total from the start if the inputs have lengths."""
    __tracebackhide__ = True
    progress = _mapping.progress = Progress(popen.name_of(fn))
    with contextlib.suppress(Exception):
        progress.total = min(map(len, iterables))  # type: ignore[arg-type]
    results = None
    try:
        results = stock(executor, fn, *iterables, **kwargs)
        return results
    finally:
        vars(_mapping).pop("progress", None)
        if results is not None and kwargs.get("buffersize"):  # Such a map submits as it is read.
            weakref.finalize(results, progress.close).atexit = False
        else:
            progress.close()


def leave(
    stock: Stock, executor: process.ProcessPoolExecutor, kind: type | None, *details: Any
) -> object:
    """Wrap `__exit__`: after an interrupt, end the work.

    Stock would go on to wait for every task that the user has just interrupted.
    """
    __tracebackhide__ = True
    stand_in = getattr(executor, "_work_ids", None)
    if kind is KeyboardInterrupt and isinstance(stand_in, _StandIn):
        stand_in.scheduler.interrupt(lambda job: True, details[0])
        stand_in.scheduler.terminate()
    return stock(executor, kind, *details)
