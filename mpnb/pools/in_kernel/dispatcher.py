"""Keeps one of a pool's workers running, sends it tasks, and delivers their results.

Each worker has a dispatcher: a thread in the kernel that is the only user of that worker's work
channel. So the kernel always knows which tasks a worker holds, and a worker's death can damage no
channel but its own. The dispatcher outlives its worker, and starts the replacement.

    the cell's thread, or the feeder thread (submitter.py)
          | put
          v
    queue.waiting, shared by all the pool's dispatchers
          | take     ^ give back
          v          |                KERNEL : WORKER PROCESS
    +---------------------+                  :            +-------------------+
    | dispatcher thread   | --- TaskBatch, work channel ->| worker_loop.serve |
    | batch: tasks sent   | <-- outcomes, work channel ---|                   |
    | and not yet settled | <-- slot (shared memory) ---->|                   |
    +---------------------+                  :            +-------------------+
          | results      ^ on_end            :                      ^
          v              |                   :                      | requests for
    settling.py, and   `Worker`'s thread <-- control channel -------+ globals
    the user's result  (workers/in_kernel/worker.py)

The thread takes a batch, sends it, and reads replies until the batch is empty. A batch is one task,
unless the last one showed that this function's tasks are very short. If a task then turns out slow,
an idle dispatcher returns those behind it to the queue (`give_back_if_slow`), so that no task waits
while a worker is free. When the worker ends, `losses` decides what becomes of the task that it was
running, and the others go back to the queue.

What must always hold:

  - A task stays in `batch` until its result has been delivered or it is back in the queue, so
    the queue is busy for as long as any work is unfinished.
  - The worker replies in order, so an outcome always belongs to `batch[0]`.
  - Tasks move between the queue and `batch` only with `queue.changed` held. This thread drops
    settled tasks from the front without it, so other threads iterate over a copy.
  - A task that the worker may have begun is not given back while that worker lives.
"""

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
from mpnb.output import tracebacks
from mpnb.pools import protocol
from mpnb.pools.in_kernel import losses, settling
from mpnb.pools.in_kernel.jobs import Task
from mpnb.pools.in_kernel.progress import Strip
from mpnb.pools.in_kernel.task_queue import CLOSED, TaskQueue
from mpnb.pools.items import FinishedItems
from mpnb.pools.partial import Piece
from mpnb.pools.protocol import NOTABLE, TaskBatch
from mpnb.start.in_kernel import popen
from mpnb.state.pickled_globals import GlobalsSnapshot
from mpnb.system import HUNG_UP, Channel, Handle
from mpnb.workers import crash, outcomes
from mpnb.workers.in_kernel.worker import Running, Worker, end_all
from mpnb.workers.outcomes import Returned

_MAX_BATCH, _MAX_BATCH_BYTES = 256, 1 << 16
_SLOW = 0.02  # Seconds that a task may run before those behind it are taken back.
_INTERRUPT_PATIENCE = 1.0  # Seconds that an interrupted worker has to stop, before it is killed.


