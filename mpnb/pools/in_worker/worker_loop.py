"""Receives batches of tasks from the dispatcher, runs them, and sends back their outcomes."""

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
from mpnb.namespace import bytecode
from mpnb.output.in_worker.like_a_cell import LeftFigures
from mpnb.pools import partial, protocol
from mpnb.pools.in_worker import lost_changes, mistakes
from mpnb.pools.items import FinishedItems, ItemRunner
from mpnb.pools.protocol import NOTABLE, Initializer, TaskBatch
from mpnb.state import other_picklers
from mpnb.state.payloads import FOR_EACH, ONCE, Payload, PlainPickler, TaskCall, unpack
from mpnb.state.receiver import Manifest, protecting, receiver
from mpnb.system import Handle
from mpnb.workers import outcomes
from mpnb.workers.in_worker.bootstrap import flush, this_worker
from mpnb.workers.outcomes import pack_failure

# An initializer may put a context manager here, to be entered around each task. It is given the
# task's manifest, and yields the manifest to use.
around_task: list[Callable[[Manifest | None], AbstractContextManager[Manifest | None]]] = []

# Results that were sent ahead are cheap to send again below this many bytes, and this number.
_CHEAP_TO_REPEAT, _FEW = 1 << 20, 10_000


def _as_encoding_error(refusal: TransferError, value: object) -> TransferError:
    """Make the error also a `MaybeEncodingError`, as a stock pool raises for such a result."""
    from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]

    error = transfer_error_like(MaybeEncodingError, str(refusal))
    vars(error).update(exc=repr(refusal), value=reprlib.repr(value))
    return error


def _initialize(function: Callable[..., object], arguments: tuple[object, ...]) -> None:
    """Run the initializer. The notebook's values never overwrite the globals that it sets."""
    stores = (
        bytecode.reads_of_function(function).stores if type(function) is FunctionType else set()
    )
    with protecting(stores):
        function(*arguments)


