"""Messages, with any handles in them, between a process and one that it started."""

from __future__ import annotations

import contextlib
import copyreg
import io
import os
import pickle
import signal
import threading
from collections.abc import Iterator
from typing import Any

from mpnb.base.host import host
from mpnb.base.messages import Answer, Message, Request
from mpnb.serialize.os_handles import Lender, with_handles
from mpnb.system import Channel, Handle

_SENT_AT_ONCE = 4000


@contextlib.contextmanager
def _whole(size: int) -> Iterator[None]:
    """Hold an interrupt back, or the other side would wait for ever for the rest of a message."""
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
    lender, file = Lender(), io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    lend: Any = {Handle: lambda handle: lender.lend(handle).reduction}
    pickler.dispatch_table = copyreg.dispatch_table | lend
    pickler.dump(message)
    with _whole(file.tell()):
        channel.send(file.getvalue(), lender.handles)


def receive(channel: Channel) -> Message:
    data, handles = channel.receive()
    message: Message = with_handles(handles, pickle.loads, data)
    return message


class Question(Message):
    """An interrupt can leave an earlier reply unread, so each has a number."""

    number: int
    request: Request[Any]


class Reply(Message):
    """To the question of that number."""

    number: int
    answer: Any
    error: Exception | None = None


class WorkerRequest(Request[Answer]):
    """One that needs the parent's record of the worker. If it is told, no answer is sent."""

    def answer_for(self, worker: Any) -> Answer:
        raise NotImplementedError


class ParentConnection:
    """A worker's way to its parent, from any thread."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.RLock()
        self._asked = 0
        self._in_use = False
        self._postponed: list[Message] = []

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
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
        with self._lock:
            if self._in_use:  # A finalizer, such as a progress bar's, can run at any moment.
                self._postponed.append(message)
                return
            with self._using():
                send(self._channel, message)

    def deliver(self, request: Request[None]) -> None:
        """Tell it, and if possible wait until the parent has acted."""
        with self._lock:
            (self.tell if self._in_use else self.ask)(request)

    def ask(self, request: Request[Answer], /) -> Answer:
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


_of_process: dict[int, ParentConnection] = {}


def set_parent(connection: ParentConnection) -> None:
    _of_process[os.getpid()] = connection


def parent() -> ParentConnection | None:
    """None in the kernel, and in what a worker has forked by itself, which shares its channel."""
    return _of_process.get(os.getpid())
