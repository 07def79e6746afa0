"""The one way in which mpnb starts a thread, so that none can die unseen."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from mpnb.base import journal
from mpnb.base.errors import one_line
from mpnb.base.log import logger

OnFailure = Callable[[RuntimeError], object]


class Thread(threading.Thread):
    """`on_failure` must fail whoever waits on it. With None, no one does, and the user is told."""

    def __init__(self, name: str, work: Callable[[], object], on_failure: OnFailure | None) -> None:
        super().__init__(name=name, daemon=True)
        self._work, self._on_failure = work, on_failure

    def run(self) -> None:
        try:
            self._work()
        except BaseException as cause:
            logger.exception("The thread %r failed.", self.name)
            error = RuntimeError(f"The thread {self.name!r} failed: {one_line(cause)}")
            error.__cause__ = cause
            (self._on_failure or report)(error)
        finally:
            del self._work, self._on_failure  # Its `Thread` may be kept long after.


def report(error: RuntimeError) -> None:
    journal.say(str(error))


def start(name: str, work: Callable[[], object], on_failure: OnFailure | None) -> Thread:
    thread = Thread(f"mpnb {name}", work, on_failure)
    thread.start()
    return thread


def start_later(seconds: float, name: str, work: Callable[[], object]) -> None:
    def later() -> None:
        time.sleep(seconds)
        work()

    start(name, later, None)


def is_ours() -> bool:
    return threading.current_thread().name.startswith("mpnb ")
