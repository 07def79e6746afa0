"""Stand-ins for a loader's queues and event, in the kernel and in its workers.

Each worker has its own channel, so none can block another. `loaders` has the diagram.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import time
from collections.abc import Callable
from typing import Any

from mpnb.base import threads
from mpnb.base.errors import TransferError
from mpnb.base.host import host
from mpnb.channel.slot import BUSY, IDLE, NO_ITEM
from mpnb.pytorch import fetching
from mpnb.pytorch.metering import Fetched, Meter
from mpnb.serialize.calls import Reduction
from mpnb.state.payloads import Payload, pack_result, unpack
from mpnb.system import HUNG_UP, Channel, Handle
from mpnb.workers.in_kernel.worker import Worker
from mpnb.workers.in_worker import bootstrap
from mpnb.workers.in_worker.bootstrap import this_worker


class _Queue:
    """The methods that torch calls on a queue as it shuts down, which have nothing to do here."""

    def cancel_join_thread(self) -> None: ...
    def close(self) -> None: ...


class _StaysInKernel:
    """Arrives as None in a worker's arguments, where `run_worker` puts a `WorkerEnd` instead."""

    def __reduce__(self) -> Reduction:
        return type(None), ()


class Outbox:
    """Sends on a channel from a thread, so that neither side waits for the other to read.

    To put None ends the thread.
    """

    def __init__(self, channel: Channel, on_failure: threads.OnFailure) -> None:
        self._messages: queue.SimpleQueue[Payload | None] = queue.SimpleQueue()
        self.put = self._messages.put
        self.thread = threads.start("outbox", functools.partial(self._send, channel), on_failure)

    def _send(self, channel: Channel) -> None:
        with contextlib.suppress(*HUNG_UP):
            while payload := self._messages.get():
                channel.send(payload.data, payload.handles)
                del payload  # Or it would be kept until the next one comes.


class Inbox(_Queue, _StaysInKernel):
    """torch's result queue, in the kernel: the batches of all the workers, as they arrive."""

    def __init__(self, meter: Meter) -> None:
        self._arrived: queue.SimpleQueue[
            tuple[Worker, bytes, list[Handle]] | RuntimeError | None
        ] = queue.SimpleQueue()
        self._meter = meter
        self.readers: list[threads.Thread] = []

    def listen(self, worker: Worker, channel: Channel, outbox: Outbox) -> None:
        """Read a worker's batches in a thread, which closes the channel when the worker ends."""

        def read() -> None:
            with contextlib.suppress(*HUNG_UP):
                while True:
                    self._arrived.put((worker, *channel.receive()))
            outbox.put(None)
            worker.wait()
            outbox.thread.join()
            channel.close()

        self.readers.append(threads.start("inbox", read, self.fail))

    def fail(self, error: RuntimeError) -> None:
        self._arrived.put(error)

    def get(self, timeout: float | None = None) -> object:
        """Unpack the next reply, as `(number, batch)`. Raises `queue.Empty` if none comes."""
        match self._arrived.get(timeout=timeout):
            case RuntimeError() as error:
                raise error
            case worker, data, handles:
                reply, fetched = unpack(data, handles, "A batch")
                if fetched:
                    self._meter.note_fetched(worker, reply[0], Fetched(*fetched))
                return reply
        return None, None

    def put(self, wake_up: object) -> None:
        """Wake whoever waits in `get`. torch does this to end its pinning thread."""
        self._arrived.put(None)


class Requests(_Queue, _StaysInKernel):
    """torch's index queue for one worker, in the kernel."""

    def __init__(self, sent: dict[int, object]) -> None:
        self.worker: Worker | None = None
        self.outbox: Outbox | None = None
        self._sent = sent
        self._early: list[object] = []  # From before the worker was started.

    def connect(self, worker: Worker, outbox: Outbox) -> None:
        self.worker, self.outbox = worker, outbox
        while self._early:
            self.put(self._early.pop(0))

    def put(self, request: object) -> None:
        """Send `(number, indices)`, or one of torch's signals to resume or to end."""
        if type(request) is tuple:
            self._sent[request[0]] = request[1]
        if self.worker and self.outbox:
            self.worker.direct_output(host.origin)
            self.outbox.put(pack_result(request, "the sampler's index"))
        else:
            self._early.append(request)


class DoneEvent(_StaysInKernel):
    """torch's `done_event`, as a flag in each worker's slot.

    A real event has a lock, which a worker could die holding.
    """

    def __init__(self, requests: list[Requests]) -> None:
        self._requests, self._is_set = requests, False

    def set(self) -> None:
        self._is_set = True
        for requests in self._requests:
            if requests.worker:
                requests.worker.slot.closing = 1

    def is_set(self) -> bool:
        return self._is_set


def _die(error: RuntimeError) -> None:
    """End the worker, so that the kernel reports a crash and does not wait for the batch."""
    threads.report(error)
    os._exit(1)


class WorkerEnd(_Queue):
    """torch's index queue, result queue and `done_event` in one, in a worker.

    It also keeps the worker's slot up to date, since it sees each batch begin and end.
    """

    def __init__(self) -> None:
        self._outbox = Outbox(this_worker.work, _die)
        self._cpu = 0.0  # The process's CPU time when it last finished a batch.
        slot = this_worker.slot
        slot.cpu_to_start = time.process_time() - slot.cpu_at_start

    def get(self, timeout: float | None = None) -> object:
        slot = this_worker.slot
        slot.state, slot.since = IDLE, 0
        try:
            request = unpack(*this_worker.work.receive(), "The sampler's index")
        except EOFError:
            slot.closing, request = 1, None
        slot.state, slot.since, slot.item = BUSY, time.time(), 0
        fetching.timed.slowest = []
        slot.cpu_between += time.process_time() - (self._cpu or time.process_time())
        return request

    def put(self, reply: tuple[object, object]) -> None:
        """Send a batch with its timings, or an error if the batch cannot be packed."""
        slot = this_worker.slot
        number, batch = reply
        ended, self._cpu = time.time(), time.process_time()
        is_numbered = type(number) is int  # The reply to torch's `_ResumeIteration` is not.
        slot.busy_seconds += ended - slot.since
        if is_numbered:
            slot.done += 1
        slot.sample, slot.input, slot.item = b"", b"", NO_ITEM
        fetched, kind = None, type(batch).__name__
        if is_numbered and kind != "_IterableDatasetStopIteration":
            fetched = slot.since, ended, kind == "ExceptionWrapper", fetching.timed.slowest
        try:
            payload = pack_result((reply, fetched), lambda: [("batch", batch)])
        except TransferError:
            reply = number, fetching.sendable_error(batch)
            payload = pack_result((reply, fetched), "error")
        bootstrap.flush()
        self._outbox.put(payload)

    def is_set(self) -> bool:
        return bool(this_worker.slot.closing)

    def finish(self) -> None:
        self._outbox.put(None)


def run_worker(
    loop: Callable[..., object], arguments: list[Any], ends: list[int], init_at: int
) -> None:
    """Run torch's worker loop, as the target of a loader's process.

    `ends` and `init_at` say where the queues and `worker_init_fn` are in the arguments.
    """
    end, init = WorkerEnd(), arguments[init_at]

    def initialize(worker_id: int) -> None:
        # By now torch has put in its own signal handlers and thread count.
        bootstrap.catch_crashes()
        fetching.apply_thread_setting()
        if init is not None:
            init(worker_id)

    for position in ends:
        arguments[position] = end
    arguments[init_at] = initialize
    loop(*arguments)
    end.finish()
