"""The loop of a pool's or an executor's worker."""

from __future__ import annotations

import logging
import pickle
import reprlib
import signal
import time
from collections.abc import Callable
from types import FunctionType
from typing import Any

from mpnb.base.errors import TransferError, transfer_error_like
from mpnb.namespace import scripts
from mpnb.pools import protocol
from mpnb.pools.protocol import Batch, Initializer
from mpnb.state import other_picklers
from mpnb.state.modules import updates
from mpnb.state.payloads import ONCE, Payload, PlainPickler, TaskCall, perform, unpack
from mpnb.state.receiver import Manifest, protecting, receiver
from mpnb.system import Handle
from mpnb.workers import outcomes
from mpnb.workers.bootstrap import flush, this_worker
from mpnb.workers.outcomes import pack_failure
from mpnb.workers.slot import BUSY, IDLE


def _as_pools_refuse(refusal: TransferError, value: object) -> TransferError:
    from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]

    error = transfer_error_like(MaybeEncodingError, str(refusal))
    vars(error).update(exc=repr(refusal), value=reprlib.repr(value))
    return error


def _initialize(function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    stores = scripts.reads_of(function).stores if type(function) is FunctionType else set()
    with protecting(stores), updates.protecting():
        function(*arguments)


class _Runner:
    def __init__(self, is_executor: bool) -> None:
        self.batch = 0
        self._running = False
        self._heads: dict[bytes, TaskCall] = {}  # The latest only.
        self._undelivered: Manifest | None = None
        self._plain = PlainPickler()
        self._is_executor = is_executor

    def on_interrupt(self, *_: object) -> None:
        """An interrupt that was meant for another cell leaves the task alone."""
        if self._running and this_worker.slot.interrupted == self.batch:
            self._running = False
            raise KeyboardInterrupt

    def run(
        self, manifest: Manifest | None, head: bytes | None, data: bytes, handles: list[Handle]
    ) -> Payload:
        try:
            # The parent sends each manifest once, so one that fails is kept for the next task.
            if manifest := manifest or self._undelivered:
                self._heads, self._undelivered = {}, manifest
                receiver.receive(manifest)
                self._undelivered = None
            body = unpack(data, handles, "The task")
            handles.clear()
            if head and head not in self._heads:
                self._heads = {head: TaskCall(*unpack(head, [], "The task"))}
            function, way, arguments = self._heads[head] if head else body
            self._running = True
            try:
                value = perform(function, way, body if head else arguments)
            finally:
                self._running = False
            if plain := outcomes.pack_plain(value, self._plain):
                return plain
            results = [value] if way == ONCE else value[:1000]
            try:
                return outcomes.pack_value(
                    value, lambda: [("result", result) for result in results]
                )
            except TransferError as refusal:
                raise refusal if self._is_executor else _as_pools_refuse(refusal, value) from None
        except BaseException as error:
            if isinstance(error, SystemExit) and not self._is_executor:
                raise
            return pack_failure(error)
        finally:
            other_picklers.after_task()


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
        except EOFError:
            return
        if data == protocol.LEAVE:
            return
        batch: Batch = pickle.loads(data)
        del data
        held = []  # Until the next batch, which shows that the parent has unpacked the results.
        runner.batch, manifest, slot.state = batch.number, batch.manifest, BUSY
        for position in range(len(batch.data)):
            slot.taken, slot.since = batch.first_task + position, time.time()
            if position and slot.revoked >= batch.number:
                channel.send(protocol.skipped(batch.first_task + position))
                break
            reply = runner.run(manifest, batch.heads[position], batch.data[position], handles)
            manifest = None
            slot.done += 1
            if position == len(batch.data) - 1:
                flush()
            channel.send(reply.data, reply.handles)
            held.append(reply.kept)
            del reply
        slot.state, slot.since = IDLE, 0
        del batch
