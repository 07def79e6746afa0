"""The loop of a pool's or an executor's worker."""

from __future__ import annotations

import logging
import pickle
import reprlib
import signal
import time
from types import FunctionType
from typing import Any

from mpnb.base.errors import TransferError, transfer_error_like
from mpnb.namespace import scripts
from mpnb.serialize.base_pickler import Route
from mpnb.serialize.pickler import can_cross
from mpnb.state import other_picklers
from mpnb.state.modules import updates
from mpnb.state.payloads import ONCE, Payload, PlainPickler, pack_result, perform, unpack
from mpnb.state.receiver import protecting, receiver
from mpnb.system import Handle
from mpnb.workers import crash
from mpnb.workers.bootstrap import flush, this_worker
from mpnb.workers.slot import BUSY, IDLE

# A reply is a pickled `(value,)` or `(error, traceback)`, or this and the number of a task that
# was not begun because the parent took it back.
SKIPPED = b"-"


def pack_failure(error: BaseException) -> Payload:
    error, text = crash.describe(error)
    try:
        return pack_result((error, text), lambda: [("the exception", error)])
    except TransferError:
        pass
    for name, value in list(vars(error).items()):  # It keeps its type, and what can come along.
        vars(error)[name] = _or_text(value)
    error.args = tuple(map(_or_text, error.args))
    try:
        return pack_result((error, text), lambda: [("the exception", error)])
    except TransferError as refusal:
        return pack_result((refusal, text), "error")


def _as_pools_refuse(refusal: TransferError, value: Any) -> TransferError:
    from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]

    error = transfer_error_like(MaybeEncodingError, str(refusal))
    vars(error).update(exc=repr(refusal), value=reprlib.repr(value))
    return error


def _or_text(value: Any) -> Any:
    return value if can_cross(value, route=Route.RESULT) else repr(value)


def _initialize(initializer: Any, arguments: tuple[Any, ...]) -> None:
    is_plain = type(initializer) is FunctionType
    with (
        protecting(scripts.reads_of(initializer).stores if is_plain else set()),
        updates.protecting(),
    ):
        initializer(*arguments)


class _Runner:
    def __init__(self, is_executor: bool) -> None:
        self.batch = 0
        self._running = False
        self._head: tuple[Any, ...] | None = None
        self._undelivered: Any = None
        self._plain = PlainPickler()
        self._is_executor = is_executor

    def on_interrupt(self, *_: object) -> None:
        """An interrupt that was meant for another cell leaves the task alone."""
        if self._running and this_worker.slot.interrupted == self.batch:
            self._running = False
            raise KeyboardInterrupt

    def run(self, manifest: Any, head: bytes | None, data: bytes, handles: list[Handle]) -> Payload:
        try:
            # The parent sends each manifest once, so one that fails is kept for the next task.
            if manifest := manifest or self._undelivered:
                self._head, self._undelivered = None, manifest
                receiver.receive(manifest)
                self._undelivered = None
            call = unpack(data, handles, "The task")
            handles.clear()
            if head:
                if self._head is None or self._head[0] != head:
                    self._head = head, *unpack(head, [], "The task")[:2]
                call = self._head[1], self._head[2], call
            self._running = True
            try:
                value = perform(*call)
            finally:
                self._running = False
            if plain := self._plain.pack((value,)):
                return Payload(plain, [])
            results = [value] if call[1] == ONCE else value[:1000]
            try:
                return pack_result((value,), lambda: [("result", result) for result in results])
            except TransferError as refusal:
                raise refusal if self._is_executor else _as_pools_refuse(refusal, value) from None
        except BaseException as error:
            if isinstance(error, SystemExit) and not self._is_executor:
                raise
            return pack_failure(error)
        finally:
            other_picklers.after_task()


def serve(setup: list[Any], is_executor: bool) -> None:
    channel, slot, runner = this_worker.work, this_worker.slot, _Runner(is_executor)
    signal.signal(signal.SIGINT, runner.on_interrupt)
    try:
        if setup[0] is not None:
            _initialize(*setup)
    except Exception as error:
        # With no handler, stock's record would only repeat the error that the caller gets.
        if is_executor and (logger := logging.getLogger("concurrent.futures")).hasHandlers():
            logger.critical("Exception in initializer:", exc_info=True)
        channel.send(*pack_failure(error)[:2])
        return
    slot.state = IDLE
    channel.send(pickle.dumps((None,)))
    reply = None
    while True:
        try:
            data, handles = channel.receive()
        except EOFError:
            return
        if not data:
            return
        runner.batch, number, manifest, tasks = pickle.loads(data)
        del data
        slot.state = BUSY
        for position, task in enumerate(tasks):
            slot.taken, slot.since = number + position, time.time()
            if position and slot.revoked >= runner.batch:
                channel.send(SKIPPED + b"%d" % (number + position))
                break
            # `reply` lives until the next batch, which shows that the parent has unpacked it.
            reply = runner.run(manifest, task[0], task[1], handles)
            manifest = None
            slot.done += 1
            if position == len(tasks) - 1:
                flush()
            channel.send(reply.data, reply.handles)
            reply.handles.clear()
        slot.state, slot.since = IDLE, 0
        tasks = task = None
