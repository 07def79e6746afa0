"""Defines a job, which is one call of `map` or `submit`, and the tasks that it is split into."""

from __future__ import annotations

import collections
import functools
import itertools
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from mpnb.base.host import host
from mpnb.base.options import options
from mpnb.channel.slot import NO_ITEM, Slot
from mpnb.checkpoints import active
from mpnb.pools import items
from mpnb.pools.in_kernel.progress import Progress
from mpnb.pools.partial import PartialResults, Piece
from mpnb.state.payloads import ONCE, Payload, TaskCall, perform, unpack
from mpnb.state.pickled_globals import GlobalsSnapshot
from mpnb.workers.in_kernel.worker import Running

if TYPE_CHECKING:
    from mpnb.checkpoints.resuming import ResumedJob
    from mpnb.checkpoints.saved import Chunk

# A handle counts as this many bytes, so that descriptors too limit what is pickled ahead.
_HANDLE_WEIGHT = 1 << 18
_FEW_ITEMS = 256
_sequence = itertools.count()  # Orders tasks by submission, for those that are queued again.


class Job:
    """Counts one call's items. Pools and executors each subclass it to deliver results.

    Several jobs may count towards one `Progress`, which is what the user is shown as a job.
    """

    snapshot: GlobalsSnapshot | None = None  # The globals at submit, for tasks pickled later.
    in_kernel = False  # Its tasks run in the kernel, in single-process mode.
    concurrent = False  # In the kernel, its tasks may wait for each other, so each needs a thread.
    reads_variables = False  # In the kernel, its code reads variables, so it must run at submit.
    is_lazy = False  # Its input is read as it goes, as an `imap`'s is.
    is_over = False  # It has failed or been stopped as a whole, so no more results are delivered.
    has_failed = False
    has_callback = has_error_callback = False
    names_inputs = True
    stays_in_worker: str | None = None  # Why single-process mode must not take it over.
    partial_results: PartialResults | None = None  # Only a map has them.
    first = chunk_size = 0  # In a map, task `n` begins at item `first + n * chunk_size`.
    call_prefix = ""  # How the text of an input begins.
    # A job that is saved has these. See `restoring`.
    checkpoint: active.OpenBlock | None = None
    record: ResumedJob | None = None
    has_restored = False
    chunks: dict[int, Chunk]  # By task, until each is pickled.
    restored_tasks: collections.deque[tuple[int, object]]  # Those that are yet to be delivered.

    def __init__(self, progress: Progress, count: int | None) -> None:
        """With no `count`, items are counted as they come, until `all_submitted` is called."""
        self.origin, self.timeout = host.origin, options.task_timeout
        self.progress, self.name = progress, progress.function
        self._left = 1 if count is None else count
        progress.submitted += count or 0
        progress.hold(self)
        if active.blocks:
            self.save_in(active.current())

    def save_in(self, checkpoint: active.OpenBlock | None) -> None:
        self.checkpoint, self.restored_tasks = checkpoint, collections.deque()

    def users_call(self, call: TaskCall) -> TaskCall:
        """Return a task's call without any wrapper that mpnb has put around the function."""
        return call

    def count_submitted(self, count: int) -> None:
        self._left += count
        self.progress.submitted += count

    def count(self, done: int, failed: int = 0, dropped: int = 0) -> None:
        """Count items as done, failed or never to be run.

        Call before delivering their results, so that whoever waits finds the progress up to date.
        """
        progress = self.progress
        progress.done += done
        if failed or dropped:
            progress.failed += failed
            progress.dropped += dropped
            progress.went_wrong("failed" if failed else "stopped")
        self._left -= done + failed + dropped
        if self._left <= 0:
            progress.release(self)

    def give_up(self, why: Literal["failed", "stopped"], error: BaseException | None) -> None:
        """Count all the remaining items as never to be run. This delivers nothing."""
        if self._left > 0:
            self.progress.went_wrong(why)
            self.count(0, 0, self._left)
            if self.partial_results:
                self.partial_results.mark_incomplete(error)

    def claim(self) -> bool:
        """Mark the job as started, before a task first runs. Return False if it was cancelled."""
        return True

    def finish(self, index: int, succeeded: bool, value: object) -> None:
        """Deliver the result or the exception of task `index`."""
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        """End the whole job now, with this error."""
        raise NotImplementedError

    def crashed(self, index: int, error: BaseException) -> None:
        """Deliver the error for a task whose worker died. By default the whole job fails."""
        self.give_up("failed", error)
        self.fail(error)

    def all_submitted(self, count: int) -> None:
        """Fix a lazy job's total, once the last of its tasks is known."""
        self.progress.total = self.progress.submitted
        self._left -= 1
        self.count(0)

    def remote_cause(self, text: str) -> BaseException:
        """Wrap a worker's traceback in the exception that stock code gives as `__cause__`."""
        raise NotImplementedError


