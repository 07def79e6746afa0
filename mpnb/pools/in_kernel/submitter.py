"""Pickles a job's tasks and queues them in order.

Tasks are pickled in the thread that submits them, so they see their arguments and globals as they
were at that moment. An `imap`'s input, and arguments beyond `_PACK_AHEAD` bytes, become a *feed*
instead: one feeder thread pickles those as the queue empties. While there is a feed, later jobs
line up behind it, which keeps the order.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mpnb.base import journal, threads
from mpnb.base.errors import TransferError
from mpnb.base.host import Origin, host
from mpnb.namespace import bytecode, scripts
from mpnb.pools import items
from mpnb.pools.in_kernel import progress, restoring
from mpnb.pools.in_kernel.jobs import Job, Task, size_of
from mpnb.pools.in_kernel.progress import Progress
from mpnb.pools.in_kernel.task_queue import Feed, FeedItems, TaskQueue, fallback_hooks
from mpnb.serialize import dilled
from mpnb.state import payloads
from mpnb.state.payloads import ONCE, Payload, TaskCall, pack_task
from mpnb.state.pickled_globals import GlobalsSnapshot

_PACK_AHEAD = 128 << 20  # Past this, arguments are packed when their turn comes, as stock does.
_READ_AHEAD, _READ_AHEAD_BYTES = 1024, 1 << 20  # For `imap`, whose input may have no end.
_SMALL_ITEM = 1024  # Bytes. Up to this, the kernel reads an input from its pickle when asked.

Calls = Iterator[tuple[int, TaskCall]]


class _PickledFunction(NamedTuple):
    """A function's pickle, to be used as the `head` of each of its tasks' payloads."""

    function: Any
    way: int
    snapshot: GlobalsSnapshot
    data: bytes
    names: set[str]


class Submitter:
    """Turns one pool's calls into queued tasks."""

    def __init__(self, queue: TaskQueue, start_workers: Callable[[], None]) -> None:
        self.queue, self._start_workers = queue, start_workers
        self.lock = threading.RLock()
        # Tasks that could not be pickled, as (job, index, number of items, error).
        self._refused: collections.deque[tuple[Job, int, int, TransferError]] = collections.deque()
        self._last_function: _PickledFunction | None = None
        self._results_seen = 0
        self.submitting: set[Job] = set()  # They are shown as running, but may have no task yet.
        self._plain = payloads.PlainPickler()
        self._progress: dict[tuple[Origin, str], Progress] = {}

    def progress_for(self, name: str) -> Progress:
        """Return the progress that all the submits of one function from this cell count towards."""
        key = host.origin, name
        if (shared := self._progress.get(key)) is None:
            # Entries of other cells are dropped.
            known = self._progress.copy()
            self._progress = {k: each for k, each in known.items() if k[0] is host.origin}
            shared = self._progress[key] = Progress(name)
            shared.close()
        return shared

    def submit(self, job: Job, function: Any, calls: Calls, *, lazy: bool = False) -> None:
        """Queue a job's tasks, and see that something will run them.

        The globals are pickled before this returns. So are the arguments, unless the job is `lazy`
        or there are very many.
        """
        __tracebackhide__ = True
        job.is_lazy, job.call_prefix = lazy, items.call_prefix(function)
        try:
            self.queue.check_open()
            self.submitting.add(job)
            if job.progress.id not in progress.listed:
                job.progress.enlist(self.queue.group.kind, self.queue.group.title)
            if job.checkpoint:
                known = [] if lazy else list(calls)
                restoring.look_up(self.queue, job, function, known)
                calls = itertools.chain(known, calls)
            with self.lock:
                job.in_kernel = job.progress.in_kernel = in_kernel = fallback_hooks.is_on()
                if in_kernel:
                    fallback_hooks.before_submit(job, function)
                    self._submit(job, calls, set())
                else:
                    self._submit_to_workers(job, function, calls)
        except BaseException as error:
            job.give_up("failed" if isinstance(error, Exception) else "stopped", error)
            raise
        finally:
            self.submitting.discard(job)
        self._deliver_refusals()
        if job.checkpoint and job.restored_tasks:
            if job.has_callback and not in_kernel:  # It must not run inside the call that gave it.
                self._feed(job, iter(()))
            else:
                restoring.deliver(self.queue, job)
        if in_kernel:
            fallback_hooks.after_submit(self.queue, job)
        else:
            self._start_workers()

    def _submit_to_workers(self, job: Job, function: Callable[..., object], calls: Calls) -> None:
        """Refresh the pickled globals, queue the tasks, and warn of globals that are stale."""
        sender = self.queue.group.sender
        named: set[str] = set()
        idle = self.queue.results_delivered > self._results_seen and not self.queue.waiting
        self._results_seen = self.queue.results_delivered
        with sender.lock:
            sender.refresh()
            if job.is_lazy or self.queue.weight > _PACK_AHEAD:
                with contextlib.suppress(TransferError):  # Each task will fail with it later.
                    pack_task(TaskCall(function, ONCE, ((), {})), sender, named)
            self._submit(job, calls, named)
            for name in sender.stale(named, idle=idle):
                self._warn_of_stale(name, sender.bindings[name].serial)

    def _submit(self, job: Job, calls: Calls, named: set[str]) -> None:
        """Pickle and queue tasks while there is room, and leave the rest to the feeder thread.

        The names of the globals that the tasks use are added to `named`.
        """
        packed: list[Task] = []
        while not job.is_lazy and self.queue.weight <= _PACK_AHEAD:
            if (call := next(calls, None)) is None or job.is_over:
                break
            if task := self._pack(job, *call, named):
                packed.append(task)
                if not self.queue.feeds and (len(packed) >= 64 or task.weight > _READ_AHEAD_BYTES):
                    self.queue.put(packed)
                    packed = []
        else:
            job.snapshot = None if job.in_kernel else self.queue.group.sender.snapshot
            self._feed(job, itertools.chain(packed, calls))
            return
        if self.queue.feeds:
            self._feed(job, iter(packed))
        else:
            self.queue.put(packed)

    def _pack(self, job: Job, index: int, call: TaskCall, named: set[str]) -> Task | None:
        """Pickle one task. Return None if it cannot be sent, or need not be."""
        if job.is_lazy:
            job.count_submitted(size_of(call))
        chunk = None
        if job.checkpoint:
            chunk, rest = restoring.leave_out_saved(job, index, call)
            if rest is None:
                return None
            call = rest
        if job.in_kernel:
            payload = payloads.pack_copy(call)
            task = Task(
                job, index, call, payload, None, payload and self._pickle_inputs(call, payload)
            )
        else:
            sender = self.queue.group.sender
            try:
                payload = self._pack_plainly(call, named) or pack_task(call, sender, named)
            except TransferError as error:
                self._refused.append((job, index, size_of(call), error.with_traceback(None)))
                return None
            task = Task(
                job, index, call, payload, sender.snapshot, self._pickle_inputs(call, payload)
            )
        if chunk:
            task.chunk = chunk
        self.queue.weight += task.weight
        return task

    def _pickle_inputs(self, call: TaskCall, payload: Payload) -> bytes | None:
        """Pickle the task's inputs plainly, so that the kernel can describe a failing item.

        With None, the worker describes each item before running it, which slows very short tasks.
        """
        size = size_of(call)
        if len(payload.data) > size * _SMALL_ITEM:
            return None
        if payload.head:
            return payload.data
        return payloads.PlainPickler().pack(call.arguments) if size > 16 else None

    def _pack_plainly(self, call: TaskCall, named: set[str]) -> Payload | None:
        """Pickle only the arguments, and reuse the function's pickle. Return None if that cannot
        be.

        For very short tasks, pickling the same function again would be most of the cost.
        """
        function, way, arguments = call
        sender, head = self.queue.group.sender, self._last_function
        if (
            not head
            or head.function is not function
            or (head.way, head.snapshot) != (way, sender.snapshot)
        ):
            if not payloads.is_stateless(function):
                return None
            names: set[str] = set()
            data = pack_task(TaskCall(function, way, ((), {})), sender, names).data
            head = self._last_function = _PickledFunction(
                function, way, sender.snapshot, data, names
            )
        if bytecode.QUERIES in sender.lookups or (body := self._plain.pack(arguments)) is None:
            return None
        if dilled.reads_in(body):
            return None
        named |= head.names
        return Payload(body, [], None, False, head.data)

    def _deliver_refusals(self) -> None:
        """Fail the tasks that could not be pickled.

        Call with no lock held, as an error callback may submit again.
        """
        while self._refused:
            with contextlib.suppress(IndexError):
                job, index, size, error = self._refused.popleft()
                job.count(0, 1, size - 1)
                if job.partial_results:
                    job.partial_results.mark_incomplete()
                if job.claim():
                    self.queue.deliver(job.finish, index, False, error)

    def _feed(self, job: Job, feed: FeedItems) -> None:
        """Add a feed, and start the feeder thread unless it is running."""
        with self.queue.changed:
            self.queue.feeds.append(Feed(job, feed))
            if len(self.queue.feeds) == 1:
                threads.start("feeder", self._run_feeds, self.queue.fail)

    def _run_feeds(self) -> None:
        while True:
            job, feed = self.queue.feeds[0]
            try:
                self._run_feed(job, feed)
            except BaseException as error:  # Such as a `SystemExit` from the user's generator.
                self.queue.abandon([job], error)
            with self.queue.changed:
                self.queue.feeds.popleft()
                if not self.queue.feeds:
                    self.queue.changed.notify_all()
                    return

    def _run_feed(self, job: Job, feed: FeedItems) -> None:
        """Pickle and queue one job's tasks, pausing whenever enough of them are waiting."""
        queue, count = self.queue, 0
        snapshots: dict[GlobalsSnapshot, GlobalsSnapshot] = {}
        for item in feed:
            count += 1
            if job.is_over or queue.is_terminated:
                return
            task = item if isinstance(item, Task) else self._pack_late(job, item, snapshots)
            if task:
                queue.put([task])
                self._start_workers()
            self._deliver_refusals()
            if job.checkpoint:
                restoring.deliver(queue, job)
            while self._has_read_enough() and not (job.is_over or queue.is_terminated):
                with queue.changed:
                    queue.listeners += 1
                    queue.changed.wait(0.05)
                    queue.listeners -= 1
        if job.checkpoint:
            restoring.deliver(queue, job)
        if job.is_lazy:
            queue.deliver(job.all_submitted, count)

    def _has_read_enough(self) -> bool:
        count = self.queue.queued
        is_heavy = count >= self.queue.group.size and self.queue.weight > _READ_AHEAD_BYTES
        return is_heavy or count > _READ_AHEAD

    def _pack_late(
        self,
        job: Job,
        item: tuple[int, TaskCall],
        snapshots: dict[GlobalsSnapshot, GlobalsSnapshot],
    ) -> Task | None:
        """Pickle a task in the feeder thread, with the globals as they were at its job's submit.

        `snapshots` caches the merged snapshot for each newer one.
        """
        if job.checkpoint and job.is_lazy:
            restoring.look_up(self.queue, job, None, [item])
        with contextlib.nullcontext() if job.in_kernel else self.queue.group.sender.lock:
            task = self._pack(job, *item, set())
        if task and task.snapshot and job.snapshot and task.snapshot is not job.snapshot:
            # It may need more than the job had, but nothing that was rebound after the submit.
            if task.snapshot not in snapshots:
                earlier = {n: b for n, b in job.snapshot.bindings.items() if n[0] != "<"}
                snapshots[task.snapshot] = task.snapshot.with_bindings(earlier)
            task.snapshot = snapshots[task.snapshot]
        return task

    def _warn_of_stale(self, name: str, serial: int) -> None:
        title = self.queue.group.title
        what = "changed in place" if name in scripts.variables else "deleted"
        name = scripts.bare(name)
        text = f"`{name}` was {what} after {title} got it, so its workers still have the old value."
        fix = f"assign a new object to `{name}`, pass it as an argument, or start a new pool"
        journal.finding("stale_value", text, fix, about=(title, name, serial))

    def release(self) -> None:
        self._last_function = None
