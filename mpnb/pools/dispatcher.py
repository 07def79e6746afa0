"""One seat in a crew: a thread that keeps a worker there, and takes tasks to it."""

from __future__ import annotations

import collections
import contextlib
import pickle
import threading
import time
from typing import TYPE_CHECKING, Any

from mpnb.base.errors import TransferError, WorkerCrash
from mpnb.pools.jobs import Task
from mpnb.pools.worker_loop import SKIPPED, serve
from mpnb.state.payloads import unpack
from mpnb.state.pickled_globals import GlobalsSnapshot
from mpnb.state.receiver import unpack_failure
from mpnb.system import Channel, nudge
from mpnb.workers import crash, start, tracebacks
from mpnb.workers.worker import Worker, end_all

if TYPE_CHECKING:
    from mpnb.pools.scheduler import Scheduler

# Tiny tasks go in batches of about this long. If one then turns out slow, an idle lane takes back
# those behind it, so that no task waits while a worker is free.
_BATCH_SECONDS = 0.005
_MAX_BATCH, _MAX_BATCH_BYTES = 256, 1 << 16
_SLOW = 0.02
_INTERRUPT_PATIENCE = 1.0


class Dispatcher:
    def __init__(self, scheduler: Scheduler, index: int) -> None:
        self.scheduler, self.index = scheduler, index
        self.worker: Worker | None = None
        self.batch: collections.deque[Task] = collections.deque()
        self.thread = threading.Thread(target=self._run, name="mpnb lane", daemon=True)
        self.finished = threading.Event()
        self._process: Any = None
        self._channel: Channel | None = None
        self._snapshot: GlobalsSnapshot | None = None
        self._batch_number = self._next_number = self._tasks_run = 0
        self._pace = "", 1  # The last task's name, and how many like it to send at once.

    def start_worker(self) -> None:
        __tracebackhide__ = True
        scheduler = self.scheduler
        arguments = scheduler.shared_setup(), scheduler.group.kind == "executor"
        process = scheduler.make_process(target=serve, args=arguments)
        start.enlist(process, scheduler.group, self.index, with_channel=True)
        process.start()
        worker = start.worker_of(process)
        self._process, self._channel = process, process._popen.work
        self._snapshot, self._tasks_run = None, 0
        worker.on_end = self._wake
        self.worker = worker
        scheduler.on_process(self.index, process)

    def _wake(self) -> None:
        with self.scheduler.changed:
            self.scheduler.changed.notify_all()

    def _is_over(self) -> bool:
        state = self.scheduler.state
        return state == "terminated" or (state == "closed" and not self.scheduler.is_busy)

    def _run(self) -> None:
        replace_at_once = False
        try:
            while self.worker or self._restart(replace_at_once):
                replace_at_once = self._work()
        finally:
            self.finished.set()
            self.scheduler.dispatcher_finished()

    def _restart(self, at_once: bool) -> bool:
        """A worker that could not start is tried again only for a task, so never for ever."""
        scheduler = self.scheduler
        while True:
            with scheduler.changed:
                scheduler.listeners += 1
                scheduler.changed.wait_for(
                    lambda now=at_once: (
                        self._is_over()
                        or (not scheduler.handing_over and (now or scheduler.waiting))
                    )  # type: ignore[misc]
                )
                scheduler.listeners -= 1
                if self._is_over():
                    return False
            try:
                self.start_worker()
                return True
            except Exception as error:
                scheduler.could_not_start(error)
                at_once = False

    def _work(self) -> bool:
        """Use the worker until it ends. Returns whether to replace it at once."""
        worker, channel, scheduler = self.worker, self._channel, self.scheduler
        assert worker and channel
        failure, was_ready = None, False
        try:
            if scheduler.is_terminated or scheduler.handing_over:  # Since it was started.
                end_all([worker], "terminate" if scheduler.is_terminated else "hand-over")
            failure = self._await_initializer(channel)
            was_ready = failure is None
            while (
                was_ready and self._tasks_run != scheduler.tasks_per_worker and self._take(worker)
            ):
                self._run_batch(worker, channel)
            channel.send(b"")
        except (EOFError, OSError):
            if worker.wait(5) is None and worker.child:  # Alive, but of no use without its channel.
                worker.child.kill()
        worker.wait()
        worker.ended.wait()
        self._process.join()
        channel.close()
        if not was_ready and (not worker.ended_by or worker.start_error):
            crash_report = worker.report or f"{worker.name} ended before it could take a task."
            scheduler.could_not_start(failure or worker.start_error or WorkerCrash(crash_report))
        elif was_ready:
            self._after_exit(worker)
        if scheduler.on_break and worker.ended_by == "terminate" and not scheduler.is_terminated:
            scheduler.on_break(WorkerCrash(f"{worker.name} (pid {worker.pid}) was terminated."))
        self.worker = self._process = self._channel = self._snapshot = None
        self._wake()
        return was_ready and worker.ended_by in (None, "interrupt")

    def _await_initializer(self, channel: Channel) -> BaseException | None:
        try:
            reply = unpack(*channel.receive(), "The initializer's error")
        except TransferError as error:
            return error
        return None if len(reply) == 1 else tracebacks.attach(*reply)

    def _take(self, worker: Worker) -> bool:
        """Wait for the next batch."""
        scheduler = self.scheduler
        with scheduler.changed:
            while not (self._is_over() or worker.ended.is_set()):
                if not (scheduler.handing_over or worker.ended_by) and self._fill_batch():
                    if scheduler.listeners:
                        scheduler.changed.notify_all()
                    return True
                laden = [
                    dispatcher for dispatcher in scheduler.dispatchers if len(dispatcher.batch) > 1
                ]
                if any(dispatcher.give_back_if_slow() for dispatcher in laden):
                    continue
                if scheduler.state == "closed":
                    scheduler.changed.notify_all()
                    if self._is_over():
                        break
                scheduler.listeners += 1
                scheduler.changed.wait(_SLOW if laden or scheduler.state == "closed" else None)
                scheduler.listeners -= 1
            scheduler.changed.notify_all()
            return False

    def _fill_batch(self) -> bool:
        scheduler = self.scheduler
        if (first := scheduler.take(scheduler.waiting)) is None:
            return False
        assert first.payload
        self.batch.append(first)
        room = self._pace[1] if self._pace[0] == first.job.name and not first.payload.handles else 1
        room = min(room, len(scheduler.waiting) // scheduler.group.size + 1)
        if scheduler.tasks_per_worker:
            room = min(room, scheduler.tasks_per_worker - self._tasks_run)
        size = len(first.payload.data)
        while len(self.batch) < room and scheduler.waiting and size < _MAX_BATCH_BYTES:
            task = scheduler.waiting[0]
            assert task.payload
            alike = task.job is first.job or (
                task.job.name == first.job.name and task.job.origin is first.job.origin
            )
            if not alike or task.snapshot is not first.snapshot or task.payload.handles:
                break
            if scheduler.take_first(scheduler.waiting):
                self.batch.append(task)
                size += len(task.payload.data)
        self._batch_number += 1
        for task in self.batch:
            task.number = self._next_number = self._next_number + 1
        return True

    def _run_batch(self, worker: Worker, channel: Channel) -> None:
        scheduler, batch = self.scheduler, self.batch
        first, count, began = batch[0], len(batch), time.monotonic()
        assert first.snapshot and first.payload
        worker.task = first.job.name
        worker.direct_output(first.job.origin)
        manifest = None if first.snapshot is self._snapshot else first.snapshot.manifest
        self._snapshot = first.snapshot
        tasks = [(task.payload.head, task.payload.data) for task in batch.copy() if task.payload]
        channel.send(
            pickle.dumps((self._batch_number, first.number, manifest, tasks)), first.payload.handles
        )
        del tasks
        while batch:
            data, handles = channel.receive()
            if data[:1] == SKIPPED:
                with scheduler.changed:
                    if batch and batch[0].number == int(data[1:]):
                        self._give_back(0)
                continue
            if len(batch) == 1:
                worker.drain()  # What it printed comes before what the notebook prints next.
            scheduler.results_delivered += 1
            self._deliver(batch[0], data, handles)
            batch.popleft()
            self._tasks_run += 1
        fitting = int(count * _BATCH_SECONDS / max(time.monotonic() - began, 1e-6))
        self._pace = (
            first.job.name,
            max(1, min(fitting, 2 * max(count, self._pace[1] // 2), _MAX_BATCH)),
        )

    def _deliver(self, task: Task, data: bytes, handles: Any) -> None:
        job = task.job
        if job.is_over:
            return
        try:
            reply = unpack(data, handles, "The result")
        except BaseException as error:
            reply = unpack_failure("The result", error), ""
        if len(reply) == 1:
            self.scheduler.deliver(job.finish, task.index, True, reply[0])
            return
        crash.last_failure[:] = [crash.Failure(job.name, task.run_here, crashed=False)]
        failure = tracebacks.attach(*reply, job.remote_cause) if reply[1] else reply[0]  # type: ignore[call-arg]
        self.scheduler.deliver(job.finish, task.index, False, failure)

    def _give_back(self, after: int) -> bool:
        """Return the tasks that come after that one to the queue. Call with `changed` held."""
        returned = []
        with contextlib.suppress(IndexError):
            while self.batch[-1].number > after:
                returned.append(self.batch.pop())
        self.scheduler.put_back(returned)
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

        timer = threading.Timer(_INTERRUPT_PATIENCE, insist)
        timer.daemon = True
        timer.start()

    def _after_exit(self, worker: Worker) -> None:
        scheduler = self.scheduler
        head = self.batch[0] if self.batch else None
        error = WorkerCrash(
            worker.report or f"{worker.name} (pid {worker.pid}) was ended before its task was."
        )
        unexpected = (
            worker.ended_by not in ("hand-over", "interrupt") and not scheduler.is_terminated
        )
        if head and unexpected:
            head.attempts += 1
            if worker.slot.taken >= head.number or head.attempts > 1:
                if not worker.report and not worker.ended_by:
                    error = WorkerCrash(
                        f"{worker.name} left {head.job.name} with exit code {worker.exit_code}."
                    )
                crash.last_failure[:] = [crash.Failure(head.job.name, head.run_here, crashed=True)]
                if not scheduler.on_break and not head.job.is_over:
                    scheduler.deliver(head.job.crashed, head.index, error)
                    self.batch.popleft()
        if scheduler.on_break and unexpected and (worker.report or head):
            scheduler.on_break(error)
        with scheduler.changed:
            if scheduler.is_terminated:
                self.batch.clear()
            self._give_back(-1)