def _share_parts(values: list[object]) -> bool:
    """Return whether a sample of these results hold the same mutable object."""
    seen: set[int] = set()
    for value in values[:: len(values) // 64 + 1]:
        own = {id(part) for part in partial.parts_of(value) if type(part) not in (tuple, frozenset)}
        if own & seen:
            return True
        seen |= own
    return False


class _TaskRunner:
    """Unpickles one task at a time, runs it, and pickles its outcome."""

    def __init__(self, is_executor: bool) -> None:
        self.batch = 0  # The number of the current batch.
        self._running = False
        # The latest function to be unpickled, by its pickle.
        self._heads: dict[bytes, TaskCall] = {}
        self._undelivered: Manifest | None = None
        self._plain = PlainPickler()
        self._is_executor = is_executor
        self._inspector = mistakes.Inspector()
        self._run = ItemRunner(this_worker.slot, self._send_ahead)
        self._sent = self._sent_bytes = 0  # How much of this task's results has been sent ahead.
        # What replies refer to. It stays alive until the next batch shows that they were unpickled.
        self.held: list[object] = []

    def on_interrupt(self, *_: object) -> None:
        """Raise `KeyboardInterrupt` in the running task, if the kernel has marked its batch.

        An interrupt that was meant for another cell leaves the task alone.
        """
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
            raise refusal if self._is_executor else _as_encoding_error(refusal, value) from None

    def _send_ahead(self, run: ItemRunner, finished: FinishedItems) -> None:
        """Send the results that a long chunk has so far, so that they survive this worker."""
        if self._sent < run.reported:  # An earlier result could not be pickled.
            return
        # Interrupts are held back, as a message must be sent whole.
        was_running, self._running = self._running, False
        with contextlib.suppress(TransferError):  # It is raised again at the chunk's end.
            reply = self._pack(run.values[self._sent :], FOR_EACH)
            this_worker.work.send(protocol.header(finished, is_ahead=True))
            this_worker.work.send(reply.data, reply.handles)
            self.held.append(reply.kept)
            self._sent += finished.items
            self._sent_bytes += len(reply.data) + _CHEAP_TO_REPEAT * len(reply.handles)
        self._running = was_running
        self.on_interrupt()

    def _final_results(self, values: list[object]) -> list[object]:
        """Choose the results for a chunk's last outcome: all, or those not yet sent.

        Results that share an object, or one that changed later, must be pickled together.
        """
        is_cheap = self._sent_bytes < _CHEAP_TO_REPEAT and self._sent < _FEW
        return values if is_cheap or _share_parts(values) else values[self._sent :]

    def run(
        self, batch: TaskBatch, position: int, manifest: Manifest | None, handles: list[Handle]
    ) -> tuple[Payload, FinishedItems | None]:
        """Run one task of the batch. Return its outcome, and its header's items if it needs one."""
        run, slot, head = self._run, this_worker.slot, batch.heads[position]
        first = 0 if position else batch.first_item
        stop = batch.stops[position]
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
            inspect = self._inspector.before(call, batch.cell)
            self._running = True
            try:
                value = run.perform(call, first, stop, batch.names_inputs, batch.send_after)
            finally:
                self._running = False
            ended = time.time()
            if inspect:
                inspect([value] if call[1] == ONCE else value)
            reply = self._pack(self._final_results(value) if self._sent else value, call[1])
            slot.done += 1
            is_quick = ended - run.began < NOTABLE and not self._sent
            return reply, None if is_quick else run.finished_items(stop - first - self._sent, ended)
        except BaseException as error:
            if isinstance(error, SystemExit) and not self._is_executor:
                raise
            if slot.interrupted != self.batch:
                slot.done += 1
            return pack_failure(error), self._failed_items(stop - first)
        finally:
            run.values = []
            other_picklers.after_task()
            if lost_changes.copied_tensors:
                lost_changes.check_copied_tensors()

    def _failed_items(self, size: int) -> FinishedItems:
        """Return the unsent items up to the one that is to blame, or none if that is not known."""
        run, now = self._run, time.time()
        if not run.began:  # The task failed before its first item.
            return FinishedItems(int(size == 1), now, now, now, None)
        if len(run.values) == size:  # Every item ran, but a result could not be pickled.
            return run.finished_items(int(size == 1), now)
        run.report_finished()
        return run.finished_items(len(run.values) - self._sent + 1, now)


def serve(initializer: Initializer, is_executor: bool) -> None:
    """Run the initializer, and then tasks until told to leave. This is the process's target."""
    channel, slot, runner = this_worker.work, this_worker.slot, _TaskRunner(is_executor)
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
    figures = LeftFigures()
    slot.state = IDLE
    channel.send(outcomes.pack_value(None).data)
    while True:
        try:
            data, handles = channel.receive()
            if data == protocol.LEAVE:
                return
            batch: TaskBatch = pickle.loads(data)
            batch.data[:] = [inline or channel.receive()[0] for inline in batch.data]
        except EOFError:
            return
        del data
        runner.held.clear()
        figures.close_unless_from(batch.cell)
        runner.batch, manifest, slot.state = batch.number, batch.manifest, BUSY
        for position in range(len(batch.data)):
            # `taken` is written before `revoked` is read: see `Dispatcher.give_back_if_slow`.
            slot.taken, slot.since = batch.first_task + position, time.time()
            if position and slot.revoked >= batch.number:
                channel.send(protocol.skipped(batch.first_task + position))
                break
            if around_task:
                with around_task[0](manifest) as manifest:
                    reply, finished = runner.run(batch, position, manifest, handles)
            else:
                reply, finished = runner.run(batch, position, manifest, handles)
            manifest = None
            if position == len(batch.data) - 1:
                flush()
                slot.state = IDLE  # Set first, as the result may lead to a `terminate`.
            if finished:
                channel.send(protocol.header(finished, is_ahead=False))
            channel.send(reply.data, reply.handles)
            runner.held.append(reply.kept)
            if batch.names_inputs:
                slot.input = b""
            del reply
        slot.state, slot.since = IDLE, 0
        del batch
