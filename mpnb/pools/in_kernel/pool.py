"""Runs `multiprocessing.Pool` on a scheduler.

Only the constructor is replaced. It gives the pool stand-ins for the queue and the threads that the
stock methods use, so those methods, subclasses and the result classes all stay as they are.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from mpnb.base import journal
from mpnb.base.patching import Stock
from mpnb.pools.in_kernel import placement, stock_pool
from mpnb.pools.in_kernel.jobs import Job
from mpnb.pools.in_kernel.progress import Progress
from mpnb.pools.in_kernel.scheduler import Scheduler, StandIn
from mpnb.pools.in_kernel.task_queue import fallback_hooks
from mpnb.pools.partial import PartialResults
from mpnb.pools.protocol import Initializer
from mpnb.serialize.calls import Call
from mpnb.start.in_kernel import popen
from mpnb.state.payloads import FOR_EACH, FOR_EACH_TUPLE, ONCE, TaskCall
from mpnb.waits import waiting
from mpnb.workers.group import Group

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext
    from multiprocessing.pool import Pool

_FEWEST_CLUSTER_CHUNKS = 128


class PoolJob(Job):
    """A job that delivers to a stock `ApplyResult`, `MapResult` or `IMapIterator`."""

    def __init__(
        self,
        progress: Progress,
        count: int | None,
        result: Any,
        cache: dict[int, object],
        module: ModuleType,
    ) -> None:
        super().__init__(progress, count)
        self._result, self._cache, self._id, self._module = result, cache, result._job, module
        self.has_callback = bool(getattr(result, "_callback", None))
        self.has_error_callback = bool(getattr(result, "_error_callback", None))

    @property
    def is_iterator(self) -> bool:
        return hasattr(self._result, "_set_length")

    def finish(self, index: int, succeeded: bool, value: object) -> None:
        if self._id not in self._cache:
            return
        result = self._result
        try:
            result._set(index, (succeeded, value))
        except Exception:  # A callback raised, just before the result would be marked ready.
            self._cache.pop(self._id, None)
            result._event.set()
            raise

    def fail(self, error: BaseException) -> None:
        self.is_over, result = True, self._result
        if not self.is_iterator:
            result._number_left = 1
            self.finish(0, False, error)
        elif self._cache.pop(self._id, None):
            with result._cond:
                result._items.append((False, error))
                result._length = result._index
                result._cond.notify_all()

    def crashed(self, index: int, error: BaseException) -> None:
        if self.is_iterator:  # Like any error, the crash takes the place of one item.
            self.finish(index, False, error)
        else:
            super().crashed(index, error)

    def give_up(self, why: Literal["failed", "stopped"], error: BaseException | None) -> None:
        super().give_up(why, error)
        self.progress.close()

    def all_submitted(self, count: int) -> None:
        super().all_submitted(count)
        self.progress.close()
        if self._id in self._cache:
            self._result._set_length(count)

    def remote_cause(self, text: str) -> BaseException:
        cause: BaseException = self._module.RemoteTraceback(text)
        return cause


def _function_and_length(tasks: Any) -> tuple[Call | None, int | None]:
    """Return an `imap`'s function and its input's length, each None if it is not known.

    They are read from the frames of stock's task generators, as to advance one could block.
    """
    function = None
    while frame := getattr(tasks, "gi_frame", None):
        given = frame.f_locals
        if "func" not in given:
            break
        function, tasks = given["func"], given.get("iterable", given.get("it"))
        if popen.name_of(function) not in ("mapstar", "starmapstar"):
            break
    with contextlib.suppress(Exception):
        return function, len(tasks)
    return function, None


def _as_calls(tasks: Any, module: ModuleType) -> Iterator[tuple[int, TaskCall]]:
    """Turn stock's task tuples into `(index, call)`, unwrapping the chunks of a map."""
    for _, index, function, args, kwargs in tasks:
        if function is module.mapstar or function is module.starmapstar:
            [(mapped, chunk)] = args
            way = FOR_EACH if function is module.mapstar else FOR_EACH_TUPLE
            yield index, TaskCall(mapped, way, chunk)
        else:
            yield index, TaskCall(function, ONCE, (args, kwargs))


