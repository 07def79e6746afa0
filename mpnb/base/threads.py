"""The one way in which mpnb starts a thread, so that none can die unseen."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from mpnb.base import journal
from mpnb.base.errors import one_line
from mpnb.base.log import logger

OnFailure = Callable[[RuntimeError], object]

# Packages whose threads run none of the user's code.
_HOUSEKEEPERS = (
    "mpnb.", "ipykernel.", "IPython.", "debugpy.", "pydevd", "_pydev", "tqdm._monitor",
    "multiprocessing.queues", "multiprocessing.resource_sharer", "multiprocess.queues",
)  # fmt: skip


class Thread(threading.Thread):
    """`on_failure` must fail whoever waits on it. With None, no one does, and the user is told."""

    def __init__(self, name: str, work: Callable[[], object], on_failure: OnFailure | None) -> None:
        super().__init__(name=name, daemon=True)
        self._work, self._on_failure = work, on_failure

    def start(self) -> None:
        """One that cannot start has failed, like any other."""
        self._try_to_start()

    def start_or_raise(self) -> None:
        if error := self._try_to_start():
            raise RuntimeError(*error.args)

    def _try_to_start(self) -> RuntimeError | None:
        """The error may be kept, so it has no traceback, which would hold the caller's frames."""
        try:
            super().start()
        except (RuntimeError, MemoryError) as cause:
            error = self._fail(cause.with_traceback(None))
            del self._work, self._on_failure
            return error
        return None

    def join(self, timeout: float | None = None) -> None:
        if self.ident is not None:
            super().join(timeout)

    def run(self) -> None:
        try:
            self._work()
        except BaseException as cause:
            self._fail(cause)
        finally:
            del self._work, self._on_failure  # Its `Thread` may be kept long after.

    def _fail(self, cause: BaseException) -> RuntimeError:
        logger.error("The thread %r failed.", self.name, exc_info=cause)
        error = RuntimeError(f"The thread {self.name!r} failed: {one_line(cause)}")
        error.__cause__ = cause
        (self._on_failure or report)(error)
        return error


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


def are_others_at_work() -> bool:
    """Whether any thread but this one may be running the user's code."""

    def home(thread: threading.Thread) -> str:
        runs = getattr(thread, "_target", None) if type(thread) is threading.Thread else None
        return str(getattr(runs or type(thread), "__module__", ""))

    others = set(threading.enumerate()) - {threading.current_thread()}
    return any(not home(thread).startswith(_HOUSEKEEPERS) for thread in others)
