"""Plain objects, with any handles in them, between a process and one that it started."""

from __future__ import annotations

import copyreg
import io
import pickle
import threading
from typing import Any

from mpnb.serialize.os_handles import Lender, with_handles
from mpnb.system import Channel, Handle


def send(channel: Channel, value: Any) -> None:
    lender, file = Lender(), io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    lend: Any = {Handle: lambda handle: lender.lend(handle).reduction}
    pickler.dispatch_table = copyreg.dispatch_table | lend
    pickler.dump(value)
    channel.send(file.getvalue(), lender.handles)


def receive(channel: Channel) -> Any:
    data, handles = channel.receive()
    return with_handles(handles, pickle.loads, data)


class ParentConnection:
    """A worker's way to call the services of its parent, from any thread."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._asked = 0

    def tell(self, service: str, *arguments: Any) -> None:
        with self._lock:
            send(self._channel, (0, service, arguments))

    def ask(self, service: str, *arguments: Any) -> Any:
        with self._lock:
            self._asked += 1
            send(self._channel, (self._asked, service, arguments))
            number = 0
            while number != self._asked:  # An interrupt can leave an earlier answer unread.
                number, failed, answer = receive(self._channel)
        if failed:
            raise answer
        return answer