class Task:
    """One call, or one chunk of a map, that a worker runs.

    Items `start` to `stop` of the chunk are the next to run, and then the ranges in `later`.
    """

    # These are defaults on the class, as most tasks never change most of them.
    start = 0
    number = 0  # Given by the dispatcher that takes it.
    attempts = 0  # How many workers have died with it first in their batch.
    losses = 0  # How many of a cluster's machines have been lost with it so.
    later: tuple[tuple[int, int], ...] = ()  # The ranges that follow items which were lost.
    pieces: dict[int, Piece] | None = None  # Results that were sent ahead, by position.
    error: BaseException | None = None  # What it is to fail with, once the rest has run.
    chunk: Chunk | None = None  # If it is saved. Its items are then only those that must run.
    _arguments: Any = None

    def __init__(
        self,
        job: Job,
        index: int,
        call: TaskCall,
        payload: Payload | None,
        snapshot: GlobalsSnapshot | None,
        plain: bytes | None,
    ) -> None:
        """`plain` is a pickle of the arguments, if unpickling it would run no one's code.

        There is no `payload` for a task in the kernel whose arguments could not be copied.
        """
        self.job, self.index, self.way = job, index, call.way
        self.payload, self.snapshot, self.plain = payload, snapshot, plain
        self.call = None if payload else call
        self.stop = self.size = size_of(call)
        self.sequence = next(_sequence)
        self.weight = 0
        if payload:
            self.weight = len(payload.data) + payload.size + _HANDLE_WEIGHT * len(payload.handles)

    @property
    def left(self) -> int:
        return self.stop - self.start + sum(stop - start for start, stop in self.later)

    @property
    def sends_each(self) -> bool:
        """Whether each result is sent as it comes, however quick its item was.

        One that is held back dies with a worker that times out, and is missing from a checkpoint.
        """
        return (self.job.timeout is not None or bool(self.chunk)) and self.size <= _FEW_ITEMS

    def input_at(self, position: int) -> str | None:
        """Return an item's input as text, or None if only whoever runs the task can tell."""
        if self.plain is None or not 0 <= position < self.size:
            return None
        if (arguments := self._arguments) is None:
            arguments = self._arguments = pickle.loads(self.plain)
        item = arguments if self.way == ONCE else arguments[position]
        return items.input_text(self.job.call_prefix, self.way, item)

    def running(self, slot: Slot) -> Running | None:
        """Describe the running item, given the slot of whoever is running this task."""
        position, since, text = slot.item, slot.item_since, slot.input.decode(errors="replace")
        if position == NO_ITEM:  # The task is being unpickled, or its result pickled.
            return Running(None, text or self.input_at(0), 0, 0) if self.size == 1 else None
        quick = max(0, position - self.start)
        return Running(f"{self.number}.{position}", text or self.input_at(position), since, quick)

    def unpack(self) -> TaskCall:
        return _unpack(self.payload, self.call)

    def again(self, position: int | None) -> Callable[[], Any]:
        """Return a function that runs one item again (with no `position`, the whole task).

        It holds neither the job nor the globals, so it is cheap to keep for `%mpnb debug`.
        """
        return functools.partial(_run, self.payload, self.call, position)


def size_of(call: TaskCall) -> int:
    return 1 if call.way == ONCE else len(call.arguments)


def _unpack(payload: Payload | None, call: Any) -> TaskCall:
    if payload:
        call = unpack(payload.data, payload.handles, "The task")
        if payload.head:
            return TaskCall(*unpack(payload.head, [], "The task"))._replace(arguments=call)
    return TaskCall(*call)


def _run(payload: Payload | None, call: TaskCall | None, position: int | None) -> object:
    __tracebackhide__ = True
    function, way, arguments = _unpack(payload, call)
    if way != ONCE and position is not None:
        arguments = arguments[position : position + 1]
    return perform(function, way, arguments)
