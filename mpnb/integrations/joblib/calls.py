"""Runs one call of `Parallel`, in the kernel: submits its batches, and calls joblib back.

The package's docstring says which thread does what.
"""

from __future__ import annotations

import itertools
import queue
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from joblib.externals.loky import process_executor as loky

from mpnb.base import threads
from mpnb.base.errors import WorkerCrash
from mpnb.base.host import host
from mpnb.checkpoints import active
from mpnb.integrations.joblib import totals, workers
from mpnb.integrations.joblib.memmaps import Memmaps
from mpnb.integrations.joblib.tasks import AtomRunner, Runner, UniformRunner
from mpnb.pools.in_kernel import losses
from mpnb.pools.in_kernel.jobs import Job
from mpnb.pools.in_kernel.progress import Progress
from mpnb.pools.partial import PartialResults
from mpnb.serialize.paths import ATOM_IDS
from mpnb.start.in_kernel import popen
from mpnb.state.payloads import FOR_EACH_CALL, FOR_EACH_TUPLE, TaskCall, is_stateless
from mpnb.waits import waiting

_SHORT_BATCH = 16  # A longer batch has tiny items, so the time to pickle each of them matters.
_GENERATORS_BYTES = 16 << 20  # Of results that are kept. A generator is chosen to save memory.


class Outcome(NamedTuple):
    """The result of one batch: the list of its values, or an exception."""

    succeeded: bool
    value: Any
    is_restored: bool = False  # Some of its results came from a checkpoint.


Callback = Callable[[Outcome], object]
Item = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class TerminatedWorkerError(WorkerCrash, loky.TerminatedWorkerError):  # type: ignore[misc]
    """A worker's crash, as the exception that callers of joblib catch. It pickles as loky's."""

    __module__ = "mpnb"

    def __reduce__(self) -> tuple[Any, ...]:
        return loky.TerminatedWorkerError, self.args


def _as_lokys(crash: BaseException) -> TerminatedWorkerError:
    error = TerminatedWorkerError(*crash.args)
    error.__dict__.update(vars(crash))  # Its notes.
    return error


class _BatchJob(Job):
    """One of joblib's batches, as a job of one task. Its outcome goes on the call's queue."""

    has_error_callback = True  # joblib raises every error, so none need be printed as unheard.

    def __init__(self, call: ParallelCall, size: int, callback: Callback) -> None:
        self.first = call.progress.submitted  # Read before this job adds its own items.
        super().__init__(call.progress, size)
        self.call, self._size, self.partial_results = call, size, call.results
        self.origin = call.origin
        self._callbacks = [callback]  # It is taken out when used, so that it is called only once.
        self.save_in(call.checkpoint)

    def users_call(self, call: TaskCall) -> TaskCall:
        return call._replace(function=getattr(call.function, "function", None))

    def finish(self, index: int, succeeded: bool, value: object) -> None:
        is_loss = not succeeded and losses.is_loss(value)
        if is_loss and type(value) is WorkerCrash:
            value = _as_lokys(value)
        if is_loss and self.call.put_off(value):
            succeeded, value = True, [None] * self._size  # So that joblib submits the rest.
        if self._callbacks:
            outcome = Outcome(succeeded, value, self.has_restored)
            self.call.finished.put((self._callbacks.pop(), outcome))

    def fail(self, error: BaseException) -> None:
        self.finish(0, False, _as_lokys(error) if type(error) is WorkerCrash else error)

    def remote_cause(self, text: str) -> BaseException:
        """Wrap a worker's traceback in loky's class, which adds the quotes again."""
        cause: BaseException = loky._RemoteTraceback(text.removeprefix('\n"""\n')[:-3])
        return cause


