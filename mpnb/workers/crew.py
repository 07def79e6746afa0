"""The tasks of one pool or executor: packed as they are submitted, and queued for its lanes.

Stock pools give all their workers one pipe. That hides which worker has a task, and one that dies
while it reads or writes leaves the pipe locked or corrupt. Here each worker has its own.
"""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from mpnb.base import journal
from mpnb.base.errors import TransferError, WorkerCrash
from mpnb.base.host import host
from mpnb.transfer import code
from mpnb.transfer.cells import record
from mpnb.transfer.messages import (
    ONCE,
    Message,
    PlainPacker,
    TaskCall,
    call_roots,
    is_stateless,
    pack_copy,
    pack_task,
)
from mpnb.transfer.parcels import Frame
from mpnb.workers import waiting
from mpnb.workers.jobs import Job, Task
from mpnb.workers.lane import Lane
from mpnb.workers.worker import Group, end_all

OPEN, CLOSED, TERMINATED = "open", "closed", "terminated"
_PACK_AHEAD = 128 << 20  # Past this, arguments are packed when their turn comes, as stock does.
_READ_AHEAD, _READ_AHEAD_BYTES = 1024, 1 << 20  # For `imap`, whose input may have no end.

crews: weakref.WeakSet[Crew] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=crews.clear)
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


