"""A crew's way in: tasks are packed in the thread that submits them, and queued in order."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from mpnb.base import journal
from mpnb.base.errors import TransferError
from mpnb.namespace import bytecode, scripts
from mpnb.pools.jobs import Job, Task
from mpnb.serialize import dilled
from mpnb.state import payloads
from mpnb.state.payloads import ONCE, Message, TaskCall, pack_task
from mpnb.state.pickled_globals import Frame

if TYPE_CHECKING:
    from mpnb.pools.scheduler import Crew

_PACK_AHEAD = 128 << 20  # Past this, arguments are packed when their turn comes, as stock does.
_READ_AHEAD, _READ_AHEAD_BYTES = 1024, 1 << 20  # For `imap`, whose input may have no end.

Calls = Iterator[tuple[int, TaskCall]]


class Diversion:
    """The fallback replaces these."""

    is_on: Callable[[], bool] = staticmethod(lambda: False)
    before_submit: Callable[[Job, Any], object] = staticmethod(lambda job, function: None)
    wake: Callable[[Crew], object] = staticmethod(lambda crew: None)
    after_submit: Callable[[Crew, Job], object] = staticmethod(lambda crew, job: None)


diversion = Diversion()


class _Head(NamedTuple):
    function: Any
    way: int
    frame: Frame
    data: bytes
    names: set[str]


class Intake:
    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self.lock = threading.RLock()
        self.weight = 0  # Of what has been packed and not yet taken.
        self.feeds: collections.deque[tuple[Job, Iterator[Any]]] = collections.deque()
        self._refused: collections.deque[tuple[Job, int, TransferError]] = collections.deque()
        self._head: _Head | None = None
        self._results_seen = 0
        self._plain = payloads.PlainPacker()

    def submit(self, job: Job, function: Any, calls: Calls, *, lazy: bool = False) -> None:
        """Globals are packed before this returns. So are arguments, unless there are very many."""
        __tracebackhide__ = True
        job.is_lazy = lazy
        with self.lock:
            job.in_kernel = in_kernel = diversion.is_on()
            if in_kernel:
                diversion.before_submit(job, function)
                self._submit(job, calls, set())
            else:
                self._submit_to_workers(job, function, calls)
        self._tell_of_refusals()
        if in_kernel:
            diversion.after_submit(self.crew, job)
        else:
            self.crew.staff_for_the_queue()

    def _submit_to_workers(self, job: Job, function: Any, calls: Calls) -> None:
        ledger = self.crew.group.ledger
        named: set[str] = set()
        idle = self.crew.results_delivered > self._results_seen and not self.crew.waiting
        self._results_seen = self.crew.results_delivered
        with ledger.lock:
            ledger.refresh()
            if job.is_lazy or self.weight > _PACK_AHEAD:
                with contextlib.suppress(TransferError):  # Each task will say so.
                    pack_task((function, ONCE, ((), {})), ledger, named)
            self._submit(job, calls, named)
            for name in ledger.stale(named, idle=idle):
                self._warn_of_stale(name, ledger.bindings[name].serial)

    def _submit(self, job: Job, calls: Calls, named: set[str]) -> None:
        packed: list[Task] = []
        while not job.is_lazy and self.weight <= _PACK_AHEAD:
            if (call := next(calls, None)) is None or job.is_over:
                break
            if task := self._pack(job, *call, named):
                packed.append(task)
                if not self.feeds and (len(packed) >= 64 or task.weight > _READ_AHEAD_BYTES):
                    self.crew.queue(packed)
                    packed = []
        else:
            job.frame = None if job.in_kernel else self.crew.group.ledger.frame
            self._feed(job, itertools.chain(packed, calls))
            return
        if self.feeds:
            self._feed(job, iter(packed))
        else:
            self.crew.queue(packed)

    def _pack(self, job: Job, index: int, call: TaskCall, named: set[str]) -> Task | None:
        if job.in_kernel:
            message = payloads.pack_copy(call)
            task = Task(job, index, message, None, None if message else call)
        else:
            ledger = self.crew.group.ledger
            try:
                message = self._pack_plainly(call, named) or pack_task(call, ledger, named)
            except TransferError as error:
                self._refused.append((job, index, error.with_traceback(None)))
                return None
            task = Task(job, index, message, ledger.frame, None)
        self.weight += task.weight
        return task

    def _pack_plainly(self, call: TaskCall, named: set[str]) -> Message | None:
        """For tiny tasks, packing the same function again would be most of the cost."""
        function, way, payload = call
        ledger, head = self.crew.group.ledger, self._head
        if not head or head.function is not function or head[1:3] != (way, ledger.frame):
            if not payloads.is_stateless(function):
                return None
            names: set[str] = set()
            data = pack_task((function, way, ((), {})), ledger, names).data
            head = self._head = _Head(function, way, ledger.frame, data, names)
        if bytecode.QUERIES in ledger.habits or (body := self._plain.pack(payload)) is None:
            return None
        if dilled.reads_in(body):
            return None
        named |= head.names
        return Message(body, [], None, False, head.data)

    def _tell_of_refusals(self) -> None:
        """With no lock held, as an error callback may submit again."""
        while self._refused:
            with contextlib.suppress(IndexError):
                job, index, error = self._refused.popleft()
                if job.claim():
                    self.crew.deliver(job.finish, index, False, error)

    def _feed(self, job: Job, items: Iterator[Any]) -> None:
        with self.crew.changed:
            self.feeds.append((job, items))
            if len(self.feeds) == 1:
                threading.Thread(target=self._run_feeds, name="mpnb feeder", daemon=True).start()

    def _run_feeds(self) -> None:
        while True:
            job, items = self.feeds[0]
            try:
                self._run_feed(job, items)
            except BaseException as error:  # Such as a `SystemExit` from the user's generator.
                self.crew.abandon([job], error)
            with self.crew.changed:
                self.feeds.popleft()
                if not self.feeds:
                    self.crew.changed.notify_all()
                    return

    def _run_feed(self, job: Job, items: Iterator[Any]) -> None:
        crew, count, frames = self.crew, 0, dict[Frame, Frame]()
        for item in items:
            count += 1
            if job.is_over or crew.is_terminated:
                return
            if task := item if isinstance(item, Task) else self._pack_late(job, item, frames):
                crew.queue([task])
                crew.staff_for_the_queue()
            self._tell_of_refusals()
            while self._has_read_enough() and not (job.is_over or crew.is_terminated):
                with crew.changed:
                    crew.listeners += 1
                    crew.changed.wait(0.05)
                    crew.listeners -= 1
        if job.is_lazy:
            crew.deliver(job.all_submitted, count)

    def _has_read_enough(self) -> bool:
        count = self.crew.queued
        is_heavy = count >= self.crew.group.size and self.weight > _READ_AHEAD_BYTES
        return is_heavy or count > _READ_AHEAD

    def _pack_late(
        self, job: Job, item: tuple[int, TaskCall], frames: dict[Frame, Frame]
    ) -> Task | None:
        with contextlib.nullcontext() if job.in_kernel else self.crew.group.ledger.lock:
            task = self._pack(job, *item, set())
        if task and task.frame and job.frame and task.frame is not job.frame:
            # It may need more than the job had, but nothing that was rebound after the submit.
            if task.frame not in frames:
                bindings = task.frame.bindings | job.frame.bindings
                frames[task.frame] = Frame(task.frame.steps, bindings, task.frame.asks)
            task.frame = frames[task.frame]
        return task

    def _warn_of_stale(self, name: str, serial: int) -> None:
        title = self.crew.group.title
        what = "changed in place" if name in scripts.variables else "deleted"
        name = scripts.bare(name)
        text = f"`{name}` was {what} after {title} got it, so its workers still have the old value."
        fix = f"assign a new object to `{name}`, pass it as an argument, or start a new pool"
        journal.finding("stale_value", text, fix, about=(title, name, serial))

    def release(self) -> None:
        self._head = None
