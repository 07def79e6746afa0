"""The loop of a pool's or an executor's worker."""

from __future__ import annotations

import contextlib
import logging
import pickle
import reprlib
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

from mpnb.base.errors import TransferError, transfer_error_like
from mpnb.channel.slot import BUSY, IDLE
from mpnb.namespace import scripts
from mpnb.pools import partial, protocol
from mpnb.pools.items import FinishedItems, Run
from mpnb.pools.protocol import NOTABLE, Initializer, TaskBatch
from mpnb.state import other_picklers
from mpnb.state.payloads import FOR_EACH, ONCE, Payload, PlainPickler, TaskCall, unpack
from mpnb.state.receiver import Manifest, protecting, receiver
from mpnb.system import Handle
from mpnb.workers import outcomes
from mpnb.workers.in_worker.bootstrap import flush, this_worker
from mpnb.workers.outcomes import pack_failure

# An initializer may put one here. It is given a task's manifest, and gives the one to use.
around_task: list[Callable[[Manifest | None], AbstractContextManager[Manifest | None]]] = []

_CHEAP_TO_REPEAT, _FEW = 1 << 20, 10_000  # Bytes of results, and their number.


def _as_pools_refuse(refusal: TransferError, value: object) -> TransferError:
    from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]

    error = transfer_error_like(MaybeEncodingError, str(refusal))
    vars(error).update(exc=repr(refusal), value=reprlib.repr(value))
    return error


