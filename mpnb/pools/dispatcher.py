"""A thread that keeps one of a pool's workers running, and takes tasks to it."""

from __future__ import annotations

import collections
import contextlib
import pickle
import threading
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from mpnb.base import threads
from mpnb.base.errors import WorkerCrash
from mpnb.pools import protocol
from mpnb.pools.jobs import Task
from mpnb.pools.protocol import Batch
from mpnb.pools.task_queue import CLOSED, TaskQueue
from mpnb.state.pickled_globals import GlobalsSnapshot
from mpnb.system import HUNG_UP, Channel, Handle, nudge
from mpnb.workers import crash, outcomes, start, tracebacks
from mpnb.workers.outcomes import Returned
from mpnb.workers.worker import Worker, end_all

# Tiny tasks go in batches of about this long. If one then turns out slow, an idle dispatcher
# takes back those behind it, so that no task waits while a worker is free.
_BATCH_SECONDS = 0.005
_MAX_BATCH, _MAX_BATCH_BYTES = 256, 1 << 16
_SLOW = 0.02
_INTERRUPT_PATIENCE = 1.0


class Dispatcher:
    def __init__(
        self,
        queue: TaskQueue,
        peers: list[Dispatcher],
        start_process: Callable[[], BaseProcess],
        on_finished: Callable[[], None],
    ) -> None:
        self.queue, self._peers = queue, peers
        self._start_process, self._on_finished = start_process, on_finished
        self.worker: Worker | None = None
        self.batch: collections.deque[Task] = collections.deque()
        queue.batches.append(self.batch)
        self.thread = threads.Thread("mpnb dispatcher", self._run, self._fail)
        self.finished = threading.Event()
        self._process: BaseProcess | None = None
        self._channel: Channel | None = None
        self._snapshot: GlobalsSnapshot | None = None
        self._batch_number = self._next_number = self._tasks_run = 0
        self._last_name, self._batch_size = "", 1  # How many tasks like it to send at once.

    def start_worker(self) -> None:
        __tracebackhide__ = True
        process = self._process = self._start_process()
        worker, self._channel = start.worker_of(process), start.channel_of(process)
        self._snapshot, self._tasks_run = None, 0
        worker.on_end = self._wake
        self.worker = worker

    def _wake(self) -> None:
        with self.queue.changed:
            self.queue.changed.notify_all()

    def _is_over(self) -> bool:
        return self.queue.is_terminated or (self.queue.state == CLOSED and not self.queue.is_busy)

    def _run(self) -> None:
        replace_at_once = False
        while self.worker or self._restart(replace_at_once):
            replace_at_once = self._work()
        self.finished.set()
        self._on_finished()

    def _fail(self, error: RuntimeError) -> None:
        try:
            self.queue.fail(error)
            end_all(filter(None, (peer.worker for peer in self._peers)), "terminate", patience=0)
        finally:
            self.worker = self._process = self._channel = None
            self.batch.clear()
            self.finished.set()

    def _restart(self, at_once: bool) -> bool:
        """A worker that could not start is tried again only for a task, so never for ever."""
        queue = self.queue
        while True:
            with queue.changed:
                queue.listeners += 1
                queue.changed.wait_for(
                    lambda now=at_once: (
                        self._is_over() or (not queue.handing_over and (now or queue.waiting))
                    )  # type: ignore[misc]
                )
                queue.listeners -= 1
                if self._is_over():
                    return False
            try:
                self.start_worker()
                return True
            except Exception as error:
                queue.could_not_start(error)
                at_once = False

    def _work(self) -> bool:
        """Use the worker until it ends. Returns whether to replace it at once."""
        worker, process, channel, queue = self.worker, self._process, self._channel, self.queue
        assert worker and process and channel
        failure, was_ready = None, False
        try:
            if queue.is_terminated or queue.handing_over:  # Since it was started.
                end_all([worker], "terminate" if queue.is_terminated else "hand-over")
            failure = self._await_initializer(channel)
            was_ready = failure is None
            while was_ready and self._tasks_run != queue.tasks_per_worker and self._take(worker):
                self._run_batch(worker, channel)
            channel.send(protocol.LEAVE)
        except HUNG_UP:
            if worker.wait(5) is None and worker.child:  # Alive, but of no use without its channel.
                worker.child.kill()
        worker.wait()
        worker.ended.wait()
        process.join()
        channel.close()
        if not was_ready and (not worker.ended_by or worker.start_error):
            crash_report = worker.report or f"{worker.name} ended before it could take a task."
            queue.could_not_start(failure or worker.take_start_error() or WorkerCrash(crash_report))
        elif was_ready:
            self._after_exit(worker)
        if queue.on_break and worker.ended_by == "terminate" and not queue.is_terminated:
            queue.on_break(WorkerCrash(f"{worker.name} (pid {worker.pid}) was terminated."))
        self.worker = self._process = self._channel = self._snapshot = None
        self._wake()
        return was_ready and worker.ended_by in (None, "interrupt")

    def _await_initializer(self, channel: Channel) -> BaseException | None:
        outcome = outcomes.read(*channel.receive(), "The initializer's error")
        if isinstance(outcome, Returned):
            return None
        return tracebacks.attach(*outcome) if outcome.traceback else outcome.error

    def _take(self, worker: Worker) -> bool:
        """Wait for the next batch."""
        queue = self.queue
        with queue.changed:
            while not (self._is_over() or worker.ended.is_set()):
                if not (queue.handing_over or worker.ended_by) and self._fill_batch():
                    if queue.listeners:
                        queue.changed.notify_all()
                    return True
                laden = [dispatcher for dispatcher in self._peers if len(dispatcher.batch) > 1]
                if any(dispatcher.give_back_if_slow() for dispatcher in laden):
                    continue
                if queue.state == CLOSED:
                    queue.changed.notify_all()
                    if self._is_over():
                        break
                queue.listeners += 1
                queue.changed.wait(_SLOW if laden or queue.state == CLOSED else None)
                queue.listeners -= 1
            queue.changed.notify_all()
            return False

    def _fill_batch(self) -> bool:
        queue = self.queue
        if (first := queue.take(queue.waiting)) is None:
            return False
        assert first.payload
        self.batch.append(first)
        room = (
            self._batch_size
            if self._last_name == first.job.name and not first.payload.handles
            else 1
        )
        room = min(room, len(queue.waiting) // queue.group.size + 1)
        if queue.tasks_per_worker:
            room = min(room, queue.tasks_per_worker - self._tasks_run)
        size = len(first.payload.data)
        while len(self.batch) < room and queue.waiting and size < _MAX_BATCH_BYTES:
            task = queue.waiting[0]
            assert task.payload
            alike = task.job is first.job or (
                task.job.name == first.job.name and task.job.origin is first.job.origin
            )
            if not alike or task.snapshot is not first.snapshot or task.payload.handles:
                break
            if queue.take_first(queue.waiting):
                self.batch.append(task)
                size += len(task.payload.data)
        self._batch_number += 1
        for task in self.batch:
            task.number = self._next_number = self._next_number + 1
        return True

    def _run_batch(self, worker: Worker, channel: Channel) -> None:
        queue, batch = self.queue, self.batch
        first, count, began = batch[0], len(batch), time.monotonic()
        assert first.snapshot and first.payload
        worker.task = first.job.name
        worker.direct_output(first.job.origin)
        manifest = None if first.snapshot is self._snapshot else first.snapshot.manifest
        self._snapshot = first.snapshot
        payloads = [task.payload for task in batch.copy() if task.payload]
        heads, bodies = [p.head for p in payloads], [p.data for p in payloads]
        message = Batch(self._batch_number, first.number, manifest, heads, bodies)
        channel.send(pickle.dumps(message), first.payload.handles)
        del payloads, bodies, message
        while batch:
            data, handles = channel.receive()
            if (skipped := protocol.skipped_task(data)) is not None:
                with queue.changed:
                    if batch and batch[0].number == skipped:
                        self._give_back(0)
                continue
            if len(batch) == 1:
                worker.drain()  # What it printed comes before what the notebook prints next.
            queue.results_delivered += 1
            self._deliver(batch[0], data, handles)
            batch.popleft()
            self._tasks_run += 1
        fitting = int(count * _BATCH_SECONDS / max(time.monotonic() - began, 1e-6))
        most = min(2 * max(count, self._batch_size // 2), _MAX_BATCH)
        self._last_name, self._batch_size = first.job.name, max(1, min(fitting, most))

    def _deliver(self, task: Task, data: bytes, handles: list[Handle]) -> None:
        job = task.job
        if job.is_over:
            return
        outcome = outcomes.read(data, handles, "The result")
        if isinstance(outcome, Returned):
            self.queue.deliver(job.finish, task.index, True, outcome.value)
            return
        crash.last_failure[:] = [crash.Failure(job.name, task.run_here, crashed=False)]
        failure = outcome.error
        if outcome.traceback:
            tracebacks.attach(failure, outcome.traceback, job.remote_cause)
        self.queue.deliver(job.finish, task.index, False, failure)

    def _give_back(self, after: int) -> bool:
        """Return the tasks that come after that one to the queue. Call with `changed` held."""
        returned = []
        with contextlib.suppress(IndexError):
            while self.batch[-1].number > after:
                returned.append(self.batch.pop())
        self.queue.put_back(returned)
        return bool(returned)

    def give_back_if_slow(self) -> bool:
        if not (worker := self.worker):
            return False
        slot, batch_number, batch = worker.slot, self._batch_number, self.batch.copy()
        if not batch or slot.taken < batch[0].number or not 0 < slot.since < time.time() - _SLOW:
            return False
        slot.revoked = batch_number
        # The worker writes `taken` and then reads `revoked`; we do the reverse. After this pause
        # each sees the other's write, so no task beyond `taken` can have begun.
        time.sleep(0.001)
        return self._give_back(slot.taken)

    def interrupt_if_abandoned(self) -> None:
        worker, number = self.worker, self._batch_number
        head = next(iter(self.batch.copy()), None)
        if not (worker and head and head.job.is_over and (child := worker.child)):
            return
        worker.slot.revoked = worker.slot.interrupted = number
        nudge(child, "interrupt")

        def insist() -> None:
            if self.batch and self._batch_number == number:
                worker.end("interrupt", kill=True)

        threads.start_later(_INTERRUPT_PATIENCE, "interrupt", insist)

    def _after_exit(self, worker: Worker) -> None:
        queue = self.queue
        head = self.batch[0] if self.batch else None
        error = WorkerCrash(
            worker.report or f"{worker.name} (pid {worker.pid}) was ended before its task was."
        )
        unexpected = worker.ended_by not in ("hand-over", "interrupt") and not queue.is_terminated
        if head and unexpected:
            head.attempts += 1
            if worker.slot.taken >= head.number or head.attempts > 1:
                if not worker.report and not worker.ended_by:
                    error = WorkerCrash(
                        f"{worker.name} left {head.job.name} with exit code {worker.exit_code}."
                    )
                crash.last_failure[:] = [crash.Failure(head.job.name, head.run_here, crashed=True)]
                if not queue.on_break and not head.job.is_over:
                    queue.deliver(head.job.crashed, head.index, error)
                    self.batch.popleft()
        if queue.on_break and unexpected and (worker.report or head):
            queue.on_break(error)
        with queue.changed:
            if queue.is_terminated:
                self.batch.clear()
            self._give_back(-1)