class _StandIn(StandIn):
    """Takes the place of the pool's task queue, its change notifier, and its three threads."""

    _state = "RUN"

    def __init__(self, scheduler: Scheduler, cache: dict[int, Any], module: ModuleType) -> None:
        self.scheduler, self._cache, self._module = scheduler, cache, module

    def put(self, item: Any) -> None:
        """Submit a job's tasks, or close the scheduler when stock code signals with None."""
        __tracebackhide__ = True
        if item is None:
            if self._state != "RUN":
                self.scheduler.close()
            return
        tasks, set_length = item
        if set_length:  # Only `imap` and `imap_unordered` pass one.
            result = set_length.__self__
            function, total = _function_and_length(tasks)
            progress = Progress(popen.name_of(function), total)
            job = PoolJob(progress, None, result, self._cache, self._module)
        else:
            tasks = iter(tasks)
            if (first := next(tasks, None)) is None:
                return
            job_id, *_ = first
            [(_, call)] = _as_calls([first], self._module)
            result, function = self._cache[job_id], call.function
            tasks = itertools.chain([first], tasks)
            job = self._job_for(result, popen.name_of(function))
        condition = result._cond if job.is_iterator else result._event._cond
        waiting.make_sliced(condition, self.scheduler.raise_if_terminated)
        calls = _as_calls(tasks, self._module)
        self.scheduler.submitter.submit(job, function, calls, lazy=bool(set_length))

    def _job_for(self, result: Any, name: str) -> PoolJob:
        """Make the job for an `apply` or a `map`. Only a map's result has a chunk size."""
        if not hasattr(result, "_chunksize"):
            progress = self.scheduler.submitter.progress_for(name)
            return PoolJob(progress, 1, result, self._cache, self._module)
        total = len(result._value)
        job = PoolJob(Progress(name, total), total, result, self._cache, self._module)
        job.partial_results, job.chunk_size = PartialResults(streams=False), result._chunksize
        result._mpnb_results = job.partial_results
        job.progress.close()
        return job


class _NoProcessYet:
    """Fills a place in `pool._pool` until its worker starts.

    Stock `map` sizes its chunks by that list's length.
    """

    pid = exitcode = None

    def join(self, timeout: float | None = None) -> None: ...
    def terminate(self) -> None: ...
    def is_alive(self) -> bool:
        return False


def _list_process(processes: list[object], index: int, process: object) -> None:
    """Put a worker in `pool._pool`, which grows as machines join a cluster."""
    processes += [_NoProcessYet()] * (index + 1 - len(processes))
    processes[index] = process


def _make_process(factory: Callable[..., Any], context: BaseContext, **arguments: Any) -> Any:
    process = factory(context, **arguments)
    process.name = process.name.replace("Process", "PoolWorker")
    process.daemon = True
    return process


def _fail_jobs(module: ModuleType, pool: Any, error: BaseException) -> None:
    for result in list(pool._cache.values()):
        PoolJob(Progress(""), 1, result, pool._cache, module).fail(error)


def _are_valid(processes: int | None, max_tasks: object, initializer: object) -> bool:
    return (
        (processes is None or processes >= 1)
        and (max_tasks is None or (isinstance(max_tasks, int) and max_tasks > 0))
        and (initializer is None or callable(initializer))
    )


