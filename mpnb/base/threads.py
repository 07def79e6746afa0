"""Start mpnb's threads. All of them are started here, so that none can die unseen."""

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
    """A daemon thread that calls `on_failure` if it cannot start, or if its work raises.

    `on_failure` must pass the error to whoever waits on the thread. Give None if no one waits: the
    user is then told.
    """

    runs_users_code = False  # As a `Process` does in single-process mode.

    def __init__(self, name: str, work: Callable[[], object], on_failure: OnFailure | None) -> None:
        super().__init__(name=name, daemon=True)
        self._work, self._on_failure = work, on_failure

    def start(self) -> None:
        """Start the thread. A failure to start goes to `on_failure` like any other."""
        self._try_to_start()

    def start_or_raise(self) -> None:
        """Start the thread. A failure to start goes to `on_failure`, and is also raised."""
        if error := self._try_to_start():
            raise RuntimeError(*error.args)

    def _try_to_start(self) -> RuntimeError | None:
        """Start the thread, or report and return the error that prevented it.

        The error may be kept, so it has no traceback, which would keep the caller's frames alive.
        """
        try:
            super().start()
        except (RuntimeError, MemoryError) as cause:
            error = self._fail(cause.with_traceback(None))
            del self._work, self._on_failure
            return error
        return None

    def join(self, timeout: float | None = None) -> None:
        """Wait for the thread, unless it never started."""
        if self.ident is not None:
            super().join(timeout)

    def run(self) -> None:
        try:
            self._work()
        except BaseException as cause:
            self._fail(cause)
        finally:
            del self._work, self._on_failure  # This object may be kept long after the thread ends.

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


def in_mpnb_thread() -> bool:
    """Whether the current thread is one that `start` made."""
    return threading.current_thread().name.startswith("mpnb ")


def are_others_at_work() -> bool:
    """Whether any thread but this one may be running the user's code."""

    def module_of(thread: threading.Thread) -> str:
        """Return the module of a plain thread's target, or else of the thread's class."""
        target = getattr(thread, "_target", None) if type(thread) is threading.Thread else None
        return str(getattr(target or type(thread), "__module__", ""))

    others = set(threading.enumerate()) - {threading.current_thread()}
    return any(
        getattr(thread, "runs_users_code", False) or not module_of(thread).startswith(_HOUSEKEEPERS)
        for thread in others
    )