class Crew:
    def __init__(
        self,
        group: Group,
        make_process: Callable[..., Any],
        initializer: Any,
        initargs: Any,
        tasks_per_worker: int | None,
    ) -> None:
        self.group, self.make_process, self.tasks_per_worker = group, make_process, tasks_per_worker
        self.setup: list[Any] = [initializer, tuple(initargs)]
        self.changed = threading.Condition()
        self.state = OPEN
        self.waiting: collections.deque[Task] = collections.deque()
        self.in_kernel: collections.deque[Task] = collections.deque()
        self.jobs_in_kernel: list[Job] = []  # One entry for each task that is running there.
        self.submitting = threading.RLock()
        self.handing_over = False
        self.lanes: list[Lane] = []
        self.idle_lanes = 0
        self.on_process: Callable[[int, Any], object] = lambda index, process: None
        self.on_break: Callable[[BaseException], object] | None = None  # Executors do not recover.
        self.delivering = threading.RLock()  # Callbacks run one at a time, as stock's do.
        self._weight = 0
        self._feeds: collections.deque[tuple[Job, Iterator[Task | tuple[int, TaskCall]], bool]] = (
            collections.deque()
        )
        self._shared_setup: Any = None
        self._head: _Head | None = None
        self._plain = PlainPacker()
        self._pid = os.getpid()
        crews.add(self)

    # Workers.

    def shared_setup(self) -> Any:
        if self._shared_setup is None:
            initializer, initargs = self.setup
            self._shared_setup = self.group.share(
                self.setup, lambda: call_roots(initializer, initargs, {})
            )
        return self._shared_setup

    def staff(self, count: int) -> None:
        """Start workers until there are that many."""
        __tracebackhide__ = True
        while len(self.lanes) < min(count, self.group.size):
            record.note_workers_started()
            with self.changed:
                lane = Lane(self, len(self.lanes))
                self.lanes.append(lane)
            try:
                lane.start_worker()
            finally:
                lane.thread.start()

    @property
    def workers(self) -> list[Any]:
        return [worker for lane in self.lanes if (worker := lane.worker)]

    @property
    def is_busy(self) -> bool:
        queued = self.waiting or self._feeds or self.in_kernel or self.jobs_in_kernel
        return bool(queued) or any(lane.batch for lane in self.lanes)

    def unfinished(self) -> list[Task]:
        with self.changed:
            return [*(task for lane in self.lanes for task in lane.batch.copy()), *self.waiting]

    def jobs(self) -> list[Job]:
        with self.changed:
            tasks = [*self.unfinished(), *self.in_kernel]
            return list(
                dict.fromkeys(
                    [
                        *self.jobs_in_kernel,
                        *(t.job for t in tasks),
                        *(feed[0] for feed in self._feeds),
                    ]
                )
            )

    # Submitting.

    def submit(self, job: Job, function: Any, calls: Calls, *, lazy: bool = False) -> None:
        """Globals are packed before this returns. So are arguments, unless there are very many."""
        __tracebackhide__ = True
        job.is_lazy = lazy
        with self.submitting:
            job.in_kernel = diversion.is_on()
            if job.in_kernel:
                diversion.before_submit(job, function)
                self._submit(job, calls, lazy, set())
            else:
                self._submit_to_workers(job, function, calls)
                return
        diversion.after_submit(self, job)

    def _submit_to_workers(self, job: Job, function: Any, calls: Calls) -> None:
        ledger = self.group.ledger
        named: set[str] = set()
        with ledger.lock:
            ledger.refresh()
            if job.is_lazy or self._weight > _PACK_AHEAD:
                with contextlib.suppress(TransferError):  # Each task will say so.
                    pack_task((function, ONCE, ((), {})), ledger, named)
                job.frame = ledger.frame
            self._submit(job, calls, job.is_lazy, named)
            for name in ledger.stale(named):
                self._warn_of_stale(name, ledger.bindings[name].serial)

    def _submit(self, job: Job, calls: Calls, lazy: bool, named: set[str]) -> None:
        packed: list[Task] = []
        while not lazy and self._weight <= _PACK_AHEAD:
            if (call := next(calls, None)) is None or job.is_over:
                break
            if task := self._pack(job, *call, named):
                packed.append(task)
                self._weight += task.weight
            if not self._feeds and (
                len(packed) >= 64 or (task and task.weight > _READ_AHEAD_BYTES)
            ):
                self._queue(packed)
                packed = []
        else:
            job.frame = job.frame or (None if job.in_kernel else self.group.ledger.frame)
            self._feed(job, packed, calls, lazy)
            return
        if self._feeds:
            self._feed(job, packed, iter(()), False)
        else:
            self._queue(packed)

    def _pack(self, job: Job, index: int, call: TaskCall, named: set[str]) -> Task | None:
        if job.in_kernel:
            message = pack_copy(call)
            return Task(job, index, message, None, None if message else call)
        ledger = self.group.ledger
        try:
            message = self._pack_plainly(call, named) or pack_task(call, ledger, named)
            return Task(job, index, message, ledger.frame, None)
        except TransferError as error:
            failure = error.with_traceback(None)
        if job.claim():
            self.deliver(job.finish, index, False, failure)
        return None

    def _pack_plainly(self, call: TaskCall, named: set[str]) -> Message | None:
        """For tiny tasks, packing the same function again would be most of the cost."""
        function, way, payload = call
        ledger, head = self.group.ledger, self._head
        if not (
            head and head.function is function and head.way == way and head.frame is ledger.frame
        ):
            if not is_stateless(function):
                return None
            names: set[str] = set()
            data = pack_task((function, way, ((), {})), ledger, names).data
            head = self._head = _Head(function, way, ledger.frame, data, names)
        if code.QUERIES in ledger.habits or (body := self._plain.pack(payload)) is None:
            return None
        named |= head.names
        return Message(body, [], None, False, head.data)

    def _queue(self, tasks: list[Task]) -> None:
        if not tasks:
            return
        with self.changed:
            in_kernel = tasks[0].job.in_kernel
            (self.in_kernel if in_kernel else self.waiting).extend(tasks)
            if self.idle_lanes:
                self.changed.notify_all()
        if in_kernel:
            diversion.wake(self)
        elif len(self.lanes) < self.group.size and not self.handing_over:
            self._staff_for_the_queue()

    def _staff_for_the_queue(self) -> None:
        wanted = len(self.waiting) + sum(bool(lane.batch) for lane in self.lanes)
        try:
            self.staff(
                self.group.size if self.group.forked or self.group.kind == "pool" else wanted
            )
        except Exception as error:
            self.could_not_start(error)

    def _feed(self, job: Job, packed: list[Task], calls: Calls, lazy: bool) -> None:
        with self.changed:
            self._feeds.append((job, (item for part in (packed, calls) for item in part), lazy))
            if len(self._feeds) == 1:
                threading.Thread(target=self._run_feeds, name="mpnb feeder", daemon=True).start()

    def _run_feeds(self) -> None:
        while True:
            job, items, lazy = self._feeds[0]
            self._run_feed(job, items, lazy)
            with self.changed:
                self._feeds.popleft()
                if not self._feeds:
                    self.changed.notify_all()
                    return

    def _run_feed(self, job: Job, items: Iterator[Any], lazy: bool) -> None:
        count, frames = 0, dict[Frame, Frame]()
        for item in items:
            if job.is_over or self.state == TERMINATED:
                return
            count += 1
            if (
                task := item
                if isinstance(item, Task)
                else self._pack_late(job, item[0], item[1], frames)
            ):
                self._queue([task])
            if self._has_read_enough():
                with self.changed:
                    self.idle_lanes += 1
                    while self._has_read_enough() and not job.is_over and self.state != TERMINATED:
                        self.changed.wait(0.05)
                    self.idle_lanes -= 1
        if lazy:
            self.deliver(job.all_submitted, count)

    def _has_read_enough(self) -> bool:
        count = len(self.waiting) + len(self.in_kernel)
        return count > _READ_AHEAD or (
            count >= self.group.size and self._weight > _READ_AHEAD_BYTES
        )

    def _pack_late(
        self, job: Job, index: int, call: TaskCall, frames: dict[Frame, Frame]
    ) -> Task | None:
        with contextlib.nullcontext() if job.in_kernel else self.group.ledger.lock:
            task = self._pack(job, index, call, set())
        if task and task.frame and job.frame and task.frame is not job.frame:
            # It may need more than the job had, but nothing that was rebound after the submit.
            if task.frame not in frames:
                bindings = task.frame.bindings | job.frame.bindings
                frames[task.frame] = Frame(task.frame.steps, bindings, task.frame.asks)
            task.frame = frames[task.frame]
        self._weight += task.weight if task else 0
        return task

    def _warn_of_stale(self, name: str, serial: int) -> None:
        what = "changed in place" if name in host.main_namespace else "deleted"
        text = (
            f"`{name}` was {what} after {self.group.title} got it, "
            "so its workers still have the old value."
        )
        fix = f"assign a new object to `{name}`, pass it as an argument, or start a new pool"
        journal.finding("stale_value", text, fix, about=(self.group.title, name, serial))

    # Finishing.

    def take_first(self, queue: collections.deque[Task]) -> Task | None:
        """The task at the front, if it is still wanted. Call with `changed` held."""
        task = queue.popleft()
        self._weight = max(0, self._weight - task.weight) if queue or self._feeds else 0
        task.weight = 0
        is_claimed = task.number != 0  # It was given to a worker before, and came back.
        return task if not task.job.is_over and (is_claimed or task.job.claim()) else None

    def take(self, queue: collections.deque[Task]) -> Task | None:
        while queue:
            if task := self.take_first(queue):
                return task
        return None

    def put_back(self, tasks: Iterable[Task]) -> None:
        with self.changed:
            if tasks := list(tasks):
                self.waiting = collections.deque(sorted([*tasks, *self.waiting], key=_in_order))
                self.changed.notify_all()

    def deliver(self, action: Callable[..., object], *arguments: Any) -> None:
        with self.delivering:
            try:
                action(*arguments)
            except Exception:  # From a callback. In a stock pool, that hangs every later job.
                journal.say(f"a callback of {self.group.title} failed:\n{traceback.format_exc()}")

    def abandon(self, jobs: Iterable[Job], error: BaseException) -> None:
        jobs = [job for job in jobs if not job.is_over]
        for job in jobs:
            job.is_over = True
        with self.changed:
            for queue in self.waiting, self.in_kernel:
                kept = [task for task in queue if not task.job.is_over]
                queue.clear()
                queue.extend(kept)
            self._weight = sum(task.weight for task in (*self.waiting, *self.in_kernel))
            self.changed.notify_all()
        for job in jobs:
            self.deliver(job.fail, error)

    def interrupt(self, which: Callable[[Job], bool]) -> None:
        error = RuntimeError("The cell that gave this task was interrupted.")
        self.abandon(filter(which, self.jobs()), error)
        for lane in self.lanes:
            lane.interrupt_if_abandoned()

    def could_not_start(self, error: BaseException) -> None:
        if self.on_break:
            self.on_break(error)
        else:
            with self.changed:
                jobs = dict.fromkeys(task.job for task in self.waiting)
            self.abandon(jobs, error)

    def stop(self) -> None:
        error = WorkerCrash(f"The workers of {self.group.title} were stopped by the user.")
        if self.on_break and self.is_busy:
            self.on_break(error)
        self.abandon(self.jobs(), error)

    def close(self) -> None:
        with self.changed:
            if self.state == OPEN:
                self.state = CLOSED
            self.changed.notify_all()

    def terminate(self) -> None:
        if os.getpid() != self._pid:
            return
        with self.changed:
            self.state = TERMINATED
            self.waiting.clear()
            self.in_kernel.clear()
            self.changed.notify_all()
        end_all(self.workers, "terminate")
        if threading.current_thread().name[:4] != "mpnb":
            for lane in self.lanes:
                lane.finished.wait(2)

    def join(self) -> None:
        __tracebackhide__ = True
        if os.getpid() != self._pid:
            return

        def is_done(seconds: float) -> bool:
            for lane in self.lanes:
                if lane.thread is not threading.current_thread() and not lane.finished.wait(
                    seconds
                ):
                    return False
            with self.changed:
                return self.state == TERMINATED or self.changed.wait_for(
                    lambda: not self.is_busy, seconds
                )

        waiting.attend(is_done, None)

    def lane_finished(self) -> None:
        if all(lane.finished.is_set() for lane in self.lanes) and not self._feeds:
            self.group.release()
            self._shared_setup = self._head = None

    def raise_if_terminated(self) -> None:
        if self.state == TERMINATED and all(lane.finished.is_set() for lane in self.lanes):
            raise WorkerCrash(
                f"{self.group.title} was terminated, so this result will never come. "
                "Wait for results inside the pool's `with` block."
            )


def _in_order(task: Task) -> int:
    return task.sequence