class Dispatcher:
    """One place in a pool: its thread, its current worker, and the tasks that worker holds."""

    _batch_seconds = 0.005  # Very short tasks are sent in batches that take about this long.
    _starts_in_own_thread = False  # Or else whoever makes it calls `start_worker`.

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
        self._snapshot: GlobalsSnapshot | None = None  # The globals last sent to this worker.
        # Set just before the worker is killed for one item, and acted on once it has gone.
        self._item_failure: losses.ItemFailure | None = None
        self._batch_number = self._last_task_number = self._tasks_run = 0
        # The last job's name, and how many tasks of that name to send at once.
        self._last_name, self._batch_size = "", 1

    def start_worker(self) -> None:
        __tracebackhide__ = True
        process = self._process = self._start_process()
        worker, self._channel = popen.worker_of(process), popen.channel_of(process)
        self._snapshot, self._tasks_run = None, 0
        worker.on_end, worker.running = self._wake, self.running
        self.worker = worker

    def _wake(self) -> None:
        with self.queue.changed:
            self.queue.changed.notify_all()

    def _is_over(self) -> bool:
        return self.queue.is_terminated or (self.queue.state == CLOSED and not self.queue.is_busy)

    def _run(self) -> None:
        replace_at_once = self._starts_in_own_thread
        while self.worker or self._restart(replace_at_once):
            replace_at_once = self._use_worker()
        self.finished.set()
        self._on_finished()

    def _fail(self, error: RuntimeError) -> None:
        """Fail every job and end every worker of the pool, because this thread has died."""
        try:
            self.queue.fail(error)
            end_all(filter(None, (peer.worker for peer in self._peers)), "terminate", patience=0)
        finally:
            self.worker = self._process = self._channel = None
            self.batch.clear()
            self.finished.set()

    def _claim_place(self) -> bool:
        """Whether there is somewhere to start a worker. Call with `changed` held."""
        return True

    def _restart(self, at_once: bool) -> bool:
        """Start a new worker, `at_once` or when a task waits. Return False if the pool is over.

        A worker that could not start is tried again only for a task, so never for ever.
        """
        queue = self.queue

        def needs_worker() -> bool:
            is_wanted = not queue.handing_over and (at_once or bool(queue.waiting))
            return is_wanted and self._claim_place()

        while True:
            with queue.changed:
                queue.listeners += 1
                queue.changed.wait_for(lambda: self._is_over() or needs_worker())
                queue.listeners -= 1
                if self._is_over():
                    return False
            try:
                self.start_worker()
                return True
            except Exception as error:
                self._could_not_start(error)
                at_once = False

    def _could_not_start(self, error: Exception) -> None:
        self.queue.could_not_start(error)

    def _use_worker(self) -> bool:
        """Give the worker tasks until it ends. Return whether to replace it at once."""
        worker, process, channel, queue = self.worker, self._process, self._channel, self.queue
        assert worker and process and channel
        failure, was_ready = None, False
        try:
            if queue.is_terminated or queue.handing_over:  # That began while it was starting.
                end_all([worker], "terminate" if queue.is_terminated else "hand-over")
            failure = self._await_initializer(channel)
            was_ready = failure is None
            while (
                was_ready and self._tasks_run != queue.tasks_per_worker and self._take_batch(worker)
            ):
                self._run_batch(worker, channel)
                if queue.is_spent and queue.is_spent(worker):
                    break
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
            name = f"the start of a worker of {worker.title}"
            crash.last_failure[:] = [crash.Failure(name, None, not failure, worker.cell)]
            queue.could_not_start(failure or worker.take_start_error() or WorkerCrash(crash_report))
        elif was_ready:
            self._after_exit(worker)
        if queue.on_break and worker.ended_by == "terminate" and not queue.is_terminated:
            queue.on_break(WorkerCrash(f"{worker.name} ({worker.process}) was terminated."))
        self.worker = self._process = self._channel = self._snapshot = None
        self._wake()
        return was_ready and worker.ended_by in (None, "interrupt", *losses.FOR_ONE_ITEM)

    def _await_initializer(self, channel: Channel) -> BaseException | None:
        """Wait for the worker's first reply, and return its initializer's error, if any."""
        outcome = outcomes.read(*channel.receive(), "The initializer's error")
        if isinstance(outcome, Returned):
            return None
        return tracebacks.attach(*outcome) if outcome.traceback else outcome.error

    def _take_batch(self, worker: Worker) -> bool:
        """Wait for tasks and fill `batch`. Return False if the pool or the worker has ended."""
        queue = self.queue
        with queue.changed:
            while not (self._is_over() or worker.ended.is_set()):
                if not (queue.handing_over or worker.ended_by) and self._fill_batch():
                    if queue.listeners:
                        queue.changed.notify_all()
                    return True
                backed_up = [dispatcher for dispatcher in self._peers if len(dispatcher.batch) > 1]
                if any(dispatcher.give_back_if_slow() for dispatcher in backed_up):
                    continue
                if queue.state == CLOSED:
                    queue.changed.notify_all()
                    if self._is_over():
                        break
                queue.listeners += 1
                queue.changed.wait(_SLOW if backed_up or queue.state == CLOSED else None)
                queue.listeners -= 1
            queue.changed.notify_all()
            return False

    def _fill_batch(self) -> bool:
        """Move the next tasks from the queue to `batch`, and return whether there were any.

        Call with `changed` held. The tasks of a batch have the same progress, globals and timeout.
        One that has handles travels alone, and one that has been begun must come first.
        """
        queue = self.queue
        if (first := queue.take(queue.waiting)) is None:
            return False
        assert first.payload
        self.batch.append(first)
        can_batch = self._last_name == first.job.name and not first.payload.handles
        fair_share = len(queue.waiting) // queue.group.size + 1
        room = min(self._batch_size if can_batch else 1, fair_share)
        if queue.tasks_per_worker:
            room = min(room, queue.tasks_per_worker - self._tasks_run)
        size = len(first.payload.data)
        while len(self.batch) < room and queue.waiting and size < _MAX_BATCH_BYTES:
            task = queue.waiting[0]
            assert task.payload
            alike = task.job.progress is first.job.progress and task.snapshot is first.snapshot
            if (
                not alike
                or task.job.timeout != first.job.timeout
                or task.start
                or task.payload.handles
            ):
                break
            if queue.take_first(queue.waiting):
                self.batch.append(task)
                size += len(task.payload.data)
        self._batch_number += 1
        for task in self.batch:
            self._last_task_number += 1
            task.number = self._last_task_number
        return True

    def _send_batch(self, worker: Worker, channel: Channel) -> None:
        """Send `batch` to the worker, with the manifest of its globals if that has changed."""
        tasks = self.batch.copy()
        first, job = tasks[0], tasks[0].job
        assert first.snapshot and first.payload
        worker.task, worker.job = job.name, job.progress.id
        worker.direct_output(job.origin)
        job.progress.begin()
        manifest, contents = None, {}
        if first.snapshot is not self._snapshot:
            had = self._snapshot or self.queue.group.first_snapshot
            manifest, contents = first.snapshot.manifest, first.snapshot.small_pickles(since=had)
        self._snapshot = first.snapshot
        payloads = [task.payload for task in tasks if task.payload]
        message = TaskBatch(
            self._batch_number,
            first.number,
            manifest,
            contents,
            [payload.head for payload in payloads],
            [payload.data if len(payload.data) < _MAX_BATCH_BYTES else b"" for payload in payloads],
            first.start,
            [task.stop for task in tasks],
            job.names_inputs and any(task.plain is None for task in tasks),
            -1 if first.sends_each else NOTABLE,
            job.origin.id,
        )
        channel.send(pickle.dumps(message), first.payload.handles)
        for payload, inline in zip(payloads, message.data, strict=True):
            if not inline:  # A message of its own saves a copy on each side.
                channel.send(payload.data)

    def _run_batch(self, worker: Worker, channel: Channel) -> None:
        """Send `batch`, and handle the worker's replies until no task is left in it.

        This loop runs for every task, so it is kept in one piece for speed.
        """
        queue, batch = self.queue, self.batch
        job, count, began = batch[0].job, len(batch), time.monotonic()
        strip = job.progress.strip(worker)
        # Outcomes with no header are of quick items, which are counted here and drawn as one span.
        quick, since = 0, time.time()
        header = None
        self._send_batch(worker, channel)
        while batch:
            while job.timeout and (item := losses.overdue_item(worker, channel, job.timeout)):
                if self.fail_item(item, job.timeout):
                    break
            data, handles = channel.receive()
            if data[0] == protocol.SKIPPED:
                with queue.changed:
                    if batch and batch[0].number == protocol.skipped_task(data):
                        self._give_back(0)
                continue
            if data[0] == protocol.HEADER:
                header = self._read_header(data)
                if quick:
                    strip.add_quick(since, max(since, header.finished.began), quick)
                quick, since = 0, header.finished.ended
                continue
            task = batch[0]
            if header and header.is_ahead:
                self._keep_ahead(task, strip, header.finished, data, handles)
                header = None
                continue
            if not header:
                quick += task.stop - task.start
            if len(batch) == 1:
                worker.drain()  # What it printed comes before what the notebook prints next.
                if quick:
                    strip.add_quick(since, time.time(), quick)
                    quick = 0
            queue.results_delivered += 1
            is_over = self._deliver(task, strip, header and header.finished, data, handles)
            self._pop_first(is_over)
            self._tasks_run, header = self._tasks_run + 1, None
        if quick:
            strip.add_quick(since, time.time(), quick)
        # The next batch is sized to take `_batch_seconds`, but may at most double.
        fitting = int(count * self._batch_seconds / max(time.monotonic() - began, 1e-6))
        most = min(2 * max(count, self._batch_size // 2), _MAX_BATCH)
        self._last_name, self._batch_size = job.name, max(1, min(fitting, most))

    def _read_header(self, data: bytes) -> protocol.ResultHeader:
        return protocol.read_header(data)

    def _pop_first(self, is_finished: bool) -> None:
        """Remove the first task from `batch`, and queue it again unless it is finished."""
        if is_finished:
            self.batch.popleft()
            return
        with self.queue.changed:
            self.queue.put_back([self.batch.popleft()])

    def _keep_ahead(
        self, task: Task, strip: Strip, finished: FinishedItems, data: bytes, handles: list[Handle]
    ) -> None:
        """Keep the results that a running chunk has sent ahead, still pickled if possible."""
        settling.record_spans(strip, task, finished)
        piece: Piece = data
        if handles:  # Handles must not stay open for as long as the chunk runs.
            outcome = outcomes.read(data, handles, "The result")
            if isinstance(outcome, Returned):
                piece = outcome.value
            else:
                piece, task.error = [], task.error or outcome.error
        settling.keep_early_results(task, finished.items, piece)

    def _deliver(
        self,
        task: Task,
        strip: Strip,
        finished: FinishedItems | None,
        data: bytes,
        handles: list[Handle],
    ) -> bool:
        """Unpickle a task's last outcome and settle it. Return whether the task is finished."""
        job = task.job
        if job.is_over and not job.partial_results:
            return True
        outcome = outcomes.read(data, handles, "The result")
        if isinstance(outcome, Returned):
            if finished:
                settling.record_spans(strip, task, finished)
            return settling.task_returned(
                self.queue, task, outcome.value, None if handles else data
            )
        if job.is_over:
            return True
        position = None
        text = task.input_at(0) if task.size == 1 else None
        if finished and finished.items and outcome.traceback:
            position = task.start + finished.items - 1
            text = settling.record_spans(strip, task, finished, failed=True)
        if outcome.traceback:
            tracebacks.attach(outcome.error, outcome.traceback, job.remote_cause)
        settling.task_raised(self.queue, task, outcome.error, position, text)
        return True

    def running(self) -> Running | None:
        """Return what the worker is in the middle of. Any thread may call this."""
        if worker := self.worker:
            slot = worker.slot
            for task in self.batch.copy():
                if task.number == slot.taken:
                    return task.running(slot)
        return None

    def fail_item(self, item: str, timeout: float | None = None) -> bool:
        """Kill the worker so as to fail this one item. Return False if it has moved on."""

        def note(failure: losses.ItemFailure) -> None:
            self._item_failure = failure

        worker = self.worker
        return worker is not None and losses.kill_at_item(worker, item, timeout, note)

    def _give_back(self, after: int) -> bool:
        """Queue again the tasks numbered above `after`, and return whether there were any.

        Call with `changed` held.
        """
        returned = []
        with contextlib.suppress(IndexError):
            while self.batch[-1].number > after:
                returned.append(self.batch.pop())
        self.queue.put_back(returned)
        return bool(returned)

    def give_back_if_slow(self) -> bool:
        """Queue again the tasks that wait behind a slow one, and return whether there were any.

        An idle dispatcher calls this on its peers, with `changed` held.
        """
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
        """Interrupt the worker if its task's job is over, and kill it if it does not stop."""
        worker, number = self.worker, self._batch_number
        tasks = self.batch.copy()
        if not (worker and tasks and tasks[0].job.is_over and worker.child):
            return
        worker.slot.revoked = worker.slot.interrupted = number
        worker.nudge("interrupt")

        def kill_if_still_running() -> None:
            if self.batch and self._batch_number == number:
                worker.end("interrupt", kill=True)

        threads.start_later(_INTERRUPT_PATIENCE, "interrupt", kill_if_still_running)

    def _after_exit(self, worker: Worker) -> None:
        """Settle the task that the ended worker was running, and queue the others again."""
        queue = self.queue
        failure, self._item_failure = self._item_failure, None
        first = self.batch[0] if self.batch else None
        if failure and worker.ended_by in losses.FOR_ONE_ITEM:
            if first and not queue.is_terminated:
                self._pop_first(losses.fail_lost_item(queue, worker, first, failure))
        elif worker.ended_by not in ("hand-over", "interrupt") and not queue.is_terminated:
            is_over = losses.after_death(queue, worker, first, self.running())
            if first:
                self._pop_first(is_over or queue.is_terminated)
        self._return_batch()

    def _return_batch(self) -> None:
        """Queue again all that is left in `batch`, now that its worker has gone."""
        with self.queue.changed:
            if self.queue.is_terminated:
                self.batch.clear()
            self._give_back(-1)
