"""Has a manager's server end its threads when it stops. Stock leaves that to the process's end."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from multiprocessing import connection
from typing import Any

from mpnb.base.patching import Stock, patcher

_PATIENCE = 0.2  # Seconds. A thread may be in a call that never returns, such as a queue's `get`.


class _Client:
    """A client's connection, whose `recv` gives the end of file once the server has stopped."""

    def __init__(self, real: Any, stopped: Any) -> None:
        self._real, self._stopped = real, stopped

    def recv(self) -> object:
        if self._real not in connection.wait([self._real, self._stopped]):
            raise EOFError
        return self._real.recv()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _serve_forever(stock: Stock, server: Any) -> None:
    """Run a manager's server, and when it stops, end its accepting thread and clients' threads."""
    pid = os.getpid()
    stopped, stop = connection.Pipe(duplex=False)
    accept, serve_client = server.listener.accept, server.serve_client

    def accept_until_stopped() -> object:
        client = accept()
        if server.stop_event.is_set():
            client.close()
            sys.exit()  # This ends only the accepting thread.
        return client

    server.listener.accept = accept_until_stopped
    server.serve_client = lambda client: serve_client(_Client(client, stopped))
    try:
        stock(server)
    finally:
        if os.getpid() == pid and server.stop_event.is_set():
            stop.close()
            with contextlib.suppress(OSError, EOFError):
                connection.Client(server.address).close()  # This wakes the accepting thread.
            for thread in threading.enumerate():
                if getattr(getattr(thread, "_target", None), "__self__", None) is server:
                    thread.join(_PATIENCE)
            server.listener.close()


def patch(package: str) -> None:
    patcher.wrap(f"{package}.managers", "Server.serve_forever", _serve_forever)
