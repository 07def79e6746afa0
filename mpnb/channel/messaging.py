"""Sends and receives messages, with any handles in them, between a process and its child.

Runs on both sides. `ParentConnection` is used only in a worker.
"""

from __future__ import annotations

import contextlib
import copyreg
import io
import os
import pickle
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

from mpnb.base.host import host
from mpnb.base.messages import Answer, Message, Request
from mpnb.serialize.os_handles import Lender, with_handles
from mpnb.serialize.regions import Region
from mpnb.serialize.stock import Pickler
from mpnb.system import Channel, Handle

_SENT_AT_ONCE = 4000  # Bytes. An interrupt does not split a message this small.


@contextlib.contextmanager
def _uninterrupted_if_large(size: int) -> Iterator[None]:
    """Hold a worker's interrupt back while it sends a large message.

    Otherwise the other side would wait for ever for the rest of the message. Unlike
    `waiting.uninterrupted`, this defers to whichever handler the worker has installed.
    """
    handler = signal.getsignal(signal.SIGINT) if size > _SENT_AT_ONCE and host.in_worker else None
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def send(channel: Channel, message: Message) -> None:
    """Pickle a message and send it. The receiver gets its own copy of each `Handle` in it.

    A `Region` is for the channel to deliver, and arrives in the message as None.
    """
    regions: list[Region] = []

    def set_aside(region: Region) -> object:
        regions.append(region)
        return type(None), ()

    lender, file = Lender(), io.BytesIO()
    pickler = Pickler(file, pickle.HIGHEST_PROTOCOL)
    lend: Any = {Handle: lambda handle: lender.lend(handle).reduction, Region: set_aside}
    pickler.dispatch_table = copyreg.dispatch_table | lend
    pickler.dump(message)
    with _uninterrupted_if_large(file.tell()):
        channel.send(file.getvalue(), [*lender.handles, *regions])


def receive(channel: Channel) -> Message:
    data, handles = channel.receive()
    message: Message = with_handles(handles, pickle.loads, data)
    return message


class Question(Message):
    """A worker's request that awaits a `Reply`.

    An interrupt can leave an earlier reply unread, so each question has a number.
    """

    number: int
    request: Request[Any]


class Reply(Message):
    """The answer to the `Question` of that number, or the error that answering it raised."""

    number: int
    answer: Any
    error: Exception | None = None


if TYPE_CHECKING:
    from mpnb.base.host import Origin

    class WorkerRecord(Protocol):
        """What requests use of a `Worker`, which is in a higher layer."""

        id: int
        title: str
        job: int | None
        subject: str | None
        ended: threading.Event
        ended_by: str | None
        streams: list[Any]  # Of `Stream`, which is in a higher layer too.

        @property
        def kind(self) -> str: ...

        @property
        def origin(self) -> Origin | None: ...

        def drain(self) -> None: ...

        def direct_output(self, origin: Origin) -> None: ...


class WorkerRequest(Request[Answer]):
    """A request that needs the parent's record of the worker. Sent by `tell`, it gets no reply."""

    def answer_for(self, worker: WorkerRecord) -> Answer:
        raise NotImplementedError


class ParentConnection:
    """A worker's connection to its parent. Any thread may use it, one at a time."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.RLock()
        self._asked = 0
        self._in_use = False
        self._postponed: list[Message] = []

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        """Hold the channel for the block, then send what was postponed meanwhile."""
        with self._lock:
            if self._in_use:
                raise RuntimeError("A finalizer or a signal handler cannot wait for the notebook.")
            try:
                self._in_use = True
                yield
                while self._postponed:
                    send(self._channel, self._postponed.pop(0))
            finally:
                self._in_use = False

    def tell(self, message: Message) -> None:
        """Send a message, without waiting for a reply."""
        with self._lock:
            if self._in_use:  # A finalizer, such as a progress bar's, can run at any moment.
                self._postponed.append(message)
                return
            with self._using():
                send(self._channel, message)

    def deliver(self, request: Request[None]) -> None:
        """Send a request, and if possible wait until the parent has acted on it."""
        with self._lock:
            if self._in_use:
                self.tell(request)
            else:
                self.ask(request)

    def ask(self, request: Request[Answer], /) -> Answer:
        """Send a request, and return the parent's answer or raise its error."""
        with self._using():
            self._asked += 1
            send(self._channel, Question(self._asked, request))
            reply = None
            while not (isinstance(reply, Reply) and reply.number == self._asked):
                reply = receive(self._channel)
        if reply.error:
            raise reply.error
        answer: Answer = reply.answer
        return answer


# By pid, so that a forked child does not find its parent's. A spare's reset empties it.
_of_process: dict[int, ParentConnection] = {}


def set_parent(connection: ParentConnection) -> None:
    _of_process[os.getpid()] = connection


def parent() -> ParentConnection | None:
    """Return this worker's connection to its parent.

    There is none in the kernel, nor in a process that a worker has forked by itself, which shares
    the worker's channel.
    """
    return _of_process.get(os.getpid())
