"""Stand-ins for a loader's queues. Each worker has its own channel, so none can block another."""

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
    def cancel_join_thread(self) -> None: ...
    def close(self) -> None: ...


class Outbox:
    """Sends in a thread, so that neither side waits for the other to read."""

    def __init__(self, channel: Channel, on_failure: threads.OnFailure) -> None:
        self._messages: queue.SimpleQueue[Payload | None] = queue.SimpleQueue()
        self.put = self._messages.put
        self.thread = threads.start("outbox", functools.partial(self._send, channel), on_failure)

    def _send(self, channel: Channel) -> None:
        with contextlib.suppress(*HUNG_UP):
            while payload := self._messages.get():
                channel.send(payload.data, payload.handles)
                del payload


class Inbox(_Queue):
    """In the notebook: the batches of all the workers."""

    def __init__(self, meter: Meter) -> None:
        self._arrived: queue.SimpleQueue[
            tuple[Worker, bytes, list[Handle]] | RuntimeError | None
        ] = queue.SimpleQueue()
        self._meter = meter
        self.readers: list[threads.Thread] = []

    def listen(self, worker: Worker, channel: Channel, outbox: Outbox) -> None:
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

    def get(self, timeout: float | None = None) -> Any:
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
        self._arrived.put(None)

    def __reduce__(self) -> Reduction:
        return type(None), ()


class Requests(_Queue):
    """In the notebook: the indices for one worker."""

    def __init__(self, sent: dict[int, Any]) -> None:
        self.worker: Worker | None = None
        self.outbox: Outbox | None = None
        self._sent = sent
        self._early: list[Any] = []  # From before the worker was started.

    def connect(self, worker: Worker, outbox: Outbox) -> None:
        self.worker, self.outbox = worker, outbox
        while self._early:
            self.put(self._early.pop(0))

    def put(self, request: Any) -> None:
        if type(request) is tuple:
            self._sent[request[0]] = request[1]
        if self.worker and self.outbox:
            self.worker.direct_output(host.origin)
            self.outbox.put(pack_result(request, "the sampler's index"))
        else:
            self._early.append(request)

    def __reduce__(self) -> Reduction:
        return type(None), ()


class Closing:
    """For torch's `done_event`, whose lock a worker could die holding."""

    def __init__(self, requests: list[Requests]) -> None:
        self._requests, self._is_set = requests, False

    def set(self) -> None:
        self._is_set = True
        for requests in self._requests:
            if requests.worker:
                requests.worker.slot.closing = 1

    def is_set(self) -> bool:
        return self._is_set

    def __reduce__(self) -> Reduction:
        return type(None), ()


def _die(error: RuntimeError) -> None:
    """The notebook then reports a crash, where it would have waited for the batch."""
    threads.report(error)
    os._exit(1)


class WorkerEnd(_Queue):
    """In a worker: all three at once."""

    def __init__(self) -> None:
        self._outbox = Outbox(this_worker.work, _die)
        slot, self._cpu = this_worker.slot, 0.0
        slot.cpu_to_start = time.process_time() - slot.cpu_at_start

    def get(self, timeout: float | None = None) -> Any:
        slot = this_worker.slot
        slot.state, slot.since = IDLE, 0
        try:
            request = unpack(*this_worker.work.receive(), "The sampler's index")
        except EOFError:
            slot.closing, request = 1, None
        slot.state, slot.since, slot.item, fetching.timed.slowest = BUSY, time.time(), 0, []
        slot.cpu_between += time.process_time() - (self._cpu or time.process_time())
        return request

    def put(self, reply: tuple[Any, Any]) -> None:
        slot = this_worker.slot
        (number, batch), ended, self._cpu = reply, time.time(), time.process_time()
        slot.busy_seconds += ended - slot.since
        slot.done += type(number) is int
        slot.sample, slot.input, slot.item = b"", b"", NO_ITEM
        fetched, kind = None, type(batch).__name__
        if type(number) is int and kind != "_IterableDatasetStopIteration":
            fetched = slot.since, ended, kind == "ExceptionWrapper", fetching.timed.slowest
        try:
            payload = pack_result((reply, fetched), lambda: [("batch", batch)])
        except TransferError:
            reply = number, fetching.without_what_cannot_cross(batch)
            payload = pack_result((reply, fetched), "error")
        bootstrap.flush()
        self._outbox.put(payload)

    def is_set(self) -> bool:
        return bool(this_worker.slot.closing)

    def finish(self) -> None:
        self._outbox.put(None)


def run_worker(
    loop: Callable[..., Any], arguments: list[Any], ends: list[int], init_at: int
) -> None:
    """`ends` and `init_at` say where the queues and `worker_init_fn` are in the arguments."""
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