class ParallelCall:
    """One call of `Parallel`, which borrows workers from its first batch until `end`."""

    progress: Progress  # From its first batch on.

    def __init__(
        self, parallel: Any, spec: workers.WorkerSpec, arrays: Memmaps, nested: object, idle: float
    ) -> None:
        self.origin, self.checkpoint = host.origin, active.current()
        self.last_was_restored = False  # Of the batch that joblib is being called back for.
        # The batches whose callbacks are due. None only wakes the reader, as the call ends.
        self.finished: queue.SimpleQueue[tuple[Callback, Outcome] | None] = queue.SimpleQueue()
        self._parallel = parallel
        self._spec, self._size = spec, spec.size
        self._idle_timeout = idle
        self._arrays = arrays
        self._runner = Runner(nested, arrays)
        self._atom_runner: AtomRunner | None = None
        self._has_thread = parallel.return_generator or parallel.timeout is not None
        self._workers: workers.Workers | None = None
        self._unfinished = 0  # Batches that have been submitted, and not yet called back.
        self._stops = 0  # The scheduler's count of stops, as this call began.
        self._is_over = False
        self.failure: BaseException | None = None
        self.results = PartialResults(
            streams=bool(parallel.return_generator), limit=_GENERATORS_BYTES
        )

    def put_off(self, error: Any) -> bool:
        """Keep a lost item's error until the others have run, unless results are being read."""
        if not self._parallel.return_generator:
            self.failure = self.failure or error
        return not self._parallel.return_generator

    def submit(self, items: list[Item], callback: Callback) -> None:
        """Submit one batch as a task. joblib holds its lock meanwhile."""
        __tracebackhide__ = True
        if self._is_over:
            return
        if not (borrowed := self._workers):
            borrowed = self._begin(items)
        scheduler = borrowed.scheduler
        batch = _BatchJob(self, len(items), callback)
        self._unfinished += 1
        # The user may have pressed Stop at a moment when the scheduler had no batch of this call.
        if scheduler.stops != self._stops:
            scheduler.abandon([batch], WorkerCrash("joblib's workers were stopped by the user."))
            return
        task = self._task_for(items)
        scheduler.submitter.submit(batch, task.function, iter([(0, task)]))

    def _task_for(self, items: list[Item]) -> TaskCall:
        """Make a task of a batch, with the cheapest runner that suits its items."""
        first = items[0][0]
        arguments = [args for each, args, kwargs in items if each is first and not kwargs]
        if len(arguments) == len(items):
            # This runs for every argument of every item, so the loop is left to C.
            kinds = map(id, map(type, itertools.chain.from_iterable(arguments)))
            if ATOM_IDS.issuperset(kinds) and is_stateless(first):
                # The runner is kept, because the same object is packed only once.
                if not self._atom_runner or self._atom_runner.function is not first:
                    self._atom_runner = AtomRunner(self._runner.nested, self._arrays, first)
                return TaskCall(self._atom_runner, FOR_EACH_TUPLE, arguments)
            if len(items) > _SHORT_BATCH:
                runner = UniformRunner(self._runner.nested, self._arrays, first)
                return TaskCall(runner, FOR_EACH_TUPLE, arguments)
        return TaskCall(self._runner, FOR_EACH_CALL, items)

    def _begin(self, items: list[Item]) -> workers.Workers:
        """Borrow workers, and start the call's progress and its thread, at the first batch."""
        __tracebackhide__ = True
        total = totals.at_first_batch(self._parallel, len(items))
        self.progress = Progress(popen.name_of(items[0][0]), total)
        borrowed = self._workers = workers.borrow(self._spec)
        self._stops = borrowed.scheduler.stops
        borrowed.prepare()
        if self._has_thread:
            threads.Thread(
                "mpnb joblib call", self._call_back_until_over, self._fail
            ).start_or_raise()
        return borrowed

    def _call_back(self, seconds: float | None) -> bool:
        """Wait for one batch to finish, and run its callback. Return whether one had finished."""
        __tracebackhide__ = True
        try:
            finished = self.finished.get(timeout=seconds)
        except queue.Empty:
            return False
        if finished:
            callback, outcome = finished
            self.last_was_restored = outcome.is_restored
            callback(outcome)
            self._unfinished -= 1
            if self._spec.is_unlimited:
                self._keep_up_with_cluster()
            if self._has_dispatched_all():
                self.progress.total = self.progress.submitted
                self.progress.close()
        return bool(finished)

    def _keep_up_with_cluster(self) -> None:
        """Have joblib submit two more batches for each thread that the cluster has gained."""
        size = self._workers.scheduler.group.size if self._workers else 0
        for _ in range(2 * (size - self._size)):
            if getattr(self._parallel, "_original_iterator", None) is not None:
                self._parallel.dispatch_next()
        self._size = max(size, self._size)

    def _has_dispatched_all(self) -> bool:
        is_spent = getattr(self._parallel, "_original_iterator", True) is None
        return is_spent and self._parallel.pre_dispatch != "all" and not self._is_aborting()

    def _is_aborting(self) -> bool:
        return bool(getattr(self._parallel, "_aborting", False))

    def _call_back_until_over(self) -> None:
        while not self._is_over:
            began = time.monotonic()
            self._call_back(0.25)
            if self.origin in host.origins.values():  # Its cell is running, and joblib polls there.
                for listener in waiting.on_wait:
                    listener(self.origin, time.monotonic() - began)

    def _fail(self, error: RuntimeError) -> None:
        """Abort the call because its thread has died, or joblib would wait for ever.

        A `SystemExit` from the user's generator is one cause.
        """
        self.failure, self._parallel._aborting = error, True

    def retrieve(self) -> None:
        """Run callbacks until every batch has finished, unless the call has a thread to do so.

        joblib would poll. This wakes at once, and it runs the tasks in single-process mode.
        """
        __tracebackhide__ = True

        def is_done(seconds: float) -> bool:
            __tracebackhide__ = True
            while self._unfinished and not self._is_aborting():
                if not self._call_back(seconds):
                    return False
                seconds = 0
            return True

        if self._workers and self._parallel.pre_dispatch == "all":
            self.progress.total = self.progress.submitted
        if not self._has_thread:
            waiting.wait_in_slices(is_done, None)

    def end(self) -> None:
        """End the call, however it went: abort its unfinished tasks, and give back the workers."""
        if self._is_over:
            return
        self._is_over = True
        self.finished.put(None)
        if borrowed := self._workers:
            if isinstance(sys.exception(), GeneratorExit):  # Its reader wanted no more.
                self.results.discard()
            try:
                if self._unfinished:
                    borrowed.abort(lambda job: getattr(job, "call", None) is self)
            finally:
                if self._is_aborting():  # The error may be that of the user's generator.
                    self.results.mark_incomplete()
                self.progress.close()
                self._arrays.release()
                borrowed.give_back(self._idle_timeout)
