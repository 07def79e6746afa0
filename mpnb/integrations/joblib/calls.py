"""One call of `Parallel`: its batches, and the callbacks through which joblib submits more.

A callback takes joblib's lock and runs the user's generator, so no dispatcher may call it. The
thread that waits for the results does, or one of the call's own if it must be free to return.
"""

from __future__ import annotations

import itertools
import queue
from collections.abc import Callable
from typing import Any, NamedTuple

from joblib.externals.loky import process_executor as loky

from mpnb.base import threads
from mpnb.base.errors import WorkerCrash
from mpnb.base.host import host
from mpnb.integrations.joblib import totals, workers
from mpnb.integrations.joblib.memmaps import Memmaps
from mpnb.integrations.joblib.tasks import AtomRunner, Runner, UniformRunner
from mpnb.pools.in_kernel.jobs import Job
from mpnb.pools.in_kernel.progress import Progress
from mpnb.serialize.paths import ATOMS
from mpnb.start.in_kernel import popen
from mpnb.state.payloads import FOR_EACH_CALL, FOR_EACH_TUPLE, TaskCall, is_stateless
from mpnb.waits import waiting

_FEW = 16  # A longer batch is one of tiny items, whose every microsecond shows.
_ATOMS = frozenset(map(id, ATOMS))  # A metaclass may have no hash.


class Outcome(NamedTuple):
    succeeded: bool
    value: Any


Callback = Callable[[Outcome], object]
Item = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class TerminatedWorkerError(WorkerCrash, loky.TerminatedWorkerError):  # type: ignore[misc]
    """What callers of joblib catch when a worker dies."""

    __module__ = "mpnb"

    def __reduce__(self) -> tuple[Any, ...]:
        return loky.TerminatedWorkerError, self.args


class _Batch(Job):
    def __init__(self, call: ParallelCall, size: int, callback: Callback) -> None:
        super().__init__(call.progress, size)
        self.call, self.origin, self._callbacks = call, call.origin, [callback]

    def finish(self, index: int, succeeded: bool, value: object) -> None:
        if self._callbacks:
            self.call.finished.put((self._callbacks.pop(), Outcome(succeeded, value)))

    def fail(self, error: BaseException) -> None:
        is_crash = type(error) is WorkerCrash
        self.finish(0, False, TerminatedWorkerError(*error.args) if is_crash else error)

    def remote_cause(self, text: str) -> BaseException:
        cause: BaseException = loky._RemoteTraceback(text.removeprefix('\n"""\n')[:-3])
        return cause


class ParallelCall:
    progress: Progress  # From its first batch on.

    def __init__(
        self, parallel: Any, wanted: workers.Wanted, arrays: Memmaps, nested: Any, idle: float
    ) -> None:
        self.origin = host.origin
        self.finished: queue.SimpleQueue[tuple[Callback, Outcome] | None] = queue.SimpleQueue()
        self._parallel, self._wanted, self._idle_timeout = parallel, wanted, idle
        self._arrays, self._runner = arrays, Runner(nested, arrays)
        self._for_atoms: AtomRunner | None = None
        self._has_thread = parallel.return_generator or parallel.timeout is not None
        self._workers: workers.Workers | None = None
        self._unfinished = self._stops = 0
        self._is_over = False
        self.failure: RuntimeError | None = None

    def submit(self, items: list[Item], callback: Callback) -> None:
        """joblib holds its lock meanwhile."""
        __tracebackhide__ = True
        if self._is_over:
            return
        if not (borrowed := self._workers):
            borrowed = self._begin(items)
        scheduler, batch = borrowed.scheduler, _Batch(self, len(items), callback)
        self._unfinished += 1
        if scheduler.stops != self._stops:  # At a moment when none of its batches was there.
            scheduler.abandon([batch], WorkerCrash("joblib's workers were stopped by the user."))
            return
        task = self._task_for(items)
        scheduler.submitter.submit(batch, task.function, iter([(0, task)]))

    def _task_for(self, items: list[Item]) -> TaskCall:
        first = items[0][0]
        arguments = [args for each, args, kwargs in items if each is first and not kwargs]
        if len(arguments) == len(items):
            kinds = map(id, map(type, itertools.chain.from_iterable(arguments)))
            if _ATOMS.issuperset(kinds) and is_stateless(first):
                # While it is the same one, it is packed only once.
                if not self._for_atoms or self._for_atoms.function is not first:
                    self._for_atoms = AtomRunner(self._runner.nested, self._arrays, first)
                return TaskCall(self._for_atoms, FOR_EACH_TUPLE, arguments)
            if len(items) > _FEW:
                runner = UniformRunner(self._runner.nested, self._arrays, first)
                return TaskCall(runner, FOR_EACH_TUPLE, arguments)
        return TaskCall(self._runner, FOR_EACH_CALL, items)

    def _begin(self, items: list[Item]) -> workers.Workers:
        __tracebackhide__ = True
        total = totals.at_first_batch(self._parallel, len(items))
        self.progress = Progress(popen.name_of(items[0][0]), total)
        borrowed = self._workers = workers.borrow(self._wanted)
        self._stops = borrowed.scheduler.stops
        borrowed.prepare()
        if self._has_thread:
            threads.Thread(
                "mpnb joblib call", self._call_back_until_over, self._fail
            ).start_or_raise()
        return borrowed

    def _call_back(self, seconds: float | None) -> bool:
        """Returns whether a batch had finished."""
        __tracebackhide__ = True
        try:
            finished = self.finished.get(timeout=seconds)
        except queue.Empty:
            return False
        if finished:
            callback, outcome = finished
            callback(outcome)
            self._unfinished -= 1
            if self._has_dispatched_all():
                self.progress.total = self.progress.submitted
                self.progress.close()
        return bool(finished)

    def _has_dispatched_all(self) -> bool:
        is_spent = getattr(self._parallel, "_original_iterator", True) is None
        return is_spent and self._parallel.pre_dispatch != "all" and not self._is_aborting()

    def _is_aborting(self) -> bool:
        return bool(getattr(self._parallel, "_aborting", False))

    def _call_back_until_over(self) -> None:
        while not self._is_over:
            self._call_back(None)

    def _fail(self, error: RuntimeError) -> None:
        """Such as by a `SystemExit` from the user's generator. joblib would wait for ever."""
        self.failure, self._parallel._aborting = error, True

    def retrieve(self) -> None:
        """joblib would poll. This wakes at once, and runs the tasks in single-process mode."""
        __tracebackhide__ = True

        def is_done(seconds: float) -> bool:
            __tracebackhide__ = True
            while self._unfinished and not self._is_aborting():
                if not self._call_back(seconds):
                    return False
                seconds = 0
            return True

        if not self._has_thread:
            waiting.attend(is_done, None)

    def end(self) -> None:
        """However it went. No task of this call goes on afterwards."""
        if self._is_over:
            return
        self._is_over = True
        self.finished.put(None)
        if borrowed := self._workers:
            try:
                if self._unfinished:
                    borrowed.abort(lambda job: getattr(job, "call", None) is self)
            finally:
                self.progress.close()
                self._arrays.release()
                borrowed.give_back(self._idle_timeout)
