"""Shows one updating line in a cell that has waited a while for a job.

It is a plain display with an id, so it needs no widget and is saved with the notebook. The thread
that waits draws it, between the slices of its wait.
"""

from __future__ import annotations

import collections
import os
import time
import weakref

from mpnb.base.host import Origin
from mpnb.base.options import options
from mpnb.monitor import job_rows, text
from mpnb.output.in_kernel import area
from mpnb.pools.in_kernel.progress import Progress, listed

_AFTER = 2.0  # Seconds of waiting for one job.
_INTERVAL = 0.25  # Seconds of waiting between looks.


class _Line:
    """The line of one run of a cell. It follows each long job of that cell in turn."""

    def __init__(self) -> None:
        self._id = os.urandom(16).hex()
        self._job: Progress | None = None  # The one that is shown.
        self._text = ""
        self._waited: dict[int, float] = collections.defaultdict(float)  # By job.
        self._uncounted = 0.0

    def note_wait(self, origin: Origin, seconds: float) -> None:
        self._uncounted += seconds
        if self._job and not self._job.is_running:
            self.finish(origin)
        if self._uncounted < _INTERVAL:
            return
        seconds, self._uncounted = self._uncounted, 0.0
        if job := self._job or _awaited_job(origin):
            self._waited[job.id] += min(seconds, time.time() - job.started)
            if self._waited[job.id] >= _AFTER and (self._text or _has_room(origin)):
                self._job = job
                self._draw(origin, job, is_live=True)

    def finish(self, origin: Origin) -> None:
        """Draw the job for the last time, without a time left that would soon be untrue."""
        job, self._job = self._job, None
        if job:
            self._draw(origin, job, is_live=False)

    def _draw(self, origin: Origin, job: Progress, *, is_live: bool) -> None:
        row = job_rows.describe_one(job)
        line = text.progress_line(row if is_live else {**row, "eta_seconds": None}, time.time())
        if line == self._text:
            return
        kind = "update_display_data" if self._text else "display_data"
        self._text = line
        content = {
            "data": {"text/plain": line},
            "metadata": {"mpnb": "progress"},
            "transient": {"display_id": self._id},
        }
        origin.pinned[self._id] = content
        origin.send(kind, content)


_lines: weakref.WeakKeyDictionary[Origin, _Line] = weakref.WeakKeyDictionary()


def _awaited_job(origin: Origin) -> Progress | None:
    """Return the cell's oldest job that has items left, or else the latest of an earlier cell."""
    jobs = [job for job in list(listed.values()) if job.is_running and job.unit == "items"]
    jobs = [job for job in jobs if job.kind != "background"]  # It has a line in its own cell.
    own = [job for job in jobs if job.cell == origin.cell]
    return own[0] if own else jobs[-1] if jobs else None


def _has_room(origin: Origin) -> bool:
    """Whether the cell is a notebook's, is not captured, and shows no progress already."""
    return origin.can_clear and not (origin.has_bar or origin.has_dashboard or area.at_prompt())


def note_wait(origin: Origin, seconds: float) -> None:
    """Count some time for which a cell has waited, and update its line if that is due."""
    if options.progress:
        line = _lines.get(origin) or _lines.setdefault(origin, _Line())
        line.note_wait(origin, seconds)


def finish(origin: Origin) -> None:
    """Leave the line in its last state, as its cell ends."""
    if line := _lines.get(origin):
        line.finish(origin)
