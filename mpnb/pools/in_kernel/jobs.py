"""A job is one call of `map` or `submit`; a task is the part of it that one worker runs."""

from __future__ import annotations

import functools
import itertools
import pickle
from collections.abc import Callable
from typing import Any, Literal

from mpnb.base.host import host
from mpnb.base.options import options
from mpnb.channel.slot import NO_ITEM, Slot
from mpnb.pools import items
from mpnb.pools.in_kernel.progress import Progress
from mpnb.pools.partial import Finished, Piece
from mpnb.state.payloads import ONCE, Payload, TaskCall, perform, unpack
from mpnb.state.pickled_globals import GlobalsSnapshot
from mpnb.workers.in_kernel.worker import Running

_HANDLE_WEIGHT = 1 << 18  # So that descriptors, like bytes, limit what is packed ahead.
_sequence = itertools.count()


class Job:
    """Pools and executors each subclass this to deliver results in their own way.

    Several may count towards one `Progress`, which is what the user is shown as a job.
    """

    snapshot: GlobalsSnapshot | None = None
    in_kernel = False
    concurrent = False  # In the kernel, its tasks may wait for each other, so each needs a thread.
    reads_variables = False
    is_lazy = False
    is_over = False
    has_failed = False
    has_error_callback = False
    finished: Finished | None = None  # A map's. Task `n` begins at `first + n * chunk_size`.
    first = chunk_size = 0
    opening = ""  # How the text of an input begins.

    def __init__(self, progress: Progress, count: int | None) -> None:
        """With no `count`, its items are counted as they come, until `all_submitted`."""
        self.origin, self.timeout = host.origin, options.task_timeout
        self.progress, self.name = progress, progress.function
        self._left = 1 if count is None else count
        progress.submitted += count or 0
        progress.hold(self)

    def count_submitted(self, count: int) -> None:
        self._left += count
        self.progress.submitted += count

    def count(self, done: int, failed: int = 0, dropped: int = 0) -> None:
        """Before the results are delivered, so that whoever waits for them finds it up to date."""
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
        """What is left of it will not be run."""
        if self._left > 0:
            self.progress.went_wrong(why)
            self.count(0, 0, self._left)
            if self.finished:
                self.finished.cut_short(error)

    def claim(self) -> bool:
        """Called before a task first starts. False if it has been cancelled."""
        return True

    def finish(self, index: int, succeeded: bool, value: object) -> None:
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        """End the whole job now."""
        raise NotImplementedError

    def crashed(self, index: int, error: BaseException) -> None:
        self.give_up("failed", error)
        self.fail(error)

    def all_submitted(self, count: int) -> None:
        """Called once the last of a lazy job's tasks is known."""
        self.progress.total = self.progress.submitted
        self._left -= 1
        self.count(0)

    def remote_cause(self, text: str) -> BaseException:
        raise NotImplementedError


class Task:
    """Items `start` to `stop` of its chunk are the next to run, and then those in `later`."""

    # Most tasks need none of these.
    start = number = attempts = 0
    later: tuple[tuple[int, int], ...] = ()  # What follows an item that was ended.
    pieces: dict[int, Piece] | None = None  # Results that were sent ahead, by position.
    error: BaseException | None = None  # What it is to fail with, once the rest has run.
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
        """`plain` is its arguments' pickle, if to read that would run no one's code.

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

    def input_at(self, position: int) -> str | None:
        if self.plain is None or not 0 <= position < self.size:
            return None
        if (arguments := self._arguments) is None:
            arguments = self._arguments = pickle.loads(self.plain)
        item = arguments if self.way == ONCE else arguments[position]
        return items.input_text(self.job.opening, self.way, item)

    def running(self, slot: Slot) -> Running | None:
        """Call with the slot of whoever has this task."""
        position, since, text = slot.item, slot.item_since, slot.input.decode(errors="replace")
        if position == NO_ITEM:  # It is being unpickled, or its result pickled.
            return Running(None, text or self.input_at(0), 0, 0) if self.size == 1 else None
        quick = max(0, position - self.start)
        return Running(f"{self.number}.{position}", text or self.input_at(position), since, quick)

    def unpack(self) -> TaskCall:
        return _unpack(self.payload, self.call)

    def again(self, position: int | None) -> Callable[[], Any]:
        """It holds neither the job nor the globals, so it is cheap to keep for `%mpnb debug`."""
        return functools.partial(_run, self.payload, self.call, position)


def size_of(call: TaskCall) -> int:
    return 1 if call.way == ONCE else len(call.arguments)


def _unpack(payload: Payload | None, call: Any) -> TaskCall:
    if payload:
        call = unpack(payload.data, payload.handles, "The task")
        if payload.head:
            return TaskCall(*unpack(payload.head, [], "The task"))._replace(arguments=call)
    return TaskCall(*call)


def _run(payload: Payload | None, call: TaskCall | None, position: int | None) -> Any:
    __tracebackhide__ = True
    function, way, arguments = _unpack(payload, call)
    if way != ONCE and position is not None:
        arguments = arguments[position : position + 1]
    return perform(function, way, arguments)
