"""Messages, with any handles in them, between a process and one that it started."""

from __future__ import annotations

import copyreg
import io
import pickle
import threading
from typing import Any

from mpnb.base.messages import Answer, Message, Request
from mpnb.serialize.os_handles import Lender, with_handles
from mpnb.system import Channel, Handle


def send(channel: Channel, message: Message) -> None:
    lender, file = Lender(), io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    lend: Any = {Handle: lambda handle: lender.lend(handle).reduction}
    pickler.dispatch_table = copyreg.dispatch_table | lend
    pickler.dump(message)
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
        self._lock = threading.Lock()
        self._asked = 0

    def tell(self, message: Message) -> None:
        with self._lock:
            send(self._channel, message)

    def ask(self, request: Request[Answer], /) -> Answer:
        with self._lock:
            self._asked += 1
            send(self._channel, Question(self._asked, request))
            reply = None
            while not (isinstance(reply, Reply) and reply.number == self._asked):
                reply = receive(self._channel)
        if reply.error:
            raise reply.error
        answer: Answer = reply.answer
        return answer