def _initialize(function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    stores = scripts.reads_of(function).stores if type(function) is FunctionType else set()
    with protecting(stores):
        function(*arguments)


def _share_parts(values: list[Any]) -> bool:
    """Whether some of these results hold the same changeable object."""
    seen: set[int] = set()
    for value in values[:: len(values) // 64 + 1]:
        own = {id(part) for part in partial.parts_of(value) if type(part) not in (tuple, frozenset)}
        if own & seen:
            return True
        seen |= own
    return False


class _Runner:
    def __init__(self, is_executor: bool) -> None:
        self.batch = 0
        self._running = False
        self._heads: dict[bytes, TaskCall] = {}  # The latest only.
        self._undelivered: Manifest | None = None
        self._plain = PlainPickler()
        self._is_executor = is_executor
        self._run = Run(this_worker.slot, self._send_ahead)
        self._sent = self._sent_bytes = 0  # Of this task's results.
        self.held: list[object] = []  # Until the next batch shows that the parent has unpacked.

    def on_interrupt(self, *_: object) -> None:
        """An interrupt that was meant for another cell leaves the task alone."""
        if self._running and this_worker.slot.interrupted == self.batch:
            self._running = False
            raise KeyboardInterrupt

    def _pack(self, value: Any, way: int) -> Payload:
        if plain := outcomes.pack_plain(value, self._plain):
            return plain
        results = [value] if way == ONCE else value[:1000]
        try:
            return outcomes.pack_value(value, lambda: [("result", result) for result in results])
        except TransferError as refusal:
            raise refusal if self._is_executor else _as_pools_refuse(refusal, value) from None

    def _send_ahead(self, run: Run, stretch: FinishedItems) -> None:
        if self._sent < run.reported:  # An earlier one cannot be pickled.
            return
        was_running, self._running = self._running, False  # A message must go whole.
        with contextlib.suppress(TransferError):  # The chunk's end will say so.
            reply = self._pack(run.values[self._sent :], FOR_EACH)
            this_worker.work.send(protocol.heading(stretch, is_ahead=True))
            this_worker.work.send(reply.data, reply.handles)
            self.held.append(reply.kept)
            self._sent += stretch.items
            self._sent_bytes += len(reply.data) + _CHEAP_TO_REPEAT * len(reply.handles)
        self._running = was_running
        self.on_interrupt()

    def _rest(self, values: list[Any]) -> list[Any]:
        """Results that share an object, or one that changed later, must be pickled together."""
        is_cheap = self._sent_bytes < _CHEAP_TO_REPEAT and self._sent < _FEW
        return values if is_cheap or _share_parts(values) else values[self._sent :]

    def run(
        self, batch: TaskBatch, position: int, manifest: Manifest | None, handles: list[Handle]
    ) -> tuple[Payload, FinishedItems | None]:
        """The outcome, and its heading if it needs one."""
        run, slot, head = self._run, this_worker.slot, batch.heads[position]
        first, stop = 0 if position else batch.first_item, batch.stops[position]
        self._sent = self._sent_bytes = 0
        run.began = 0.0
        try:
            # The parent sends each manifest once, so one that fails is kept for the next task.
            if manifest := manifest or self._undelivered:
                self._heads, self._undelivered = {}, manifest
                receiver.receive(manifest, batch.contents)
                self._undelivered = None
            call = unpack(batch.data[position], handles, "The task")
            handles.clear()
            if head:
                if head not in self._heads:
                    self._heads = {head: TaskCall(*unpack(head, [], "The task"))}
                call = *self._heads[head][:2], call
            self._running = True
            try:
                value = run.perform(call, first, stop, batch.names_inputs, batch.send_after)
            finally:
                self._running = False
            ended = time.time()
            reply = self._pack(self._rest(value) if self._sent else value, call[1])
            slot.done += 1
            is_quick = ended - run.began < NOTABLE and not self._sent
            return reply, None if is_quick else run.stretch(stop - first - self._sent, ended)
        except BaseException as error:
            if isinstance(error, SystemExit) and not self._is_executor:
                raise
            slot.done += slot.interrupted != self.batch
            return pack_failure(error), self._failed_stretch(stop - first)
        finally:
            run.values = []
            other_picklers.after_task()

    def _failed_stretch(self, size: int) -> FinishedItems:
        """Of the one item that is to blame, or of none if that is not known."""
        run, now = self._run, time.time()
        if not run.began:
            return FinishedItems(int(size == 1), now, now, now, None)
        if len(run.values) == size:  # It was a result that could not be pickled.
            return run.stretch(int(size == 1), now)
        run.report_finished()
        return run.stretch(len(run.values) - self._sent + 1, now)


def serve(initializer: Initializer, is_executor: bool) -> None:
    channel, slot, runner = this_worker.work, this_worker.slot, _Runner(is_executor)
    signal.signal(signal.SIGINT, runner.on_interrupt)
    try:
        if initializer.function is not None:
            _initialize(initializer.function, initializer.arguments)
    except Exception as error:
        # With no handler, stock's record would only repeat the error that the caller gets.
        if is_executor and (logger := logging.getLogger("concurrent.futures")).hasHandlers():
            logger.critical("Exception in initializer:", exc_info=True)
        failure = pack_failure(error)
        channel.send(failure.data, failure.handles)
        return
    slot.state = IDLE
    channel.send(outcomes.pack_value(None).data)
    while True:
        try:
            data, handles = channel.receive()
            if data == protocol.LEAVE:
                return
            batch: TaskBatch = pickle.loads(data)
            batch.data[:] = [inside or channel.receive()[0] for inside in batch.data]
        except EOFError:
            return
        del data
        runner.held.clear()
        runner.batch, manifest, slot.state = batch.number, batch.manifest, BUSY
        for position in range(len(batch.data)):
            slot.taken, slot.since = batch.first_task + position, time.time()
            if position and slot.revoked >= batch.number:
                channel.send(protocol.skipped(batch.first_task + position))
                break
            if around_task:
                with around_task[0](manifest) as manifest:
                    reply, stretch = runner.run(batch, position, manifest, handles)
            else:
                reply, stretch = runner.run(batch, position, manifest, handles)
            manifest = None
            if position == len(batch.data) - 1:
                flush()
                slot.state = IDLE  # Before its result can lead to a `terminate`.
            if stretch:
                channel.send(protocol.heading(stretch, is_ahead=False))
            channel.send(reply.data, reply.handles)
            runner.held.append(reply.kept)
            if batch.names_inputs:
                slot.input = b""
            del reply
        slot.state, slot.since = IDLE, 0
        del batch