def init(
    stock: Stock,
    pool: Any,
    processes: int | None = None,
    initializer: Callable[..., object] | None = None,
    initargs: Iterable[object] = (),
    maxtasksperchild: int | None = None,
    context: BaseContext | None = None,
) -> None:
    """Replace `Pool.__init__`: set the pool up on a scheduler, and start its workers.

    The stock constructor still gets invalid arguments, thread pools, unknown start methods, and
    subclasses with queues of their own.
    """
    __tracebackhide__ = True
    package = popen.package_of(pool)
    module = sys.modules[f"{package}.pool"]
    pool._state = module.INIT  # `__del__` reads it, however this ends.
    valid = _are_valid(processes, maxtasksperchild, initializer)
    chosen = (
        None
        if isinstance(pool, module.ThreadPool)
        else context or sys.modules[package].get_context()
    )
    if not (valid and chosen and chosen.get_start_method() in popen.METHODS):
        stock(pool, processes, initializer, initargs, maxtasksperchild, context)
        return
    size = processes or getattr(os, "process_cpu_count", os.cpu_count)() or 1
    if stock_pool.has_own_queues(pool, module) and not fallback_hooks.is_on():
        if placement.current_cluster():
            journal.say(
                f"A {type(pool).__name__} has queues of its own, so it stays on this machine."
            )
        stock_pool.watch(pool, size, functools.partial(_fail_jobs, module))
        stock(pool, processes, initializer, initargs, maxtasksperchild, context)
        return
    # `range` refuses a size that is not an integer, as it does in stock code.
    group = Group("pool", len(range(size)), chosen.get_start_method())
    group.is_unlimited = processes is None
    factory = functools.partial(_make_process, pool.Process, chosen)
    scheduler = placement.scheduler_for(
        group, factory, Initializer(initializer, tuple(initargs)), maxtasksperchild
    )
    size = group.size
    pool._ctx, pool._processes, pool._cache = chosen, size, {}
    pool._initializer, pool._initargs = initializer, initargs
    pool._maxtasksperchild = maxtasksperchild
    pool._pool = [_NoProcessYet()] * size
    scheduler.on_process = functools.partial(_list_process, pool._pool)
    stand_in = _StandIn(scheduler, pool._cache, module)
    pool._taskqueue = pool._change_notifier = stand_in
    pool._worker_handler = pool._task_handler = pool._result_handler = stand_in
    pool._terminate = module.util.Finalize(pool, scheduler.terminate, exitpriority=15)
    try:
        if not fallback_hooks.is_on():
            with popen.starting_soon(group, size):
                scheduler.start_workers(size)
    except BaseException:
        pool._terminate()
        raise
    pool._state = module.RUN


def map_async(
    stock: Stock,
    pool: Any,
    func: object,
    iterable: Iterable[object],
    mapper: object,
    chunksize: int | None = None,
    *callbacks: object,
    **named: object,
) -> object:
    """Wrap `Pool._map_async`: on a cluster, cut enough chunks for machines that are yet to join."""
    __tracebackhide__ = True
    stand_in = getattr(pool, "_taskqueue", None)
    group = stand_in.scheduler.group if isinstance(stand_in, _StandIn) else None
    if chunksize is None and group and group.is_remote and group.is_unlimited:
        iterable = iterable if isinstance(iterable, Sized) else list(iterable)
        chunksize = len(iterable) // max(4 * group.size, _FEWEST_CLUSTER_CHUNKS) or 1
    return stock(pool, func, iterable, mapper, chunksize, *callbacks, **named)


def repopulate(stock: Stock, pool: Any) -> None:
    """Replace `Pool._repopulate_pool`: start workers until there are `pool._processes`.

    A well-known recipe grows a pool by raising that number and calling this.
    """
    stand_in = getattr(pool, "_taskqueue", None)
    if not isinstance(stand_in, _StandIn):
        stock(pool)
        return
    scheduler = stand_in.scheduler
    pool._pool += [_NoProcessYet()] * (pool._processes - len(pool._pool))
    scheduler.group.size = scheduler.group.sharing_cores = len(pool._pool)
    scheduler.start_workers(0 if fallback_hooks.is_on() else scheduler.group.size)


def wait_for_call(stock: Stock, pool: Pool, *args: object, **kwargs: object) -> object:
    """Wrap `map`, `starmap` and `apply`, so that an interrupt also stops their tasks.

    Once such a call is interrupted, no one can get its results.
    """
    __tracebackhide__ = True
    stand_in = getattr(pool, "_taskqueue", None)
    if not isinstance(stand_in, _StandIn):
        return stock(pool, *args, **kwargs)
    earlier = next(stand_in._module.job_counter)
    try:
        return stock(pool, *args, **kwargs)
    except KeyboardInterrupt as cause:
        stand_in.scheduler.interrupt(
            lambda job: isinstance(job, PoolJob) and job._id > earlier, cause
        )
        raise
