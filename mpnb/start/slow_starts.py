"""Tells the user when starting workers has cost seconds more than once, and why.

The count is kept in the kernel. A spare uses only the advice in `KEEP_WORKERS`.
"""

from __future__ import annotations

import threading
import time
from typing import NamedTuple

from mpnb.base import journal
from mpnb.base.host import Origin

KEEP_WORKERS = "keep the workers: use one pool for all the work, or persistent_workers=True"
_WORTH_SAYING = 3.0  # Seconds of slow starts, in all, before the user is told.


class Cause(NamedTuple):
    """Why a worker had no process that was ready for it, or was slow in spite of one."""

    why: str
    fix: str = KEEP_WORKERS
    slow_from: float = 1.0  # A start that takes fewer seconds than this is not counted.


WARM_START_IS_OFF = Cause(
    "Each must import your libraries, since the warm start is off.",
    "%config Mpnb.warm_start = True",
)
REUSE_IS_OFF = Cause(
    "Each must import your libraries, since workers are not used again.",
    "%config Mpnb.reuse_workers = True",
)
ALWAYS_NEW = Cause(
    "A Process, a rank or a worker under maxtasksperchild needs a new process, "
    "which must import your libraries.",
    "use a pool without maxtasksperchild, and keep it for all the work",
)
OWN_MODULES_AND_DATA = Cause(
    "Their processes were ready, so it went on importing your own modules and on their data.",
    f"{KEEP_WORKERS}; %mpnb why shows what is sent",
    slow_from=2.5,
)


def not_used_again(reason: str, fix: str = KEEP_WORKERS) -> Cause:
    return Cause(f"Each must import your libraries. The last was not used again, as {reason}.", fix)


def not_in_template(library: str) -> Cause:
    return Cause(f"Each must import {library}, which starts a thread or opens a GPU as it loads.")


class _Total:
    """The time for which any worker was slow to start. Starts that overlap count as one."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.starts = 0
        self.seconds = 0.0
        self.until = 0.0  # When the latest slow start ended.
        self.avoidable = 0  # Those of the starts that had a cause.


_total = _Total()  # For the whole kernel. It is never cleared.


def note(began: float, cause: Cause | None, origin: Origin) -> None:
    """Count the start of a worker that has just become ready, and warn if starts are adding up.

    There is no `cause` if the worker waited for imports that are made only once.
    """
    ended = time.monotonic()
    slow_from = cause.slow_from if cause else 1.0
    if ended - began < slow_from:
        return
    with _total.lock:
        if began >= _total.until:
            _total.starts += 1
            _total.avoidable += bool(cause)
        _total.seconds += max(0.0, ended - max(began, _total.until))
        _total.until = max(_total.until, ended)
    if cause and _total.avoidable > 1 and _total.seconds >= _WORTH_SAYING:
        text = f"Starting workers has taken {_total.seconds:.1f} s, in {_total.starts} starts."
        journal.finding("slow_start", f"{text} {cause.why}", cause.fix, about=cause, origin=origin)
