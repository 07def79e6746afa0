"""Records how far each job is, for the dashboard and `mpnb.status`.

To the user, a job is a `map`, the submits of one function from one cell, or a loader's epoch.
"""

from __future__ import annotations

import collections
import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from mpnb.base import journal
from mpnb.base.host import host
from mpnb.pools.protocol import NOTABLE
from mpnb.workers.in_kernel.worker import Running, Worker

_MAX_FINISHED, _MAX_STRIPS, _MAX_SPANS = 50, 256, 40

# The running jobs and the latest finished ones, by id and oldest first. `enlist` trims it, and a
# forked child starts with none.
listed: dict[int, Progress] = {}
_ids = itertools.count(1)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=listed.clear)


def close_epochs() -> None:
    """Close loaders' epochs as a cell ends, since it may have broken out of their loops.

    An epoch whose loop goes on in a later cell is held again.
    """
    for job in list(listed.values()):
        if job.unit == "batches" and not job.is_waited_for:
            job.close()


class Span(NamedTuple):
    """A bar on the dashboard: one slow or failed item, or several quick ones."""

    start: float
    end: float
    items: int
    failed: bool
    input: str | None  # None for a run of quick items.


class Strip:
    """A row of spans: what one worker, or the kernel, has lately finished of a job."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.spans: collections.deque[Span] = collections.deque(maxlen=_MAX_SPANS)

    def add_quick(self, start: float, end: float, items: int) -> None:
        """Add quick items, extending the last span if that is of quick items and recent."""
        last = self.spans[-1] if self.spans else None
        if last and last.input is None and not last.failed and start - last.end < 5 * NOTABLE:
            self.spans[-1] = Span(last.start, end, last.items + items, False, None)
        else:
            self.spans.append(Span(start, end, items, False, None))

    def add(self, start: float, end: float, text: str | None, *, failed: bool = False) -> None:
        if failed or end - start >= NOTABLE:
            self.spans.append(Span(start, end, 1, failed, text))
        else:
            self.add_quick(start, end, 1)


class Progress:
    """The counts and timings of one job, as the user sees it.

    It is running until it is closed and every holder has released it, and it may be held again. It
    stays in the history, so it must keep no worker, task or result alive.
    """

    unit: Literal["items", "batches"] = "items"
    id, kind, group = 0, "", ""
    in_kernel = is_waited_for = was_stopped = False
    last_estimate: tuple[float | None, float] = None, 0.0  # The seconds left, and as of when.
    restored = 0  # Of the items that are done, those that came from a checkpoint.
    waiting_share: float | None = None
    slowest: tuple[tuple[float, str], ...] = ()
    before_hand_over = 0, 0.0  # The items and the seconds, until the kernel took the work over.
    # An epoch sets this: whether the loop that was reading it has been left.
    is_abandoned: Callable[[], bool] = staticmethod(lambda: False)

    def __init__(self, function: str, total: int | None = None) -> None:
        self.function, self.total, self.cell = function, total, host.origin.cell
        self.submitted = self.done = self.failed = self.dropped = 0
        self.started = time.time()
        self.ended: float | None = None
        self.outcome: Literal["done", "failed", "stopped"] = "done"
        self.strips: dict[int | None, Strip] = {}  # By worker's id. None is the kernel.
        # Each of these describes an item that is running in the kernel.
        self.running_here: list[Callable[[], Running | None]] = []
        self._at_end: list[Callable[[], object]] = []  # Each is called once, as the job ends.
        self._holders = {id(self)}  # It holds itself until it is closed.
        self._worked, self._since = 0.0, 0.0

    def enlist(self, kind: str, group: str) -> None:
        """Give this job an id and add it to `listed`, dropping the oldest finished jobs."""
        self.id, self.kind, self.group = self.id or next(_ids), kind, group
        listed[self.id] = self
        if len(listed) > _MAX_FINISHED:
            finished = [job.id for job in list(listed.values()) if not job.is_running]
            for old in finished[:-_MAX_FINISHED]:
                listed.pop(old, None)

    @property
    def is_running(self) -> bool:
        return bool(self._holders)

    @property
    def is_closed(self) -> bool:
        return id(self) not in self._holders

    @property
    def known_total(self) -> int | None:
        if self.total is None and self.is_closed and self.unit == "items":
            return self.submitted
        return self.total

    @property
    def seconds(self) -> float:
        """The time at work, without the first wait for a worker or the gaps between submits."""
        return self._worked + (time.time() - self._since if self._since else 0)

    def hold(self, holder: object) -> None:
        self._holders.add(id(holder))

    def release(self, holder: object) -> None:
        """Drop a holder. The last ends the job, and a success resolves its function's findings."""
        if id(holder) not in self._holders:
            return
        self._holders.discard(id(holder))
        if not self._holders:
            if self.done and self.outcome == "done" and self.done >= (self.total or 0):
                journal.resolve(self.function, before=self.started)
            self._worked, self._since = self.seconds, 0.0
            self.ended = time.time()
            self._run_actions()

    def at_end(self, action: Callable[[], object]) -> None:
        """Call `action` once the job has ended, which another thread may be bringing about."""
        self._at_end.append(action)
        if not self.is_running:
            self._run_actions()

    def _run_actions(self) -> None:
        while self._at_end:
            try:
                action = self._at_end.pop()
            except IndexError:  # The other thread has taken it.
                return
            action()

    def hand_over(self) -> None:
        """Note that the kernel does the rest, so that the workers' rate no longer holds."""
        if not self.in_kernel:
            self.in_kernel = True
            self.before_hand_over = self.done - self.restored + self.failed, self.seconds

    def close(self) -> None:
        """Note that no more will be submitted."""
        self.release(self)

    def begin(self) -> None:
        """Start the clock, unless it is running."""
        self._since = self._since or time.time()

    def went_wrong(self, outcome: Literal["failed", "stopped"]) -> None:
        """Set the outcome, unless it is already bad: what went wrong first caused the rest."""
        if self.outcome == "done":
            self.outcome = outcome

    def strip(self, worker: Worker | None) -> Strip:
        key = worker.id if worker else None
        if (strip := self.strips.get(key)) is None:
            strip = self.strips[key] = Strip(worker.name if worker else "kernel")
            for old in list(self.strips)[:-_MAX_STRIPS]:
                self.strips.pop(old, None)
        return strip
